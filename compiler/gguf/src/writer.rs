//! Writes a file front to back, so that no tensor has to be in memory whole.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

use crate::{MAGIC, Metadata, TensorType, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    pub ty: TensorType,
    /// Innermost first.
    pub dimensions: Vec<u64>,
}

/// Takes the data of the announced tensors, in their order and in pieces of any size, through
/// [`Write`], and adds the padding between them.
#[derive(Debug)]
pub struct Writer<W> {
    output: W,
    /// For each unfinished tensor, the bytes still to come and the padding after them.
    pending: VecDeque<(u64, u64)>,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(mut output: W, metadata: &Metadata, tensors: &[TensorSpec]) -> io::Result<Self> {
        let alignment = metadata.alignment().map_err(|error| invalid(error.to_string()))?;
        let mut header = MAGIC.to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend((tensors.len() as u64).to_le_bytes());
        header.extend((metadata.iter().len() as u64).to_le_bytes());
        for (key, value) in metadata.iter() {
            put_text(&mut header, key);
            header.extend(type_id(value).to_le_bytes());
            put_value(&mut header, value)?;
        }

        let mut pending = VecDeque::new();
        let mut offset = 0u64;
        for TensorSpec { name, ty, dimensions } in tensors {
            let bytes = ty.tensor_bytes(dimensions).filter(|&bytes| bytes > 0).ok_or_else(|| {
                invalid(format!("tensor `{name}` of type {ty} cannot have the shape {dimensions:?}"))
            })?;
            put_text(&mut header, name);
            header.extend((dimensions.len() as u32).to_le_bytes());
            header.extend(dimensions.iter().flat_map(|length| length.to_le_bytes()));
            header.extend(ty.id.to_le_bytes());
            header.extend(offset.to_le_bytes());
            let padded = bytes.next_multiple_of(alignment);
            pending.push_back((bytes, padded - bytes));
            offset += padded;
        }
        header.resize(header.len().next_multiple_of(alignment as usize), 0);
        output.write_all(&header)?;
        Ok(Self { output, pending })
    }

    /// Fails unless every tensor has been written whole.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.pending.is_empty() {
            return Err(invalid(format!("{} tensors still lack data", self.pending.len())));
        }
        self.output.flush()?;
        Ok(self.output)
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let Some((remaining, padding)) = self.pending.front_mut() else {
            return Err(invalid("there is more data than the tensors hold".to_owned()));
        };
        let length = (data.len() as u64).min(*remaining);
        self.output.write_all(&data[..length as usize])?;
        *remaining -= length;
        if *remaining == 0 {
            io::copy(&mut io::repeat(0).take(*padding), &mut self.output)?;
            self.pending.pop_front();
        }
        Ok(length as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}

fn put_text(header: &mut Vec<u8>, text: impl AsRef<[u8]>) {
    let text = text.as_ref();
    header.extend((text.len() as u64).to_le_bytes());
    header.extend(text);
}

fn put_value(header: &mut Vec<u8>, value: &Value) -> io::Result<()> {
    match value {
        Value::U8(number) => header.extend(number.to_le_bytes()),
        Value::I8(number) => header.extend(number.to_le_bytes()),
        Value::U16(number) => header.extend(number.to_le_bytes()),
        Value::I16(number) => header.extend(number.to_le_bytes()),
        Value::U32(number) => header.extend(number.to_le_bytes()),
        Value::I32(number) => header.extend(number.to_le_bytes()),
        Value::U64(number) => header.extend(number.to_le_bytes()),
        Value::I64(number) => header.extend(number.to_le_bytes()),
        Value::F32(number) => header.extend(number.to_le_bytes()),
        Value::F64(number) => header.extend(number.to_le_bytes()),
        Value::Bool(flag) => header.push(u8::from(*flag)),
        Value::String(text) => put_text(header, text),
        Value::Array(elements) => {
            // An empty array has no type of its own, and is written as one of strings.
            let element_type = type_id(elements.first().unwrap_or(&Value::String(Vec::new())));
            header.extend(element_type.to_le_bytes());
            header.extend((elements.len() as u64).to_le_bytes());
            for element in elements {
                if type_id(element) != element_type {
                    return Err(invalid("the elements of an array differ in type".to_owned()));
                }
                put_value(header, element)?;
            }
        }
    }
    Ok(())
}

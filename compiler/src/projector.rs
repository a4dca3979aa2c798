//! Opens the file of an image encoder, and rewrites its tensors into the names and shapes that its graph reads.
//!
//! Encoders have sizes that no decoder has, such as heads of 72 and feed-forward blocks of 4,304. Zeros fill those
//! up to what the kernels take. Nothing is rounded.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use sinter_gguf::{Metadata, Model, Tensor, TensorSpec, TensorType, Writer};
use sinter_ir::Tensors;

use crate::decode::DecodedTensors;
use crate::import::vision::{self, ImageTokens, KEYS, Kind, padded_columns, padded_head};
use crate::{Error, ImportError, Result};

/// An image encoder, from a file that llama.cpp calls an mmproj.
#[derive(Debug)]
pub struct Projector {
    model: Model,
    is_rewritten: bool,
}

/// A tensor of the rewritten file.
struct Rewritten<'a> {
    spec: TensorSpec,
    source: Cow<'a, [u8]>,
    row_bytes: usize,
    /// For each of its rows, that of the source, or none for zeros. A shorter row of the source ends in zeros too.
    rows: Vec<Option<usize>>,
}

impl Projector {
    /// Reads only its header, and refuses a type of projector that is not supported.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let model = Model::open_projector(path)?;
        vision::Projector::read(&model, ImageTokens::USUAL)?;
        Ok(Self { model, is_rewritten: false })
    }

    #[doc(hidden)]
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Adds the rewritten tensors, by way of a temporary file. That must be done before it is compiled.
    #[doc(hidden)]
    pub fn rewrite(&mut self) -> Result<&Model> {
        if !self.is_rewritten {
            let file = Rewriter::new(&self.model)?.write()?;
            self.model.extend(file, "the projector's tensors")?;
            self.is_rewritten = true;
        }
        Ok(&self.model)
    }
}

struct Rewriter<'a> {
    model: &'a Model,
    projector: vision::Projector,
    keys: Metadata,
    tensors: Vec<Rewritten<'a>>,
}

impl<'a> Rewriter<'a> {
    fn new(model: &'a Model) -> Result<Self> {
        let projector = vision::Projector::read(model, ImageTokens::USUAL)?;
        let mut rewriter = Self { model, projector, keys: Metadata::default(), tensors: Vec::new() };
        let decoded = DecodedTensors::new(model)?;
        for tensor in model.tensors() {
            // Those of an encoder for sound start with `a.` or `mm.a.`.
            let name = match tensor.name.split_once('.') {
                Some(("v", name)) => name.to_owned(),
                Some(("mm", name)) if !name.starts_with("a.") => format!("proj.{name}"),
                _ => continue,
            };
            rewriter.add(name, tensor, &decoded)?;
        }
        Ok(rewriter)
    }

    fn add(&mut self, name: String, tensor: &'a Tensor, decoded: &DecodedTensors) -> Result<()> {
        if tensor.bytes == 0 {
            return Err(unsuitable(tensor));
        }
        let floats = || decoded.floats(&tensor.name).ok_or_else(|| unsuitable(tensor));
        let length = |axis: usize| tensor.dimensions.get(axis).map_or(1, |&length| length as usize);
        let (width, kind) = (self.projector.width as usize, self.projector.kind);
        match &*name {
            _ if name.ends_with("put_min") || name.ends_with("put_max") => {
                self.keys.insert(format!("{KEYS}.{name}"), floats()?[0]);
            }
            // Qwen has a kernel for each of two frames of a video, and a picture is both.
            "patch_embd.weight.1" => {}
            "patch_embd.weight" => {
                let mut kernel = floats()?;
                let second = decoded.floats("v.patch_embd.weight.1").unwrap_or_default();
                kernel.iter_mut().zip(second).for_each(|(first, second)| *first += second);
                let columns = 3 * self.projector.preparation.patch.pow(2) as usize;
                if kernel.len() != columns * width {
                    return Err(unsuitable(tensor));
                }
                self.add_floats(name, [columns, width], |row, column| kernel[row * columns + column]);
            }
            "proj.input_projection.weight" if kind == Kind::Gemma3 => {
                let (numbers, rows) = (floats()?, length(0));
                self.add_floats(name, [length(1), rows], |row, column| numbers[column * rows + row]);
            }
            // Its columns go through the patches of a cell for each number of a state.
            "proj.patch_merger.weight" if length(0).is_multiple_of(width) => {
                let (numbers, columns) = (floats()?, length(0));
                let source = |column: usize| column % width * (columns / width) + column / width;
                self.add_floats(name, [columns, length(1)], |row, column| {
                    numbers[row * columns + source(column)]
                });
            }
            _ => self.add_rows(&name, tensor)?,
        }
        Ok(())
    }

    fn add_floats(
        &mut self,
        name: String,
        [columns, rows]: [usize; 2],
        number: impl Fn(usize, usize) -> f32,
    ) {
        let bytes = (0..rows * columns).flat_map(|at| number(at / columns, at % columns).to_le_bytes());
        let dimensions = vec![padded_columns(columns as u32).into(), rows as u64];
        self.tensors.push(Rewritten {
            spec: TensorSpec { name, ty: TensorType::F32, dimensions },
            source: bytes.collect(),
            row_bytes: 4 * columns,
            rows: (0..rows).map(Some).collect(),
        });
    }

    /// For what only needs its rows reordered, or zeros. Each number of a vector counts as a row.
    fn add_rows(&mut self, name: &str, tensor: &'a Tensor) -> Result<()> {
        let is_vector = tensor.dimensions.iter().skip(1).all(|&length| length == 1);
        let columns = if is_vector { 1 } else { tensor.dimensions[0] };
        let count = (tensor.dimensions.iter().product::<u64>() / columns) as usize;
        if is_vector && tensor.ty.block_elements > 1 {
            return Err(unsuitable(tensor));
        }
        let source = self.model.data(tensor);
        let name = self.unswapped(name);
        let mut push = |name: String, columns: u64, rows: Vec<Option<usize>>| {
            let dimensions =
                if is_vector { vec![rows.len() as u64] } else { vec![columns, rows.len() as u64] };
            let spec = TensorSpec { name, ty: tensor.ty, dimensions };
            self.tensors.push(Rewritten {
                spec,
                source: source.into(),
                row_bytes: source.len() / count,
                rows,
            });
        };
        let heads = |first: usize, count: usize, turns: bool| head_rows(&self.projector, first, count, turns);
        let padded = |count: usize| padded_columns(count as u32) as usize;
        match name.rsplit('.').nth(1).unwrap_or_default() {
            "attn_qkv" if count == 3 * (self.projector.heads * self.projector.head_size) as usize => {
                for (index, part) in ["attn_q", "attn_k", "attn_v"].into_iter().enumerate() {
                    push(
                        name.replace("attn_qkv", part),
                        columns,
                        heads(index * count / 3, count / 3, index < 2),
                    );
                }
            }
            "attn_q" | "attn_k" | "attn_q_norm" | "attn_k_norm" => {
                push(name.clone(), columns, heads(0, count, true))
            }
            "attn_v" => push(name.clone(), columns, heads(0, count, false)),
            "ffn_up" | "ffn_gate" => push(
                name.clone(),
                columns,
                (0..padded(count)).map(|row| (row < count).then_some(row)).collect(),
            ),
            "ffn_down" => push(name.clone(), padded(columns as usize) as u64, (0..count).map(Some).collect()),
            _ => push(name.clone(), columns, (0..count).map(Some).collect()),
        }
        Ok(())
    }

    /// Early files have the names of a feed-forward block's two matrices the wrong way round.
    fn unswapped(&self, name: &str) -> String {
        let down = self.model.tensor("v.blk.0.ffn_down.weight").map(|tensor| &tensor.dimensions[..]);
        let is_swapped = matches!(down, Some(&[columns, rows]) if columns == u64::from(self.projector.width) && rows != columns);
        match is_swapped {
            true if name.contains("ffn_up") => name.replace("ffn_up", "ffn_down"),
            true => name.replace("ffn_down", "ffn_up"),
            false => name.to_owned(),
        }
    }

    fn write(self) -> Result<std::fs::File> {
        let specs = Vec::from_iter(self.tensors.iter().map(|tensor| tensor.spec.clone()));
        let write = || {
            let mut writer = Writer::new(BufWriter::new(tempfile::tempfile()?), &self.keys, &specs)?;
            self.tensors.iter().try_for_each(|tensor| tensor.write(&mut writer))?;
            writer.finish()?.into_inner().map_err(io::Error::from)
        };
        let file = write()
            .map_err(|error| Error::Refused(format!("cannot copy the projector's tensors: {error}")))?;
        self.model.check_unchanged()?;
        Ok(file)
    }
}

impl Rewritten<'_> {
    fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let bytes = self.spec.ty.tensor_bytes(&self.spec.dimensions).unwrap_or(0) as usize / self.rows.len();
        let zeros = vec![0; bytes];
        self.rows.iter().try_for_each(|row| {
            let own = row.map_or(&[][..], |row| &self.source[row * self.row_bytes..][..self.row_bytes]);
            output.write_all(own).and_then(|()| output.write_all(&zeros[own.len()..]))
        })
    }
}

/// The rows of whole heads among `count` from `first`, padded. Where a rope `turns` halves, they become adjacent pairs.
fn head_rows(projector: &vision::Projector, first: usize, count: usize, turns: bool) -> Vec<Option<usize>> {
    let (size, halved) = (projector.head_size as usize, projector.halved().filter(|_| turns));
    let source = move |row: usize| match halved.map(|halved| halved as usize) {
        Some(halved) => row - row % halved + row % halved / 2 + row % 2 * (halved / 2),
        None => row,
    };
    let head = |start: usize| {
        (0..padded_head(size as u32) as usize).map(move |row| (row < size).then(|| start + source(row)))
    };
    (0..count / size).flat_map(|index| head(first + index * size)).collect()
}

fn unsuitable(tensor: &Tensor) -> Error {
    ImportError::Unsupported(format!("the type or the shape of `{}`", tensor.name)).into()
}

//! A model's tensors as floats, decoded on this machine when they are asked for.

use std::collections::{BTreeSet, HashMap};

use sinter_codegen::{CpuCodegen, Machine};
use sinter_gguf::Model;
use sinter_ir::Tensors;
use sinter_runtime::Executable;

use crate::{Error, Result};

pub struct DecodedTensors<'a> {
    model: &'a Model,
    code: Executable,
    /// The entry of each format's decoder.
    entries: HashMap<&'static str, u64>,
}

impl<'a> DecodedTensors<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        let formats: BTreeSet<&str> = model.tensors().iter().map(|tensor| tensor.ty.name).collect();
        let decoders =
            formats.into_iter().filter_map(|name| Some((name, sinter_kernels::block_decoder(name).ok()?)));
        let (formats, kernels): (Vec<_>, Vec<_>) = decoders.unzip();
        let code = sinter_codegen::compile(&Machine::host(CpuCodegen::Cranelift)?, &kernels, &[])?;
        let entries = formats.into_iter().zip(code.kernel_entries).collect();
        Ok(Self { model, code: Executable::new(&code.bytes).map_err(Error::Memory)?, entries })
    }
}

impl Tensors for DecodedTensors<'_> {
    fn floats(&self, name: &str) -> Option<Vec<f32>> {
        let tensor = self.model.tensor(name)?;
        let kernel = self.code.kernel(*self.entries.get(tensor.ty.name)?);
        let count = tensor.dimensions.iter().product::<u64>() as usize;
        // A decoder takes a float format's numbers 32 at a time.
        let block = (tensor.ty.block_elements as usize).max(32);
        let block_bytes = tensor.bytes as usize * block / count.max(1);
        let mut floats = vec![0f32; count.next_multiple_of(block)];
        let mut last = Vec::new();
        for (mut source, floats) in
            self.model.data(tensor).chunks(block_bytes.max(1)).zip(floats.chunks_mut(block))
        {
            if source.len() < block_bytes {
                last.extend(source);
                last.resize(block_bytes, 0);
                source = &last;
            }
            let arguments = [source.as_ptr().cast_mut(), floats.as_mut_ptr().cast()];
            // SAFETY: the kernel was compiled for this processor, needs no local memory, reads one
            // block and writes its floats.
            unsafe { kernel(arguments.as_ptr(), std::ptr::null_mut(), 0, 0, 1) };
        }
        floats.truncate(count);
        Some(floats)
    }
}

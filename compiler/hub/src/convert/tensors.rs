//! Renames, reorders and rounds a checkpoint's tensors, one row at a time.

use std::collections::BTreeMap;
use std::io::{self, Write};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sinter_files::MappedFile;
use sinter_gguf::{TensorSpec, TensorType};

use super::architecture::{Architecture, Destination};
use super::{Outcome, Refusal};

/// The tensors of all of a repository's files, by name.
pub struct Checkpoint<'a>(BTreeMap<String, TensorView<'a>>);

/// One tensor of the GGUF file.
pub struct Output<'a> {
    pub spec: TensorSpec,
    contents: Contents<'a>,
}

enum Contents<'a> {
    /// One source, or one for each expert.
    Stored {
        sources: Vec<&'a TensorView<'a>>,
        order: Order,
    },
    Computed(&'a [f32]),
}

#[derive(Clone, Copy)]
enum Order {
    Unchanged,
    Transposed,
    /// Within each head of this many rows, alternately from its first and its second half.
    Interleaved(usize),
    /// Of each expert's rows, the first or the second half.
    Half(usize),
    /// Without this many rows at the start.
    After(usize),
}

impl<'a> Checkpoint<'a> {
    pub fn read(files: &'a [(String, MappedFile)]) -> Outcome<Self> {
        let mut tensors = BTreeMap::new();
        for (name, map) in files {
            let file = SafeTensors::deserialize(map)
                .map_err(|error| Refusal(format!("{name} is damaged: {error}")))?;
            tensors.extend(file.tensors());
        }
        Ok(Self(tensors))
    }
}

/// The tensors to write, with `precision` for the matrices that can take it.
pub fn plan<'a>(
    checkpoint: &'a Checkpoint,
    architecture: &'a Architecture,
    precision: TensorType,
) -> Outcome<Vec<Output<'a>>> {
    let mut groups: BTreeMap<String, BTreeMap<Option<u32>, &TensorView>> = BTreeMap::new();
    let mut halves = Vec::new();
    for (source, view) in &checkpoint.0 {
        let refused = |fault: &str| Refusal(format!("tensor {source:?} {fault}"));
        let destination = architecture.destination(source).ok_or_else(|| refused("has no place in GGUF"))?;
        let ranks = match &destination {
            Destination::Nowhere => continue,
            Destination::Tensor { name, .. } if name == "v.patch_embd.weight" => 4..=4,
            Destination::Tensor { name, expert } if expert.is_some() || !name.contains("_exps.") => 1..=2,
            _ => 3..=3,
        };
        if !matches!(view.dtype(), Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            return Err(refused(&format!("has type {}, not F32, F16 or BF16", view.dtype())));
        }
        if !ranks.contains(&view.shape().len()) || view.shape().contains(&0) {
            let fault = if ranks.contains(&3) {
                "is not a stack of matrices"
            } else {
                "is neither a vector nor a matrix"
            };
            return Err(refused(fault));
        }
        match destination {
            Destination::Tensor { name, expert } => groups.entry(name).or_default().extend([(expert, view)]),
            Destination::Halves(names) if view.shape()[1].is_multiple_of(2) => {
                halves.extend(names.into_iter().enumerate().map(|(half, name)| (name, view, half)));
            }
            _ => return Err(refused("has an odd number of rows")),
        }
    }
    if !groups.contains_key("token_embd.weight") && !architecture.is_projector() {
        return Err(Refusal("its weights have no token embedding".into()));
    }
    if architecture.tied_output {
        groups.remove("output.weight");
    }
    let stored =
        groups.into_iter().map(|(name, group)| Output::stored(name, &group, architecture, precision));
    let mut outputs = stored.collect::<Outcome<Vec<_>>>()?;
    for (name, view, half) in halves {
        let mut output = Output::stored(name, &[(None, view)].into(), architecture, precision)?;
        output.spec.dimensions[1] /= 2;
        output.contents = Contents::Stored { sources: vec![view], order: Order::Half(half) };
        outputs.push(output);
    }
    if let Some(divisors) = &architecture.rope_divisors {
        let (name, dimensions) = ("rope_freqs.weight".to_owned(), vec![divisors.len() as u64]);
        let spec = TensorSpec { name, ty: TensorType::F32, dimensions };
        outputs.push(Output { spec, contents: Contents::Computed(divisors) });
    }
    Ok(outputs)
}

impl<'a> Output<'a> {
    pub fn bytes(&self) -> u64 {
        self.spec.ty.tensor_bytes(&self.spec.dimensions).unwrap_or(0)
    }

    /// A number that the type cannot hold gives an error that wraps a [`Refusal`].
    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let mut encoded = Vec::new();
        let mut write_row = |row: &[f32]| {
            let largest = if self.spec.ty == TensorType::F32 { f32::MAX } else { f16::MAX.to_f32() };
            if !row.iter().fold(true, |fits, number| fits & (number.abs() <= largest)) {
                let TensorSpec { name, ty, .. } = &self.spec;
                return Err(io::Error::other(Refusal(format!(
                    "tensor `{name}` has a number that {ty} cannot hold"
                ))));
            }
            encoded.clear();
            encode(self.spec.ty, row, &mut encoded);
            output.write_all(&encoded)
        };
        match &self.contents {
            Contents::Computed(numbers) => write_row(numbers),
            Contents::Stored { sources, order } => {
                sources.iter().try_for_each(|source| for_each_row(source, *order, &mut write_row))
            }
        }
    }

    fn stored(
        name: String,
        group: &BTreeMap<Option<u32>, &'a TensorView<'a>>,
        architecture: &Architecture,
        precision: TensorType,
    ) -> Outcome<Self> {
        let sources: Vec<&TensorView> = group.values().copied().collect();
        let shape = sources[0].shape();
        let order = match architecture.interleaved_head {
            Some(head) if name.contains(".attn_q.") || name.contains(".attn_k.") => {
                if !head.is_multiple_of(2) || !shape[0].is_multiple_of(head) {
                    return Err(Refusal(format!(
                        "tensor `{name}` does not divide into even heads of {head}"
                    )));
                }
                Order::Interleaved(head)
            }
            _ if architecture.transposed_layers && name.starts_with("blk.") && shape.len() == 2 => {
                Order::Transposed
            }
            _ if name == "position_embd.weight" => {
                Order::After(architecture.bert.map_or(0, |bert| bert.first_position).min(shape[0] - 1))
            }
            _ => Order::Unchanged,
        };
        let mut dimensions: Vec<u64> = shape.iter().map(|&length| length as u64).collect();
        if let Order::After(skipped) = order {
            dimensions[0] -= skipped as u64;
        }
        if !matches!(order, Order::Transposed) {
            dimensions.reverse();
        }
        if !group.contains_key(&None) {
            if !(0..)
                .zip(group)
                .all(|(number, (&expert, view))| expert == Some(number) && view.shape() == shape)
            {
                return Err(Refusal(format!("an expert of `{name}` is missing or differs in shape")));
            }
            dimensions.push(sources.len() as u64);
        }
        // These are small, and rounding them costs more than it saves.
        let is_small = ["ffn_gate_inp", "position_embd", "token_types", "cls.", "patch_embd"]
            .iter()
            .any(|part| name.contains(part));
        let ty = if shape.len() == 1 || is_small {
            TensorType::F32
        } else if precision.tensor_bytes(&dimensions).is_some() {
            precision
        } else {
            TensorType::F16
        };
        Ok(Self { spec: TensorSpec { name, ty, dimensions }, contents: Contents::Stored { sources, order } })
    }
}

/// Each element of a vector counts as a row.
fn for_each_row(
    source: &TensorView,
    order: Order,
    mut visit: impl FnMut(&[f32]) -> io::Result<()>,
) -> io::Result<()> {
    let (outer, inner) = match *source.shape() {
        [experts, rows, columns] => (experts * rows, columns),
        ref shape => (shape[0], shape[1..].iter().product()),
    };
    let (rows, columns, stride) = match order {
        Order::Transposed => (inner, outer, inner),
        Order::Half(_) => (outer / 2, inner, 1),
        Order::After(skipped) => (outer - skipped, inner, 1),
        _ => (outer, inner, 1),
    };
    let mut numbers = Vec::with_capacity(columns);
    for row in 0..rows {
        let first = match order {
            Order::Unchanged => row * columns,
            Order::Transposed => row,
            Order::After(skipped) => (row + skipped) * columns,
            Order::Half(half) => {
                let count = source.shape()[1] / 2;
                (row + (row / count + half) * count) * columns
            }
            Order::Interleaved(head) => (row - row % head + row % head / 2 + row % 2 * (head / 2)) * columns,
        };
        numbers.clear();
        let data = source.data();
        match source.dtype() {
            Dtype::F32 => numbers.extend(elements(data, first, stride, columns).map(f32::from_le_bytes)),
            Dtype::F16 => numbers
                .extend(elements(data, first, stride, columns).map(|bits| f16::from_le_bytes(bits).to_f32())),
            _ => numbers.extend(
                elements(data, first, stride, columns).map(|bits| bf16::from_le_bytes(bits).to_f32()),
            ),
        }
        visit(&numbers)?;
    }
    Ok(())
}

fn elements<const N: usize>(
    data: &[u8],
    first: usize,
    stride: usize,
    count: usize,
) -> impl Iterator<Item = [u8; N]> {
    data.as_chunks().0[first..].iter().step_by(stride).take(count).copied()
}

fn encode(ty: TensorType, row: &[f32], bytes: &mut Vec<u8>) {
    match ty {
        TensorType::F32 => bytes.extend(row.iter().flat_map(|number| number.to_le_bytes())),
        TensorType::F16 => {
            let mut halves = vec![f16::ZERO; row.len()];
            halves.convert_from_f32_slice(row);
            bytes.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        }
        // A block of Q8_0 is a half-float scale and 32 signed bytes, the largest of them 127 in size.
        _ => {
            for block in row.chunks(ty.block_elements as usize) {
                let scale = block.iter().fold(0f32, |largest, number| largest.max(number.abs())) / 127.0;
                let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
                bytes.extend(f16::from_f32(scale).to_le_bytes());
                bytes.extend(block.iter().map(|number| (number * inverse).round() as i8 as u8));
            }
        }
    }
}

//! Adds LoRA adapters to a model.
//!
//! An adapter gives some matrices `W` a pair of thin ones, so that `W x` becomes `W x + scale * B (A x)`.
//! They stay apart from `W`, which therefore keeps its quantization. Here they join the model as tensors,
//! padded with zeros to a rank that kernels take. The importer then adds their matmuls.

use std::io::{self, BufWriter, Read, Write};

use sinter_gguf::{Metadata, Model, Tensor, TensorSpec, Writer};

use crate::import::lora::Names;
use crate::{Error, Result};

/// The columns of any matrix are a multiple of this.
const RANK_MULTIPLE: u64 = 32;

const MOST_RANK: u64 = 4096;

/// Its `A` is a table with a row for each token, and not a matrix with a column for each input.
const TABLE_SUFFIX: &str = "token_embd.weight";

pub struct Adapter {
    /// From [`Model::open_adapter`].
    pub file: Model,
    pub scale: f32,
}

/// One adapter's change to one matrix.
struct Pair<'a> {
    file: &'a Model,
    base: &'a str,
    /// Each with the dimension that is the rank.
    factors: [(&'a Tensor, usize); 2],
    scale: f32,
}

/// Returns warnings.
pub fn add_adapters(model: &mut Model, adapters: &[Adapter]) -> Result<Vec<String>> {
    let (mut pairs, mut warnings) = (Vec::new(), Vec::new());
    for adapter in adapters {
        let path = adapter.file.files()[0].path.display();
        let found = adapter.pairs(model).map_err(|reason| Error::Refused(format!("{path}: {reason}")))?;
        if adapter.file.tensors().iter().any(is_norm) {
            warnings.push(format!("{path}: its norms are left out, as in llama.cpp"));
        }
        pairs.extend(found);
    }
    if pairs.is_empty() {
        return Ok(warnings);
    }

    let architecture: &str =
        model.metadata().require("general.architecture").map_err(crate::ImportError::from)?;
    let (mut keys, mut specs) = (Metadata::default(), Vec::new());
    for pair in &pairs {
        let key = |names: &Names| format!("{architecture}.{}", names.scale);
        let names = Names::each(pair.base).find(|names| keys.value(&key(names)).is_none());
        let names = names.expect("there is no end to the names");
        keys.insert(key(&names), pair.scale);
        specs.extend(
            pair.factors
                .iter()
                .zip([names.a, names.b])
                .map(|(&(tensor, axis), name)| padded(tensor, axis, name)),
        );
    }
    let write = || {
        let mut writer = Writer::new(BufWriter::new(tempfile::tempfile()?), &keys, &specs)?;
        let sources =
            pairs.iter().flat_map(|pair| pair.factors.map(|(tensor, _)| (pair.file.data(tensor), tensor)));
        for ((data, tensor), spec) in sources.zip(&specs) {
            write_padded(&mut writer, data, tensor, spec)?;
        }
        io::Result::Ok(writer.finish()?.into_inner()?)
    };
    let file = write()
        .map_err(|error| Error::Refused(format!("cannot write the adapters to a temporary file: {error}")))?;
    adapters.iter().try_for_each(|adapter| adapter.file.check_unchanged())?;
    model.extend(file, "LoRA adapters")?;
    Ok(warnings)
}

impl Adapter {
    fn pairs<'a>(&'a self, model: &Model) -> Result<Vec<Pair<'a>>, String> {
        let (keys, tensors) = (self.file.metadata(), self.file.tensors());
        let text = |keys: &Metadata, key| keys.require::<String>(key).map_err(|error| error.to_string());
        let (own, base) =
            (text(keys, "general.architecture")?, text(model.metadata(), "general.architecture")?);
        if text(keys, "adapter.type")? != "lora" || keys.value("adapter.alora.invocation_tokens").is_some() {
            return Err("only plain LoRA adapters are supported, which apply to every token".into());
        } else if own != base {
            return Err(format!("it is for the architecture {own:?}, and the model has {base:?}"));
        }
        let alpha: f32 = keys.get("adapter.lora.alpha").map_err(|error| error.to_string())?.unwrap_or(0.0);

        let mut pairs = Vec::new();
        for tensor in tensors.iter().filter(|tensor| !is_norm(tensor)) {
            let name = &tensor.name;
            let base = name.strip_suffix(".lora_a").or(name.strip_suffix(".lora_b"));
            let base = base.ok_or_else(|| format!("tensor `{name}` is no part of a LoRA pair"))?;
            let [Some(a), Some(b)] =
                ["a", "b"].map(|factor| self.file.tensor(&format!("{base}.lora_{factor}")))
            else {
                return Err(format!("tensor `{name}` lacks the other half of its pair"));
            };
            if tensor == a {
                let a_axis = rank_axis(model.tensor(base), base, a, b)?;
                let scale = if alpha == 0.0 { self.scale } else { self.scale * alpha / shape(b)[0] as f32 };
                if !scale.is_finite() {
                    return Err(format!(
                        "its alpha of {alpha} and the scale of {} give no finite factor",
                        self.scale
                    ));
                }
                pairs.push(Pair { file: &self.file, base, factors: [(a, a_axis), (b, 0)], scale });
            }
        }
        if pairs.is_empty() { Err("it has no LoRA tensors".into()) } else { Ok(pairs) }
    }
}

fn is_norm(tensor: &Tensor) -> bool {
    tensor.name.ends_with("_norm.weight")
}

/// The dimension of `a` that is the rank, if the pair suits the model's tensor.
fn rank_axis(base: Option<&Tensor>, name: &str, a: &Tensor, b: &Tensor) -> Result<usize, String> {
    let base =
        base.ok_or_else(|| format!("the model has no tensor `{name}`; is the adapter for another model?"))?;
    let ([columns, rows, count, more], [rank, ..]) = (shape(base), shape(b));
    let (axis, expected) = match name.ends_with(TABLE_SUFFIX) {
        true => (0, [[rank, rows, 1, 1], [rank, columns, 1, 1]]),
        false => (1, [[columns, rank, count, more], [rank, rows, count, more]]),
    };
    if [shape(a), shape(b)] != expected || base.dimensions.len() < 2 {
        return Err(format!(
            "its factors of {:?} and {:?} do not fit `{name}` of {:?}; is the adapter for another model?",
            a.dimensions, b.dimensions, base.dimensions
        ));
    }
    if !(1..=MOST_RANK).contains(&rank) {
        return Err(format!("`{name}` has rank {rank}, which must be from 1 to {MOST_RANK}"));
    }
    Ok(axis)
}

/// Writers leave out outer dimensions of one.
fn shape(tensor: &Tensor) -> [u64; 4] {
    std::array::from_fn(|axis| tensor.dimensions.get(axis).copied().unwrap_or(1))
}

fn padded(tensor: &Tensor, axis: usize, name: String) -> TensorSpec {
    let mut dimensions = shape(tensor).to_vec();
    dimensions[axis] = dimensions[axis].next_multiple_of(RANK_MULTIPLE);
    TensorSpec { name, ty: tensor.ty, dimensions }
}

/// Bytes of zero are the number zero in every type, so the padding adds nothing to any sum.
fn write_padded(writer: &mut impl Write, data: &[u8], tensor: &Tensor, spec: &TensorSpec) -> io::Result<()> {
    let row_bytes =
        |columns: u64| columns / u64::from(tensor.ty.block_elements) * u64::from(tensor.ty.block_bytes);
    let [columns, rows, ..] = shape(tensor);
    let (narrow, wide) = (row_bytes(columns), row_bytes(spec.dimensions[0]));
    for matrix in data.chunks((narrow * rows) as usize) {
        for row in matrix.chunks(narrow as usize) {
            writer.write_all(row)?;
            io::copy(&mut io::repeat(0).take(wide - narrow), writer)?;
        }
        io::copy(&mut io::repeat(0).take(wide * (spec.dimensions[1] - rows)), writer)?;
    }
    Ok(())
}

//! The end of a model that embeds or ranks texts: one row for each text, and what is applied to it.

use sinter_gguf::Model;
use sinter_ir::{Op, Pool, Unary, ValueId};
use sinter_plan::{Embedding, Pooling};

use super::primitives::{Norm, project};
use crate::import::hyperparameters::{Hyperparameters, limits};
use crate::import::{ImportError, ImportOptions, Importer, Result};

/// The architectures that can do nothing else.
const ENCODERS: [&str; 4] = ["bert", "gemma-embedding", "modern-bert", "nomic-bert"];

/// What an architecture's classifier does where its file is silent.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// The row that it reads.
    pub pooling: Pooling,
    pub activation: Unary,
}

/// There is none for a model that generates.
pub fn pooling_of(model: &Model, keys: Hyperparameters, options: ImportOptions) -> Result<Option<Pooling>> {
    let is_classifier = ["cls.weight", "cls.output.weight"].iter().any(|name| model.tensor(name).is_some());
    // Files of rerankers often name no pooling, and sentence-transformers takes the mean of a plain encoder.
    let usual = ENCODERS.contains(&keys.architecture).then_some(match is_classifier {
        true => Pooling::Rank,
        false => Pooling::Mean,
    });
    Ok(options.pooling.or(stated(keys, "pooling_type")?).or(usual))
}

impl Head {
    pub const BERT: Self = Self { pooling: Pooling::Cls, activation: Unary::Tanh };
    pub const DECODER: Self = Self { pooling: Pooling::Last, ..Self::BERT };

    /// `rows` has the final state of each token.
    pub fn build(self, model: &mut Importer, rows: ValueId) -> Result<ValueId> {
        let pooling = model.pooling.expect("only a model that embeds has this head");
        let is_causal = model.keys.get("attention.causal")? != Some(false);
        let own = match pooling {
            Pooling::Rank if self.pooling == Pooling::Last && !is_causal => Pooling::Cls,
            Pooling::Rank => stated(model.keys, "classifier.pooling_type")?.unwrap_or(self.pooling),
            other => other,
        };
        let op = if own == Pooling::Mean { Op::Collect(Pool::Span) } else { Op::SelectOutputs };
        let pooled = model.op("pooled", op, &[rows])?;

        // Qwen's rerankers have the logits of "yes" and "no" for their classes.
        let softmax = pooling == Pooling::Rank && matches!(model.keys.architecture, "qwen3" | "qwen3vl");
        model.embedding = Some(Embedding { pooling, selects_first: own == Pooling::Cls, softmax });
        let output =
            if pooling == Pooling::Rank { self.classify(model, pooled) } else { dense(model, pooled) }?;
        for stem in ["output", "cls", "cls.norm", "cls.output", "dense_2", "dense_3"] {
            ["weight", "bias"].iter().for_each(|role| model.ignore(&format!("{stem}.{role}")));
        }
        Ok(output)
    }

    fn classify(self, model: &mut Importer, mut x: ValueId) -> Result<ValueId> {
        let width = model.width;
        if !model.has("cls.weight") && !model.has("cls.output.weight") {
            return Err(ImportError::Unsupported("ranking with a model that has no classifier".into()));
        }
        if model.has("cls.weight") {
            let activation = match model.keys.get("classifier.activation")? {
                None => self.activation,
                Some("gelu") => Unary::GeluErf,
                Some("silu") => Unary::Silu,
                Some("tanh") => Unary::Tanh,
                Some(other) => return Err(ImportError::Unsupported(format!("a classifier with {other:?}"))),
            };
            x = project(model, "cls", x, width, width)?;
            x = model.unary("cls.activated", activation, x)?;
            if model.has("cls.norm.weight") {
                x = Norm::Centered.apply(model, "cls.norm", x, width)?;
            }
        }
        Ok(project_if_present(model, "cls.output", x, width)?.0)
    }
}

/// The `Dense` modules of sentence-transformers.
fn dense(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let (x, width) = project_if_present(model, "dense_2", x, model.width)?;
    Ok(project_if_present(model, "dense_3", x, width)?.0)
}

/// Also returns the width of the result.
fn project_if_present(model: &mut Importer, stem: &str, x: ValueId, width: u32) -> Result<(ValueId, u32)> {
    let Ok(rows) = model.rows_of(&format!("{stem}.weight")) else { return Ok((x, width)) };
    let rows = rows.min(limits::WIDTH.into()) as u32;
    Ok((project(model, stem, x, width, rows)?, rows))
}

/// llama.cpp numbers them from 1, and has -1 and 0 for none.
fn stated(keys: Hyperparameters, key: &str) -> Result<Option<Pooling>> {
    match keys.get::<i64>(key)? {
        None | Some(-1 | 0 | 0xffff_ffff) => Ok(None),
        Some(code @ 1..=4) => {
            Ok(Some([Pooling::Mean, Pooling::Cls, Pooling::Last, Pooling::Rank][code as usize - 1]))
        }
        Some(other) => Err(ImportError::Unsupported(format!("pooling {other} (`{}`)", keys.full_name(key)))),
    }
}

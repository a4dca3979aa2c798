//! Rotary position embeddings and the ways of stretching them.

use std::f32::consts::TAU;

use sinter_ir::{Angles, Op, Pairing, ValueId};

use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

/// Which two numbers of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeLayout {
    Adjacent,
    /// Number `i` with number `i + rotated / 2`.
    Halves,
}

/// The rope of one layer, as its keys describe it.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub angles: Angles,
    /// How many times YaRN stretches the context, if it is in use.
    pub yarn_factor: Option<f32>,
}

/// YaRN keeps pairs that turn more often than the first over the original context, and fully
/// stretches those that turn less often than the second.
const YARN_TURNS: (f32, f32) = (32.0, 1.0);

impl Rope {
    pub fn read(model: &Importer, head_size: u32) -> Result<Self> {
        let keys = model.keys;
        let rotated = keys.count("rope.dimension_count", head_size)?.unwrap_or(head_size);
        let base = keys.number("rope.freq_base")?.unwrap_or(10_000.0);
        if !rotated.is_multiple_of(2) || base <= 1.0 {
            return Err(ImportError::Inconsistent(format!(
                "rope needs an even count of numbers and a base above 1, not {rotated} and {base}"
            )));
        }
        let factor = match keys.number("rope.scaling.factor")? {
            Some(_) => keys.factor("rope.scaling.factor")?,
            None => keys.factor("rope.scale_linear")?,
        };
        let magnitude = keys.factor("rope.scaling.attn_factor")?;
        let mut angles = Angles { pairs: rotated / 2, base, scale: 1.0 / factor, ramp: None, magnitude };
        let mut yarn_factor = None;
        match keys.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => angles.scale = 1.0,
            "linear" => {}
            "yarn" => {
                let stated = keys.count_or_zero("rope.scaling.original_context_length", limits::CONTEXT)?;
                let original = if stated == 0 { model.trained_context } else { stated };
                angles.ramp = Some(yarn_ramp(rotated, base, original));
                angles.magnitude *= yarn_magnitude(factor, 0.1);
                yarn_factor = Some(factor);
            }
            other => return Err(ImportError::Unsupported(format!("rope scaling of type {other:?}"))),
        }
        Ok(Self { angles, yarn_factor })
    }

    /// The order of weight rows that lets a rope of adjacent pairs stand in for `layout`.
    pub fn pairing(&self, layout: RopeLayout, head_size: u32) -> Option<Pairing> {
        (layout == RopeLayout::Halves).then_some(Pairing { head_size, rotated: 2 * self.angles.pairs })
    }

    pub fn apply(&self, model: &mut Importer, name: &str, x: ValueId, head_size: u32) -> Result<ValueId> {
        let angles = self.shared_angles(model)?;
        model.op(&format!("{name}.turned"), Op::Rope { head_size }, &[x, angles])
    }

    fn shared_angles(&self, model: &mut Importer) -> Result<ValueId> {
        if let Some(&(_, known)) = model.angles.iter().find(|(angles, _)| *angles == self.angles) {
            return Ok(known);
        }
        let angles = model.within(None, |model| {
            let divisors = model.optional_vector("rope_freqs.weight", self.angles.pairs)?;
            let divisors = divisors.map(|divisors| model.weight(divisors));
            model.op("angles", Op::Angles(self.angles), divisors.as_slice())
        })?;
        model.angles.push((self.angles, angles));
        Ok(angles)
    }
}

/// YaRN's correction for the flatter attention of a stretched context.
pub fn yarn_magnitude(factor: f32, log_multiplier: f32) -> f32 {
    1.0 + log_multiplier * factor.max(1.0).ln()
}

fn yarn_ramp(rotated: u32, base: f32, original_context: u32) -> (f32, f32) {
    let pair_that_turns =
        |turns: f32| rotated as f32 * (original_context as f32 / (turns * TAU)).ln() / (2.0 * base.ln());
    let (fast, slow) = YARN_TURNS;
    (pair_that_turns(fast).floor().max(0.0), pair_that_turns(slow).ceil().min(rotated as f32 - 1.0))
}

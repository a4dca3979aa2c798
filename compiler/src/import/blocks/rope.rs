//! Rotary position embeddings and the ways of stretching them.

use std::f32::consts::TAU;

use sinter_gguf::{FromValue, Value};
use sinter_ir::{Angles, Op, Pairing, Sections, ValueId};

use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

/// Which two numbers of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeLayout {
    Adjacent,
    /// Number `i` with number `i + rotated / 2`.
    Halves,
}

impl RopeLayout {
    /// A model that also takes images has sections of its rope for their axes, and then turns halves. Text has
    /// the same position on every axis, which leaves the ordinary rope.
    pub fn unless_sectioned(self, model: &Importer) -> Self {
        let is_used = |section: &Value| i64::from_value(section).is_some_and(|pairs| pairs > 0);
        match model.keys.value("rope.dimension_sections") {
            Some(Value::Array(sections))
                if sections.iter().take(2).filter(|each| is_used(each)).count() == 2 =>
            {
                Self::Halves
            }
            _ => self,
        }
    }
}

/// The rope of one layer, as its keys describe it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub angles: Angles,
    /// The tensor whose numbers divide the frequencies.
    pub divisors: Option<&'static str>,
    /// How many times YaRN stretches the context, if it is in use.
    pub yarn_factor: Option<f32>,
}

/// YaRN keeps pairs that turn more often than the first over the original context, and fully
/// stretches those that turn less often than the second.
const YARN_TURNS: (f32, f32) = (32.0, 1.0);
/// A kernel holds a table of them.
const MOST_TEMPERATURE_STEPS: u32 = 4096;

impl Rope {
    pub fn read(model: &mut Importer, head_size: u32) -> Result<Self> {
        Self::read_with_base(model, head_size, None)
    }

    pub fn read_with_base(model: &mut Importer, head_size: u32, base: Option<f32>) -> Result<Self> {
        let keys = model.keys;
        let rotated = keys.count("rope.dimension_count", head_size)?.unwrap_or(head_size);
        let base = base.or(keys.number("rope.freq_base")?).unwrap_or(10_000.0);
        let mut angles = plain_angles(rotated, base)?;
        angles.sections = sections(model)?;
        let original = original_context(model)?;
        let factor = match keys.number("rope.scaling.factor")? {
            Some(_) => keys.factor("rope.scaling.factor")?,
            None => keys.factor("rope.scale_linear")?,
        };
        (angles.scale, angles.magnitude) = (1.0 / factor, keys.factor("rope.scaling.attn_factor")?);
        let mut yarn_factor = None;
        match keys.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => angles.scale = 1.0,
            "linear" | "longrope" => {}
            "yarn" => {
                let fast = keys.cap("rope.scaling.yarn_beta_fast")?.unwrap_or(YARN_TURNS.0);
                let slow = keys.cap("rope.scaling.yarn_beta_slow")?.unwrap_or(YARN_TURNS.1);
                angles.ramp = Some(yarn_ramp(rotated, base, original, (fast, slow)));
                let undone = keys.number("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
                angles.magnitude *= yarn_magnitude(factor, 0.1) / yarn_magnitude(factor, 0.1 * undone);
                yarn_factor = Some(factor);
            }
            other => return Err(ImportError::Unsupported(format!("rope scaling of type {other:?}"))),
        }
        Ok(Self { angles, divisors: divisors(model, original)?, yarn_factor })
    }

    /// The rope of a sliding layer that never needs stretching, and has keys of its own.
    pub fn read_local(model: &Importer, head_size: u32, base: Option<f32>) -> Result<Self> {
        let keys = model.keys;
        let rotated = match keys.count("rope.dimension_count_swa", head_size)? {
            None => keys.count("rope.dimension_count", head_size)?,
            stated => stated,
        };
        let base = keys
            .number("rope.freq_base_swa")?
            .or(base)
            .or(keys.number("rope.freq_base")?)
            .unwrap_or(10_000.0);
        let magnitude = keys.factor("rope.scaling.attn_factor")?;
        let angles = Angles { magnitude, ..plain_angles(rotated.unwrap_or(head_size), base)? };
        Ok(Self { angles, divisors: None, yarn_factor: None })
    }

    pub fn unstretched(self) -> Self {
        Self {
            angles: Angles { scale: 1.0, ramp: None, magnitude: 1.0, ..self.angles },
            yarn_factor: None,
            ..self
        }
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
        if let Some(&(_, known)) = model.angles.iter().find(|(rope, _)| rope == self) {
            return Ok(known);
        }
        let angles = model.within(None, |model| {
            let divisors = self.divisors.map(|name| model.vector(name, self.angles.pairs)).transpose()?;
            let divisors = divisors.map(|divisors| model.weight(divisors));
            model.op("angles", Op::Angles(self.angles), divisors.as_slice())
        })?;
        model.angles.push((*self, angles));
        Ok(angles)
    }
}

/// Multiplies queries by a factor that steps up with each original context, if the file asks for one.
pub fn temper(model: &mut Importer, queries: ValueId) -> Result<ValueId> {
    let Some(scale) = model.keys.cap("attention.temperature_scale")? else { return Ok(queries) };
    let (length, context) = (original_context(model)?, context(model));
    if context <= length {
        return Ok(queries);
    } else if context / length > MOST_TEMPERATURE_STEPS {
        return Err(ImportError::Unsupported(format!(
            "an attention temperature that changes every {length} positions"
        )));
    }
    let op = Op::Temperature { length, scale };
    let factors =
        model.temperature.map_or_else(|| model.within(None, |model| model.op("temperature", op, &[])), Ok)?;
    model.temperature = Some(factors);
    model.mul("attn_q.tempered", queries, factors)
}

/// Only a model that is given images needs them.
fn sections(model: &Importer) -> Result<Option<Sections>> {
    let key = "rope.dimension_sections";
    if model.images.is_none() || model.keys.value(key).is_none() {
        return Ok(None);
    }
    let interleaved = model.keys.architecture.starts_with("qwen3");
    let pairs = model.keys.indexes(key, limits::HEAD_SIZE)?.first_chunk().copied();
    Ok(pairs.filter(|[_, height, _]| *height > 0).map(|pairs| Sections { pairs, interleaved }))
}

fn original_context(model: &Importer) -> Result<u32> {
    let stated = model.keys.count_or_zero("rope.scaling.original_context_length", limits::CONTEXT)?;
    Ok(if stated == 0 { model.trained_context } else { stated })
}

pub(super) fn context(model: &Importer) -> u32 {
    if model.options.context == 0 { model.trained_context } else { model.options.context }
}

/// YaRN's correction for the flatter attention of a stretched context.
pub fn yarn_magnitude(factor: f32, log_multiplier: f32) -> f32 {
    1.0 + log_multiplier * factor.max(1.0).ln()
}

fn plain_angles(rotated: u32, base: f32) -> Result<Angles> {
    if !rotated.is_multiple_of(2) || base <= 1.0 {
        return Err(ImportError::Inconsistent(format!(
            "rope needs an even count of numbers and a base above 1, not {rotated} and {base}"
        )));
    }
    Ok(Angles::plain(rotated / 2, base))
}

/// LongRoPE has one set of divisors for contexts up to the original, and one for longer ones.
fn divisors(model: &mut Importer, original_context: u32) -> Result<Option<&'static str>> {
    const LONG_ROPE: [&str; 2] = ["rope_factors_short.weight", "rope_factors_long.weight"];
    model.within(None, |model| {
        if !LONG_ROPE.iter().any(|name| model.has(name)) {
            return Ok(Some("rope_freqs.weight").filter(|name| model.has(name)));
        }
        let is_long = context(model) > original_context;
        model.ignore(LONG_ROPE[usize::from(!is_long)]);
        Ok(Some(LONG_ROPE[usize::from(is_long)]))
    })
}

fn yarn_ramp(rotated: u32, base: f32, original_context: u32, (fast, slow): (f32, f32)) -> (f32, f32) {
    let pair_that_turns =
        |turns: f32| rotated as f32 * (original_context as f32 / (turns * TAU)).ln() / (2.0 * base.ln());
    (pair_that_turns(fast).floor().max(0.0), pair_that_turns(slow).ceil().min(rotated as f32 - 1.0))
}

//! Feed-forward blocks that every token passes through whole.

use sinter_ir::{Unary, ValueId};

use super::primitives::{apply_linear, project};
use crate::import::hyperparameters::limits;
use crate::import::parameter::interleaved;
use crate::import::{Importer, Result};

/// How a block's gate meets its other projection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Silu,
    Gelu,
    GeluErf,
    /// `gate * sigmoid(slope * gate) * (up + 1)`, after both are held to `limit`: the gate only from above.
    Clamped {
        slope: f32,
        limit: f32,
    },
    /// SiLU, with the activated gate held below this limit, and the other projection within it.
    Held(f32),
    /// The same, but the gate is held before its activation.
    Limited(f32),
    /// The block has no gate, and squares what is positive of its one projection.
    SquaredRelu,
}

impl Gate {
    /// A whole block, with the tensors whose stems end in `suffix`.
    pub fn block(self, model: &mut Importer, suffix: &str, x: ValueId, hidden: u32) -> Result<ValueId> {
        let mut widen = |stem: &str| project(model, &format!("{stem}{suffix}"), x, model.width, hidden);
        let gate = self.has_matrix().then(|| widen("ffn_gate")).transpose()?;
        let up = widen("ffn_up")?;
        let gate = gate.unwrap_or(up);
        let gated = self.apply(model, suffix, gate, up)?;
        project(model, &format!("ffn_down{suffix}"), gated, hidden, model.width)
    }

    pub(super) fn has_matrix(self) -> bool {
        self != Self::SquaredRelu
    }

    pub(super) fn apply(
        self,
        model: &mut Importer,
        suffix: &str,
        gate: ValueId,
        mut up: ValueId,
    ) -> Result<ValueId> {
        let mut unary = |name: &str, unary, x| model.unary(&format!("ffn_{name}{suffix}"), unary, x);
        let gate = match self {
            Self::Silu => unary("silu", Unary::Silu, gate)?,
            Self::Gelu => unary("gelu", Unary::Gelu, gate)?,
            Self::GeluErf => unary("gelu", Unary::GeluErf, gate)?,
            Self::Held(limit) => {
                up = unary("up_held", Unary::Clamp { low: -limit, high: limit }, up)?;
                let activated = unary("silu", Unary::Silu, gate)?;
                unary("gate_held", Unary::Clamp { low: f32::MIN, high: limit }, activated)?
            }
            Self::Limited(limit) => {
                up = unary("up_held", Unary::Clamp { low: -limit, high: limit }, up)?;
                let held = unary("gate_held", Unary::Clamp { low: f32::MIN, high: limit }, gate)?;
                unary("silu", Unary::Silu, held)?
            }
            Self::SquaredRelu => {
                up = unary("relu", Unary::Clamp { low: 0.0, high: f32::MAX }, up)?;
                up
            }
            Self::Clamped { slope, limit } => {
                up = unary("up_held", Unary::Clamp { low: -limit, high: limit }, up)?;
                up = unary("up_raised", Unary::Offset(1.0), up)?;
                let held = unary("gate_held", Unary::Clamp { low: f32::MIN, high: limit }, gate)?;
                let steep = unary("gate_steep", Unary::Scale(slope), held)?;
                let activated = unary("silu", Unary::Silu, steep)?;
                unary("swish", Unary::Scale(slope.recip()), activated)?
            }
        };
        model.mul(&format!("ffn_gated{suffix}"), gate, up)
    }
}

/// The SwiGLU block of a layer without experts.
pub fn dense_feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Gate::Silu.block(model, "", x, hidden_width(model)?)
}

/// SwiGLU whose `ffn_up` begins with the rows of the gate.
pub fn joined_feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    joined_gated_feed_forward(model, Gate::Silu, x)
}

/// The same with any gate.
pub fn joined_gated_feed_forward(model: &mut Importer, kind: Gate, x: ValueId) -> Result<ValueId> {
    let hidden = hidden_width(model)?;
    let joined = model.linear("ffn_up", 2 * hidden, model.width)?;
    let [gate_rows, up_rows] = interleaved([hidden; 2]);
    let gate = apply_linear(model, "ffn_gate", joined.part("gate", gate_rows), x)?;
    let up = apply_linear(model, "ffn_up", joined.part("up", up_rows), x)?;
    let gated = kind.apply(model, "", gate, up)?;
    project(model, "ffn_down", gated, hidden, model.width)
}

pub fn gelu_feed_forward(model: &mut Importer, gelu: Unary, x: ValueId) -> Result<ValueId> {
    let hidden = hidden_width(model)?;
    let up = project(model, "ffn_up", x, model.width, hidden)?;
    let activated = model.unary("ffn_gelu", gelu, up)?;
    project(model, "ffn_down", activated, hidden, model.width)
}

pub fn hidden_width(model: &Importer) -> Result<u32> {
    model.keys.required_count("feed_forward_length", limits::WIDTH)
}

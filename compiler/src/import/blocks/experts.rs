//! A mixture of gated feed-forward blocks, of which each token passes through a few.

use sinter_ir::{Binary, ExpertGroups, Gating, Op, Route, ValueId, WeightShape};

use super::feed_forward::{Gate, hidden_width};
use super::primitives::project;
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Parameter, interleaved};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// The inner width of one expert.
    pub hidden: u32,
    pub gate: Gate,
    pub gating: Gating,
    /// Makes the factors of the chosen experts sum to one.
    pub normalize: bool,
    pub scale: f32,
    /// The width that the experts read and write, if it is not the stream's.
    pub latent: Option<u32>,
    /// A table lists the experts of each token id.
    pub by_token: bool,
}

impl Experts {
    /// Experts whose factors are a softmax over the chosen ones.
    pub fn softmax(hidden: u32) -> Self {
        Self {
            hidden,
            gate: Gate::Silu,
            gating: Gating::Softmax,
            normalize: true,
            scale: 1.0,
            latent: None,
            by_token: false,
        }
    }

    /// Experts that are routed as the keys say. `gating` holds where those name none.
    pub fn read(model: &Importer, gating: Gating) -> Result<Self> {
        Ok(Self {
            normalize: model.keys.get("expert_weights_norm")?.unwrap_or(false),
            scale: model.keys.factor("expert_weights_scale")?,
            ..Self::normalized(model, gating)?
        })
    }

    /// Experts whose factors sum to one, so that the keys give only the gating.
    pub fn normalized(model: &Importer, gating: Gating) -> Result<Self> {
        let keys = model.keys;
        Ok(Self {
            gating: match keys.get::<u32>("expert_gating_func")?.unwrap_or(0) {
                0 => gating,
                1 => Gating::Softmax,
                2 => Gating::Sigmoid,
                4 => Gating::RootSoftplus,
                other => return Err(ImportError::Unsupported(format!("expert gating function {other}"))),
            },
            ..Self::softmax(expert_width(model)?)
        })
    }

    /// With an expert that every token passes through, if the layer has one.
    pub fn build_with_shared(self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        let routed = self.build(model, x)?;
        self.add_shared(model, self.gate, x, routed)
    }

    pub fn add_shared(
        self,
        model: &mut Importer,
        gate: Gate,
        x: ValueId,
        routed: ValueId,
    ) -> Result<ValueId> {
        let count = model.keys.count_or_zero("expert_shared_count", limits::EXPERTS)?;
        let hidden = match model.keys.count_or_zero("expert_shared_feed_forward_length", limits::WIDTH)? {
            0 if count == 0 && !model.has("ffn_up_shexp.weight") => return Ok(routed),
            0 => count.max(1) * self.hidden,
            stated => stated,
        };
        let shared = gate.block(model, "_shexp", x, hidden)?;
        model.add("ffn_all_experts", shared, routed)
    }

    pub fn build(self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        self.build_routed_by(model, x, x)
    }

    /// The router reads `cue`, and the experts `x`.
    pub fn build_routed_by(self, model: &mut Importer, cue: ValueId, x: ValueId) -> Result<ValueId> {
        let mut count = model.keys.required_count("expert_count", limits::EXPERTS)?;
        // The layers of a pruned model each keep some of their experts.
        if !self.gate.has_matrix() {
            count = model.rows_of("ffn_gate_inp.weight")?.clamp(1, count.into()) as u32;
        }
        let (routing, width) = (self.route(model, cue, count)?, self.latent.unwrap_or(model.width));
        let (to_gate, to_up) = if model.has("ffn_gate_up_exps.weight") {
            let joined = model.matrices("ffn_gate_up_exps.weight", count, 2 * self.hidden, width)?;
            let [gate_rows, up_rows] = interleaved([self.hidden; 2]);
            (Some(joined.part("gate", gate_rows)), joined.part("up", up_rows))
        } else {
            let mut widening = |stem| expert_matrices(model, stem, count, self.hidden, width);
            (self.gate.has_matrix().then(|| widening("ffn_gate")).transpose()?, widening("ffn_up")?)
        };
        let to_stream = expert_matrices(model, "ffn_down", count, width, self.hidden)?;

        let multiply = |model: &mut Importer,
                        stem: &str,
                        matrices: Parameter,
                        rows: u32,
                        x: ValueId|
         -> Result<ValueId> {
            let matrices = model.weight(matrices);
            let mut result = model.op(stem, Op::Matmul, &[matrices, x, routing])?;
            for (tensor, binary, (outer, inner)) in
                [("scale", Binary::Mul, (1, count)), ("bias", Binary::Add, (count, rows))]
            {
                let name = format!("{stem}.{tensor}");
                if model.has(&name) {
                    let parts = model.flattened(&name, outer, inner)?;
                    let parts = model.weight(parts);
                    result = model.op(
                        &format!("{stem}.with_{tensor}"),
                        Op::Binary(binary),
                        &[result, parts, routing],
                    )?;
                }
            }
            Ok(result)
        };
        let gate =
            to_gate.map(|to_gate| multiply(model, "ffn_gate_exps", to_gate, self.hidden, x)).transpose()?;
        let up = multiply(model, "ffn_up_exps", to_up, self.hidden, x)?;
        let gated = self.gate.apply(model, "_exps", gate.unwrap_or(up), up)?;
        let down = multiply(model, "ffn_down_exps", to_stream, width, gated)?;
        model.op("ffn_combined", Op::Combine, &[down, routing])
    }

    fn route(self, model: &mut Importer, x: ValueId, count: u32) -> Result<ValueId> {
        let Self { gating, normalize, scale, by_token, .. } = self;
        let route = Route {
            used: experts_used(model)?,
            gating,
            groups: groups(model, count)?,
            normalize,
            scale,
            by_token,
        };
        let mut inputs = vec![project(model, "ffn_gate_inp", x, model.width, count)?];
        if by_token {
            let table = model.integers("ffn_gate_tid2eid.weight", model.vocabulary, route.used)?;
            inputs.push(model.weight(table));
        } else if let Some(bias) = model.optional_vector("exp_probs_b.bias", count)? {
            inputs.push(model.weight(bias));
        }
        model.op("routing", Op::Route(route), &inputs)
    }
}

/// Whether the current layer is one of the first few, which have no experts.
pub fn is_dense_layer(model: &Importer) -> Result<bool> {
    Ok(model.keys.layer < model.keys.count_or_zero("leading_dense_block_count", limits::LAYERS)?)
}

/// Zero for a dense model.
pub fn expert_count(model: &Importer) -> Result<u32> {
    model.keys.count_or_zero("expert_count", limits::EXPERTS)
}

/// The inner width of one expert.
pub fn expert_width(model: &Importer) -> Result<u32> {
    match model.keys.count_or_zero("expert_feed_forward_length", limits::WIDTH)? {
        0 => Ok(hidden_width(model)?.div_ceil(experts_used(model)?)),
        stated => Ok(stated),
    }
}

fn experts_used(model: &Importer) -> Result<u32> {
    let count = model.keys.required_count("expert_count", limits::EXPERTS)?;
    model.keys.required_count("expert_used_count", count)
}

/// There are none where the groups would not narrow the choice.
fn groups(model: &Importer, experts: u32) -> Result<Option<ExpertGroups>> {
    let count = model.keys.count_or_zero("expert_group_count", experts)?;
    if count <= 1 {
        return Ok(None);
    }
    let used = model.keys.required_count("expert_group_used_count", count)?;
    Ok((used < count).then_some(ExpertGroups { count, used }))
}

/// `STEM_exps.weight`, or in older files `STEM.0.weight`, `STEM.1.weight` and so on.
fn expert_matrices(
    model: &mut Importer,
    stem: &str,
    count: u32,
    rows: u32,
    columns: u32,
) -> Result<Parameter> {
    let merged_name = format!("{stem}_exps.weight");
    if !model.has(&format!("{stem}.0.weight")) {
        return model.matrices(&merged_name, count, rows, columns);
    }
    let first = model.matrix(&format!("{stem}.0.weight"), rows, columns)?;
    let mut weight = first.weight;
    weight.shape = WeightShape::Matrices { count, rows, columns };
    for expert in 1..count {
        let next = model.matrix(&format!("{stem}.{expert}.weight"), rows, columns)?;
        if next.weight.format != weight.format {
            return Err(ImportError::Unsupported(format!(
                "a mix of types among one layer's experts (`{}` is {}, `{}` is {})",
                first.name, weight.format, next.name, next.weight.format
            )));
        }
        weight.source.tensors.push(next.name);
    }
    Ok(Parameter { name: model.full_name(&merged_name), weight })
}

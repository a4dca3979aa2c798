//! The nodes whose device the user has fixed.

use std::collections::HashMap;

use regex_lite::Regex;
use sinter_ir::{Graph, Op, Operation, Type};

use super::{Device, HOST, Site, devices};
use crate::{Constraints, Error, Override, Result};

pub struct Pins(HashMap<Site, u32>);

/// An override, and whether it has matched a tensor.
struct Rule {
    regex: Regex,
    device: u32,
    has_matched: bool,
}

impl Pins {
    pub fn new(
        graphs: &[&Graph],
        devices: &[Device],
        constraints: &Constraints,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut rules: Vec<Rule> =
            constraints.overrides.iter().map(|each| Rule::new(each, devices)).collect::<Result<_>>()?;
        let mut pins = HashMap::new();
        let mut has_experts = false;
        let sites = (0..graphs.len())
            .flat_map(|graph| graphs[graph].node_ids().map(move |node| Site { graph, node }));
        for site in sites {
            let (graph, node) = (graphs[site.graph], site.node);
            let operation = &graph.node(node).operations[0];
            let names = tensor_names(graph, operation);
            let mut overridden = None;
            for rule in rules.iter_mut().filter(|rule| names.iter().any(|name| rule.regex.is_match(name))) {
                rule.has_matched = true;
                overridden = overridden.or(Some(rule.device));
            }
            has_experts |= is_routed(operation);
            let is_early = graph.node(node).layer.is_some_and(|layer| layer < constraints.host_expert_layers);
            let stays_on_host =
                is_routed(operation) && is_early || keeps_state(&operation.op) && constraints.cache_on_host;
            pins.extend(overridden.or(stays_on_host.then_some(HOST)).map(|device| (site, device)));
        }

        for rule in rules.iter().filter(|rule| !rule.has_matched) {
            warnings.push(format!("-ot `{}` matches no tensor", rule.regex.as_str()));
        }
        if constraints.host_expert_layers > 0 && !has_experts {
            warnings
                .push("--cpu-moe and --n-cpu-moe do nothing, since the model has no routed experts".into());
        }
        Ok(Self(pins))
    }

    pub fn device(&self, site: Site) -> Option<u32> {
        self.0.get(&site).copied()
    }
}

/// Whether it multiplies by chosen experts.
pub fn is_routed(operation: &Operation) -> bool {
    operation.op == Op::Matmul && operation.inputs.len() >= 3
}

pub fn keeps_state(op: &Op) -> bool {
    matches!(op, Op::CacheWrite { .. }) || op.is_recurrent()
}

impl Rule {
    fn new(Override { pattern, device }: &Override, devices: &[Device]) -> Result<Self> {
        let regex = Regex::new(pattern)
            .map_err(|error| Error::Refused(format!("-ot `{pattern}` is no regular expression: {error}")))?;
        Ok(Self { regex, device: devices::find(devices, device, "-ot")? as u32, has_matched: false })
    }
}

/// Experts that the file stores one by one also answer to the name that they have when merged.
fn tensor_names<'a>(graph: &'a Graph, operation: &Operation) -> Vec<&'a String> {
    let mut names = Vec::new();
    for value in operation.inputs.iter().map(|&input| graph.value(input)) {
        if let Type::Weight(weight) = &value.ty {
            names.extend(&weight.source.tensors);
            names.extend((weight.source.tensors.len() > 1).then_some(&value.name));
        }
    }
    names
}

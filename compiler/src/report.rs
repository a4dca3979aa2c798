//! What a compilation decided, for people and as JSON.

use std::fmt;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use sinter_plan::{Limits, StepLayout};

use crate::blueprint::Blueprint;
use crate::program::{DeviceContents, Program};
use crate::{Error, Options, Result, Weights};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub model: sinter_plan::Model,
    pub limits: Limits,
    /// The weights stay in the GGUF. On the host they then take private memory.
    pub external_weights: bool,
    /// The host comes first.
    pub devices: Vec<DeviceReport>,
    /// Before fusion, when each node is one operation.
    pub imported_nodes: usize,
    pub programs: Vec<ProgramReport>,
    /// The program that runs a step of one token.
    pub decode: ProgramReport,
    pub warnings: Vec<String>,
    /// Present when a plan was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub name: String,
    pub target: String,
    /// The code generator that lowers its kernels.
    pub generator: String,
    /// Distinct kernels of all programs.
    pub kernels: usize,
    /// Zero where it has no budget.
    pub budget_bytes: u64,
    pub weights_bytes: u64,
    pub kv_bytes: u64,
    /// Activations, counters and the inputs of a step.
    pub scratch_bytes: u64,
    /// The most bytes of activations that are live at once.
    pub live_peak_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramReport {
    pub max_tokens: u32,
    /// Nodes after fusion, each of which is one kernel call.
    pub launches: usize,
    /// Values that pass from one device to another.
    pub transfers: usize,
}

impl Report {
    pub(crate) fn new(blueprint: &Blueprint, options: &Options) -> Self {
        let programs: Vec<ProgramReport> = blueprint.programs.iter().map(ProgramReport::new).collect();
        Self {
            model: blueprint.model.clone(),
            limits: blueprint.limits,
            external_weights: options.weights == Weights::External,
            devices: blueprint
                .devices
                .iter()
                .map(|device| DeviceReport::new(device, blueprint.limits))
                .collect(),
            imported_nodes: blueprint.imported.node_count(),
            decode: programs[0],
            programs,
            warnings: blueprint.warnings.clone(),
            plan_bytes: None,
        }
    }

    pub(crate) fn check_budgets(&self) -> Result<()> {
        let is_over = |device: &&DeviceReport| (1..device.total_bytes()).contains(&device.budget_bytes);
        let Some(device) = self.devices.iter().find(is_over) else { return Ok(()) };
        Err(Error::OverBudget {
            device: device.name.clone(),
            needs: format!("{} bytes ({})", device.total_bytes(), device.memory()),
            budget: format!("{} bytes ({})", device.budget_bytes, HumanBytes(device.budget_bytes)),
        })
    }
}

impl DeviceReport {
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes + self.kv_bytes + self.scratch_bytes
    }

    fn new(contents: &DeviceContents, limits: Limits) -> Self {
        let step = StepLayout::new(limits);
        Self {
            name: contents.device.name.clone(),
            target: contents.device.machine.name().to_owned(),
            generator: contents.device.machine.generator().to_owned(),
            kernels: contents.kernels.kernels().len(),
            budget_bytes: contents.device.budget_bytes.unwrap_or(0),
            weights_bytes: contents.weights.bytes(),
            kv_bytes: contents.caches.iter().map(|cache| cache.bytes(limits)).sum(),
            scratch_bytes: contents.scratch_bytes + contents.counters_bytes + 4 * u64::from(step.words),
            live_peak_bytes: contents.live_peak_bytes,
        }
    }

    fn memory(&self) -> String {
        let [weights, cache, scratch] =
            [self.weights_bytes, self.kv_bytes, self.scratch_bytes].map(HumanBytes);
        format!("{weights} weights + {cache} cache + {scratch} scratch = {}", HumanBytes(self.total_bytes()))
    }
}

impl ProgramReport {
    fn new(program: &Program) -> Self {
        let graph = &program.graph;
        let transfers_into = |node| {
            let sources = graph.predecessors(node);
            sources.filter(|&source| graph.node(source).device != graph.node(node).device).count()
        };
        Self {
            max_tokens: program.max_tokens,
            launches: program.launches().count(),
            transfers: graph.node_ids().map(transfers_into).sum(),
        }
    }
}

/// The summary, without the warnings.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Limits { context, sequences, step_tokens } = self.limits;
        let name: String = self.model.name.chars().filter(|c| !c.is_control()).collect();
        writeln!(f, "model    {name} ({})", self.model.architecture)?;
        writeln!(f, "limits   -c {context} -np {sequences} -ub {step_tokens}")?;
        let fused = self.programs.iter().map(|program| match program.max_tokens {
            1 => format!("{} for 1 token", program.launches),
            tokens => format!("{} for up to {tokens}", program.launches),
        });
        writeln!(
            f,
            "nodes    {} before fusion; {}",
            self.imported_nodes,
            fused.collect::<Vec<_>>().join(", ")
        )?;
        for device in &self.devices {
            write!(f, "{:<8} {}", device.name, device.target)?;
            if device.kernels == 0 {
                writeln!(f, ", no kernels")?;
                continue;
            }
            writeln!(f, ", {} kernels by {}", device.kernels, device.generator)?;
            match device.budget_bytes {
                0 => writeln!(f, "         {}", device.memory())?,
                budget => writeln!(f, "         {} of {}", device.memory(), HumanBytes(budget))?,
            }
        }
        match (self.external_weights, self.devices[0].weights_bytes) {
            (false, _) => Ok(()),
            (true, 0) => writeln!(f, "weights  repacked from the GGUF at each load"),
            (true, _) => writeln!(f, "weights  repacked from the GGUF at each load, into private memory"),
        }
    }
}

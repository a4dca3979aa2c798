//! The code of a kernel, as text.
//!
//! A plan holds machine code only. A listing comes from generating the kernel again from its node,
//! and the recorded fingerprint shows that the result is the kernel in the plan.

use std::hash::{Hash, Hasher};

use sinter_codegen::{CpuCodegen, Form, Machine};
use sinter_inspect::{Inspection, KernelCode, Launch, Program, plain};
use sinter_ir::NodeId;
use sinter_kernels::lang::ir::Kernel;
use sinter_kernels::{Context, Target};
use sinter_plan::{Capacity, DeviceKind, sampling};

use crate::passes::canonical_task;
use crate::schedule::sampling_kernels;
use crate::{Error, Result};

/// More than any importer takes. Only a damaged record has more.
const MOST_VOCABULARY: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeForm {
    KernelIr,
    Lowered(Form),
}

/// The kernel called `name` or `DEVICE:name`, or the kernel that yields the value called `name`.
/// `tokens` leaves out the programs for smaller steps.
pub fn kernel_code(
    inspection: &Inspection,
    name: &str,
    tokens: Option<u32>,
    form: CodeForm,
) -> Result<String> {
    let is_named = |site: &Site| {
        let unqualified = name.strip_prefix(&site.launch.device).and_then(|rest| rest.strip_prefix(':'));
        let is_kernel = site.kernel == unqualified.unwrap_or(name);
        let Origin::Node(Program { max_tokens, graph, .. }, node) = site.origin else { return is_kernel };
        let yields_it = graph.node(node).results().any(|result| graph.value(result).name == name);
        *max_tokens >= tokens.unwrap_or(0) && (is_kernel || yields_it)
    };
    let site = sites(inspection).find(is_named).ok_or_else(|| {
        Error::Refused(format!("there is no kernel or value {}; --kernels lists the kernels", plain(name)))
    })?;
    let (machine, kernel) = site.generate(inspection)?;
    Ok(match form {
        CodeForm::KernelIr => kernel.to_string(),
        CodeForm::Lowered(form) => sinter_codegen::listing(&machine, &kernel, form)?,
    })
}

/// The kernel IR of every kernel, or the reason why it cannot be shown.
pub fn all_kernel_code(inspection: &Inspection) -> KernelCode {
    let mut code = KernelCode::new();
    for site in sites(inspection) {
        code.entry(site.launch.fingerprint.clone()).or_insert_with(|| {
            site.generate(inspection).map_or_else(|error| error.to_string(), |(_, kernel)| kernel.to_string())
        });
    }
    code
}

pub(super) fn fingerprint(kernel: &Kernel) -> String {
    let mut hasher = StableHasher::default();
    (kernel.threads, kernel.local_bytes, &kernel.values, &kernel.tables, &kernel.body).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// A fingerprint is part of a plan's bytes, and the standard hasher may change with Rust.
#[derive(Default)]
struct StableHasher(Vec<u8>);

impl Hasher for StableHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(blake3::hash(&self.0).as_bytes().as_chunks().0[0])
    }
}

/// One launch of a kernel.
struct Site<'a> {
    origin: Origin<'a>,
    launch: &'a Launch,
    kernel: &'a str,
}

/// What a kernel is generated from.
#[derive(Clone, Copy)]
enum Origin<'a> {
    Node(&'a Program, NodeId),
    Sample { vocabulary: u32 },
}

/// Those of the graph that is shown, and of the `sample` entry point.
fn sites(inspection: &Inspection) -> impl Iterator<Item = Site<'_>> {
    let of_nodes = inspection.programs.iter().flat_map(|program| {
        let nodes = program.graph.schedule().into_iter().zip(&program.decisions);
        nodes.map(move |(node, decisions)| (Origin::Node(program, node), &decisions.launch))
    });
    let samplers =
        inspection.entry_points.iter().filter(|entry_point| entry_point.name == sampling::ENTRY_POINT);
    let of_sample = samplers.flat_map(|entry_point| {
        let vocabulary = entry_point.inputs.first().map_or(0, |logits| logits.columns);
        entry_point.launches.iter().map(move |launch| (Origin::Sample { vocabulary }, launch))
    });
    of_nodes
        .chain(of_sample)
        .filter_map(|(origin, launch)| Some(Site { origin, launch, kernel: launch.kernel.as_ref()? }))
}

impl Site<'_> {
    fn generate(&self, inspection: &Inspection) -> Result<(Machine, Kernel)> {
        let name = plain(self.kernel);
        let foreign = || {
            Error::Refused(format!(
                "this build of sinter would not generate the {name} that the plan holds; inspect it with the build that compiled it"
            ))
        };
        let device =
            inspection.devices.iter().find(|device| device.name == self.launch.device).ok_or_else(foreign)?;
        let codegen = if device.generator == "Cranelift" { CpuCodegen::Cranelift } else { CpuCodegen::Auto };
        let mut machine = match &device.kind {
            DeviceKind::Cpu(host) => Machine::with_features(host.clone(), codegen),
            _ => Machine::parse(&device.target, codegen)?,
        };
        if let DeviceKind::Simulated { host, .. } = &device.kind {
            machine.simulate_on(host);
        }
        let capacity = match self.origin {
            Origin::Node(..) => inspection.shown_capacity(),
            Origin::Sample { .. } => inspection.capacity(),
        };
        let candidates = self.origin.kernels(machine.target(), capacity.ok_or_else(foreign)?);
        let kernel = candidates.into_iter().find(|kernel| fingerprint(kernel) == self.launch.fingerprint);
        let kernel = kernel.ok_or_else(foreign)?;
        Ok((machine, Kernel { name, ..kernel }))
    }
}

impl Origin<'_> {
    fn kernels(self, target: Target, capacity: Capacity) -> Vec<Kernel> {
        match self {
            Self::Node(program, node) => {
                let (task, _) = canonical_task(&program.graph, &[node]);
                let generated =
                    sinter_kernels::generate(&task, &Context::new(target, capacity, program.max_tokens));
                generated.into_iter().map(|generated| generated.kernel).collect()
            }
            Self::Sample { vocabulary: vocabulary @ 1..=MOST_VOCABULARY } => {
                let sampling = sampling_kernels(target, vocabulary, capacity);
                sampling.into_iter().flat_map(|each| each.launches).map(|launch| launch.kernel).collect()
            }
            Self::Sample { .. } => Vec::new(),
        }
    }
}

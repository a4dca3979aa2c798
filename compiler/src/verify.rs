//! Compares each kernel of a plan, run on its own device, with the reference interpreter.
//!
//! The reference goes on from what each kernel really stored. So rounding does not add up over the
//! layers, and the first kernel that differs is the one at fault.

use std::fmt;

use sinter_gguf::Model;
use sinter_inspect::{Inspection, Launch, Program};
use sinter_ir::{CacheFormat, Graph, NodeId, Op, Rows, Stepwise, Token, Type, ValueId, WeightShape};
use sinter_plan::{Address, Command, Manifest, PAGE_POSITIONS, PlanFile, Pooling, Region};
use sinter_runtime::{Engine, Probe, Span};

use crate::decode::DecodedTensors;
use crate::import::{ImportOptions, import};
use crate::{Error, Result};

/// The most tokens in the step that tries a program.
const STEP_TOKENS: u32 = 5;

/// The relative error that rounding a matmul's input, or a KV cache, can explain.
const TOLERANCE: f32 = 0.1;
const TOLERANCE_WITH_4_BIT_CACHE: f32 = 0.5;

/// What [`verify`] found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Verification {
    /// The launches that agree.
    pub launches: usize,
    /// The largest relative error among them.
    pub largest_error: f32,
    /// The first that does not.
    pub difference: Option<Difference>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Difference {
    pub kernel: String,
    pub device: String,
    pub layer: Option<u32>,
    /// Of the kernel's program.
    pub max_tokens: u32,
    /// The name of the wrong result.
    pub value: String,
    /// The length of its difference from the reference, over the length of the reference.
    pub error: f32,
}

/// Runs one short step through each of the plan's programs, the largest first, as one sequence.
/// The plan is loaded with `options`, and takes any external weights from `model`.
pub fn verify(plan: &PlanFile, model: &Model, options: &sinter_runtime::Options) -> Result<Verification> {
    let verification = compare_launches(plan, model, options);
    model.check_unchanged()?;
    verification
}

fn compare_launches(
    plan: &PlanFile,
    model: &Model,
    options: &sinter_runtime::Options,
) -> Result<Verification> {
    let inspection = Inspection::of_plan(plan).map_err(|error| Error::Refused(error.to_string()))?;
    let host = &plan.manifest().devices[0].target;
    if let Some(recorded) = inspection.devices.first().filter(|recorded| recorded.target != *host) {
        return Err(Error::Refused(format!(
            "this machine runs the plan's code for {host}, and only that for {} can be verified; compile a plan \
             for {host} alone",
            recorded.target
        )));
    }
    check_same_weights(&inspection.imported, model, plan.pooling())?;
    let tensors = DecodedTensors::new(model)?;
    let gguf = Some(model.files()[0].path.clone());
    let options = sinter_runtime::Options { gguf, sequences: Some(1), ..options.clone() };
    let mut verification = Verification::default();
    let has_dispatch = plan.manifest().commands().any(|command| matches!(command, Command::Dispatch(_)));
    // Experts that either device may compute are tried on each.
    for &on_gpu in &[true, false][..1 + usize::from(has_dispatch)] {
        if verification.difference.is_none() {
            let host_expert_share = Some(if on_gpu { 0.0 } else { 1.0 });
            let mut engine =
                Engine::load(plan, &sinter_runtime::Options { host_expert_share, ..options.clone() })?;
            let mut reference = Stepwise::new(&inspection.imported, &tensors)?;
            reference.stream_experts(on_gpu);
            try_programs(plan.manifest(), &inspection, &mut engine, &mut reference, &mut verification)?;
        }
    }
    Ok(verification)
}

fn try_programs<'a>(
    manifest: &Manifest,
    inspection: &'a Inspection,
    engine: &mut Engine,
    reference: &mut Stepwise<'a>,
    verification: &mut Verification,
) -> Result<()> {
    let context = engine.limits().context.min(engine.pages() * PAGE_POSITIONS);
    let mut position = 0;
    for (program, planned) in inspection.programs.iter().zip(&manifest.entry_points[0].programs).rev() {
        let count = program.max_tokens.min(STEP_TOKENS).min(context);
        if position + count > context || manifest.embedding.is_some() {
            position = 0;
        }
        let positions = position..position + count;
        let ids: Vec<u32> =
            positions.clone().map(|position| (position * 7919 + 13) % manifest.model.vocabulary).collect();
        let selects_first = manifest.embedding.is_some_and(|embedding| embedding.selects_first);
        let output = if selects_first { position } else { position + count - 1 };
        let token = |(at, &id)| Token { id, sequence: 0, position: at, wants_logits: at == output };
        reference.begin(&program.graph, positions.zip(&ids).map(token).collect())?;
        let pages: Vec<u32> = (0..engine.pages()).collect();
        let probe =
            engine.probe(&[Span { tokens: &ids, position, pages: &pages, seat: Some(0), outputs: 1 }])?;
        let offloads = planned
            .commands()
            .filter(|command| matches!(command, Command::Dispatch(_) | Command::Prefetch { .. }));
        let offloads = offloads.cloned().collect();
        let mut step = Step {
            manifest,
            graph: &program.graph,
            probe,
            reference,
            tokens: count,
            offloads,
            already_run: 0,
        };
        step.run(program, verification)?;
        if verification.difference.is_some() {
            break;
        }
        position += count;
    }
    Ok(())
}

struct Step<'a, 'reference> {
    manifest: &'a Manifest,
    graph: &'a Graph,
    probe: Probe<'a>,
    reference: &'a mut Stepwise<'reference>,
    tokens: u32,
    /// The program's commands that bring weights from the host, and that have not run yet.
    offloads: Vec<Command>,
    /// The next nodes, which the latest dispatch has run.
    already_run: usize,
}

impl Step<'_, '_> {
    fn run(&mut self, program: &Program, verification: &mut Verification) -> Result<()> {
        for (node, decisions) in self.graph.schedule().into_iter().zip(&program.decisions) {
            let launch = &decisions.launch;
            self.execute(node, launch)?;
            self.reference.run(node)?;
            for value in self.graph.outputs(node) {
                let error = self.adopt(value, launch)?;
                if error.is_nan() || error > self.tolerance(node) {
                    verification.difference = Some(Difference {
                        kernel: launch.kernel.clone().unwrap_or_else(|| "transfer".into()),
                        device: launch.device.clone(),
                        layer: self.graph.node(node).layer,
                        max_tokens: program.max_tokens,
                        value: self.graph.value(value).name.clone(),
                        error,
                    });
                    return Ok(());
                }
                verification.largest_error = verification.largest_error.max(error);
            }
            verification.launches += usize::from(launch.kernel.is_some());
        }
        Ok(())
    }

    fn execute(&mut self, node: NodeId, recorded: &Launch) -> Result<()> {
        let graph = self.graph;
        let device = graph.node(node).device;
        if let Some(left) = self.already_run.checked_sub(1) {
            self.already_run = left;
            return Ok(());
        }
        if graph.node(node).is(&Op::Dispatch) {
            let Command::Dispatch(dispatch) =
                self.offload(|command| matches!(command, Command::Dispatch(_)))?
            else {
                unreachable!("a dispatch was asked for");
            };
            self.already_run = 1 + dispatch.wave.len();
            return Ok(());
        }
        let is_streamed = |&input: &ValueId| {
            matches!(graph.ty(input), Type::Weight(_))
                && matches!(self.place(input, recorded), Ok((_, Address { region: Region::Cache(_), .. })))
        };
        if graph.node(node).inputs().iter().any(is_streamed) {
            self.offload(
                |command| matches!(*command, Command::Prefetch { device: own, .. } if own == device),
            )?;
        }
        if graph.node(node).is_transfer() {
            let operation = &graph.node(node).operations[0];
            let contents = self.read(operation.inputs[0], recorded)?.concat();
            let (device, address) = self.place(operation.result, recorded)?;
            return Ok(self.probe.write_scratch(device, address.offset, &contents)?);
        }
        let kernels = self.manifest.devices.get(device as usize).map_or(&[][..], |device| &device.kernels);
        let kernel = kernels.iter().position(|kernel| Some(&kernel.name) == recorded.kernel.as_ref());
        let (kernel, grid) = kernel.zip(recorded.grid).ok_or_else(mismatch)?;
        let arguments = recorded.arguments.iter().map(|argument| argument.address).collect();
        let launch = sinter_plan::Launch { kernel: kernel as u32, grid, arguments };
        // SAFETY: the launches are the plan's own record of one program, and run in its order.
        Ok(unsafe { self.probe.launch(device, &launch) }?)
    }

    /// Runs the next such command to its end.
    fn offload(&mut self, is_wanted: impl Fn(&Command) -> bool) -> Result<Command> {
        let command = self.offloads.remove(self.offloads.iter().position(is_wanted).ok_or_else(mismatch)?);
        let mut commands = vec![command.clone()];
        if let Command::Prefetch { device, .. } = command {
            commands.push(Command::AwaitPrefetch { device });
        }
        // SAFETY: it is the plan's own, and what it reads has been computed.
        unsafe { self.probe.offload(&commands) }?;
        Ok(command)
    }

    /// Hands what the device stored to the reference, and returns its error. KV caches and expert
    /// tiles are judged by the results of their readers.
    fn adopt(&mut self, value: ValueId, launch: &Launch) -> Result<f32> {
        match *self.graph.ty(value) {
            _ if !self.reference.knows(value) => Ok(0.0),
            Type::Activation(activation) => {
                let rows = self.read(value, launch)?;
                let actual: Vec<_> =
                    rows.iter().map(|row| sinter_kernels::decode_row(activation, row)).collect();
                let expected = self.reference.replace_rows(value, actual.clone());
                Ok(largest_error(&actual, &expected))
            }
            Type::Routing { experts, used, .. } => {
                let rows = self.read(value, launch)?;
                let actual: Vec<_> =
                    rows.iter().map(|row| sinter_kernels::decode_routing(used, row)).collect();
                if actual.iter().flatten().any(|&(expert, _)| expert >= experts) {
                    return Ok(f32::INFINITY);
                }
                let expected = self.reference.replace_routing(value, &actual);
                let factors = |row: &Vec<(u32, f32)>| {
                    let mut factors = vec![0.0; experts as usize];
                    row.iter().for_each(|&(expert, factor)| factors[expert as usize] += factor);
                    factors
                };
                let [actual, expected] =
                    [actual, expected].map(|rows| rows.iter().map(factors).collect::<Vec<_>>());
                Ok(largest_error(&actual, &expected))
            }
            _ => Ok(0.0),
        }
    }

    /// The bytes of each row that the step has.
    fn read(&mut self, value: ValueId, launch: &Launch) -> Result<Vec<Vec<u8>>> {
        let (ty, (device, first)) = (self.graph.ty(value), self.place(value, launch)?);
        let rows = if ty.rows() == Some(Rows::Tokens) { self.tokens } else { 1 };
        let stride = crate::schedule::row_bytes(ty);
        let address = |row: u64| Address { offset: first.offset.saturating_add(row * stride), ..first };
        (0..u64::from(rows)).map(|row| Ok(self.probe.read(device, address(row), stride)?)).collect()
    }

    /// A value's device, and its address there.
    fn place(&self, value: ValueId, launch: &Launch) -> Result<(u32, Address)> {
        let name = Some(&self.graph.value(value).name);
        let argument = launch.arguments.iter().find(|argument| argument.value.as_ref() == name);
        let argument = argument.filter(|argument| (argument.device as usize) < self.manifest.devices.len());
        argument.map(|argument| (argument.device, argument.address)).ok_or_else(mismatch)
    }

    fn tolerance(&self, node: NodeId) -> f32 {
        let is_coarse =
            |input| matches!(self.graph.ty(input), Type::Cache(cache) if cache.format == CacheFormat::Q4_0);
        if self.graph.node(node).inputs().into_iter().any(is_coarse) {
            TOLERANCE_WITH_4_BIT_CACHE
        } else {
            TOLERANCE
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kernel, device, layer, max_tokens, value, error } = self;
        let layer = layer.map_or("outside the layers".into(), |layer| format!("in layer {layer}"));
        write!(f, "kernel {kernel} on {device}, {layer}, differs from the reference: {value} is ")?;
        if error.is_finite() { write!(f, "off by {:.0}%", 100.0 * error) } else { write!(f, "not finite") }?;
        write!(f, " in the program for steps of {max_tokens}")
    }
}

fn check_same_weights(graph: &Graph, model: &Model, pooling: Option<Pooling>) -> Result<()> {
    let imported = import(model, &ImportOptions { pooling, ..ImportOptions::default() })?.graph;
    let matrices = |graph: &Graph| {
        let is_matrix = |ty: &&Type| matches!(ty, Type::Weight(weight) if matches!(weight.shape, WeightShape::Matrices { .. }));
        graph.values().iter().map(|value| &value.ty).filter(is_matrix).cloned().collect::<Vec<_>>()
    };
    // Those of a drafter follow.
    if !matrices(graph).starts_with(&matrices(&imported)) {
        return Err(Error::Refused("the plan was compiled from a model with other tensors".into()));
    }
    Ok(())
}

/// Of any row, relative to that row. It is NaN if any number is not finite.
fn largest_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let difference: f64 = actual.iter().zip(expected).map(|(&a, &e)| f64::from(a - e).powi(2)).sum();
        let length: f64 = expected.iter().map(|&e| f64::from(e).powi(2)).sum();
        (difference / length.max(1e-20)).sqrt().abs() as f32
    };
    actual.iter().zip(expected).map(error).max_by(f32::total_cmp).unwrap_or(0.0)
}

fn mismatch() -> Error {
    Error::Refused("the plan's graphs do not match its kernels".into())
}

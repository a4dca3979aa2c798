//! Judges one program over all devices at once. It replays the actions, and tracks which value each range
//! of each scratch region and buffer holds.

use std::ops::Range;

use sinter_ir::{Rows, Type, ValueId};
use sinter_kernels::Context;
use sinter_plan::{Region, RowCount};

use super::weights::audit_weights;
use super::{Violation, buffer_bytes};
use crate::placement::HOST;
use crate::schedule::{Action, DeviceContents, NodeDispatch, NodeLaunch, Program};

/// Every byte of a value that a kernel or a copy may touch in the largest step: from the start of
/// the first row to the end of the last, with the padding between.
#[derive(Clone)]
struct View {
    value: ValueId,
    device: u32,
    region: Region,
    bytes: Range<u64>,
}

struct Replay<'a> {
    program: &'a Program,
    devices: &'a [DeviceContents],
    /// What is intact in the scratch regions and buffers.
    intact: Vec<View>,
    /// Where each value was written, KV caches included.
    written_on: Vec<Option<u32>>,
}

/// `contexts` has an entry for each device. The head runs twice, as it may in a step.
pub fn audit(program: &Program, devices: &[DeviceContents], contexts: &[Context]) -> Result<(), Violation> {
    let graph = &program.graph;
    let mut replay =
        Replay { program, devices, intact: Vec::new(), written_on: vec![None; graph.values().len()] };
    audit_weights(program, devices)?;
    let mut actions = program.actions().chain(&program.head);
    while let Some(action) = actions.next() {
        let (reads, writes) = match action {
            Action::Launch(launch) => replay.views(launch, &contexts[launch.device as usize]),
            Action::Transfer(copy) => {
                let operation = &graph.node(copy.node).operations[0];
                let rows = if copy.rows == RowCount::Tokens { Rows::Tokens } else { Rows::Outputs };
                let length = u64::from(contexts[0].max_rows(rows)) * copy.row_bytes;
                let view = |value, device, start| {
                    vec![View { value, device, region: Region::Scratch, bytes: start..start + length }]
                };
                (
                    view(operation.inputs[0], copy.from, copy.from_offset),
                    view(operation.result, copy.to, copy.to_offset),
                )
            }
            Action::Dispatch(dispatch) => {
                replay.wave(dispatch, actions.by_ref().take(dispatch.wave_length), contexts)
            }
            Action::Prefetch(_) | Action::AwaitPrefetch(_) => continue,
        };
        // Writing first shows a result that overlaps an operand of its own launch.
        writes.into_iter().try_for_each(|view| replay.write(view))?;
        reads.iter().try_for_each(|view| replay.read(view))?;
    }
    let (value, logits) = (graph.output.expect("a verified graph has an output"), program.logits);
    let length = u64::from(contexts[0].max_rows(Rows::Outputs)) * logits.row_bytes;
    replay.read(&View {
        value,
        device: logits.device,
        region: logits.region,
        bytes: logits.offset..logits.offset + length,
    })
}

impl Replay<'_> {
    /// What a launch reads and what it writes. A KV cache is a view of no bytes.
    fn views(&self, launch: &NodeLaunch, context: &Context) -> (Vec<View>, Vec<View>) {
        let graph = &self.program.graph;
        let view = |(value, address): (&Option<ValueId>, &sinter_plan::Address)| {
            let value = (*value)?;
            let bytes = match (graph.ty(value), address.region) {
                (Type::Cache(cache), _) if !cache.packed => 0..0,
                (Type::Weight(_), _) => return None,
                (ty, Region::Scratch | Region::Cache(_)) => {
                    address.offset..address.offset + sinter_kernels::value_bytes(ty, context)
                }
                _ => return None,
            };
            Some(View { value, device: launch.device, region: address.region, bytes })
        };
        let views = launch.values.iter().zip(&launch.launch.arguments).filter_map(view);
        views.partition(|view| graph.producer(view.value) != Some(launch.node))
    }

    /// The same for a dispatch and its launches. Each wave adds to the results of the last, so it reads them all.
    fn wave<'a>(
        &self,
        NodeDispatch { node, stream, command, .. }: &NodeDispatch,
        actions: impl Iterator<Item = &'a Action>,
        contexts: &[Context],
    ) -> (Vec<View>, Vec<View>) {
        let graph = &self.program.graph;
        let view = |value, device: u32, start| {
            let bytes =
                start..start + sinter_kernels::value_bytes(graph.ty(value), &contexts[device as usize]);
            View { value, device, region: Region::Scratch, bytes }
        };
        let (dispatch, stream) = (&graph.node(*node).operations[0], &graph.node(*stream).operations[0]);
        let mut reads = vec![view(dispatch.inputs[0], HOST, command.routing)];
        let mut writes = vec![view(stream.result, command.device, command.table)];
        writes.extend(command.host_table.map(|offset| view(dispatch.result, HOST, offset)));
        for action in actions {
            let Action::Launch(launch) = action else { continue };
            let (read, written) = self.views(launch, &contexts[launch.device as usize]);
            reads.extend(read);
            writes.extend(written);
        }
        reads.extend(writes.iter().cloned());
        (reads, writes)
    }

    fn write(&mut self, view: View) -> Result<(), Violation> {
        self.written_on[view.value.0 as usize] = Some(view.device);
        if !view.bytes.is_empty() {
            self.check_bounds(&view)?;
            let is_apart =
                |other: &View| other.bytes.end <= view.bytes.start || view.bytes.end <= other.bytes.start;
            self.intact.retain(|other| {
                (other.device, other.region) != (view.device, view.region) || is_apart(other)
            });
            self.intact.push(view);
        }
        Ok(())
    }

    fn read(&self, view: &View) -> Result<(), Violation> {
        let is_given = self.program.graph.is_given(view.value);
        if !is_given && self.written_on[view.value.0 as usize] != Some(view.device) {
            return Err(self.violation(Violation::NotThere, view));
        }
        if view.bytes.is_empty() {
            return Ok(());
        }
        self.check_bounds(view)?;
        let holds = |other: &View| {
            other.value == view.value
                && other.region == view.region
                && other.bytes.start == view.bytes.start
                && other.bytes.end >= view.bytes.end
        };
        if self.intact.iter().any(holds) { Ok(()) } else { Err(self.violation(Violation::Overwritten, view)) }
    }

    fn check_bounds(&self, view: &View) -> Result<(), Violation> {
        let contents = &self.devices[view.device as usize];
        let room = match view.region {
            Region::Scratch => {
                let given = self.program.buffers[view.device as usize].get(&view.value);
                given.map_or(0..0, |given| given.start..given.end.min(contents.scratch_bytes))
            }
            region => 0..buffer_bytes(contents, region),
        };
        let is_inside = room.start <= view.bytes.start && view.bytes.end <= room.end;
        if is_inside { Ok(()) } else { Err(self.violation(Violation::PastBuffer, view)) }
    }

    fn violation(&self, kind: fn(String, u32) -> Violation, view: &View) -> Violation {
        kind(self.program.graph.value(view.value).name.clone(), view.device)
    }
}

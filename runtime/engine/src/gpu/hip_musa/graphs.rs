//! HIP graphs, which replay a step's launches and copies at the cost of one.

use std::ffi::c_int;
use std::ptr;

use super::api::GraphCalls;
use super::{HipMusa, Vendor, call};
use crate::gpu::driver::{DriverResult, Graph, Graphs};

/// Other threads of the process stay free to make any call while this one records.
pub(super) const CAPTURE_THREAD_LOCAL: c_int = 1;

impl<V: Vendor> HipMusa<V> {
    fn calls(&self) -> DriverResult<GraphCalls> {
        self.vendor.enter()?;
        self.graph_calls.ok_or_else(|| "the driver has no graphs".to_owned())
    }
}

impl<V: Vendor> Graphs for HipMusa<V> {
    fn begin(&mut self) -> DriverResult {
        let calls = self.calls()?;
        // SAFETY: the stream is live.
        unsafe { call!(self.vendor, calls.begin, self.stream, CAPTURE_THREAD_LOCAL) }
    }

    fn end(&mut self) -> DriverResult<Graph> {
        let calls = self.calls()?;
        let (mut recording, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each handle is set before its use, an instance outlives its recording, and the log is optional.
        unsafe {
            call!(self.vendor, calls.end, self.stream, &mut recording)?;
            let instantiated = call!(
                self.vendor,
                calls.instantiate,
                &mut graph,
                recording,
                ptr::null_mut(),
                ptr::null_mut(),
                0
            );
            (calls.destroy_recording.pointer)(recording);
            instantiated?;
        }
        self.graphs.push(graph);
        Ok(Graph(graph.expose_provenance()))
    }

    fn replay(&mut self, graph: Graph) -> DriverResult {
        let calls = self.calls()?;
        // SAFETY: the graph is from `end`, and the host memory that it copies is pinned for as long.
        unsafe { call!(self.vendor, calls.replay, ptr::with_exposed_provenance_mut(graph.0), self.stream) }
    }

    fn destroy(&mut self, graph: Graph) -> DriverResult {
        let calls = self.calls()?;
        self.graphs.retain(|other| other.addr() != graph.0);
        // SAFETY: the graph is from `end`. HIP does not promise to let a queued replay finish, so that comes first.
        unsafe {
            call!(self.vendor, self.core.await_stream, self.stream)?;
            call!(self.vendor, calls.destroy, ptr::with_exposed_provenance_mut(graph.0))
        }
    }

    fn needs_test(&self) -> bool {
        true
    }

    /// The queue is idle.
    fn give_up(&mut self) {
        if let Some(calls) = self.graph_calls.take() {
            // SAFETY: each graph is from `end`, and is destroyed once.
            self.graphs.drain(..).for_each(|graph| _ = unsafe { (calls.destroy.pointer)(graph) });
        }
    }
}

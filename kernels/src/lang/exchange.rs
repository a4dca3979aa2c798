//! Replaces shuffles by exchanges through local memory, for GPUs that have none.
//!
//! An exchange is a store, a barrier and a load, so the whole block must reach it together.
//! Exchanges alternate between two buffers: when one is written again, a later barrier has already
//! parted that store from the loads.

use super::ir::{GpuOp, Kernel, Op};
use super::rewrite::{expand_operations, old_value, retrace};
use super::{Ptr, Val, Var, gpu, local};

/// The local memory that this adds to a kernel.
pub(crate) fn local_bytes(threads: u32) -> u32 {
    8 * threads
}

pub(super) fn replace_shuffles(kernel: Kernel) -> Kernel {
    if !kernel.uses(|op| matches!(op, Op::Gpu(GpuOp::ShuffleXor(_)))) {
        return kernel;
    }
    let threads = kernel.threads;
    retrace(kernel, |body| {
        let buffers = Buffers { start: local(local_bytes(threads)), threads, place: Var::new(gpu::thread()) };
        expand_operations(body, &|op, operands| match *op {
            Op::Gpu(GpuOp::ShuffleXor(mask)) => Some(buffers.exchange(old_value(operands[0]), mask)),
            _ => None,
        });
    })
}

struct Buffers {
    start: Ptr,
    threads: u32,
    /// This thread's word in the next exchange.
    place: Var,
}

impl Buffers {
    fn exchange(&self, value: Val, mask: u32) -> Val {
        assert!(value.lanes() == 1 && self.threads.is_power_of_two());
        let place = self.place.get();
        self.start.at(place, 4).store(value.element(), value);
        self.place.set(place ^ self.threads);
        gpu::barrier();
        self.start.at(place ^ mask, 4).load(value.element(), 1)
    }
}

//! Replaces shuffles by exchanges through local memory, for GPUs that have none.
//!
//! An exchange is a store, a barrier and a load, so the whole block must reach it together.
//! Exchanges alternate between two buffers: when one is written again, a later barrier has already
//! parted that store from the loads.

use super::ir::{GpuOp, Kernel, Op, Scalar, Statement, ValueId};
use super::trace::{nested, trace, with_kernel};
use super::{F32, I32, Ptr, Val, Var, gpu, local};

/// The local memory that this adds to a kernel.
pub(crate) fn local_bytes(threads: u32) -> u32 {
    8 * threads
}

pub(crate) fn replace_shuffles(mut kernel: Kernel) -> Kernel {
    if !kernel.uses(|op| matches!(op, Op::Gpu(GpuOp::ShuffleXor(_)))) {
        return kernel;
    }
    let (threads, body) = (kernel.threads, std::mem::take(&mut kernel.body));
    trace("", threads, || {
        with_kernel(|open| *open = kernel);
        let buffers = Buffers { start: local(local_bytes(threads)), threads, place: Var::new(gpu::thread()) };
        buffers.record(body);
    })
}

struct Buffers {
    start: Ptr,
    threads: u32,
    /// This thread's word in the next exchange.
    place: Var,
}

impl Buffers {
    fn record(&self, statements: Vec<Statement>) {
        let inner = |statements| nested(|| self.record(statements)).0;
        for statement in statements {
            let kept = match statement {
                Statement::Do { op: Op::Gpu(GpuOp::ShuffleXor(mask)), operands, results } => {
                    self.exchange(operands[0], mask, results);
                    continue;
                }
                Statement::Do { .. } => statement,
                Statement::If { condition, then, otherwise } => {
                    Statement::If { condition, then: inner(then), otherwise: inner(otherwise) }
                }
                Statement::While { head, condition, body } => {
                    Statement::While { head: inner(head), condition, body: inner(body) }
                }
            };
            with_kernel(|kernel| kernel.body.push(kept));
        }
    }

    fn exchange(&self, id: ValueId, mask: u32, shuffled: Vec<ValueId>) {
        let value = Val { id, ty: with_kernel(|kernel| kernel.values[id.0 as usize]), known: None };
        assert!(value.lanes() == 1 && self.threads.is_power_of_two());
        let element = if value.ty.scalar == Scalar::F32 { F32 } else { I32 };
        let place = self.place.get();
        self.start.at(place, 4).store(element, value);
        self.place.set(place ^ self.threads);
        gpu::barrier();
        self.start.at(place ^ mask, 4).load(element, 1);
        // The load defines the shuffle's result.
        with_kernel(|kernel| match kernel.body.last_mut() {
            Some(Statement::Do { results, .. }) => *results = shuffled,
            _ => unreachable!("a load was just recorded"),
        });
    }
}

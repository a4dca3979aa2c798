//! Makes wgmmas of WMMAs or MFMAs, for AMD's matrix cores.
//!
//! A wgmma suits them where an MMA does not. Its `b` is in local memory, from which each lane can load
//! whatever the hardware wants, and whole waves run it together. [`wave`] has the lane layouts. This
//! module rewrites a kernel around them:
//!
//! - Threads and shuffles are renumbered.
//! - A wgmma has ended when it returns, so its fences and waits go.
//! - So has a copy. A run of copies becomes all of their loads and then all of their stores.
//!
//! A wgmma's `a` must be in registers, and only a constant may move its pointer off a multiple of 128.

mod wave;

use std::collections::{HashMap, HashSet};

use self::wave::Wave;
use super::ir::{GpuOp, Kernel, Op, Statement, ValueId};
use super::rewrite::{old_value, retrace};
use super::trace::{nested, with_kernel};
use super::{I32, Ptr, Val, gpu};
use crate::Fragments;

pub(super) fn replace_wgmmas(kernel: Kernel, fragments: Fragments) -> Kernel {
    if !kernel.uses(|op| matches!(op, Op::Gpu(GpuOp::Wgmma { .. }))) {
        return kernel;
    }
    assert!(kernel.threads.is_multiple_of(fragments.lanes()), "a block is whole waves");
    let mut kernel = retrace(kernel, |body| {
        let (replaced, constants, offsets) = Default::default();
        Rewriter { wave: Wave::new(fragments), replaced, constants, offsets }.record(body);
    });
    remove_unused_exchanges(&mut kernel.body, &mut HashSet::new());
    kernel
}

struct Rewriter {
    wave: Wave,
    /// What stands for the results of the statements that went.
    replaced: HashMap<ValueId, Val>,
    constants: HashMap<ValueId, u32>,
    /// The pointers that are a constant number of bytes after another.
    offsets: HashMap<ValueId, (Val, u32)>,
}

impl Rewriter {
    fn record(&mut self, statements: Vec<Statement>) {
        let mut copies: Vec<(Ptr, Val)> = Vec::new();
        let store =
            |copies: &mut Vec<(Ptr, Val)>| copies.drain(..).for_each(|(to, piece)| to.store(I32, piece));
        for statement in statements {
            let kept = match statement {
                Statement::Do { op: Op::Gpu(GpuOp::CopyStart), operands, .. } => {
                    let [to, from] = [0, 1].map(|index| Ptr::new(self.value(operands[index])));
                    copies.push((to, from.load(I32, 4)));
                    None
                }
                Statement::Do { op: Op::Gpu(GpuOp::CopyCommit), .. } => {
                    store(&mut copies);
                    None
                }
                Statement::Do { op, operands, results } => self.operation(op, &operands, results),
                Statement::If { condition, then, otherwise } => {
                    let (then, otherwise) = (self.inner(then), self.inner(otherwise));
                    Some(Statement::If { condition: self.value(condition).id, then, otherwise })
                }
                Statement::While { head, condition, body } => {
                    let (head, body) = (self.inner(head), self.inner(body));
                    Some(Statement::While { head, condition: self.value(condition).id, body })
                }
            };
            with_kernel(|kernel| kernel.body.extend(kept));
        }
        store(&mut copies);
    }

    fn inner(&mut self, statements: Vec<Statement>) -> Vec<Statement> {
        nested(|| self.record(statements)).0
    }

    /// Records what replaces an operation, or else gives its statement.
    fn operation(&mut self, op: Op, operands: &[ValueId], results: Vec<ValueId>) -> Option<Statement> {
        let values: Vec<Val> = operands.iter().map(|&operand| self.value(operand)).collect();
        let replacements = match op {
            Op::Gpu(GpuOp::Thread) => vec![self.wave.thread],
            Op::Gpu(GpuOp::ShuffleXor(mask)) => vec![gpu::shuffle_xor(values[0], self.wave.lane_mask(mask))],
            Op::Gpu(GpuOp::Wgmma { columns, transposed }) if values.len() == 5 + columns as usize / 2 => {
                let (base, offset) = self.offsets.get(&values[4].id).copied().unwrap_or((values[4], 0));
                let right = wave::Right {
                    start: Ptr::new(base).plus(offset / 128 * 128),
                    piece: offset % 128 / 16,
                    transposed,
                };
                self.wave.wgmma(&values[..4], right, &values[5..])
            }
            Op::Gpu(
                GpuOp::WgmmaWait(_)
                | GpuOp::WgmmaFence
                | GpuOp::WgmmaCommit
                | GpuOp::ProxyFence
                | GpuOp::CopyWait(_),
            ) => values,
            _ => {
                match (&op, values.get(1).and_then(|index| index.known)) {
                    (&Op::Constant(bits), _) => _ = self.constants.insert(results[0], bits),
                    (Op::Offset { stride: 1 }, Some(bytes)) => {
                        _ = self.offsets.insert(results[0], (values[0], bytes))
                    }
                    _ => {}
                }
                return Some(Statement::Do {
                    op,
                    operands: values.iter().map(|value| value.id).collect(),
                    results,
                });
            }
        };
        self.replaced.extend(results.into_iter().zip(replacements));
        None
    }

    fn value(&self, id: ValueId) -> Val {
        let own = || Val { known: self.constants.get(&id).copied(), ..old_value(id) };
        self.replaced.get(&id).copied().unwrap_or_else(own)
    }
}

/// Sums that go straight to the next wgmma need not return to the layout of the kernel language.
fn remove_unused_exchanges(statements: &mut Vec<Statement>, used: &mut HashSet<ValueId>) {
    statements.reverse();
    statements.retain_mut(|statement| {
        match statement {
            Statement::Do { op: Op::Select | Op::Gpu(GpuOp::ShuffleXor(_)), results, .. }
                if !used.contains(&results[0]) =>
            {
                return false;
            }
            Statement::Do { operands, .. } => used.extend(operands.iter()),
            Statement::If { condition, then: first, otherwise: second }
            | Statement::While { condition, head: first, body: second } => {
                used.insert(*condition);
                remove_unused_exchanges(second, used);
                remove_unused_exchanges(first, used);
            }
        }
        true
    });
    statements.reverse();
}

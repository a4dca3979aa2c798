//! Checks the accesses to local memory whose addresses are known before the kernel runs.
//!
//! It follows two *witnesses*, a block's first and last threads, through the integers that depend only on
//! constants and the thread's index. An access is refused only if a witness must make it, or if both would
//! make it at one address. The simulator checks the rest as they happen.

use super::signature::Signature;
use super::{Verdict, require};
use crate::Target;
use crate::lang::ir::{Binary, GpuOp, Kernel, Op, Scalar, ValueId};

/// For each witness, an integer or a boolean, or the offset of a local pointer.
type Known = [Option<i64>; 2];

/// For each witness, whether it surely runs a statement.
#[derive(Clone, Copy)]
pub(super) struct Reach([bool; 2]);

impl Reach {
    pub const CERTAIN: Self = Self([true; 2]);
}

pub(super) struct LocalBounds {
    witnesses: [u32; 2],
    local_bytes: i64,
    needs_alignment: bool,
    values: Vec<Known>,
}

impl LocalBounds {
    pub fn new(kernel: &Kernel, target: &Target) -> Self {
        Self {
            witnesses: [0, kernel.threads.saturating_sub(1)],
            local_bytes: kernel.local_bytes.into(),
            needs_alignment: target.is_gpu(),
            values: vec![[None; 2]; kernel.values.len()],
        }
    }

    /// The reach of the statements that run where the condition is as `taken` says.
    pub fn reach_if(&self, outer: Reach, condition: ValueId, taken: bool) -> Reach {
        let known = self.values[condition.0 as usize];
        Reach([0, 1].map(|witness| outer.0[witness] && known[witness] == Some(taken.into())))
    }

    /// The operation's types are right.
    pub fn operation(
        &mut self,
        op: &Op,
        operands: &[ValueId],
        results: &[ValueId],
        types: &Signature,
        reach: Reach,
    ) -> Verdict {
        let (offset, bytes) = match *op {
            Op::Load { element, offset, .. } => (offset, element.bytes() * types.gives[0].lanes),
            Op::Store { element, offset } => (offset, element.bytes() * types.takes[1].lanes),
            Op::Gpu(GpuOp::CopyStart | GpuOp::LoadTiles { .. }) => (0, 16),
            _ => {
                if let (&[result], [ty]) = (results, &types.gives[..])
                    && ty.lanes == 1
                    && ty.scalar != Scalar::F32
                {
                    self.values[result.0 as usize] =
                        [0, 1].map(|witness| self.evaluate(op, operands, witness));
                }
                return Ok(());
            }
        };
        self.access(self.values[operands[0].0 as usize], offset.into(), bytes.into(), reach)
    }

    fn access(&self, pointer: Known, offset: i64, bytes: i64, reach: Reach) -> Verdict {
        for witness in [0, 1].into_iter().filter(|&witness| reach.0[witness] || pointer[0] == pointer[1]) {
            let Some(start) = pointer[witness].map(|pointer| pointer.saturating_add(offset)) else {
                continue;
            };
            let access = || {
                format!("thread {} touches {bytes} bytes of local memory at {start}", self.witnesses[witness])
            };
            let size = self.local_bytes;
            require((0..=size - bytes).contains(&start), || {
                format!("{}, and the kernel has {size}", access())
            })?;
            require(!self.needs_alignment || start % bytes == 0, || {
                format!("{}, which is not aligned", access())
            })?;
        }
        Ok(())
    }

    fn evaluate(&self, op: &Op, operands: &[ValueId], witness: usize) -> Option<i64> {
        let operand = |index: usize| self.values[operands[index].0 as usize][witness];
        match *op {
            Op::Constant(bits) => Some(bits.cast_signed().into()),
            Op::Gpu(GpuOp::Thread) => Some(self.witnesses[witness].into()),
            Op::LocalBase => Some(0),
            Op::Offset { stride } => operand(0)?.checked_add(operand(1)?.checked_mul(stride)?),
            Op::Binary(op) => binary(op, operand(0)? as i32, operand(1)? as i32).map(i64::from),
            Op::Compare(op) => Some(op.holds(operand(0)?, operand(1)?).into()),
            Op::Select => operand(if operand(0)? == 1 { 1 } else { 2 }),
            _ => None,
        }
    }
}

fn binary(op: Binary, a: i32, b: i32) -> Option<i32> {
    let (unsigned_a, unsigned_b) = (a.cast_unsigned(), b.cast_unsigned());
    Some(match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => unsigned_a.checked_div(unsigned_b)?.cast_signed(),
        Binary::Rem => unsigned_a.checked_rem(unsigned_b)?.cast_signed(),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::ShiftLeft => a.checked_shl(unsigned_b)?,
        Binary::ShiftRight => unsigned_a.checked_shr(unsigned_b)?.cast_signed(),
        Binary::ShiftRightSigned => a.checked_shr(unsigned_b)?,
    })
}

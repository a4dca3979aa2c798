//! Pools a block of positions into one row of a compressed cache.

use std::f32::consts::LOG2_E;

use sinter_ir::ValueId;

use crate::frame::Frame;
use crate::lang::*;
use crate::storage::CacheRows;
use crate::task::largest_divisor;

/// The positions whose loads overlap.
const TOGETHER: u32 = 8;

/// A vector of columns of a token's result, by an online softmax over the block. `caches` are the values and any gates.
pub(super) fn pooled(frame: &Frame, caches: &[ValueId], stride: u32, token: Val, column: Val) -> Val {
    let (cache, lanes) = (frame.task.cache(caches[0]), frame.lanes());
    let position = frame.step_word(frame.step.positions, token);
    let [maximum, total, sum] = [f32::MIN, 0.0, 0.0].map(|start| Var::new(float(start).splat(lanes)));
    when(((position + 1) % stride).equals(0), || {
        let span = frame.step_word(frame.step.token_spans, token);
        let together = largest_divisor(stride, TOGETHER);
        repeat_range(0, (position + 1).min(cache.heads * stride), together, |first_lag| {
            let head = int(cache.heads - 1) - first_lag / stride;
            let member = |lag: u32| {
                let index = frame.kv_index(cache, (span, token), position - first_lag - lag);
                let load = |&of: &ValueId| {
                    CacheRows::at_index(frame.value(of), cache, index, head).load(column, lanes)
                };
                (
                    load(&caches[0]),
                    caches.get(1).map_or(float(0.0).splat(lanes), |gates| load(gates) * LOG2_E),
                )
            };
            let members: Vec<(Val, Val)> = (0..together).map(member).collect();
            let highest = members.iter().fold(maximum.get(), |highest, &(_, gate)| highest.max(gate));
            let decay = frame.exp2(maximum.get() - highest);
            maximum.set(highest);
            [total, sum].iter().for_each(|running| running.update(|x| x * decay));
            for (value, gate) in members {
                let weight = frame.exp2(gate - highest);
                total.update(|total| total + weight);
                sum.update(|sum| value.mul_add(weight, sum));
            }
        });
        sum.update(|sum| sum * frame.reciprocal(total.get()));
    });
    sum.get()
}

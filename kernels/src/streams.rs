//! The few numbers that steer a token's residual streams.

use std::f32::consts::LOG2_E;

use sinter_ir::{Operation, StreamFactors};
use sinter_plan::Grid;

use crate::frame::Frame;
use crate::lang::*;
use crate::task::row_count;
use crate::{Context, Generated, Task, Unsupported};

/// A thread takes a row, and keeps a square of so many streams in its registers.
const MOST_STREAMS: u32 = 8;
const BLOCK_ROWS: u32 = 32;

pub(crate) fn factors(
    task: &Task,
    context: &Context,
    operation: &Operation,
    StreamFactors { streams, iterations, epsilon }: StreamFactors,
) -> Result<Generated, Unsupported> {
    if streams > MOST_STREAMS {
        return Err(Unsupported(format!(
            "{streams} residual streams are not supported: the most is {MOST_STREAMS}"
        )));
    }
    let threads = context.target.block_threads(BLOCK_ROWS);
    let grid = Grid::tiled(1, row_count(task.rows()), BLOCK_ROWS);
    Ok(Frame::trace("stream_factors", (task, context), threads, grid, |frame| {
        frame.await_inputs_briefly();
        let first_row = block_y() * BLOCK_ROWS;
        frame.share((frame.row_count(task.rows()) - first_row).min(BLOCK_ROWS), |offset| {
            let (row, inputs) = (first_row + offset, &operation.inputs);
            let shifted = |column: u32| {
                let scale = frame.value(inputs[1]).at((column / streams).min(2), 4).load_float();
                let bias = frame.value(inputs[2]).at(column, 4).load_float();
                frame.row(inputs[0], row).at(column, 4).load_float().mul_add(scale, bias)
            };
            let logits: Vec<Val> = (0..task.width(operation.result)).map(shifted).collect();
            let mut parts = logits.chunks(streams as usize);
            let mut factors: Vec<Val> =
                parts.next().into_iter().flatten().map(|&x| frame.sigmoid(x) + epsilon).collect();
            if let Some(writes) = parts.next() {
                factors.extend(writes.iter().map(|&x| frame.sigmoid(x) * 2.0));
                let shares =
                    parts.flat_map(|source| softmax(frame, source)).map(|share| Var::new(share + epsilon));
                let square: Vec<Var> = shares.collect();
                let balance = |line_of: &dyn Fn(u32) -> u32| {
                    for line in 0..streams {
                        let members = (0..).zip(&square).filter(|(index, _)| line_of(*index) == line);
                        let members: Vec<Var> = members.map(|(_, &member)| member).collect();
                        let scale =
                            frame.reciprocal(members.iter().fold(float(epsilon), |sum, x| sum + x.get()));
                        members.iter().for_each(|member| member.update(|share| share * scale));
                    }
                };
                balance(&|index| index % streams);
                repeat(iterations - 1, |_| {
                    balance(&|index| index / streams);
                    balance(&|index| index % streams);
                });
                factors.extend(Var::get_all(&square));
            }
            let result = frame.row(operation.result, row);
            (0..).zip(factors).for_each(|(column, factor)| result.plus(4 * column).store(F32, factor));
        });
    }))
}

fn softmax(frame: &Frame, logits: &[Val]) -> Vec<Val> {
    let highest = logits.iter().copied().reduce(Val::max).expect("there is a stream");
    let powers: Vec<Val> = logits.iter().map(|&logit| frame.exp2((logit - highest) * LOG2_E)).collect();
    let scale = frame.reciprocal(powers.iter().fold(float(0.0), |sum, &power| sum + power));
    powers.into_iter().map(|power| power * scale).collect()
}

/// A block for each group of each row.
pub(crate) fn sum(
    task: &Task,
    context: &Context,
    operation: &Operation,
    group: u32,
) -> Result<Generated, Unsupported> {
    if !group.is_multiple_of(16) {
        return Err(Unsupported(format!("a sum of {group} is not supported: it must be a multiple of 16")));
    }
    let threads = context.target.block_threads(32);
    let grid = Grid::tiled(task.width(operation.result), row_count(task.rows()), 1);
    Ok(Frame::trace("sum", (task, context), threads, grid, |frame| {
        frame.await_inputs_briefly();
        let (lanes, start) =
            (frame.lanes(), frame.row(operation.inputs[0], block_y()).at(block_x(), 4 * group));
        let sums = Var::new(float(0.0).splat(lanes));
        frame.share(group / lanes, |i| sums.update(|sums| sums + start.at(i, 4 * lanes).load(F32, lanes)));
        let sum = gpu::reduce(sums.get().reduce(|a, b| a + b), threads, |a, b| a + b);
        when(frame.thread().equals(0), || {
            frame.row(operation.result, block_y()).at(block_x(), 4).store(F32, sum)
        });
    }))
}

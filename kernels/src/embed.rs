//! Looks up a row of a repacked matrix, so that a table which is also a matmul's weight is stored once.

use sinter_ir::{EmbedIndex, Operation, Type, WeightShape};
use sinter_plan::{Grid, RowCount};

use crate::format::{GROUP, Layout, PANEL_ROWS};
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::load_digits;
use crate::{Argument, Context, Generated, Task, Unsupported};

/// A block for each row that is looked up, in which a thread decodes one lane of a unit at a time.
pub(crate) fn generate(
    task: &Task,
    context: &Context,
    operation: &Operation,
    index: EmbedIndex,
) -> Result<Generated, Unsupported> {
    let Type::Weight(weight) = task.ty(operation.inputs[0]) else {
        unreachable!("a verified table is a weight")
    };
    let WeightShape::Matrices { rows, columns, .. } = weight.shape else {
        unreachable!("a table is a matrix")
    };
    let layout = Layout::of_weight(weight, &context.target)?;
    let grid = Grid::tiled(task.width(operation.result) / columns, RowCount::Tokens, 1);
    let threads = context.target.block_threads(128);
    let name = format!("embed_{}", layout.format.name.to_lowercase());
    Ok(Frame::trace(&name, (task, context), threads, grid, |frame| {
        let row = match index {
            // The id of an image's row is negative, and stands for the first token.
            EmbedIndex::Token => frame.step_word(frame.step.ids, block_y()).max(0),
            EmbedIndex::Position => frame.step_word(frame.step.positions, block_y()),
            EmbedIndex::Cycle => frame.step_word(frame.step.positions, block_y()) % rows,
            EmbedIndex::Input => {
                let port = frame.argument(Argument::Port { of: operation.result, columns: 1 });
                port.at(block_y(), 4).load_int().max(0).min(rows - 1)
            }
            EmbedIndex::Given => {
                frame.await_inputs();
                load_digits(frame.row(operation.inputs[1], block_y()).at(block_x(), 8)).max(0).min(rows - 1)
            }
        };
        let panel = frame.value(operation.inputs[0]).at(row / PANEL_ROWS, layout.panel_bytes(columns));
        let (runs, result) =
            (layout.runs(), frame.row(operation.result, block_y()).at(block_x(), 4 * columns));
        if index != EmbedIndex::Given {
            frame.await_inputs();
        }
        frame.share(layout.units(columns) * layout.lanes_per_row, |item| {
            let (unit, lane) = (item / layout.lanes_per_row, item % layout.lanes_per_row);
            let start = panel.at(unit, layout.unit_bytes());
            let words = runs.iter().flat_map(|run| {
                let first = start.at(row % layout.lane_rows(), run.row_stride).at(lane, run.lane_stride);
                (0..run.words).map(move |word| first.plus(run.offset + 4 * word).load_int())
            });
            let words: Vec<Val> = words.collect();
            for lane_row in 0..layout.rows_per_lane {
                for own in 0..layout.groups_per_lane() {
                    let group = unit * layout.groups + own * layout.lanes_per_row + lane;
                    when(
                        (row % PANEL_ROWS / layout.lane_rows()).equals(lane_row) & group.lt(columns / GROUP),
                        || {
                            let words = layout.words(|word| words[word as usize]);
                            for (i, four) in
                                (0..).zip(layout.format.floats(&words.group(lane_row, own)).chunks(4))
                            {
                                let place = result.at(group, 4 * GROUP).plus(16 * i);
                                match frame.is_gpu() {
                                    true => place.store(F32, vector(four)),
                                    false => (0..)
                                        .zip(four)
                                        .for_each(|(i, &weight)| place.plus(4 * i).store(F32, weight)),
                                }
                            }
                        },
                    );
                }
            }
        });
    }))
}

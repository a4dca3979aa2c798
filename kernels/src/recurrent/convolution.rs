//! A short convolution along the positions of a sequence.
//!
//! The state is a ring of the latest rows of the input, by position. A block takes some columns of a
//! tile of a span. Only a span's first tile reaches back into the state, so that block alone can
//! write it without a race.

use sinter_ir::{Operation, Rows};

use super::{Recurrence, Span};
use crate::frame::{Frame, span_grid};
use crate::lang::*;
use crate::{Generated, Task, Unsupported};

const TILE_TOKENS: u32 = 16;

pub(super) fn block_columns(task: &Task, operation: &Operation) -> Result<u32, Unsupported> {
    let (width, taps) = (task.width(operation.result), operation.inputs.len() as u32 - 1);
    let columns = [256, 128, 64, 32, 16].into_iter().find(|&columns| width.is_multiple_of(columns));
    columns.filter(|_| taps <= TILE_TOKENS).ok_or_else(|| {
        Unsupported(format!(
            "a convolution of {taps} taps over {width} columns is not supported: it must have at most \
             {TILE_TOKENS} taps, and a multiple of 16 columns"
        ))
    })
}

/// The rows that a token reaches back to, and as many as rejected drafts may have overwritten.
pub(super) fn ring_rows(operands: usize, max_drafts: u32) -> u32 {
    operands as u32 - 2 + max_drafts
}

pub(super) fn generate(recurrence: &Recurrence) -> Generated {
    let Recurrence { task, context, operation, columns, .. } = *recurrence;
    let (input, taps) = (operation.inputs[0], &operation.inputs[1..]);
    let (width, kept_rows) = (task.width(input), ring_rows(operation.inputs.len(), context.max_drafts));
    let tile = if context.max_tokens == 1 { 1 } else { TILE_TOKENS };
    let threads = context.target.block_threads(128);
    let grid = span_grid(recurrence.blocks(), Rows::Tokens, tile);
    Frame::trace("convolve", (task, context), threads, grid, |frame| {
        frame.await_inputs();
        frame.with_span_tile(block_y(), tile, |span, first_token, tokens| {
            let (span, lanes) = (Span::new(frame, span), frame.lanes());
            let own = |row: Ptr, column: Val| row.at(block_x(), 4 * columns).at(column, 4);
            let state = recurrence.state(frame, span);
            let kept =
                |offset: Val| state.at((span.first_position + offset + kept_rows) % kept_rows, 4 * width);
            // The input of a token, which may lie before the span or even before the sequence.
            let input_at = |token: Val, column: Val| {
                let before = span.first_token - token;
                let row = kept(token - span.first_token).if_else(before.gt(0), frame.row(input, token));
                before.le(span.first_position).select(own(row, column).load(F32, lanes), 0.0)
            };
            recurrence.finish(frame, (first_token, tokens), &|token, column| {
                (0..).zip(taps.iter().rev()).fold(float(0.0), |sum, (lag, &tap)| {
                    let tap = own(frame.value(tap), column).load(F32, lanes);
                    input_at(first_token + token - int(lag), column).mul_add(tap, sum)
                })
            });
            frame.barrier();
            when(first_token.equals(span.first_token), || {
                frame.share(columns / lanes, |vector| {
                    let (first, column) = ((span.tokens - kept_rows).max(0), vector * lanes);
                    repeat_range(first, span.tokens, 1, |offset| {
                        let value = own(frame.row(input, span.first_token + offset), column).load(F32, lanes);
                        own(kept(offset), column).store(F32, value);
                    });
                });
            });
        });
    })
}

//! Operations that carry state from each token of a sequence to the next.
//!
//! On a CPU they take one token at a time, by the same formulas at every batch size, so where a step
//! ends changes no result.
//!
//! A sequence's next span may start at any of its drafts, so each state keeps the inputs of those.

mod chunked;
mod convolution;
mod delta_log;
mod delta_on_cpu;
mod delta_on_gpu;
mod delta_rule;
mod delta_staging;
mod form;

use sinter_ir::{Op, Operation};

use crate::frame::Frame;
use crate::lang::*;
use crate::row::{Area, Chain};
use crate::{Argument, Context, Generated, Task, Unsupported};
use form::Form;

pub(crate) struct Recurrence<'a> {
    task: &'a Task,
    context: &'a Context,
    operation: &'a Operation,
    /// The columns of the result that one block yields.
    columns: u32,
    epilogue: Chain<'a>,
}

/// All the tokens that one sequence has in this step.
#[derive(Clone, Copy)]
struct Span {
    first_token: Val,
    tokens: Val,
    first_position: Val,
    drafts: Val,
}

/// The state that an operation with so many operands and a result of this width keeps for one sequence.
pub fn state_bytes(op: &Op, operands: usize, width: u32, max_drafts: u32) -> u64 {
    match Form::of(op, width).map(|form| delta_log::Layout { form, max_drafts }) {
        Some(log) => log.matrix_bytes() + u64::from(log.bytes()),
        None if *op == Op::Convolve => {
            4 * u64::from(width) * u64::from(convolution::ring_rows(operands, max_drafts))
        }
        None => 0,
    }
}

impl<'a> Recurrence<'a> {
    pub fn new(task: &'a Task, context: &'a Context, operation: &'a Operation) -> Result<Self, Unsupported> {
        let refuse = |reason: &str| Err(Unsupported(reason.to_owned()));
        let rowwise: Vec<_> = task.operations.iter().filter(|operation| operation.op.is_rowwise()).collect();
        if rowwise.len() + 1 != task.operations.len()
            || operation.inputs.iter().any(|&input| task.producer(input).is_some())
        {
            return refuse("only an epilogue can join a recurrence");
        }
        let Ok([epilogue]) =
            <[Chain; 1]>::try_from(Chain::find(task, &rowwise, &[operation.result], &task.outputs)?)
        else {
            return refuse("an operation does not depend on the recurrence");
        };
        let columns = match Form::of(&operation.op, task.width(operation.result)) {
            Some(_) if delta_rule::has_chunked_form(context) && !rowwise.is_empty() => {
                return refuse("the chunked form has no epilogue");
            }
            Some(form) => delta_rule::block_columns(form, context)?,
            None => convolution::block_columns(task, operation)?,
        };
        if !columns.is_multiple_of(epilogue.granule) {
            return refuse("the epilogue needs more columns at once than a block has");
        }
        Ok(Self { task, context, operation, columns, epilogue })
    }

    pub fn generate(&self) -> Generated {
        match Form::of(&self.operation.op, self.task.width(self.operation.result)) {
            Some(form) => delta_rule::generate(self, form),
            None => convolution::generate(self),
        }
    }

    /// Blocks across the grid.
    fn blocks(&self) -> u32 {
        self.task.width(self.operation.result).div_ceil(self.columns)
    }

    /// The state of a span's sequence.
    fn state(&self, frame: &Frame, span: Span) -> Ptr {
        let Operation { ref op, ref inputs, result: of } = *self.operation;
        let bytes = state_bytes(op, inputs.len(), self.task.width(of), self.context.max_drafts);
        frame.argument(Argument::State { of, bytes }).at_far(frame.state_slot(span.first_token), bytes)
    }

    /// Runs the epilogue on this block's columns of some tokens. `result` reads a vector, given the
    /// token and the column, both counted from the first.
    fn finish(&self, frame: &Frame, (first_token, tokens): (Val, Val), result: &dyn Fn(Val, Val) -> Val) {
        let (columns, first_column) = (self.columns, block_x() * self.columns);
        let place = |token: Val| (first_token + token, first_column);
        let anchor = |_, token, column| result(token, column);
        self.epilogue.run(frame, &Area { rows: Some(tokens), columns, place: &place, anchor: Some(&anchor) });
    }
}

impl Span {
    fn new(frame: &Frame, index: Val) -> Self {
        let (first_token, tokens) = frame.span(index);
        let first_position = frame.step_word(frame.step.positions, first_token);
        Self { first_token, tokens, first_position, drafts: frame.drafts(index) }
    }

    /// How many of its tokens are no drafts. Below zero, drafts reach back into earlier spans.
    fn settled(self) -> Val {
        self.tokens - self.drafts
    }
}

//! The gated delta rule and its [relatives](super::form): what their kernels for CPUs and GPUs share.
//!
//! Each column of a head's matrix evolves by itself, so a block takes some columns of one head
//! through a whole span. Token by token, it does so in *runs* of tokens: it stages their inputs in local
//! memory, takes them in order, and passes their results to the epilogue. With tensor cores, all but
//! the shortest spans take the [chunked form](chunked) instead.

use sinter_plan::Grid;

use super::delta_log::{Layout, Log, Row};
use super::form::{Decay, Form, Kind};
use super::{Recurrence, Span, chunked, delta_on_cpu, delta_on_gpu};
use crate::frame::Frame;
use crate::lang::*;
use crate::{Context, Generated, Target, Unsupported};

const RUN_TOKENS: u32 = 32;
/// A GPU's program for up to this many tokens takes whole heads, token by token. With tensor cores
/// the chunked form wins sooner.
const FEW_TOKENS: u32 = 32;
const FEW_TOKENS_ON_TENSOR_CORES: u32 = 8;
/// Where there is a chunked form, it pays for longer spans than this.
const SHORT_SPAN: u32 = 4;

#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub recurrence: &'a Recurrence<'a>,
    pub frame: &'a Frame<'a>,
    pub form: Form,
    /// The rows of the matrix.
    pub key_size: u32,
    pub columns: u32,
    pub span: Span,
    run_tokens: u32,
    pub log: Option<Log>,
    /// This block's columns of the matrix, in an order of the kernel's choice.
    pub state: Ptr,
    pub memory: Ptr,
}

/// A token's inputs for a block.
#[derive(Clone, Copy)]
pub(super) struct Inputs {
    pub query: Ptr,
    pub key: Ptr,
    /// The block's columns.
    pub values: Ptr,
    /// The head's, or in a state space those of all heads.
    pub log_decay: Ptr,
    pub strength: Ptr,
}

/// A token's inputs and results in local memory.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    /// For the delta rule both are normalized, and the query has the result's scale.
    pub query: Ptr,
    pub key: Ptr,
    /// The block's columns of the value and of the result. In a state space the value has its step, and
    /// the result starts as the skip.
    pub values: Ptr,
    pub results: Ptr,
    /// One, or one for each row or column.
    pub decay: Ptr,
    pub strength: Ptr,
}

/// A whole head lets the epilogue normalize it. A long span on a GPU needs more blocks than that gives.
pub(super) fn block_columns(form: Form, context: &Context) -> Result<u32, Unsupported> {
    let Form { key_size, columns, .. } = form;
    if !key_size.is_multiple_of(32) || key_size > 128 {
        return Err(Unsupported(format!(
            "a recurrent head of {key_size} is not supported: it must be a multiple of 32, up to 128"
        )));
    }
    if !columns.is_multiple_of(32) || !form.head_size().is_multiple_of(16) {
        return Err(Unsupported(format!(
            "state space heads of {} in groups of {columns} are not supported: they must be multiples of 16 and 32",
            form.head_size()
        )));
    }
    Ok(match context.target {
        _ if has_chunked_form(context) => chunked::block_columns(form),
        Target::Gpu(_) if context.max_tokens > FEW_TOKENS => delta_on_gpu::TEAMS,
        _ if form.recalls() => columns,
        _ if columns.is_multiple_of(64) => 64,
        _ => 32,
    })
}

pub(super) fn has_chunked_form(context: &Context) -> bool {
    context.target.has_mma() && context.max_tokens > FEW_TOKENS_ON_TENSOR_CORES
}

pub(super) fn generate(recurrence: &Recurrence, form: Form) -> Generated {
    let Recurrence { task, context, columns, .. } = *recurrence;
    let threads = context.target.block_threads(delta_on_gpu::TEAMS * delta_on_gpu::TEAM_THREADS);
    let grid = Grid { per_span: 1, ..Grid::fixed(recurrence.blocks(), 1) };
    Frame::trace(
        if form.recalls() { "delta_rule" } else { "state_space" },
        (task, context),
        threads,
        grid,
        |frame| {
            let (span, key_size) = (Span::new(frame, block_y()), form.key_size);
            let layout = Layout { form, max_drafts: context.max_drafts };
            let state = recurrence.state(frame, span);
            let log = Log::open(layout, state, span, columns);
            let state = state.at(block_x(), 4 * columns * key_size);
            let token_bytes = staged_bytes(form, columns);
            let block = |run_tokens: u32, least_bytes: u32| {
                let run_tokens = run_tokens.min(context.max_tokens + context.max_drafts);
                let memory = local(least_bytes.max(run_tokens * token_bytes));
                Block { recurrence, frame, form, key_size, columns, span, run_tokens, log, state, memory }
            };
            match context.target {
                Target::Cpu(cpu) => delta_on_cpu::run(&block(RUN_TOKENS.max(layout.rows()), 0), cpu),
                Target::Gpu(gpu) if has_chunked_form(context) => {
                    let rounds = chunked::Rounds::new(form, context, gpu);
                    let chunked_bytes = rounds.local_bytes();
                    let block =
                        block(layout.rows().min(chunked_bytes / token_bytes).max(SHORT_SPAN), chunked_bytes);
                    let is_long = span.tokens.gt(SHORT_SPAN) & span.drafts.equals(0);
                    if log.is_none() {
                        return branch(is_long, || rounds.run(&block), || delta_on_gpu::run(&block));
                    }
                    // A long span still takes its replay token by token.
                    let stepwise = Span { tokens: is_long.select(0, span.tokens), ..span };
                    when((stepwise.tokens + block.replayed()).gt(0), || {
                        delta_on_gpu::run(&Block { span: stepwise, ..block });
                        frame.barrier();
                    });
                    when(is_long, || rounds.run(&block));
                }
                // The epilogue and exchanges need some local memory of their own.
                Target::Gpu(gpu) => {
                    delta_on_gpu::run(&block(RUN_TOKENS.min(gpu.local_bytes / 2 / token_bytes), 0))
                }
            }
            log.into_iter().for_each(|log| log.close(frame));
        },
    )
}

impl Block<'_> {
    /// Whether the state holds anything of this sequence.
    pub fn continues(&self) -> Val {
        self.span.first_position.gt(0)
    }

    pub fn takes_drafts(&self) -> bool {
        self.log.is_some()
    }

    fn replayed(&self) -> Val {
        self.log.map_or(int(0), |log| log.replayed)
    }

    /// The matrix that the block has columns of.
    fn head(&self) -> Val {
        block_x() / (self.form.columns / self.columns)
    }

    /// The key of its matrix, and whether that is the first matrix with this key.
    pub fn key_head(&self) -> (Val, Val) {
        let Form { kind, key_heads, columns, width, .. } = self.form;
        let (head, sharing) = (self.head(), width / columns / key_heads);
        match kind {
            Kind::Delta(rule) if !rule.consecutive => (head % key_heads, head.lt(key_heads)),
            _ => (head / sharing, (head % sharing).equals(0)),
        }
    }

    /// This block's part of one token's inputs.
    fn part_of(&self, queries: Ptr, Row { keys, values, log_decays, strengths }: Row) -> Inputs {
        let [query, key] = [queries, keys].map(|start| start.at(self.key_head().0, 4 * self.key_size));
        let (log_decay, strength) = match self.form.decay() {
            Decay::Whole => (log_decays.at(self.head(), 4), strengths.at(self.head(), 4)),
            Decay::Rows => (log_decays.at(self.head(), 4 * self.key_size), strengths.at(self.head(), 4)),
            Decay::Columns => (log_decays, strengths),
        };
        Inputs { query, key, values: values.at(block_x(), 4 * self.columns), log_decay, strength }
    }

    /// The place in the log of the token at an offset from the span's first. A replayed token has no result,
    /// so its key stands in for its query.
    pub fn logged(&self, log: Log, offset: Val) -> Inputs {
        let row = log.row(offset);
        self.part_of(row.keys, row)
    }

    /// The inputs of a token of the span, or at a negative offset of one to replay.
    pub fn inputs_or_logged(&self, offset: Val) -> Inputs {
        let Some(log) = self.log else { return self.inputs(self.span.first_token + offset) };
        let (new, old) = (self.inputs(self.span.first_token + offset.max(0)), self.logged(log, offset));
        let is_new = offset.ge(0);
        Inputs {
            query: new.query.if_else(is_new, old.query),
            key: new.key.if_else(is_new, old.key),
            values: new.values.if_else(is_new, old.values),
            log_decay: new.log_decay.if_else(is_new, old.log_decay),
            strength: new.strength.if_else(is_new, old.strength),
        }
    }

    pub fn inputs(&self, token: Val) -> Inputs {
        let (inputs, key_bytes) =
            (&self.recurrence.operation.inputs, 4 * self.form.key_heads * self.key_size);
        let row = |index: usize| self.frame.row(inputs[index], token);
        let ([queries, keys, values], gates) = match self.form.kind {
            Kind::StateSpace(_) => {
                let keys = row(0).plus(4 * self.form.width);
                ([keys.plus(key_bytes), keys, row(0)], 1)
            }
            Kind::Delta(_) if inputs.len() == 3 => ([0, 1, 2].map(|part| row(0).plus(part * key_bytes)), 1),
            Kind::Delta(_) => ([0, 1, 2].map(row), 3),
        };
        self.part_of(queries, Row { keys, values, log_decays: row(gates), strengths: row(gates + 1) })
    }

    /// The block's columns of a token's result, where there is no epilogue.
    pub fn results(&self, token: Val) -> Ptr {
        self.frame.row(self.recurrence.operation.result, token).at(block_x(), 4 * self.columns)
    }

    pub fn result_scale(&self) -> f32 {
        (self.key_size as f32).sqrt().recip()
    }

    /// What normalizes a query or a key, of which each of `team` threads has some vectors.
    pub fn inverse_length(&self, vectors: &[Val], team: u32) -> Val {
        let squares = vectors.iter().fold(float(0.0), |sum, &x| x.mul_add(x, sum));
        let squares = gpu::reduce(squares.reduce(|a, b| a + b), team, |a, b| a + b);
        let epsilon = match self.form.kind {
            Kind::Delta(rule) => rule.epsilon,
            // A state space multiplies by the length again, which only must not be zero.
            Kind::StateSpace(_) => 1e-30,
        };
        self.frame.reciprocal((squares + epsilon).sqrt())
    }

    pub fn staged(&self, token: Val) -> Staged {
        let query = self.memory.at(token, staged_bytes(self.form, self.columns));
        let values = query.plus(8 * self.key_size);
        let (results, decay) = (values.plus(4 * self.columns), values.plus(8 * self.columns));
        Staged {
            query,
            key: query.plus(4 * self.key_size),
            values,
            results,
            decay,
            strength: decay.plus(4 * decays(self.form, self.columns)),
        }
    }

    /// `advance` fills in the results of the staged tokens. It gets their number, and how many of them lead
    /// to the state that is to be stored, which may lie in another run.
    pub fn each_run(&self, advance: impl FnOnce(Val, Val)) {
        let (Self { frame, span, run_tokens, .. }, replayed) = (*self, self.replayed());
        repeat_range(0, replayed + span.tokens, run_tokens, |done| {
            let first = done - replayed;
            let tokens = if run_tokens == 1 { int(1) } else { (span.tokens - first).min(run_tokens) };
            self.stage(first, tokens);
            frame.barrier();
            advance(tokens, span.settled() - first);
            frame.barrier();
            let skipped = if self.takes_drafts() { (replayed - done).max(0).min(tokens) } else { int(0) };
            let new_tokens = (span.first_token + first + skipped, tokens - skipped);
            self.recurrence.finish(frame, new_tokens, &|token, column| {
                self.staged(skipped + token).results.at(column, 4).load(F32, frame.lanes())
            });
            frame.barrier();
        });
    }

    /// What a column gains along the key, given its value and its dot product with the key. Where rows decay
    /// apart, that is after the decay, and otherwise before it.
    pub fn correction(&self, staged: Staged, value: Val, recalled: Val) -> Val {
        match self.form.decay() {
            Decay::Whole => {
                recalled.mul_add(-staged.decay.load_float(), value) * staged.strength.load_float()
            }
            Decay::Rows => (value - recalled) * staged.strength.load_float(),
            Decay::Columns => value,
        }
    }
}

fn decays(form: Form, columns: u32) -> u32 {
    match form.decay() {
        Decay::Whole => 1,
        Decay::Rows => form.key_size,
        Decay::Columns => columns,
    }
}

fn staged_bytes(form: Form, columns: u32) -> u32 {
    4 * (2 * form.key_size + 2 * columns + (decays(form, columns) + 1).next_multiple_of(16))
}

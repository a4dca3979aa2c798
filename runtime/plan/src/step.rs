//! The inputs of one step, and the amounts of work that follow from them.

use serde::{Deserialize, Serialize};

use crate::{Capacity, Limits, PAGE_POSITIONS};

/// Where each input of a step lies in [`Region::Step`](crate::Region::Step), an array of 32-bit
/// words. Fields are word offsets. The first three words are the [`StepCounts`].
///
/// A *span* is a run of tokens at consecutive positions of one sequence. A sequence has at most
/// one span in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepLayout {
    /// For each token, its id.
    pub ids: u32,
    /// For each token, its position in its sequence.
    pub positions: u32,
    /// For each token, its KV index: `page * PAGE_POSITIONS + position % PAGE_POSITIONS`.
    pub slots: u32,
    /// For each token, the index of its span.
    pub token_spans: u32,
    /// For each token, its sequence's state slot; see [`Retention`](crate::Retention).
    pub seats: u32,
    /// For each output, the index of its token.
    pub outputs: u32,
    /// For each span, two words: its first token and its token count.
    pub spans: u32,
    /// For each span, how many of its sequence's last positions are drafts, which the next span may write
    /// again. The others are *settled*. Only plans that speculate have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drafts: Option<u32>,
    /// For each token, three words: its position in time, in height and in width.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axes: Option<u32>,
    /// For each span, `pages_per_sequence` words: its sequence's pages, in order of position.
    pub page_tables: u32,
    pub pages_per_sequence: u32,
    /// The size of the region.
    pub words: u32,
}

impl StepLayout {
    pub const TOKEN_COUNT: u32 = 0;
    pub const OUTPUT_COUNT: u32 = 1;
    pub const SPAN_COUNT: u32 = 2;

    pub fn new(capacity: Capacity) -> Self {
        let limits = capacity.limits;
        let pages_per_sequence = limits.context.div_ceil(PAGE_POSITIONS);
        let mut words = 4;
        let mut take = |count: u32| {
            words += count;
            words - count
        };
        Self {
            ids: take(limits.step_tokens),
            positions: take(limits.step_tokens),
            slots: take(limits.step_tokens),
            token_spans: take(limits.step_tokens),
            seats: take(limits.step_tokens),
            outputs: take(capacity.outputs),
            spans: take(2 * limits.sequences),
            drafts: (capacity.drafts > 0).then(|| take(limits.sequences)),
            axes: capacity.has_axes.then(|| take(3 * limits.step_tokens)),
            page_tables: take(limits.sequences * pages_per_sequence),
            pages_per_sequence,
            words,
        }
    }

    /// Whether each array has room, apart from the others. The page tables come last, since a step
    /// uploads only those of its spans.
    pub(crate) fn holds(&self, capacity: Capacity) -> bool {
        let Limits { context, sequences, step_tokens } = capacity.limits;
        let for_each_token = [self.ids, self.positions, self.slots, self.token_spans, self.seats];
        let mut arrays = for_each_token.map(|start| (start, u64::from(step_tokens))).to_vec();
        arrays.extend([(self.outputs, capacity.outputs.into()), (self.spans, 2 * u64::from(sequences))]);
        arrays.extend(self.drafts.map(|start| (start, u64::from(sequences))));
        arrays.extend(self.axes.map(|start| (start, 3 * u64::from(step_tokens))));
        arrays.sort_unstable();
        arrays.push((self.page_tables, u64::from(sequences) * u64::from(self.pages_per_sequence)));
        let end = arrays.into_iter().try_fold(u64::from(Self::SPAN_COUNT) + 1, |free, (start, words)| {
            (u64::from(start) >= free).then_some(u64::from(start) + words)
        });
        end == Some(self.words.into())
            && self.drafts.is_some() == (capacity.drafts > 0)
            && self.pages_per_sequence >= context.div_ceil(PAGE_POSITIONS)
    }
}

impl Capacity {
    /// The counts of the largest step that a program for `max_tokens` can get.
    pub fn largest_step(self, max_tokens: u32) -> StepCounts {
        let tokens = max_tokens.min(self.limits.step_tokens);
        StepCounts { tokens, outputs: tokens.min(self.outputs), spans: tokens.min(self.limits.sequences) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepCounts {
    pub tokens: u32,
    pub outputs: u32,
    pub spans: u32,
}

/// A count that is known only when a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowCount {
    Tokens,
    Outputs,
}

impl RowCount {
    pub fn of(self, step: StepCounts) -> u32 {
        match self {
            Self::Tokens => step.tokens,
            Self::Outputs => step.outputs,
        }
    }
}

/// The blocks of one launch: `x` across, and down
/// `ceil(rows * per_row / tile) + per_span * (spans - 1) + extra`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grid {
    pub x: u32,
    pub rows: RowCount,
    pub per_row: u32,
    pub tile: u32,
    pub per_span: u32,
    pub extra: u32,
}

impl Grid {
    /// One row of `x` blocks for every `tile` rows.
    pub fn tiled(x: u32, rows: RowCount, tile: u32) -> Self {
        Self { x, rows, per_row: 1, tile, per_span: 0, extra: 0 }
    }

    /// The same blocks in every step.
    pub fn fixed(x: u32, y: u32) -> Self {
        Self { x, rows: RowCount::Tokens, per_row: 0, tile: 1, per_span: 0, extra: y }
    }

    pub fn y(&self, step: StepCounts) -> u32 {
        (self.rows.of(step) * self.per_row).div_ceil(self.tile)
            + self.per_span * step.spans.saturating_sub(1)
            + self.extra
    }
}

//! Brings queries, keys and values to where tensor cores read them, as half floats.
//!
//! Rows of an f16 KV cache are copied asynchronously. Quantized rows are fetched into registers,
//! and dequantized on their way to local memory.

use sinter_ir::{CacheFormat, ValueId};
use sinter_plan::PAGE_POSITIONS;

use super::{Attention, Queries};
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::CacheRows;

/// The half floats of a *piece* of 16 bytes.
const PIECE: u32 = 8;
/// The quantized numbers that a thread fetches at once.
const FETCHED: u32 = 16;
/// The largest scale whose multiples up to 127 are finite half floats.
const LARGEST_Q8_SCALE: f32 = 515.5;

/// Rows of half floats in local memory.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    pub start: Ptr,
    pub layout: Layout,
}

#[derive(Clone, Copy)]
pub(super) enum Layout {
    /// Row after row, this many bytes apart.
    Padded { stride: u32 },
    /// As a wgmma reads them. Every `group` rows of `columns` are cut into panels of 64 columns, and
    /// piece `p` of a panel's row `r` lies in place `p ^ (r % 8)`.
    Swizzled { group: u32, columns: u32 },
}

/// Consecutive positions of one KV cache.
pub(super) struct Source<'a> {
    pub cache: ValueId,
    pub positions: u32,
    /// One for every [`PAGE_POSITIONS`].
    pub pages: &'a [Val],
    /// The place of the first position in its page, or in a list.
    pub first: Val,
    /// Later rows repeat this one, which saves reading them. Only within one page.
    pub last: Option<Val>,
}

/// A thread's share of some quantized rows.
pub(super) struct Fetched {
    format: CacheFormat,
    deal: Deal,
    /// For each turn, 16 bytes and the bits of their scale.
    turns: Vec<[Var; 2]>,
}

/// Deals a rectangle of cells to the threads. They cover a patch of it, which moves in each *turn*.
#[derive(Clone, Copy)]
struct Deal {
    rows: u32,
    cells: u32,
    patch_rows: u32,
    patch_cells: u32,
}

#[derive(Clone, Copy)]
struct Turn {
    /// This thread's place in the patch.
    row: Val,
    cell: Val,
    /// The place of the patch.
    top: u32,
    left: u32,
    /// Whether the thread is inside the rectangle.
    inside: Val,
}

#[derive(Clone, Copy)]
pub(super) struct Stager<'a> {
    pub attention: &'a Attention<'a>,
    pub frame: &'a Frame<'a>,
    pub queries: &'a Queries,
}

impl Stager<'_> {
    /// Asks for rows within one page to be brought to the shared cache. A quantized page has its
    /// scales at its end, so it comes whole.
    pub fn prefetch(&self, source: &Source) {
        // The launch before has yet to write packed rows.
        if self.attention.task.cache(source.cache).packed {
            return;
        }
        let rows = self.queries.cache_rows(self.frame, source.cache, source.pages[0]);
        if self.attention.is_quantized(source.cache) {
            return gpu::prefetch_range(rows.number(int(0)), int(CacheRows::bytes(rows.cache)));
        }
        let positions = source.last.map_or(int(source.positions), |last| (last + 1).min(source.positions));
        gpu::prefetch_range(rows.skip(source.first).number(int(0)), positions * (2 * rows.cache.head_size));
    }

    /// Starts copying rows of an f16 cache.
    pub fn copy(&self, source: &Source, to: Staged) {
        let pieces = self.attention.task.cache(source.cache).head_size / PIECE;
        let deal = Deal::new(source.positions, pieces, self.frame.threads, 32);
        let rows_of = self.rows_of_turns(source, deal);
        for turn in deal.turns() {
            let from = rows_of(turn).number(turn.cell * PIECE).plus(16 * turn.left);
            when(turn.inside, || gpu::copy_start(to.piece(turn, 1, 0), from));
        }
    }

    /// Registers for `positions` rows of a quantized cache.
    pub fn fetched(&self, cache: ValueId, positions: u32) -> Fetched {
        let cache = self.attention.task.cache(cache);
        // With four cells of a row side by side, eight threads store to eight different banks.
        let width = (self.frame.threads / positions).next_power_of_two().max(4);
        let deal = Deal::new(positions, cache.head_size / FETCHED, self.frame.threads, width);
        let turns = deal.turns().map(|_| [Var::new(int(0).splat(4)), Var::new(0)]).collect();
        Fetched { format: cache.format, deal, turns }
    }

    pub fn fetch(&self, source: &Source, into: &Fetched) {
        let cell_bytes = if into.format == CacheFormat::Q8_0 { FETCHED } else { FETCHED / 2 };
        let rows_of = self.rows_of_turns(source, into.deal);
        for (turn, [numbers, scale]) in into.deal.turns().zip(&into.turns) {
            let (rows, column) = (rows_of(turn), turn.cell * FETCHED);
            when(turn.inside, || {
                numbers.set(rows.number(column).plus(cell_bytes * turn.left).load(I32, 4));
                // Two cells share a scale of two bytes.
                scale.set(rows.scale(column).plus(turn.left).load(U16, 1));
            });
        }
    }

    /// Stages rows of any cache. Those of an f16 cache arrive with this thread's next group of copies.
    pub fn stage(&self, source: &Source, to: Staged) {
        if !self.attention.is_quantized(source.cache) {
            return self.copy(source, to);
        }
        let fetched = self.fetched(source.cache, source.positions);
        self.fetch(source, &fetched);
        fetched.store(to);
    }

    /// Stages the first `rows` rows of the queries, with their parts side by side.
    pub fn stage_queries(&self, rows: u32, to: Staged) {
        for (queries, _, cache, first_column) in self.attention.key_parts() {
            let to = to.skip_columns(first_column);
            for turn in Deal::new(rows, cache.head_size / PIECE, self.frame.threads, 32).turns() {
                let head = self.queries.head_of(self.frame, queries, cache.head_size, turn.row + turn.top);
                let words = gpu::load_as_halves(head.at(turn.cell, 32).plus(32 * turn.left));
                when(turn.inside, || to.piece(turn, 1, 0).store(I32, vector(&words)));
            }
        }
    }

    /// For every 16 columns of 16 rows of the queries, the left operand of an MMA.
    pub fn query_operands(&self, first_row: Val, most_rows: u32) -> Vec<[Val; 4]> {
        let lane = gpu::thread() % 32;
        let mut operands = Vec::new();
        for (queries, _, cache, _) in self.attention.key_parts() {
            let row = |offset: u32| {
                let head =
                    self.queries.head_of(self.frame, queries, cache.head_size, first_row + lane / 4 + offset);
                (offset < most_rows).then(|| head.at(lane % 4, 8))
            };
            let (upper, lower) = (row(0), row(8));
            operands.extend((0..cache.head_size).step_by(16).map(|column| {
                [(upper, column), (lower, column), (upper, column + 8), (lower, column + 8)].map(
                    |(row, column)| {
                        row.map_or(int(0), |row| gpu::pack_lanes(row.plus(4 * column).load(F32, 2), 0))
                    },
                )
            }));
        }
        operands
    }

    /// The entries of a list are all loaded first, so that their waits overlap.
    fn rows_of_turns(&self, source: &Source, deal: Deal) -> impl Fn(Turn) -> CacheRows {
        let listed: Option<Vec<CacheRows>> = self.queries.list.map(|_| {
            let row = self.queries.rows_from(self.frame, source.cache, source.first);
            deal.turns().filter(|turn| turn.left == 0).map(|turn| row(turn.row + turn.top)).collect()
        });
        move |turn| match &listed {
            Some(rows) => rows[(turn.top / deal.patch_rows) as usize],
            None => self.rows(source, turn),
        }
    }

    fn rows(&self, source: &Source, turn: Turn) -> CacheRows {
        let page = source.pages[(turn.top / PAGE_POSITIONS) as usize];
        let rows = self.queries.cache_rows(self.frame, source.cache, page).skip(source.first);
        match source.last {
            Some(last) => rows.skip((turn.row + turn.top).min(last)),
            None => rows.skip(turn.row).skip(turn.top % PAGE_POSITIONS),
        }
    }
}

impl Fetched {
    pub fn store(&self, to: Staged) {
        for (turn, [numbers, scale]) in self.deal.turns().zip(&self.turns) {
            let (numbers, scale) = (numbers.get(), scale.get());
            let (codes, bias, scale) = match self.format {
                CacheFormat::Q8_0 => {
                    let scale = scale.half_to_float().min(LARGEST_Q8_SCALE);
                    (numbers ^ 0x8080_8080, 128, gpu::pack_halves(scale, scale))
                }
                _ => ((numbers >> (turn.cell % 2 * 4)) & 0x0f0f_0f0f, 8, scale * 0x1_0001),
            };
            let to_halves = gpu::bytes_to_halves(bias);
            let two = |word: u32, pair| gpu::halves_mul_add(to_halves(codes.lane(word), pair), scale, int(0));
            when(turn.inside, || {
                for piece in 0..2 {
                    let words = [2 * piece, 2 * piece + 1].map(|word| [two(word, 0), two(word, 1)]);
                    to.piece(turn, 2, piece).store(I32, vector(words.as_flattened()));
                }
            });
        }
    }
}

impl Staged {
    /// The rows from a column on, which in a swizzled layout starts a panel.
    pub fn skip_columns(self, columns: u32) -> Self {
        let bytes = match self.layout {
            Layout::Padded { .. } => 2 * columns,
            Layout::Swizzled { group, .. } => columns / 64 * group * 128 + columns % 64 * 2,
        };
        Self { start: self.start.plus(bytes), ..self }
    }

    /// A piece of a turn's cell, which has `cell_pieces`. The patch moves by a constant number of
    /// bytes, since in a swizzled layout it has a power of two of rows, at least 8, and whole panels.
    fn piece(self, turn: Turn, cell_pieces: u32, index: u32) -> Ptr {
        let Turn { row, top, .. } = turn;
        let (start, piece) =
            (self.skip_columns(turn.left * cell_pieces * PIECE).start, turn.cell * cell_pieces + index);
        match self.layout {
            Layout::Padded { stride } => start.at(row, stride).at(piece, 16).plus(top * stride),
            Layout::Swizzled { group, columns } => {
                let row_start = |row: Val| row / group * (2 * group * columns) + row % group * 128;
                let in_row = piece / 8 * (group * 128) + (piece ^ row) % 8 * 16;
                start.at(row_start(row) + in_row, 1).at(row_start(int(top)), 1)
            }
        }
    }
}

impl Deal {
    /// The patch is at most `width` cells wide, a power of two.
    fn new(rows: u32, cells: u32, threads: u32, width: u32) -> Self {
        let patch_cells = 1 << (cells | width).trailing_zeros();
        Self { rows, cells, patch_rows: threads / patch_cells, patch_cells }
    }

    fn turns(self) -> impl Iterator<Item = Turn> {
        let (row, cell) = (gpu::thread() / self.patch_cells, gpu::thread() % self.patch_cells);
        (0..self.rows).step_by(self.patch_rows as usize).flat_map(move |top| {
            let inside =
                if top + self.patch_rows <= self.rows { true.val() } else { row.lt(self.rows - top) };
            (0..self.cells).step_by(self.patch_cells as usize).map(move |left| Turn {
                row,
                cell,
                top,
                left,
                inside,
            })
        })
    }
}

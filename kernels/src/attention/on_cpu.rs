//! Attention on a CPU, a page at a time.
//!
//! A page's keys are staged as floats and transposed, so that scores are a small matmul
//! whose lanes are positions. Mixing the values is the same matmul with lanes along the head.
//!
//! Each *segment* of absolute positions is gathered by itself, and the segments are merged in order.
//! With a single token several blocks share them out, and the last to finish merges. Every sum runs
//! in order of column or of position, and a page that a row cannot see changes nothing, so a row's
//! result depends neither on the rows beside it nor on that sharing.

use sinter_plan::PAGE_POSITIONS;

use super::partial::{Partial, Shape, Softmax};
use super::{Attention, Queries};
use crate::frame::Frame;
use crate::lang::*;
use crate::lookahead::Lookahead;
use crate::storage::CacheRows;
use crate::{Argument, Cpu, Generated};

/// The most rows of a register tile.
const TILE_ROWS: u32 = 6;
const SCORE_ROW_BYTES: u32 = 4 * PAGE_POSITIONS;
const SEGMENT_POSITIONS: u32 = 4 * PAGE_POSITIONS;
/// The blocks that a single token's attention aims at, to keep that many cores busy.
const WANTED_BLOCKS: u32 = 64;

pub(super) fn generate(attention: &Attention, cpu: Cpu) -> Generated {
    let (key_size, value_size) = (attention.key_size(), attention.value_size());
    // Where a token has rows of its own, only more heads can share the staging.
    let heads = attention.heads_per_block(if attention.gather.is_some() && attention.max_tokens() > 8 {
        64
    } else {
        32
    });
    let tokens = if attention.decodes(8) { 1 } else { (120 / heads).max(1) };
    let tile_rows = (heads * tokens).div_ceil((heads * tokens).div_ceil(TILE_ROWS));
    let rows = (heads * tokens).next_multiple_of(tile_rows);
    let shape = Shape { rows, value_size, lanes: cpu.lanes };
    let teams = attention.head_blocks(heads);
    let splits = if attention.max_tokens() == 1 {
        (WANTED_BLOCKS / teams).clamp(1, most_segments(attention))
    } else {
        1
    };

    let grid = attention.grid(heads, splits, tokens);
    Frame::trace("attention", (attention.task, attention.context), 1, grid, |frame| {
        let (team, split) = (block_x() / splits, block_x() % splits);
        attention.with_queries(frame, (team, block_y()), (heads, tokens), |queries| {
            let block = Block {
                attention,
                frame,
                cpu,
                queries,
                tile_rows,
                most_rows: rows,
                rows: queries.rows().div_ceil(tile_rows) * tile_rows,
                scaled_queries: local(rows * 4 * key_size),
                staged: local(key_size.max(value_size) * SCORE_ROW_BYTES),
                scores: local(rows * SCORE_ROW_BYTES),
                total: shape.at(local(shape.bytes())),
            };
            if splits == 1 {
                block.run_alone(shape);
            } else {
                block.run_shared(shape, (team, teams), (split, splits));
            }
        });
    })
}

/// The most segments that one token sees.
fn most_segments(attention: &Attention) -> u32 {
    attention.most_positions(SEGMENT_POSITIONS).div_ceil(SEGMENT_POSITIONS)
}

struct Block<'a> {
    attention: &'a Attention<'a>,
    frame: &'a Frame<'a>,
    cpu: Cpu,
    queries: &'a Queries,
    tile_rows: u32,
    most_rows: u32,
    /// The queries' rows, filled up to whole tiles.
    rows: Val,
    scaled_queries: Ptr,
    /// A page's transposed keys, and then its values if several tiles read them.
    staged: Ptr,
    scores: Ptr,
    total: Partial,
}

impl Block<'_> {
    fn run_alone(&self, shape: Shape) {
        let part = shape.at(local(shape.bytes()));
        self.scale_queries();
        self.total.clear(self.rows);
        repeat(self.segments(), |segment| {
            self.gather(segment, part);
            self.total.merge(part, self.rows);
        });
        self.finish();
    }

    /// A *team* of blocks has the same queries.
    fn run_shared(&self, shape: Shape, (team, teams): (Val, u32), (split, splits): (Val, u32)) {
        let team_bytes = u64::from(most_segments(self.attention)) * u64::from(shape.bytes());
        let parts = self.frame.argument(Argument::Temporary { bytes: u64::from(teams) * team_bytes });
        let part = |segment: Val| shape.at(parts.at_far(team, team_bytes).at(segment, shape.bytes()));
        let segments = self.segments();
        let active = segments.min(splits);
        when(split.lt(active), || {
            self.scale_queries();
            let (first, end) = (segments * split / active, segments * (split + 1) / active);
            repeat_range(first, end, 1, |segment| self.gather(segment, part(segment)));
            when(self.frame.arrives_last(teams, team, active), || {
                self.total.clear(self.rows);
                repeat(segments, |segment| self.total.merge(part(segment), self.rows));
                self.finish();
            });
        });
    }

    /// The positions of the first segment that lie before the queries' start.
    fn skipped(&self) -> Val {
        self.queries.start % SEGMENT_POSITIONS
    }

    fn segments(&self) -> Val {
        (self.skipped() + self.queries.positions()).div_ceil(SEGMENT_POSITIONS)
    }

    fn scale_queries(&self) {
        let Self { attention, frame, cpu: Cpu { lanes, .. }, .. } = *self;
        repeat(self.rows, |row| {
            for (queries, _, cache, first) in attention.key_parts() {
                let from = self.queries.head_of(frame, queries, cache.head_size, row);
                let to = self.scaled_queries.at(row, 4 * attention.key_size()).plus(4 * first);
                repeat_range(0, cache.head_size, lanes, |i| {
                    to.at(i, 4).store(F32, from.at(i, 4).load(F32, lanes) * attention.scale)
                });
            }
        });
    }

    fn gather(&self, segment: Val, part: Partial) {
        let first = segment * SEGMENT_POSITIONS - self.skipped();
        let end = (first + SEGMENT_POSITIONS).min(self.queries.positions());
        part.clear(self.rows);
        repeat_range(first.max(0), end, PAGE_POSITIONS, |first| self.add_page(first, part));
    }

    fn finish(&self) {
        let Self { attention, frame, queries, total, cpu: Cpu { lanes, .. }, .. } = *self;
        repeat(self.rows, |row| {
            let Softmax { sums, maximum, .. } = total.softmax(row);
            let softmax = (sums.load(F32, lanes).reduce(|a, b| a + b), maximum.load_float());
            sums.store(F32, float(1.0) / attention.denominator(frame, queries, row, softmax));
        });
        attention.finish(frame, queries, &|row, column| {
            let mixed = total.mixed().at(row * attention.value_size() + column, 4);
            mixed.load(F32, lanes) * total.softmax(row).sums.load_float()
        });
    }

    fn add_page(&self, first: Val, part: Partial) {
        let Self { attention, frame, queries, cpu: Cpu { lanes, .. }, .. } = *self;
        let (key_size, value_size) = (attention.key_size(), attention.value_size());
        let next = self.next_page(first);
        // With one tile of rows, the keys' transposition is half of the work.
        let [transposing, scoring, mixing] = if self.has_one_tile() {
            [0.0..0.5, 0.5..0.75, 0.75..1.0]
        } else {
            [0.0..0.0, 0.0..0.5, 0.5..1.0]
        }
        .map(|share| next.part(share));

        for (_, keys, cache, column) in attention.key_parts() {
            let share = [column, column + cache.head_size].map(|end| end as f32 / key_size as f32);
            let to = self.staged.plus(column * SCORE_ROW_BYTES);
            self.stage_keys(
                &queries.rows_from(frame, keys, first),
                cache.head_size,
                to,
                &transposing.part(share[0]..share[1]),
            );
        }
        let keys =
            |k: Val, position: Val| self.staged.at(k, SCORE_ROW_BYTES).at(position, 4).load(F32, lanes);
        let scores = (self.scores, PAGE_POSITIONS);
        self.multiply((self.scaled_queries, key_size), (int(key_size), &keys), scores, None, &scoring);
        repeat(self.rows, |row| self.weigh(row, first, part.softmax(row)));

        let value_row = queries.rows_from(frame, attention.values, first);
        let staged = |position: Val, column: Val| self.staged.at(position, 4 * value_size).at(column, 4);
        let seen = (queries.positions() - first).min(PAGE_POSITIONS);
        if !self.has_one_tile() {
            repeat(seen, |position| {
                let row = value_row(position);
                for column in (0..value_size).step_by(lanes as usize).map(int) {
                    staged(position, column).store(F32, row.load(column, lanes));
                }
            });
        }
        let values = |position, column| match self.has_one_tile() {
            true => value_row(position).load(column, lanes),
            false => staged(position, column).load(F32, lanes),
        };
        let decay = |row| part.softmax(row).decay.load_float();
        self.multiply(scores, (seen, &values), (part.mixed(), value_size), Some(&decay), &mixing);
    }

    fn has_one_tile(&self) -> bool {
        self.most_rows == self.tile_rows
    }

    /// The keys and values of the page after the one that starts at a position.
    fn next_page(&self, first: Val) -> Lookahead {
        let Self { attention, frame, queries, .. } = *self;
        if queries.list.is_some() {
            return Lookahead::new(std::iter::empty());
        }
        let page = queries.page(frame, (first + PAGE_POSITIONS).min(queries.positions() - 1));
        // Packed rows were written just now, and a head's do not lie together.
        let caches = attention.caches().filter(|&cache| !attention.task.cache(cache).packed);
        let rows = caches.map(|cache| queries.cache_rows(frame, cache, page));
        Lookahead::new(rows.map(|rows| (rows.number(int(0)), CacheRows::bytes(rows.cache))))
    }

    fn stage_keys(&self, key_row: &dyn Fn(Val) -> CacheRows, size: u32, to: Ptr, ahead: &Lookahead) {
        let lanes = self.cpu.lanes;
        let (down, across) = (PAGE_POSITIONS / lanes, size / lanes);
        repeat(down, |y| {
            let rows: Vec<CacheRows> = match self.queries.list {
                Some(_) => (0..lanes).map(|i| key_row(y * lanes + i)).collect(),
                None => {
                    let first = key_row(y * lanes);
                    (0..lanes).map(|i| first.skip(i)).collect()
                }
            };
            repeat(across, |x| {
                ahead.step(y * across + x, down * across);
                let (position, column) = (y * lanes, x * lanes);
                let square = rows.iter().map(|row| row.load(column, lanes)).collect();
                for (i, vector) in (0..).zip(transposed(square)) {
                    to.at(column, SCORE_ROW_BYTES)
                        .at(position, 4)
                        .plus(i * SCORE_ROW_BYTES)
                        .store(F32, vector);
                }
            });
        });
    }

    /// Turns a row's scores into weights. `first` is the page's first position.
    fn weigh(&self, row: Val, first: Val, softmax: Softmax) {
        let lanes = self.cpu.lanes;
        let places: Vec<Ptr> = (0..PAGE_POSITIONS / lanes)
            .map(|i| self.scores.at(row, SCORE_ROW_BYTES).plus(4 * lanes * i))
            .collect();
        if self.attention.cap.is_some() {
            let capped = |place: &Ptr| self.attention.capped(self.frame, place.load(F32, lanes));
            places.iter().for_each(|place| place.store(F32, capped(place)));
        }
        when(self.queries.hides_any(first, PAGE_POSITIONS), || {
            let own = self.queries.position(row) - first;
            for (i, place) in (0..).zip(&places) {
                let positions = vector_from_fn(lanes, |lane| int(i * lanes + lane));
                let seen = self.queries.sees(row, own - positions);
                place.store(F32, seen.select(place.load(F32, lanes), f32::NEG_INFINITY));
            }
        });
        let scores: Vec<Val> = places.iter().map(|place| place.load(F32, lanes)).collect();
        let before = softmax.maximum.load_float();
        let maximum = scores
            .iter()
            .copied()
            .reduce(Val::max)
            .expect("a page has positions")
            .reduce(Val::max)
            .max(before);
        let decay = math::exp2(before - maximum);
        let mut sums = softmax.sums.load(F32, lanes) * decay;
        for (place, score) in places.iter().zip(scores) {
            let weight = math::exp2(score - maximum);
            place.store(F32, weight);
            sums = sums + weight;
        }
        softmax.sums.store(F32, sums);
        softmax.maximum.store(F32, maximum);
        softmax.decay.store(F32, decay);
    }

    /// Multiplies the first `depth` columns of `left` with `right`, which reads a vector at a row and
    /// a column, and adds the result to `out` times `keep` of its row, if given. The other matrices
    /// come with their number of columns.
    fn multiply(
        &self,
        (left, left_columns): (Ptr, u32),
        (depth, right): (Val, &dyn Fn(Val, Val) -> Val),
        (out, columns): (Ptr, u32),
        keep: Option<&dyn Fn(Val) -> Val>,
        ahead: &Lookahead,
    ) {
        let lanes = self.cpu.lanes;
        let most = ((self.cpu.registers - 2) / (self.tile_rows + 1)).min(8);
        let vectors = (1..=most).rfind(|vectors| columns.is_multiple_of(vectors * lanes)).unwrap_or(1);
        let (passes, tiles) = (columns / vectors / lanes, self.most_rows / self.tile_rows);
        repeat(passes, |pass| {
            let column = pass * (vectors * lanes);
            repeat_range(0, self.rows, self.tile_rows, |first| {
                if tiles > 1 {
                    ahead.step(pass * tiles + first / self.tile_rows, passes * tiles);
                }
                let place = |row: u32, vector: u32| {
                    out.at(first * columns + column, 4).plus(4 * (row * columns + vector * lanes))
                };
                let start = |row: u32, vector: u32| match keep {
                    Some(keep) => place(row, vector).load(F32, lanes) * keep(first + row),
                    None => float(0.0).splat(lanes),
                };
                let sums: Vec<Vec<Var>> = (0..self.tile_rows)
                    .map(|row| (0..vectors).map(|v| Var::new(start(row, v))).collect())
                    .collect();
                let left = left.at(first, 4 * left_columns);
                repeat(depth, |k| {
                    if tiles == 1 {
                        ahead.step(pass * left_columns + k, passes * left_columns);
                    }
                    let right: Vec<Val> = (0..vectors).map(|v| right(k, column + lanes * v)).collect();
                    for (row, sums) in (0..).zip(&sums) {
                        let factor = left.at(k, 4).plus(4 * row * left_columns).load_float();
                        sums.iter()
                            .zip(&right)
                            .for_each(|(sum, vector)| sum.update(|sum| vector.mul_add(factor, sum)));
                    }
                });
                for (row, sums) in (0..).zip(&sums) {
                    (0..).zip(sums).for_each(|(vector, sum)| place(row, vector).store(F32, sum.get()));
                }
            });
        });
    }
}

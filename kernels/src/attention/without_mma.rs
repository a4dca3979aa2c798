//! Attention on a GPU that has no tensor cores.
//!
//! A block keeps up to 16 rows of queries in local memory, and reads each key and value once,
//! straight from the KV cache. A *stage* has a position for each thread, and three phases:
//!
//! | Phase | A thread takes |
//! |---|---|
//! | Score | one position, for every row |
//! | Weigh | some positions of one row |
//! | Mix | four columns of the values, for every row, and the positions of its *band* |

use super::results::{Results, Split};
use super::{Attention, NO_SCORE, Queries};
use crate::frame::Frame;
use crate::lang::*;
use crate::{Generated, Gpu, Unsupported};

const MOST_ROWS: u32 = 16;
/// The blocks that keep a processor busy.
const BLOCKS_EACH: u32 = 4;
const MOST_THREADS: u32 = 512;
/// With so few rows a block mostly waits for memory, and has the registers to ask for twice as much at once.
const FEW_ROWS: u32 = 8;

#[derive(Clone, Copy)]
struct Shape {
    heads: u32,
    tokens: u32,
    /// Also the positions of a stage.
    threads: u32,
    /// The most blocks that take turns at the stages.
    splits: u32,
    key_size: u32,
    value_size: u32,
    result_stride: u32,
}

impl Shape {
    fn choose(attention: &Attention, gpu: Gpu) -> Result<Self, Unsupported> {
        let (key_size, value_size) = (attention.key_size(), attention.value_size());
        let threads = (value_size / 4).next_power_of_two().max(128);
        let shape = |rows: u32| {
            let heads = attention.heads_per_block(rows);
            let tokens = if attention.decodes(32) { 1 } else { rows / heads };
            let result_stride = Results::stride(attention);
            let alone = Self { heads, tokens, threads, splits: 1, key_size, value_size, result_stride };
            let splits = (BLOCKS_EACH * gpu.processors / alone.blocks(attention))
                .min(attention.most_positions(u32::MAX / 2) / threads);
            Self { splits: if gpu.atomics && tokens == 1 { splits.clamp(1, 32) } else { 1 }, ..alone }
        };
        // The epilogue and exchanges need a little local memory of their own.
        let spare = 256 + exchange::local_bytes(threads);
        let fitting =
            (1..=MOST_ROWS).rev().map(shape).filter(|shape| shape.local_bytes() + spare <= gpu.local_bytes);
        // Fewer rows read the KV cache more often, which pays only while processors would be idle.
        let chosen = fitting.min_by_key(|shape| gpu.processors.saturating_sub(shape.blocks(attention)));
        chosen
            .filter(|_| threads <= MOST_THREADS)
            .ok_or_else(|| Unsupported(format!("heads of {key_size} do not fit the GPU's shared memory")))
    }

    fn blocks(&self, attention: &Attention) -> u32 {
        attention.head_blocks(self.heads) * attention.max_tokens().div_ceil(self.tokens) * self.splits
    }

    fn rows(&self) -> u32 {
        self.heads * self.tokens
    }

    /// The positions whose values a thread loads at once. Of a key, it loads four times as many columns.
    fn loaded_together(&self) -> u32 {
        if self.rows() <= FEW_ROWS { 16 } else { 8 }
    }

    /// The threads that weigh one row.
    fn team(&self) -> u32 {
        (self.threads / self.rows().next_power_of_two()).min(32)
    }

    fn bands(&self) -> u32 {
        self.threads / (self.value_size / 4)
    }

    /// A row of a stage's weights, then its decay. The padding spreads the rows over the banks.
    fn weight_stride(&self) -> u32 {
        4 * (self.threads + self.team().max(4))
    }

    /// The queries and the weights, and afterwards the results.
    fn local_bytes(&self) -> u32 {
        self.rows() * (4 * self.key_size + self.weight_stride()).max(self.result_stride)
    }
}

pub(super) fn generate(attention: &Attention, gpu: Gpu) -> Result<Generated, Unsupported> {
    let shape = Shape::choose(attention, gpu)?;
    let Shape { heads, tokens, threads, splits, .. } = shape;
    let grid = attention.grid(heads, splits, tokens);
    Ok(Frame::trace("attention", (attention.task, attention.context), threads, grid, |frame| {
        let memory = local(shape.local_bytes());
        let (across, split, head_blocks) = (block_x() / splits, block_x() % splits, grid.x / splits);
        frame.await_inputs();
        attention.with_queries(frame, (across, block_y()), (heads, tokens), |queries| {
            let active = if splits == 1 { int(1) } else { queries.positions().div_ceil(threads).min(splits) };
            when(split.lt(active), || {
                let (most_rows, most_parts) = (shape.rows(), shape.blocks(attention));
                let results = Results { attention, frame, queries, memory, most_rows, most_parts };
                Block { attention, frame, shape, queries, memory, results }.attend(split);
                let first_part = (block_y() * head_blocks + across) * splits;
                results.finish(Split { index: split, count: active, first_part });
            });
        });
    }))
}

struct Block<'a> {
    attention: &'a Attention<'a>,
    frame: &'a Frame<'a>,
    shape: Shape,
    queries: &'a Queries,
    memory: Ptr,
    results: Results<'a>,
}

struct Running {
    /// Of the row that this thread weighs. The total is over its own positions only.
    maximum: Var,
    total: Var,
    /// Four columns of each row.
    mixed: Vec<Var>,
}

impl Block<'_> {
    /// Leaves the unnormalized results of this block's stages in local memory.
    fn attend(&self, split: Val) {
        self.stage_queries();
        let mixed = (0..self.shape.rows()).map(|_| Var::new(float(0.0).splat(4))).collect();
        let running = Running { maximum: Var::new(NO_SCORE), total: Var::new(0.0), mixed };
        gpu::barrier();
        let Shape { threads, splits, .. } = self.shape;
        repeat_range(split * threads, self.queries.positions(), splits * threads, |first_position| {
            self.score(first_position);
            gpu::barrier();
            self.weigh(&running);
            gpu::barrier();
            self.mix(&running, first_position);
            gpu::barrier();
        });
        self.store_results(&running);
    }

    fn stage_queries(&self) {
        for (queries, _, cache, first) in self.attention.key_parts() {
            let pieces = cache.head_size / 4;
            self.frame.share(self.shape.rows() * pieces, |index| {
                let (row, piece) = (index / pieces, index % pieces);
                let from = self.queries.head_of(self.frame, queries, cache.head_size, row).at(piece, 16);
                self.query(row).plus(4 * first).at(piece, 16).store(F32, from.load(F32, 4));
            });
        }
    }

    fn score(&self, first_position: Val) {
        let Self { attention, frame, queries, .. } = *self;
        let position = first_position + gpu::thread();
        let scores: Vec<Var> = (0..self.shape.rows()).map(|_| Var::new(0.0)).collect();
        when(position.lt(queries.positions()), || {
            for (_, keys, cache, first) in attention.key_parts() {
                let key = queries.rows_from(frame, keys, position)(int(0));
                let columns = 1 << (cache.head_size | (4 * self.shape.loaded_together())).trailing_zeros();
                repeat_range(0, cache.head_size, columns, |column| {
                    let sixteens: Vec<_> =
                        (0..columns / 16).map(|i| key.request(column + 16 * i, 16)).collect();
                    for offset in (0..columns).step_by(4) {
                        let key = sixteens[offset as usize / 16](offset % 16 / 4);
                        for (row, score) in (0..).zip(&scores) {
                            let query =
                                self.query(int(row)).at(column, 4).plus(4 * (first + offset)).load(F32, 4);
                            score.update(|sum| {
                                (0..4).fold(sum, |sum, i| query.lane(i).mul_add(key.lane(i), sum))
                            });
                        }
                    }
                });
            }
        });
        for (row, score) in (0..).map(int).zip(scores) {
            let exponent = attention.capped(frame, score.get() * attention.scale);
            let exponent =
                queries.sees(row, queries.position(row) - position).select(exponent, f32::NEG_INFINITY);
            self.weights(row).at(gpu::thread(), 4).store(F32, exponent);
        }
    }

    /// The row that this thread weighs, if there is one, and its place in that row's team.
    fn weigher(&self) -> (Val, Val, Val) {
        let row = gpu::thread() / self.shape.team();
        (row, row.lt(self.shape.rows()), gpu::thread() % self.shape.team())
    }

    /// Turns exponents into weights, and notes how far to scale down what earlier stages gave.
    fn weigh(&self, running: &Running) {
        let (team, (row, has_row, member)) = (self.shape.team(), self.weigher());
        let first = self.weights(row).at(member, 4);
        let places: Vec<Ptr> = (0..self.shape.threads / team).map(|i| first.plus(4 * team * i)).collect();
        let (before, highest) = (running.maximum.get(), Var::new(running.maximum.get()));
        when(has_row, || {
            highest.set(places.iter().fold(before, |highest, place| highest.max(place.load_float())))
        });
        let maximum = gpu::reduce(highest.get(), team, Val::max);
        running.maximum.set(maximum);
        when(has_row, || {
            let decay = self.frame.exp2(before - maximum);
            when(member.equals(0), || self.decay(row).store(F32, decay));
            running.total.set(places.iter().fold(running.total.get() * decay, |total, place| {
                let weight = self.frame.exp2(place.load_float() - maximum);
                place.store(F32, weight);
                total + weight
            }));
        });
    }

    /// This thread's band, and its first column of the values.
    fn mixer(&self) -> (Val, Val) {
        let pieces = self.shape.value_size / 4;
        (gpu::thread() / pieces, gpu::thread() % pieces * 4)
    }

    fn mix(&self, running: &Running, first_position: Val) {
        let Self { attention, frame, shape, queries, .. } = *self;
        for (row, sum) in (0..).zip(&running.mixed) {
            sum.update(|sum| sum * self.decay(int(row)).load_float());
        }
        let (band, column) = self.mixer();
        let count =
            band.lt(shape.bands()).select((queries.positions() - first_position).min(shape.threads), 0);
        let together = shape.loaded_together();
        repeat_range(band * together, count, shape.bands() * together, |first| {
            // Positions past the end lie in the same page, are finite, and have no weight.
            let row = queries.rows_from(frame, attention.values, first_position + first);
            let requested: Vec<_> = (0..together).map(|i| row(int(i)).request(column, 4)).collect();
            for (four, requested) in (0..).zip(requested.chunks(4)) {
                let values: Vec<Val> = requested.iter().map(|value| value(0)).collect();
                for (row, sum) in (0..).zip(&running.mixed) {
                    let weights = self.weights(int(row)).at(first, 4).plus(16 * four).load(F32, 4);
                    sum.update(|sum| {
                        (0..).zip(&values).fold(sum, |sum, (i, value)| value.mul_add(weights.lane(i), sum))
                    });
                }
            }
        });
    }

    /// The bands take turns at adding their sums to the results.
    fn store_results(&self, running: &Running) {
        let (row, has_row, member) = self.weigher();
        let total = gpu::reduce(running.total.get(), self.shape.team(), |a, b| a + b);
        when(has_row & member.equals(0), || self.results.store_softmax(row, running.maximum.get(), total));

        let (band, column) = self.mixer();
        let take_turn = |turn: Val, total: &dyn Fn(Ptr, Val) -> Val| {
            when(band.equals(turn), || {
                for (row, sum) in (0..).zip(&running.mixed) {
                    let place = self.results.row(int(row)).at(column, 4);
                    place.store(F32, total(place, sum.get()));
                }
            });
            gpu::barrier();
        };
        take_turn(int(0), &|_, sum| sum);
        repeat_range(1, self.shape.bands(), 1, |turn| {
            take_turn(turn, &|place, sum| place.load(F32, 4) + sum)
        });
    }

    fn query(&self, row: Val) -> Ptr {
        self.memory.at(row, 4 * self.shape.key_size)
    }

    fn weights(&self, row: Val) -> Ptr {
        self.query(int(self.shape.rows())).at(row, self.shape.weight_stride())
    }

    fn decay(&self, row: Val) -> Ptr {
        self.weights(row).plus(4 * self.shape.threads)
    }
}

//! The indexer on tensor cores.
//!
//! A subgroup loads a *group* of up to 64 keys straight into the left operands of MMAs, and keeps them while every
//! token's queries pass by from local memory, eight heads at a time. A dot product does not mind the order of its
//! columns, so of each 32, thread `4g + t` takes the `t`th eight of both operands, in one load.

use super::{Indexer, Tile};
use crate::lang::*;
use crate::{Generated, Gpu};

const SUBGROUPS: u32 = 8;
const TILE_HEADS: u32 = 8;
/// With so many heads over all its tokens, a block's arithmetic outlasts its loads.
const HEADS_IN_A_BLOCK: u32 = 256;
/// The half floats of a group, which take half of a subgroup's registers.
const GROUP_NUMBERS: u32 = 64 * 128;

#[derive(Clone, Copy)]
struct Block<'a> {
    tile: Tile<'a>,
    /// With padding, which has no weight.
    heads: u32,
    queries: Ptr,
    query_stride: u32,
    weights: Ptr,
}

pub(super) fn generate(indexer: Indexer, gpu: Gpu) -> Option<Generated> {
    let (size, heads) = (indexer.keys.head_size, indexer.heads.next_multiple_of(TILE_HEADS));
    // Eight threads read 64 bytes each of two rows, which then lie in different banks.
    let query_stride = (2 * size).next_multiple_of(128) + 64;
    let fitting = gpu.local_bytes.saturating_sub(1024) / (heads * (query_stride + 4));
    let tile_tokens = (HEADS_IN_A_BLOCK / heads).clamp(1, 16).min(fitting).min(indexer.context.max_tokens);
    let group_rows = (GROUP_NUMBERS / size / 16 * 16).min(64);
    if !gpu.has_mma() || !size.is_multiple_of(32) || tile_tokens == 0 || group_rows == 0 {
        return None;
    }
    let block_rows = SUBGROUPS * group_rows;
    let splits = indexer.splits(tile_tokens, 4 * gpu.processors, block_rows).min(gpu.processors);
    Some(indexer.trace(32 * SUBGROUPS, splits, tile_tokens, |tile| {
        let (queries, weights) = (local(tile_tokens * heads * query_stride), local(4 * tile_tokens * heads));
        let block = Block { tile, heads, queries, query_stride, weights };
        when((block_x() * block_rows).lt(tile.rows), || {
            block.stage();
            gpu::barrier();
            let first = block_x() * block_rows + gpu::uniform(gpu::thread() / 32) * group_rows;
            repeat_range(first, tile.rows, splits * block_rows, |first| block.rate(first, group_rows));
        });
    }))
}

impl Block<'_> {
    fn stage(self) {
        let Self { tile, heads, .. } = self;
        let (real_heads, pieces) = (tile.indexer.heads, tile.indexer.keys.head_size / 8);
        tile.frame.share(tile.tokens * heads * pieces, |index| {
            let (row, piece) = (index / pieces, index % pieces);
            let from = tile.query(row / heads, (row % heads).min(real_heads - 1)).at(piece, 32);
            let words = gpu::load_as_halves(from);
            self.queries.at(row, self.query_stride).at(piece, 16).store(I32, vector(&words));
        });
        tile.frame.share(tile.tokens * heads, |row| {
            let weight = tile.weight(row / heads, (row % heads).min(real_heads - 1));
            self.weights.at(row, 4).store(F32, (row % heads).lt(real_heads).select(weight, 0.0));
        });
    }

    fn rate(self, first_row: Val, group_rows: u32) {
        let (tile, pieces) = (self.tile, self.tile.indexer.keys.head_size / 32);
        let (line, quarter) = (gpu::thread() % 32 / 4, gpu::thread() % 4);
        let pieces_of = |start: Ptr| -> Vec<Val> {
            (0..pieces).map(|piece| start.at(quarter, 16).plus(64 * piece).load(I32, 4)).collect()
        };
        // A thread has one of every eight rows.
        let rows: Vec<Val> = (0..group_rows).step_by(8).map(|offset| first_row + line + offset).collect();
        let starts: Vec<Ptr> = rows.iter().map(|&row| tile.key(row).number(int(0))).collect();
        let keys: Vec<Vec<Val>> = starts.into_iter().map(pieces_of).collect();
        repeat(tile.tokens, |token| {
            let totals: Vec<Var> = rows.iter().map(|_| Var::new(0.0)).collect();
            repeat_range(token * self.heads, (token + 1) * self.heads, TILE_HEADS, |first_head| {
                let queries = pieces_of(self.queries.at(first_head + line, self.query_stride));
                let weights = self.weights.at(first_head + quarter * 2, 4).load(F32, 2);
                for (keys, totals) in keys.chunks(2).zip(totals.chunks(2)) {
                    let dots = dots(&keys[0], &keys[1], &queries);
                    for (index, dot) in (0..).zip(dots) {
                        let weight = weights.lane(index % 2);
                        totals[index as usize / 2].update(|total| dot.max(0.0).mul_add(weight, total));
                    }
                }
            });
            for (index, (&row, total)) in (0..).zip(rows.iter().zip(totals)) {
                let total = gpu::reduce(total.get(), 4, |a, b| a + b);
                when(quarter.equals(int(index % 4)) & row.lt(tile.rows), || {
                    tile.result(token, row).store(F32, total)
                });
            }
        });
    }
}

/// Of a thread's upper row with two heads, and then of its lower one.
fn dots(upper: &[Val], lower: &[Val], queries: &[Val]) -> [Val; 4] {
    let mut sums = [float(0.0); 4];
    for ((upper, lower), query) in upper.iter().zip(lower).zip(queries) {
        for word in [0, 2] {
            let keys = [upper.lane(word), lower.lane(word), upper.lane(word + 1), lower.lane(word + 1)];
            sums = gpu::mma(keys, [query.lane(word), query.lane(word + 1)], sums);
        }
    }
    sums
}

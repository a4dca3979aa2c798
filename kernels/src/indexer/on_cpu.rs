//! The indexer on a CPU. A *group* of a few vectors of rows is staged as floats and transposed, so that its dot
//! products with some heads are a register tile whose lanes are rows.

use super::{Indexer, Tile};
use crate::lang::*;
use crate::task::largest_divisor;
use crate::{Cpu, Generated};

const TILE_HEADS: u32 = 4;
/// Their queries stay in the second cache level.
const HEADS_IN_A_BLOCK: u32 = 512;
const WANTED_BLOCKS: u32 = 128;

pub(super) fn generate(indexer: Indexer, cpu: Cpu) -> Generated {
    let vectors = if cpu.registers >= 32 { 4 } else { 2 };
    let (group_rows, size) = (vectors * cpu.lanes, indexer.keys.head_size);
    let tile_tokens = (HEADS_IN_A_BLOCK / indexer.heads).clamp(1, 32).min(indexer.context.max_tokens);
    let splits = indexer.splits(tile_tokens, WANTED_BLOCKS, 128);
    indexer.trace(1, splits, tile_tokens, |tile| {
        let group = Group { tile, staged: local(4 * size * group_rows), lanes: cpu.lanes, vectors };
        let groups = tile.rows.div_ceil(group_rows);
        let share = groups.div_ceil(splits);
        repeat_range(block_x() * share, ((block_x() + 1) * share).min(groups), 1, |index| {
            group.stage(index * group_rows);
            repeat(tile.tokens, |token| group.rate(token, tile.result(token, index * group_rows)));
        });
    })
}

struct Group<'a> {
    tile: Tile<'a>,
    staged: Ptr,
    lanes: u32,
    vectors: u32,
}

impl Group<'_> {
    fn place(&self, column: Val, vector: Val) -> Ptr {
        self.staged.at(column, 4 * self.lanes * self.vectors).at(vector, 4 * self.lanes)
    }

    fn stage(&self, first_row: Val) {
        let (lanes, size) = (self.lanes, self.tile.indexer.keys.head_size);
        repeat(self.vectors, |vector| {
            let keys: Vec<_> =
                (0..lanes).map(|lane| self.tile.key(first_row + vector * lanes + lane)).collect();
            repeat_range(0, size, lanes, |column| {
                let square = keys.iter().map(|key| key.load(column, lanes)).collect();
                for (offset, numbers) in (0..).zip(transposed(square)) {
                    self.place(column + int(offset), vector).store(F32, numbers);
                }
            });
        });
    }

    fn rate(&self, token: Val, result: Ptr) {
        let (indexer, lanes) = (self.tile.indexer, self.lanes);
        let (size, together) = (indexer.keys.head_size, largest_divisor(indexer.heads, TILE_HEADS));
        let zeros = || (0..self.vectors).map(|_| Var::new(float(0.0).splat(lanes))).collect::<Vec<_>>();
        let totals = zeros();
        repeat_range(0, indexer.heads, together, |first_head| {
            let dots: Vec<Vec<Var>> = (0..together).map(|_| zeros()).collect();
            let queries = self.tile.query(token, first_head);
            repeat(size, |column| {
                let keys: Vec<Val> = (0..self.vectors)
                    .map(|vector| self.place(column, int(vector)).load(F32, lanes))
                    .collect();
                for (head, dots) in (0..).zip(&dots) {
                    let query = queries.at(column, 4).plus(4 * size * head).load_float();
                    dots.iter().zip(&keys).for_each(|(dot, key)| dot.update(|dot| key.mul_add(query, dot)));
                }
            });
            self.tile.add_heads(token, first_head, &dots, &totals);
        });
        (0..).zip(totals).for_each(|(vector, total)| result.plus(4 * lanes * vector).store(F32, total.get()));
    }
}

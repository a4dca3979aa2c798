//! The indexer on a GPU that has no tensor cores. A thread takes a few rows of one token, whose queries pass
//! through local memory some heads at a time.

use super::Indexer;
use crate::lang::*;
use crate::task::largest_divisor;
use crate::{Generated, Gpu};

const THREADS: u32 = 128;
const THREAD_ROWS: u32 = 2;
const MOST_HEADS: u32 = 16;
/// The blocks that keep a processor busy.
const BLOCKS_EACH: u32 = 8;

pub(super) fn generate(indexer: Indexer, gpu: Gpu) -> Generated {
    let (size, block_rows) = (indexer.keys.head_size, THREADS * THREAD_ROWS);
    let heads = largest_divisor(indexer.heads, MOST_HEADS.min(gpu.local_bytes / (8 * size)));
    let splits = indexer.splits(1, BLOCKS_EACH * gpu.processors, block_rows);
    indexer.trace(THREADS, splits, 1, |tile| {
        let (staged, token) = (local(4 * heads * size), int(0));
        repeat_range(block_x() * block_rows, tile.rows, splits * block_rows, |first_row| {
            let rows: Vec<Val> =
                (0..THREAD_ROWS).map(|turn| first_row + gpu::thread() + turn * THREADS).collect();
            let keys: Vec<_> = rows.iter().map(|&row| tile.key(row)).collect();
            let zeros = || rows.iter().map(|_| Var::new(0.0)).collect::<Vec<_>>();
            let totals = zeros();
            repeat_range(0, indexer.heads, heads, |first_head| {
                let queries = tile.query(token, first_head);
                tile.frame
                    .share(heads * size / 4, |i| staged.at(i, 16).store(F32, queries.at(i, 16).load(F32, 4)));
                gpu::barrier();
                let dots: Vec<Vec<Var>> = (0..heads).map(|_| zeros()).collect();
                repeat_range(0, size, 4, |column| {
                    let keys: Vec<Val> = keys.iter().map(|key| key.load(column, 4)).collect();
                    for (head, dots) in (0..).zip(&dots) {
                        let query = staged.at(column, 4).plus(4 * size * head).load(F32, 4);
                        for (dot, key) in dots.iter().zip(&keys) {
                            dot.update(|dot| {
                                (0..4).fold(dot, |dot, i| key.lane(i).mul_add(query.lane(i), dot))
                            });
                        }
                    }
                });
                tile.add_heads(token, first_head, &dots, &totals);
                gpu::barrier();
            });
            for (&row, total) in rows.iter().zip(totals) {
                when(row.lt(tile.rows), || tile.result(token, row).store(F32, total.get()));
            }
        });
    })
}

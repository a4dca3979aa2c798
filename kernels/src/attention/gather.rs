//! Sparse attention, in which each token reads a list of rows of its own.
//!
//! A block then has one token, and its "positions" are indexes in that list. The rows of any window come first,
//! and then those of the main cache: the chosen ones, or else all of a compressed cache.

use sinter_ir::{Cache, Selection, Type, ValueId};

use crate::Task;
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{CacheRows, positions_row_bytes};

#[derive(Clone, Copy)]
pub(super) struct Gather {
    chosen: Option<(ValueId, Selection)>,
    recent: Option<(ValueId, Cache)>,
    /// Of the main cache.
    stride: u32,
}

/// One token's list.
#[derive(Clone, Copy)]
pub(super) struct List {
    gather: Gather,
    span: Val,
    token: Val,
    position: Val,
}

impl Gather {
    /// There is none if an attention has no operands for its reach.
    pub fn new(task: &Task, reach: &[ValueId], main: Cache) -> Option<Self> {
        let mut gather = Self { chosen: None, recent: None, stride: main.stride };
        for &operand in reach {
            match *task.ty(operand) {
                Type::Positions(selection) => gather.chosen = Some((operand, selection)),
                _ => gather.recent = Some((operand, task.cache(operand))),
            }
        }
        (!reach.is_empty()).then_some(gather)
    }

    pub fn most_rows(self, context: u32) -> u32 {
        let all = context / self.stride;
        self.window().min(context) + self.chosen.map_or(all, |(_, selection)| selection.most().min(all))
    }

    /// The length of the list at a position.
    pub fn rows(self, position: Val) -> Val {
        let end = position + 1;
        let main = match self.chosen {
            None => end / self.stride,
            Some((_, Selection { count, stride, whole_blocks: false })) => (end / stride).min(count),
            Some((_, Selection { count, stride, .. })) => (end / stride).min(count) * stride + end % stride,
        };
        main + self.recent_rows(position)
    }

    pub fn list(self, span: Val, token: Val, position: Val) -> List {
        List { gather: self, span, token, position }
    }

    fn window(self) -> u32 {
        self.recent.and_then(|(_, cache)| cache.window).unwrap_or(0)
    }

    fn recent_rows(self, position: Val) -> Val {
        if self.recent.is_some() { (position + 1).min(self.window()) } else { int(0) }
    }
}

impl List {
    /// A head's row at an index within the list.
    pub fn row(self, frame: &Frame, main: ValueId, head: Val, index: Val) -> CacheRows {
        let Self { gather, span, token, position } = self;
        let (cache, recent_rows) = (frame.task.cache(main), gather.recent_rows(position));
        let rank = (index - recent_rows).max(0);
        let kv_index = match gather.chosen {
            Some((list, selection)) => {
                frame.value(list).at(token, positions_row_bytes(selection)).at(rank, 4).load_int()
            }
            None => frame.paged_index(span, (rank * cache.stride + (cache.stride - 1)).min(position)),
        };
        let far = CacheRows::at_index(frame.value(main), cache, kv_index, head);
        let Some((recent, cache)) = gather.recent else { return far };
        let kv_index =
            frame.kv_index(cache, (span, token), (position + 1 - recent_rows + index).min(position));
        CacheRows::at_index(frame.value(recent), cache, kv_index, head).if_else(index.lt(recent_rows), far)
    }
}

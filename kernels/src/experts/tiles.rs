//! Sorts a step's choices by expert, and cuts each expert's into tiles. The order is the same in every run.

use sinter_ir::{Operation, Type};
use sinter_plan::Grid;

use crate::frame::Frame;
use crate::lang::gpu::PrefixSum;
use crate::lang::*;
use crate::storage::{ExpertTiles, RoutingRow};
use crate::{Context, Generated, Target, Task};

const GPU_THREADS: u32 = 256;
/// The choices that a GPU thread loads at once.
const LOADED_TOGETHER: u32 = 16;

pub(crate) fn tile_by_expert(task: &Task, context: &Context, operation: &Operation) -> Generated {
    let Type::ExpertTiles { rows, experts, used, tile } = *task.ty(operation.result) else {
        unreachable!("a verified result has this type");
    };
    let most_choices = context.max_rows(rows) * used;
    let (threads, blocks) = match context.target {
        Target::Cpu(_) => (1, 1),
        Target::Gpu(_) => (most_choices.div_ceil(8).next_power_of_two().clamp(32, GPU_THREADS), experts),
    };
    Frame::trace("tile_by_expert", (task, context), threads, Grid::fixed(blocks, 1), |frame| {
        frame.await_inputs_briefly();
        let sorter = Sorter {
            frame,
            routing: frame.value(operation.inputs[0]),
            tiles: ExpertTiles::new(frame.value(operation.result), task.ty(operation.result), context),
            choices: frame.row_count(rows) * used,
            most_choices,
            experts,
            used,
            tile,
        };
        if frame.is_gpu() { sorter.gather_one_expert() } else { sorter.count_and_place() }
    })
}

struct Sorter<'a> {
    frame: &'a Frame<'a>,
    routing: Ptr,
    tiles: ExpertTiles,
    /// The number of choices in the step, and in the largest step.
    choices: Val,
    most_choices: u32,
    experts: u32,
    used: u32,
    tile: u32,
}

impl Sorter<'_> {
    /// A counting sort by one thread.
    fn count_and_place(&self) {
        let counters = local(4 * self.experts);
        let increment = |choice: Val| {
            let counter = counters.at(self.expert_of(choice), 4);
            let before = counter.load_int();
            counter.store(I32, before + 1);
            before
        };
        repeat(self.experts, |expert| counters.at(expert, 4).store(I32, 0));
        repeat(self.choices, |choice| _ = increment(choice));

        let (start, index) = (Var::new(0), Var::new(0));
        repeat(self.experts, |expert| {
            let count = counters.at(expert, 4).load_int();
            counters.at(expert, 4).store(I32, start.get());
            repeat_range(0, count, self.tile, |done| {
                self.store_tile(index.get(), expert, start.get() + done, count - done);
                index.update(|index| index + 1);
            });
            start.update(|start| start + count);
        });
        self.tiles.count.store(I32, index.get());
        repeat(self.choices, |choice| self.tiles.choices.at(increment(choice), 4).store(I32, choice));
    }

    /// A GPU has a block for each expert, which reads all the choices.
    ///
    /// The block knows how many choices come before its own, but not how many tiles those make. So
    /// its tiles start where they would at the latest, and it fills any gap to the next with empty ones.
    fn gather_one_expert(&self) {
        let expert = block_x();
        let (earlier, own) = (Var::new(0), Var::new(0));
        self.each_choice(|_, chosen| {
            earlier.update(|count| count + chosen.lt(expert).select(1, 0));
            own.update(|count| count + chosen.equals(expert).select(1, 0));
        });
        let (start, own) = (self.scan(earlier.get()).all, self.scan(own.get()));

        let first_tile = expert + start / self.tile;
        let end_tile = expert + 1 + (start + own.all) / self.tile;
        self.frame.share(end_tile - first_tile, |index| {
            let done = index * self.tile;
            self.store_tile(first_tile + index, expert, start + done, own.all - done);
        });
        when(expert.equals(self.experts - 1) & gpu::thread().equals(0), || {
            self.tiles.count.store(I32, end_tile)
        });

        let place = Var::new(start + own.before);
        self.each_choice(|choice, chosen| {
            when(chosen.equals(expert), || {
                self.tiles.choices.at(place.get(), 4).store(I32, choice);
                place.update(|place| place + 1);
            });
        });
    }

    /// Gives `body` each of this thread's choices and its expert. Past the last, that is none of the experts.
    fn each_choice(&self, body: impl Fn(Val, Val)) {
        let threads = self.frame.threads;
        let together = self.most_choices.div_ceil(threads).min(LOADED_TOGETHER);
        repeat_range(gpu::thread(), self.choices, together * threads, |first| {
            let choices = (0..together).map(|turn| first + turn * threads);
            let loaded: Vec<_> =
                choices.map(|choice| (choice, self.expert_of(choice.min(self.choices - 1)))).collect();
            for (choice, expert) in loaded {
                body(choice, choice.lt(self.choices).select(expert, self.experts));
            }
        });
    }

    fn scan(&self, count: Val) -> PrefixSum {
        let (lane, subgroup) = (gpu::thread() % 32, gpu::thread() / 32);
        let (mut before, mut total) = (int(0), count);
        for mask in [1, 2, 4, 8, 16] {
            let neighbours = gpu::shuffle_xor(total, mask);
            before = before + (lane & mask).equals(0).select(0, neighbours);
            total = total + neighbours;
        }
        let subgroups = self.frame.threads / 32;
        let totals = local(4 * subgroups);
        when(lane.equals(0), || totals.at(subgroup, 4).store(I32, total));
        gpu::barrier();
        (0..subgroups).fold(PrefixSum { before, all: int(0) }, |scan, other| {
            let count = totals.at(other, 4).load_int();
            PrefixSum { before: scan.before + subgroup.gt(other).select(count, 0), all: scan.all + count }
        })
    }

    fn expert_of(&self, choice: Val) -> Val {
        RoutingRow::new(self.routing, self.used, choice / self.used).expert(choice % self.used).load_int()
    }

    /// `left` counts the expert's choices from `first` on, and may be negative.
    fn store_tile(&self, index: Val, expert: Val, first: Val, left: Val) {
        let fields = [expert, first, left.max(0).min(self.tile)];
        self.tiles.tile(index).iter().zip(fields).for_each(|(place, field)| place.store(I32, field));
    }
}

//! Chooses experts for each row, and sorts the choices by expert.

mod tiles;

use sinter_ir::{ExpertGroups, Gating, Operation, Route, Rows, ValueId};
use sinter_plan::Grid;
pub(crate) use tiles::tile_by_expert;

use crate::frame::Frame;
use crate::lang::*;
use crate::storage::RoutingRow;
use crate::task::row_count;
use crate::{Context, Generated, Task};

/// A block for each row: one subgroup on a GPU, whose threads share the experts.
pub(crate) fn route(task: &Task, context: &Context, operation: &Operation, route: Route) -> Generated {
    let experts = task.width(operation.inputs[0]);
    let threads = context.target.block_threads(32);
    Frame::trace("route", (task, context), threads, Grid::tiled(1, row_count(task.rows()), 1), |frame| {
        let chooser = Chooser { frame, experts, gates: local(4 * experts), keys: local(4 * experts) };
        frame.await_inputs_briefly();
        chooser.gate(
            frame.row(operation.inputs[0], block_y()),
            route.gating,
            operation.inputs.get(1).filter(|_| !route.by_token).map(|&bias| frame.value(bias)),
        );
        if let Some(groups) = route.groups {
            chooser.keep_best_groups(groups);
        }
        let (chosen, total) = (local(4 * route.used), Var::new(0.0));
        let take_best = (!route.by_token).then(|| chooser.ranking());
        repeat(route.used, |rank| {
            let expert = match &take_best {
                Some(take_best) => take_best(),
                None => chooser.listed(operation.inputs[1], route.used, rank),
            };
            total.update(|total| total + chooser.gates.at(expert, 4).load_float());
            when(frame.thread().equals(0), || chosen.at(rank, 4).store(I32, expert));
        });
        frame.barrier();
        let factor =
            if route.normalize { float(route.scale) / total.get().max(6.1e-5) } else { float(route.scale) };
        let routing = RoutingRow::new(frame.value(operation.result), route.used, block_y());
        frame.share(route.used, |rank| {
            let expert = chosen.at(rank, 4).load_int();
            routing.expert(rank).store(I32, expert);
            routing.factor(rank).store(F32, chooser.gates.at(expert, 4).load_float() * factor);
        });
    })
}

struct Chooser<'a> {
    frame: &'a Frame<'a>,
    experts: u32,
    /// For each expert its factor, and what it is chosen by.
    gates: Ptr,
    keys: Ptr,
}

impl Chooser<'_> {
    /// The keys of experts in groups that lost, and below them those of experts already taken.
    const EXCLUDED: f32 = f32::MIN;
    const TAKEN: f32 = f32::NEG_INFINITY;

    /// Runs `body` on this thread's experts; unrolled on a GPU, so that their loads overlap.
    fn each(&self, body: impl Fn(Val)) {
        if !self.frame.is_gpu() {
            return repeat(self.experts, body);
        }
        for first in (0..self.experts).step_by(32) {
            let expert = gpu::thread() + first;
            when(if first + 32 <= self.experts { true.val() } else { expert.lt(self.experts) }, || {
                body(expert)
            });
        }
    }

    fn fold(&self, start: f32, term: impl Fn(Val) -> Val, combine: fn(Val, Val) -> Val) -> Val {
        let result = Var::new(start);
        self.each(|expert| result.update(|result| combine(result, term(expert))));
        gpu::reduce(result.get(), self.frame.threads, combine)
    }

    fn gate(&self, logits: Ptr, gating: Gating, bias: Option<Ptr>) {
        let logit = |expert| logits.at(expert, 4).load_float();
        let softmax = (gating == Gating::Softmax).then(|| {
            let highest = self.fold(f32::MIN, logit, Val::max);
            let weight = move |expert| self.frame.exp2((logit(expert) - highest) * std::f32::consts::LOG2_E);
            (weight, float(1.0) / self.fold(0.0, weight, |a, b| a + b))
        });
        self.each(|expert| {
            let gate = match softmax {
                Some((weight, scale)) => weight(expert) * scale,
                None if gating == Gating::Sigmoid => self.frame.sigmoid(logit(expert)),
                None => self.frame.softplus(logit(expert)).sqrt(),
            };
            let key = bias.map_or(gate, |bias| gate + bias.at(expert, 4).load_float());
            self.gates.at(expert, 4).store(F32, gate);
            // Even with a NaN, the choices must be distinct experts.
            self.keys.at(expert, 4).store(F32, key.gt(Self::EXCLUDED).select(key, Self::EXCLUDED));
        });
        self.frame.barrier();
    }

    /// The expert that a table has for this block's token.
    fn listed(&self, table: ValueId, used: u32, rank: Val) -> Val {
        let frame = self.frame;
        let token = match frame.task.rows() {
            Rows::Tokens => block_y(),
            Rows::Outputs => frame.step_word(frame.step.outputs, block_y()),
        };
        let id = frame.step_word(frame.step.ids, token).max(0).min(frame.task.width(table) / used - 1);
        frame.value(table).at(id * used + rank, 4).load_float().round().max(0).min(self.experts - 1)
    }

    fn keep_best_groups(&self, groups: ExpertGroups) {
        let (frame, size, scores) = (self.frame, self.experts / groups.count, local(4 * groups.count));
        frame.share(groups.count, |group| {
            let (best, second) = (Var::new(Self::EXCLUDED), Var::new(Self::EXCLUDED));
            repeat(size, |member| {
                let key = self.keys.at(group * size + member, 4).load_float();
                second.set(second.get().max(best.get().min(key)));
                best.set(best.get().max(key));
            });
            scores.at(group, 4).store(F32, best.get() + second.get());
        });
        frame.barrier();
        self.each(|expert| {
            let (group, ahead) = (expert / size, Var::new(0));
            let own = scores.at(group, 4).load_float();
            repeat(groups.count, |other| {
                let score = scores.at(other, 4).load_float();
                ahead.update(|ahead| {
                    ahead + (score.gt(own) | (score.equals(own) & other.lt(group))).select(1, 0)
                });
            });
            when(ahead.get().ge(groups.used), || self.keys.at(expert, 4).store(F32, Self::EXCLUDED));
        });
    }

    /// Gives a function that yields the expert with the highest key, which is then out of the running.
    fn ranking(&self) -> Box<dyn Fn() -> Val + '_> {
        if !self.frame.is_gpu() {
            return Box::new(|| {
                let (key, expert) = (Var::new(Self::TAKEN), Var::new(0));
                repeat(self.experts, |other| {
                    let other = Candidate { key: self.keys.at(other, 4).load_float(), expert: other };
                    let best = Candidate { key: key.get(), expert: expert.get() }.or_later(other);
                    key.set(best.key);
                    expert.set(best.expert);
                });
                self.keys.at(expert.get(), 4).store(F32, Self::TAKEN);
                expert.get()
            });
        }
        // A thread keeps its keys in registers.
        let own_key = |first: u32| {
            let (key, expert) = (Var::new(Self::TAKEN), gpu::thread() + first);
            when(expert.lt(self.experts), || key.set(self.keys.at(expert, 4).load_float()));
            (key, expert)
        };
        let own: Vec<(Var, Val)> = (0..self.experts).step_by(32).map(own_key).collect();
        Box::new(move || {
            let candidates = own.iter().map(|&(key, expert)| Candidate { key: key.get(), expert });
            let best = candidates.reduce(Candidate::or_later).expect("there are experts");
            let best = (0..5).fold(best, |best, level| best.or_neighbour(1 << level));
            for &(key, expert) in &own {
                key.update(|key| expert.equals(best.expert).select(Self::TAKEN, key));
            }
            best.expert
        })
    }
}

/// Of two with equal keys, the earlier expert wins.
#[derive(Clone, Copy)]
struct Candidate {
    key: Val,
    expert: Val,
}

impl Candidate {
    fn or_later(self, later: Self) -> Self {
        self.or_if(later.key.gt(self.key), later)
    }

    /// The better of this thread's and that of the thread whose index differs by `mask`.
    fn or_neighbour(self, mask: u32) -> Self {
        let other =
            Self { key: gpu::shuffle_xor(self.key, mask), expert: gpu::shuffle_xor(self.expert, mask) };
        let wins_tie = other.key.equals(self.key) & other.expert.lt(self.expert);
        self.or_if(other.key.gt(self.key) | wins_tie, other)
    }

    fn or_if(self, condition: Val, other: Self) -> Self {
        Self {
            key: condition.select(other.key, self.key),
            expert: condition.select(other.expert, self.expert),
        }
    }
}

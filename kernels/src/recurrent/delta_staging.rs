//! Brings the inputs of a run of tokens into local memory, ready for the matrix.

use std::f32::consts::LOG2_E;

use super::delta_rule::{Block, Inputs};
use super::form::Decay;
use crate::frame::Frame;
use crate::lang::*;

impl Block<'_> {
    /// `first` is an offset from the span's first token. A team of threads takes a token. Teams without one
    /// repeat the last and store nothing.
    pub fn stage(&self, first: Val, tokens: Val) {
        let (frame, team) = (self.frame, Team::new(self.frame));
        repeat_range(0, tokens, frame.threads / team.threads, |round| {
            let index = round + frame.thread() / team.threads;
            let (offset, is_own) = (first + index.min(tokens - 1), index.lt(tokens));
            let token = self.load(team, self.inputs_or_logged(offset));
            if let Some(log) = self.log {
                when(is_own & offset.ge(self.span.settled().max(0)), || {
                    self.log(team, &token, self.logged(log, offset))
                });
            }
            let Loaded { mut query, mut key, values, log_decays, strengths } = token;
            if self.form.recalls() {
                for (vectors, length) in [(&mut query, self.result_scale()), (&mut key, 1.0)] {
                    let scale = self.inverse_length(vectors, team.threads) * length;
                    vectors.iter_mut().for_each(|x| *x = *x * scale);
                }
            }
            let decays: Vec<Val> = log_decays.iter().map(|&x| frame.exp2(x * LOG2_E)).collect();
            when(is_own, || {
                let staged = self.staged(index);
                team.store(staged.query, query);
                team.store(staged.key, key);
                if self.form.decay() == Decay::Columns {
                    let skips = frame.value(self.recurrence.operation.inputs[3]);
                    let heads = self.heads_of(team).map(|(head, _)| skips.at(head, 4).load_float());
                    team.store(staged.results, values.iter().zip(heads).map(|(&x, skip)| x * skip));
                    team.store(staged.values, values.iter().zip(strengths).map(|(&x, step)| x * step));
                    return team.store(staged.decay, decays.iter().map(|decay| decay.splat(team.lanes)));
                }
                team.store(staged.values, values);
                self.store_gates(team, (staged.decay, &decays), (staged.strength, strengths[0]));
            });
        });
    }

    fn load(&self, team: Team, inputs: Inputs) -> Loaded {
        let of_heads =
            |gates: Ptr| self.heads_of(team).map(|(head, _)| gates.at(head, 4).load_float()).collect();
        let (log_decays, strengths) = match self.form.decay() {
            Decay::Whole => (vec![inputs.log_decay.load_float()], vec![inputs.strength.load_float()]),
            Decay::Rows => (team.load(inputs.log_decay, self.key_size), vec![inputs.strength.load_float()]),
            Decay::Columns => (of_heads(inputs.log_decay), of_heads(inputs.strength)),
        };
        let [query, key] = [inputs.query, inputs.key].map(|start| team.load(start, self.key_size));
        Loaded { query, key, values: team.load(inputs.values, self.columns), log_decays, strengths }
    }

    /// Of the blocks and threads that share a key or a gate, the first writes it.
    fn log(&self, team: Team, token: &Loaded, to: Inputs) {
        let leads = (block_x() % (self.form.columns / self.columns)).equals(0);
        team.store(to.values, token.values.iter().copied());
        when(leads & self.key_head().1, || team.store(to.key, token.key.iter().copied()));
        if self.form.decay() != Decay::Columns {
            return when(leads, || {
                self.store_gates(team, (to.log_decay, &token.log_decays), (to.strength, token.strengths[0]))
            });
        }
        for (piece, (head, is_first)) in self.heads_of(team).enumerate() {
            when(is_first, || {
                to.log_decay.at(head, 4).store(F32, token.log_decays[piece]);
                to.strength.at(head, 4).store(F32, token.strengths[piece]);
            });
        }
    }

    /// Those of a whole matrix.
    fn store_gates(&self, team: Team, (decay, decays): (Ptr, &[Val]), (place, strength): (Ptr, Val)) {
        if self.form.decay() == Decay::Rows {
            team.store(decay, decays.iter().copied());
        }
        when(team.member.equals(0), || {
            if self.form.decay() == Decay::Whole {
                decay.store(F32, decays[0]);
            }
            place.store(F32, strength);
        });
    }

    /// For each of a thread's vectors of the block's columns, its head and whether it starts that.
    fn heads_of(&self, team: Team) -> impl Iterator<Item = (Val, Val)> {
        let (first, size) = (block_x() * self.columns + team.member * team.lanes, self.form.head_size());
        let columns =
            (0..self.columns).step_by((team.lanes * team.threads) as usize).map(move |piece| first + piece);
        columns.map(move |column| (column / size, (column % size).equals(0)))
    }
}

/// A thread's share of a token's inputs.
struct Loaded {
    query: Vec<Val>,
    key: Vec<Val>,
    values: Vec<Val>,
    log_decays: Vec<Val>,
    strengths: Vec<Val>,
}

/// The threads that stage one token, each of which takes every so many vectors.
#[derive(Clone, Copy)]
struct Team {
    threads: u32,
    member: Val,
    lanes: u32,
}

impl Team {
    fn new(frame: &Frame) -> Self {
        let threads = if frame.is_gpu() { super::delta_on_gpu::TEAM_THREADS } else { 1 };
        Self { threads, member: frame.thread() % threads, lanes: frame.lanes() }
    }

    fn places(self, start: Ptr) -> impl Iterator<Item = Ptr> {
        let own = start.at(self.member, 4 * self.lanes);
        (0..).map(move |piece| own.plus(4 * self.lanes * self.threads * piece))
    }

    fn load(self, start: Ptr, length: u32) -> Vec<Val> {
        let places = self.places(start).take((length / self.lanes / self.threads) as usize);
        places.map(|place| place.load(F32, self.lanes)).collect()
    }

    fn store(self, start: Ptr, vectors: impl IntoIterator<Item = Val>) {
        vectors.into_iter().zip(self.places(start)).for_each(|(x, place)| place.store(F32, x));
    }
}

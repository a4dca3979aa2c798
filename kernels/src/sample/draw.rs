//! The second kernel: one block cuts a row by top-k, top-p and min-p, and draws from what is left.
//!
//! Three stages are one [`Search`] with other weights and another goal:
//!
//! | Stage | A token weighs                     | The goal                          |
//! |-------|------------------------------------|-----------------------------------|
//! | Top-k | one                                | k tokens                          |
//! | Top-p | its probability                    | p of the total                    |
//! | Draw  | its probability at the temperature | the uniform's share of the total  |

use std::f32::consts::LOG2_E;

use sinter_plan::sampling::{LOGITS, NO_CANDIDATE, NOT_FINITE, SETTINGS, TOKENS, setting};

use super::row::{GREATEST, LEAST, Row, key, logit};
use super::search::{Goal, Search, Weights};
use super::shortlist::{Entry, rank};
use super::window::Cut;
use super::{Layout, Ports};
use crate::block::Block;
use crate::lang::*;

pub(super) const PORTS: [&str; 3] = [LOGITS, SETTINGS, TOKENS];

const TOP_K_STAGE: u32 = 0;
const TOP_P_STAGE: u32 = 1;
const DRAW_STAGE: u32 = 2;

/// A row's settings. A greedy row is a draw of the first among the tokens that equal the likeliest.
struct Settings {
    top_k: Val,
    has_top_k: Val,
    top_p: Val,
    has_top_p: Val,
    /// The least logit that min-p keeps.
    floor: Val,
    draw_scale: Val,
    uniform: Val,
}

impl Settings {
    fn load(ports: &Ports, maximum: Val) -> Self {
        let [temperature, top_p, log_min_p, uniform] =
            [setting::TEMPERATURE, setting::TOP_P, setting::LOG_MIN_P, setting::UNIFORM]
                .map(|word| ports.setting(word).bits_to_float());
        let top_k = ports.setting(setting::TOP_K);
        // An edit can take a logit to infinity, which leaves no chance to the others.
        let is_random = temperature.gt(0.0) & maximum.le(f32::MAX);
        Self {
            top_k,
            has_top_k: is_random & top_k.gt(0),
            top_p,
            has_top_p: is_random & top_p.lt(1.0),
            floor: (is_random & log_min_p.lt(0.0)).select(maximum + log_min_p, maximum),
            draw_scale: is_random.select((float(LOG2_E) / temperature).min(f32::MAX), 0.0),
            uniform: is_random.select(uniform, 0.0),
        }
    }
}

pub(super) fn draw(layout: &Layout, ports: &Ports) {
    let (row, block) = (Row::of_block(layout, ports), Block::new(layout.threads));
    let summary = row.summary(gpu::thread());
    let best_key = block.reduce(summary.best, Val::min);
    let token = Var::new(best_key.equals(LEAST).select(NOT_FINITE, NO_CANDIDATE));
    when(best_key.differs(LEAST) & best_key.differs(GREATEST), || {
        let maximum = logit(best_key);
        let settings = Settings::load(ports, maximum);
        let cut = Cut::after_all(block.reduce(summary.worst, Val::max));
        when(settings.has_top_k, || cut.tighten(top_k_bound(&row, block, settings.top_k)));
        run_stages(&Search::new(&row, block, summary, best_key), &settings, maximum, cut);
        token.set(cut.token.get());
    });
    when(gpu::thread().equals(0), || ports.port(TOKENS).at(block_y(), 4).store(I32, token.get()));
}

/// Leaves the cut at the token that is drawn. The stages are a loop so that the search's code exists once.
fn run_stages(search: &Search, settings: &Settings, maximum: Val, cut: Cut) {
    // As on the host, a draw goes by id where no stage has needed the order of likelihood.
    let by_id = (settings.has_top_k | settings.has_top_p) ^ true;
    // Top-p ends with the token that reaches its share, where a search finds the one that passes it.
    let just_below_top_p = settings.top_p * 1f32.next_down();
    repeat(DRAW_STAGE + 1, |stage| {
        let choose = |top_k: Val, top_p: Val, draw: Val| {
            stage.equals(TOP_K_STAGE).select(top_k, stage.equals(TOP_P_STAGE).select(top_p, draw))
        };
        when(choose(settings.has_top_k, settings.has_top_p, true.val()), || {
            when(stage.equals(DRAW_STAGE), || cut.tighten(last_key_of(settings.floor)));
            let zero = float(0.0);
            let weights = Weights { maximum, scale: choose(zero, float(LOG2_E), settings.draw_scale) };
            let goal = Goal {
                amount: Var::new(choose((settings.top_k - 1).to_float(), zero, zero)),
                share: Var::new(choose(zero, just_below_top_p, settings.uniform)),
            };
            search.advance(cut, by_id, weights, goal);
        });
    });
}

/// The greatest key of a logit that equals this one. Zero has two.
fn last_key_of(logit: Val) -> Val {
    logit.equals(0.0).select(key(float(-0.0)), key(logit))
}

/// A key that none of the `top_k` likeliest tokens passes, so that the search skips most groups.
///
/// The groups are dealt into sets. The best tokens of the `top_k` best sets are that many tokens, so the last
/// of them is such a bound. Likely tokens tend to be neighbours, which dealing puts in different sets.
fn top_k_bound(row: &Row, block: Block, top_k: Val) -> Val {
    let sets = block.threads.min(128);
    let set = gpu::thread() % sets;
    let members = (0..block.threads / sets).map(|member| row.summary(set + member * sets).best);
    let best = members.reduce(Val::min).expect("a set has a group");
    let rank = rank(block, Entry { position: best, tiebreak: set }, int(sets));
    let is_last = gpu::thread().lt(sets) & rank.equals(top_k - 1);
    block.reduce(is_last.select(best, GREATEST), Val::min)
}

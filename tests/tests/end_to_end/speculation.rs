//! An answer does not depend on the drafter.

use std::collections::BTreeSet;

use serde_json::json;
use sinter_chat::Grammar;
use sinter_compiler::{Options, SpecType};
use sinter_generation::{ControlTokens, Grammars, Request};
use sinter_runtime::{Batch, Engine, Span, SpecOptions};
use sinter_tests::drafting::{DENSE, DRAFTS, Pair, RECURRENT, SLIDING};
use sinter_tests::{Random, Shape, VOCABULARY, cases};

use crate::core::{Core, characters, request};
use crate::crowd::survives_a_small_pool;
use crate::plan::{BackEnd, Plan, run};

const CONTEXT: u32 = 448;

macro_rules! for_each_state {
    ($($pair:ident),+) => {$(
        mod $pair {
            use super::*;

            #[test]
            fn on_a_dense_model() {
                changes_no_answer(Pair::$pair(DENSE), 0);
            }

            #[test]
            fn on_a_sliding_model() {
                changes_no_answer(Pair::$pair(SLIDING), 1);
            }

            #[test]
            fn on_a_recurrent_model() {
                changes_no_answer(Pair::$pair(RECURRENT), 2);
            }
        }
    )+};
}

for_each_state!(simple, mtp, dflash, dflash2);

#[test]
fn a_head_on_compressed_caches_and_several_streams() {
    let experts = cases::named("deepseek4").shape.experts;
    changes_no_answer(Pair::mtp(Shape { architecture: "deepseek4", experts, ..DENSE }), 3);
}

#[test]
#[ignore = "takes a minute, and adds few paths to those of the test above"]
fn the_other_heads_and_a_block_drafter_with_sparse_attention() {
    for name in ["glm-dsa", "glm5-next", "qwen4exp"] {
        let Shape { architecture, latent, experts, .. } = cases::named(name).shape;
        let shape = Shape { architecture, latent, experts, ..DENSE };
        changes_no_answer(Pair::mtp(shape), 4);
        changes_no_answer(Pair::dflash(shape), 5);
    }
}

fn changes_no_answer(pair: Pair, seed: u64) {
    let options = Options {
        sequences: 4,
        step_tokens: 16,
        max_drafts: Some(DRAFTS),
        ..BackEnd::Cranelift.options(CONTEXT)
    };
    let spec_type = pair.spec_type.parse().unwrap();
    let plan = Plan::of_pair(&pair.with_two_tokens(), &options);
    answers_alike(&plan, spec_type);
    if spec_type == SpecType::DraftSimple {
        answers_alike(&plan, SpecType::NgramMod);
    }
    survives_a_small_pool(&plan, &SpecOptions { always: true, ..Default::default() }, seed..seed + 1);
}

fn answers_alike(plan: &Plan, spec_type: SpecType) {
    let mut plain = Core::new(plan, 1, None);
    let mut drafting = Core::drafting(plan, 1, None, always(spec_type));
    let grammars = Grammars::new(plain.codec.tokenizer(), VOCABULARY, &ControlTokens::None).unwrap();
    let schema = json!({"type": "string", "pattern": "^[ab]{30}$"});
    let constraint = Grammar::of_schema(&schema, &grammars).unwrap().compile(&grammars).unwrap();
    let changes: [&dyn Fn(&mut Request); 7] = [
        &|request| request.sampling.temperature = 0.0,
        &|request| (request.sampling.temperature, request.sampling.top_k) = (20.0, 2),
        &|request| (request.sampling.temperature, request.sampling.top_logprobs) = (3.0, Some(4)),
        &|request| (request.sampling.repeat_penalty, request.sampling.frequency_penalty) = (1.5, 0.2),
        &|request| (request.sampling.temperature, request.stops) = (3.0, vec!["abba".into(), "baab".into()]),
        &|request| (request.sampling.top_logprobs, request.constraint) = (Some(1), Some(constraint.clone())),
        // It runs into the end of the context.
        &|request| {
            (request.sampling.top_logprobs, request.prompt) =
                (Some(1), request.prompt.repeat(10)[..420].into())
        },
    ];
    let mut accepted = BTreeSet::new();
    for (seed, change) in (0..).zip(changes) {
        let mut request = request(characters(&mut Random::new(seed), 50), seed, 90);
        change(&mut request);
        let expected = plain.answer(request.clone());
        assert_eq!(drafting.answer(request.clone()), expected, "{spec_type}, settings {seed}");

        let answer = plain.codec.tokenizer().encode(&expected.text, Default::default());
        let tokens = [&request.prompt[..], &answer].concat();
        for (position, drafts) in drafting.backend.rounds.drain(..) {
            assert!(position + drafts.len() < CONTEXT as usize);
            let Some(truth) = tokens.get(position..position + DRAFTS as usize) else { continue };
            accepted.insert(drafts.iter().zip(truth).take_while(|(draft, token)| draft == token).count());
        }
    }
    assert_eq!(accepted, (0..=DRAFTS as usize).collect(), "{spec_type}");
    // Each accepted draft has saved a step, though stop strings are met a little later.
    let [with, without] = [&drafting, &plain].map(Core::counts);
    assert!(
        with.steps + with.accepted_drafts <= without.steps + 20 && with.accepted_drafts > 30,
        "{with:?} {without:?}"
    );
}

fn always(spec_type: SpecType) -> SpecOptions {
    SpecOptions { types: Some(vec![spec_type]), always: true, ..Default::default() }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_even_when_it_samples() {
    let mut pair = Pair::simple(RECURRENT);
    pair.drafter = Some(pair.target.clone());
    let plan = Plan::of_pair(&pair, &Options { step_tokens: 16, ..BackEnd::Cranelift.options(CONTEXT) });
    let mut core = Core::drafting(&plan, 1, None, always(SpecType::DraftSimple));
    for seed in 0..2 {
        let mut request = request(characters(&mut Random::new(1), 70), seed, 81);
        request.sampling.repeat_penalty = 1.3;
        core.answer(request);
    }
    assert_eq!((core.counts().drafts, core.counts().accepted_drafts), (120, 120));

    let synthetic = SpecOptions { synthetic_length: Some(2.0), ..Default::default() };
    let mut core = Core::drafting(&plan, 1, None, synthetic);
    core.answer(request(vec![9], 0, 400));
    assert!((170..230).contains(&core.counts().steps), "{:?}", core.counts());
}

on_every_back_end!(recurrent_state_goes_back_to_any_draft);

/// Against a plan without drafts. Long spans follow rounds too, since a GPU takes those in another form.
fn recurrent_state_goes_back_to_any_draft(back_end: BackEnd) {
    let Shape { architecture, latent, experts, .. } = cases::named("kimi-linear").shape;
    goes_back(back_end, Shape { heads: 4, key_heads: 2, ..RECURRENT });
    goes_back(back_end, Shape { architecture: "nemotron_h", layers: 3, ..RECURRENT });
    goes_back(back_end, Shape { architecture, latent, experts, ..RECURRENT });
}

fn goes_back(back_end: BackEnd, shape: Shape) {
    let file = shape.file();
    let options = Options { step_tokens: 32, max_drafts: Some(5), ..back_end.options(128) };
    let mut engine = Plan::new(&file, &options).strict_engine();
    let ids = Random::new(1).tokens(80, VOCABULARY);
    let is_gpu = matches!(back_end, BackEnd::Simulated(_));
    let reference = if is_gpu { BackEnd::Cranelift.options(128) } else { options };
    let plain = Plan::new(&file, &Options { spec_types: Some(Vec::new()), step_tokens: 1, ..reference });
    let expected = run(&mut plain.engine(), &ids, 0, 1);

    let mut position = 0;
    // The tokens that stay, and the drafts of the span, of which the others are wrong.
    for (kept, drafts) in
        [(3, 0), (1, 5), (6, 5), (6, 5), (1, 0), (2, 3), (20, 0), (4, 3), (3, 0), (5, 5), (2, 1), (9, 0)]
    {
        let mut tokens = ids[position..position + kept].to_vec();
        tokens.resize(kept.max(drafts + 1), 5);
        let outputs = if drafts > 0 { tokens.len() } else { 1 };
        let rows = step(&mut engine, &tokens, position, drafts, outputs);
        for (offset, row) in (tokens.len() - outputs..kept).zip(rows) {
            let expected = &expected[position + offset];
            let error = row.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error <= if is_gpu { 0.03 } else { 0.0 }, "{error} at {}", position + offset);
        }
        position += kept;
    }
}

fn step(
    engine: &mut Engine,
    tokens: &[u32],
    position: usize,
    drafts: usize,
    outputs: usize,
) -> Vec<Vec<f32>> {
    let span =
        Span { tokens, position: position as u32, pages: &[0, 1], seat: Some(0), outputs: outputs as u32 };
    engine.begin(Batch::new(&[span]).with_drafts(&[drafts as u32])).unwrap();
    engine.call("logits").unwrap();
    let rows = engine.read("logits", "logits", 0..outputs).unwrap();
    (0..outputs).map(|row| rows.floats(row).to_vec()).collect()
}

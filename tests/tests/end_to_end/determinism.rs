//! On a CPU, a token's logits have the same bits however the work is divided.

use sinter_compiler::Options;
use sinter_tests::{Random, cases};

use crate::plan::{BackEnd, Plan, assert_same_bits, run, run_together};

/// Three pages, the last one partly filled.
const TOKENS: u32 = 150;

#[test]
fn on_this_cpu() {
    for name in ["llama", "qwen3moe", "deepseek-v3", "cache-q8_0"] {
        compare(BackEnd::Native, name);
    }
}

#[test]
fn through_cranelift() {
    for name in ["qwen2", "gpt2", "kimi-k2"] {
        compare(BackEnd::Cranelift, name);
    }
}

#[test]
fn a_simulated_gpu_repeats_its_bits() {
    let case = cases::named("qwen3moe");
    let plan = Plan::new(&case.file(), &BackEnd::SM_90.options(case.tokens));
    let logits = || run(&mut plan.engine(), &case.ids(), 0, 71);
    assert_same_bits(&logits(), &logits(), "a second run");
}

fn compare(back_end: BackEnd, name: &str) {
    let case = cases::named(name);
    // So many sequences give the plan a program for every class of step.
    let options = Options { sequences: 5, context: Some(TOKENS), ..back_end.options_for(&case) };
    let plan = Plan::new(&case.file(), &options);
    let engine =
        |threads| plan.engine_with(sinter_runtime::Options { threads: Some(threads), ..Default::default() });
    let noise = |seed| Random::new(seed).tokens(TOKENS - 17 * seed as u32, case.shape.vocabulary);
    let sequences: Vec<_> = (0..5).map(noise).collect();
    let alone: Vec<_> = sequences.iter().map(|ids| run(&mut engine(1), ids, 0, ids.len())).collect();

    for (threads, step) in [(1, 1), (2, 1), (1, 3), (3, 7), (2, 33), (5, TOKENS as usize)] {
        let what = format!("{name} with {threads} threads in steps of {step}");
        assert_same_bits(&run(&mut engine(threads), &sequences[0], 0, step), &alone[0], &what);
    }
    // The second round finds the first one's keys on its pages.
    let mut engine = engine(2);
    for count in [5, 2] {
        let together = run_together(&mut engine, &sequences[5 - count..]);
        for (together, alone) in together.iter().zip(&alone[5 - count..]) {
            assert_same_bits(together, alone, &format!("{name} as one of {count} sequences"));
        }
    }
}

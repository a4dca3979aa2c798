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

/// A single token's attention is shared among blocks from 257 positions on.
#[test]
fn deep_in_a_context() {
    for (back_end, name) in [(BackEnd::Native, "deepseek-v3"), (BackEnd::Cranelift, "gemma3")] {
        let case = cases::named(name);
        let (plan, ids) = (Plan::new(&case.file(), &back_end.options(600)), Random::new(1).tokens(600, 64));
        let mut engine = plan.engine_with(sinter_runtime::Options { threads: Some(3), ..Default::default() });
        let in_large_steps = run(&mut engine, &ids, 0, 200);
        assert_same_bits(&run(&mut engine, &ids, 250, 1), &in_large_steps[250..].to_vec(), name);
    }
}

/// Processors of one vector width differ in their tuning, and in AMX.
#[cfg(target_arch = "x86_64")]
mod whatever_the_processors_maker {
    use super::*;

    #[test]
    fn with_avx2() {
        assert_same_bits(&logits_on("haswell"), &logits_on("znver3"), "the code for Intel");
    }

    #[test]
    #[ignore = "needs AVX-512 VBMI; .ci/run runs it where the processor has that"]
    fn with_avx512vbmi() {
        assert_same_bits(&logits_on("icelake-server"), &logits_on("znver4"), "the code for Intel");
    }

    #[test]
    #[ignore = "needs AMX; .ci/run runs it where the processor has that"]
    fn with_amx_int8() {
        assert_same_bits(&logits_on("emeraldrapids"), &logits_on("znver4"), "the code for AMX");
    }

    fn logits_on(name: &str) -> Vec<Vec<f32>> {
        let (case, targets) = (cases::named("qwen3moe"), vec![format!("cpu:{name}").parse().unwrap()]);
        let plan = Plan::new(&case.file(), &Options { targets, ..BackEnd::Native.options_for(&case) });
        let (mut engine, ids) = (plan.engine(), case.ids());
        [run(&mut engine, &ids[..50], 0, 50), run(&mut engine, &ids, 50, 1)].concat()
    }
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

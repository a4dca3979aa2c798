//! Every back end is as close to the exact logits as llama.cpp is, in prefill and in single steps.

use sinter_compiler::Options;
use sinter_tests::Random;
use sinter_tests::cases::{self, Case, ROWS};

use crate::judge::Recording;
use crate::plan::{BackEnd, Plan, fill_cache, run, run_together};

on_every_back_end!(types, architectures, types_in_experts, far_positions, quantized_caches, large_scores);

fn types(back_end: BackEnd) {
    judge(back_end, cases::types());
}

fn architectures(back_end: BackEnd) {
    judge(back_end, cases::architectures());
}

fn types_in_experts(back_end: BackEnd) {
    judge(back_end, [cases::named("mixed-experts")]);
}

fn far_positions(back_end: BackEnd) {
    judge(back_end, cases::far_positions());
}

fn quantized_caches(back_end: BackEnd) {
    judge(back_end, cases::quantized_caches());
}

fn large_scores(back_end: BackEnd) {
    judge(back_end, [cases::large_scores()]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn every_type_with_avx2_alone() {
    if is_x86_feature_detected!("avx2") {
        judge(BackEnd::Avx2, [cases::named("mixed")]);
    } else {
        eprintln!("skipped: this processor has no AVX2");
    }
}

#[test]
fn every_type_and_latent_attention_without_wide_products() {
    judge(BackEnd::Simulated("sim:sm_80"), ["mixed", "deepseek-v3"].map(cases::named));
}

#[test]
fn gpu_kernels_have_no_races_and_read_nothing_unwritten() {
    for case in ["llama", "qwen3moe", "kimi-k2"].map(cases::named) {
        let plan = Plan::new(&case.file(), &BackEnd::SM_90.options_for(&case));
        let strict = sinter_runtime::Options { strict_simulation: true, ..Default::default() };
        let mut engine = plan.engine_with(strict);
        let ids = case.ids();
        let mut logits = run(&mut engine, &ids[..56], 0, 56);
        logits.extend(run(&mut engine, &ids[..68], 56, 12));
        logits.extend(run(&mut engine, &ids, 68, 1));
        assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
    }
}

#[test]
fn a_sequence_among_others_on_a_simulated_gpu() {
    for (name, count) in [("llama", 40), ("qwen3moe", 4), ("kimi-k2", 4)] {
        let case = cases::named(name);
        let options = Options { sequences: count, ..BackEnd::SM_90.options_for(&case) };
        let noise = |seed: u32| Random::new(seed.into()).tokens(160 / count, case.shape.vocabulary);
        let mut sequences: Vec<_> = (1..count).map(noise).collect();
        sequences.insert(2, case.ids());
        let logits = run_together(&mut Plan::new(&case.file(), &options).engine(), &sequences);
        assert_eq!(Recording::of(&case).complaint(name, &logits[2]), None);
    }
}

fn judge(back_end: BackEnd, cases: impl IntoIterator<Item = Case>) {
    let mut complaints = Vec::new();
    for case in cases {
        println!("compiling {}", case.name);
        let plan = Plan::new(&case.file(), &back_end.options_for(&case));
        let (recording, ids, first) = (Recording::of(&case), case.ids(), (case.tokens - ROWS) as usize);
        let mut engine = plan.engine();
        fill_cache(&mut engine, &ids[..first]);
        for step in [1, ROWS as usize] {
            if first == 0 {
                // Or else prefill could live on what the single steps cached.
                engine = plan.engine();
            }
            let what = format!("{} in steps of {step}", case.name);
            complaints.extend(recording.complaint(&what, &run(&mut engine, &ids, first, step)));
        }
    }
    assert!(complaints.is_empty(), "less accurate than llama.cpp:\n{}", complaints.join("\n"));
}

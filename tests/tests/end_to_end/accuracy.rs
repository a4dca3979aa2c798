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
    judge(BackEnd::Avx2, [cases::named("mixed")]);
}

#[test]
fn a_plan_for_several_processors_runs_the_best_code_that_this_one_can() {
    let case = cases::named("Q4_K");
    let plan = |target: &str| {
        Plan::new(
            &case.file(),
            &Options { targets: vec![target.parse().unwrap()], ..BackEnd::Cranelift.options_for(&case) },
        )
    };
    let (several, own) = (plan("cpu:armv8-a,x86-64-v2,native"), plan("cpu"));
    let [chosen, native] = [&several, &own].map(|plan| &plan.file.manifest().devices[0]);
    assert_eq!(
        (&chosen.kind, &chosen.weights.as_ref().unwrap().hash),
        (&native.kind, &native.weights.as_ref().unwrap().hash)
    );
    let logits = run(&mut several.engine(), &case.ids(), 0, ROWS as usize);
    assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
}

#[test]
fn every_type_and_latent_attention_without_wgmma() {
    judge(BackEnd::Simulated("sim:sm_80"), ["mixed", "deepseek-v3"].map(cases::named));
}

#[test]
fn every_type_with_signed_dot_products_of_bytes() {
    judge(BackEnd::Simulated("sim:gfx906"), ["mixed", "large-scores"].map(cases::named));
}

#[test]
fn windows_and_sinks_without_shuffles() {
    judge(BackEnd::Simulated("sim:mp_22"), [cases::named("gpt-oss")]);
}

#[test]
fn gpu_kernels_have_no_races_and_read_nothing_unwritten() {
    judge_strictly(BackEnd::SM_90, &["llama", "qwen3moe", "kimi-k2"]);
}

#[test]
fn kernels_without_tensor_cores_have_no_races() {
    judge_strictly(BackEnd::Simulated("sim:gfx1030"), &["qwen2", "deepseek-v3"]);
}

#[test]
fn short_steps_without_tensor_cores_split_their_columns() {
    // Units of 128 columns, in rows of up to 512.
    let (case, back_end) = (cases::named("Q8_0"), BackEnd::Simulated("sim:sm_61"));
    let plan = Plan::new(&case.file(), &Options { step_tokens: 32, ..back_end.options_for(&case) });
    assert!(plan.file.manifest().devices[1].counters_bytes > 0, "nothing is split");
    let logits = run(&mut plan.strict_engine(), &case.ids(), 0, 21);
    assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
}

#[test]
fn the_wmma_of_rdna_3_has_its_lanes_right() {
    judge_strictly(BackEnd::Simulated("sim:gfx1100"), &["qwen2"]);
    judge(BackEnd::Simulated("sim:gfx1100"), [cases::named("qwen3moe")]);
}

#[test]
fn the_wmma_of_rdna_4_has_its_lanes_right() {
    judge(BackEnd::Simulated("sim:gfx1200"), ["qwen3", "cache-q8_0"].map(cases::named));
}

#[test]
fn the_mfma_of_cdna_has_its_lanes_right() {
    judge(BackEnd::Simulated("sim:gfx942"), ["qwen3", "gpt-oss"].map(cases::named));
}

#[test]
fn kernels_without_shuffles_have_no_races() {
    judge_strictly(BackEnd::Simulated("sim:mp_21"), &["kimi-k2", "cache-q4_0"]);
}

fn judge_strictly(back_end: BackEnd, names: &[&str]) {
    for case in names.iter().copied().map(cases::named) {
        let plan = Plan::new(&case.file(), &back_end.options_for(&case));
        let mut engine = plan.strict_engine();
        let ids = case.ids();
        let mut logits = run(&mut engine, &ids[..56], 0, 56);
        logits.extend(run(&mut engine, &ids[..65], 56, 9));
        logits.extend(run(&mut engine, &ids[..68], 65, 3));
        logits.extend(run(&mut engine, &ids, 68, 1));
        assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
    }
}

#[test]
fn a_sequence_among_others_on_a_simulated_gpu() {
    for (target, name, count) in [
        ("sim:sm_90", "llama", 40),
        ("sim:sm_90", "qwen3moe", 4),
        ("sim:sm_90", "kimi-k2", 4),
        ("sim:gfx1030", "qwen3moe", 4),
    ] {
        let case = cases::named(name);
        let options = Options { sequences: count, ..BackEnd::Simulated(target).options_for(&case) };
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

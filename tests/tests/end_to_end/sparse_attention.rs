//! Models with an indexer, compressed caches and several residual streams, well past their top-k.

use sinter_compiler::{CacheType, Constraints, Options};
use sinter_tests::cases::{self, ROWS};
use sinter_tests::drafting::Pair;
use sinter_tests::{File, Random};

use crate::families::{assert_bits_under_any_batching, judge};
use crate::judge::{Divergence, Recording};
use crate::plan::{BackEnd, Plan, fill_cache, run};

#[test]
fn accuracy_on_a_cpu() {
    judge(BackEnd::Cranelift, cases::sparse_attention());
}

#[test]
fn gpu_kernels_are_accurate_have_no_races_and_read_nothing_unwritten() {
    judge_strictly(BackEnd::SM_90, "deepseek4");
    judge_strictly(BackEnd::Simulated("sim:mp_21"), "qwen4exp");
}

#[test]
#[ignore = "takes minutes, and adds few kernels to those of the other tests"]
fn every_model_on_every_kind_of_simulated_gpu() {
    for target in ["sim:sm_90", "sim:sm_75", "sim:gfx906", "sim:mp_22"] {
        cases::sparse_attention()
            .iter()
            .for_each(|case| judge_strictly(BackEnd::Simulated(target), &case.name));
    }
}

fn judge_strictly(back_end: BackEnd, name: &str) {
    judge_with(back_end, name, Constraints::default());
}

fn judge_with(back_end: BackEnd, name: &str, constraints: Constraints) {
    let case = cases::named(name);
    let plan =
        Plan::new(&case.file(), &Options { step_tokens: 32, constraints, ..back_end.options_for(&case) });
    let mut engine = plan.strict_engine();
    let (ids, first) = (case.ids(), (case.tokens - ROWS) as usize);
    fill_cache(&mut engine, &ids[..first]);
    let mut logits = run(&mut engine, &ids[..ids.len() - 5], first, 23);
    logits.extend(run(&mut engine, &ids, ids.len() - 5, 1));
    assert_eq!(Recording::of(&case).complaint(&format!("{name} on {back_end:?}"), &logits), None);
}

/// The second layer takes the positions that the first chose on the host.
#[test]
fn a_choice_passes_between_devices() {
    let constraints = Constraints { gpu_layers: Some(3), host_expert_layers: 2, ..Constraints::default() };
    let back_end = BackEnd::Simulated("sim:gfx906");
    judge_with(back_end, "glm-dsa", constraints);
}

#[test]
fn a_cpu_chooses_the_same_rows_in_any_step_and_among_other_sequences() {
    assert_bits_under_any_batching(&cases::named("deepseek4"));
}

#[test]
fn a_quantized_kv_cache_changes_little() {
    let case = cases::named("deepseek4");
    let ids = Random::new(4).tokens(140, case.shape.vocabulary);
    let [plain, quantized] = [CacheType::F16, CacheType::Q8_0].map(|format| {
        let options = Options { cache_k: format, cache_v: format, ..BackEnd::Cranelift.options_for(&case) };
        run(&mut Plan::new(&case.file(), &options).engine(), &ids, 0, ids.len())
    });
    let median = Divergence::new(&plain, &quantized).median;
    assert!(median > 0.0 && median < 1e-3, "{median}");
}

#[test]
fn what_no_kernel_does_is_refused_by_its_key() {
    let mut file = cases::named("glm5-next").file();
    file.set("attention.indexer.kpool_select_tail", false);
    assert_refused(file, "kpool_select_tail");

    let mut file = cases::named("glm-dsa").file();
    file.set("attention.indexer.types", vec![0u32, 1, 1]);
    assert_refused(file, "layer 0 shares an indexer");
}

fn assert_refused(target: File, cause: &str) {
    let pair = Pair { spec_type: "none", target, drafter: None };
    let refusal = Plan::try_pair(&pair, &BackEnd::Cranelift.options(64)).err().unwrap().to_string();
    assert!(refusal.contains(cause), "{refusal}");
}

//! Simulated GPUs stream and cache the host's weights.

use sinter_compiler::{Constraints, Model, OPTIONAL_RULES, Options, verify};
use sinter_plan::Command;
use sinter_runtime::{Engine, OffloadCounts, SpecOptions};
use sinter_tests::cases::{self, Case, EXPERTS, ROWS};
use sinter_tests::drafting::{DRAFTS, Pair, RECURRENT};
use sinter_tests::{Random, Shape};

use crate::core::{Core, characters, request};
use crate::judge::Recording;
use crate::plan::{BackEnd, Logits, Plan, assert_same_bits, run, run_together};

/// One expert of each layer of `qwen3moe`, where a token uses two.
const TINY_CACHE: u64 = 300 << 10;

fn with_cache(bytes: u64) -> Constraints {
    Constraints { host_expert_layers: u32::MAX, expert_cache_bytes: Some(bytes), ..streaming() }
}

fn streaming() -> Constraints {
    Constraints { op_offload: Some(true), ..Constraints::default() }
}

fn options(case: &Case, gpus: &[&str], constraints: Constraints) -> Options {
    let targets = gpus.iter().map(|gpu| gpu.parse().unwrap()).collect();
    let spec_types = Some(Vec::new());
    Options { targets, constraints, step_tokens: 32, spec_types, ..BackEnd::Native.options_for(case) }
}

fn load(plan: &Plan, host_expert_share: Option<f64>) -> Engine {
    plan.engine_with(sinter_runtime::Options { threads: Some(1), host_expert_share, ..Default::default() })
}

/// Large steps, small ones, and single tokens.
fn logits(case: &Case, engine: &mut Engine) -> Logits {
    let ids = case.ids();
    let singles = ids.len() - 10;
    let mut logits = run(engine, &ids[..singles - 6], 0, 28);
    logits.extend(run(engine, &ids[..singles], singles - 6, 3));
    logits.extend(run(engine, &ids, singles, 1));
    logits.split_off(ids.len() - ROWS as usize)
}

#[track_caller]
fn judge(case: &Case, plan: &Plan, host_share: Option<f64>) -> OffloadCounts {
    let mut engine = load(plan, host_share);
    assert_eq!(Recording::of(case).complaint(&case.name, &logits(case, &mut engine)), None);
    engine.offload_counts().expect("the plan offloads")
}

#[test]
fn a_cache_smaller_than_a_tokens_experts_evicts_in_every_step() {
    let case = cases::named("qwen3moe");
    let plan = Plan::new(&case.file(), &options(&case, &["sim:sm_90"], with_cache(TINY_CACHE)));
    let groups = &plan.file.manifest().devices[1].offload.as_ref().unwrap().groups;
    assert!(groups.iter().all(|group| group.slots == 1), "{groups:?}");

    let mut commands = plan.file.manifest().commands();
    assert!(
        commands.any(
            |command| matches!(command, Command::Dispatch(it) if it.host_input.and(it.host_sum).is_some())
        )
    );

    let counts = judge(&case, &plan, Some(0.5));
    assert_eq!(judge(&case, &plan, Some(0.0)).on_host, 0);
    assert!(counts.hits > 0 && counts.uploads.abs_diff(counts.on_host) <= 1, "{counts:?}");
    assert_eq!(judge(&case, &plan, Some(1.0)).link_bytes, 0);
    judge(&case, &plan, None);

    let mut staging =
        plan.engine_with(sinter_runtime::Options { unpinned_weights: true, ..Default::default() });
    assert!(staging.warnings()[0].contains("not pinned") && plan.engine().warnings().is_empty());
    assert_eq!(Recording::of(&case).complaint(&case.name, &logits(&case, &mut staging)), None);
}

#[test]
fn what_a_gpu_computes_does_not_depend_on_its_cache() {
    let case = cases::named("qwen3moe");
    let on_gpu = |cache_bytes| {
        let plan = Plan::new(&case.file(), &options(&case, &["sim:gfx1030"], with_cache(cache_bytes)));
        let mut engine = load(&plan, Some(0.0));
        (logits(&case, &mut engine), engine.offload_counts().unwrap())
    };
    let ((few, evicting), (all, whole)) = (on_gpu(3 * TINY_CACHE), on_gpu(1 << 30));
    assert_same_bits(&few, &all, "two sizes of cache");
    assert!(whole.uploads <= u64::from(2 * EXPERTS.count) && whole.uploads < evicting.uploads);
}

#[test]
fn two_wave_64_gpus_stream_and_cache_for_several_sequences() {
    let case = cases::named("qwen3moe");
    let options = Options { sequences: 2, ..options(&case, &["sim:gfx906"; 2], with_cache(TINY_CACHE)) };
    let constraints = Constraints { split: vec![1.0, 2.0], ..options.constraints.clone() };
    let plan = Plan::new(&case.file(), &Options { constraints, ..options });
    assert!(plan.file.manifest().devices[1..].iter().all(|gpu| gpu.offload.is_some()));
    let mut engine = load(&plan, Some(0.3));
    for logits in run_together(&mut engine, &[case.ids(), case.ids()]) {
        assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
    }
    assert!(engine.offload_counts().unwrap().hits > 0);
}

#[test]
fn whole_layers_on_the_host_stream() {
    for (name, gpu, gpu_layers) in [("llama", "sim:sm_90", 0), ("mixtral", "sim:mp_22", 2)] {
        let case = cases::named(name);
        let constraints = Constraints { gpu_layers: Some(gpu_layers), ..streaming() };
        let plan = Plan::new(&case.file(), &options(&case, &[gpu], constraints));
        assert!(judge(&case, &plan, Some(0.5)).link_bytes > 0);
    }
}

#[test]
fn unfused_experts_with_biases_and_a_layer_on_two_devices() {
    let case = cases::named("gpt-oss");
    let overrides = vec![r"0\.ffn_up_exps=CPU".parse().unwrap(), r"1\.ffn_.*_exps=CPU".parse().unwrap()];
    let options = options(&case, &["sim:sm_90"], Constraints { overrides, ..streaming() });
    let no_fuse = OPTIONAL_RULES.iter().map(|&rule| rule.into()).collect();
    judge(&case, &Plan::new(&case.file(), &Options { no_fuse, ..options }), Some(0.5));
}

#[test]
fn an_mtp_head_shares_the_cache_and_changes_no_greedy_answer() {
    let pair =
        Pair::mtp(Shape { architecture: "qwen35moe", experts: Some(EXPERTS), ..RECURRENT }).with_two_tokens();
    let options = Options {
        constraints: with_cache(TINY_CACHE),
        step_tokens: 8,
        max_drafts: Some(DRAFTS),
        ..BackEnd::Simulated("sim:gfx1030").options(128)
    };
    let (plan, report) = Plan::try_pair(&pair, &options).unwrap();
    assert_eq!(report.expert_cache.unwrap().layers, RECURRENT.layers as usize + 1);
    let mut request = request(characters(&mut Random::new(0), 9), 0, 16);
    request.sampling.temperature = 0.0;
    let mut drafting = Core::drafting(&plan, 1, None, SpecOptions { always: true, ..Default::default() });
    assert_eq!(drafting.answer(request.clone()).text, Core::new(&plan, 1, None).answer(request).text);
    assert!(drafting.counts().drafts > 0 && drafting.counts().offload.hits > 0);
}

#[test]
fn verify_tries_the_experts_on_both_devices() {
    let (case, folder) = (cases::named("kimi-k2"), tempfile::tempdir().unwrap());
    let path = case.file().write(folder.path());
    let constraints = Constraints { gpu_layers: Some(2), ..with_cache(TINY_CACHE) };
    let plan = Plan::beside(&path, folder, &options(&case, &["sim:gfx1030"], constraints));
    let verification = verify(&plan.file, &Model::open(path).unwrap(), &Default::default()).unwrap();
    assert_eq!(verification.difference, None);
    assert!(verification.largest_error > 0.0);
}

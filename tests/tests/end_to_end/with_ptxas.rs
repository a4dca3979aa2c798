//! NVIDIA's assembler takes every generator's PTX without a remark, for each family of GPUs.

use std::collections::BTreeSet;

use sinter_codegen::Form;
use sinter_compiler::{CodeForm, Constraints, Model, Options, Weights, inspect, kernel_code};
use sinter_tests::cases::{self, Case};

use crate::emitted_code::{code, run};
use crate::plan::{BackEnd, Plan};

/// Between them, they have every generator of a step's kernels.
const MODELS: [&str; 4] = ["qwen35moe", "qwen4exp", "cache-q4_0", "lfm2"];

macro_rules! families {
    ($($test:ident: $target:literal as $architecture:literal,)*) => {$(
        #[test]
        #[ignore = "needs ptxas; .ci/run installs it and runs this"]
        fn $test() {
            assemble_each_kind($target, $architecture);
            assemble_a_whole_plan($target, $architecture);
        }
    )*};
}

families! {
    pascal: "sm_61" as "sm_61",
    volta: "sm_70" as "sm_70",
    turing: "sm_75" as "sm_75",
    ampere_and_ada: "sm_86" as "sm_86",
    hopper: "sm_90" as "sm_90a",
    blackwell: "sm_120" as "sm_120",
    musa_as_ptx: "mp_22" as "sm_61",
}

/// All of a plan's kernels would take minutes, so this takes the first of each kind.
fn assemble_each_kind(target: &str, architecture: &str) {
    let mut kinds = BTreeSet::new();
    for case in MODELS.map(cases::named) {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::open(case.file().write(folder.path())).unwrap();
        let inspection = inspect(&model, &options(target, &case)).unwrap();
        // The generators change with the batch size.
        let programs = [0, 1, inspection.programs.len() - 1].map(|index| &inspection.programs[index]);
        for (size, program) in programs.into_iter().enumerate() {
            for name in program.decisions.iter().filter_map(|decisions| decisions.launch.kernel.as_deref()) {
                let kind =
                    name.split('_').take(if name.starts_with("expert") { 2 } else { 1 }).collect::<String>();
                let varies = ["mat", "attention", "delta", "index"].iter().any(|stem| kind.contains(stem));
                let cache = if kind == "attention" { case.cache } else { "" };
                if kinds.insert((kind, varies.then_some(size), cache)) {
                    println!("{name} of {}", case.name);
                    let ptx = kernel_code(&inspection, name, None, CodeForm::Lowered(Form::Assembly));
                    assemble(architecture, ptx.unwrap().as_bytes());
                }
            }
        }
    }
    let has = |stem: &str| kinds.iter().any(|(kind, ..)| kind.contains(stem));
    assert!(
        ["matvec", "matmul", "expertmatmul", "attention", "delta", "index"].into_iter().all(has),
        "{kinds:?}"
    );
}

/// This has the rest: the module's header, the self-test, the sampler, and both ways of repacking weights.
fn assemble_a_whole_plan(target: &str, architecture: &str) {
    let case = cases::named("qwen3moe");
    let constraints =
        Constraints { host_expert_layers: 1, expert_cache_bytes: Some(1 << 20), ..Constraints::default() };
    let options =
        Options { step_tokens: 1, weights: Weights::External, constraints, ..options(target, &case) };
    let plan = Plan::new(&case.file(), &options);
    let kernels = &plan.file.manifest().devices[1].kernels;
    for stem in ["self_test", "sample", "repack", "arrive"] {
        assert!(kernels.iter().any(|kernel| kernel.name.starts_with(stem)), "no {stem}");
    }
    assemble(architecture, code(&plan, 1));
}

fn options(target: &str, case: &Case) -> Options {
    let targets = vec![format!("cuda:{target}").parse().unwrap()];
    Options { targets, step_tokens: 72, spec_types: Some(Vec::new()), ..BackEnd::Native.options_for(case) }
}

fn assemble(architecture: &str, ptx: &[u8]) {
    // Only Hopper's remarks come from the optimizer, which takes most of the time.
    let level = if architecture == "sm_90a" { "-O3" } else { "-O0" };
    run("ptxas", &["-arch", architecture, level, "-o", "/dev/null"], ptx);
}

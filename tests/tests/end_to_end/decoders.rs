//! Each weight type decodes to the bits that `gguf.dequantize` gives, from both repacked layouts.

use sinter_compiler::{Constraints, CpuCodegen, Options};
use sinter_runtime::Span;
use sinter_tests::cases::{TABLE_ROWS, transparent};
use sinter_tests::{checksum, type_names};

use crate::plan::{BackEnd, Plan, run_step};

const RECORDED: &str = include_str!("../../recorded/tables.txt");

#[test]
fn in_the_layout_of_cpus() {
    assert_eq!(wrong_types(BackEnd::Cranelift.options(1)), [""; 0]);
}

#[test]
fn in_the_layout_of_gpus() {
    // The rest of the model only passes the table's rows on, which the host does much sooner.
    let overrides = vec!["token_embd=SIM0".parse().unwrap()];
    let constraints =
        Constraints { gpu_layers: Some(0), op_offload: Some(false), overrides, ..Default::default() };
    let options = Options { constraints, cpu_codegen: CpuCodegen::Cranelift, ..BackEnd::SM_90.options(1) };
    assert_eq!(wrong_types(options), [""; 0]);
}

#[test]
fn every_type_of_the_kernels_is_tested() {
    let (mut tested, mut supported) = (type_names(), sinter_kernels::format_names());
    tested.sort_unstable();
    supported.sort_unstable();
    assert_eq!(tested, supported);
}

fn wrong_types(options: Options) -> Vec<&'static str> {
    let options = Options { step_tokens: 1, ..options };
    let is_wrong = |name: &&str| {
        let plan = Plan::new(&transparent(name), &options);
        let last_device = plan.file.manifest().devices.last().unwrap();
        assert!(last_device.kernels.iter().any(|kernel| kernel.name.starts_with("embed_")));
        let mut engine = plan.engine();
        let row = |id| {
            run_step(&mut engine, &[Span { tokens: &[id], position: 0, pages: &[0], seat: None, outputs: 1 }])
        };
        // Adding zero makes -0 and 0 the same.
        let sum = checksum((0..TABLE_ROWS).flat_map(row).flatten().map(|value| (value + 0.0).to_bits()));
        !RECORDED.lines().any(|line| line == format!("{name} {sum:016x}"))
    };
    type_names().into_iter().filter(is_wrong).collect()
}

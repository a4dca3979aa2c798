//! Code for processors that the tests cannot run, read back with LLVM's own tools.

use std::collections::BTreeMap;
use std::process::Command;

use sinter_compiler::Options;
use sinter_plan::{Device, Manifest};
use sinter_tests::cases::{self, Case};

use crate::plan::{BackEnd, Plan};

#[derive(Clone, Copy)]
struct AmdChip {
    chip: &'static str,
    wave: u32,
    /// The instructions that its matvecs and its matmuls should use.
    dot: &'static str,
    matmul: Option<&'static str>,
}

const WMMA: Option<&str> = Some("v_wmma_f32_16x16x16_f16");
const MFMA: Option<&str> = Some("v_mfma_f32_16x16x16");
const AMD_CHIPS: [AmdChip; 7] = [
    AmdChip { chip: "gfx906:sramecc+:xnack-", wave: 64, dot: "v_dot4_i32_i8", matmul: None },
    AmdChip { chip: "gfx908", wave: 64, dot: "v_dot4", matmul: MFMA },
    AmdChip { chip: "gfx90a", wave: 64, dot: "v_dot4", matmul: MFMA },
    AmdChip { chip: "gfx942", wave: 64, dot: "v_dot4", matmul: MFMA },
    AmdChip { chip: "gfx1030", wave: 32, dot: "v_dot4", matmul: None },
    AmdChip { chip: "gfx1100", wave: 32, dot: "v_dot4_i32_iu8", matmul: WMMA },
    AmdChip { chip: "gfx1200", wave: 32, dot: "v_dot4_i32_iu8", matmul: WMMA },
];

/// Each chip with the KiB of shared memory that a block may have.
const MUSA_CHIPS: [(&str, u32); 3] = [("mp_21", 28), ("mp_22", 48), ("mp_31", 48)];

#[test]
fn amd_code_for_every_weight_type() {
    check_amd(AMD_CHIPS[0], &cases::named("mixed"), 32);
}

#[test]
fn amd_code_for_every_chip() {
    let names = ["gpt2", "qwen35", "gpt-oss", "kimi-k2", "cache-q4_0", "llama"];
    for (chip, name) in AMD_CHIPS[1..].iter().zip(names) {
        check_amd(*chip, &cases::named(name), 512);
    }
}

#[test]
fn llvm_14_accepts_musa_code() {
    for (chip, (name, step_tokens)) in
        MUSA_CHIPS.into_iter().zip([("kimi-k2", 512), ("mixed", 1), ("gpt2", 512)])
    {
        check_musa(chip, &cases::named(name), step_tokens);
    }
}

#[test]
#[ignore = "takes about ten minutes"]
fn every_model_for_every_gpu() {
    for case in [cases::mixed_types(), cases::architectures(), cases::families(), cases::quantized_caches()]
        .iter()
        .flatten()
    {
        AMD_CHIPS.into_iter().for_each(|chip| check_amd(chip, case, 512));
        MUSA_CHIPS.into_iter().for_each(|chip| check_musa(chip, case, 512));
    }
}

#[test]
fn arm_code_uses_the_best_dot_product_that_its_processor_has() {
    // The bits that tell `smull`, `sdot` and `usdot` on vectors of bytes, whole or by element.
    let kinds: [&[(u32, u32)]; 3] = [
        &[(0xbfe0_fc00, 0x0e20_c000)],
        &[(0xffe0_fc00, 0x4e80_9400), (0xffc0_f400, 0x4f80_e000)],
        &[(0xffe0_fc00, 0x4e80_9c00), (0xffc0_f400, 0x4f80_f000)],
    ];
    for (best, target) in ["cpu:armv8-a", "cpu:neoverse-n1", "cpu:neoverse-v2"].into_iter().enumerate() {
        let plan = compile(target, &cases::named("Q4_K"), 1);
        let words = code(&plan, 0).as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        let count = |kind: &[(u32, u32)]| {
            words.clone().filter(|word| kind.iter().any(|(mask, bits)| word & mask == *bits)).count()
        };
        let counts = kinds.map(count);
        assert!(counts[best] > 100 && counts.iter().sum::<usize>() == counts[best], "{target}: {counts:?}");
    }
}

#[test]
fn arm_prefill_uses_smmla_where_the_processor_has_it() {
    for (target, has_i8mm) in [("cpu:neoverse-v2", true), ("cpu:neoverse-n1", false)] {
        let plan = compile(target, &cases::named("Q4_K"), 32);
        let words = code(&plan, 0).as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        assert_eq!(
            words.filter(|word| word & 0xffe0_fc00 == 0x4e80_a400).count() > 100,
            has_i8mm,
            "{target}"
        );
    }
}

#[test]
fn amx_multiplies_only_where_the_processor_has_it() {
    let is_tdpbssd = |bytes: &[u8]| matches!(*bytes, [0xc4, 0xe2, operand, 0x5e] if operand & 0x87 == 3);
    for (target, has_amx) in [("cpu:emeraldrapids", true), ("cpu:znver5", false)] {
        let plan = compile(target, &cases::named("qwen2"), 32);
        assert_eq!(
            code(&plan, 0).windows(4).filter(|bytes| is_tdpbssd(bytes)).count() > 30,
            has_amx,
            "{target}"
        );
    }
}

fn check_amd(AmdChip { chip, wave, dot, matmul }: AmdChip, case: &Case, step_tokens: u32) {
    println!("{} for {chip}", case.name);
    let plan = compile(&format!("rocm:{chip}"), case, step_tokens);
    let (manifest, object) = (plan.file.manifest(), code(&plan, 1));
    let headers = run("llvm-readelf-22", &["--file-header", "--dyn-syms", "--relocs", "--notes"], object);
    let version = if matches!(chip, "gfx942" | "gfx1200") { 5 } else { 4 };
    assert_eq!(field(&headers, "ABI Version"), (version - 2).to_string());
    assert!(field(&headers, "Type").starts_with("DYN") && headers.contains("There are no relocations"));
    assert!(field(&headers, "amdhsa.target").trim_matches('\'').ends_with(chip));
    assert!(headers.lines().all(|line| !line.contains(" UND ") || line.trim_end().ends_with("UND")));

    let listing = run("llvm-objdump-22", &["--disassemble"], object);
    let arguments = argument_counts(manifest);
    let mut attends_on_matrix_cores = false;
    for (index, kernel) in (0..).zip(&manifest.devices[1].kernels) {
        let name = kernel.name.as_str();
        let notes =
            headers.split("amdhsa.kernels:").skip(1).find(|notes| field(notes, ".name") == name).expect(name);
        let number = |key: &str| field(notes, key).parse::<u32>().unwrap();
        assert_eq!(
            (number(".max_flat_workgroup_size"), number(".wavefront_size")),
            (kernel.threads, wave),
            "{name}"
        );
        assert_eq!(number(".group_segment_fixed_size"), kernel.local_bytes, "{name}");
        assert_eq!(number(".private_segment_fixed_size"), 0, "{name} spills registers");
        assert_eq!(number(".kernarg_segment_size") as usize, 8 * arguments[&index], "{name}");
        assert_eq!(notes.matches("global_buffer").count(), arguments[&index], "{name}");
        assert!(headers.contains(&format!(" {name}.kd\n")), "{name}");

        let body = listing.split_once(&format!("<{name}>:\n")).expect(name).1.split("\n\n").next().unwrap();
        let multiplies_integers =
            name.contains("mat") && ["_q", "_iq", "_tq", "_mx"].iter().any(|stem| name.contains(stem));
        match matmul.filter(|_| name.contains("matmul")) {
            Some(matmul) => assert!(body.contains(matmul), "{name} has no {matmul}"),
            None => assert!(body.contains(dot) || !multiplies_integers, "{name} has no {dot}"),
        }
        attends_on_matrix_cores |=
            name.starts_with("attention") && matmul.is_some_and(|op| body.contains(op));
    }
    let has_usual_heads = ["llama", "gpt-oss", "cache-q4_0"].contains(&case.name.as_str());
    assert!(attends_on_matrix_cores || matmul.is_none() || !has_usual_heads);
}

fn check_musa((chip, local_kib): (&str, u32), case: &Case, step_tokens: u32) {
    println!("{} for {chip}", case.name);
    let plan = compile(&format!("musa:{chip}"), case, step_tokens);
    let text = str::from_utf8(code(&plan, 1)).expect("no SDK has finished the code; MUSA_PATH=/ hides one");
    let Device { kernels, .. } = &plan.file.manifest().devices[1];
    for kernel in kernels {
        assert!(kernel.local_bytes <= local_kib << 10, "{}", kernel.name);
        assert!(text.contains(&format!("define protected cc102 void @{}(", kernel.name)));
        assert!(text.contains(&format!("!{{ptr @{}, !\"kernel\", i32 1}}", kernel.name)));
    }
    // The assembler checks no intrinsic's name.
    let known = [
        "musa.read.ptx.sreg.",
        "musa.barrier0(",
        "fabs.",
        "fma.",
        "maxnum.",
        "minnum.",
        "rint.",
        "sqrt.",
        "smin.",
        "smax.",
    ];
    for line in text.lines().filter(|line| line.starts_with("declare")) {
        assert!(known.iter().any(|name| line.contains(&format!("@llvm.{name}"))), "{line}");
    }
    run("llvm-as-14", &["-opaque-pointers", "-disable-output"], text.as_bytes());
}

fn compile(target: &str, case: &Case, step_tokens: u32) -> Plan {
    let targets = vec![target.parse().unwrap()];
    Plan::new(&case.file(), &Options { targets, step_tokens, ..BackEnd::Native.options_for(case) })
}

pub fn code(plan: &Plan, device: usize) -> &[u8] {
    plan.file.bytes(plan.file.manifest().devices[device].code.as_ref().unwrap())
}

/// By kernel. All launches of one must agree.
fn argument_counts(manifest: &Manifest) -> BTreeMap<u32, usize> {
    let self_tests = manifest.devices[1].self_test.iter().map(|test| (test.kernel, 2));
    let mut counts: BTreeMap<u32, usize> = self_tests.collect();
    for command in manifest.commands() {
        if let sinter_plan::Command::Launch { launch, .. } = command {
            assert_eq!(
                *counts.entry(launch.kernel).or_insert(launch.arguments.len()),
                launch.arguments.len()
            );
        }
    }
    counts
}

/// The value on the first line that has `key: value`.
fn field<'a>(text: &'a str, key: &str) -> &'a str {
    text.split_once(&format!("{key}:")).unwrap_or_else(|| panic!("no {key}")).1.lines().next().unwrap().trim()
}

/// What a tool prints about a file. A remark is a failure too: it is how ptxas says that it serialized wgmmas.
pub fn run(tool: &str, options: &[&str], contents: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let output = Command::new(tool).args(options).arg(file.path()).output();
    let output = output.unwrap_or_else(|error| panic!("{tool}: {error}; .ci/run installs it"));
    let remarks = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && remarks.is_empty(), "{tool}: {remarks}");
    String::from_utf8(output.stdout).unwrap()
}

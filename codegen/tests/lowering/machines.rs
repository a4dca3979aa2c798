//! What target names mean, and how bad ones are refused.

use sinter_codegen::{CpuCodegen, Machine};
use sinter_kernels::{Cpu, Dot, Memory, Target};

use crate::harness::features;

fn parse(spec: &str) -> Machine {
    Machine::parse(spec, CpuCodegen::Auto).unwrap()
}

#[test]
fn processors_have_their_width_and_dot_product() {
    for (name, lanes, registers, dot) in [
        ("x86-64-v2", 4, 16, Dot::Pairs),
        ("x86-64-v3", 8, 16, Dot::Pairs),
        ("haswell", 8, 16, Dot::Pairs),
        ("alderlake", 8, 16, Dot::Quads),
        ("x86-64-v4", 16, 32, Dot::Pairs),
        ("emeraldrapids", 16, 32, Dot::Quads),
    ] {
        let memory = match name.starts_with("x86-64") {
            true => {
                Memory { streams: if lanes == 8 { 4 } else { 1 }, spare_units: 0, staging_bytes: 160 << 10 }
            }
            false => Memory { streams: 8, spare_units: 1, staging_bytes: 24 << 10 },
        };
        let narrow = Target::Cpu(Cpu {
            lanes: 4,
            registers: 16,
            dot,
            byte_tables: false,
            matrix_unit: false,
            octets: false,
            memory,
        });
        let widest = if cfg!(feature = "llvm") {
            Target::Cpu(Cpu {
                lanes,
                registers,
                dot,
                byte_tables: name == "emeraldrapids",
                matrix_unit: name == "emeraldrapids",
                octets: false,
                memory,
            })
        } else {
            narrow
        };
        let spec = format!("cpu:{name}");
        assert_eq!(parse(&spec).target(), widest, "{name}");
        assert_eq!(Machine::parse(&spec, CpuCodegen::Cranelift).unwrap().target(), narrow, "{name}");
    }
}

#[test]
fn arm_processors_have_their_dot_product() {
    for (name, dot, last_feature) in [
        ("armv8-a", Dot::SignedQuads, "neon"),
        ("neoverse-n1", Dot::SignedQuads, "dotprod"),
        ("neoverse-v2", Dot::Quads, "i8mm"),
    ] {
        let machine = parse(&format!("cpu:{name}"));
        assert!(matches!(machine.target(), Target::Cpu(cpu) if (cpu.lanes, cpu.dot) == (4, dot)), "{name}");
        assert_eq!(features(&machine).last().unwrap(), last_feature);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_portable_host_asks_for_no_avx() {
    let features = features(&Machine::portable_host(CpuCodegen::Auto).unwrap());
    assert_eq!(features, ["sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"]);
}

#[test]
fn only_sm_90_has_wgmma() {
    for (name, wgmma, early_launch) in
        [("sm_80", false, false), ("sm_90", true, true), ("sm_120", false, true)]
    {
        let Target::Gpu(gpu) = parse(&format!("sim:{name}")).target() else { panic!("{name} is a GPU") };
        assert_eq!((gpu.wgmma, gpu.early_launch), (wgmma, early_launch), "{name}");
        #[cfg(feature = "llvm")]
        {
            let (machine, capability) = (parse(&format!("cuda:{name}")), name[3..].parse().unwrap());
            assert_eq!(machine.target(), Target::Gpu(gpu));
            assert_eq!(
                machine.device_kind(),
                sinter_plan::DeviceKind::Cuda { ordinal: 0, capability, exact: wgmma }
            );
        }
    }
}

#[test]
fn a_refusal_names_the_target_and_the_cause() {
    for (spec, cause) in [
        ("", "expected cpu"),
        ("tpu:v5", "expected cpu"),
        ("cpu:pentium4", "not a supported processor"),
        ("sim", "expected a GPU"),
        ("sim:gfx900", "expected one of gfx906"),
        ("sim:gfx906:xnack", "followed by + or -"),
        ("sim:gfx906:xnack+:xnack-", "each once"),
        ("sim:gfx1100:xnack-", "no settings"),
        ("sim:mp_10", "expected mp_21"),
        ("sim:sm_52", "oldest supported"),
        ("sim:sm_86@0", "count of multiprocessors"),
        ("sim:sm_86@", "count of multiprocessors"),
        ("cpu:haswell@4", "count of multiprocessors"),
        ("sim:sm_83", "expected sm_61"),
        ("sim:sm_99999999999", "expected sm_61"),
        ("cuda:h100", if cfg!(feature = "llvm") { "expected sm_61" } else { "needs LLVM" }),
    ] {
        let message = Machine::parse(spec, CpuCodegen::Auto).unwrap_err().to_string();
        assert!(message.contains(&format!("`{spec}`")) && message.contains(cause), "{message}");
    }
}

//! Runs Cranelift's code for each level of processor that this machine can stand in for.

mod kernels;
mod programs;
mod selection;

use memmap2::{Mmap, MmapMut};
use sinter_plan::HostCode;

use crate::{CpuCodegen, Machine};

fn processor(name: &str) -> HostCode {
    let machine = Machine::parse(&format!("cpu:{name}"), CpuCodegen::Cranelift).unwrap();
    machine.cpu().unwrap().clone()
}

const LEVELS: [&str; 4] = ["x86-64-v2", "x86-64-v3", "alderlake", "znver4"];

fn runnable_processors() -> Vec<HostCode> {
    LEVELS.into_iter().map(processor).filter(HostCode::runs_here).collect()
}

#[test]
#[ignore = "needs AVX-512 and AVX-VNNI; elsewhere these tests cover only the levels that the processor has"]
fn with_avx512vbmi_and_avx_vnni_every_level_is_tested() {
    assert_eq!(runnable_processors().len(), LEVELS.len());
}

fn executable(code: &[u8]) -> Mmap {
    let mut copy = MmapMut::map_anon(code.len()).unwrap();
    copy.copy_from_slice(code);
    copy.make_exec().unwrap()
}

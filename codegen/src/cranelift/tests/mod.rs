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

fn runnable_processors() -> Vec<HostCode> {
    let own = processor("native");
    let runs_here = |name: &&str| {
        let runs = processor(name).features.iter().all(|feature| own.features.contains(feature));
        if !runs {
            eprintln!("skipped {name}: this machine lacks its features");
        }
        runs
    };
    ["x86-64-v2", "x86-64-v3", "alderlake", "znver4"].into_iter().filter(runs_here).map(processor).collect()
}

fn executable(code: &[u8]) -> Mmap {
    let mut copy = MmapMut::map_anon(code.len()).unwrap();
    copy.copy_from_slice(code);
    copy.make_exec().unwrap()
}

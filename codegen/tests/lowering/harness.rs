//! Runs CPU kernels on every code generator and processor level that this machine can execute.

use memmap2::{Mmap, MmapMut};
use sinter_codegen::{CpuCodegen, Machine, compile};
use sinter_kernels::lang::ir::Kernel;
use sinter_kernels::{Cpu, Target};
use sinter_plan::{DeviceKind, abi};

pub struct Runner {
    pub machine: Machine,
    pub cpu: Cpu,
    pub label: String,
}

pub struct Loaded {
    code: Mmap,
    entries: Vec<u64>,
}

const ROWS: [&str; 6] = ["x86-64-v2", "x86-64-v3", "alderlake", "x86-64-v4", "cascadelake", "znver5"];

#[test]
#[ignore = "needs AVX-512 and AVX-VNNI; elsewhere these tests cover only the rows that the processor has"]
fn with_avx512vbmi_and_avx_vnni_every_row_is_tested() {
    let tested: Vec<String> = runners().iter().map(|runner| runner.machine.to_string()).collect();
    assert!(ROWS.iter().all(|row| tested.contains(&format!("cpu:{row}"))), "{tested:?}");
}

/// The rows that this processor runs, through each code generator.
pub fn runners() -> Vec<Runner> {
    let available = features(&Machine::host(CpuCodegen::Auto).unwrap());
    let mut runners: Vec<Runner> = Vec::new();
    for name in ROWS {
        for codegen in [CpuCodegen::Auto, CpuCodegen::Cranelift] {
            let machine = Machine::parse(&format!("cpu:{name}"), codegen).unwrap();
            let Target::Cpu(cpu) = machine.target() else { panic!("{machine} is a CPU") };
            let label = format!("{machine} through {}", machine.generator());
            let runs_here = features(&machine).iter().all(|feature| available.contains(feature));
            if runs_here && runners.iter().all(|runner| runner.machine != machine) {
                runners.push(Runner { machine, cpu, label });
            }
        }
    }
    runners
}

pub fn features(machine: &Machine) -> Vec<String> {
    let DeviceKind::Cpu(host) = machine.device_kind() else { panic!("{machine} is a CPU") };
    host.features
}

impl Runner {
    pub fn load(&self, kernels: &[Kernel]) -> Loaded {
        let code =
            compile(&self.machine, kernels, &[]).unwrap_or_else(|error| panic!("{}: {error}", self.label));
        let mut memory = MmapMut::map_anon(code.bytes.len()).unwrap();
        memory.copy_from_slice(&code.bytes);
        Loaded { code: memory.make_exec().unwrap(), entries: code.kernel_entries }
    }
}

impl Loaded {
    /// Runs block `(x, y)`, with a page of local memory. The kernel must stay inside its arguments.
    pub fn run(&self, kernel: usize, arguments: &mut [&mut [u32]], [x, y, first]: [u32; 3]) {
        let pointers: Vec<*mut u8> = arguments.iter_mut().map(|words| words.as_mut_ptr().cast()).collect();
        let mut local = MmapMut::map_anon(4096).unwrap();
        // SAFETY: The entry is that of a kernel compiled for features that this processor has, and
        // each test gives its kernels all the memory that they touch.
        unsafe {
            let entry = self.code.as_ptr().add(self.entries[kernel] as usize);
            std::mem::transmute::<*const u8, abi::Kernel>(entry)(
                pointers.as_ptr(),
                local.as_mut_ptr(),
                x,
                y,
                first,
            );
        }
    }
}

//! Small GPU kernels, right and wrong, compiled for the simulator and run on it.

mod arrival;
mod attention;
mod faults;
mod generated;
mod indexer;
mod operations;
mod recurrent;
mod sampling;

use sinter_codegen::{CpuCodegen, Machine, compile};
use sinter_kernels::lang::ir::Kernel;
use sinter_sim::{Device, Error, Fault, Launch, Options};

const FAST: Options = Options { subgroup: 32, strict: false };
const STRICT: Options = Options { subgroup: 32, strict: true };

/// Runs a kernel whose arguments are copies of the buffers, and gives what the last one then holds.
fn run(options: Options, kernel: &Kernel, grid: [u32; 2], buffers: &[&[u32]]) -> Result<Vec<u32>, Fault> {
    let mut device = Device::new(options).unwrap();
    let upload = |words: &&[u32]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let address = device.allocate(bytes.len() as u64).unwrap();
        device.upload(address, &bytes).unwrap();
        address
    };
    let arguments: Vec<u64> = buffers.iter().map(upload).collect();
    launch(&mut device, kernel, grid, &arguments)?;
    let mut words = vec![[0; 4]; buffers.last().map_or(0, |buffer| buffer.len())];
    if let Some(&last) = arguments.last() {
        device.download(last, words.as_flattened_mut()).unwrap();
    }
    Ok(words.into_iter().map(u32::from_le_bytes).collect())
}

fn launch(device: &mut Device, kernel: &Kernel, grid: [u32; 2], arguments: &[u64]) -> Result<(), Fault> {
    let machine = Machine::parse("sim:sm_90", CpuCodegen::Auto).unwrap();
    let code = compile(&machine, std::slice::from_ref(kernel), &[]).unwrap();
    let (module, entry) = (device.load(&code.bytes).unwrap(), code.kernel_entries[0]);
    let launch =
        Launch { module, entry, grid, threads: kernel.threads, local_bytes: kernel.local_bytes, arguments };
    // SAFETY: the code was just compiled for this machine.
    match unsafe { device.launch(&launch) } {
        Ok(()) => Ok(()),
        Err(Error::Fault(fault)) => Err(fault),
        Err(other) => panic!("{other}"),
    }
}

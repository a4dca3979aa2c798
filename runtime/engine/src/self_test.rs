//! Known-answer tests of every device and every route between two of them, run before weights move.

use std::collections::BTreeSet;

use sinter_plan::{Command, Device, Manifest, SelfTest};

use crate::gpu::Gpu;
use crate::loading::SLACK_BYTES;
use crate::pinned::Pinned;
use crate::{Error, Executable, Result};

/// Every pinned buffer holds at least this.
const ROUTE_BYTES: usize = SLACK_BYTES as usize;

pub(crate) fn test_host(device: &Device, code: &Executable) -> Result<()> {
    let Some(test) = &device.self_test else { return Ok(()) };
    let (mut input, mut output) = (test.input.clone(), vec![0u32; test.expected.len()]);
    let arguments = [input.as_mut_ptr().cast(), output.as_mut_ptr().cast()];
    let kernel = code.kernel(device.kernels[test.kernel as usize].entry);
    // SAFETY: this is the call that the plan asks for, and it needs no local memory.
    unsafe { kernel(arguments.as_ptr(), std::ptr::null_mut(), 0, 0, 1) };
    judge(&device.name, test, &output)
}

/// The GPUs have their code.
pub(crate) fn test_gpus(manifest: &Manifest, gpus: &mut [Gpu], pinned: Pinned) -> Result<()> {
    for (device, gpu) in manifest.devices[1..].iter().zip(&mut *gpus) {
        if let Some(test) = &device.self_test {
            judge(&device.name, test, &gpu.run_self_test(test)?)?;
        }
    }
    let routes = manifest.commands().filter_map(|command| match *command {
        Command::Copy { from, to, .. } => Some((from as usize, to as usize)),
        _ => None,
    });
    for (number, (from, to)) in routes.collect::<BTreeSet<_>>().into_iter().enumerate() {
        let pattern: Vec<u8> = (number..).take(ROUTE_BYTES).map(|index| (index % 251) as u8 + 1).collect();
        let buffer = pinned.scratch.filter(|_| from == 0 || to == 0).unwrap_or(pinned.relay);
        // SAFETY: the buffer is long enough, and nothing else uses it before the first step.
        let buffer = unsafe { std::slice::from_raw_parts_mut(buffer, ROUTE_BYTES) };
        let mut arrived = vec![0; ROUTE_BYTES];
        match from {
            0 => buffer.copy_from_slice(&pattern),
            _ => gpus[from - 1]
                .with_pinned(&mut pattern.clone(), |gpu, source| gpu.pass_through(source, buffer))?,
        }
        match to {
            0 => arrived.copy_from_slice(buffer),
            _ => gpus[to - 1].with_pinned(&mut arrived, |gpu, arrived| gpu.pass_through(buffer, arrived))?,
        }
        buffer.fill(0);
        if arrived != pattern {
            let message = format!("a test pattern from {} arrived changed", manifest.devices[from].name);
            return Err(Error::Driver { device: manifest.devices[to].name.clone(), message });
        }
    }
    Ok(())
}

fn judge(device: &str, test: &SelfTest, output: &[u32]) -> Result<()> {
    let Some(index) = (0..output.len()).find(|&index| output[index] != test.expected[index]) else {
        return Ok(());
    };
    let message = format!(
        "the self-test gave {:#010x} instead of {:#010x} as word {index}, so this device or its driver does not \
         run the plan's code correctly",
        output[index], test.expected[index]
    );
    Err(Error::Driver { device: device.to_owned(), message })
}

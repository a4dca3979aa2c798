//! What holds for any file. The fuzzer checks the same.

use std::path::Path;

use sinter_plan::{Command, DeviceKind, PlanFile, Region, StepCounts};

/// A file with this index and these manifests at `offset`, whose header has the right hashes. It is
/// written from the specification, not by the plan writer.
pub fn with_json(start: &[u8], offset: usize, json: &[u8]) -> Vec<u8> {
    let mut header = b"SINTPLAN\x01\0\0\0\0\0\0\0".to_vec();
    header.extend((offset as u64).to_le_bytes());
    header.extend((json.len() as u64).to_le_bytes());
    header.extend(blake3::hash(json).as_bytes());
    header.extend(*blake3::hash(&header).as_bytes());
    let mut file = start.to_vec();
    file.resize(offset, 0);
    file[..header.len()].copy_from_slice(&header);
    file.extend(json);
    file
}

/// Uses a plan's indices and sizes as a runtime does, without checks. Returns whether it opened.
pub fn opens_soundly_or_is_refused(path: &Path) -> bool {
    let plan = match PlanFile::open(path) {
        Ok(plan) => plan,
        Err(error) => {
            let message = error.to_string();
            assert!(message.len() < 16384 && !message.contains(char::is_control), "{message:?}");
            return false;
        }
    };
    _ = (plan.check(), plan.inspection(), plan.text());
    let (manifest, limits) = (plan.manifest(), plan.limits());
    let devices = &manifest.devices;
    let code = |device: usize| plan.bytes(devices[device].code.as_ref().unwrap());
    assert!(matches!(devices[0].kind, DeviceKind::Cpu(_)));
    for (index, device) in devices.iter().enumerate() {
        device.kernels.iter().for_each(|kernel| _ = code(index)[kernel.entry as usize]);
        device.caches.iter().for_each(|cache| _ = cache.bytes(limits));
        device.self_test.iter().for_each(|test| _ = &device.kernels[test.kernel as usize]);
    }
    for program in &manifest.programs {
        let tokens = program.max_tokens.min(limits.step_tokens);
        let outputs = tokens.min(limits.sequences);
        let counts = StepCounts { tokens, outputs, spans: outputs };
        let holds = |device: u32, offset: u64, rows: u32, row_bytes: u64| {
            assert!(offset + u64::from(rows) * row_bytes <= devices[device as usize].scratch_bytes);
        };
        holds(program.logits.device, program.logits.offset, outputs, program.logits.row_bytes);
        for command in program.body.iter().chain(&program.head) {
            match *command {
                Command::Host { entry, ref launches } => {
                    _ = code(0)[entry as usize];
                    launches.iter().for_each(|&kernel| _ = &devices[0].kernels[kernel as usize]);
                }
                Command::Launch { device, ref launch } => {
                    let device = &devices[1..][device as usize - 1];
                    _ = (&device.kernels[launch.kernel as usize], launch.grid.y(counts));
                    let regions = Region::Cache(0).index() + device.caches.len();
                    assert!(launch.arguments.iter().all(|argument| argument.region.index() < regions));
                }
                Command::Copy { from, from_offset, to, to_offset, rows, row_bytes } => {
                    holds(from, from_offset, rows.of(counts), row_bytes);
                    holds(to, to_offset, rows.of(counts), row_bytes);
                }
            }
        }
    }
    if let Some(external) = &manifest.external {
        for step in &external.steps {
            let kernel = &devices[step.device as usize].kernels[step.kernel as usize];
            _ = (kernel, &external.files[step.file as usize], step.source_offset + step.source_bytes);
        }
    }
    true
}

//! What holds for any file. The fuzzer checks the same.

use std::path::Path;

use sinter_plan::{Command, DeviceKind, Dispatch, PlanFile, Region, Source};

/// A file with this index and these manifests at `offset`, whose header has the right hashes. It is
/// written from the specification, not by the plan writer, in the format that the manifests have.
pub fn with_json(start: &[u8], offset: usize, json: &[u8]) -> Vec<u8> {
    let has_entry_points = String::from_utf8_lossy(json).contains("entry_points");
    let mut header = b"SINTPLAN".to_vec();
    header.extend((1 + u64::from(has_entry_points)).to_le_bytes());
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
    let (manifest, capacity) = (plan.manifest(), plan.manifest().capacity());
    let devices = &manifest.devices;
    let code = |device: usize| plan.bytes(devices[device].code.as_ref().unwrap());
    assert!(matches!(devices[0].kind, DeviceKind::Cpu(_)));
    for (index, device) in devices.iter().enumerate() {
        device.kernels.iter().for_each(|kernel| _ = code(index)[kernel.entry as usize]);
        device.caches.iter().for_each(|cache| _ = cache.bytes(capacity));
        device.self_test.iter().for_each(|test| _ = &device.kernels[test.kernel as usize]);
    }
    let programs =
        manifest.entry_points.iter().flat_map(|each| each.programs.iter().map(move |it| (each, it)));
    for (entry_point, program) in programs {
        let counts = capacity.largest_step(program.max_tokens);
        let holds = |device: u32, offset: u64, rows: u32, row_bytes: u64| {
            assert!(offset + u64::from(rows) * row_bytes <= devices[device as usize].scratch_bytes);
        };
        for port in entry_point.ports().filter(|port| !matches!(port.source, Some(Source::Batch { .. }))) {
            let (at, rows) = (program.ports[&port.name], port.rows.of(counts));
            match at.region {
                Region::Cache(buffer) => {
                    let buffer = &devices[at.device as usize].caches[buffer as usize];
                    assert!(at.offset + u64::from(rows) * at.row_bytes <= buffer.bytes(capacity));
                }
                _ => holds(at.device, at.offset, rows, at.row_bytes),
            }
        }
        for command in program.commands() {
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
                Command::Dispatch(Dispatch { device, group, .. })
                | Command::Prefetch { device, group, .. } => {
                    _ = &devices[device as usize].offload.as_ref().unwrap().groups[group as usize];
                }
                Command::AwaitPrefetch { device } => assert!(devices[device as usize].offload.is_some()),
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

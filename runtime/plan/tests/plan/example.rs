//! A small plan whose code never runs.

use std::fs;
use std::path::Path;

use sinter_plan::*;

const LIMITS: Limits = Limits { context: 100, sequences: 2, step_tokens: 8 };

pub fn weights() -> Vec<u8> {
    (0..5_000_003u32).map(|index| (index % 251) as u8).collect()
}

pub fn write(path: &Path, weights: &[u8], edit: impl FnOnce(&mut Manifest)) -> Result<Manifest, PlanError> {
    let mut writer = PlanWriter::create(path)?;
    let code = writer.blob(b"code")?;
    let mut blob = writer.begin_blob(weights.len() as u64);
    weights.chunks(777_777).try_for_each(|piece| blob.append(piece))?;
    blob.pad_to(weights.len() as u64 + 5)?;
    let weights = blob.finish()?;
    let host = Device {
        name: "CPU".into(),
        target: "cpu".into(),
        kind: DeviceKind::Cpu(HostCode {
            architecture: "x86_64".into(),
            features: Vec::new(),
            tuned_for: None,
        }),
        code: Some(code),
        kernels: vec![Kernel {
            name: "only".into(),
            entry: 0,
            threads: 1,
            local_bytes: 0,
            starts_early: false,
            work: Default::default(),
        }],
        weights_bytes: weights.bytes,
        weights: Some(weights),
        scratch_bytes: 80,
        counters_bytes: 0,
        self_test: None,
        offload: None,
        caches: Vec::new(),
    };
    let gpu = Device {
        name: "CUDA0".into(),
        kind: DeviceKind::Cuda { ordinal: 0, capability: 90, exact: true },
        ..host.clone()
    };
    let body = vec![Command::Host { entry: 1, launches: vec![0] }];
    let program = Program::with_logits(8, body, Vec::new(), Location::in_scratch(0, 0, 40));
    let mut manifest = Manifest {
        producer: "test".into(),
        model: Model {
            name: "model".into(),
            architecture: "none".into(),
            vocabulary: 10,
            trained_context: 100,
            bytes_read_per_token: 1,
            operations_per_token: 1,
        },
        limits: LIMITS,
        kv_pages: 4,
        max_outputs: 2,
        step: StepLayout::new(Capacity::of(LIMITS)),
        devices: vec![host, gpu],
        entry_points: vec![EntryPoint::of_model(LOGITS, 10, vec![program])],
        external: None,
        speculation: None,
        embedding: None,
        vision: None,
        text: Some(writer.blob(b"text")?),
        inspection: Some(writer.blob(b"graphs")?),
    };
    edit(&mut manifest);
    assert_eq!(writer.finish(&manifest)?, fs::metadata(path).unwrap().len());
    Ok(manifest)
}

pub fn program(manifest: &mut Manifest) -> &mut Program {
    &mut manifest.entry_points[0].programs[0]
}

pub fn logits(manifest: &mut Manifest) -> &mut Location {
    program(manifest).ports.get_mut(LOGITS).unwrap()
}

/// Moves the logits to a buffer on the GPU, and adds an entry point that reads them and a caller's rows.
pub fn add_reader(manifest: &mut Manifest) {
    let caches = &mut manifest.devices[1].caches;
    let buffer = Location { device: 1, region: Region::Cache(caches.len() as u32), offset: 0, row_bytes: 40 };
    caches.push(Cache {
        name: "ports".into(),
        page_bytes: 96,
        retention: Retention::Buffer,
        only_drafts: false,
    });
    *logits(manifest) = buffer;
    let source = Some(Source::Output { entry_point: LOGITS.into(), port: LOGITS.into() });
    let port = |name, columns| Port::new(name, Element::F32, RowCount::Outputs, columns);
    let ports = [
        ("rows".into(), buffer),
        ("factors".into(), Location { offset: 80, row_bytes: 8, ..buffer }),
        ("sums".into(), Location::in_scratch(1, 0, 4)),
    ];
    manifest.entry_points.push(EntryPoint {
        name: "sum".into(),
        inputs: vec![Port { source, ..port("rows", 10) }, port("factors", 2)],
        outputs: vec![port("sums", 1)],
        programs: vec![Program { max_tokens: 8, body: Vec::new(), head: Vec::new(), ports: ports.into() }],
    });
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, PlanError>, part: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}

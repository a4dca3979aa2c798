//! Writing and opening plan files.

use std::fs;

use sinter_plan::offload::{HostMatrix, Offload, WeightGroup};
use sinter_plan::*;

use crate::example::{add_reader, assert_fails, logits, program, weights, write};

#[test]
fn a_reader_takes_the_first_manifest_that_its_processor_can_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("levels.plan");
    let chosen = |levels: &[(&str, &[&str])]| {
        let plain = write(&path, b"weights", |_| {}).unwrap();
        let mut writer = PlanWriter::create(&path).unwrap();
        // The manifests name blobs that lie where they did in the first file.
        writer.blob(b"code").unwrap();
        for blob in [&b"weights\0\0\0\0\0"[..], b"text", b"graphs"] {
            writer.blob(blob).unwrap();
        }
        let level = |&(name, features): &(&str, &[&str])| {
            let mut manifest = plain.clone();
            let features = features.iter().map(|&feature| feature.into()).collect();
            manifest.devices[0].kind = DeviceKind::Cpu(HostCode {
                architecture: std::env::consts::ARCH.into(),
                features,
                tuned_for: None,
            });
            Manifest { producer: name.into(), ..manifest }
        };
        let manifests: Vec<Manifest> = levels.iter().map(level).collect();
        writer.finish_with_fallbacks(&manifests[0], &manifests[1..]).unwrap();
        PlanFile::open(&path).unwrap().manifest().producer.clone()
    };
    assert_eq!(chosen(&[("newest", &["unheard-of"]), ("fitting", &[]), ("oldest", &[])]), "fitting");
    assert_eq!(chosen(&[("newest", &["unheard-of"]), ("oldest", &["unknown"])]), "oldest");
}

#[test]
fn a_plan_reads_back_with_large_weights_on_a_huge_page() {
    let folder = tempfile::tempdir().unwrap();
    let (path, weights) = (folder.path().join("a.plan"), weights());
    let manifest = write(&path, &weights, |_| {}).unwrap();
    let plan = PlanFile::open(&path).unwrap();
    assert_eq!(plan.manifest(), &manifest);
    let blob = manifest.devices[0].weights.as_ref().unwrap();
    assert_eq!(blob.offset, HUGE_PAGE_BYTES);
    assert!(plan.read(blob).unwrap() == [&weights[..], &[0; 5]].concat());
    assert_eq!((plan.text(), plan.inspection().unwrap()), (Some(&b"text"[..]), Some(b"graphs".to_vec())));
    plan.check().unwrap();
}

#[test]
fn a_failed_write_leaves_the_earlier_plan_and_no_litter() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write(&path, b"first", |_| {}).unwrap();
    let before = fs::read(&path).unwrap();
    PlanWriter::create(&path).unwrap().blob(b"abandoned").unwrap();
    assert_fails(write(&path, b"second", |manifest| manifest.entry_points[0].programs.clear()), "no program");
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (before, 1));

    let open = PlanFile::open(&path).unwrap();
    write(&path, b"third", |_| {}).unwrap();
    open.check().unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_fails(write(folder.path(), b"", |_| {}), "not a regular file");
    assert_fails(write(&folder.path().join("absent/a.plan"), b"", |_| {}), "No such file");
}

#[test]
fn each_kind_of_bad_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    let manifest = write(&path, b"weights", |_| {}).unwrap();
    let good = fs::read(&path).unwrap();
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        PlanFile::open(&path)
    };
    let flipped = |offset: u64| {
        let mut bytes = good.clone();
        bytes[offset as usize] ^= 2;
        open(&bytes)
    };
    let start = |blob: &Option<Blob>| blob.as_ref().unwrap().offset;
    assert_fails(open(b"GGUF\x03\0\0\0"), "is a GGUF model");
    assert_fails(open(b""), "not a Sinter plan");
    assert_fails(open(&good[..40]), "cut off");
    assert_fails(open(&good[..5000]), &format!("it has 5000 bytes and needs {}", good.len()));
    assert_fails(flipped(9), "newer release of Sinter: it has plan format version 514");
    assert_fails(flipped(12), "its header");
    assert_fails(flipped(17), "its header");
    assert_fails(flipped(good.len() as u64 - 9), "its manifest");
    assert_fails(flipped(start(&manifest.devices[0].code)), "the code for CPU");
    assert_fails(flipped(start(&manifest.text)), "its vocabulary");
    assert_fails(flipped(start(&manifest.inspection)).unwrap().inspection(), "its graphs");
    assert_fails(flipped(start(&manifest.devices[0].weights)).unwrap().check(), "the weights for CPU");
    assert_fails(PlanFile::open(folder.path()), "not a regular file");
}

#[test]
fn indices_and_ranges_are_checked() {
    fn run(manifest: &mut Manifest, command: Command) {
        program(manifest).head.push(command);
    }
    fn launch(device: u32, kernel: u32, tile: u32, region: Region, offset: u64) -> Command {
        let arguments = vec![Address { region, offset }];
        Command::Launch {
            device,
            launch: Launch { kernel, grid: Grid::tiled(1, RowCount::Tokens, tile), arguments },
        }
    }
    fn copy(row_bytes: u64) -> Command {
        Command::Copy { from: 0, from_offset: 0, to: 1, to_offset: 0, rows: RowCount::Tokens, row_bytes }
    }
    type Edit = fn(&mut Manifest);
    let cases: [(Edit, &str); 21] = [
        (|m| m.model.name = "\x1b[2J".into(), "control characters"),
        (|m| m.devices = vec![m.devices[0].clone(); 257], "more than 256 devices"),
        (|m| m.limits.context = 0, "is zero"),
        (|m| m.limits.context = u32::MAX, "KV cache positions"),
        (|m| m.kv_pages = 5, "KV pool is larger"),
        (|m| m.max_outputs = 3, "step layout"),
        (|m| m.step.ids += 1, "step layout"),
        (|m| m.text.as_mut().unwrap().bytes = u64::MAX, "no such blob"),
        (|m| m.devices.swap(0, 1), "must be a CPU"),
        (|m| m.devices[0].weights = None, "lacks its weights"),
        (|m| m.devices[0].kernels[0].entry = 4, "starts outside the code"),
        (|m| program(m).max_tokens = 7, "no program holds a step of 8"),
        (|m| logits(m).offset = 4, "outside the 80 bytes of scratch"),
        (|m| logits(m).row_bytes = 36, "too short"),
        (|m| run(m, Command::Host { entry: 4, launches: Vec::new() }), "outside the code"),
        (|m| run(m, launch(2, 0, 1, Region::Step, 0)), "no device 2"),
        (|m| run(m, launch(1, 1, 1, Region::Step, 0)), "no kernel 1"),
        (|m| run(m, launch(1, 0, 0, Region::Step, 0)), "impossible grid"),
        (|m| run(m, launch(1, 0, 1, Region::Cache(0), 0)), "no cache 0"),
        (|m| run(m, launch(1, 0, 1, Region::Scratch, 81)), "points outside Scratch"),
        (|m| run(m, copy(11)), "8 rows of 11 bytes"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    for (edit, part) in cases {
        assert_fails(write(&path, b"weights", edit), part);
    }
    write(&path, b"weights", |m| program(m).head = vec![copy(10), launch(1, 0, 1, Region::Scratch, 76)])
        .unwrap();
}

#[test]
fn a_step_layout_need_not_be_the_one_that_this_release_chooses() {
    let folder = tempfile::tempdir().unwrap();
    let other_order = |m: &mut Manifest| std::mem::swap(&mut m.step.ids, &mut m.step.seats);
    write(&folder.path().join("a.plan"), b"weights", other_order).unwrap();
}

#[test]
fn ports_are_checked() {
    fn place<'a>(manifest: &'a mut Manifest, port: &str) -> &'a mut Location {
        manifest.entry_points[1].programs[0].ports.get_mut(port).unwrap()
    }
    fn read_an_image_that_lies_nowhere(manifest: &mut Manifest) {
        let mut image = EntryPoint { name: IMAGE.into(), ..manifest.entry_points[0].clone() };
        image.programs[0].ports.clear();
        manifest.entry_points[1].inputs[0].source =
            Some(Source::Output { entry_point: IMAGE.into(), port: LOGITS.into() });
        manifest.entry_points.insert(1, image);
    }
    type Edit = fn(&mut Manifest);
    let cases: [(Edit, &str); 12] = [
        (|m| m.entry_points.reverse(), "its first entry point"),
        (|m| m.entry_points[1].name = LOGITS.into(), "two entry points"),
        (|m| m.entry_points[1].name = "sample".into(), "lacks a sampler's ports"),
        (|m| m.entry_points[1].outputs[0].name = "rows".into(), "have one name"),
        (|m| m.entry_points[1].outputs[0].name = "other".into(), "other lies nowhere"),
        (|m| m.entry_points[1].inputs[0].columns = 9, "no earlier entry point has the output for rows"),
        (|m| m.entry_points[1].inputs[1].columns = 1, "have gaps"),
        (|m| place(m, "rows").offset = 4, "rows does not lie at one place"),
        (|m| *place(m, "factors") = Location::in_scratch(1, 0, 8), "factors does not lie at one place"),
        (|m| place(m, "factors").offset = 84, "outside the 96 bytes of ports"),
        (|m| m.devices[1].caches[0].retention = Retention::All, "nor in a buffer"),
        (read_an_image_that_lies_nowhere, "its image encoder"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write(&path, b"weights", add_reader).unwrap();
    for (edit, part) in cases {
        let edited = |manifest: &mut Manifest| {
            add_reader(manifest);
            edit(manifest);
        };
        assert_fails(write(&path, b"weights", edited), part);
    }
}

#[test]
fn ranges_of_offloaded_weights_are_checked() {
    type Edit = fn(&mut Offload, &mut Dispatch);
    let write_with = |edit: Edit, path: &std::path::Path| {
        let matrices = vec![HostMatrix { offset: 6, bytes: 2 }];
        let group = WeightGroup {
            members: 3,
            matrices,
            wave: 1,
            repack_kernel: 0,
            blocks: 1,
            member_bytes: 256,
            operations: 1,
            slots: 1,
            slots_offset: 512,
        };
        let mut offload = Offload {
            staging: 0,
            pool: 1,
            wave_bytes: 256,
            groups: vec![group],
            host_bandwidth: 1,
            host_operations: 1,
        };
        let mut dispatch = Dispatch {
            device: 1,
            group: 0,
            routing: 0,
            rows: RowCount::Tokens,
            used: 1,
            host_table: Some(16),
            table: 0,
            wave: Vec::new(),
            host_sum: None,
            host_input: None,
        };
        edit(&mut offload, &mut dispatch);
        let buffer = |page_bytes| Cache {
            name: "buffer".into(),
            page_bytes,
            retention: Retention::Buffer,
            only_drafts: false,
        };
        write(path, b"weights", |manifest| {
            (manifest.devices[1].caches, manifest.devices[1].offload) =
                (vec![buffer(2), buffer(768)], Some(offload));
            program(manifest).head.push(Command::Dispatch(dispatch));
        })
    };
    let cases: [(Edit, &str); 8] = [
        (|it, _| it.groups[0].matrices[0].offset += 1, "outside the host's weights"),
        (|it, _| it.groups[0].wave = 2, "outside the staging"),
        (|it, _| it.groups[0].slots = 2, "end outside the pool"),
        (|it, _| it.groups[0].slots_offset = 256, "overlap"),
        (|it, _| it.wave_bytes = 0, "outside its part of the pool"),
        (|_, it| it.group = 1, "no group 1"),
        (|_, it| it.host_table = Some(20), "16 rows of 4 bytes"),
        (|_, it| it.host_sum = Some(HostSum { offset: 0, row_bytes: 12 }), "8 rows of 12 bytes"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write_with(|_, _| {}, &path).unwrap();
    for (edit, part) in cases {
        assert_fails(write_with(edit, &path), part);
    }
}

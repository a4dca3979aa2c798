//! Faults planted in a plan are found at load or by `verify`.

use std::path::Path;

use sinter_compiler::{Constraints, CpuCodegen, Model, Options, compile, verify};
use sinter_plan::{Device, PlanFile, PlanWriter};
use sinter_runtime::Engine;
use tempfile::TempDir;

use crate::small_model::SmallModel;

/// The first layer and all experts are on the host, and the rest on two GPUs.
fn mixed_plan() -> (TempDir, Model, PlanFile) {
    let folder = tempfile::tempdir().unwrap();
    SmallModel { experts: Some(2), ..SmallModel::PLAIN }.write(&folder.path().join("small.gguf"));
    let model = Model::open(folder.path().join("small.gguf")).unwrap();
    let options = Options {
        targets: ["sim:gfx906", "sim:sm_90"].map(|name| name.parse().unwrap()).into(),
        cpu_codegen: CpuCodegen::Cranelift,
        step_tokens: 8,
        constraints: Constraints { gpu_layers: Some(2), host_expert_layers: 2, ..Constraints::default() },
        ..Options::default()
    };
    compile(&model, &options, folder.path().join("good.plan")).unwrap();
    let plan = PlanFile::open(folder.path().join("good.plan")).unwrap();
    (folder, model, plan)
}

/// A copy of a plan in which one device's description and code are changed.
fn altered(
    plan: &PlanFile,
    folder: &Path,
    index: usize,
    alter: impl FnOnce(&mut Device, &mut [u8]),
) -> PlanFile {
    let (mut manifest, path) = (plan.manifest().clone(), folder.join(format!("altered{index}.plan")));
    let mut code = plan.bytes(manifest.devices[index].code.as_ref().unwrap()).to_vec();
    alter(&mut manifest.devices[index], &mut code);
    let mut writer = PlanWriter::create(&path).unwrap();
    let of_devices = manifest.devices.iter_mut().flat_map(|device| [&mut device.code, &mut device.weights]);
    for blob in of_devices.chain([&mut manifest.text, &mut manifest.inspection]).flatten() {
        *blob = writer.blob(&plan.read(blob).unwrap()).unwrap();
    }
    manifest.devices[index].code = Some(writer.blob(&code).unwrap());
    writer.finish(&manifest).unwrap();
    PlanFile::open(path).unwrap()
}

#[test]
fn verify_names_the_kernel_whose_code_is_wrong() {
    let (folder, model, plan) = mixed_plan();
    let sound = verify(&plan, &model, &Default::default()).unwrap();
    assert!(sound.difference.is_none() && sound.launches > 30, "{sound:?}");

    for (index, name, layer) in [(0, "CPU", 0), (1, "SIM0", 1)] {
        let mut victim = String::new();
        // The first kernel that has the norm's epsilon gets a large one.
        let faulty = altered(&plan, folder.path(), index, |device, code| {
            let found = code.windows(4).position(|bytes| bytes == 1e-5f32.to_le_bytes()).unwrap();
            code[found..found + 4].copy_from_slice(&100f32.to_le_bytes());
            let before = device.kernels.iter().filter(|kernel| kernel.entry <= found as u64);
            victim.clone_from(&before.max_by_key(|kernel| kernel.entry).unwrap().name);
        });
        let difference = verify(&faulty, &model, &Default::default()).unwrap().difference.unwrap();
        assert_eq!((&difference.kernel, &*difference.device, difference.layer), (&victim, name, Some(layer)));
    }
}

#[test]
fn a_device_that_fails_its_self_test_stops_the_load_before_weights_move() {
    let (folder, _, plan) = mixed_plan();
    for (index, name) in ["CPU", "SIM0", "SIM1"].into_iter().enumerate() {
        let faulty = altered(&plan, folder.path(), index, |device, _| {
            device.self_test.as_mut().unwrap().input[7] ^= 1
        });
        let loaded =
            Engine::load_with_progress(&faulty, &Default::default(), &|_, _| panic!("weights moved"));
        let message = loaded.err().unwrap().to_string();
        assert!(message.starts_with(&format!("{name}: the self-test gave")), "{message}");
    }
}

//! The HIP and MUSA driver code, against stand-ins for the vendors' libraries.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{env, fs};

use sinter_plan::{DeviceKind, Manifest, SelfTest};
use sinter_runtime::{GpuVendor, Options, Span};

use crate::loading::assert_says;
use crate::stand_in;
use crate::steps::{PLACEMENTS, exercise};
use crate::toy::{Toy, Written};

/// A loaded stand-in, which has taken the library's name in this process.
struct StandIn {
    kind: DeviceKind,
    live_objects: extern "C" fn() -> i64,
    called: extern "C" fn() -> *const c_char,
    fail: extern "C" fn(*const c_char),
}

static HIP: LazyLock<Mutex<StandIn>> =
    LazyLock::new(|| StandIn::load("libamdhip64.so", &[], rocm(0, "gfx906")).into());
static MUSA: LazyLock<Mutex<StandIn>> =
    LazyLock::new(|| StandIn::load("libmusa.so.1", &["--cfg=musa"], musa(22)).into());

impl StandIn {
    fn load(name: &str, flags: &[&str], kind: DeviceKind) -> Self {
        let library = stand_in::load("hip_and_musa.rs", name, flags);
        // SAFETY: the stand-in defines the functions with these types.
        unsafe {
            Self {
                kind,
                live_objects: *library.get("live_objects").unwrap(),
                called: *library.get("called").unwrap(),
                fail: *library.get("fail").unwrap(),
            }
        }
    }

    /// The plan's second GPU has ordinal 1.
    fn toy(&self, placement: [u32; 3]) -> Toy {
        let edit = |manifest: &mut Manifest| {
            if let Some(DeviceKind::Rocm { ordinal, .. } | DeviceKind::Musa { ordinal, .. }) =
                manifest.devices.get_mut(2).map(|device| &mut device.kind)
            {
                *ordinal = 1;
            }
        };
        Toy { gpu: self.kind.clone(), edit, ..Toy::on(placement) }
    }

    fn runs_every_placement(&self) {
        for (placement, external) in
            PLACEMENTS.into_iter().flat_map(|placement| [(placement, false), (placement, true)])
        {
            let mut engine = Toy { external, ..self.toy(placement) }.write().engine(1);
            exercise(&mut engine);
            engine.start_profile();
            std::thread::spawn(move || exercise(&mut engine)).join().unwrap();
        }
    }

    fn called(&self) -> Vec<String> {
        // SAFETY: the stand-in gives a C string that is never freed.
        unsafe { CStr::from_ptr((self.called)()) }.to_str().unwrap().split(' ').map(str::to_owned).collect()
    }

    fn fail(&self, function: &str) {
        (self.fail)(CString::new(function).unwrap().as_ptr());
    }
}

fn take(stand_in: &'static Mutex<StandIn>) -> MutexGuard<'static, StandIn> {
    stand_in.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn rocm(ordinal: u32, architecture: &str) -> DeviceKind {
    DeviceKind::Rocm { ordinal, architecture: architecture.to_owned() }
}

fn musa(capability: u32) -> DeviceKind {
    DeviceKind::Musa { ordinal: 0, capability }
}

/// Loads a plan, and takes one ordinary step and one timed step.
fn try_steps(plan: &Written) -> sinter_runtime::Result<()> {
    let mut engine = plan.load(&Options { threads: Some(1), ..Options::default() })?;
    let span = || [Span { tokens: &[1, 2], position: 0, pages: &[0], seat: None, outputs: 1 }];
    engine.step(&span())?;
    engine.start_profile();
    engine.step(&span()).map(drop)
}

#[test]
fn every_placement_gives_the_right_logits_and_frees_everything() {
    for stand_in in [&HIP, &MUSA] {
        let stand_in = take(stand_in);
        stand_in.runs_every_placement();
        assert_eq!((stand_in.live_objects)(), 0);
    }
}

#[test]
fn hip_replays_decode_as_a_graph_unless_the_self_test_fails_as_one() {
    let hip = take(&HIP);
    let edit = |manifest: &mut Manifest| {
        // The toy's last kernel negates a float.
        let [input, expected] = [1f32, -1.0].map(|value| vec![value.to_bits()]);
        manifest.devices[1].self_test = Some(SelfTest { kernel: 4, input, expected });
    };
    let plan = Toy { edit, ..hip.toy([1; 3]) }.write();
    for broken in ["", "recording", "hipStreamBeginCapture", "hipGraphInstantiate", "hipGraphLaunch"] {
        hip.fail(broken);
        let mut engine = plan.engine(1);
        hip.fail("");
        hip.called();
        let span = Span { tokens: &[7], position: 0, pages: &[0], seat: None, outputs: 1 };
        assert_eq!(engine.step(&[span]).unwrap().row(0), crate::toy::expected(&[7]));
        let called = hip.called();
        let uses =
            ["hipGraphLaunch", "hipModuleLaunchKernel"].map(|name| called.iter().any(|own| own == name));
        assert_eq!(uses, [broken.is_empty(), !broken.is_empty()], "{broken}");
        drop(engine);
        assert_eq!((hip.live_objects)(), 0, "{broken}");
    }
}

#[test]
fn the_gpus_of_every_vendor_are_found_with_their_targets_and_free_memory() {
    let (_cuda, hip, musa) = (crate::cuda::Driver::take(), take(&HIP), take(&MUSA));
    let gpus = GpuVendor::ALL.into_iter().flat_map(|vendor| vendor.gpus().unwrap()).inspect(|gpu| {
        assert_eq!(gpu.free_bytes(), Ok(Some(1 << 30)));
    });
    let gpus: Vec<String> = gpus.map(|gpu| format!("{} {}", gpu.name, gpu.target)).collect();
    let rocm = ["ROCm0", "ROCm1"].map(|name| format!("{name} rocm:gfx906:sramecc+:xnack-"));
    assert_eq!(gpus, ["CUDA0 cuda:sm_90", &rocm[0], &rocm[1], "MUSA0 musa:mp_22", "MUSA1 musa:mp_22"]);
    assert_eq!([(hip.live_objects)(), (musa.live_objects)()], [0, 0]);
}

#[test]
fn each_failing_call_is_named_in_a_clean_error() {
    for stand_in in [&HIP, &MUSA] {
        let stand_in = take(stand_in);
        let plan = Toy { external: true, ..stand_in.toy([1, 2, 0]) }.write();
        stand_in.called();
        try_steps(&plan).unwrap();
        let mut functions = stand_in.called();
        // Failures while cleaning up have nobody to be reported to.
        functions
            .retain(|name| !["Destroy", "Unload", "Release", "Free"].iter().any(|word| name.contains(word)));
        assert!(functions.len() >= 20, "{functions:?}");
        for function in functions {
            stand_in.fail(&function);
            let outcome = try_steps(&plan);
            stand_in.fail("");
            let message = outcome.expect_err(&function).to_string();
            assert_says(&message, &format!("injected failure (error 999 from {function})"));
            assert_says(&message, "GPU");
            assert_eq!((stand_in.live_objects)(), 0, "after {function}");
        }
    }
}

#[test]
fn the_wrong_gpu_too_little_memory_and_bad_code_are_refused() {
    let (hip, moore_threads) = (take(&HIP), take(&MUSA));
    let on = |gpu| Toy { gpu, ..Toy::on([1; 3]) }.write();
    let refusal = |gpu| on(gpu).refusal(&Options::default());
    try_steps(&on(rocm(1, "gfx906:xnack-"))).unwrap();
    assert_says(&refusal(rocm(2, "gfx906")), "there is no GPU 2: the ROCm driver finds 2");
    for architecture in ["gfx90", "gfx1100", "gfx906:xnack+"] {
        assert_says(&refusal(rocm(0, architecture)), "--target rocm:gfx906:sramecc+:xnack-");
    }
    assert_says(&refusal(musa(31)), "--target musa:mp_22");

    for stand_in in [hip, moore_threads] {
        let edited = |edit| Toy { edit, ..stand_in.toy([1; 3]) }.write().refusal(&Options::default());
        assert_says(&edited(|manifest| manifest.devices[1].scratch_bytes = 2 << 30), "has 1024 MiB free");
        assert_says(
            &edited(|manifest| manifest.devices[1].kernels[1].name = "absent".into()),
            "kernel absent",
        );
        let edit = |manifest: &mut Manifest| manifest.devices[1].kernels[1].threads = 2048;
        let failure = try_steps(&Toy { edit, ..stand_in.toy([1; 3]) }.write()).unwrap_err();
        assert_says(&failure.to_string(), "kernel store, ");
        assert_eq!((stand_in.live_objects)(), 0);
    }
}

#[test]
fn a_fat_plan_runs_the_code_for_the_amd_gpu_that_is_there() {
    let hip = take(&HIP);
    let fat = |[first, others @ ..]: [&str; 3]| {
        let fallbacks = others.map(|architecture| rocm(0, architecture)).into();
        Toy { gpu: rocm(0, first), fallbacks, ..Toy::on([1; 3]) }.write()
    };
    // The GPU is a gfx906 without xnack, and would refuse each of the others.
    let mut list = ["gfx906", "gfx1100", "gfx906:xnack+"];
    for _ in 0..list.len() {
        exercise(&mut fat(list).engine(1));
        list.rotate_right(1);
    }
    let refusal = fat(["gfx1100", "gfx90a", "gfx906:xnack+"]).refusal(&Options::default());
    assert_says(&refusal, "--target rocm:gfx906:sramecc+:xnack-");
    assert_eq!((hip.live_objects)(), 0);
}

/// Runs in a process of its own, for its environment and its own `libmusa`.
#[test]
fn a_bare_musa_driver_runs_code_that_the_sdk_finishes_once() {
    let Some(sdk) = env::var_os("MUSA_PATH").map(PathBuf::from).filter(|sdk| sdk.ends_with("stand-in"))
    else {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("a_bare_musa_driver").env("MUSA_PATH", folder.path().join("stand-in"));
        let output = child.env("XDG_CACHE_HOME", folder.path()).output().unwrap();
        return assert_says(&String::from_utf8_lossy(&output.stdout), "ok. 1 passed");
    };
    let stand_in = StandIn::load("libmusa.so.1", &["--cfg=musa", "--cfg=bare"], musa(21));
    let plan = stand_in.toy([1; 3]).write();
    assert_says(&plan.refusal(&Options::default()), "install the SDK, set MUSA_PATH");

    let install = |tool: &str, script: &str| {
        fs::create_dir_all(sdk.join("bin")).unwrap();
        let path = sdk.join("bin").join(tool);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    };
    install("llc", "echo 'Cannot select' >&2; exit 1");
    assert_says(&plan.refusal(&Options::default()), "Cannot select");
    install(
        "llc",
        r#"case "$*" in
             --version) echo 'LLVM version 14.0.0' ;;
             *'-march=mtgpu -mcpu=mp_21 -filetype=obj'*--opaque-pointers) cp plan.ll plan.o ;;
             *) exit 1 ;;
           esac"#,
    );
    install("ld.lld", r"printf '\177ELF' | cat - plan.o >plan.mubin");
    try_steps(&plan).unwrap();

    fs::remove_dir_all(&sdk).unwrap();
    stand_in.runs_every_placement();
}

//! The commands on machines with various NVIDIA GPUs, which a stand-in driver plays. It runs no PTX.

use serde_json::Value;
use sinter_plan::PlanFile;

use crate::commands::small_model;
use crate::folder::Folder;
use crate::stand_in::cuda_driver;

// Capability, multiprocessors, free MiB, whether it is integrated, and KiB of shared memory.
const MAXWELL: &str = "52:16:4000:0:96";
const TURING: &str = "75:40:8000:0:64";
const SMALL_AMPERE: &str = "86:28:9000:0:100";
const FULL_AMPERE: &str = "86:82:0:0:100";
const ADA: &str = "89:128:9000:0:100";
const SPARK: &str = "121:48:10:1:100";

struct Host {
    folder: Folder,
    driver: Folder,
    gpus: String,
    version: &'static str,
}

/// What a command printed, and the driver's events.
struct Ran {
    succeeded: bool,
    output: String,
    errors: String,
    events: String,
}

impl Host {
    fn with(gpus: &[&str]) -> Self {
        Self {
            folder: Folder::with(&small_model()),
            driver: cuda_driver(),
            gpus: gpus.join(" "),
            version: "12080",
        }
    }

    fn run(&self, line: &str) -> Ran {
        ["events", "launches"].iter().for_each(|name| self.folder.write(name, ""));
        let mut command = self.folder.command(line);
        command.env("LD_LIBRARY_PATH", self.driver.path("")).env("STAND_IN_GPUS", &self.gpus);
        command
            .env("STAND_IN_VERSION", self.version)
            .env("STAND_IN_EVENTS", "events")
            .env("STAND_IN_LOG", "launches");
        let plan = PlanFile::open(self.folder.path("model.plan")).ok();
        let test = plan.as_ref().and_then(|plan| plan.manifest().devices.get(1)?.self_test.as_ref());
        command.env("STAND_IN_SELF_TEST", format!("{:?}", test.map_or(&[][..], |test| &test.expected)));
        let ran = command.output().unwrap();
        let [output, errors, events] = [ran.stdout, ran.stderr, self.folder.read("events")]
            .map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { succeeded: ran.status.success(), output, errors, events }
    }

    fn succeeds(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert!(ran.succeeded, "{line}: {}", ran.errors);
        ran
    }

    fn report(&self, flags: &str) -> (Value, Ran) {
        let ran = self.succeeds(&format!("sinter compile model.gguf --dry-run --json {flags}"));
        (serde_json::from_str(&ran.output).unwrap(), ran)
    }
}

fn gpu_names(report: &Value) -> Vec<&str> {
    report["devices"].as_array().unwrap()[1..].iter().map(|device| device["name"].as_str().unwrap()).collect()
}

#[test]
fn an_old_or_full_gpu_is_skipped_with_a_note_and_device_touches_no_other() {
    let host = Host::with(&[MAXWELL, FULL_AMPERE, SMALL_AMPERE, ADA]);
    let (report, ran) = host.report("--target cuda");
    assert_eq!(gpu_names(&report), ["CUDA2", "CUDA3"]);
    let notes = report["warnings"].to_string();
    assert!(
        notes.contains("CUDA0 is not used") && notes.contains("CUDA1 is not used: out of memory"),
        "{notes}"
    );
    assert!(!ran.events.contains("context 0"));

    let (report, ran) = host.report("--target cuda --device CUDA3");
    assert_eq!((gpu_names(&report), &*ran.events), (vec!["CUDA3"], "context 3\n"));
    let refusal = host.run("sinter compile model.gguf --dry-run --target cuda --device CUDA0");
    assert!(!refusal.succeeded && refusal.errors.contains("oldest supported"), "{}", refusal.errors);
}

#[test]
fn a_gpu_has_its_own_count_and_bandwidth() {
    let host = Host::with(&[SMALL_AMPERE]);
    let plan = |target: &str| {
        host.succeeds(&format!("sinter compile model.gguf -o model.plan -c 8192 -ub 1 --target {target}"));
        PlanFile::open(host.folder.path("model.plan")).unwrap().manifest().clone()
    };
    let found = plan("cuda");
    assert_eq!(found.entry_points, plan("cuda:sm_86@28").entry_points);
    assert_ne!(found.entry_points, plan("cuda:sm_86").entry_points);

    plan("cuda");
    host.succeeds("sinter inspect model.plan --kernel attention_0");

    let gbps = |flags: &str| host.report(flags).0["devices"][1]["bandwidth"].as_f64().unwrap() / 1e9;
    assert_eq!(gbps("--target cuda").round(), 333.0);
    assert_eq!(gbps("--target cuda --bandwidth CUDA0=900"), 900.0);
}

#[test]
fn an_integrated_gpu_has_the_memory_that_the_system_can_free() {
    let host = Host::with(&[SPARK]);
    let budget = host.report("--target cuda").0["devices"][1]["budget_bytes"].as_u64().unwrap();
    assert!(budget > 1 << 30, "{budget}");

    // What does not fit the GPU would not fit the host either.
    let spills = "sinter compile model.gguf --dry-run -c 65536 --target cuda=8MiB";
    assert!(Host::with(&[ADA]).run(spills).succeeded);
    assert!(!host.run(spills).succeeded);
}

#[test]
fn driver_525_is_refused_by_its_version() {
    let ran = Host { version: "12000", ..Host::with(&[ADA]) }
        .run("sinter compile model.gguf --dry-run --target cuda");
    assert!(!ran.succeeded && ran.errors.contains("CUDA 12.0, and 12.1 (driver 530)"), "{}", ran.errors);
}

#[test]
fn one_plan_has_code_for_several_gpus_and_doctor_tests_it() {
    let mut host = Host::with(&[]);
    host.succeeds("sinter compile model.gguf -o model.plan -ub 64 --target cuda:sm_61,sm_89,sm_86");
    let plan = PlanFile::open(host.folder.path("model.plan")).unwrap();
    let weights = &plan.manifest().devices[1].weights;
    assert!(
        weights.is_some() && plan.alternatives().iter().all(|other| other.devices[1].weights == *weights)
    );

    for (gpu, code) in [(ADA, "sm_89"), (TURING, "sm_61"), (SMALL_AMPERE, "sm_86")] {
        host.gpus = format!("{FULL_AMPERE} {gpu}");
        let ran = host.succeeds("sinter-run doctor model.plan --device CUDA1");
        let facts = [
            "CPU      cpu:",
            "reads",
            "driver for CUDA 12.8",
            "--target cuda --device CUDA1",
            "self-test passed",
        ];
        assert!(facts.iter().all(|fact| ran.output.contains(fact)), "{}", ran.output);
        assert!(ran.output.contains(&format!("CUDA0 as cuda:{code}")), "{}", ran.output);
        assert!(!ran.events.contains("context 0"));

        // Half of a multiprocessor's shared memory is asked for only where that holds two blocks.
        let half_bytes = gpu.rsplit(':').next().unwrap().parse::<u32>().unwrap() << 9;
        let carveouts: Vec<_> =
            ran.events.lines().filter_map(|line| line.strip_prefix("carveout ")?.split_once(' ')).collect();
        let holds_two = |bytes: &str| 2 * (bytes.parse::<u32>().unwrap() + 1024) <= half_bytes;
        assert!(
            carveouts.iter().all(|&(bytes, percent)| percent == if holds_two(bytes) { "50" } else { "100" })
        );
        assert!(code == "sm_61" || carveouts.iter().any(|&(_, percent)| percent == "100"));
    }
    host.gpus = MAXWELL.to_owned();
    let ran = host.run("sinter-run doctor model.plan");
    assert!(!ran.succeeded && ran.errors.contains("needs cuda:sm_61") && ran.output.contains("cuda:sm_52"));
}

#[test]
fn a_list_that_cannot_be_one_device_is_refused() {
    let folder = Folder::with(&small_model());
    let refuses = |target: &str, cause| {
        folder.refuses(&format!("sinter compile model.gguf --dry-run --target {target}"), &[cause])
    };
    refuses("cuda:sm_86,", "name is missing");
    refuses("cuda:sm_86,gfx906", "expected sm_61");
    refuses("musa:mp_21,mp_22", "take a list");
}

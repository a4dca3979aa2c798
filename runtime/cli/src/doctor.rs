//! `sinter-run doctor`: what this machine has, how fast its memory is, and whether a plan's code works on it.

use std::env::consts::{ARCH, OS};
use std::fs::read_to_string;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sinter_plan::{DeviceKind, HostCode};
use sinter_runtime::{Bandwidths, GpuVendor, LocalGpu, Options, TestedDevice, default_threads};

use crate::ceilings;
use crate::load::read_keys;

#[derive(clap::Args)]
pub struct Arguments {
    /// A plan whose self-tests to run. Its weights are not read
    plan: Option<PathBuf>,
    /// The model that a plan with external weights was compiled from [default: its name, beside the plan]
    #[arg(long, value_name = "FILE", requires = "plan")]
    gguf: Option<PathBuf>,
    /// Refuse the plan unless an Ed25519 public key in this PEM file signed it; repeatable
    #[arg(long, value_name = "KEY", requires = "plan")]
    trust: Vec<PathBuf>,
    /// Measure only these GPUs, and give the plan one for each of its own; also -dev
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    device: Vec<String>,
}

/// The flags of `sinter compile` that suit what was found.
#[derive(Default)]
struct Advice {
    flags: Vec<String>,
    /// The GPUs that can be used, and whether that is all of them.
    usable: Vec<String>,
    lacks_some: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (output, mut advice) = (&mut io::stdout().lock(), Advice::default());
    let release = read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    row(
        output,
        "runner",
        format!("sinter-run {} on {ARCH} {OS} {}", env!("CARGO_PKG_VERSION"), release.trim()),
    )?;
    describe_cpu(output, &mut advice)?;
    for vendor in GpuVendor::ALL {
        match vendor.gpus() {
            Ok(gpus) => {
                for gpu in &gpus {
                    describe_gpu(output, gpu, &arguments.device, &mut advice)?;
                }
            }
            Err(reason) => row(output, vendor.name(), format!("no GPU: {reason}"))?,
        }
    }
    if advice.lacks_some {
        let names = if advice.usable.is_empty() { "none".to_owned() } else { advice.usable.join(",") };
        advice.flags.push(format!("--device {names}"));
    }
    row(output, "compile", format!("sinter compile MODEL.gguf -o MODEL.plan {}", advice.flags.join(" ")))?;
    arguments.plan.iter().try_for_each(|plan| test_plan(output, plan, arguments))
}

fn describe_cpu(output: &mut impl Write, advice: &mut Advice) -> Result<()> {
    let about = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let product = about.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let name = HostCode::detect().and_then(|code| code.name());
    let target = name.map_or("no supported target".to_owned(), |name| format!("cpu:{name}"));
    let (product, threads) = (product.map_or("unnamed", |(_, name)| name.trim()), default_threads());
    row(
        output,
        "CPU",
        format!("{target}, {product}, {threads} threads, {}", free_text(sinter_runtime::free_bytes())),
    )?;
    advice.flags.extend(name.map(|_| format!("--target {target}")));
    match ceilings::read_bandwidth(threads as usize) {
        Ok(gbps) => {
            advice.flags.push(format!("--bandwidth CPU={:.0}", gbps.max(1.0)));
            row(output, "", format!("reads {gbps:.1} GB/s"))
        }
        Err(error) => row(output, "", format!("not measured: {error}")),
    }
}

fn describe_gpu(
    output: &mut impl Write,
    gpu: &LocalGpu,
    wanted: &[String],
    advice: &mut Advice,
) -> Result<()> {
    let mut facts = vec![gpu.target.clone(), gpu.product.clone()];
    facts.push(
        gpu.driver
            .as_ref()
            .map_or("driver of unknown version".into(), |driver| format!("driver for {driver}")),
    );
    facts.extend(gpu.processors.map(|count| format!("{count} multiprocessors")));
    facts.extend(gpu.is_integrated.then(|| "integrated".to_owned()));
    row(output, &gpu.name, facts.join(", "))?;

    // A plain vendor has the compiler look at the GPUs, and leave out those that it has no code for.
    let target = format!("--target {}", gpu.target.split(':').next().unwrap_or_default());
    if !advice.flags.contains(&target) {
        advice.flags.push(target);
    }
    let is_wanted = wanted.is_empty() || wanted.iter().any(|name| name.eq_ignore_ascii_case(&gpu.name));
    let measure = || Ok((gpu.free_bytes()?, gpu.measure()?));
    match if is_wanted { measure() } else { Err("--device leaves it out".to_owned()) } {
        Ok((free_bytes, Bandwidths { memory, upload, download })) => {
            advice.usable.push(gpu.name.clone());
            let peak = gpu.peak_gbps.map_or(String::new(), |peak| format!(" of a peak of {peak:.0}"));
            let link = format!("the link carries {upload:.1} GB/s up and {download:.1} down");
            row(output, "", format!("{}; writes {memory:.0} GB/s{peak}; {link}", free_text(free_bytes)))?;
            let budget = free_bytes.map_or(String::new(), |bytes| format!("={}MiB", bytes >> 20));
            row(output, "", format!("from another machine: --target {}{budget}", gpu.exact_target()))
        }
        Err(reason) => {
            advice.lacks_some = true;
            row(output, "", format!("not measured: {reason}"))
        }
    }
}

fn test_plan(output: &mut impl Write, path: &Path, arguments: &Arguments) -> Result<()> {
    let options = Options {
        trust: read_keys(&arguments.trust)?,
        gguf: arguments.gguf.clone(),
        cards: arguments.device.clone(),
        ..Options::default()
    };
    let plan = options.open(path)?;
    let plan = options.for_local_gpus(&plan)?.unwrap_or(plan);
    let (manifest, limits) = (plan.manifest(), plan.limits());
    let model = format!("{} ({})", manifest.model.name, manifest.model.architecture);
    row(output, "plan", format!("{}: {model}, by {}", path.display(), manifest.producer))?;
    row(output, "", format!("-c {} -np {} -ub {}", limits.context, limits.sequences, limits.step_tokens))?;

    let tested = sinter_runtime::test_devices(&plan, &options).context("the plan fails its self-tests")?;
    for TestedDevice { device, has_graphs } in tested {
        let verdict = if device.self_test.is_some() { "self-test passed" } else { "no self-test" };
        let launches = match (&device.kind, has_graphs) {
            (DeviceKind::Cpu(_), _) => "",
            (_, true) => ", copies intact, steps replay as graphs",
            (_, false) => ", copies intact, no graphs",
        };
        let (name, target, kernels) = (device.name, device.target, device.kernels.len());
        row(output, "", format!("{name} as {target}: {kernels} kernels, {verdict}{launches}"))?;
    }
    Ok(())
}

fn free_text(bytes: Option<u64>) -> String {
    bytes.map_or("free memory unknown".to_owned(), |bytes| format!("{} MiB free", bytes >> 20))
}

/// Names come from drivers and files, so their control characters are dropped.
fn row(output: &mut impl Write, label: &str, text: String) -> Result<()> {
    Ok(writeln!(output, "{label:<8} {}", text.replace(char::is_control, " "))?)
}

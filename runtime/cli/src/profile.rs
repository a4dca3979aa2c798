//! `sinter-run profile`: where the time of prefill and decode goes.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};
use sinter_flags::files;
use sinter_plan::{Device, DeviceKind, MeanStep, Work};
use sinter_runtime::{KernelTime, OffloadCounts};

use crate::load::PlanArguments;
use crate::workload::{Phase, Sizes, Workload};
use crate::{ceilings, trace};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    #[command(flatten)]
    sizes: Sizes,
    /// Also write every launch to a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The memory bandwidth of each GPU [default: what an NVIDIA driver reports]
    #[arg(long, value_name = "GB/s", value_parser = positive)]
    gpu_bandwidth: Option<f64>,
    /// The arithmetic peak of each GPU
    #[arg(long, value_name = "GOP/s", value_parser = positive)]
    gpu_peak: Option<f64>,
    /// Do not measure the host's read bandwidth and dot-product peak, which takes 512 MiB
    #[arg(long)]
    no_ceilings: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One phase, run once plainly and once with every launch timed.
struct Report {
    phase: Phase,
    tokens: u32,
    steps: u32,
    mean_step: MeanStep,
    unprofiled: Duration,
    kernels: Vec<KernelTime>,
    /// Of the plain run, if GPUs take weights from the host.
    offload: Option<OffloadCounts>,
}

/// What a device can do at best, where that is known.
struct Ceiling {
    device: String,
    gbps: Option<f64>,
    gops: Option<f64>,
}

/// One kernel's mean launch.
struct Rates {
    mean_us: f64,
    bytes: f64,
    gbps: f64,
    gops: f64,
    /// Its share of the ceiling that it is nearer to, and the name of that ceiling.
    limit: Option<(f64, &'static str)>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let trace_file = arguments.trace.as_deref().map(files::create).transpose()?;
    let mut workload = Workload::load(&opened, arguments.sizes)?;
    let mut reports = Vec::new();
    for phase in [Phase::Prefill, Phase::Decode] {
        if workload.tokens(phase) > 0 {
            reports.push(Report::measure(&mut workload, phase)?);
        }
    }
    let threads = workload.engine.threads() as usize;
    let links: Vec<_> =
        workload.engine.links().into_iter().map(|(gpu, rate)| (gpu.to_owned(), rate / 1e9)).collect();
    drop(workload);
    let devices = opened.plan.manifest().devices.iter().filter(|device| !device.kernels.is_empty());
    let ceilings: Vec<_> =
        devices.map(|device| Ceiling::of(device, threads, arguments)).collect::<Result<_>>()?;

    if let Some((mut file, path)) = trace_file.zip(arguments.trace.as_ref()) {
        let phases: Vec<_> =
            reports.iter().map(|report| (report.phase.name(), &report.kernels[..])).collect();
        trace::write(&mut file, &phases).and_then(|()| file.finish()).map_err(files::cannot_write(path))?;
    }
    let mut output = io::stdout().lock();
    if arguments.json {
        let phases: Map<_, _> =
            reports.iter().map(|report| (report.phase.name().into(), report.to_json(&ceilings))).collect();
        return Ok(writeln!(output, "{}", Value::Object(phases))?);
    }
    for report in &reports {
        report.write_table(&mut output, &ceilings)?;
    }
    for Ceiling { device, gbps, gops } in &ceilings {
        let [gbps, gops] =
            [gbps, gops].map(|rate| rate.map_or("unknown".into(), |rate| format!("{rate:.1}")));
        writeln!(output, "limits of {}: memory {gbps} GB/s, arithmetic {gops} GOP/s", device.escape_debug())?;
    }
    for (gpu, gbps) in links {
        writeln!(output, "link to {}: {gbps:.1} GB/s", gpu.escape_debug())?;
    }
    Ok(())
}

impl Report {
    fn measure(workload: &mut Workload, phase: Phase) -> Result<Self> {
        workload.warm_up(phase)?;
        let before = workload.engine.offload_counts();
        let unprofiled = workload.run(phase)?;
        let offload = workload.engine.offload_counts().zip(before).map(|(after, before)| after.since(before));
        workload.engine.start_profile();
        workload.run(phase)?;
        let kernels = workload.engine.finish_profile();
        let (tokens, steps, mean_step) =
            (workload.tokens(phase), workload.steps(phase), workload.mean_step(phase));
        Ok(Self { phase, tokens, steps, mean_step, unprofiled, kernels, offload })
    }

    fn total(&self) -> Duration {
        self.kernels.iter().map(|kernel| kernel.total).sum()
    }

    fn share(&self, kernel: &KernelTime) -> f64 {
        kernel.total.div_duration_f64(self.total().max(Duration::from_nanos(1)))
    }

    fn rates(&self, kernel: &KernelTime, ceilings: &[Ceiling]) -> Rates {
        let mean_us = microseconds(kernel.total) / kernel.calls as f64;
        // Where devices divide a step's experts, a launch has an unknown part of its work, so it gets no rates.
        let is_divided = self.offload.is_some_and(|counts| counts != OffloadCounts::default());
        let work = if is_divided && kernel.work.experts > 0 { Work::default() } else { kernel.work };
        let bytes = work.bytes(self.mean_step);
        let [gbps, gops] =
            [bytes, work.operations(self.mean_step)].map(|count| count / (1e3 * mean_us).max(1.0));
        let ceiling = ceilings.iter().find(|ceiling| ceiling.device == kernel.device && bytes > 0.0);
        let shares = ceiling.into_iter().flat_map(|ceiling| {
            [
                ceiling.gbps.map(|most| (gbps / most, "memory")),
                ceiling.gops.map(|most| (gops / most, "arithmetic")),
            ]
        });
        Rates { mean_us, bytes, gbps, gops, limit: shares.flatten().max_by(|a, b| a.0.total_cmp(&b.0)) }
    }

    fn to_json(&self, ceilings: &[Ceiling]) -> Value {
        let describe = |kernel: &KernelTime| {
            let Rates { mean_us, bytes, gbps, gops, limit } = self.rates(kernel, ceilings);
            let (limit_share, limited_by) = limit.unzip();
            json!({
                "device": kernel.device, "kernel": kernel.kernel, "calls": kernel.calls, "mean_us": mean_us,
                "total_us": microseconds(kernel.total), "share": self.share(kernel),
                "bytes": bytes as u64, "gbps": gbps, "gops": gops, "limit_share": limit_share, "limited_by": limited_by,
            })
        };
        let limits = ceilings
            .iter()
            .map(|Ceiling { device, gbps, gops }| json!({ "device": device, "gbps": gbps, "gops": gops }));
        json!({
            "tokens": self.tokens, "steps": self.steps,
            "unprofiled_us": microseconds(self.unprofiled), "total_us": microseconds(self.total()),
            "kernels": self.kernels.iter().map(describe).collect::<Vec<_>>(),
            "limits": limits.collect::<Vec<_>>(),
            "offload": self.offload.map(|counts| json!({
                "hit_rate": counts.hit_rate(), "hits": counts.hits, "uploads": counts.uploads,
                "on_host": counts.on_host, "link_bytes": counts.link_bytes,
            })),
        })
    }

    fn write_table(&self, output: &mut impl Write, ceilings: &[Ceiling]) -> io::Result<()> {
        let per_step = |time| microseconds(time) / f64::from(self.steps);
        writeln!(
            output,
            "{}: tokens {}, steps {}; a step takes {:.1} us unprofiled ({:.1} tokens/s), and {:.1} us as summed below",
            self.phase.name(),
            self.tokens,
            self.steps,
            per_step(self.unprofiled),
            f64::from(self.tokens) / self.unprofiled.as_secs_f64(),
            per_step(self.total()),
        )?;
        if let Some(counts @ OffloadCounts { hits, uploads, on_host, link_bytes, .. }) = self.offload {
            write!(
                output,
                "  {} of weights over the link in a step",
                HumanBytes(link_bytes / u64::from(self.steps))
            )?;
            if let Some(rate) = counts.hit_rate() {
                write!(
                    output,
                    "; hit rate {:.1}%: {hits} experts in the cache, {uploads} uploaded, {on_host} on the host",
                    100.0 * rate
                )?;
            }
            writeln!(output)?;
        }
        writeln!(
            output,
            "  share   calls    mean us    us/step  bytes/call     GB/s     GOP/s  of limit         device  kernel"
        )?;
        for kernel in &self.kernels {
            let Rates { mean_us, bytes, gbps, gops, limit } = self.rates(kernel, ceilings);
            writeln!(
                output,
                "{:>6.1}% {:>7} {mean_us:>10.2} {:>10.1} {:>11} {gbps:>8.1} {gops:>9.1}  {:<16} {:<7} {}",
                100.0 * self.share(kernel),
                kernel.calls,
                per_step(kernel.total),
                HumanBytes(bytes as u64).to_string(),
                limit.map_or("   -".into(), |(share, name)| format!("{:>3.0}% {name}", 100.0 * share)),
                kernel.device.escape_debug().to_string(),
                kernel.kernel.escape_debug(),
            )?;
        }
        writeln!(output)
    }
}

impl Ceiling {
    fn of(device: &Device, threads: usize, arguments: &Arguments) -> Result<Self> {
        let (gbps, gops) = match device.kind {
            DeviceKind::Cpu(_) if arguments.no_ceilings => (None, None),
            DeviceKind::Cpu(_) => {
                (Some(ceilings::read_bandwidth(threads)?), ceilings::dot_product_peak(threads))
            }
            DeviceKind::Cuda { ordinal, .. } => (
                arguments.gpu_bandwidth.or_else(|| sinter_runtime::cuda_bandwidth(ordinal)),
                arguments.gpu_peak,
            ),
            _ => (arguments.gpu_bandwidth, arguments.gpu_peak),
        };
        Ok(Self { device: device.name.clone(), gbps, gops })
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate > 0.0)
        .ok_or("expected a number above zero")
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

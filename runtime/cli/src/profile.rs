//! `sinter-run profile`: where the time of prefill and decode goes.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};
use sinter_runtime::KernelTime;

use crate::load::PlanArguments;
use crate::workload::{Phase, Sizes, Workload};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    #[command(flatten)]
    sizes: Sizes,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One phase, run once plainly and once with every launch timed.
struct Report {
    phase: Phase,
    tokens: u32,
    steps: u32,
    unprofiled: Duration,
    kernels: Vec<KernelTime>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut workload = Workload::load(&arguments.plan.open()?, arguments.sizes)?;
    let mut output = io::stdout().lock();
    let mut phases = Map::new();
    for phase in [Phase::Prefill, Phase::Decode] {
        if workload.tokens(phase) == 0 {
            continue;
        }
        let report = Report::measure(&mut workload, phase)?;
        if arguments.json {
            phases.insert(phase.name().into(), report.to_json());
        } else {
            report.write_table(&mut output)?;
        }
    }
    if arguments.json {
        writeln!(output, "{}", Value::Object(phases))?;
    }
    Ok(())
}

impl Report {
    fn measure(workload: &mut Workload, phase: Phase) -> Result<Self> {
        workload.warm_up(phase)?;
        let unprofiled = workload.run(phase)?;
        workload.engine.start_profile();
        workload.run(phase)?;
        let kernels = workload.engine.finish_profile();
        Ok(Self { phase, tokens: workload.tokens(phase), steps: workload.steps(phase), unprofiled, kernels })
    }

    fn total(&self) -> Duration {
        self.kernels.iter().map(|kernel| kernel.total).sum()
    }

    fn share(&self, kernel: &KernelTime) -> f64 {
        kernel.total.div_duration_f64(self.total().max(Duration::from_nanos(1)))
    }

    fn to_json(&self) -> Value {
        let describe = |kernel: &KernelTime| {
            json!({
                "device": kernel.device, "kernel": kernel.kernel, "calls": kernel.calls,
                "mean_us": microseconds(kernel.total) / kernel.calls as f64,
                "total_us": microseconds(kernel.total), "share": self.share(kernel),
            })
        };
        json!({
            "tokens": self.tokens, "steps": self.steps,
            "unprofiled_us": microseconds(self.unprofiled), "total_us": microseconds(self.total()),
            "kernels": self.kernels.iter().map(describe).collect::<Vec<_>>(),
        })
    }

    fn write_table(&self, output: &mut impl Write) -> io::Result<()> {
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
        writeln!(
            output,
            "{:>7} {:>8} {:>11} {:>11} {:>11}  {:<7} kernel",
            "share", "calls", "mean us", "us/step", "total ms", "device"
        )?;
        for kernel in &self.kernels {
            writeln!(
                output,
                "{:>6.1}% {:>8} {:>11.2} {:>11.1} {:>11.3}  {:<7} {}",
                100.0 * self.share(kernel),
                kernel.calls,
                microseconds(kernel.total) / kernel.calls as f64,
                per_step(kernel.total),
                microseconds(kernel.total) / 1e3,
                kernel.device,
                kernel.kernel,
            )?;
        }
        writeln!(output)
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

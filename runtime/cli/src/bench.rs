//! `sinter-run bench`: tokens per second, measured as llama-bench does.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;

use crate::ceilings;
use crate::load::PlanArguments;
use crate::progress::Progress;
use crate::workload::{Phase, Sizes, Workload};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    #[command(flatten)]
    sizes: Sizes,
    /// Timed runs, of which the median is reported
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Do not measure the machine's read bandwidth and dot-product peak, which takes 512 MiB
    #[arg(long)]
    no_ceilings: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let mut workload = Workload::load(&opened, arguments.sizes)?;
    let prefill_runs = measure(&mut workload, Phase::Prefill, arguments.repetitions)?;
    let decode_runs = measure(&mut workload, Phase::Decode, arguments.repetitions)?;
    let (prefill, decode) = (median(&prefill_runs), median(&decode_runs));

    let model = &opened.plan.manifest().model;
    let (sequences, threads, sizes) = (opened.limits.sequences, workload.engine.threads(), arguments.sizes);
    let operations = prefill * model.operations_per_token as f64 / 1e9;
    // Sequences that decode together share each read of the weights.
    let bandwidth = decode / f64::from(sequences) * model.bytes_read_per_token as f64 / 1e9;

    drop(workload);
    let on_host = opened.plan.manifest().devices.len() == 1 && !arguments.no_ceilings;
    let peak = (on_host && sizes.prefill > 0).then(|| ceilings::dot_product_peak(threads as usize)).flatten();
    let memory =
        (on_host && sizes.decode > 0).then(|| ceilings::read_bandwidth(threads as usize)).transpose()?;
    let share = |reached: f64, ceiling: Option<f64>| {
        ceiling.map_or(String::new(), |ceiling| {
            format!(", {:.0}% of this machine's {ceiling:.1}", 100.0 * reached / ceiling)
        })
    };

    let mut output = io::stdout().lock();
    if arguments.json {
        let report = json!({
            "prefill_tps": prefill, "decode_tps": decode,
            "prefill_gops": operations, "decode_gbps": bandwidth,
            "peak_gops": peak, "read_gbps": memory,
            "prefill_runs": prefill_runs, "decode_runs": decode_runs,
            "prefill_tokens": sizes.prefill, "decode_tokens": sizes.decode, "depth": sizes.depth,
            "sequences": sequences, "threads": threads,
        });
        return Ok(writeln!(output, "{report}")?);
    }
    let targets: Vec<_> =
        opened.plan.manifest().devices.iter().map(|device| device.target.as_str()).collect();
    writeln!(
        output,
        "{} on {}; threads {threads}, depth {}, sequences {sequences}",
        model.name,
        targets.join(" + "),
        sizes.depth
    )?;
    if sizes.prefill > 0 {
        writeln!(
            output,
            "prefill {:>6} tokens {prefill:>10.1} tokens/s {operations:>10.1} GOP/s{}",
            sizes.prefill,
            share(operations, peak)
        )?;
    }
    if sizes.decode > 0 {
        writeln!(
            output,
            "decode  {:>6} tokens {decode:>10.1} tokens/s {bandwidth:>10.1} GB/s of weights{}",
            sizes.decode,
            share(bandwidth, memory)
        )?;
    }
    Ok(())
}

/// Tokens per second in each run; none for a phase that is skipped.
fn measure(workload: &mut Workload, phase: Phase, repetitions: u32) -> Result<Vec<f64>> {
    let tokens = workload.tokens(phase);
    if tokens == 0 {
        return Ok(Vec::new());
    }
    let progress = Progress::new(phase.name(), "run {pos}/{len}");
    workload.warm_up(phase)?;
    let run = |done: u32| {
        progress.show(done.into(), repetitions.into());
        Ok(f64::from(tokens) / workload.run(phase)?.as_secs_f64())
    };
    (0..repetitions).map(run).collect()
}

/// Zero for no values.
fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).map_or(0.0, |upper| upper.midpoint(sorted[(sorted.len() - 1) / 2]))
}

#[test]
fn the_median_is_the_middle_or_between_the_middles() {
    assert_eq!([median(&[]), median(&[9.0, 1.0, 2.0]), median(&[9.0, 1.0, 4.0, 2.0])], [0.0, 2.0, 3.0]);
}

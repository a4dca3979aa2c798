//! The report as text.

use std::fmt;

use indicatif::HumanBytes;
use sinter_plan::{Capacity, Limits, Pooling};

use super::{DeviceReport, EmbeddingReport, ImageReport, ProgramReport, Report, SpeculationReport};

const COLUMNS: [&str; 13] = [
    "device", "target", "layers", "experts", "weights", "KV cache", "scratch", "total", "serving", "driver",
    "budget", "GB/s", "kernels",
];

/// The summary, without the warnings.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Limits { context, sequences, step_tokens } = self.limits;
        let name: String = self.model.name.chars().filter(|c| !c.is_control()).collect();
        writeln!(f, "model    {name} ({})", self.model.architecture)?;
        write!(f, "limits   -c {context} -np {sequences} -ub {step_tokens}")?;
        if self.embedding.is_none() && self.kv_tokens < Capacity::of(self.limits).kv_tokens() {
            write!(f, " --kv-tokens {}", self.kv_tokens)?;
        }
        writeln!(f)?;
        let fused = self.programs.iter().map(|program| match program.max_tokens {
            1 => format!("{} for 1 token", program.launches),
            tokens => format!("{} for up to {tokens}", program.launches),
        });
        writeln!(
            f,
            "nodes    {} before fusion; {}",
            self.imported_nodes,
            fused.collect::<Vec<_>>().join(", ")
        )?;
        let ProgramReport { launches, transfers, .. } = self.decode;
        let speed = self.predicted_decode_tps;
        match self.embedding {
            None => writeln!(
                f,
                "decode   {launches} launches, {transfers} transfers; about {speed} tokens/s at the GB/s below"
            )?,
            Some(EmbeddingReport { pooling: Pooling::Rank, .. }) => {
                writeln!(f, "output   a score for each pair of a query and a document")?
            }
            Some(EmbeddingReport { pooling, dimensions }) => {
                writeln!(f, "output   {dimensions} numbers for each text, by {pooling} pooling")?
            }
        }
        self.streaming.iter().try_for_each(|streaming| writeln!(f, "prefill  {streaming}"))?;
        self.expert_cache.iter().try_for_each(|cache| writeln!(f, "cache    {cache}"))?;
        if let Some(SpeculationReport { types, max_drafts, weights_bytes, kv_bytes }) = &self.speculation {
            write!(f, "drafts   {}, up to {max_drafts} a round", types.join(" and "))?;
            if *weights_bytes > 0 {
                let [weights, cache] = [*weights_bytes, *kv_bytes].map(HumanBytes);
                write!(f, "; the drafter has {weights} of the weights and {cache} of the KV cache")?;
            }
            writeln!(f)?;
        }
        if let Some(ImageReport { projector, max_tokens, weights_bytes, scratch_bytes }) = &self.images {
            let [weights, scratch] = [*weights_bytes, *scratch_bytes].map(HumanBytes);
            writeln!(
                f,
                "images   {projector}, up to {max_tokens} tokens each; it has {weights} of the weights and {scratch} of the scratch"
            )?;
        }
        for note in &self.notes {
            writeln!(f, "note     {note}")?;
        }
        match (self.external_weights, self.devices[0].weights_bytes) {
            (false, _) => {}
            (true, 0) => writeln!(f, "weights  repacked from the GGUF at each load")?,
            (true, _) => writeln!(f, "weights  repacked from the GGUF at each load, into private memory")?,
        }
        write_table(f, &self.devices.iter().map(DeviceReport::row).collect::<Vec<_>>())
    }
}

/// A column that is empty throughout is left out.
fn write_table(f: &mut fmt::Formatter, rows: &[Vec<String>]) -> fmt::Result {
    let header = COLUMNS.map(str::to_owned).to_vec();
    let widest = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    writeln!(f)?;
    for row in [&header].into_iter().chain(rows) {
        let columns = (0..COLUMNS.len()).filter(|&column| widest(column) > 0);
        let cells =
            columns.map(|column| format!("{:1$}", row[column], widest(column).max(COLUMNS[column].len())));
        writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    writeln!(f)
}

/// Rising numbers as `0-3,7`.
fn runs(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|before, after| before + 1 == *after).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

impl DeviceReport {
    /// Its cells under [`COLUMNS`].
    fn row(&self) -> Vec<String> {
        let bytes = [
            self.weights_bytes,
            self.kv_bytes,
            self.scratch_bytes,
            self.total_bytes(),
            if self.runner_bytes == 0 { 0 } else { self.serving_bytes() },
            self.driver_bytes,
            self.budget_bytes,
        ];
        let mut row =
            vec![self.name.clone(), self.target.clone(), runs(&self.layers), runs(&self.expert_layers)];
        row.extend(bytes.map(|bytes| if bytes == 0 { String::new() } else { HumanBytes(bytes).to_string() }));
        row.push(format!("{:.0}", self.bandwidth as f64 / 1e9));
        row.push(if self.kernels == 0 {
            "none".into()
        } else {
            format!("{} by {}", self.kernels, self.generator)
        });
        row
    }
}

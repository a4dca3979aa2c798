//! `sinter-run perplexity`: how well a plan predicts a text, by llama.cpp's method.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use sinter_runtime::check_tokens;
use sinter_text::{Codec, EncodeOptions};

use crate::load::PlanArguments;
use crate::logits::each_row;
use crate::note;
use crate::progress::Progress;
use crate::terminal::read_prompt;

/// As in llama-perplexity. Figures compare only at the same length.
const DEFAULT_CHUNK_TOKENS: u32 = 512;

/// The shortest chunk in which a token is predicted.
const LEAST_CHUNK_TOKENS: u32 = 3;

#[derive(clap::Args)]
#[command(mut_arg("ctx_size", |flag| flag.help("Tokens in a chunk [default: 512, or the plan's context if smaller]")))]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// The text
    #[arg(short, long)]
    file: PathBuf,
    /// Most chunks to score; -1 is all
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    chunks: i64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Sums over the negative log-probabilities of the scored tokens.
#[derive(Default)]
struct Losses {
    count: u64,
    sum: f64,
    sum_of_squares: f64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut opened = arguments.plan.open()?;
    let length = opened.options.context.unwrap_or(DEFAULT_CHUNK_TOKENS.min(opened.longest_sequence()));
    ensure!(
        length >= LEAST_CHUNK_TOKENS,
        "-c is {length}, and a chunk needs {LEAST_CHUNK_TOKENS} tokens or more"
    );
    ensure!(length <= opened.kv_tokens, "-c is {length}, and the KV pool holds {} tokens", opened.kv_tokens);
    ensure!(arguments.chunks != 0, "--chunks is 0, which leaves nothing to score");
    if opened.options.context.replace(length).is_none() && length < DEFAULT_CHUNK_TOKENS {
        note(format_args!(
            "warning: this plan holds chunks of only {length} tokens; llama.cpp's default is 512"
        ));
    }

    let codec = Codec::load(opened.plan.text())?;
    let (tokenizer, as_text) = (codec.tokenizer(), EncodeOptions { add_special: true, parse_special: false });
    let tokens = tokenizer.encode(read_prompt(&arguments.file)?, as_text);
    let start = tokenizer.bos().filter(|_| tokenizer.adds_bos());
    let chunks = tokens.chunks_exact(length as usize).take(arguments.chunks.try_into().unwrap_or(usize::MAX));
    let (count, file) = (chunks.len(), arguments.file.display());
    ensure!(count > 0, "{file} has {} tokens, and a chunk (-c) takes {length}", tokens.len());

    let (mut engine, mut losses) = (opened.load()?, Losses::default());
    let (progress, total) =
        (Progress::new("perplexity", "{pos}/{len} tokens"), count as u64 * u64::from(length));
    for (index, chunk) in chunks.enumerate() {
        check_tokens(chunk, 0, length, opened.plan.vocabulary())?;
        // The first half only gives the second its context. Nothing follows the last token, so it need not run.
        let mut ids = chunk[..chunk.len() - 1].to_vec();
        ids[0] = start.unwrap_or(ids[0]);
        let show = |done: u32| progress.show(index as u64 * u64::from(length) + u64::from(done), total);
        each_row(
            &mut engine,
            &ids,
            &Default::default(),
            opened.limits.step_tokens,
            length / 2,
            show,
            |position, logits| {
                losses.add(loss(logits, chunk[position as usize + 1]));
                Ok(())
            },
        )?;
    }
    drop(progress);

    let (perplexity, error, scored) = (losses.perplexity(), losses.standard_error(), losses.count);
    let line = if arguments.json {
        let result = json!({
            "perplexity": perplexity,
            "standard_error": error,
            "chunks": count,
            "chunk_tokens": length,
            "scored_tokens": scored,
        });
        result.to_string()
    } else {
        format!(
            "perplexity {perplexity:.4} +/- {error:.4}, over {scored} tokens in {count} chunks of {length}"
        )
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// The negative log-probability of a token.
fn loss(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    total.ln() - f64::from(logits[token as usize] - largest)
}

impl Losses {
    fn add(&mut self, loss: f64) {
        self.count += 1;
        self.sum += loss;
        self.sum_of_squares += loss * loss;
    }

    fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }

    fn perplexity(&self) -> f64 {
        self.mean().exp()
    }

    /// Of the perplexity.
    fn standard_error(&self) -> f64 {
        let variance = (self.sum_of_squares / self.count as f64 - self.mean().powi(2)).max(0.0);
        self.perplexity() * (variance / (self.count.max(2) - 1) as f64).sqrt()
    }
}

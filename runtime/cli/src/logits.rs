//! `sinter-run logits`: the logits of given token ids, for comparison with other runners.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use sinter_flags::files;
use sinter_runtime::{Engine, Error, PageAllocator, Sequence, check_tokens};
use sinter_text::read_text_file;

use crate::load::{PlanArguments, Progress};
use crate::npy::array_header;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// Token ids, separated by white space or commas
    #[arg(long, value_name = "FILE")]
    ids: PathBuf,
    /// Where to write the float32 array of [ids, vocabulary]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    /// Tokens in each step; 1 runs the decode code [default: the plan's largest step]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    step: Option<u32>,
    /// Write only the rows of the last N ids
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let ids = parse_ids(&read_text_file(&arguments.ids)?)
        .with_context(|| format!("cannot read ids from {}", arguments.ids.display()))?;
    check_tokens(&ids, 0, opened.limits.context, opened.plan.vocabulary())?;
    let most = opened.limits.step_tokens;
    let step = arguments.step.unwrap_or(most).min(ids.len() as u32);
    ensure!(step <= most, "--step {step} is over this plan's limit of {most} tokens in a step (-ub)");
    let rows = arguments.last.unwrap_or(u32::MAX).min(ids.len() as u32);

    let mut engine = opened.load()?;
    let path = &arguments.output;
    let cannot_write = || format!("cannot write {}", path.display());
    let mut output = files::create(path)?;
    let mut write = |bytes: &[u8]| output.write_all(bytes).with_context(cannot_write);
    write(&array_header(rows, engine.vocabulary()))?;
    let (progress, mut bytes) = (Progress::new("logits", "{pos}/{len} tokens"), Vec::new());
    let show = |done: u32| progress.show(done.into(), ids.len() as u64);
    each_row(&mut engine, &ids, step, ids.len() as u32 - rows, show, |_, row| {
        bytes.clear();
        bytes.extend(row.iter().flat_map(|value| value.to_le_bytes()));
        write(&bytes)
    })?;
    output.finish().with_context(cannot_write)
}

/// Runs `ids` as a new sequence, `step` at a time. `take` gets each position from `first_row` on, with its
/// logits, and `show` the number of ids that are done.
pub fn each_row(
    engine: &mut Engine,
    ids: &[u32],
    step: u32,
    first_row: u32,
    show: impl Fn(u32),
    mut take: impl FnMut(u32, &[f32]) -> Result<()>,
) -> Result<()> {
    let mut sequence = Sequence::new();
    sequence.reserve(&mut PageAllocator::for_engine(engine), ids.len() as u32)?;
    for tokens in ids.chunks(step as usize) {
        let count = tokens.len() as u32;
        let outputs = (sequence.len() + count).saturating_sub(first_row).min(count);
        let mut next = Some(engine.step(&[sequence.span(tokens, outputs)])?);
        while let Some(logits) = next {
            for (index, row) in logits.rows().enumerate() {
                // The engine only samples the rows that come from a GPU.
                let (span, position) = logits.origin(index);
                ensure!(row.iter().all(|value| value.is_finite()), Error::NotFinite { span, position });
                take(position, row)?;
                show(position);
            }
            next = logits.next_rows()?;
        }
        sequence.advance(count);
        show(sequence.len());
    }
    Ok(())
}

fn parse_ids(text: &str) -> Result<Vec<u32>> {
    let words = text.split(|character: char| character.is_whitespace() || ",[]".contains(character));
    let parse = |word: &str| {
        word.parse().map_err(|_| anyhow!("{:?} is not a token id", word.chars().take(40).collect::<String>()))
    };
    let ids: Vec<u32> = words.filter(|word| !word.is_empty()).map(parse).collect::<Result<_>>()?;
    ensure!(!ids.is_empty(), "it has none");
    Ok(ids)
}

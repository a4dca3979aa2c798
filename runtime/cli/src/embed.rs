//! `sinter-run embed`: a vector for each line of a file.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use sinter_embedding::{Error, Output, Reader, Text, run_all};
use sinter_text::{Codec, read_text_file};

use crate::load::PlanArguments;
use crate::note;
use crate::npy::MatrixFile;
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// The texts, one on each line
    #[arg(short, long)]
    file: PathBuf,
    /// Where to write the float32 array of [lines, dimensions], whose rows have a length of one
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    /// Cut a line that is longer than the context, instead of refusing the file
    #[arg(long)]
    truncate: bool,
    /// Keep only the first N numbers of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    /// Also list the kernels by their time, which slows them
    #[arg(long)]
    profile: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open_for_every_sequence(arguments.plan.path())?;
    let output = Output::of(&opened.plan).ok_or(Error::Generates)?.vector(arguments.dimensions, true)?;
    let codec = Codec::load(opened.plan.text())?;
    let (vocabulary, context) = (opened.plan.vocabulary(), opened.limits.context);
    let reader = Reader { codec: &codec, vocabulary, context, truncates: arguments.truncate };

    let contents = read_text_file(&arguments.file)?;
    let pool = rayon::ThreadPoolBuilder::new();
    let pool =
        pool.num_threads(opened.options.threads.unwrap_or_else(sinter_runtime::default_threads) as usize);
    let started = Instant::now();
    let texts = pool.build()?.install(|| read_lines(reader, &contents));
    let texts = texts.with_context(|| format!("cannot embed {}", arguments.file.display()))?;
    let tokenizing = started.elapsed();

    let mut file = MatrixFile::create(&arguments.output, texts.len(), output.width())?;
    let mut engine = opened.load()?;
    if arguments.profile {
        engine.start_profile();
    }
    let (started, progress) = (Instant::now(), Progress::new("embedding", "{pos}/{len} lines"));
    let mut numbers = Vec::new();
    run_all(&mut engine, &texts, |index, row| {
        numbers.clear();
        output.append(index, row, &mut numbers)?;
        progress.show(index as u64 + 1, texts.len() as u64);
        file.write_row(&numbers)
    })?;
    let seconds = (tokenizing + started.elapsed()).as_secs_f64();
    drop(progress);
    file.finish()?;

    for kernel in engine.finish_profile() {
        note(format_args!("{:9.1} ms  {}", kernel.total.as_secs_f64() * 1e3, kernel.kernel));
    }
    let (lines, tokens) = (texts.len(), texts.iter().map(|text| text.tokens.len()).sum::<usize>());
    let unit = if lines == 1 { "line" } else { "lines" };
    note(format_args!(
        "{lines} {unit}, {tokens} tokens in {seconds:.3} s: {:.1} lines/s",
        lines as f64 / seconds
    ));
    Ok(())
}

/// Blank lines at the end of a file are no texts. Any other would shift the rows after it, or stand for nothing.
fn read_lines(reader: Reader, contents: &str) -> Result<Vec<Text>> {
    let lines: Vec<&str> = contents.trim_end_matches('\n').lines().collect();
    ensure!(!lines.is_empty(), "it is empty");
    let mut texts = vec![Text::new(Vec::new()); lines.len()];
    // The search skips the lines after the first bad one.
    let refusal = texts
        .par_iter_mut()
        .zip(lines)
        .enumerate()
        .find_map_first(|(index, (text, line))| reader.text(index, line).map(|read| *text = read).err());
    refusal.map_or(Ok(texts), |error| Err(by_line_number(error)))
}

fn by_line_number(error: Error) -> anyhow::Error {
    const ADVICE: &str = "--truncate cuts it";
    match error {
        Error::Empty { index } => anyhow!("line {} is empty", index + 1),
        Error::TooLong { index, tokens, context } => {
            anyhow!("line {} has {tokens} tokens, and the context holds {context}; {ADVICE}", index + 1)
        }
        Error::StartTooLong { index, bytes, tokens, context } => anyhow!(
            "the first {bytes} bytes of line {} have {tokens} tokens, and the context holds {context}; {ADVICE}",
            index + 1
        ),
        other => other.into(),
    }
}

#[test]
fn the_first_bad_line_is_the_one_that_is_named() {
    let model = sinter_text::TextModel {
        kind: "llama".into(),
        tokens: ["<unk>", "<s>", "</s>", "▁", "a"].into_iter().collect(),
        ..Default::default()
    };
    let codec = Codec::load(Some(&model.to_bytes())).unwrap();
    let reader = Reader { codec: &codec, vocabulary: 5, context: 4, truncates: false };
    let texts = read_lines(reader, "a\naa\n\n").unwrap();
    assert_eq!(texts, [Text::new(vec![1, 3, 4]), Text::new(vec![1, 3, 4, 4])]);

    let refusal = |bad: &str| {
        let contents = ["a\n".repeat(500), format!("{bad}\n"), "aaaa\n".repeat(500)].concat();
        read_lines(reader, &contents).unwrap_err().to_string()
    };
    assert_eq!(refusal(""), "line 501 is empty");
    assert!(refusal("aaa").starts_with("line 501 has 5 tokens"));
    assert!(refusal(&"a".repeat(2 << 20)).starts_with("the first 1048576 bytes of line 501 have"));
}

//! `sinter-run logits`: the logits of given token ids, for comparison with other runners.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sinter_image::{Encoder, Placements, Room};
use sinter_runtime::{Batch, Engine, Error, InputError, PageAllocator, Sequence, check_tokens};
use sinter_text::{Codec, EncodeOptions, read_text_file};

use crate::images::ImageArguments;
use crate::load::{Opened, PlanArguments};
use crate::npy::MatrixFile;
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// Token ids, separated by white space or commas; -1 stands for the next --image, with its markers
    #[arg(long, value_name = "FILE")]
    ids: PathBuf,
    #[command(flatten)]
    images: ImageArguments,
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
    let (ids, images) = with_images(ids, &arguments.images, &opened)?;
    let most = opened.limits.step_tokens;
    let step = arguments.step.unwrap_or(most).min(ids.len() as u32);
    ensure!(step <= most, "--step {step} is over this plan's limit of {most} tokens in a step (-ub)");
    let rows = arguments.last.unwrap_or(u32::MAX).min(ids.len() as u32);

    let mut file = MatrixFile::create(&arguments.output, rows as usize, opened.plan.vocabulary() as usize)?;
    let (mut engine, progress) = (opened.load()?, Progress::new("logits", "{pos}/{len} tokens"));
    let show = |done: u32| progress.show(done.into(), ids.len() as u64);
    each_row(&mut engine, &ids, &images, step, ids.len() as u32 - rows, show, |_, row| file.write_row(row))?;
    file.finish()
}

/// Runs `ids` as a new sequence, `step` at a time. `take` gets each position from `first_row` on, with its
/// logits, and `show` the number of ids that are done.
pub fn each_row(
    engine: &mut Engine,
    ids: &[u32],
    images: &Placements,
    step: u32,
    first_row: u32,
    show: impl Fn(u32),
    mut take: impl FnMut(u32, &[f32]) -> Result<()>,
) -> Result<()> {
    let mut sequence = Sequence::new();
    sequence.reserve(&mut PageAllocator::for_engine(engine), ids.len() as u32)?;
    let mut encoder = Encoder::default();
    while let (done, rest @ [_, ..]) = (sequence.len() as usize, &ids[sequence.len() as usize..]) {
        let tokens = match images.room(done, &encoder) {
            Room::Wants(piece) => {
                encoder.advance(engine, piece, Duration::MAX)?;
                continue;
            }
            Room::Text(most) | Room::Mixed(most) => &rest[..most.min(rest.len()).min(step as usize)],
            Room::Exactly(count) => &rest[..count],
        };
        let (count, first_rows) = (tokens.len() as u32, [images.first_row(done)]);
        let axes = Vec::from_iter((done..done + tokens.len()).map(|token| images.axes(token)));
        let outputs = (sequence.len() + count).saturating_sub(first_row).min(count);
        let mut next = Some(
            engine
                .step_batch(Batch::new(&[sequence.span(tokens, outputs)]).with_images(&first_rows, &axes))?,
        );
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

/// Puts an image in the place of each id that is absent.
fn with_images(
    given: Vec<Option<u32>>,
    files: &ImageArguments,
    opened: &Opened,
) -> Result<(Vec<u32>, Placements)> {
    let (context, places) = (opened.limits.context, given.iter().filter(|id| id.is_none()).count());
    ensure!(places == files.image.len(), "\"-1\" is not a token id, and needs one --image each time");
    check_tokens(
        &Vec::from_iter(given.iter().map(|id| id.unwrap_or(0))),
        0,
        context,
        opened.plan.vocabulary(),
    )?;
    let (mut ids, mut placements) = (Vec::new(), Placements::default());
    if places == 0 {
        return Ok((given.into_iter().flatten().collect(), placements));
    }
    let (codec, (attached, _)) = (Codec::load(opened.plan.text())?, files.attach(&opened.plan, context)?);
    let markup = |text: &str| {
        codec.tokenizer().encode(text, EncodeOptions { add_special: false, parse_special: true })
    };
    for (index, text) in given.split(Option::is_none).enumerate() {
        ids.extend(text.iter().flatten());
        let Some(image) = attached.images().get(index) else { break };
        for (index, piece) in image.pieces.iter().enumerate() {
            ids.extend(markup(&piece.opening));
            placements.append(image, index, &mut ids);
        }
        ids.extend(markup(&image.closing));
    }
    ensure!(ids.len() <= context as usize, InputError::Context { tokens: ids.len() as u64, context });
    Ok((ids, placements))
}

fn parse_ids(text: &str) -> Result<Vec<Option<u32>>> {
    let words = text.split(|character: char| character.is_whitespace() || ",[]".contains(character));
    let parse = |word: &str| {
        (word != "-1")
            .then(|| word.parse())
            .transpose()
            .map_err(|_| anyhow!("{:?} is not a token id", word.chars().take(40).collect::<String>()))
    };
    let ids: Vec<_> = words.filter(|word| !word.is_empty()).map(parse).collect::<Result<_>>()?;
    ensure!(!ids.is_empty(), "it has none");
    Ok(ids)
}

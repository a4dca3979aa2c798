//! `sinter-run generate`: continues one prompt.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sinter_runtime::{Engine, PageAllocator, Sequence, check_tokens};
use sinter_text::{
    ChatRequest, ChatTemplate, Decoder, EncodeOptions, Sampler, StopMatcher, TextModel, Tokenizer,
    read_prompt_file,
};

use crate::load::{PlanArguments, Progress};
use crate::note;
use crate::sampling::SamplingArguments;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// The prompt
    #[arg(
        short,
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "file",
        conflicts_with = "file"
    )]
    prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Most new tokens; -1 goes on to an end token or a full context
    #[arg(short = 'n', long, alias = "predict", value_name = "N", default_value_t = -1, value_parser = clap::value_parser!(i64).range(-2..))]
    n_predict: i64,
    /// Send the prompt as a user's message, through the model's chat template
    #[arg(long)]
    chat: bool,
    /// Take the prompt raw, which is the default; also -no-cnv
    #[arg(long, conflicts_with = "chat")]
    no_conversation: bool,
    /// A system message for --chat; also -sys
    #[arg(long, alias = "system", value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system_prompt: Option<String>,
    /// End the text just before this string; repeatable
    #[arg(short = 'r', long, alias = "reverse-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Never pick an end token
    #[arg(long)]
    ignore_eos: bool,
    /// Print control tokens too
    #[arg(long)]
    special: bool,
    #[command(flatten)]
    sampling: SamplingArguments,
}

/// Tokens in, text out, as soon as it is known.
struct Printer<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder,
    stops: StopMatcher,
    line_is_open: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let (context, vocabulary) = (opened.limits.context, opened.plan.manifest().model.vocabulary);
    let mut settings = arguments.sampling.settings(context)?;
    let model = TextModel::from_bytes(opened.plan.text().context("this plan's model has no tokenizer")?)?;
    let tokenizer = Tokenizer::new(&model)?;
    tokenizer.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));

    let prompt = arguments.prompt_tokens(&model, &tokenizer)?;
    ensure!(!prompt.is_empty(), "the prompt is empty, and this model starts with no token of its own");
    ensure!(
        prompt.len() <= context as usize,
        "the prompt has {} tokens, and the context holds {context}",
        prompt.len()
    );
    check_tokens(&prompt, 0, context, vocabulary)?;
    if arguments.ignore_eos {
        let ends = tokenizer.end_of_generation().iter().filter(|&&token| token < vocabulary);
        settings.logit_bias.extend(ends.map(|&token| (token, f32::NEG_INFINITY)));
    }
    let mut sampler = Sampler::new(settings, vocabulary as usize)?;
    sampler.observe(&prompt);
    let printer = Printer {
        tokenizer: &tokenizer,
        decoder: Decoder::new(arguments.special),
        stops: StopMatcher::new(&arguments.stop),
        line_is_open: false,
    };
    let most_tokens = arguments.n_predict.try_into().unwrap_or(u64::MAX);
    let mut engine = opened.load()?;
    if most_tokens > 0 {
        generate(&mut engine, &prompt, most_tokens, &mut sampler, printer)?;
    }
    Ok(())
}

fn generate(
    engine: &mut Engine,
    prompt: &[u32],
    most_tokens: u64,
    sampler: &mut Sampler,
    mut printer: Printer,
) -> Result<()> {
    let limits = engine.limits();
    let (mut pages, mut sequence) = (PageAllocator::for_engine(engine), Sequence::new());
    let started = Instant::now();
    let progress = Progress::new("prompt", "{pos}/{len} tokens");
    let mut steps = prompt.chunks(limits.step_tokens as usize);
    let last = steps.next_back().unwrap_or_default();
    for tokens in steps {
        sequence.extend(engine, &mut pages, tokens)?;
        progress.show(sequence.len().into(), prompt.len() as u64);
    }
    let mut token = sampler.sample(sequence.feed(engine, &mut pages, last)?)?;
    drop(progress);
    let prefill_time = started.elapsed();

    let mut decoded = 0;
    let context_is_full = loop {
        if !printer.push(token)? || decoded + 1 == most_tokens {
            break false;
        }
        if sequence.len() == limits.context {
            break true;
        }
        token = sampler.sample(sequence.feed(engine, &mut pages, &[token])?)?;
        decoded += 1;
    };
    let decode_time = started.elapsed() - prefill_time;
    printer.finish()?;

    if context_is_full {
        note(format_args!(
            "warning: the text ends here because the context of {} tokens is full",
            limits.context
        ));
    }
    let mut summary = format!(
        "prefill {} tokens, {:.1} tokens/s",
        prompt.len(),
        prompt.len() as f64 / prefill_time.as_secs_f64()
    );
    if decoded > 0 {
        summary +=
            &format!("; decode {decoded} tokens, {:.1} tokens/s", decoded as f64 / decode_time.as_secs_f64());
    }
    note(summary);
    Ok(())
}

impl Arguments {
    fn prompt_tokens(&self, model: &TextModel, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let text = match &self.file {
            Some(file) => read_prompt_file(file)?,
            None => self.prompt.clone().unwrap_or_default(),
        };
        if !self.chat {
            return Ok(tokenizer.encode(text, EncodeOptions::default()));
        }
        let template = ChatTemplate::new(model)?;
        if let Some(warning) = template.warning() {
            note(format_args!("warning: {warning}"));
        }
        let system = self.system_prompt.iter().map(|text| json!({"role": "system", "content": text}));
        let messages = system.chain([json!({"role": "user", "content": text})]).collect();
        Ok(template.render(tokenizer, &ChatRequest::new(messages))?.tokens)
    }
}

impl Printer<'_> {
    /// Whether the text goes on after this token.
    fn push(&mut self, token: u32) -> io::Result<bool> {
        if self.tokenizer.is_end_of_generation(token) {
            return Ok(false);
        }
        print(self.stops.push(self.decoder.push(self.tokenizer, token)), &mut self.line_is_open)?;
        Ok(self.stops.matched().is_none())
    }

    /// Standard output gets the text alone; a line that it leaves open is closed on standard error.
    fn finish(mut self) -> io::Result<()> {
        print(self.stops.push(self.decoder.finish()), &mut self.line_is_open)?;
        print(self.stops.finish(), &mut self.line_is_open)?;
        if self.line_is_open {
            note("");
        }
        Ok(())
    }
}

fn print(text: &str, line_is_open: &mut bool) -> io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    *line_is_open = !text.ends_with('\n');
    let mut output = io::stdout().lock();
    output.write_all(text.as_bytes())?;
    output.flush()
}

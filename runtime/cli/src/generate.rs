//! `sinter-run generate`: continues one prompt.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use sinter_chat::{Conversation, Dialect};
use sinter_generation::Request;
use sinter_image::{MEDIA_MARKER, Placements};
use sinter_plan::PlanFile;
use sinter_session::{Answer, Ending, Session, Settings};
use sinter_text::{Codec, Draft, EncodeOptions};

use crate::images::ImageArguments;
use crate::load::PlanArguments;
use crate::note;
use crate::progress::Progress;
use crate::sampling::SamplingArguments;
use crate::schema::SchemaArguments;
use crate::template::TemplateArguments;
use crate::terminal::{Printer, SystemArguments, check_start, read_prompt};

#[derive(clap::Args)]
#[command(mut_group("system", |group| group.requires("chat")))]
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
    /// Take the prompt raw, which is the default without --image; also -no-cnv
    #[arg(long, conflicts_with = "chat")]
    no_conversation: bool,
    #[command(flatten)]
    images: ImageArguments,
    #[command(flatten)]
    system: SystemArguments,
    #[command(flatten)]
    schema: SchemaArguments,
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
    template: TemplateArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let (context, vocabulary) = (opened.longest_sequence(), opened.plan.vocabulary());
    let mut settings = Settings::default();
    settings.max_tokens = arguments.n_predict.try_into().ok();
    settings.stops = arguments.stop.clone();
    settings.shows_control = arguments.special;
    let codec = arguments.template.codec(&opened.plan, arguments.chats())?;
    settings.sampling = arguments.sampling.settings(&codec, context)?;
    if arguments.ignore_eos {
        let ends = codec.tokenizer().end_of_generation().iter().filter(|&&token| token < vocabulary);
        settings.sampling.logit_bias.extend(ends.map(|&token| (token, f32::NEG_INFINITY)));
    }
    let (prompt, images) = arguments.prompt(&opened.plan, &codec, context)?;
    ensure!(!prompt.is_empty(), "the prompt is empty, and this model starts with no token of its own");
    ensure!(
        prompt.len() <= context as usize,
        "the prompt has {} tokens, and the context holds {context}",
        prompt.len()
    );
    let mut request = Request { images, ..settings.request(&prompt) };
    request.constraint = arguments.schema.constraint(codec.tokenizer(), vocabulary)?;
    let (has_schema, has_images) = (request.constraint.is_some(), !arguments.images.image.is_empty());

    let mut session = Session::new(codec, opened.load()?)?;
    let mut progress = Some(Progress::new("prompt", "{pos}/{len} tokens"));
    let (mut printer, mut read_tokens) = (Printer::new(), 0);
    let answer = session.answer(request, |text| {
        // With images, steps have no one length.
        read_tokens += if has_images { prompt.len() as u64 } else { u64::from(opened.limits.step_tokens) };
        match &progress {
            Some(bar) if read_tokens < prompt.len() as u64 => bar.show(read_tokens, prompt.len() as u64),
            _ => progress = None,
        }
        printer.print(text)
    })?;
    printer.finish()?;

    // Standard output gets the text alone; a line that it leaves open is closed on standard error.
    if !answer.text.is_empty() && !answer.text.ends_with('\n') {
        note("");
    }
    if answer.ending == Ending::ContextFull {
        note(format_args!("warning: the text ends here because the context of {context} tokens is full"));
    } else if answer.ending == Ending::MaxTokens && has_schema {
        note("warning: -n ended the text, so it may not fit its schema or grammar");
    }
    if answer.new_tokens > 0 {
        note(speeds(&answer, prompt.len()));
    }
    Ok(())
}

/// Each image goes where the text has a marker, or else all go before it.
fn with_images(text: &str, stand_ins: &[String]) -> Result<String> {
    let (markers, images) = (text.matches(MEDIA_MARKER).count(), stand_ins.len());
    if markers == 0 || images == 0 {
        return Ok(stand_ins.concat() + text);
    }
    ensure!(markers == images, "the prompt has {MEDIA_MARKER} {markers} times, for {images} of --image");
    Ok(stand_ins.iter().fold(text.to_owned(), |text, stand_in| text.replacen(MEDIA_MARKER, stand_in, 1)))
}

fn speeds(answer: &Answer, prompt_tokens: usize) -> String {
    let phases = [
        ("prefill", prompt_tokens, answer.prefill_time),
        ("decode", answer.new_tokens - 1, answer.decode_time),
    ];
    let phases = phases.into_iter().filter(|(_, tokens, _)| *tokens > 0).map(|(name, tokens, time)| {
        format!("{name} {tokens} tokens, {:.1} tokens/s", tokens as f64 / time.as_secs_f64())
    });
    phases.chain(acceptance(answer)).collect::<Vec<_>>().join("; ")
}

pub fn acceptance(&Answer { drafts, accepted_drafts, .. }: &Answer) -> Option<String> {
    (drafts > 0).then(|| {
        format!("accepted {accepted_drafts} of {drafts} drafts, {}%", 100 * accepted_drafts / drafts)
    })
}

impl Arguments {
    fn chats(&self) -> bool {
        self.chat || !(self.images.image.is_empty() || self.no_conversation)
    }

    fn prompt(&self, plan: &PlanFile, codec: &Codec, context: u32) -> Result<(Vec<u32>, Placements)> {
        let text =
            self.file.as_deref().map(read_prompt).transpose()?.or(self.prompt.clone()).unwrap_or_default();
        check_start("the prompt", &text, codec.tokenizer(), context)?;
        let (images, stand_ins) = self.images.attach(plan, context)?;
        let text = with_images(&text, &stand_ins)?;
        if !self.chats() && stand_ins.is_empty() {
            return Ok((codec.tokenizer().encode(text, EncodeOptions::default()), Placements::default()));
        } else if !self.chats() {
            let mut draft = Draft::default();
            draft.push_markup(&text);
            let (tokens, placements, _) = images.encode(&draft, codec.tokenizer());
            return Ok((tokens, placements));
        }
        let system = self.system.text(codec.tokenizer(), context)?;
        let system = system.into_iter().map(|text| json!({"role": "system", "content": text}));
        let messages = system.chain([json!({"role": "user", "content": text})]).collect();
        let dialect = Dialect::detect(Some(codec.template()?), codec.tokenizer());
        let prompt =
            Conversation { images, ..self.template.conversation(messages) }.render(codec, &dialect, false)?;
        Ok((prompt.tokens, prompt.images))
    }
}

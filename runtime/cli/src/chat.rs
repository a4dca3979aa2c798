//! `sinter-run chat`: a conversation in the terminal.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};
use signal_hook::consts::SIGINT;
use sinter_chat::{Conversation, Dialect, Part};
use sinter_image::Attachments;
use sinter_session::{Answer, Ending, Error, Session, Settings};

use crate::images::{self, ImageArguments};
use crate::load::PlanArguments;
use crate::note;
use crate::sampling::SamplingArguments;
use crate::template::TemplateArguments;
use crate::terminal::{Printer, SystemArguments, check_start};

const HELP: &str = "\
/clear   start a new conversation
/image F put the image file F into the next message
/undo    take back the last message and its answer
/retry   answer the last message again
/exit    leave, as Ctrl-D does
Ctrl-C stops an answer. A line that ends in \\ goes on in the next.";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    #[command(flatten)]
    system: SystemArguments,
    #[command(flatten)]
    images: ImageArguments,
    /// Keep typed lines in this file, for the up arrow in later chats
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    /// Most tokens in an answer; -1 goes on to an end token or a full context
    #[arg(short = 'n', long, alias = "predict", value_name = "N", default_value_t = -1, value_parser = clap::value_parser!(i32).range(-2..))]
    n_predict: i32,
    #[command(flatten)]
    template: TemplateArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
}

struct Chat {
    session: Session,
    settings: Settings,
    dialect: Dialect,
    system: Option<String>,
    template: TemplateArguments,
    turns: Vec<Turn>,
    /// The files for the next message.
    images: Vec<Vec<u8>>,
    is_interrupted: Arc<AtomicBool>,
}

/// A message of the user, and the reply to it.
#[derive(Default)]
struct Turn {
    images: Vec<Vec<u8>>,
    question: String,
    reasoning: String,
    content: String,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let opened = arguments.plan.open()?;
    let mut settings = Settings::default();
    settings.max_tokens = arguments.n_predict.try_into().ok();
    let codec = arguments.template.codec(&opened.plan, true)?;
    let system = arguments.system.text(codec.tokenizer(), opened.limits.context)?;
    settings.sampling = arguments.sampling.settings(&codec, opened.limits.context)?;
    let mut chat = Chat {
        dialect: Dialect::detect(Some(codec.template()?), codec.tokenizer()),
        session: Session::new(codec, opened.load()?)?,
        settings,
        system,
        template: arguments.template.clone(),
        turns: Vec::new(),
        images: Vec::new(),
        is_interrupted: Arc::default(),
    };

    arguments.images.image.iter().try_for_each(|path| chat.attach(path))?;

    let is_interactive = io::stdin().is_terminal();
    let config = rustyline::Config::builder().max_history_size(1000)?.build();
    let mut editor = DefaultEditor::with_config(config.clone())?;
    if let Some(file) = arguments.history.as_ref().filter(|file| file.exists()) {
        editor.load_history(file).with_context(|| format!("cannot read {}", file.display()))?;
    }
    if is_interactive {
        signal_hook::flag::register(SIGINT, chat.is_interrupted.clone())?;
        note("Type a message, or /help.");
    }

    while let Some(line) = read_message(&mut editor, is_interactive)? {
        if !is_interactive {
            check_start("the message", &line, chat.session.codec().tokenizer(), chat.session.context())?;
        }
        editor.add_history_entry(&line)?;
        if let Some(file) = &arguments.history {
            crate::history::append(file, &config, &line)?;
        }
        let result = match line.trim() {
            "" => continue,
            "/exit" | "/quit" => break,
            command => chat.obey(command).unwrap_or_else(|| chat.ask(line.clone())),
        };
        match result {
            // The person can shorten the message or clear the conversation. A script cannot.
            Err(error)
                if is_interactive
                    && (matches!(error.downcast_ref(), Some(Error::Prompt(_)))
                        || error.is::<sinter_chat::Error>()
                        || error.is::<sinter_image::Error>()) =>
            {
                note(format_args!("error: {error}; /clear starts a new conversation\n"));
            }
            Err(error) if is_interactive && line.trim().starts_with("/image") => {
                note(format_args!("error: {error:#}\n"))
            }
            result => result?,
        }
    }
    Ok(())
}

/// `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor, is_interactive: bool) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let prompt = match (is_interactive, message.is_empty()) {
            (false, _) => "",
            (true, true) => "> ",
            (true, false) => "  ",
        };
        match editor.readline(prompt) {
            Ok(line) => match line.strip_suffix('\\') {
                Some(start) => message += &format!("{start}\n"),
                None => return Ok(Some(message + &line)),
            },
            Err(ReadlineError::Interrupted) => {
                message.clear();
                note("Ctrl-D or /exit leaves.");
            }
            Err(ReadlineError::Eof) => return Ok(Some(message).filter(|message| !message.is_empty())),
            Err(error) => return Err(error).context("cannot read the input"),
        }
    }
}

impl Chat {
    /// `None` where the line is no command.
    fn obey(&mut self, line: &str) -> Option<Result<()>> {
        match line {
            "/help" => note(HELP),
            "/clear" => (self.turns, self.images) = Default::default(),
            "/image" => note("/image needs the path of a file."),
            "/undo" | "/retry" => match self.turns.pop() {
                Some(turn) if line == "/retry" => return Some(self.answer(turn.images, turn.question)),
                Some(_) => {}
                None => note("There is no message yet."),
            },
            _ => {
                return line
                    .strip_prefix("/image ")
                    .map(|path| self.attach(path.trim().trim_matches(['\'', '"']).as_ref()));
            }
        }
        Some(Ok(()))
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        self.images.push(images::attach(path, &mut self.session.attachments())?.0);
        Ok(())
    }

    fn ask(&mut self, question: String) -> Result<()> {
        let images = std::mem::take(&mut self.images);
        self.answer(images, question)
    }

    fn answer(&mut self, images: Vec<Vec<u8>>, question: String) -> Result<()> {
        let mut turn = Turn { images, question, ..Turn::default() };
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        let (mut messages, mut images) = (Vec::from_iter(system), self.session.attachments());
        for earlier in &self.turns {
            messages.extend([earlier.message(&mut images)?, earlier.reply()]);
        }
        messages.push(turn.message(&mut images)?);
        let prompt = Conversation { images, ..self.template.conversation(messages) }.render(
            self.session.codec(),
            &self.dialect,
            false,
        )?;

        self.is_interrupted.store(false, Ordering::Relaxed);
        let (mut parser, mut printer) = (prompt.parser(), Printer::new());

        let answer = self.session.answer(prompt.complete(self.settings.request(&[])), |text| {
            turn.add(parser.push(text), &mut printer)?;
            if self.is_interrupted.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        _ = turn.add(parser.finish(), &mut printer);
        printer.finish().and_then(|()| writeln!(io::stdout()))?;

        note(format_args!("[{}]\n", summary(&answer, prompt.tokens.len(), self.session.context())));
        if answer.new_tokens > 0 {
            self.turns.push(turn);
        }
        Ok(())
    }
}

impl Turn {
    fn message(&self, images: &mut Attachments) -> Result<Value> {
        let stand_ins = self.images.iter().map(|file| images.attach(file)).collect::<Result<String, _>>()?;
        Ok(json!({"role": "user", "content": stand_ins + &self.question}))
    }

    fn reply(&self) -> Value {
        let mut reply = json!({"role": "assistant", "content": self.content});
        if !self.reasoning.is_empty() {
            reply["reasoning_content"] = self.reasoning.as_str().into();
        }
        reply
    }

    fn add(&mut self, parts: Vec<Part>, printer: &mut Printer) -> ControlFlow<()> {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    printer.print_aside(&text);
                    self.reasoning += &text;
                }
                Part::Content(text) => {
                    if self.content.is_empty() && !self.reasoning.is_empty() {
                        printer.print_aside("\n\n");
                    }
                    self.content += &text;
                    printer.print(&text)?;
                }
                // No tools are offered.
                Part::Call(_) | Part::Arguments(_) => {}
            }
        }
        ControlFlow::Continue(())
    }
}

fn summary(answer: &Answer, prompt_tokens: usize, context: u32) -> String {
    let Answer { cached_tokens, new_tokens, .. } = *answer;
    let mut parts = Vec::from_iter(match answer.ending {
        Ending::MaxTokens => Some("cut off by -n".into()),
        Ending::ContextFull => Some("the context is full; /clear starts a new conversation".into()),
        Ending::Interrupted => Some("stopped".to_owned()),
        _ => None,
    });
    if new_tokens > 0 {
        let computed = prompt_tokens - cached_tokens;
        let rate = computed as f64 / answer.prefill_time.as_secs_f64();
        parts.push(format!("prefill {computed} tokens ({cached_tokens} cached), {rate:.0} tokens/s"));
    }
    if new_tokens > 1 {
        let rate = (new_tokens - 1) as f64 / answer.decode_time.as_secs_f64();
        parts.push(format!("decode {} tokens, {rate:.1} tokens/s", new_tokens - 1));
    }
    parts.extend(crate::generate::acceptance(answer));
    parts.push(format!("context {} of {context}", (prompt_tokens + new_tokens).min(context as usize)));
    parts.join("; ")
}

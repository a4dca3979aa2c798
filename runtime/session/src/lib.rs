//! Text in and text out, over one sequence of a Sinter plan.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use sinter_session::{Message, Options, Session, Settings};
//!
//! let mut session = Session::open("model.plan", &Options::default())?;
//! let prompt = session.chat_prompt(&[Message::new("user", "What is the capital of France?")])?;
//! session.generate(&prompt, &Settings::default(), |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), sinter_session::Error>(())
//! ```
//!
//! For several sequences in a step, or for logits, use `sinter_runtime` itself.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;
use sinter_runtime::{Checkpoint, Engine, PageAllocator, Sequence, check_tokens};
pub use sinter_runtime::{Options, PublicKey};
use sinter_text::{
    ChatError, ChatRequest, Decoder, EncodeOptions, Sampler, StopMatcher, Tokenizer, UNSETTLED_TOKENS,
};
pub use sinter_text::{ChatTemplate, Codec, SamplerSettings};

/// A loaded plan with one sequence, whose cache lasts from one prompt to the next.
pub struct Session {
    engine: Engine,
    codec: Codec,
    pages: PageAllocator,
    sequence: Sequence,
    /// The tokens that the sequence holds.
    cached: Vec<u32>,
    /// The state shortly before the end of the latest prompt. A template may write the end of a prompt
    /// and the answer differently in the next turn, and sliding or recurrent state cannot be cut back.
    checkpoint: Checkpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

/// How one answer is written. The default samples as llama.cpp does, until an end token or a full context.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    pub sampling: SamplerSettings,
    pub max_tokens: Option<u32>,
    /// The text ends just before the first of these.
    pub stops: Vec<String>,
    /// Control tokens are spelled out in the text, and not left out.
    pub shows_control: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    pub text: String,
    pub ending: Ending,
    /// Tokens of the prompt that were still in the cache.
    pub cached_tokens: usize,
    /// Sampled tokens, an end token included.
    pub new_tokens: usize,
    /// Until the first token, and from there to the last.
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// An end token or a stop string.
    Stop,
    MaxTokens,
    ContextFull,
    /// The callback asked for it.
    Interrupted,
}

/// Each message is complete by itself. The session stays usable after any of them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Plan(#[from] sinter_runtime::PlanError),
    #[error(transparent)]
    Engine(#[from] sinter_runtime::Error),
    #[error(transparent)]
    Prompt(#[from] sinter_runtime::InputError),
    #[error(transparent)]
    Codec(#[from] sinter_text::CodecError),
    #[error(transparent)]
    Chat(#[from] ChatError),
    #[error(transparent)]
    Sampler(#[from] sinter_text::SamplerError),
    #[doc(hidden)]
    #[error("{0}")]
    Picker(String),
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

impl Session {
    /// Loads a plan, with the cache of one sequence. A plan holds machine code: open only plans that you
    /// would trust as programs.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let plan = options.open(path)?;
        let (codec, mut options) = (Codec::load(plan.text())?, options.clone());
        options.sequences = Some(1);
        Self::new(codec, Engine::load(&plan, &options)?)
    }

    /// As [`open`](Self::open), from the parts of one plan.
    pub fn new(codec: Codec, engine: Engine) -> Result<Self, Error> {
        Ok(Self {
            codec,
            pages: PageAllocator::for_engine(&engine),
            sequence: Sequence::new(),
            cached: Vec::new(),
            checkpoint: Checkpoint::new(&engine)?,
            engine,
        })
    }

    /// Most tokens in a prompt and its answer.
    pub fn context(&self) -> u32 {
        self.engine.limits().context
    }

    /// The tokenizer and the template, and their warnings.
    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    /// The tokens of a raw prompt. Control tokens in it are parsed.
    pub fn text_prompt(&self, text: &str) -> Vec<u32> {
        self.codec.tokenizer().encode(text, EncodeOptions::default())
    }

    /// The tokens that ask for the assistant's next turn. Control tokens in messages stay text.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let template = self.codec.template()?;
        let messages =
            messages.iter().map(|message| json!({"role": message.role, "content": message.content}));
        Ok(template.render(self.codec.tokenizer(), &ChatRequest::new(messages.collect()))?.tokens)
    }

    /// Continues a whole prompt. Whatever it shares with the last prompt and answer is not computed again.
    ///
    /// `on_text` is called after every step, with whole characters or with nothing, and can end the answer.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        settings: &Settings,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        self.generate_by(prompt, settings, |sampler, logits, _| Ok(sampler.sample(logits)?), on_text)
    }

    /// As [`generate`](Self::generate), with `pick` choosing each token.
    #[doc(hidden)]
    pub fn generate_by(
        &mut self,
        prompt: &[u32],
        settings: &Settings,
        mut pick: impl FnMut(&mut Sampler, &[f32], &Tokenizer) -> Result<u32, Error>,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let (limits, vocabulary) = (self.engine.limits(), self.engine.vocabulary());
        check_tokens(prompt, 0, limits.context, vocabulary)?;
        let mut sampler = Sampler::new(settings.sampling.clone(), vocabulary as usize)?;
        sampler.observe(prompt);
        let (mut decoder, mut stops) =
            (Decoder::new(settings.shows_control), StopMatcher::new(&settings.stops));
        let cached_tokens = self.keep_prefix_of(&prompt[..prompt.len() - 1])?;
        let saved_length =
            if self.engine.seats() > 0 { prompt.len().saturating_sub(UNSETTLED_TOKENS) } else { 0 };

        let started = Instant::now();
        let (mut text, mut new_tokens, mut prefill_time) = (String::new(), 0, None);
        let mut pending = prompt[cached_tokens..].to_vec();
        let ending = loop {
            if settings.max_tokens == Some(new_tokens) {
                break Ending::MaxTokens;
            } else if self.cached.len() + pending.len() > limits.context as usize {
                break Ending::ContextFull;
            }
            let known = text.len();
            let until_saved = saved_length.checked_sub(self.cached.len()).filter(|&tokens| tokens > 0);
            let step = until_saved.unwrap_or(usize::MAX).min(limits.step_tokens as usize);
            if pending.len() > step {
                self.sequence
                    .extend(&mut self.engine, &mut self.pages, &pending[..step])
                    .inspect_err(|_| self.forget())?;
                self.cached.extend(pending.drain(..step));
                if self.cached.len() == saved_length {
                    self.sequence.save(&mut self.engine, &mut self.checkpoint)?;
                }
            } else {
                let logits = match self.sequence.feed(&mut self.engine, &mut self.pages, &pending) {
                    Ok(logits) => logits,
                    Err(error) => {
                        self.forget();
                        return Err(error.into());
                    }
                };
                self.cached.append(&mut pending);
                let token = pick(&mut sampler, logits, self.codec.tokenizer())?;
                prefill_time.get_or_insert_with(|| started.elapsed());
                new_tokens += 1;
                if self.codec.tokenizer().is_end_of_generation(token) {
                    break Ending::Stop;
                }
                pending.push(token);
                text += stops.push(decoder.push(self.codec.tokenizer(), token));
            }
            if on_text(&text[known..]).is_break() {
                break Ending::Interrupted;
            } else if stops.matched().is_some() {
                break Ending::Stop;
            }
        };
        let rest = stops.push(decoder.finish()).to_owned() + stops.finish();
        if ending != Ending::Interrupted && !rest.is_empty() {
            text += &rest;
            let _ = on_text(&rest);
        }

        let elapsed = started.elapsed();
        let prefill_time = prefill_time.unwrap_or(elapsed);
        let (new_tokens, decode_time) = (new_tokens as usize, elapsed - prefill_time);
        Ok(Answer { text, ending, cached_tokens, new_tokens, prefill_time, decode_time })
    }

    fn keep_prefix_of(&mut self, tokens: &[u32]) -> Result<usize, Error> {
        let common = self.cached.iter().zip(tokens).take_while(|(cached, token)| cached == token).count();
        let common = common as u32;
        if self.checkpoint.len() > common {
            self.checkpoint.clear();
        }
        if self.sequence.kept_by_cut(&self.pages, common) < self.checkpoint.len() {
            self.sequence
                .restore(&mut self.engine, &mut self.pages, &self.checkpoint)
                .inspect_err(|_| self.forget())?;
        } else {
            self.sequence.truncate(&mut self.pages, common);
        }
        self.cached.truncate(self.sequence.len() as usize);
        Ok(self.cached.len())
    }

    /// A step that failed may have changed recurrent state all the same.
    fn forget(&mut self) {
        self.sequence.truncate(&mut self.pages, 0);
        self.cached.clear();
        self.checkpoint.clear();
    }
}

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
//! For several sequences in a step, or for logits, use `sinter_runtime` itself. `sinter_embedding` embeds and
//! reranks texts.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::json;
use sinter_generation::{Backend, Client, ControlTokens, Event, Finish, Request, Scheduler, Summary};
use sinter_image::{Attachments, Preparer};
use sinter_runtime::{Engine, InputError};
pub use sinter_runtime::{Options, PublicKey, SpecOptions, SpecType};
use sinter_text::{ChatError, ChatRequest, Draft, EncodeOptions, LongStart};
pub use sinter_text::{ChatTemplate, Codec, SamplerSettings};

/// A loaded plan with one sequence, whose KV cache lasts from one prompt to the next.
pub struct Session {
    engine: Engine,
    codec: Arc<Codec>,
    preparer: Option<Arc<Preparer>>,
    client: Client,
    /// It is never locked. The mutex only lets threads share a reference to a session.
    scheduler: Mutex<Scheduler>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
    /// PNG, JPEG, WebP or GIF files, which come before the content. Only [`Session::chat`] takes them.
    pub images: Vec<Vec<u8>>,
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
    /// Guesses of the plan's drafters that were verified, and those of them that became new tokens.
    pub drafts: usize,
    pub accepted_drafts: usize,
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
    /// An image is damaged or too large, or the plan takes none.
    #[error("{0}")]
    Image(String),
    #[doc(hidden)]
    #[error("{0}")]
    Other(String),
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), images: Vec::new() }
    }

    pub fn with_image(mut self, file: impl Into<Vec<u8>>) -> Self {
        self.images.push(file.into());
        self
    }
}

impl Session {
    /// Loads a plan, with the cache of one sequence. A plan holds machine code: open only plans that you
    /// would trust as programs.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let plan = options.open(path)?;
        if let Some(pooling) = plan.pooling() {
            return Err(InputError::NoLogits(pooling).into());
        }
        let (codec, mut options) = (Codec::load(plan.text())?, options.clone());
        options.sequences = Some(1);
        Self::new(codec, Engine::load(&plan, &options)?)
    }

    /// As [`open`](Self::open), from the parts of one plan.
    pub fn new(codec: Codec, mut engine: Engine) -> Result<Self, Error> {
        let codec = Arc::new(codec);
        let (client, inbox) = sinter_generation::channel(codec.clone());
        // A template may write the end of a prompt and the answer differently in the next turn, and sliding
        // or recurrent state cannot be cut back that far. One checkpoint keeps it from just before there.
        let settings = sinter_generation::Settings {
            slots: Some(1),
            checkpoints: 1,
            keeps_branches: false,
            statistics: Default::default(),
        };
        let scheduler = Mutex::new(Scheduler::new(&mut engine, inbox, settings)?);
        Ok(Self { preparer: engine.vision().map(Preparer::new), engine, codec, client, scheduler })
    }

    /// Most tokens in a prompt and its answer.
    pub fn context(&self) -> u32 {
        self.engine.bounds().longest_sequence()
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
        Ok(self.draft(messages, None)?.encode(self.codec.tokenizer()).tokens)
    }

    /// As [`text_prompt`](Self::text_prompt), for a caller that will run the tokens and not count them.
    #[doc(hidden)]
    pub fn checked_text_prompt(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.check_start(text).map(|()| self.text_prompt(text))
    }

    /// The same for [`chat_prompt`](Self::chat_prompt).
    #[doc(hidden)]
    pub fn checked_chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        Ok(self.checked_draft(messages, None)?.encode(self.codec.tokenizer()).tokens)
    }

    /// Writes the assistant's next turn, as [`generate`](Self::generate) would. Messages may have images.
    ///
    /// A prompt of a megabyte or more may be refused by its start, and the error then counts only those tokens.
    pub fn chat(
        &mut self,
        messages: &[Message],
        settings: &Settings,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let mut images = self.attachments();
        let draft = self.checked_draft(messages, Some(&mut images))?;
        let (tokens, images, _) = images.encode(&draft, self.codec.tokenizer());
        self.answer(Request { images, ..settings.request(&tokens) }, on_text)
    }

    /// Without `images` to take them, a message may have none.
    fn draft(&self, messages: &[Message], mut images: Option<&mut Attachments>) -> Result<Draft, Error> {
        let mut turns = Vec::new();
        for message in messages {
            let attach = |file: &Vec<u8>| match &mut images {
                Some(images) => images.attach(file).map_err(|error| Error::Image(error.to_string())),
                None => Err(Error::Image("tokens cannot hold images; use Session::chat".into())),
            };
            let stand_ins: String = message.images.iter().map(attach).collect::<Result<_, _>>()?;
            turns.push(json!({"role": message.role, "content": stand_ins + &message.content}));
        }
        let (template, request) = (self.codec.template()?, ChatRequest::new(turns));
        Ok(template.draft(self.codec.tokenizer(), &request, &Default::default())?)
    }

    /// A template may leave out earlier messages or their reasoning, so only the question is judged before it runs.
    fn checked_draft(&self, messages: &[Message], images: Option<&mut Attachments>) -> Result<Draft, Error> {
        if let Some(question) = messages.last().filter(|last| last.role == "user") {
            self.check_start(&question.content)?;
        }
        let draft = self.draft(messages, images)?;
        self.check_start(&draft.text()).map(|()| draft)
    }

    fn check_start(&self, text: &str) -> Result<(), Error> {
        let context = self.context();
        match self.codec.tokenizer().long_start(text, context) {
            Some(LongStart { tokens, .. }) => {
                Err(InputError::Context { tokens: tokens as u64, context }.into())
            }
            None => Ok(()),
        }
    }

    /// For the images of one prompt.
    #[doc(hidden)]
    pub fn attachments(&self) -> Attachments {
        Attachments::new(self.preparer.clone(), self.context())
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
        self.answer(settings.request(prompt), on_text)
    }

    /// As [`generate`](Self::generate), for any request of the generation core.
    #[doc(hidden)]
    pub fn answer(
        &mut self,
        mut request: Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        if request.prompt.len() == self.context() as usize {
            return Ok(Answer::new(String::new(), Ending::ContextFull, Summary::default()));
        }
        request.sampling.suppress_tokens(self.codec(), self.engine.vocabulary());
        let mut stream = self.client.submit(request, self.engine.bounds())?;
        let scheduler = self.scheduler.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut text = String::new();
        loop {
            let has_run = scheduler.step(&mut self.engine)?;
            let (known, mut finish) = (text.len(), None);
            while finish.is_none()
                && let Some(event) = stream.try_event()
            {
                match event {
                    Event::Text { text: more, .. } => text += &more,
                    Event::Finished(reason, _) => finish = Some(reason),
                    Event::Failed(error) => return Err(error.into()),
                }
            }
            let has_news = text.len() > known || (has_run && finish != Some(Finish::Stop));
            let ending = match finish {
                _ if has_news && on_text(&text[known..]).is_break() => Ending::Interrupted,
                Some(Finish::Stop) => Ending::Stop,
                Some(Finish::MaxTokens) => Ending::MaxTokens,
                Some(Finish::ContextFull) => Ending::ContextFull,
                None if has_run => continue,
                None => {
                    scheduler.wait();
                    continue;
                }
            };
            return Ok(Answer::new(text, ending, stream.summary()));
        }
    }
}

impl Settings {
    #[doc(hidden)]
    pub fn request(&self, prompt: &[u32]) -> Request {
        Request {
            max_tokens: self.max_tokens,
            stops: self.stops.clone(),
            shown: if self.shows_control { ControlTokens::All } else { ControlTokens::None },
            ..Request::new(prompt, self.sampling.clone())
        }
    }
}

impl Answer {
    fn new(text: String, ending: Ending, summary: Summary) -> Self {
        let Summary { cached_tokens, new_tokens, drafts, accepted_drafts, prefill_time, decode_time, .. } =
            summary;
        Self { text, ending, cached_tokens, new_tokens, drafts, accepted_drafts, prefill_time, decode_time }
    }
}

#[doc(hidden)]
impl From<sinter_generation::Error> for Error {
    fn from(error: sinter_generation::Error) -> Self {
        use sinter_generation::Error::{Context, Engine, Grammar, Image, NotFinite, Pool, Prompt, Sampler};
        match error {
            Context { tokens, context } | Pool { tokens, pool: context } => {
                Self::Prompt(InputError::Context { tokens: tokens as u64, context })
            }
            Image { .. } => Self::Image(error.to_string()),
            Prompt(error) => Self::Prompt(error),
            Sampler(error) => Self::Sampler(error),
            NotFinite { position } => Self::Engine(sinter_runtime::Error::NotFinite { span: 0, position }),
            Grammar(message) | Engine(message) => Self::Other(message),
        }
    }
}

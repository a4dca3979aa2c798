//! The C interface. `include/sinter.h` states the contract of each item.

#![expect(clippy::missing_safety_doc, reason = "the header says what each pointer must be")]

mod embedder;

use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sinter_session::{Ending, Message, Options, PublicKey, SamplerSettings, Session, Settings};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type TextCallback = unsafe extern "C" fn(*const c_char, usize, *mut c_void) -> c_int;
/// Room for later fields, since programs that are already built fix the size of each struct.
type Reserved = [u64; 8];

const FAILED: c_int = -1;

#[repr(C)]
pub struct COptions {
    threads: u32,
    context: u32,
    gguf: *const c_char,
    trust: *const c_char,
    reserved: Reserved,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CSettings {
    seed: i64,
    max_tokens: i32,
    top_k: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    reserved: Reserved,
}

#[repr(C)]
pub struct CMessage {
    role: *const c_char,
    content: *const c_char,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_open(
    plan: *const c_char,
    options: Option<&COptions>,
) -> Option<Box<Session>> {
    reporting_errors(|| {
        // SAFETY: the caller passes strings.
        let (plan, options) = unsafe { read_options(plan, options) }?;
        Ok(Box::new(Session::open(plan, &options)?))
    })
}

/// # Safety
/// As for [`text`], for `plan` and each path of `options`.
unsafe fn read_options<'a>(plan: *const c_char, options: Option<&COptions>) -> Result<(&'a OsStr, Options)> {
    let COptions { threads, context, gguf, trust, reserved } = *options.unwrap_or(&COptions {
        threads: 0,
        context: 0,
        gguf: std::ptr::null(),
        trust: std::ptr::null(),
        reserved: [0; 8],
    });
    require_unused(reserved)?;
    // SAFETY: the caller passes strings.
    let [plan, gguf, trust] = [plan, gguf, trust].map(|pointer| unsafe { path(pointer) });
    let plan = plan.ok_or("the plan is NULL")?;
    let options = Options {
        threads: (threads > 0).then_some(threads),
        context: (context > 0).then_some(context),
        gguf: gguf.map(Into::into),
        trust: trust.map(PublicKey::read).transpose()?.unwrap_or_default(),
        ..Options::default()
    };
    Ok((plan, options))
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_close(session: Option<Box<Session>>) {
    drop(session);
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_default_settings() -> CSettings {
    let SamplerSettings { top_k, temperature, top_p, min_p, repeat_penalty, .. } = SamplerSettings::default();
    CSettings {
        seed: -1,
        max_tokens: -1,
        top_k: top_k as u32,
        temperature,
        top_p,
        min_p,
        repeat_penalty,
        reserved: [0; 8],
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_complete(
    session: Option<&mut Session>,
    prompt: *const c_char,
    settings: Option<&CSettings>,
    on_text: Option<TextCallback>,
    user: *mut c_void,
) -> c_int {
    // SAFETY: the caller passes a string, and a callback that takes `user`.
    unsafe {
        generate(
            session,
            |session| Ok(session.checked_text_prompt(text(prompt, "the prompt")?)?),
            settings,
            on_text,
            user,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_chat(
    session: Option<&mut Session>,
    messages: *const CMessage,
    count: usize,
    settings: Option<&CSettings>,
    on_text: Option<TextCallback>,
    user: *mut c_void,
) -> c_int {
    let prompt = |session: &Session| {
        if messages.is_null() || count == 0 {
            return Err("there are no messages".into());
        }
        let read = |index| {
            // SAFETY: the caller passes `count` messages, each of two strings.
            unsafe {
                let CMessage { role, content } = *messages.add(index);
                Ok(Message::new(text(role, "a message's role")?, text(content, "a message's content")?))
            }
        };
        Ok(session.checked_chat_prompt(&(0..count).map(read).collect::<Result<Vec<_>>>()?)?)
    };
    // SAFETY: the caller passes a callback that takes `user`.
    unsafe { generate(session, prompt, settings, on_text, user) }
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// # Safety
/// `on_text` must be sound to call with a text and `user`.
unsafe fn generate(
    session: Option<&mut Session>,
    prompt: impl FnOnce(&Session) -> Result<Vec<u32>>,
    settings: Option<&CSettings>,
    on_text: Option<TextCallback>,
    user: *mut c_void,
) -> c_int {
    let ending = reporting_errors(|| {
        let (session, on_text) =
            (session.ok_or("the session is NULL")?, on_text.ok_or("the callback is NULL")?);
        let settings = settings.copied().unwrap_or_else(|| sinter_default_settings());
        require_unused(settings.reserved)?;
        let answer = session.generate(&prompt(session)?, &settings.into(), |text| {
            let terminated = format!("{text}\0");
            // SAFETY: the text outlives the call, and the caller vouches for the rest.
            match unsafe { on_text(terminated.as_ptr().cast(), text.len(), user) } {
                0 => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            }
        })?;
        Ok(answer.ending)
    });
    ending.map_or(FAILED, |ending| match ending {
        Ending::MaxTokens => 1,
        Ending::ContextFull => 2,
        Ending::Interrupted => 3,
        _ => 0,
    })
}

impl From<CSettings> for Settings {
    fn from(settings: CSettings) -> Self {
        let CSettings { seed, max_tokens, top_k, temperature, top_p, min_p, repeat_penalty, .. } = settings;
        let mut result = Self::default();
        let sampling = &mut result.sampling;
        (sampling.seed, sampling.top_k) = (seed.try_into().ok(), top_k as usize);
        (sampling.temperature, sampling.repeat_penalty) = (temperature, repeat_penalty);
        (sampling.top_p, sampling.min_p) = (top_p, min_p);
        result.max_tokens = max_tokens.try_into().ok();
        result
    }
}

/// # Safety
/// `pointer` must be null, or a string that lasts for `'a`.
unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    if pointer.is_null() {
        return Err(format!("{what} is NULL").into());
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| format!("{what} is not UTF-8").into())
}

/// # Safety
/// As for [`text`].
unsafe fn path<'a>(pointer: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes()))
}

fn require_unused(reserved: Reserved) -> Result<()> {
    if reserved == [0; 8] { Ok(()) } else { Err("reserved must be zero, or needs a later release".into()) }
}

/// A panic must not unwind into C.
fn reporting_errors<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    let result =
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("Sinter met a bug of its own".into()));
    let remember = |error: Box<dyn Error>| {
        LAST_ERROR.set(CString::new(error.to_string().replace('\0', " ")).unwrap_or_default());
    };
    result.map_err(remember).ok()
}

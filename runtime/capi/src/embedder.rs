//! Embedding and reranking from C.

use std::ffi::{c_char, c_int};

use sinter_embedding::{Embedder, Settings};

use crate::{COptions, FAILED, Result, read_options, reporting_errors, text};

const TRUNCATE: u32 = 1;
const UNNORMALIZED: u32 = 2;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_embedder_open(
    plan: *const c_char,
    options: Option<&COptions>,
) -> Option<Box<Embedder>> {
    reporting_errors(|| {
        // SAFETY: the caller passes strings.
        let (plan, options) = unsafe { read_options(plan, options) }?;
        Ok(Box::new(Embedder::open(plan, &options)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_embedder_close(embedder: Option<Box<Embedder>>) {
    drop(embedder);
}

#[unsafe(no_mangle)]
pub extern "C" fn sinter_embedder_dimensions(embedder: Option<&Embedder>) -> usize {
    embedder.map_or(0, Embedder::dimensions)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_embed(
    embedder: Option<&mut Embedder>,
    texts: *const *const c_char,
    count: usize,
    flags: u32,
    dimensions: usize,
    vectors: *mut f32,
) -> c_int {
    let outcome = reporting_errors(|| {
        let (embedder, mut settings) = (embedder.ok_or("the embedder is NULL")?, settings(flags)?);
        settings.dimensions = Some(dimensions);
        // SAFETY: the caller passes `count` strings, and room for `dimensions` floats for each.
        unsafe { deliver(vectors, || Ok(embedder.embed(&list(texts, count)?, &settings)?.concat())) }
    });
    outcome.map_or(FAILED, |()| 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sinter_rerank(
    embedder: Option<&mut Embedder>,
    query: *const c_char,
    documents: *const *const c_char,
    count: usize,
    flags: u32,
    scores: *mut f32,
) -> c_int {
    let outcome = reporting_errors(|| {
        let (embedder, settings) = (embedder.ok_or("the embedder is NULL")?, settings(flags)?);
        // SAFETY: the caller passes a string, `count` more, and room for a float for each of those.
        unsafe {
            deliver(scores, || {
                Ok(embedder.rerank(text(query, "the query")?, &list(documents, count)?, &settings)?)
            })
        }
    });
    outcome.map_or(FAILED, |()| 0)
}

fn settings(flags: u32) -> Result<Settings> {
    if flags & !(TRUNCATE | UNNORMALIZED) != 0 {
        return Err("a flag is unknown, or needs a later release".into());
    }
    let mut settings = Settings::default();
    (settings.truncate, settings.unnormalized) = (flags & TRUNCATE != 0, flags & UNNORMALIZED != 0);
    Ok(settings)
}

/// # Safety
/// `texts` must be null, or `count` pointers that each suit [`text`].
unsafe fn list<'a>(texts: *const *const c_char, count: usize) -> Result<Vec<&'a str>> {
    if texts.is_null() {
        return Err("the list of texts is NULL".into());
    }
    // SAFETY: the caller vouches for it.
    (0..count)
        .map(|index| unsafe { text(*texts.add(index), &format!("the text at index {index}")) })
        .collect()
}

/// # Safety
/// `to` must be null, or have room for what `compute` gives.
unsafe fn deliver(to: *mut f32, compute: impl FnOnce() -> Result<Vec<f32>>) -> Result<()> {
    if to.is_null() {
        return Err("the place for the results is NULL".into());
    }
    let numbers = compute()?;
    // SAFETY: the caller vouches for it.
    unsafe { to.copy_from_nonoverlapping(numbers.as_ptr(), numbers.len()) };
    Ok(())
}

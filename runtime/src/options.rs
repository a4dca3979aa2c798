use std::path::PathBuf;

use sinter_plan::Limits;

use crate::{Error, Result, default_threads};

pub const MAX_THREADS: u32 = 1024;

/// Choices made when a plan is loaded. None of them changes the logits.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Threads that run host code, the caller included. The default is [`default_threads`].
    pub threads: Option<u32>,
    /// The GGUF, or any shard of it, for a plan with external weights. The default is the name
    /// recorded in the plan, in the plan's folder.
    pub gguf: Option<PathBuf>,
    /// Most tokens in a sequence, up to the plan's.
    pub context: Option<u32>,
    /// Most sequences at once, up to the plan's.
    pub sequences: Option<u32>,
    /// Read the host's weights into private memory instead of mapping the plan.
    pub copy_weights: bool,
    /// Keep the host's weights from being paged out.
    pub lock_weights: bool,
    /// Have simulated GPUs also report races and reads of unwritten memory. Slower.
    pub strict_simulation: bool,
}

impl Options {
    /// The limits that a plan with these limits has under these options.
    pub fn limits(&self, plan: Limits) -> Result<Limits> {
        Ok(Limits {
            context: at_most("this plan's context (-c)", self.context, plan.context)?,
            sequences: at_most("this plan's number of sequences (-np)", self.sequences, plan.sequences)?,
            ..plan
        })
    }

    pub(crate) fn thread_count(&self) -> Result<u32> {
        at_most("the number of threads", self.threads.or_else(|| Some(default_threads())), MAX_THREADS)
    }
}

fn at_most(what: &'static str, asked: Option<u32>, most: u32) -> Result<u32> {
    match asked.unwrap_or(most) {
        asked if (1..=most).contains(&asked) => Ok(asked),
        asked => Err(Error::Option { what, asked: asked.into(), most: most.into() }),
    }
}

//! Keeps open requests within the memory that the compile report states for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Bytes;
use axum::http::StatusCode;
use sinter_generation::COMPILER_STACK_BYTES;
use sinter_plan::serving::{self, PREPARING_REQUEST_BYTES};
use sinter_plan::{Capacity, Limits, PlanFile};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, ApiResult};
use crate::{Config, Error};

/// Threads that render templates, tokenize and compile schemas.
pub const PREPARING_THREADS: usize = 4;
const STACK_BYTES: usize = PREPARING_THREADS * COMPILER_STACK_BYTES;
/// Permits are counted in these.
const UNIT_BYTES: usize = 1024;
/// What parsing, rendering and tokenizing take at most, for each byte of a body and each JSON value in it.
const PREPARING_BYTES_PER_BYTE: usize = 20;
const PREPARING_BYTES_PER_VALUE: usize = 1024;

/// Separate pools, so that a request never waits for what another waiting request holds.
pub struct Memory {
    held: Pool,
    preparing: Pool,
    grammars: Pool,
}

struct Pool {
    free: Arc<Semaphore>,
    units: AtomicUsize,
}

/// The memory of one request's body, or later of its prompts and its unsent reply.
pub struct Share {
    permit: OwnedSemaphorePermit,
    bytes: usize,
}

/// The memory of one preparation.
pub struct Room(OwnedSemaphorePermit);

impl Memory {
    /// `plans` has the limits of each.
    pub fn new(plans: &[Limits], config: &Config) -> Self {
        let memory = Self { held: Pool::empty(), preparing: Pool::empty(), grammars: Pool::empty() };
        memory.grow_for(plans, config);
        memory
    }

    /// The pools never shrink, since requests of earlier plans may still use them.
    pub fn grow_for(&self, plans: &[Limits], config: &Config) {
        let held = plans.iter().map(|&limits| serving::held_request_bytes(limits, config.max_body_bytes));
        self.held.grow_to(held.fold(0, usize::saturating_add));
        self.grammars.grow_to(plans.iter().copied().map(serving::grammar_bytes).sum());
        self.preparing.grow_to(PREPARING_REQUEST_BYTES);
    }

    pub fn share(&self) -> Share {
        Share {
            permit: self.held.free.clone().try_acquire_many_owned(0).expect("it is never closed"),
            bytes: 0,
        }
    }

    /// Waits, in order of arrival, until a grammar can be compiled. A request without one does not wait.
    pub async fn room_for_grammar(&self, bytes: usize) -> OwnedSemaphorePermit {
        self.grammars.take(bytes).await
    }

    /// Waits until a body can be prepared. The largest ones are prepared alone.
    pub async fn room_to_prepare(&self, body: &[u8]) -> Room {
        // Those inside strings count too, since the arguments of calls are parsed in turn.
        let values = body.iter().filter(|byte| matches!(byte, b'[' | b'{' | b',')).count();
        let needed = body.len() * PREPARING_BYTES_PER_BYTE + values * PREPARING_BYTES_PER_VALUE;
        Room(self.preparing.take(needed).await)
    }
}

impl Pool {
    fn empty() -> Self {
        Self { free: Arc::new(Semaphore::new(0)), units: AtomicUsize::new(0) }
    }

    fn grow_to(&self, bytes: usize) {
        let units = (bytes / UNIT_BYTES).min(u32::MAX as usize);
        self.free.add_permits(units.saturating_sub(self.units.fetch_max(units, Ordering::Relaxed)));
    }

    /// Waits for that much, or for the whole pool if that is less.
    async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        let units = (bytes / UNIT_BYTES).min(self.units.load(Ordering::Relaxed));
        self.free.clone().acquire_many_owned(units as u32).await.expect("it is never closed")
    }
}

/// Refuses early what a server would refuse once these plans are loaded, since loading a tokenizer cannot
/// survive a lack of memory.
pub fn check_memory(plans: &[(&PlanFile, Capacity)], config: &Config) -> Result<(), Error> {
    let served = |plan: &PlanFile, capacity| serving::served(capacity, plan.pooling().is_some());
    let limits: Vec<Limits> = plans.iter().map(|&(plan, capacity)| served(plan, capacity).limits).collect();
    let (mut needed, mut loaded_bytes) = (request_bytes(&limits, config), 0);
    for &(plan, capacity) in plans {
        let (devices, limits) = (&plan.manifest().devices, served(plan, capacity).limits);
        let state = devices.iter().flat_map(|device| &device.caches).map(|cache| cache.checkpoint_bytes());
        let state = state.fold(0, u64::saturating_add);
        let checkpoints = config.checkpoint_count(limits.sequences.min(limits.step_tokens), state);
        let parts = devices[0].caches.iter().map(|cache| cache.bytes(capacity));
        needed = parts
            .chain([devices[0].scratch_bytes, state.saturating_mul(checkpoints)])
            .fold(needed, u64::saturating_add);
        needed = needed.saturating_add(if plan.takes_images() { serving::IMAGE_BYTES as u64 } else { 0 });
        loaded_bytes += serving::runner_bytes(served(plan, capacity), plan.vocabulary(), 0)
            - request_bytes(&[limits], &Config::default());
    }
    check_free(needed, STACK_BYTES + loaded_bytes as usize)
}

/// Refuses to serve where the requests for plans with these limits could not have their memory.
pub fn check_for_requests(plans: &[Limits], config: &Config) -> Result<(), Error> {
    check_free(request_bytes(plans, config), STACK_BYTES)
}

/// All plans share the pool for preparation.
fn request_bytes(plans: &[Limits], config: &Config) -> u64 {
    let shared = PREPARING_REQUEST_BYTES as u64;
    let each =
        plans.iter().map(|&limits| serving::request_bytes(limits, config.max_body_bytes, config.max_queue));
    each.fold(shared, |sum, bytes| sum.saturating_add(bytes - shared))
}

/// Refuses to serve where `needed` more bytes could not be had. `reserved_bytes`, such as stacks, are hardly
/// touched, so only a limit on the process's address space or data counts them.
fn check_free(needed: u64, reserved_bytes: usize) -> Result<(), Error> {
    if let Some(free) = sinter_runtime::free_bytes().filter(|&free| free < needed) {
        return Err(Error::Memory { needed, cause: format!("only {} MiB are free", free >> 20) });
    }
    let mut trial = Vec::<u8>::new();
    let reserved = trial.try_reserve_exact((needed as usize).saturating_add(reserved_bytes));
    std::hint::black_box(trial);
    reserved
        .map_err(|_| Error::Memory { needed, cause: "a limit of this process (ulimit) leaves less".into() })
}

impl Drop for Room {
    /// glibc would keep what each thread has freed for that thread alone.
    fn drop(&mut self) {
        if self.0.num_permits() * UNIT_BYTES > PREPARING_REQUEST_BYTES / 16 {
            #[cfg(target_env = "gnu")]
            // SAFETY: it touches only memory that is free.
            unsafe {
                libc::malloc_trim(0);
            }
        }
    }
}

impl Share {
    pub fn grow(&mut self, bytes: usize) -> ApiResult<()> {
        self.bytes += bytes;
        let missing = self.bytes.div_ceil(UNIT_BYTES) - self.permit.num_permits();
        let more = self.permit.semaphore().clone().try_acquire_many_owned(missing as u32).map_err(|_| {
            let message = "the memory for open requests is full; try again, or stream a long reply";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("memory_full")
        })?;
        self.permit.merge(more);
        Ok(())
    }

    /// Keeps the share for as long as the connection keeps this text.
    pub fn until_sent(self, text: String) -> Bytes {
        struct Unsent {
            text: String,
            _share: Share,
        }
        impl AsRef<[u8]> for Unsent {
            fn as_ref(&self) -> &[u8] {
                self.text.as_bytes()
            }
        }
        Bytes::from_owner(Unsent { text, _share: self })
    }
}

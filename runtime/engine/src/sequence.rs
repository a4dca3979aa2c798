//! Bookkeeping of KV cache pages and positions, above the engine.

use sinter_plan::PAGE_POSITIONS;

use crate::inputs::check_tokens;
use crate::state::SlottedState;
use crate::{Checkpoint, Engine, InputError, Logits, Result, Span};

/// Hands out an engine's KV cache pages and state slots, and counts the holders of each page so that
/// prefixes can be shared.
#[derive(Clone, Debug)]
pub struct PageAllocator {
    free: Vec<u32>,
    holders: Vec<u32>,
    state_slots: u32,
    free_state_slots: Vec<u32>,
    slotted: SlottedState,
}

impl PageAllocator {
    pub fn for_engine(engine: &Engine) -> Self {
        let (state_slots, slotted) = (engine.seats(), engine.slotted_state().clone());
        Self {
            state_slots,
            free_state_slots: (0..state_slots).rev().collect(),
            slotted,
            ..Self::new(engine.pages())
        }
    }

    /// Pages alone, which suits only an engine without state slots.
    pub fn new(pages: u32) -> Self {
        let (free, holders) = ((0..pages).rev().collect(), vec![0; pages as usize]);
        Self { free, holders, state_slots: 0, free_state_slots: Vec::new(), slotted: SlottedState::default() }
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.free.pop()?;
        self.holders[page as usize] = 1;
        Some(page)
    }

    /// Adds a holder to an allocated page.
    pub fn share(&mut self, page: u32) {
        assert!(self.holders[page as usize] > 0, "page {page} is not allocated");
        self.holders[page as usize] += 1;
    }

    pub fn is_shared(&self, page: u32) -> bool {
        self.holders[page as usize] > 1
    }

    /// Removes a holder. The page is free when it has none.
    pub fn release(&mut self, page: u32) {
        assert!(self.holders[page as usize] > 0, "page {page} is not allocated");
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }

    fn take_state_slot(&mut self) -> Result<Option<u32>, InputError> {
        match self.free_state_slots.pop() {
            None if self.state_slots > 0 => Err(InputError::Seat { seats: self.state_slots as usize }),
            slot => Ok(slot),
        }
    }
}

/// The pages and the state slot of one sequence, and how many of its positions they hold.
///
/// [`feed`](Self::feed) runs it alone. To run several in one step, call [`reserve`](Self::reserve)
/// and [`span`](Self::span) on each, then [`Engine::step`], then [`advance`](Self::advance).
/// Dropping a sequence does not free its pages: [`truncate`](Self::truncate) it to zero first.
#[derive(Debug, Default)]
pub struct Sequence {
    pages: Vec<u32>,
    length: u32,
    state_slot: Option<u32>,
    /// The length at which the state slot was last filled from a checkpoint, and the greatest since.
    restored: u32,
    peak: u32,
}

impl Sequence {
    pub fn new() -> Self {
        Self::default()
    }

    /// Positions in the cache.
    pub fn len(&self) -> u32 {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Appends tokens, in as many steps as they need, and returns the last one's logits.
    pub fn feed<'engine>(
        &mut self,
        engine: &'engine mut Engine,
        allocator: &mut PageAllocator,
        tokens: &[u32],
    ) -> Result<&'engine [f32]> {
        Ok(self.run(engine, allocator, tokens, 1)?.into_row(0))
    }

    /// As [`feed`](Self::feed), without computing logits.
    pub fn extend(
        &mut self,
        engine: &mut Engine,
        allocator: &mut PageAllocator,
        tokens: &[u32],
    ) -> Result<()> {
        self.run(engine, allocator, tokens, 0).map(drop)
    }

    /// Takes a state slot and the pages for `tokens` more positions: all of them, or none.
    pub fn reserve(&mut self, allocator: &mut PageAllocator, tokens: u32) -> Result<(), InputError> {
        let pages = (self.length as usize + tokens as usize).div_ceil(PAGE_POSITIONS as usize);
        let (needed, free) = (pages.saturating_sub(self.pages.len()), allocator.free_pages());
        if needed > free {
            return Err(InputError::CacheFull { needed, free });
        }
        if self.state_slot.is_none() {
            self.state_slot = allocator.take_state_slot()?;
        }
        self.pages.extend((0..needed).filter_map(|_| allocator.allocate()));
        Ok(())
    }

    /// The span that appends `tokens`, with logits for the last `outputs` of them.
    pub fn span<'a>(&'a self, tokens: &'a [u32], outputs: u32) -> Span<'a> {
        Span { tokens, position: self.length, pages: &self.pages, seat: self.state_slot, outputs }
    }

    /// Records that a step has appended this many tokens.
    pub fn advance(&mut self, tokens: u32) {
        self.length += tokens;
        self.peak = self.peak.max(self.length);
    }

    /// What [`truncate`](Self::truncate) would keep of `length` positions.
    ///
    /// A cut inside a shared page moves back to the start of that page, since its other holders
    /// still read the rest. A sliding window can go back by about one step and recurrent state not
    /// at all: a deeper cut keeps nothing.
    pub fn kept_by_cut(&self, allocator: &PageAllocator, length: u32) -> u32 {
        let length = self.kept_in_pages(allocator, length);
        if self.state_slot.is_none()
            || (length >= self.restored && allocator.slotted.still_holds(length, self.peak))
        {
            length
        } else {
            0
        }
    }

    /// Keeps at most `length` positions and frees the pages past them. An empty sequence has no state slot.
    pub fn truncate(&mut self, allocator: &mut PageAllocator, length: u32) {
        self.cut_pages(allocator, self.kept_by_cut(allocator, length));
    }

    /// A new sequence that shares the whole pages among this one's first `length` positions. State slots
    /// cannot be shared, so with them it is empty: see [`fork_at`](Self::fork_at).
    pub fn fork(&self, allocator: &mut PageAllocator, length: u32) -> Self {
        self.share_pages(allocator, if self.state_slot.is_some() { 0 } else { length })
    }

    /// Copies the state at the present length into `checkpoint`.
    pub fn save(&self, engine: &mut Engine, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.save(engine, self.state_slot, self.length)
    }

    /// Goes back to a checkpoint of this sequence's own first tokens. It ends up empty if it is
    /// shorter than the checkpoint, or if that ends inside a shared page.
    pub fn restore(
        &mut self,
        engine: &mut Engine,
        allocator: &mut PageAllocator,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        let length = checkpoint.len();
        self.cut_pages(allocator, if self.kept_in_pages(allocator, length) == length { length } else { 0 });
        (self.restored, self.peak) = (self.length, self.length);
        checkpoint.load(engine, self.state_slot).inspect_err(|_| self.cut_pages(allocator, 0))
    }

    /// A new sequence that goes on from a checkpoint of this one's first tokens, and shares their
    /// pages. It is empty unless the checkpoint ends with a page.
    pub fn fork_at(
        &self,
        engine: &mut Engine,
        allocator: &mut PageAllocator,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let state_slot = allocator.take_state_slot()?;
        let mut fork = Self { state_slot, ..self.share_pages(allocator, checkpoint.len()) };
        fork.restore(engine, allocator, checkpoint).map(|()| fork)
    }

    fn kept_in_pages(&self, allocator: &PageAllocator, length: u32) -> u32 {
        let length = self.length.min(length);
        let page = self.pages.get((length / PAGE_POSITIONS) as usize);
        if page.is_some_and(|&page| allocator.is_shared(page)) {
            length - length % PAGE_POSITIONS
        } else {
            length
        }
    }

    fn cut_pages(&mut self, allocator: &mut PageAllocator, length: u32) {
        self.length = length;
        for page in self.pages.drain(length.div_ceil(PAGE_POSITIONS) as usize..).rev() {
            allocator.release(page);
        }
        if length == 0 {
            allocator.free_state_slots.extend(self.state_slot.take());
            (self.restored, self.peak) = (0, 0);
        }
    }

    fn share_pages(&self, allocator: &mut PageAllocator, length: u32) -> Self {
        let pages = &self.pages[..(self.length.min(length) / PAGE_POSITIONS) as usize];
        pages.iter().for_each(|&page| allocator.share(page));
        Self { pages: pages.to_vec(), length: pages.len() as u32 * PAGE_POSITIONS, ..Self::default() }
    }

    fn run<'engine>(
        &mut self,
        engine: &'engine mut Engine,
        allocator: &mut PageAllocator,
        tokens: &[u32],
        outputs: u32,
    ) -> Result<Logits<'engine>> {
        let limits = engine.limits();
        check_tokens(tokens, self.length, limits.context, engine.vocabulary())?;
        self.reserve(allocator, tokens.len() as u32)?;
        let step_tokens = limits.step_tokens as usize;
        let (earlier, last) = tokens.split_at((tokens.len() - 1) / step_tokens * step_tokens);
        for tokens in earlier.chunks(step_tokens) {
            engine.step(&[self.span(tokens, 0)])?;
            self.advance(tokens.len() as u32);
        }
        let logits = engine.step(&[self.span(last, outputs)])?;
        self.advance(last.len() as u32);
        Ok(logits)
    }
}

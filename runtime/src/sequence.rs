//! Bookkeeping of cache pages and positions, above the engine.

use sinter_plan::PAGE_POSITIONS;

use crate::inputs::check_tokens;
use crate::{Engine, InputError, Logits, Result, Span};

/// Hands out an engine's cache pages, and counts the holders of each so that prefixes can be shared.
#[derive(Clone, Debug)]
pub struct PageAllocator {
    free: Vec<u32>,
    holders: Vec<u32>,
}

impl PageAllocator {
    /// `pages` is [`Engine::pages`].
    pub fn new(pages: u32) -> Self {
        Self { free: (0..pages).rev().collect(), holders: vec![0; pages as usize] }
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
}

/// The pages of one sequence, and how many of its positions they hold.
///
/// [`feed`](Self::feed) runs it alone. To run several in one step, call [`reserve`](Self::reserve)
/// and [`span`](Self::span) on each, then [`Engine::step`], then [`advance`](Self::advance).
/// Dropping a sequence does not free its pages: [`truncate`](Self::truncate) it to zero first.
#[derive(Debug, Default)]
pub struct Sequence {
    pages: Vec<u32>,
    length: u32,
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

    /// Takes the pages for `tokens` more positions: all of them, or none.
    pub fn reserve(&mut self, allocator: &mut PageAllocator, tokens: u32) -> Result<(), InputError> {
        let pages = (self.length as usize + tokens as usize).div_ceil(PAGE_POSITIONS as usize);
        let (needed, free) = (pages.saturating_sub(self.pages.len()), allocator.free_pages());
        if needed > free {
            return Err(InputError::CacheFull { needed, free });
        }
        self.pages.extend((0..needed).filter_map(|_| allocator.allocate()));
        Ok(())
    }

    /// The span that appends `tokens`, with logits for the last `outputs` of them.
    pub fn span<'a>(&'a self, tokens: &'a [u32], outputs: u32) -> Span<'a> {
        Span { tokens, position: self.length, pages: &self.pages, outputs }
    }

    /// Records that a step has appended this many tokens.
    pub fn advance(&mut self, tokens: u32) {
        self.length += tokens;
    }

    /// Keeps at most `length` positions and frees the pages past them. A cut inside a shared page
    /// moves back to the start of that page, since its other holders still read the rest.
    pub fn truncate(&mut self, allocator: &mut PageAllocator, length: u32) {
        self.length = self.length.min(length);
        if self
            .pages
            .get((self.length / PAGE_POSITIONS) as usize)
            .is_some_and(|&page| allocator.is_shared(page))
        {
            self.length -= self.length % PAGE_POSITIONS;
        }
        for page in self.pages.drain(self.length.div_ceil(PAGE_POSITIONS) as usize..).rev() {
            allocator.release(page);
        }
    }

    /// A new sequence that shares the whole pages among this one's first `length` positions.
    pub fn fork(&self, allocator: &mut PageAllocator, length: u32) -> Self {
        let pages = &self.pages[..(self.length.min(length) / PAGE_POSITIONS) as usize];
        pages.iter().for_each(|&page| allocator.share(page));
        Self { pages: pages.to_vec(), length: pages.len() as u32 * PAGE_POSITIONS }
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

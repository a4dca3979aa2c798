//! The KV pool: pages as a tree of prefixes, so that sequences share what they have in common.
//!
//! A full page is published under the page before it, and from then on is only read. A page that no running
//! sequence holds is idle: it keeps its contents until a page is needed and none is free.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use sinter_runtime::{PAGE_POSITIONS, Span};

pub const PAGE: usize = PAGE_POSITIONS as usize;

pub struct KvPool {
    /// One for each page, and a last one for the empty prefix.
    nodes: Vec<Node>,
    free: Vec<u32>,
    /// By time of release. A sequence releases its last page first, so the oldest has no children.
    idle: BTreeMap<u64, u32>,
    clock: u64,
    /// For each page, how many of its first positions a draft model has in its own KV cache.
    drafted: Vec<u8>,
    /// Later prompts may want any branch. Otherwise the latest prompt takes whatever it can use.
    keeps_branches: bool,
}

/// A sequence's tokens, and the pages that hold the first of them.
///
/// Its full pages are published. A last page that is not full is its own.
#[derive(Default)]
pub struct Lease {
    pub tokens: Vec<u32>,
    pub state_slot: Option<u32>,
    cached: usize,
    pages: Vec<u32>,
}

#[derive(Clone, Default)]
struct Node {
    parent: u32,
    /// By their tokens.
    children: BTreeMap<Arc<[u32]>, u32>,
    /// Fewer than a page only where a sequence ended.
    tokens: Arc<[u32]>,
    holders: u32,
    released_at: u64,
}

impl Lease {
    /// Tokens that are in the cache.
    pub fn cached(&self) -> usize {
        self.cached
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.cached
    }

    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    /// The span of the next `count` tokens.
    pub fn span(&self, count: usize, has_output: bool) -> Span<'_> {
        self.span_at(self.cached, &self.tokens[self.cached..][..count], has_output.into())
    }

    /// A span in its pages, of tokens that need not be its own.
    pub fn span_at<'a>(&'a self, position: usize, tokens: &'a [u32], outputs: usize) -> Span<'a> {
        Span {
            tokens,
            position: position as u32,
            pages: &self.pages,
            seat: self.state_slot,
            outputs: outputs as u32,
        }
    }

    /// Whether `other` has yet to publish the very page that this needs next.
    pub fn could_share_next_page_of(&self, other: &Self) -> bool {
        let end = self.cached + PAGE;
        self.cached.is_multiple_of(PAGE)
            && end < self.tokens.len()
            && other.cached < end
            && other.tokens.starts_with(&self.tokens[..end])
    }
}

impl KvPool {
    pub fn new(pages: u32, keeps_branches: bool) -> Self {
        Self {
            nodes: vec![Node::default(); pages as usize + 1],
            free: (0..pages).rev().collect(),
            idle: BTreeMap::new(),
            clock: 0,
            drafted: vec![0; pages as usize],
            keeps_branches,
        }
    }

    pub fn idle_pages(&self) -> usize {
        self.idle.len()
    }

    pub fn held_pages(&self) -> usize {
        self.root() as usize - self.available_pages()
    }

    /// The pages that no sequence holds.
    pub fn available_pages(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// The first pages of `tokens` that running sequences hold, and that cost one more nothing.
    pub fn held_pages_of(&self, tokens: &[u32]) -> usize {
        let path = tokens.chunks_exact(PAGE).scan(self.root(), |parent, tokens| {
            *parent = self.child_with(*parent, tokens)?;
            Some(*parent)
        });
        path.take_while(|&page| self.node(page).holders > 0).count()
    }

    /// Whether a new lease could skip all of `tokens`.
    pub fn has(&self, tokens: &[u32]) -> bool {
        self.found_under(self.root(), tokens) == tokens.len()
    }

    /// Skips the tokens that the cache already holds, short of the last, whose logits are needed.
    pub fn reuse(&mut self, lease: &mut Lease) {
        self.reuse_up_to(lease, lease.tokens.len() - 1);
    }

    /// Where [`reuse_up_to`](Self::reuse_up_to) would leave a lease.
    pub fn reach(&self, lease: &Lease, end: usize) -> usize {
        if lease.pages.len() * PAGE != lease.cached {
            return lease.cached;
        }
        let parent = self.parent_at(lease, lease.pages.len());
        lease.cached + self.found_under(parent, &lease.tokens[lease.cached..end])
    }

    /// Skips the tokens before `end` that the cache already holds.
    pub fn reuse_up_to(&mut self, lease: &mut Lease, end: usize) {
        if lease.pages.len() * PAGE != lease.cached {
            return;
        }
        loop {
            let wanted = &lease.tokens[lease.cached..end];
            let parent = self.parent_at(lease, lease.pages.len());
            if let Some(page) = wanted.get(..PAGE).and_then(|tokens| self.child_with(parent, tokens)) {
                self.hold(page);
                lease.pages.push(page);
                lease.cached += PAGE;
                continue;
            }
            if let Some((common, page)) = self.spare_child(parent, wanted) {
                self.evict_descendants(page);
                self.evict(page);
                lease.pages.push(page);
                lease.cached += common;
                self.settle(lease);
            }
            return;
        }
    }

    /// Takes the pages for the next `count` tokens: all of them, or none.
    #[must_use]
    pub fn reserve(&mut self, lease: &mut Lease, count: usize) -> bool {
        let needed = (lease.cached + count).div_ceil(PAGE).saturating_sub(lease.pages.len());
        let has_room = needed <= self.available_pages();
        if has_room {
            lease.pages.extend((0..needed).filter_map(|_| self.free.pop().or_else(|| self.evict_oldest())));
            lease.pages.iter().rev().take(needed).for_each(|&page| self.drafted[page as usize] = 0);
        }
        has_room
    }

    /// Records that a step has written `count` more tokens, and publishes the pages that they fill.
    pub fn advance(&mut self, lease: &mut Lease, count: usize) {
        let filled = lease.cached / PAGE..(lease.cached + count) / PAGE;
        lease.cached += count;
        for index in filled {
            let (parent, tokens) = (self.parent_at(lease, index), &lease.tokens[index * PAGE..][..PAGE]);
            match self.child_with(parent, tokens) {
                Some(twin) => {
                    self.hold(twin);
                    self.free.push(std::mem::replace(&mut lease.pages[index], twin));
                }
                None => self.publish(lease.pages[index], parent, tokens),
            }
        }
    }

    /// Forgets whatever drafts have left past a lease's cached tokens, and takes back their pages.
    pub fn settle(&mut self, lease: &mut Lease) {
        self.free.extend(lease.pages.drain(lease.cached.div_ceil(PAGE)..));
        if let Some(&own) = lease.pages.get(lease.cached / PAGE) {
            self.drafted[own as usize] = self.drafted[own as usize].min((lease.cached % PAGE) as u8);
        }
    }

    /// How many of a lease's first tokens a draft model has.
    pub fn drafted(&self, lease: &Lease) -> usize {
        let rows = |&page: &u32| usize::from(self.drafted[page as usize]);
        let whole = lease.pages.iter().take_while(|page| rows(page) == PAGE).count();
        lease.cached.min(whole * PAGE + lease.pages.get(whole).map_or(0, rows))
    }

    pub fn mark_drafted(&mut self, lease: &Lease, end: usize) {
        for (first, &page) in (0..end).step_by(PAGE).zip(&lease.pages) {
            self.drafted[page as usize] = self.drafted[page as usize].max((end - first).min(PAGE) as u8);
        }
    }

    /// Takes a lease's pages back. What it has computed stays, for as long as there is room.
    pub fn release(&mut self, lease: &mut Lease) {
        let full = lease.cached / PAGE;
        let (parent, rest) = (self.parent_at(lease, full), &lease.tokens[full * PAGE..lease.cached]);
        let keeps_rest = !rest.is_empty() && self.child_with(parent, rest).is_none();
        if keeps_rest {
            self.publish(lease.pages[full], parent, rest);
        }
        self.free.extend(lease.pages.drain(full + usize::from(keeps_rest)..));
        lease.cached = 0;
        for page in lease.pages.drain(..).rev() {
            let node = &mut self.nodes[page as usize];
            node.holders -= 1;
            if node.holders == 0 {
                self.clock += 1;
                node.released_at = self.clock;
                self.idle.insert(self.clock, page);
            }
        }
    }

    pub fn forget_idle_pages(&mut self) {
        while let Some(page) = self.evict_oldest() {
            self.free.push(page);
        }
    }

    fn root(&self) -> u32 {
        self.nodes.len() as u32 - 1
    }

    fn node(&self, page: u32) -> &Node {
        &self.nodes[page as usize]
    }

    fn parent_at(&self, lease: &Lease, index: usize) -> u32 {
        lease.pages[..index].last().copied().unwrap_or(self.root())
    }

    /// How many of the first `tokens` lie in the pages under `parent`.
    fn found_under(&self, mut parent: u32, tokens: &[u32]) -> usize {
        let mut wanted = tokens;
        while let Some(page) = wanted.get(..PAGE).and_then(|tokens| self.child_with(parent, tokens)) {
            (parent, wanted) = (page, &wanted[PAGE..]);
        }
        tokens.len() - wanted.len() + self.spare_child(parent, wanted).map_or(0, |(common, _)| common)
    }

    fn child_with(&self, parent: u32, start: &[u32]) -> Option<u32> {
        let mut from_start =
            self.node(parent).children.range::<[u32], _>((Bound::Included(start), Bound::Unbounded));
        from_start.next().filter(|(tokens, _)| tokens.starts_with(start)).map(|(_, &page)| page)
    }

    /// Part of a page cannot be shared, but a page that nothing depends on can be taken over. This is the
    /// number of wanted tokens in the best such page, and the page.
    fn spare_child(&self, parent: u32, wanted: &[u32]) -> Option<(usize, u32)> {
        // In sorted order, the children with the most in common lie next to the wanted tokens.
        const NEIGHBOURS: usize = 8;
        let children = &self.node(parent).children;
        let before = children.range::<[u32], _>((Bound::Unbounded, Bound::Excluded(wanted))).rev();
        let after = children.range::<[u32], _>((Bound::Included(wanted), Bound::Unbounded));
        let spare = before.take(NEIGHBOURS).chain(after.take(NEIGHBOURS)).filter_map(|(tokens, &page)| {
            let Node { children, holders, .. } = self.node(page);
            let common = tokens.iter().zip(wanted).take_while(|(kept, wanted)| kept == wanted).count();
            // Taking it loses the rest of its tokens, which must be worth it.
            let loses_little = children.is_empty() && 2 * common >= tokens.len();
            (*holders == 0 && common > 0 && (loses_little || !self.keeps_branches)).then_some((common, page))
        });
        spare.max()
    }

    fn hold(&mut self, page: u32) {
        let node = &mut self.nodes[page as usize];
        if node.holders == 0 {
            self.idle.remove(&node.released_at);
        }
        node.holders += 1;
    }

    fn publish(&mut self, page: u32, parent: u32, tokens: &[u32]) {
        let tokens: Arc<[u32]> = tokens.into();
        self.nodes[parent as usize].children.insert(tokens.clone(), page);
        self.nodes[page as usize] = Node { parent, tokens, holders: 1, ..Node::default() };
    }

    /// Frees all pages under an idle one.
    fn evict_descendants(&mut self, top: u32) {
        let (mut subtree, mut next) = (vec![top], 0);
        while let Some(&page) = subtree.get(next) {
            subtree.extend(self.node(page).children.values());
            next += 1;
        }
        for &page in subtree[1..].iter().rev() {
            self.evict(page);
            self.free.push(page);
        }
    }

    fn evict_oldest(&mut self) -> Option<u32> {
        let (_, &page) = self.idle.first_key_value()?;
        self.evict(page);
        Some(page)
    }

    fn evict(&mut self, page: u32) {
        let node = std::mem::take(&mut self.nodes[page as usize]);
        debug_assert!(node.holders == 0 && node.children.is_empty());
        self.idle.remove(&node.released_at);
        self.nodes[node.parent as usize].children.remove(&node.tokens);
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn lease_of(tokens: impl IntoIterator<Item = u32>) -> Lease {
        Lease { tokens: tokens.into_iter().collect(), ..Lease::default() }
    }

    fn compute(pool: &mut KvPool, tokens: impl IntoIterator<Item = u32>) -> usize {
        let mut lease = lease_of(tokens);
        pool.reuse(&mut lease);
        let (reused, count) = (lease.cached(), lease.pending());
        assert!(pool.reserve(&mut lease, count));
        pool.advance(&mut lease, count);
        pool.release(&mut lease);
        reused
    }

    #[test]
    fn a_conversation_resumes_at_its_last_token() {
        let mut pool = KvPool::new(8, true);
        assert_eq!(compute(&mut pool, 0..150), 0);
        assert_eq!(compute(&mut pool, 0..200), 150);
        assert_eq!(compute(&mut pool, 0..200), 199);
        assert_eq!(compute(&mut pool, (0..100).chain(0..100)), 64);
        assert_eq!(compute(&mut pool, 0..201), 200);
    }

    #[test]
    fn the_least_recently_used_prefix_loses_its_end_first() {
        let mut pool = KvPool::new(5, true);
        compute(&mut pool, 0..128);
        compute(&mut pool, 1000..1128);
        compute(&mut pool, 2000..2128);
        assert_eq!(compute(&mut pool, 1000..1129), 128);
        assert_eq!(compute(&mut pool, 0..129), 0);
        assert_eq!(compute(&mut pool, 1000..1129), 128);
    }

    #[test]
    fn without_branches_a_prompt_keeps_all_that_it_has_in_common() {
        let mut pool = KvPool::new(5, false);
        compute(&mut pool, 0..300);
        assert_eq!(compute(&mut pool, (0..70).chain(0..100)), 70);
        assert_eq!(compute(&mut pool, 0..300), 70);
        assert_eq!(pool.available_pages(), 5);
    }

    /// Each position remembers the whole prefix that it was computed from.
    #[test]
    fn every_lease_reads_only_its_own_prefix_and_no_page_leaks() {
        [true, false].into_iter().for_each(share_a_small_pool);
    }

    fn share_a_small_pool(keeps_branches: bool) {
        const PAGES: usize = 7;
        const SLOTS: usize = 3;
        const CONTEXT: usize = 4 * PAGE;
        let mut random = StdRng::seed_from_u64(8);
        let mut pool = KvPool::new(PAGES as u32, keeps_branches);
        let mut memory = vec![Vec::new(); PAGES * PAGE];
        let mut slots: [Option<Lease>; SLOTS] = Default::default();
        let mut reused = 0;
        for _ in 0..5000 {
            let slot = &mut slots[random.random_range(0..SLOTS)];
            let lease = slot.get_or_insert_with(|| {
                let length = random.random_range(1..=CONTEXT);
                lease_of((0..length).map(|at| u32::from(at % 40 == 20 && random.random_bool(0.3))))
            });
            let before = lease.cached();
            pool.reuse(lease);
            reused += lease.cached() - before;
            let count = random.random_range(1..=lease.pending());
            if !pool.reserve(lease, count) {
                pool.release(lease);
                continue;
            }
            let place = |lease: &Lease, at: usize| lease.pages[at / PAGE] as usize * PAGE + at % PAGE;
            for at in 0..lease.cached {
                assert_eq!(memory[place(lease, at)], lease.tokens[..=at]);
            }
            for at in lease.cached..lease.cached + count {
                memory[place(lease, at)] = lease.tokens[..=at].to_vec();
            }
            if random.random_bool(0.95) {
                pool.advance(lease, count);
            }
            if lease.pending() == 0 || random.random_bool(0.1) {
                pool.release(&mut slot.take().unwrap());
            }
        }
        slots.iter_mut().flatten().for_each(|lease| pool.release(lease));
        assert!(reused > 10_000, "{reused}");
        assert_eq!(pool.held_pages(), 0);
        pool.forget_idle_pages();
        pool.free.sort_unstable();
        assert_eq!(pool.free, Vec::from_iter(0..PAGES as u32));
    }
}

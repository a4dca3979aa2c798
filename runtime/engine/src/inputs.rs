//! Checks the spans of a step and writes them in the form that kernels read.

use std::ops::Range;

use sinter_plan::{
    Capacity, Embedding, IMAGE_TOKEN, Limits, Manifest, PAGE_POSITIONS, StepCounts, StepLayout, Vision,
};

use crate::InputError;

/// Tokens at consecutive positions of one sequence. A sequence has at most one span in a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token. The cache must hold every earlier position.
    pub position: u32,
    /// The sequence's KV cache pages in order of position, at least up to the last token's. Sequences
    /// may share the pages that they only read.
    pub pages: &'a [u32],
    /// The sequence's own state slot, if the engine [has any](crate::Engine::seats). It must hold the
    /// state after `position` tokens, unless that is zero.
    pub seat: Option<u32>,
    /// Logits are wanted for this many tokens at the end of the span.
    pub outputs: u32,
}

/// The work of one step. Unlike [`Span`], it is sealed, so it can gain inputs.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    spans: &'a [Span<'a>],
    drafts: &'a [u32],
    image_rows: &'a [u32],
    axes: &'a [[u32; 3]],
}

impl<'a> Batch<'a> {
    pub fn new(spans: &'a [Span<'a>]) -> Self {
        Self { spans, drafts: &[], image_rows: &[], axes: &[] }
    }

    /// For each span, how many of its sequence's last positions are drafts. The sequence's next span may
    /// start at any of them. They may reach back into earlier spans, but only one token of a span with
    /// drafts can be settled.
    pub fn with_drafts(self, drafts: &'a [u32]) -> Self {
        Self { drafts, ..self }
    }

    /// Where the plan takes images, an id with [`IMAGE_TOKEN`] set stands for the next row of the encoded one.
    /// `rows` has the first such row of each span. `axes` has each token's rope positions, if those are not its own.
    pub fn with_images(self, rows: &'a [u32], axes: &'a [[u32; 3]]) -> Self {
        Self { image_rows: rows, axes, ..self }
    }

    pub fn drafts(self, span: usize) -> u32 {
        self.drafts.get(span).copied().unwrap_or(0)
    }

    pub fn spans(self) -> &'a [Span<'a>] {
        self.spans
    }
}

/// The shape of a piece of an image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patches {
    /// The number of patches in each window, which follow each other. An encoder without windows has one.
    pub windows: Vec<u32>,
    /// For each row of the result, the patch at which its cell ends.
    pub outputs: Vec<u32>,
}

/// The host's copy of [`Region::Step`](sinter_plan::Region::Step).
pub(crate) struct StepInputs {
    layout: StepLayout,
    capacity: Capacity,
    /// The largest of any entry point.
    vocabulary: u32,
    /// Present if each span is a whole text, which needs no pages.
    embedding: Option<Embedding>,
    takes_images: bool,
    words: Vec<u32>,
    /// The index in the step of each token whose logits are wanted.
    outputs: Vec<u32>,
    /// Those of them that the next run of a head yields.
    selected: Range<usize>,
    most_selected: usize,
    /// For each page, the last step that wrote it.
    last_writer: Vec<u64>,
    /// For each state slot, the last step that used it.
    last_user: Vec<u64>,
    /// Batches that were checked, and those of them that were taken.
    checks: u64,
    step_number: u64,
}

impl StepInputs {
    pub fn new(manifest: &Manifest, capacity: Capacity, vocabulary: u32, state_slots: u32) -> Self {
        let (embedding, takes_images) = (manifest.embedding, manifest.vision.is_some());
        Self {
            embedding,
            takes_images,
            vocabulary,
            last_user: vec![0; state_slots as usize],
            ..Self::empty(manifest.step, capacity)
        }
    }

    pub fn of_encoder(vision: &Vision) -> Self {
        Self::empty(vision.step, Capacity { kv_pages: 0, ..vision.capacity() })
    }

    fn empty(layout: StepLayout, capacity: Capacity) -> Self {
        Self {
            layout,
            embedding: None,
            takes_images: false,
            capacity,
            selected: 0..0,
            most_selected: 0,
            vocabulary: 0,
            words: vec![0; layout.words as usize],
            outputs: Vec::with_capacity(capacity.limits.step_tokens as usize),
            last_writer: vec![0; capacity.kv_pages as usize],
            last_user: Vec::new(),
            checks: 0,
            step_number: 0,
        }
    }

    /// Takes a new step, with its first outputs selected.
    pub fn fill(&mut self, batch: Batch) -> Result<(), InputError> {
        let (spans, Capacity { limits, outputs, drafts, .. }) = (batch.spans, self.capacity);
        self.check(batch)?;
        // The rows beyond one for each sequence are there for drafts.
        let leaves_room = drafts > 0 && batch.drafts.is_empty();
        self.most_selected = if leaves_room { outputs.min(limits.sequences) } else { outputs } as usize;
        self.step_number += 1;
        let (layout, words) = (self.layout, &mut self.words);
        let mut set = |field: u32, index: u32, value: u32| words[(field + index) as usize] = value;
        self.outputs.clear();
        let mut token = 0;
        for (index, span) in (0..).zip(spans) {
            let length = span.tokens.len() as u32;
            set(layout.spans, 2 * index, token);
            set(layout.spans, 2 * index + 1, length);
            layout.drafts.into_iter().for_each(|field| set(field, index, batch.drafts(index as usize)));
            // Where only a drafter has state slots, any will do.
            let seat = span.seat.filter(|&seat| seat < limits.sequences).unwrap_or(index);
            for (place, &page) in (0..(span.position + length).div_ceil(PAGE_POSITIONS)).zip(span.pages) {
                set(layout.page_tables, index * layout.pages_per_sequence + place, page);
            }
            let mut image_rows = batch.image_rows.get(index as usize).copied().unwrap_or(0)..;
            for (&id, position) in span.tokens.iter().zip(span.position..) {
                let id = if id < IMAGE_TOKEN { id } else { IMAGE_TOKEN | image_rows.next().unwrap_or(0) };
                if let Some(axes) = layout.axes {
                    let own = batch.axes.get(token as usize).copied().unwrap_or([position; 3]);
                    (0..).zip(own).for_each(|(axis, position)| set(axes, 3 * token + axis, position));
                }
                let page = span.pages.get((position / PAGE_POSITIONS) as usize).copied().unwrap_or(0);
                set(layout.ids, token, id);
                set(layout.positions, token, position);
                set(layout.slots, token, page * PAGE_POSITIONS + position % PAGE_POSITIONS);
                set(layout.token_spans, token, index);
                set(layout.seats, token, seat);
                token += 1;
            }
            let selects_first = self.embedding.is_some_and(|embedding| embedding.selects_first);
            let first_output = token - if selects_first { length } else { span.outputs };
            self.outputs.extend(first_output..first_output + span.outputs);
        }
        set(StepLayout::TOKEN_COUNT, 0, token);
        set(StepLayout::SPAN_COUNT, 0, spans.len() as u32);
        // A program without a head yields its token's row whether or not that is wanted.
        set(StepLayout::OUTPUT_COUNT, 0, 1);
        set(layout.outputs, 0, 0);
        self.selected = 0..0;
        self.select_next_outputs();
        Ok(())
    }

    /// Takes a step of an image encoder, with a span for each window or one in all.
    pub fn fill_patches(&mut self, patches: &Patches, is_windowed: bool) -> Result<(), InputError> {
        let Patches { windows, outputs } = patches;
        let tokens = windows.iter().copied().fold(0, u32::saturating_add);
        let lengths = if is_windowed { &windows[..] } else { std::slice::from_ref(&tokens) };
        let most = self.capacity.largest_step(tokens);
        let fits = tokens == most.tokens
            && lengths.len() <= most.spans as usize
            && outputs.len() <= most.outputs as usize;
        if !fits || lengths.contains(&0) || outputs.is_empty() || outputs.iter().any(|&patch| patch >= tokens)
        {
            return Err(InputError::Port(format!("the image encoder cannot take these {tokens} patches")));
        }
        let (layout, words, mut token) = (self.layout, &mut self.words, 0);
        let mut set = |field: u32, index: u32, value: u32| words[(field + index) as usize] = value;
        for (index, &length) in (0..).zip(lengths) {
            set(layout.spans, 2 * index, token);
            set(layout.spans, 2 * index + 1, length);
            for position in 0..length {
                set(layout.positions, token + position, position);
                set(layout.token_spans, token + position, index);
            }
            token += length;
        }
        (0..).zip(outputs).for_each(|(index, &patch)| set(layout.outputs, index, patch));
        set(StepLayout::TOKEN_COUNT, 0, tokens);
        set(StepLayout::OUTPUT_COUNT, 0, outputs.len() as u32);
        set(StepLayout::SPAN_COUNT, 0, lengths.len() as u32);
        Ok(())
    }

    /// Selects as many more outputs as one run of a head takes, unless there are none.
    pub fn select_next_outputs(&mut self) -> bool {
        let first = self.selected.end;
        let next = first..self.outputs.len().min(first + self.most_selected);
        if next.is_empty() {
            return false;
        }
        self.words[StepLayout::OUTPUT_COUNT as usize] = next.len() as u32;
        self.words[self.layout.outputs as usize..][..next.len()].copy_from_slice(&self.outputs[next.clone()]);
        self.selected = next;
        true
    }

    pub fn selected(&self) -> Range<usize> {
        self.selected.clone()
    }

    pub fn embedding(&self) -> Option<Embedding> {
        self.embedding
    }

    pub fn step_number(&self) -> u64 {
        self.step_number
    }

    /// The span and the position of a selected output.
    pub fn origin(&self, row: usize) -> (usize, u32) {
        let token = self.outputs[self.selected.start + row];
        (self.word(self.layout.token_spans + token) as usize, self.word(self.layout.positions + token))
    }

    /// Whether there is a step, and an entry point with this vocabulary can take it.
    pub fn check_ids(&self, vocabulary: Option<u32>) -> Result<(), InputError> {
        let ids = &self.words[self.layout.ids as usize..][..self.counts().tokens as usize];
        self.check_tokens(ids, 0, u32::MAX, vocabulary.unwrap_or(u32::MAX))
    }

    fn check_tokens(
        &self,
        tokens: &[u32],
        position: u32,
        context: u32,
        vocabulary: u32,
    ) -> Result<(), InputError> {
        check_length(tokens, position, context)?;
        check_ids(tokens.iter().filter(|&&id| id < IMAGE_TOKEN || !self.takes_images), vocabulary)
    }

    pub fn counts(&self) -> StepCounts {
        StepCounts {
            tokens: self.word(StepLayout::TOKEN_COUNT),
            outputs: self.word(StepLayout::OUTPUT_COUNT),
            spans: self.word(StepLayout::SPAN_COUNT),
        }
    }

    /// The part of the region that this step's kernels may read.
    pub fn words(&self) -> &[u32] {
        &self.words[..used_words(self.layout, self.word(StepLayout::SPAN_COUNT))]
    }

    fn word(&self, index: u32) -> u32 {
        self.words[index as usize]
    }

    fn check(&mut self, batch: Batch) -> Result<(), InputError> {
        let spans = batch.spans;
        let Limits { sequences, step_tokens, .. } = self.capacity.limits;
        let tokens = spans.iter().map(|span| span.tokens.len()).sum();
        if tokens == 0 {
            return Err(InputError::Empty);
        }
        if spans.len() > sequences as usize {
            return Err(InputError::Sequences { spans: spans.len(), most: sequences });
        }
        if tokens > step_tokens as usize {
            return Err(InputError::StepTokens { tokens, most: step_tokens });
        }
        self.checks += 1;
        spans.iter().try_for_each(|span| self.check_span(span))?;
        for (span, &drafts) in spans.iter().zip(batch.drafts).filter(|&(_, &drafts)| drafts > 0) {
            let (tokens, most) = (span.tokens.len() as u32, self.capacity.drafts);
            if drafts > most || tokens > drafts + 1 || drafts >= span.position + tokens {
                let fault =
                    format!("a span of {tokens} tokens cannot end {drafts} drafts, of at most {most}");
                return Err(InputError::Port(fault));
            }
        }
        Ok(())
    }

    fn check_span(&mut self, span: &Span) -> Result<(), InputError> {
        self.check_tokens(span.tokens, span.position, self.capacity.limits.context, self.vocabulary)?;
        if span.outputs as usize > span.tokens.len() {
            return Err(InputError::Outputs { outputs: span.outputs, tokens: span.tokens.len() });
        }
        match self.embedding {
            Some(_) if span.position > 0 => {
                return Err(InputError::Port("a text to embed must be one span".into()));
            }
            Some(_) => {}
            None => self.check_pages(span)?,
        }
        let seats = self.last_user.len();
        if seats > 0 {
            let user = span.seat.and_then(|seat| self.last_user.get_mut(seat as usize));
            if user.is_none_or(|user| std::mem::replace(user, self.checks) == self.checks) {
                return Err(InputError::Seat { seats });
            }
        }
        Ok(())
    }

    fn check_pages(&mut self, span: &Span) -> Result<(), InputError> {
        let needed = (span.position as usize + span.tokens.len()).div_ceil(PAGE_POSITIONS as usize);
        let Some(pages) = span.pages.get(..needed) else {
            return Err(InputError::MissingPages { needed, listed: span.pages.len() });
        };
        if let Some(&page) = pages.iter().find(|&&page| page as usize >= self.last_writer.len()) {
            return Err(InputError::Page { page, pages: self.last_writer.len() });
        }
        for &page in &pages[(span.position / PAGE_POSITIONS) as usize..] {
            if std::mem::replace(&mut self.last_writer[page as usize], self.checks) == self.checks {
                return Err(InputError::SharedPage { page });
            }
        }
        Ok(())
    }
}

/// Whether these tokens can follow `position` earlier ones. It needs no loaded engine.
pub fn check_tokens(tokens: &[u32], position: u32, context: u32, vocabulary: u32) -> Result<(), InputError> {
    check_length(tokens, position, context)?;
    check_ids(tokens.iter(), vocabulary)
}

fn check_ids<'a>(mut ids: impl Iterator<Item = &'a u32>, vocabulary: u32) -> Result<(), InputError> {
    ids.find(|&&id| id >= vocabulary).map_or(Ok(()), |&id| Err(InputError::Token { id, vocabulary }))
}

fn check_length(tokens: &[u32], position: u32, context: u32) -> Result<(), InputError> {
    let end = u64::from(position) + tokens.len() as u64;
    if tokens.is_empty() {
        Err(InputError::Empty)
    } else if end > context.into() {
        Err(InputError::Context { tokens: end, context })
    } else {
        Ok(())
    }
}

/// The page tables come last, so a step with few spans uses a prefix of the region.
pub(crate) fn used_words(layout: StepLayout, spans: u32) -> usize {
    (layout.page_tables + spans * layout.pages_per_sequence) as usize
}

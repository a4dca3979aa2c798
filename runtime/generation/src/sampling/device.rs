//! Writes the inputs of the `sample` entry point, and reads its verdicts.

use sinter_plan::sampling::{self, EDITS_PER_ROW, NO_MASK, edit, setting};
use sinter_runtime::Result;
use sinter_text::{Edit, SamplerError, SamplerState};

use super::{Pick, Picker};
use crate::{Backend, Bounds, Error, SamplerInputs};

pub struct DeviceSampler {
    vocabulary: u32,
    /// The room in the port, which the rows of a step share.
    most_edits: usize,
    inputs: SamplerInputs,
    edits: Vec<Edit>,
    /// For each row, whether the GPU picks its token.
    is_taken: Vec<bool>,
    tokens: Vec<u32>,
}

impl DeviceSampler {
    pub fn new(bounds: Bounds) -> Self {
        let rows = bounds.capacity.largest_step(u32::MAX).outputs as usize;
        let most_edits = rows * EDITS_PER_ROW as usize;
        let inputs = SamplerInputs {
            settings: Vec::with_capacity(rows * setting::WORDS as usize),
            edits: Vec::with_capacity(most_edits * edit::WORDS as usize),
            masks: Vec::with_capacity(rows * sampling::mask_words(bounds.vocabulary) as usize),
        };
        let (edits, is_taken, tokens) = Default::default();
        Self { vocabulary: bounds.vocabulary, most_edits, inputs, edits, is_taken, tokens }
    }

    /// Starts on the rows of another call.
    pub fn clear(&mut self) {
        let SamplerInputs { settings, edits, masks } = &mut self.inputs;
        [settings, edits, masks, &mut self.tokens].into_iter().for_each(Vec::clear);
        self.is_taken.clear();
    }

    /// Adds a sequence's row, and one for each of its drafts. It has no picker while its mask is late.
    pub fn add(&mut self, picker: Option<&Picker>, drafts: &[u32]) {
        let picker = picker.filter(|picker| picker.suits_device());
        let row = picker.and_then(|picker| self.describe(&picker.sampler, picker.mask()));
        self.push(row);
        // A draft's row is of use only if the draft is accepted, so the sampler's state there is known.
        let mut ahead = picker
            .filter(|picker| picker.constraint.is_none() && !drafts.is_empty())
            .map(|picker| picker.sampler.clone());
        for &draft in drafts {
            ahead.iter_mut().for_each(|sampler| sampler.accept(draft));
            let row = ahead.as_ref().and_then(|sampler| self.describe(sampler, None));
            self.push(row);
        }
    }

    /// Adds a row of a drafter's logits. Without a sampler, it yields the likeliest token.
    pub fn add_draft(&mut self, sampler: Option<&SamplerState>) {
        let row = sampler.and_then(|sampler| self.describe(sampler, None));
        self.push(row.or_else(|| Some(greedy_row())));
    }

    /// Samples the rows that the GPU can.
    pub fn run(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.is_taken.contains(&true) {
            backend.sample(&self.inputs, &mut self.tokens)?;
        }
        Ok(())
    }

    /// What the GPU made of a row, unless it was left to the host. `position` is that of the row's token.
    pub fn pick(&self, row: usize, position: u32, picker: &mut Picker) -> Option<Result<Pick, Error>> {
        self.is_taken[row].then(|| match self.tokens[row] {
            sampling::NO_CANDIDATE => Err(SamplerError::NoCandidate.into()),
            token if token >= self.vocabulary => Err(Error::NotFinite { position }),
            token => {
                picker.sampler.accept(token);
                Ok(Pick { token, logprobs: None })
            }
        })
    }

    /// The token of a [draft's row](Self::add_draft), if there is one.
    pub fn token(&self, row: usize) -> Option<u32> {
        Some(self.tokens[row]).filter(|&token| token < self.vocabulary)
    }

    fn push(&mut self, row: Option<[u32; setting::WORDS as usize]>) {
        self.is_taken.push(row.is_some());
        self.inputs.settings.extend(row.unwrap_or_else(greedy_row));
    }

    /// Adds a row's edits and mask, and returns its settings.
    fn describe(
        &mut self,
        sampler: &SamplerState,
        mask: Option<&[u32]>,
    ) -> Option<[u32; setting::WORDS as usize]> {
        let settings = sampler.settings();
        let first_edit = self.inputs.edits.len() / edit::WORDS as usize;
        if first_edit + sampler.most_edits() > self.most_edits {
            return None;
        }
        sampler.edits(&mut self.edits);
        for &Edit { token, bias, repeat_penalty, subtracted } in &self.edits {
            let mut words = [0; edit::WORDS as usize];
            words[edit::TOKEN as usize] = token;
            words[edit::BIAS as usize] = bias.to_bits();
            words[edit::REPEAT_PENALTY as usize] = repeat_penalty.to_bits();
            words[edit::SUBTRACTED as usize] = subtracted.to_bits();
            self.inputs.edits.extend(words);
        }
        let mask = mask.map_or(NO_MASK, |mask| self.add_mask(mask));
        let top_k = if settings.top_k < self.vocabulary as usize { settings.top_k as u32 } else { 0 };
        // Rounding to single precision could reach one.
        let uniform = (sampler.next_uniform() as f32).min(1f32.next_down());

        let mut row = [0; setting::WORDS as usize];
        row[setting::TEMPERATURE as usize] = settings.temperature.to_bits();
        row[setting::TOP_K as usize] = top_k;
        row[setting::TOP_P as usize] = settings.top_p.to_bits();
        row[setting::LOG_MIN_P as usize] = settings.min_p.ln().to_bits();
        row[setting::UNIFORM as usize] = uniform.to_bits();
        row[setting::FIRST_EDIT as usize] = first_edit as u32;
        row[setting::EDIT_COUNT as usize] = self.edits.len() as u32;
        row[setting::MASK as usize] = mask;
        Some(row)
    }

    fn add_mask(&mut self, mask: &[u32]) -> u32 {
        let (words, start) = (sampling::mask_words(self.vocabulary) as usize, self.inputs.masks.len());
        self.inputs.masks.extend_from_slice(&mask[..words.min(mask.len())]);
        self.inputs.masks.resize(start + words, 0);
        (start / words) as u32
    }
}

/// It also stands in for the rows that are left to the host, since it costs the least.
fn greedy_row() -> [u32; setting::WORDS as usize] {
    let mut row = [0; setting::WORDS as usize];
    row[setting::TOP_P as usize] = 1f32.to_bits();
    row[setting::LOG_MIN_P as usize] = f32::NEG_INFINITY.to_bits();
    row[setting::MASK as usize] = NO_MASK;
    row
}

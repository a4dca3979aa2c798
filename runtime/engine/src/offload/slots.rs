//! Which experts of one layer the cache holds: those that recent tokens used most.
//!
//! On a trained model's routing that hits a little more often than taking the most recent, with a ninth of
//! the uploads. `bench/expert_cache.py` compares them.

/// What is left of an expert's count after a token.
const DECAY: f32 = 0.97;

pub(super) struct Slots {
    /// For each expert.
    slot_of: Vec<Option<u32>>,
    counts: Vec<f32>,
    is_in_use: Vec<bool>,
    /// For each slot that has been filled.
    holders: Vec<u32>,
    capacity: usize,
}

impl Slots {
    pub fn new(experts: u32, capacity: u32) -> Self {
        let (experts, capacity) = (experts as usize, capacity as usize);
        Self {
            slot_of: vec![None; experts],
            counts: vec![0.0; experts],
            is_in_use: vec![false; experts],
            holders: Vec::with_capacity(capacity),
            capacity,
        }
    }

    /// Starts a step of some tokens, given how many of them chose each expert.
    pub fn touch(&mut self, tokens: u32, choices: &[u32]) {
        let kept = DECAY.powi(tokens as i32);
        let mean_weight = (1.0 - kept) / (1.0 - DECAY) / tokens.max(1) as f32;
        for ((count, is_in_use), &chosen) in self.counts.iter_mut().zip(&mut self.is_in_use).zip(choices) {
            (*count, *is_in_use) = (*count * kept + chosen as f32 * mean_weight, chosen > 0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    /// Each slot that has been filled, with its expert.
    pub fn each(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..).zip(self.holders.iter().copied())
    }

    pub fn find(&self, expert: u32) -> Option<u32> {
        self.slot_of[expert as usize]
    }

    pub fn count(&self, expert: u32) -> f32 {
        self.counts[expert as usize]
    }

    /// Gives an expert a free slot, or else that of the least used one which the step does not need. Unless its
    /// upload `is_needed` anyway, it must be used more than that one.
    pub fn admit(&mut self, expert: u32, is_needed: bool) -> Option<u32> {
        let slot = if self.holders.len() < self.capacity {
            self.holders.push(expert);
            self.holders.len() as u32 - 1
        } else {
            let idle = self.each().filter(|&(_, holder)| !self.is_in_use[holder as usize]);
            let least = idle.min_by(|a, b| self.count(a.1).total_cmp(&self.count(b.1)));
            let (slot, holder) =
                least.filter(|&(_, holder)| is_needed || self.count(holder) < self.count(expert))?;
            (self.holders[slot as usize], self.slot_of[holder as usize]) = (expert, None);
            slot
        };
        self.slot_of[expert as usize] = Some(slot);
        Some(slot)
    }
}

#[test]
fn the_least_used_gives_way_but_none_that_the_step_uses() {
    let mut slots = Slots::new(4, 2);
    slots.touch(1, &[1, 1, 1, 0]);
    assert_eq!([0, 1, 2].map(|expert| slots.admit(expert, true)), [Some(0), Some(1), None]);
    slots.touch(9, &[9, 5, 0, 0]);
    slots.touch(1, &[0, 0, 0, 1]);
    assert_eq!([false, true].map(|is_needed| slots.admit(3, is_needed)), [None, Some(1)]);
    assert_eq!([0, 1, 3].map(|expert| slots.find(expert)), [Some(0), None, Some(1)]);

    // Old counts fade.
    slots.touch(200, &[0, 0, 0, 200]);
    slots.touch(1, &[0, 0, 1, 0]);
    assert_eq!(slots.admit(2, false), Some(0));
}

//! Random numbers that no release of a dependency and no math library can change.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Both ends are included.
    pub fn between(&mut self, low: u32, high: u32) -> u32 {
        low + (self.bits() % u64::from(high - low + 1)) as u32
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.bits() as usize % choices.len()]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.bits() as usize % (last + 1));
        }
    }

    /// From 0 up to 1.
    pub fn fraction(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Close to normal, with mean 0 and deviation 1.
    pub fn bell(&mut self) -> f32 {
        2.0 * (self.fraction() + self.fraction() + self.fraction() - 1.5)
    }

    pub fn tokens(&mut self, count: u32, vocabulary: u32) -> Vec<u32> {
        (0..count).map(|_| self.between(0, vocabulary - 1)).collect()
    }
}

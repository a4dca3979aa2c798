//! The fast Walsh-Hadamard transform over the columns of a bundle.

use super::store::Bundle;
use crate::lang::*;

impl Bundle<'_> {
    /// Transforms every `size` columns. Each round replaces two columns a power of two apart by
    /// their sum and their difference; they may be in one vector, in two threads or in two vectors.
    pub fn hadamard(mut self, size: u32) -> Vec<Val> {
        let (lanes, apart) = (self.frame.lanes(), self.apart());
        for distance in (0..size.ilog2()).map(|round| 1 << round) {
            let before = self.vectors.clone();
            for (index, own) in self.vectors.iter_mut().enumerate() {
                let sign = |is_second: bool| float(if is_second { -1.0 } else { 1.0 });
                let (sign, partner) = if distance < lanes {
                    (
                        vector_from_fn(lanes, |lane| sign(lane & distance != 0)),
                        own.shuffle(|lane| lane ^ distance),
                    )
                } else if distance < apart {
                    let sign = (gpu::thread() & (distance / lanes)).equals(0).select(1.0, -1.0);
                    (sign, vector_from_fn(lanes, |lane| gpu::shuffle_xor(own.lane(lane), distance / lanes)))
                } else {
                    let step = (distance / apart) as usize;
                    (sign(index & step != 0), before[index ^ step])
                };
                *own = own.mul_add(sign, partner);
            }
        }
        self.vectors.into_iter().map(|vector| vector * (size as f32).sqrt().recip()).collect()
    }
}

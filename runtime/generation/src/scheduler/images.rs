//! Gives the image encoder its turns, each of which takes the place of a step's prompt chunks.

use sinter_image::Room;
use sinter_runtime::Result;

use super::Scheduler;
use crate::Backend;
use crate::chunks::LONGEST_PAUSE;

impl Scheduler {
    /// Works on the next piece of an image, once no prompt needs the one that the encoder holds.
    pub(super) fn encode_images(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let had_turn = std::mem::take(&mut self.has_encoded);
        let Some(engine) = backend.engine().filter(|engine| engine.vision().is_some()) else { return Ok(()) };
        let (mut waiting, mut has_text) = (Vec::new(), false);
        for index in (0..self.running.len()).filter(|&index| self.may_prefill(index)) {
            let sequence = &self.running[index];
            match sequence.image_room(&self.encoder) {
                Room::Wants(piece) => waiting.push((sequence.served_in, piece)),
                Room::Text(_) => has_text = true,
                Room::Mixed(_) | Room::Exactly(_) => return Ok(()),
            }
        }
        waiting.sort_by_key(|&(served_in, piece)| (!self.encoder.has_begun(piece), served_in));
        for (_, piece) in &waiting {
            if self.encoder.restore(engine, piece)? {
                return Ok(());
            }
        }
        if let Some((_, piece)) = waiting.first().filter(|_| !(had_turn && has_text)) {
            self.encoder.advance(engine, piece, LONGEST_PAUSE)?;
            self.has_encoded = true;
            self.statistics.lock().encoded_images = self.encoder.encoded();
        }
        Ok(())
    }

    /// The first row of an image in each span of the step, and with M-RoPE the positions of each token.
    pub(super) fn image_inputs(&self) -> (Vec<u32>, Vec<[u32; 3]>) {
        let (mut rows, mut axes) = (Vec::new(), Vec::new());
        for sequence in self.running.iter().filter(|sequence| sequence.share > 0) {
            let cached = sequence.lease.cached();
            rows.push(sequence.images.first_row(cached));
            if self.bounds.capacity.has_axes {
                axes.extend(
                    (cached..cached + sequence.span().tokens.len()).map(|token| sequence.images.axes(token)),
                );
            }
        }
        (rows, axes)
    }
}

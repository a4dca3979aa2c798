//! Tokens to text, one at a time.

use crate::Tokenizer;

/// Streams the text that [`Tokenizer::decode`] gives, holding a character back until its last byte arrives.
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    show_control: bool,
    unfinished: Vec<u8>,
    text: String,
}

impl Decoder {
    pub fn new(show_control: bool) -> Self {
        Self { show_control, ..Self::default() }
    }

    /// The text that this token completes. It may be empty.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> &str {
        let is_shown = self.show_control || !tokenizer.is_control(token);
        self.push_bytes(if is_shown { tokenizer.piece(token) } else { &[] })
    }

    /// Ends the stream. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> &'static str {
        let was_cut_short = !self.unfinished.is_empty();
        self.unfinished.clear();
        if was_cut_short { "\u{fffd}" } else { "" }
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> &str {
        self.text.clear();
        self.unfinished.extend_from_slice(bytes);
        let mut consumed = 0;
        for chunk in self.unfinished.utf8_chunks() {
            self.text.push_str(chunk.valid());
            consumed += chunk.valid().len();
            if str::from_utf8(&self.unfinished[consumed..]).is_err_and(|error| error.error_len().is_some()) {
                self.text.push(char::REPLACEMENT_CHARACTER);
                consumed += chunk.invalid().len();
            }
        }
        self.unfinished.drain(..consumed);
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_character_waits_for_its_last_byte_and_no_longer() {
        let mut decoder = Decoder::default();
        assert_eq!(decoder.push_bytes(b"a\xf0\x9f"), "a");
        assert_eq!(decoder.push_bytes(b"\xa6"), "");
        assert_eq!(decoder.push_bytes(b"\x99b\xff"), "🦙b\u{fffd}");
        assert_eq!(decoder.finish(), "");
    }

    #[test]
    fn any_bytes_in_any_cuts_equal_the_whole() {
        let mut random = StdRng::seed_from_u64(1);
        let alphabet = b"a\x80\x90\x9f\xa0\xbf\xc0\xc3\xe0\xe2\xed\xf0\xf4\xff";
        for _ in 0..5000 {
            let bytes: Vec<u8> = (0..12).map(|_| *alphabet.choose(&mut random).unwrap()).collect();
            let (mut decoder, mut streamed) = (Decoder::default(), String::new());
            bytes.chunks(random.random_range(1..6)).for_each(|piece| streamed += decoder.push_bytes(piece));
            streamed += decoder.finish();
            assert_eq!(streamed, String::from_utf8_lossy(&bytes), "{bytes:x?}");
        }
    }
}

//! Cuts streamed text at a stop string.

/// Passes text through until a stop string appears, holding back only what may be the start of one.
///
/// The first string to be complete wins, and the longest among those that end together. So the result does
/// not depend on how the text was cut into pieces.
#[derive(Clone, Debug, Default)]
pub struct StopMatcher {
    patterns: Vec<Pattern>,
    /// The text that the last call released, then the text that is held.
    buffer: String,
    released: usize,
    matched: Option<usize>,
}

impl StopMatcher {
    /// Empty strings are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty());
        Self { patterns: stops.map(Pattern::new).collect(), ..Self::default() }
    }

    /// Returns the text that is now known to come before any stop string. After a match it returns nothing.
    pub fn push(&mut self, text: &str) -> &str {
        self.buffer.drain(..std::mem::take(&mut self.released));
        if self.matched.is_some() {
            return "";
        }
        let held = self.buffer.len();
        self.buffer.push_str(text);
        for (offset, byte) in text.bytes().enumerate() {
            self.patterns.iter_mut().for_each(|pattern| pattern.advance(byte));
            let complete = self.patterns.iter().enumerate().filter(|(_, pattern)| pattern.is_complete());
            if let Some((index, pattern)) = complete.max_by_key(|(_, pattern)| pattern.progress) {
                self.matched = Some(index);
                self.buffer.truncate(held + offset + 1 - pattern.progress);
                return self.release(0);
            }
        }
        self.release(self.patterns.iter().map(|pattern| pattern.progress).max().unwrap_or(0))
    }

    /// The stop string that ended the text, once one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.patterns[index].text.as_str())
    }

    /// Ends the stream, and returns the text that was held for a match that never came.
    pub fn finish(&mut self) -> &str {
        self.buffer.drain(..self.released);
        self.patterns.iter_mut().for_each(|pattern| pattern.progress = 0);
        self.release(0)
    }

    fn release(&mut self, hold: usize) -> &str {
        self.released = self.buffer.len() - hold;
        &self.buffer[..self.released]
    }
}

/// A Knuth-Morris-Pratt matcher, so that a long stop string costs no more per byte than a short one.
#[derive(Clone, Debug)]
struct Pattern {
    text: String,
    /// For each length of prefix, the length of its longest proper suffix that is a prefix too.
    fallback: Vec<usize>,
    /// The length of the longest prefix that the stream ends with.
    progress: usize,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { text, fallback: vec![0, 0], progress: 0 };
        for at in 1..pattern.text.len() {
            pattern.advance(pattern.text.as_bytes()[at]);
            pattern.fallback.push(pattern.progress);
        }
        Self { progress: 0, ..pattern }
    }

    fn advance(&mut self, byte: u8) {
        let text = self.text.as_bytes();
        while self.progress > 0 && text[self.progress] != byte {
            self.progress = self.fallback[self.progress];
        }
        self.progress += usize::from(text[self.progress] == byte);
    }

    fn is_complete(&self) -> bool {
        self.progress == self.text.len()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn held_text_is_delivered_at_the_end() {
        let mut matcher = StopMatcher::new(["B\nX", ""]);
        assert_eq!(matcher.push("A B"), "A ");
        assert_eq!(matcher.finish(), "B");
        assert_eq!(matcher.matched(), None);
    }

    #[test]
    fn a_match_never_leaks() {
        let mut matcher = StopMatcher::new(["B\nX"]);
        assert_eq!(
            ["A B", "\n", "B\n", "XY", "Z"].map(|text| matcher.push(text).to_owned()),
            ["A ", "", "B\n", "", ""]
        );
        assert_eq!(matcher.finish(), "");
        assert_eq!(matcher.matched(), Some("B\nX"));
    }

    #[test]
    fn agrees_with_a_search_of_the_whole_text() {
        let mut random = StdRng::seed_from_u64(2);
        let mut word = |longest| -> String {
            (0..random.random_range(1..=longest))
                .map(|_| *['a', 'é', 'è'].choose(&mut random).unwrap())
                .collect()
        };
        for _ in 0..3000 {
            let stops = [word(6), word(6)];
            let pieces: Vec<String> = (0..6).map(|_| word(3)).collect();
            let text = pieces.concat();
            let first = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();

            let (mut matcher, mut streamed) = (StopMatcher::new(&stops), String::new());
            pieces.iter().for_each(|piece| streamed += matcher.push(piece));
            streamed += matcher.finish();
            assert_eq!(
                streamed,
                text[..first.map_or(text.len(), |(_, start)| start)],
                "{stops:?} in {pieces:?}"
            );
            assert_eq!(matcher.matched(), first.map(|(end, start)| &text[start..end]));
        }
    }
}

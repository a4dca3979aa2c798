//! SentencePiece's precompiled normalizer: a trie from runs of bytes to their replacements.
//!
//! ```text
//! the trie's bytes (u32) | the trie, a double array of u32 | the replacements, each ended by a zero
//! ```

use unicode_segmentation::UnicodeSegmentation;

/// The `tokenizers` package looks up a grapheme whole only if it has fewer bytes than this.
const LONG_GRAPHEME: usize = 6;

#[derive(Default)]
pub struct CharacterMap {
    nodes: Vec<Node>,
    replacements: String,
}

#[derive(Clone, Copy)]
struct Node(u32);

impl CharacterMap {
    /// No bytes at all are a map that changes nothing.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::default());
        }
        let (length, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let nodes = trie.as_chunks().0.iter().map(|&word| Node(u32::from_le_bytes(word))).collect();
        Some(Self { nodes, replacements: str::from_utf8(replacements).ok()?.to_owned() })
    }

    pub fn apply(&self, text: &str) -> String {
        let mut result = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            match (grapheme.len() < LONG_GRAPHEME).then(|| self.replacement(grapheme)).flatten() {
                Some(replacement) => result += replacement,
                None => {
                    let characters = grapheme.split_inclusive(|_| true);
                    result
                        .extend(characters.map(|character| self.replacement(character).unwrap_or(character)));
                }
            }
        }
        result
    }

    /// That of the shortest key with which `text` starts.
    fn replacement(&self, text: &str) -> Option<&str> {
        let mut children = self.nodes.first()?.offset();
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            let place = children ^ usize::from(byte);
            let node = self.nodes.get(place).filter(|node| node.label() == u32::from(byte))?;
            children = place ^ node.offset();
            if node.ends_key() {
                return self.replacements.get(self.nodes.get(children)?.value()..)?.split('\0').next();
            }
        }
        None
    }
}

impl Node {
    /// The top bit marks a node that holds a value, and so matches no byte.
    fn label(self) -> u32 {
        self.0 & 0x8000_00ff
    }

    fn ends_key(self) -> bool {
        self.0 & 0x100 != 0
    }

    fn offset(self) -> usize {
        let shift = if self.0 & 0x200 == 0 { 0 } else { 8 };
        ((self.0 >> 10) << shift) as usize
    }

    fn value(self) -> usize {
        (self.0 & 0x7fff_ffff) as usize
    }
}

//! The replies with vectors or scores, in pieces.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

/// The vectors in one piece of a reply.
const PIECE_VECTORS: usize = 8;

pub enum Form {
    Floats,
    /// Of little-endian float32.
    Base64,
    /// llama-server's: a bare list, with each vector in a list of its own.
    Native,
    /// The `top` best, with their `documents` if those are given. A bare one is only the list.
    Ranking {
        top: usize,
        is_bare: bool,
        documents: Option<Vec<String>>,
    },
}

impl Form {
    pub fn bytes(&self) -> usize {
        let Self::Ranking { documents: Some(documents), .. } = self else { return 0 };
        documents.iter().map(|document| 2 * document.len()).sum()
    }

    /// `numbers` has `width` for each text.
    pub fn write(
        self,
        numbers: Vec<f32>,
        width: usize,
        model: String,
        tokens: usize,
    ) -> Box<dyn Iterator<Item = String> + Send> {
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        let opening = format!(r#"{{"object":"list","model":{},"usage":{usage},"#, Value::from(model));
        let (opening, closing) = match &self {
            Self::Native | Self::Ranking { is_bare: true, .. } => ("[".to_owned(), "]"),
            Self::Floats | Self::Base64 => (opening + r#""data":["#, "]}"),
            Self::Ranking { .. } => (opening + r#""results":["#, "]}"),
        };
        if let Self::Ranking { top, is_bare, documents } = self {
            let mut order = Vec::from_iter(0..numbers.len());
            order.sort_by(|&a, &b| numbers[b].total_cmp(&numbers[a]));
            let result = |index: usize| {
                let document = documents.as_ref().map(|documents| documents[index].as_str());
                result(index, numbers[index], document, is_bare).to_string()
            };
            let results = Vec::from_iter(order.into_iter().take(top).map(result)).join(",");
            return Box::new([opening + &results + closing].into_iter());
        }

        let count = numbers.len() / width;
        let piece = move |first: usize| {
            let end = count.min(first + PIECE_VECTORS);
            let items = (first..end).map(|index| self.item(index, &numbers[index * width..][..width]));
            let (before, after) =
                (if first == 0 { &opening } else { "," }, if end == count { closing } else { "" });
            [before, &Vec::from_iter(items).join(","), after].concat()
        };
        Box::new((0..count).step_by(PIECE_VECTORS).map(piece))
    }

    fn item(&self, index: usize, vector: &[f32]) -> String {
        let floats = || serde_json::to_string(vector).expect("numbers always serialize");
        let embedding = match self {
            Self::Native => return format!(r#"{{"index":{index},"embedding":[{}]}}"#, floats()),
            Self::Base64 => {
                let bytes = Vec::from_iter(vector.iter().flat_map(|number| number.to_le_bytes()));
                format!("\"{}\"", BASE64_STANDARD.encode(bytes))
            }
            _ => floats(),
        };
        format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
    }
}

fn result(index: usize, score: f32, document: Option<&str>, is_bare: bool) -> Value {
    let mut result = json!({"index": index});
    result[if is_bare { "score" } else { "relevance_score" }] = score.into();
    match document {
        Some(text) if is_bare => result["text"] = text.into(),
        Some(text) => result["document"] = json!({"text": text}),
        None => {}
    }
    result
}

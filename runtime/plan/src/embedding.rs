//! Plans that turn each text into one row: its vector, or its scores as a document for a query.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The first entry point of such a plan, in place of [`LOGITS`](crate::LOGITS).
pub const EMBED: &str = "embed";
/// Its output, with a row for each text.
pub const POOLED: &str = "pooled";
/// Its input in some plans: 0 for a token of a pair's first text, and 1 for one of the second.
pub const TOKEN_TYPES: &str = "token_types";

/// How the rows of a text's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pooling {
    Mean,
    /// The first token's row.
    Cls,
    Last,
    /// A classifier scores the text, which is a query and a document.
    Rank,
}

/// What a caller of [`EMBED`] must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Embedding {
    pub pooling: Pooling,
    /// The output of a text must be its first token, and otherwise its last.
    pub selects_first: bool,
    /// A score is the first column's share in a softmax of the row, and otherwise that column itself.
    pub softmax: bool,
}

impl Pooling {
    const NAMES: [(Self, &str); 4] =
        [(Self::Mean, "mean"), (Self::Cls, "cls"), (Self::Last, "last"), (Self::Rank, "rank")];
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Pooling {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.iter().find(|(_, name)| *name == text);
        found.map(|&(pooling, _)| pooling).ok_or("expected mean, cls, last or rank: a text has one vector")
    }
}

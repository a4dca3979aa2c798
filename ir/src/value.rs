//! The types of values.

use serde::{Deserialize, Serialize};

use crate::Selection;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ValueId(pub u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    /// Unique in its graph.
    pub name: String,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    Activation(Activation),
    /// No operation produces a weight.
    Weight(Weight),
    /// State that outlives the step, as it stands after this step's write.
    Cache(Cache),
    /// For each token and head, a number for every position that the token sees. It never
    /// reaches memory.
    Scores {
        rows: Rows,
        heads: u32,
        window: Option<u32>,
    },
    /// For each row, `used` different experts and a factor for each.
    Routing {
        rows: Rows,
        experts: u32,
        used: u32,
    },
    /// The choices of a routing, sorted by expert and cut into tiles of at most `tile`.
    ExpertTiles {
        rows: Rows,
        experts: u32,
        used: u32,
        tile: u32,
    },
    /// For each token, a number for every row that it sees of a cache with this stride.
    Relevance {
        stride: u32,
    },
    /// For each token, some positions up to its own.
    Positions(Selection),
    /// The experts of a routing that one device computes, and where their weights are.
    ExpertTable {
        rows: Rows,
        experts: u32,
    },
}

/// What the rows of an activation stand for. Their count is an input of the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rows {
    Tokens,
    /// The tokens whose logits are wanted.
    Outputs,
}

/// A matrix. Heads and chosen experts lie side by side in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Activation {
    pub rows: Rows,
    pub width: u32,
    pub encoding: Encoding,
}

/// How an activation is stored. Only matmuls read the narrow encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    F32,
    /// Signed bytes with one scale for every `block` columns.
    Int8 {
        block: u32,
    },
    /// Half floats in the order of MMA fragments. A matmul reads `span` columns at a time.
    F16 {
        span: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Weight {
    pub shape: WeightShape,
    /// The name of the source tensors' number format, such as `Q4_K`.
    pub format: String,
    pub source: WeightSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightShape {
    Vector {
        length: u32,
    },
    /// `count` matrices, one per head or expert. A row yields one column of a matmul.
    Matrices {
        count: u32,
        rows: u32,
        columns: u32,
    },
}

/// How a weight derives from a model's tensors. A source tensor is a list of rows, whatever its
/// rank; each element of a vector counts as a row. The fields apply in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WeightSource {
    /// Which of a plan's models has the tensors. Two models may give a tensor the same name and shape.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub model: u32,
    /// One tensor, or one for each matrix.
    pub tensors: Vec<String>,
    pub slice: Option<RowSlice>,
    pub pairing: Option<Pairing>,
    /// Each matrix is the transpose of its source rows.
    pub transposed: bool,
}

/// Of every `period` rows, the `count` that start at `offset`. An offset may pass whole periods,
/// and a vector may end before its source does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowSlice {
    pub period: u32,
    pub offset: u32,
    pub count: u32,
}

/// Interleaves the two halves of the first `rotated` rows of each head: rows `2i` and `2i + 1`
/// come from `i` and `i + rotated / 2`. Applied to queries and keys alike it leaves their dot products
/// unchanged, and turns a rope over halves into one over adjacent pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pairing {
    pub head_size: u32,
    pub rotated: u32,
}

/// One row of `heads * head_size` numbers for each position of each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cache {
    pub heads: u32,
    pub head_size: u32,
    pub format: CacheFormat,
    /// A token sees this many positions, up to its own. Without a window it sees all up to its own.
    pub window: Option<u32>,
    /// A *compressed* cache has one row for every so many positions, which a token sees from the last of them on.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub stride: u32,
    /// It holds only the step's own tokens, one after another, and ends with the step as an activation does.
    /// Every span is then a whole sequence.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub packed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheFormat {
    Q4_0,
    Q8_0,
    F16,
}

impl Type {
    /// A float32 activation.
    pub fn floats(rows: Rows, width: u32) -> Self {
        Self::Activation(Activation { rows, width, encoding: Encoding::F32 })
    }

    pub fn rows(&self) -> Option<Rows> {
        match *self {
            Self::Activation(Activation { rows, .. })
            | Self::Routing { rows, .. }
            | Self::Scores { rows, .. }
            | Self::ExpertTable { rows, .. }
            | Self::ExpertTiles { rows, .. } => Some(rows),
            Self::Cache(_) | Self::Relevance { .. } | Self::Positions(_) => Some(Rows::Tokens),
            Self::Weight(_) => None,
        }
    }

    /// The same type over other rows. A type with no choice of rows stays as it is.
    pub fn with_rows(mut self, new_rows: Rows) -> Self {
        if let Self::Activation(Activation { rows, .. })
        | Self::Routing { rows, .. }
        | Self::Scores { rows, .. }
        | Self::ExpertTable { rows, .. }
        | Self::ExpertTiles { rows, .. } = &mut self
        {
            *rows = new_rows;
        }
        self
    }
}

impl WeightSource {
    /// A tensor of the first model, as it stands.
    pub fn tensor(name: impl Into<String>) -> Self {
        Self { model: 0, tensors: vec![name.into()], slice: None, pairing: None, transposed: false }
    }
}

pub(crate) fn one() -> u32 {
    1
}

pub(crate) fn is_one(number: &u32) -> bool {
    *number == 1
}

pub(crate) fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// How many of an attention's operands come before its *reach*, which narrows or widens what a token sees:
///
/// | Reach | A token sees |
/// |---|---|
/// | `()` | Every row of the caches, up to its position |
/// | `(positions)` | The rows at its chosen positions |
/// | `(recent)`, `(positions, recent)` | Also the rows of a cache with a window, as if they were of the one other cache |
///
/// The first operand of each pair is no cache.
pub fn paired_operands<'a>(operands: impl IntoIterator<Item = &'a Type>) -> usize {
    let firsts = operands.into_iter().step_by(2);
    2 * firsts.take_while(|ty| matches!(ty, Type::Activation(_) | Type::Scores { .. })).count()
}

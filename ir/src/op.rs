//! The operations. Each has one result.

use serde::{Deserialize, Serialize};

use crate::value::{is_one, is_zero, one};
use crate::{Blend, CacheFormat, Encoding, NgramHash, StreamFactors};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// `(table)`: for each token, one row of a matrix. `(table, digits)`: several, side by side.
    Embed(EmbedIndex),
    /// `()`: for each token, the [digits](crate::DIGIT_BASE) of its id plus one, and zeros up to 16 columns.
    TokenDigits,
    /// `(digits...)`: given those of the tokens before, the latest first, the digits of a row for each head.
    HashNgrams(NgramHash),
    /// `()`: for each token, a row that the caller writes to the port which has the result's name.
    Input { width: u32 },
    /// `()` or `(x)`: for a token that stands for a row of an encoded image, some columns of that row. Any other
    /// token has zeros, or its row of `x`.
    ImageRows(ImageRows),
    /// `(x)`
    Unary(Unary),
    /// `(x, y)`: `y` is a vector repeated along the row, or an activation stretched to its width: each of
    /// its columns meets an equal run of the row's.
    ///
    /// `(x, y, routing)`: the vector `y` has a part for each expert, and the `i`th slice of the row
    /// meets the part of the `i`th chosen one. A part is as long as a slice, or one number.
    Binary(Binary),
    /// `(x)`: `count` columns of the row.
    Columns { first: u32, count: u32 },
    /// `(x)`: `count` columns of a row or of a vector, each `times` in a row.
    Spread { first: u32, count: u32, times: u32 },
    /// `(x, y)`: both rows, side by side.
    Concat,
    /// `(x)`: every `from` columns become `to`, by a cut or with zeros behind them.
    Resize { from: u32, to: u32 },
    /// `(x)`: the row of the token that lies `lag` earlier in the same span, or zeros if there is none.
    Earlier { lag: u32 },
    /// `(x)`: scales every `group` columns to a mean square of one, after subtracting their mean
    /// if `centered`.
    Norm { group: u32, epsilon: f32, centered: bool },
    /// `(x)`: the sum of every `group` columns.
    Sum { group: u32 },
    /// `(x)` or `(x, factors)`: see [`Blend`].
    Blend(Blend),
    /// `(logits, scales, biases)`: see [`StreamFactors`].
    StreamFactors(StreamFactors),
    /// `()` or `(divisors)`: for each token, the cosine and sine of each pair's angle,
    /// interleaved. A vector of divisors divides the frequencies.
    Angles(Angles),
    /// `()`: for each token, the one number `1 + scale * ln(1 + floor(position / length))`.
    Temperature { length: u32, scale: f32 },
    /// `(x, angles)`: turns adjacent pairs at the start of each head, as many as there are angles.
    Rope { head_size: u32 },
    /// `(x)`: multiplies every `size` columns by the orthonormal Walsh-Hadamard matrix, which is its
    /// own inverse.
    Hadamard { size: u32 },
    /// `(x)`: the rows of the tokens whose logits are wanted.
    SelectOutputs,
    /// `(x)`: for each output, one row made from those of several tokens.
    Collect(Pool),
    /// `(x)`: the same numbers, rounded to what a matmul reads.
    #[serde(alias = "encode")]
    Quantize(Encoding),
    /// `(x)`: a copy of floats or of a routing, from the device of its producer to that of this node.
    /// `(x, expert table)`: a copy that only the table's experts need.
    Transfer,
    /// `(weight, x)` or `(weight, x, routing or expert tiles)`.
    ///
    /// Without a routing, matrix `i` multiplies the `i`th slice of the row. With one, the matrix of
    /// the `i`th chosen expert multiplies the whole row if that is one slice wide, and its `i`th
    /// slice otherwise. The results lie side by side. With an expert table as its fourth operand, only the
    /// slices of that table's experts are defined.
    #[serde(alias = "product")]
    Matmul,
    /// `(logits)` or `(logits, bias)`: chooses experts. The bias counts only in the choice.
    /// `(logits, table)`, by token: the vector lists the experts of each token id.
    Route(Route),
    /// `(routing)`
    TileByExpert { tile: u32 },
    /// `(routing)`: the experts that the host computes in this step. The engine chooses them.
    Dispatch,
    /// `(the host's expert table)`: all the other experts, whose weights a GPU has in its cache or gets over
    /// the link. They come in waves, and the [matmuls that read them](crate::Graph::wave) run once for each.
    Stream,
    /// `(x, routing)` or `(x, routing, expert table)`: the sum of the row's slices, each times its expert's
    /// factor. With a table, only its experts count.
    Combine,
    /// `(x)`: stores each token's row at its position. The result is the KV cache.
    /// With a stride, only tokens that end a block of so many positions store theirs.
    CacheWrite {
        heads: u32,
        format: CacheFormat,
        window: Option<u32>,
        #[serde(default = "one", skip_serializing_if = "is_one")]
        stride: u32,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        packed: bool,
    },
    /// `(values)` or `(values, gates)`, both caches: for a token that ends a block of `stride` positions, each
    /// column's mean over the block, weighed by the softmax of its gates. The last head stands for that block, and
    /// each head before for one block earlier. Other tokens get zeros.
    Pool { stride: u32 },
    /// `(queries, keys)` or `(queries, keys, weights)`, an *indexer*: for each row that the token sees of a cache
    /// with one head, the weighted sum of the query heads' dot products with it, where those are positive.
    Relevance,
    /// `(relevance)`: see [`Selection`](crate::Selection).
    TopK { count: u32, whole_blocks: bool },
    /// `(cache)`: the row that lies `lag` positions before each token's, or zeros before the first.
    CacheRead { lag: u32 },
    /// `(queries, keys, ...)`: `scale` times the sum, over the pairs of operands, of each query
    /// head's dot products with its key head at each position that the token sees in the KV cache.
    /// Consecutive query heads share a key head. With a `cap`, a score `s` becomes
    /// `cap * tanh(s / cap)`. A [reach](crate::paired_operands) may follow the pairs.
    Scores {
        scale: f32,
        cap: Option<f32>,
        #[serde(default, skip_serializing_if = "Sight::is_causal")]
        sight: Sight,
    },
    /// `(scores)` or `(scores, sinks)`. A head's sink is one more score, whose share is dropped.
    Softmax,
    /// `(scores, values)`: for each head, the sum of its value rows times their scores. The reach of
    /// the scores follows.
    Mix,
    /// `(x, taps...)`: each column's sum over the latest positions of the sequence, each times its
    /// vector. The last tap meets the token's own row. Rows before the first position are zero.
    Convolve,
    /// `(x, log decays, strengths)` or `(queries, keys, values, log decays, strengths)`: see [`DeltaRule`].
    DeltaRule(DeltaRule),
    /// `(x, log decays, steps, skips)`: see [`StateSpace`].
    StateSpace(StateSpace),
}

/// Where the positions that a token sees end. A window counts back from the token's position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sight {
    /// With its own.
    #[default]
    Causal,
    /// With the last of its span.
    Span,
    /// As far ahead as its window reaches back, within its span.
    Around,
    /// With its own, but in a span of an image's rows with the last of those.
    Image,
    /// Before its sequence's first draft, whose position it takes for its own. Its span has no other token.
    Settled,
}

impl Sight {
    pub fn is_causal(&self) -> bool {
        *self == Self::Causal
    }
}

/// The gated delta rule. A row of `x` holds `key_heads` queries, as many keys, and then a value for
/// each head. Head `h` reads query and key `h % key_heads`, each divided by `sqrt(|.|² + epsilon)`.
///
/// A head keeps a square matrix `S` for each sequence, which is zero before the first position:
///
/// ```text
/// S = S * exp(log decay)
/// S = S + key ⊗ strength * (value - key · S)
/// result = query · S / sqrt(head_size)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeltaRule {
    pub key_heads: u32,
    pub head_size: u32,
    pub epsilon: f32,
    /// Consecutive heads share a query and a key instead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub consecutive: bool,
    /// A head has a decay for each number of its key, and so for each row of `S`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub decays_by_key: bool,
}

/// The scan of Mamba-2. A row of `x` holds a value for each head, then `groups` keys, and as many queries.
/// Consecutive heads share those. A head keeps a matrix `S` of `state_size` by `head_size`:
///
/// ```text
/// S = S * exp(log decay) + key ⊗ step * value
/// result = query · S + skip * value
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateSpace {
    pub groups: u32,
    pub state_size: u32,
    pub head_size: u32,
}

impl DeltaRule {
    pub fn new(key_heads: u32, head_size: u32, epsilon: f32) -> Self {
        Self { key_heads, head_size, epsilon, consecutive: false, decays_by_key: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EmbedIndex {
    Token,
    Position,
    /// The position modulo the table's rows.
    Cycle,
    /// Each two [digits](crate::DIGIT_BASE) of the second operand.
    Given,
    /// The caller writes an index for each token, to the port which has the result's name. One past the
    /// table stands for its last row.
    Input,
}

/// `count` columns from `first`, of a buffer that an image encoder has filled with up to `rows` rows of `width`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageRows {
    pub first: u32,
    pub count: u32,
    pub rows: u32,
    pub width: u32,
}

/// The tokens whose rows make that of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pool {
    /// The mean over the span of the output's token.
    Span,
    /// The mean over this many tokens, which end with the output's.
    Mean(u32),
    /// The rows of those tokens, side by side.
    Join(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unary {
    Silu,
    /// The tanh approximation.
    Gelu,
    /// `x` times the normal distribution's share below `x`.
    GeluErf,
    Sigmoid,
    Tanh,
    /// `ln(1 + exp(x))`
    Softplus,
    /// `sign(x) * sqrt(max(|x|, least))`
    SignedRoot {
        least: f32,
    },
    Scale(f32),
    Offset(f32),
    Clamp {
        low: f32,
        high: f32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    Add,
    Mul,
}

/// Pair `i` turns by `position * frequency(i)`. Cosines and sines are multiplied by `magnitude`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Angles {
    pub pairs: u32,
    pub base: f32,
    /// Multiplies every frequency, or with a ramp only the low ones.
    pub scale: f32,
    /// YaRN: the pairs between which the frequency blends from unscaled to scaled.
    pub ramp: Option<(f32, f32)>,
    pub magnitude: f32,
    /// The position is that of [`Sight::Settled`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settled: bool,
    /// So many of the pairs come first and do not turn. The others count from there.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unturned: u32,
    /// The position is rounded down to a multiple of this.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub stride: u32,
    /// Pairs turn the other way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub backward: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sections: Option<Sections>,
}

/// M-RoPE: a token has a position in time, in height and in width, and each pair turns by one of them. Text has
/// the same on all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sections {
    /// The pairs of each axis.
    pub pairs: [u32; 3],
    /// The axes take turns, and do not follow each other.
    pub interleaved: bool,
}

impl Sections {
    pub fn axis(self, pair: u32) -> u32 {
        let [time, height, width] = self.pairs;
        let pair = pair % time.saturating_add(height).saturating_add(width).max(1);
        match self.interleaved {
            true if pair / 3 < self.pairs[pair as usize % 3] => pair % 3,
            true => 0,
            false => u32::from(pair >= time) + u32::from(pair >= time.saturating_add(height)),
        }
    }
}

impl Angles {
    pub fn plain(pairs: u32, base: f32) -> Self {
        let (settled, unturned, stride, backward) = (false, 0, 1, false);
        Self {
            pairs,
            base,
            scale: 1.0,
            ramp: None,
            magnitude: 1.0,
            settled,
            unturned,
            stride,
            backward,
            sections: None,
        }
    }

    pub fn frequency(&self, pair: u32) -> f32 {
        let Some(pair) = pair.checked_sub(self.unturned) else { return 0.0 };
        let plain = f64::from(self.base).powf(-f64::from(pair) / f64::from(self.pairs - self.unturned));
        let plain = if self.backward { -plain } else { plain };
        let scaled_share = self.ramp.map_or(1.0, |(low, high)| {
            f64::from(((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0))
        });
        (plain * (1.0 - scaled_share + scaled_share * f64::from(self.scale))) as f32
    }
}

/// Among equal scores, the lower expert wins.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub used: u32,
    pub gating: Gating,
    pub groups: Option<ExpertGroups>,
    /// Divides the chosen factors by their sum, before `scale`.
    pub normalize: bool,
    pub scale: f32,
    /// A table chooses the experts, and the logits give only their factors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// The root of the softplus.
    RootSoftplus,
}

/// Experts come from the `used` of `count` equal groups whose two best scores have the largest sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: u32,
    pub used: u32,
}

impl Op {
    /// Whether a row of the result is a short loop over one row of each operand. Any set of these
    /// can share a loop, alone or at either end of a larger kernel.
    pub fn is_rowwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_)
                | Self::Binary(_)
                | Self::Columns { .. }
                | Self::Spread { .. }
                | Self::Resize { .. }
                | Self::Earlier { .. }
                | Self::Norm { .. }
                | Self::Blend(_)
                | Self::Pool { .. }
                | Self::TokenDigits
                | Self::Angles(_)
                | Self::Temperature { .. }
                | Self::Rope { .. }
                | Self::Hadamard { .. }
                | Self::SelectOutputs
                | Self::Collect(_)
                | Self::Input { .. }
                | Self::ImageRows(_)
                | Self::Concat
                | Self::Quantize(_)
                | Self::Combine
                | Self::CacheWrite { .. }
                | Self::CacheRead { .. }
        )
    }

    /// Whether it carries state of a fixed size from each token of a sequence to the next. Unlike a
    /// KV cache, such state cannot be cut back to an earlier position.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::Convolve | Self::DeltaRule(_) | Self::StateSpace(_))
    }
}

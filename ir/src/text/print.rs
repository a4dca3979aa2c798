//! Writing the text form.

use std::fmt::{self, Display, Formatter};

use crate::{Binary, CacheFormat, Encoding, Op, Rows, Type, Unary, WeightShape};

impl Op {
    /// Its name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Unary(Unary::Silu) => "silu",
            Self::Unary(Unary::Gelu) => "gelu",
            Self::Unary(Unary::Sigmoid) => "sigmoid",
            Self::Unary(Unary::Tanh) => "tanh",
            Self::Unary(Unary::Scale(_)) => "scale",
            Self::Binary(Binary::Add) => "add",
            Self::Binary(Binary::Mul) => "mul",
            Self::Norm { .. } => "norm",
            Self::Angles(_) => "angles",
            Self::Rope { .. } => "rope",
            Self::SelectOutputs => "select_outputs",
            Self::Encode(_) => "encode",
            Self::Product => "product",
            Self::Route(_) => "route",
            Self::TileByExpert { .. } => "tile_by_expert",
            Self::Combine => "combine",
            Self::CacheWrite { .. } => "cache_write",
            Self::Scores { .. } => "scores",
            Self::Softmax => "softmax",
            Self::Mix => "mix",
        }
    }
}

/// A weight shows its format and shape, but not its source.
impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Activation(x) => write!(f, "{}[{}, {}]", x.encoding, x.rows, x.width),
            Self::Weight(weight) => write!(f, "{}{}", weight.format, weight.shape),
            Self::Cache(cache) => write!(f, "cache[{}, {}, {}]", cache.format, cache.heads, cache.head_size),
            Self::Scores { heads } => write!(f, "scores[{heads}]"),
            Self::Routing { rows, experts, used } => write!(f, "routing[{rows}, {used} of {experts}]"),
            Self::ExpertTiles { rows, experts, used, tile } => {
                write!(f, "tiles/{tile}[{rows}, {used} of {experts}]")
            }
        }
    }
}

impl Display for WeightShape {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Vector { length } => write!(f, "[{length}]"),
            Self::Matrices { count: 1, rows, columns } => write!(f, "[{rows}, {columns}]"),
            Self::Matrices { count, rows, columns } => write!(f, "[{count}, {rows}, {columns}]"),
        }
    }
}

impl Display for Encoding {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::F32 => f.write_str("f32"),
            Self::Int8 { block } => write!(f, "i8/{block}"),
            Self::F16 { span } => write!(f, "f16/{span}"),
        }
    }
}

impl Display for Rows {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Tokens => "tokens",
            Self::Outputs => "outputs",
        })
    }
}

impl Display for CacheFormat {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Q4_0 => "q4_0",
            Self::Q8_0 => "q8_0",
            Self::F16 => "f16",
        })
    }
}

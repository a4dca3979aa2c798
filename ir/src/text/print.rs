//! Writing the text form.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};

use super::is_word_character;
use crate::{
    Angles, Binary, Blend, Cache, CacheFormat, DeltaRule, EmbedIndex, Encoding, Gating, Graph, ImageRows,
    NgramHash, Node, Op, Operation, Pool, Route, Rows, Sections, Sight, StateSpace, StreamFactors, Type,
    Unary, Value, Weight, WeightShape, WeightSource,
};

/// The text form of a graph or of one of its layers, with optional comments.
pub struct Listing<'a> {
    pub graph: &'a Graph,
    pub layer: Option<u32>,
    /// The comment above each node of [`Graph::schedule`]. Missing and empty ones are left out.
    pub comments: &'a [String],
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Listing { graph: self, layer: None, comments: &[] }.fmt(f)
    }
}

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.write(f, &|_| true)
    }
}

impl Listing<'_> {
    /// Only the nodes whose place in [`Graph::schedule`] passes the test.
    pub fn with_nodes(&self, is_shown: impl Fn(usize) -> bool) -> impl Display {
        fmt::from_fn(move |f| self.write(f, &is_shown))
    }

    fn write(&self, f: &mut Formatter, is_shown: &dyn Fn(usize) -> bool) -> fmt::Result {
        let graph = self.graph;
        let mut declared = HashSet::new();
        let (mut layer, mut device) = (None, 0);
        for (index, id) in graph.schedule().into_iter().enumerate() {
            let node = graph.node(id);
            if !is_shown(index) || self.layer.is_some() && node.layer != self.layer {
                continue;
            }
            if node.layer != layer {
                layer = node.layer;
                match layer {
                    Some(layer) => writeln!(f, "\nlayer {layer}")?,
                    None => writeln!(f, "\nlayer none")?,
                }
            }
            if node.device != device {
                device = node.device;
                writeln!(f, "device {device}")?;
            }
            for input in node.inputs() {
                match graph.value(input) {
                    Value { name, ty: Type::Weight(weight) } if declared.insert(input) => {
                        write_weight(f, name, weight)?
                    }
                    Value { name, ty: Type::Cache(cache) }
                        if graph.is_given(input) && declared.insert(input) =>
                    {
                        write_cache(f, name, cache)?
                    }
                    _ => {}
                }
            }
            for line in self.comments.get(index).into_iter().flat_map(|comment| comment.lines()) {
                writeln!(f, "# {line}")?;
            }
            write_node(f, graph, node)?;
        }
        match graph.output {
            Some(output) if self.layer.is_none() => writeln!(f, "output {}", Name(&graph.value(output).name)),
            _ => Ok(()),
        }
    }
}

impl Op {
    /// Its settings in the text form, such as `group=64, epsilon=1e-5`.
    pub fn attributes_text(&self) -> String {
        attributes(self).join(", ")
    }

    /// Its name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Input { .. } => "input",
            Self::ImageRows(_) => "image_rows",
            Self::Concat => "concat",
            Self::Collect(Pool::Span | Pool::Mean(_)) => "mean",
            Self::Collect(Pool::Join(_)) => "join",
            Self::Unary(Unary::GeluErf) => "gelu_erf",
            Self::Unary(Unary::Silu) => "silu",
            Self::Unary(Unary::Gelu) => "gelu",
            Self::Unary(Unary::Sigmoid) => "sigmoid",
            Self::Unary(Unary::Tanh) => "tanh",
            Self::Unary(Unary::Scale(_)) => "scale",
            Self::Unary(Unary::Softplus) => "softplus",
            Self::Unary(Unary::Offset(_)) => "offset",
            Self::Unary(Unary::Clamp { .. }) => "clamp",
            Self::Unary(Unary::SignedRoot { .. }) => "signed_root",
            Self::TokenDigits => "token_digits",
            Self::HashNgrams(_) => "hash_ngrams",
            Self::Sum { .. } => "sum",
            Self::Blend(_) => "blend",
            Self::StreamFactors(_) => "stream_factors",
            Self::Pool { .. } => "pool",
            Self::Relevance => "relevance",
            Self::TopK { .. } => "top_k",
            Self::Columns { .. } => "columns",
            Self::Spread { .. } => "spread",
            Self::Resize { .. } => "resize",
            Self::Earlier { .. } => "earlier",
            Self::CacheRead { .. } => "cache_read",
            Self::Binary(Binary::Add) => "add",
            Self::Binary(Binary::Mul) => "mul",
            Self::Norm { .. } => "norm",
            Self::Angles(_) => "angles",
            Self::Rope { .. } => "rope",
            Self::Hadamard { .. } => "hadamard",
            Self::SelectOutputs => "select_outputs",
            Self::Quantize(_) => "quantize",
            Self::Transfer => "transfer",
            Self::Matmul => "matmul",
            Self::Route(_) => "route",
            Self::TileByExpert { .. } => "tile_by_expert",
            Self::Dispatch => "dispatch",
            Self::Stream => "stream",
            Self::Combine => "combine",
            Self::CacheWrite { .. } => "cache_write",
            Self::Scores { .. } => "scores",
            Self::Softmax => "softmax",
            Self::Mix => "mix",
            Self::Convolve => "convolve",
            Self::DeltaRule(_) => "delta_rule",
            Self::StateSpace(_) => "state_space",
            Self::Temperature { .. } => "temperature",
        }
    }
}

/// A weight shows its format and shape, but not its source.
impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Activation(x) => write!(f, "{}[{}, {}]", x.encoding, x.rows, x.width),
            Self::Weight(weight) => write!(f, "{}{}", weight.format, weight.shape),
            Self::Cache(cache) => {
                write!(f, "cache[{}, {}, {}", cache.format, cache.heads, cache.head_size)?;
                cache.window.iter().try_for_each(|window| write!(f, ", last {window}"))?;
                if cache.stride > 1 {
                    write!(f, ", every {}", cache.stride)?;
                }
                f.write_str(if cache.packed { ", packed]" } else { "]" })
            }
            Self::Scores { heads, .. } => write!(f, "scores[{heads}]"),
            Self::Relevance { .. } => f.write_str("relevance"),
            Self::Positions(selection) => write!(f, "positions[{}]", selection.most()),
            Self::Routing { rows, experts, used } => write!(f, "routing[{rows}, {used} of {experts}]"),
            Self::ExpertTable { rows, experts } => write!(f, "table[{rows}, {experts} experts]"),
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

/// A name, in quotes unless it is one word.
struct Name<'a>(&'a str);

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if !self.0.is_empty() && self.0.chars().all(is_word_character) {
            return f.write_str(self.0);
        }
        f.write_str("\"")?;
        for character in self.0.chars() {
            if character.is_control() || matches!(character, '"' | '\\') {
                write!(f, "\\{:02x}", u32::from(character))?;
            } else if matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                // These would reorder or break the line on a screen.
                write!(f, "\\u{:04x}", u32::from(character))?;
            } else {
                write!(f, "{character}")?;
            }
        }
        f.write_str("\"")
    }
}

fn names<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    names.into_iter().map(|name| Name(name).to_string()).collect()
}

fn write_weight(f: &mut Formatter, name: &str, weight: &Weight) -> fmt::Result {
    write!(f, "weight {}: {}{}", Name(name), Name(&weight.format), weight.shape)?;
    let WeightSource { model, tensors, slice, pairing, transposed } = &weight.source;
    if *model != 0 {
        write!(f, " model(index={model})")?;
    }
    if *tensors != [name] {
        write!(f, " from({})", names(tensors).join(", "))?;
    }
    if let Some(slice) = slice {
        write!(f, " slice(period={}, offset={}, count={})", slice.period, slice.offset, slice.count)?;
    }
    if let Some(pairing) = pairing {
        write!(f, " pairing(head_size={}, rotated={})", pairing.head_size, pairing.rotated)?;
    }
    writeln!(f, "{}", if *transposed { " transposed" } else { "" })
}

fn write_cache(f: &mut Formatter, name: &str, cache: &Cache) -> fmt::Result {
    let Cache { heads, head_size, format, window, stride, packed } = cache;
    write!(f, "cache {}(heads={heads}, head_size={head_size}, format={format}", Name(name))?;
    window.iter().try_for_each(|window| write!(f, ", window={window}"))?;
    if *stride != 1 {
        write!(f, ", stride={stride}")?;
    }
    writeln!(f, "{})", if *packed { ", packed=true" } else { "" })
}

fn write_node(f: &mut Formatter, graph: &Graph, node: &Node) -> fmt::Result {
    if let ([operation], []) = (&node.operations[..], &node.rules[..]) {
        return write_operation(f, graph, operation);
    }
    writeln!(f, "node({}) {{", names(&node.rules).join(", "))?;
    for operation in &node.operations {
        f.write_str("  ")?;
        write_operation(f, graph, operation)?;
    }
    writeln!(f, "}}")
}

fn write_operation(f: &mut Formatter, graph: &Graph, operation: &Operation) -> fmt::Result {
    let Value { name, ty } = graph.value(operation.result);
    let mut arguments = names(operation.inputs.iter().map(|&input| &graph.value(input).name));
    arguments.extend(attributes(&operation.op));
    writeln!(f, "{} = {}({}): {ty}", Name(name), operation.op.name(), arguments.join(", "))
}

/// As one word, such as `1/3/5`.
fn list(numbers: &[impl ToString]) -> String {
    numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join("/")
}

/// An op's settings as `key=value`, without those that have their default.
fn attributes(op: &Op) -> Vec<String> {
    let mut attributes = Vec::new();
    let mut add = |wanted: bool, text: String| attributes.extend(wanted.then_some(text));
    match *op {
        Op::Embed(index) => {
            add(index == EmbedIndex::Position, "by_position=true".into());
            add(index == EmbedIndex::Input, "by_input=true".into());
            add(index == EmbedIndex::Cycle, "cycle=true".into());
            add(index == EmbedIndex::Given, "given=true".into());
        }
        Op::ImageRows(ImageRows { first, count, rows, width }) => {
            add(true, format!("first={first}, count={count}, rows={rows}, width={width}"))
        }
        Op::Input { width } => add(true, format!("width={width}")),
        Op::Collect(Pool::Mean(tokens) | Pool::Join(tokens)) => add(true, format!("tokens={tokens}")),
        Op::HashNgrams(NgramHash { ref multipliers, ref firsts, ref counts, end_token }) => {
            add(true, format!("multipliers={}, firsts={}", list(multipliers), list(firsts)));
            add(true, format!("counts={}, end_token={end_token}", list(counts)));
        }
        Op::Sum { group } => add(true, format!("group={group}")),
        Op::Blend(Blend { inputs, outputs, first }) => {
            add(true, format!("inputs={inputs}, outputs={outputs}, first={first}"))
        }
        Op::StreamFactors(StreamFactors { streams, iterations, epsilon }) => {
            add(true, format!("streams={streams}, iterations={iterations}, epsilon={epsilon:?}"))
        }
        Op::Pool { stride } => add(true, format!("stride={stride}")),
        Op::TopK { count, whole_blocks } => {
            add(true, format!("count={count}"));
            add(whole_blocks, "whole_blocks=true".into());
        }
        Op::Unary(Unary::SignedRoot { least }) => add(true, format!("least={least:?}")),
        Op::Unary(Unary::Scale(factor)) => add(true, format!("factor={factor:?}")),
        Op::Unary(Unary::Offset(by)) => add(true, format!("by={by:?}")),
        Op::Unary(Unary::Clamp { low, high }) => add(true, format!("low={low:?}, high={high:?}")),
        Op::Columns { first, count } => add(true, format!("first={first}, count={count}")),
        Op::Spread { first, count, times } => {
            add(true, format!("first={first}, count={count}, times={times}"))
        }
        Op::Resize { from, to } => add(true, format!("from={from}, to={to}")),
        Op::Earlier { lag } | Op::CacheRead { lag } => add(true, format!("lag={lag}")),
        Op::Norm { group, epsilon, centered } => {
            add(true, format!("group={group}, epsilon={epsilon:?}"));
            add(centered, "centered=true".into());
        }
        Op::Angles(Angles {
            pairs,
            base,
            scale,
            ramp,
            magnitude,
            settled,
            unturned,
            stride,
            backward,
            sections,
        }) => {
            add(true, format!("pairs={pairs}, base={base:?}"));
            add(scale != 1.0, format!("scale={scale:?}"));
            if let Some((low, high)) = ramp {
                add(true, format!("ramp_low={low:?}, ramp_high={high:?}"));
            }
            add(magnitude != 1.0, format!("magnitude={magnitude:?}"));
            add(settled, "settled=true".into());
            if let Some(Sections { pairs: [time, height, width], interleaved }) = sections {
                add(true, format!("time={time}, height={height}, width={width}"));
                add(interleaved, "interleaved=true".into());
            }
            add(unturned != 0, format!("unturned={unturned}"));
            add(stride != 1, format!("stride={stride}"));
            add(backward, "backward=true".into());
        }
        Op::Hadamard { size } => add(true, format!("size={size}")),
        Op::Rope { head_size } => add(true, format!("head_size={head_size}")),
        Op::Quantize(encoding) => add(true, format!("to={encoding}")),
        Op::Route(Route { used, gating, groups, normalize, scale, by_token }) => {
            add(true, format!("used={used}"));
            add(gating == Gating::Sigmoid, "sigmoid=true".into());
            add(gating == Gating::RootSoftplus, "root_softplus=true".into());
            add(by_token, "by_token=true".into());
            if let Some(groups) = groups {
                add(true, format!("groups={}, groups_used={}", groups.count, groups.used));
            }
            add(normalize, "normalize=true".into());
            add(scale != 1.0, format!("scale={scale:?}"));
        }
        Op::TileByExpert { tile } => add(true, format!("tile={tile}")),
        Op::CacheWrite { heads, format, window, stride, packed } => {
            add(true, format!("heads={heads}, format={format}"));
            add(stride != 1, format!("stride={stride}"));
            window.into_iter().for_each(|window| add(true, format!("window={window}")));
            add(packed, "packed=true".into());
        }
        Op::Scores { scale, cap, sight } => {
            add(true, format!("scale={scale:?}"));
            cap.into_iter().for_each(|cap| add(true, format!("cap={cap:?}")));
            add(sight == Sight::Span, "sight=span".into());
            add(sight == Sight::Image, "sight=image".into());
            add(sight == Sight::Around, "sight=around".into());
            add(sight == Sight::Settled, "sight=settled".into());
        }
        Op::DeltaRule(DeltaRule { key_heads, head_size, epsilon, consecutive, decays_by_key }) => {
            add(true, format!("key_heads={key_heads}, head_size={head_size}, epsilon={epsilon:?}"));
            add(consecutive, "consecutive=true".into());
            add(decays_by_key, "decays_by_key=true".into());
        }
        Op::StateSpace(StateSpace { groups, state_size, head_size }) => {
            add(true, format!("groups={groups}, state_size={state_size}, head_size={head_size}"));
        }
        Op::Temperature { length, scale } => add(true, format!("length={length}, scale={scale:?}")),
        Op::Unary(_)
        | Op::Binary(_)
        | Op::SelectOutputs
        | Op::Concat
        | Op::Collect(Pool::Span)
        | Op::Transfer
        | Op::Dispatch
        | Op::Stream
        | Op::Matmul
        | Op::Combine
        | Op::Softmax
        | Op::Convolve
        | Op::TokenDigits
        | Op::Relevance
        | Op::Mix => {}
    }
    attributes
}

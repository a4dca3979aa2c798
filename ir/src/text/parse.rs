//! Reading the text form.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use super::lex::{Arguments, Cursor, Parsed, convert};
use crate::{
    Angles, Binary, Blend, Cache, CacheFormat, DeltaRule, EmbedIndex, Encoding, ExpertGroups, Gating, Graph,
    ImageRows, NgramHash, Node, Op, Operation, Pairing, Pool, Route, RowSlice, Sections, Sight, StateSpace,
    StreamFactors, Type, Unary, ValueId, Weight, WeightShape, WeightSource, infer, verify,
};

const LONGEST_TEXT_MIB: usize = 32;
const LONGEST_LINE_MIB: usize = 1;
/// Verifying a node and scheduling a layer take time by the square of these.
const MOST_OPERANDS_IN_A_NODE: usize = 1024;
const MOST_OPERATIONS_IN_A_LAYER: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct ParseError {
    /// Counted from one. A fault of the whole graph has the last line.
    pub line: usize,
    pub reason: String,
}

/// Reads and verifies a graph.
impl FromStr for Graph {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut parser = Parser::default();
        let mut line = 1;
        if text.len() > LONGEST_TEXT_MIB << 20 {
            return Err(ParseError {
                line,
                reason: format!("the text is longer than {LONGEST_TEXT_MIB} MiB"),
            });
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        for (number, content) in (1..).zip(text.lines()) {
            line = number;
            parser.line(&mut Cursor(content)).map_err(|reason| ParseError { line, reason })?;
        }
        if parser.open.is_some() {
            return Err(ParseError { line, reason: "a node is not closed".into() });
        }
        verify(&parser.graph).map_err(|error| ParseError { line, reason: error.0 })?;
        Ok(parser.graph)
    }
}

#[derive(Default)]
struct Parser {
    graph: Graph,
    values: HashMap<String, ValueId>,
    layer: Option<u32>,
    operations_by_layer: HashMap<Option<u32>, usize>,
    device: u32,
    /// The node whose closing brace is still to come.
    open: Option<Node>,
}

impl Parser {
    fn line(&mut self, cursor: &mut Cursor) -> Parsed<()> {
        if cursor.0.len() > LONGEST_LINE_MIB << 20 {
            return Err(format!("the line is longer than {LONGEST_LINE_MIB} MiB"));
        }
        if cursor.take('}') {
            let node = self.open.take().ok_or("no node is open")?;
            self.graph.add_node(node);
        } else if !cursor.is_at_end() {
            let word = cursor.word()?;
            match word.as_str() {
                _ if cursor.take('=') => self.operation(word, cursor)?,
                _ if self.open.is_some() => return Err("a node holds only operations".into()),
                "weight" => self.weight(cursor)?,
                "cache" => self.cache(cursor)?,
                "node" => {
                    self.open = Some(self.node(cursor.arguments()?.finish()?));
                    cursor.expect('{')?;
                }
                "layer" => {
                    let layer = cursor.word()?;
                    self.layer = (layer != "none").then(|| convert(&layer)).transpose()?;
                }
                "device" => self.device = convert(&cursor.word()?)?,
                "output" => self.graph.output = Some(self.value(&cursor.word()?)?),
                _ => return Err(cursor.expected("`=`")),
            }
        }
        if cursor.is_at_end() { Ok(()) } else { Err(cursor.expected("the end of the line")) }
    }

    fn operation(&mut self, name: String, cursor: &mut Cursor) -> Parsed<()> {
        let op_name = cursor.word()?;
        let mut arguments = cursor.arguments()?;
        let op = op(&op_name, &mut arguments)?;
        let inputs: Vec<ValueId> =
            arguments.finish()?.iter().map(|name| self.value(name)).collect::<Parsed<_>>()?;
        self.count_operation(inputs.len())?;
        let types: Vec<&Type> = inputs.iter().map(|&input| self.graph.ty(input)).collect();
        let ty = infer(&op, &types).map_err(|error| error.0)?;
        if cursor.take(':') {
            let stated = cursor.rest();
            if !stated.split_whitespace().flat_map(str::chars).eq(ty.to_string().replace(' ', "").chars()) {
                return Err(format!("{name} is {ty}, not {stated}"));
            }
        }

        let operation = Operation { op, inputs, result: self.define(name, ty)? };
        match &mut self.open {
            Some(node) => node.operations.push(operation),
            None => _ = self.graph.add_node(Node { operations: vec![operation], ..self.node(Vec::new()) }),
        }
        Ok(())
    }

    fn count_operation(&mut self, operands: usize) -> Parsed<()> {
        let earlier =
            self.open.iter().flat_map(|node| &node.operations).map(|operation| operation.inputs.len());
        if earlier.sum::<usize>() + operands > MOST_OPERANDS_IN_A_NODE {
            return Err(format!("a node has more than {MOST_OPERANDS_IN_A_NODE} operands"));
        }
        let count = self.operations_by_layer.entry(self.layer).or_default();
        *count += 1;
        if *count > MOST_OPERATIONS_IN_A_LAYER {
            return Err(format!("a layer has more than {MOST_OPERATIONS_IN_A_LAYER} operations"));
        }
        Ok(())
    }

    fn weight(&mut self, cursor: &mut Cursor) -> Parsed<()> {
        let name = cursor.word()?;
        cursor.expect(':')?;
        let format = cursor.word()?;
        let shape = match cursor.list(['[', ']'], |cursor| convert(&cursor.word()?))?[..] {
            [length] => WeightShape::Vector { length },
            [rows, columns] => WeightShape::Matrices { count: 1, rows, columns },
            [count, rows, columns] => WeightShape::Matrices { count, rows, columns },
            _ => return Err("a weight has one to three dimensions".into()),
        };
        let mut source = WeightSource::tensor(&name);
        while !cursor.is_at_end() {
            match cursor.word()?.as_str() {
                "model" => [source.model] = counts(cursor, ["index"])?,
                "from" => source.tensors = cursor.arguments()?.finish()?,
                "slice" => {
                    let [period, offset, count] = counts(cursor, ["period", "offset", "count"])?;
                    source.slice = Some(RowSlice { period, offset, count });
                }
                "pairing" => {
                    let [head_size, rotated] = counts(cursor, ["head_size", "rotated"])?;
                    source.pairing = Some(Pairing { head_size, rotated });
                }
                "transposed" => source.transposed = true,
                other => {
                    return Err(format!("expected model, from, slice, pairing or transposed, not `{other}`"));
                }
            }
        }
        self.define(name, Type::Weight(Weight { shape, format, source })).map(drop)
    }

    fn cache(&mut self, cursor: &mut Cursor) -> Parsed<()> {
        let (name, mut settings) = (cursor.word()?, cursor.arguments()?);
        let cache = Cache {
            heads: settings.required("heads")?,
            head_size: settings.required("head_size")?,
            format: cache_format(&settings.required::<String>("format")?)?,
            window: settings.optional("window")?,
            stride: settings.optional("stride")?.map_or(1, NonZeroU32::get),
            packed: settings.flag("packed")?,
        };
        match settings.finish()?.first() {
            Some(word) => Err(format!("`{word}` is not a setting")),
            None => self.define(name, Type::Cache(cache)).map(drop),
        }
    }

    fn node(&self, rules: Vec<String>) -> Node {
        Node { operations: Vec::new(), layer: self.layer, device: self.device, rules }
    }

    fn define(&mut self, name: String, ty: Type) -> Parsed<ValueId> {
        if self.values.contains_key(&name) {
            return Err(format!("{name} is defined twice"));
        }
        let value = self.graph.add_value(&name, ty);
        self.values.insert(name, value);
        Ok(value)
    }

    fn value(&self, name: &str) -> Parsed<ValueId> {
        self.values.get(name).copied().ok_or_else(|| format!("{name} is not defined"))
    }
}

fn counts<const N: usize>(cursor: &mut Cursor, keys: [&str; N]) -> Parsed<[u32; N]> {
    let mut settings = cursor.arguments()?;
    let mut counts = [0; N];
    for (count, key) in counts.iter_mut().zip(keys) {
        *count = settings.required(key)?;
    }
    match settings.finish()?.first() {
        Some(word) => Err(format!("`{word}` is not a setting")),
        None => Ok(counts),
    }
}

fn op(name: &str, settings: &mut Arguments) -> Parsed<Op> {
    Ok(match name {
        "embed" if settings.flag("by_position")? => Op::Embed(EmbedIndex::Position),
        "embed" if settings.flag("by_input")? => Op::Embed(EmbedIndex::Input),
        "embed" if settings.flag("cycle")? => Op::Embed(EmbedIndex::Cycle),
        "embed" if settings.flag("given")? => Op::Embed(EmbedIndex::Given),
        "embed" => Op::Embed(EmbedIndex::Token),
        "token_digits" => Op::TokenDigits,
        "hash_ngrams" => Op::HashNgrams(NgramHash {
            multipliers: list(settings, "multipliers")?,
            firsts: list(settings, "firsts")?,
            counts: list(settings, "counts")?,
            end_token: settings.required("end_token")?,
        }),
        "sum" => Op::Sum { group: settings.required("group")? },
        "blend" => Op::Blend(Blend {
            inputs: settings.required("inputs")?,
            outputs: settings.required("outputs")?,
            first: settings.required("first")?,
        }),
        "stream_factors" => Op::StreamFactors(StreamFactors {
            streams: settings.required("streams")?,
            iterations: settings.required("iterations")?,
            epsilon: settings.required("epsilon")?,
        }),
        "pool" => Op::Pool { stride: settings.required("stride")? },
        "relevance" => Op::Relevance,
        "top_k" => {
            Op::TopK { count: settings.required("count")?, whole_blocks: settings.flag("whole_blocks")? }
        }
        "signed_root" => Op::Unary(Unary::SignedRoot { least: settings.required("least")? }),
        "input" => Op::Input { width: settings.required("width")? },
        "mean" => Op::Collect(settings.optional("tokens")?.map_or(Pool::Span, Pool::Mean)),
        "join" => Op::Collect(Pool::Join(settings.required("tokens")?)),
        "concat" => Op::Concat,
        "image_rows" => Op::ImageRows(ImageRows {
            first: settings.required("first")?,
            count: settings.required("count")?,
            rows: settings.required("rows")?,
            width: settings.required("width")?,
        }),
        "gelu_erf" => Op::Unary(Unary::GeluErf),
        "silu" => Op::Unary(Unary::Silu),
        "gelu" => Op::Unary(Unary::Gelu),
        "sigmoid" => Op::Unary(Unary::Sigmoid),
        "tanh" => Op::Unary(Unary::Tanh),
        "scale" => Op::Unary(Unary::Scale(settings.required("factor")?)),
        "softplus" => Op::Unary(Unary::Softplus),
        "offset" => Op::Unary(Unary::Offset(settings.required("by")?)),
        "clamp" => {
            Op::Unary(Unary::Clamp { low: settings.required("low")?, high: settings.required("high")? })
        }
        "columns" => Op::Columns { first: settings.required("first")?, count: settings.required("count")? },
        "spread" => Op::Spread {
            first: settings.required("first")?,
            count: settings.required("count")?,
            times: settings.required("times")?,
        },
        "resize" => Op::Resize { from: settings.required("from")?, to: settings.required("to")? },
        "earlier" => Op::Earlier { lag: settings.required("lag")? },
        "cache_read" => Op::CacheRead { lag: settings.required("lag")? },
        "add" => Op::Binary(Binary::Add),
        "mul" => Op::Binary(Binary::Mul),
        "norm" => Op::Norm {
            group: settings.required("group")?,
            epsilon: settings.required("epsilon")?,
            centered: settings.flag("centered")?,
        },
        "angles" => Op::Angles(Angles {
            pairs: settings.required("pairs")?,
            base: settings.required("base")?,
            scale: settings.optional("scale")?.unwrap_or(1.0),
            ramp: match settings.optional("ramp_low")? {
                Some(low) => Some((low, settings.required("ramp_high")?)),
                None => None,
            },
            magnitude: settings.optional("magnitude")?.unwrap_or(1.0),
            settled: settings.flag("settled")?,
            sections: match settings.optional("time")? {
                Some(time) => Some(Sections {
                    pairs: [time, settings.required("height")?, settings.required("width")?],
                    interleaved: settings.flag("interleaved")?,
                }),
                None => None,
            },
            unturned: settings.optional("unturned")?.unwrap_or(0),
            stride: settings.optional("stride")?.unwrap_or(1),
            backward: settings.flag("backward")?,
        }),
        "hadamard" => Op::Hadamard { size: settings.required("size")? },
        "rope" => Op::Rope { head_size: settings.required("head_size")? },
        "select_outputs" => Op::SelectOutputs,
        "quantize" => Op::Quantize(encoding(&settings.required::<String>("to")?)?),
        "transfer" => Op::Transfer,
        "matmul" => Op::Matmul,
        "route" => Op::Route(Route {
            used: settings.required("used")?,
            gating: match (settings.flag("sigmoid")?, settings.flag("root_softplus")?) {
                (true, _) => Gating::Sigmoid,
                (_, true) => Gating::RootSoftplus,
                _ => Gating::Softmax,
            },
            by_token: settings.flag("by_token")?,
            groups: match settings.optional("groups")? {
                Some(count) => Some(ExpertGroups { count, used: settings.required("groups_used")? }),
                None => None,
            },
            normalize: settings.flag("normalize")?,
            scale: settings.optional("scale")?.unwrap_or(1.0),
        }),
        "tile_by_expert" => Op::TileByExpert { tile: settings.required("tile")? },
        "dispatch" => Op::Dispatch,
        "stream" => Op::Stream,
        "combine" => Op::Combine,
        "cache_write" => Op::CacheWrite {
            heads: settings.required("heads")?,
            format: cache_format(&settings.required::<String>("format")?)?,
            window: settings.optional("window")?,
            stride: settings.optional("stride")?.unwrap_or(1),
            packed: settings.flag("packed")?,
        },
        "scores" => Op::Scores {
            scale: settings.required("scale")?,
            cap: settings.optional("cap")?,
            sight: match settings.optional::<String>("sight")?.as_deref() {
                None => Sight::Causal,
                Some("span") => Sight::Span,
                Some("image") => Sight::Image,
                Some("around") => Sight::Around,
                Some("settled") => Sight::Settled,
                Some(other) => return Err(format!("expected span, around, image or settled, not `{other}`")),
            },
        },
        "softmax" => Op::Softmax,
        "mix" => Op::Mix,
        "convolve" => Op::Convolve,
        "delta_rule" => Op::DeltaRule(DeltaRule {
            key_heads: settings.required("key_heads")?,
            head_size: settings.required("head_size")?,
            epsilon: settings.required("epsilon")?,
            consecutive: settings.flag("consecutive")?,
            decays_by_key: settings.flag("decays_by_key")?,
        }),
        "state_space" => Op::StateSpace(StateSpace {
            groups: settings.required("groups")?,
            state_size: settings.required("state_size")?,
            head_size: settings.required("head_size")?,
        }),
        "temperature" => {
            Op::Temperature { length: settings.required("length")?, scale: settings.required("scale")? }
        }
        _ => return Err(format!("there is no operation `{name}`")),
    })
}

fn list<T: FromStr>(settings: &mut Arguments, key: &str) -> Parsed<Vec<T>> {
    settings.required::<String>(key)?.split('/').map(convert).collect()
}

fn encoding(word: &str) -> Parsed<Encoding> {
    match word.split_once('/') {
        Some(("i8", block)) => Ok(Encoding::Int8 { block: convert(block)? }),
        Some(("f16", span)) => Ok(Encoding::F16 { span: convert(span)? }),
        _ => Err(format!("expected i8/BLOCK or f16/SPAN, not `{word}`")),
    }
}

fn cache_format(word: &str) -> Parsed<CacheFormat> {
    let mut formats = [CacheFormat::F16, CacheFormat::Q8_0, CacheFormat::Q4_0].into_iter();
    formats
        .find(|format| format.to_string() == word)
        .ok_or_else(|| format!("there is no KV cache format `{word}`"))
}

//! The meaning of a graph, computed as plainly as possible.
//!
//! Nothing is rounded below float32: `Quantize` changes no number, and neither does a KV cache. Every token is text,
//! and none a row of an image.

mod rows;
mod sparse;
mod stepwise;
mod weights;

use std::collections::HashMap;

use crate::{
    Angles, Cache, EmbedIndex, Graph, Node, Op, Operation, Pool, Rows, Sight, Type, ValueId, WeightShape,
    paired_operands, verify,
};
use rows::Choice;
pub use stepwise::Stepwise;

/// The source tensors of a model.
pub trait Tensors {
    /// A tensor's dequantized numbers, row after row.
    fn floats(&self, name: &str) -> Option<Vec<f32>>;
}

/// One token of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub id: u32,
    /// Any number that names its sequence.
    pub sequence: u32,
    /// At most the length of the sequence so far. The sequence then ends with this token. With a
    /// recurrent operation in the graph, it is that length or zero.
    pub position: u32,
    pub wants_logits: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InterpretError(pub String);

/// Runs a graph step by step, and keeps the KV caches of its sequences.
pub struct Interpreter<'a> {
    graph: &'a Graph,
    operations: Vec<&'a Operation>,
    weights: HashMap<ValueId, Vec<f32>>,
    /// For each KV cache and sequence, a row for each position.
    caches: HashMap<(ValueId, u32), Vec<Row>>,
    /// For each recurrent operation and sequence.
    states: HashMap<(ValueId, u32), Vec<f32>>,
    lengths: HashMap<u32, u32>,
    /// A `dispatch` gives every expert to the GPU, and otherwise to the host if that has their matmuls.
    streams_experts: bool,
    /// What the caller has given for each port, by its name.
    ports: HashMap<String, Vec<Row>>,
}

type Row = Vec<f32>;

/// The results of a step so far, by row.
#[derive(Default)]
struct Results {
    activations: HashMap<ValueId, Vec<Row>>,
    routings: HashMap<ValueId, Vec<Vec<Choice>>>,
    /// For each token and head, a number for each position.
    scores: HashMap<ValueId, Vec<Vec<Row>>>,
    positions: HashMap<ValueId, Vec<Vec<u32>>>,
}

impl Results {
    /// A row of the positions among these operands.
    fn chosen(&self, operands: &[ValueId], row: usize) -> Option<&[u32]> {
        operands.iter().find_map(|operand| Some(&self.positions.get(operand)?[row][..]))
    }
}

impl Tensors for HashMap<String, Vec<f32>> {
    fn floats(&self, name: &str) -> Option<Vec<f32>> {
        self.get(name).cloned()
    }
}

impl<'a> Interpreter<'a> {
    /// Verifies the graph and derives all of its weights.
    pub fn new(graph: &'a Graph, tensors: &dyn Tensors) -> Result<Self, InterpretError> {
        let mut interpreter = Self::without_weights(graph)?;
        for operation in interpreter.operations.clone() {
            interpreter.derive_weights(operation, tensors)?;
        }
        Ok(interpreter)
    }

    /// Gives a port a row for each token of the steps from now on. An index is a row of one number. Rows that
    /// are not given are zeros.
    pub fn write(&mut self, port: &str, rows: Vec<Vec<f32>>) {
        self.ports.insert(port.to_owned(), rows);
    }

    /// Returns a row of logits for each token that wants one. A refused step changes nothing.
    pub fn step(&mut self, tokens: &[Token]) -> Result<Vec<Vec<f32>>, InterpretError> {
        self.check_indexes(tokens)?;
        self.lengths = self.lengths_after(tokens)?;
        let mut results = Results::default();
        for operation in self.operations.clone() {
            self.run(operation, tokens, &mut results);
        }
        let output = self.graph.output.expect("a verified graph has an output");
        let logits = &results.activations[&output];
        Ok(if self.graph.ty(output).rows() == Some(Rows::Tokens) {
            select(logits, tokens)
        } else {
            logits.clone()
        })
    }

    fn without_weights(graph: &'a Graph) -> Result<Self, InterpretError> {
        verify(graph).map_err(|error| InterpretError(error.0))?;
        let operations: Vec<_> =
            graph.schedule().into_iter().flat_map(|node| &graph.node(node).operations).collect();
        let needs_target = |operation: &Operation| {
            matches!(
                operation.op,
                Op::Scores { sight: Sight::Settled, .. } | Op::Angles(Angles { settled: true, .. })
            ) || operation.inputs.iter().any(|&input| graph.is_given(input))
        };
        if let Some(operation) = operations.iter().find(|operation| needs_target(operation)) {
            let name = &graph.value(operation.result).name;
            return Err(InterpretError(format!("{name} is part of a drafter, which cannot run by itself")));
        }
        Ok(Self {
            graph,
            operations,
            weights: HashMap::new(),
            caches: HashMap::new(),
            states: HashMap::new(),
            lengths: HashMap::new(),
            streams_experts: false,
            ports: HashMap::new(),
        })
    }

    fn derive_weights(&mut self, operation: &Operation, tensors: &dyn Tensors) -> Result<(), InterpretError> {
        for &input in &operation.inputs {
            if let Type::Weight(weight) = self.graph.ty(input) {
                let fail =
                    |reason| InterpretError(format!("weight {}: {reason}", self.graph.value(input).name));
                self.weights.insert(input, weights::derive(weight, tensors).map_err(fail)?);
            }
        }
        Ok(())
    }

    fn check_indexes(&self, tokens: &[Token]) -> Result<(), InterpretError> {
        for operation in &self.operations {
            if let Op::Embed(index @ (EmbedIndex::Token | EmbedIndex::Position)) = operation.op {
                let (table, (rows, _)) = (operation.inputs[0], self.matrix_shape(operation.inputs[0]));
                if let Some(row) =
                    tokens.iter().map(|token| table_row(index, token, rows)).find(|&row| row >= rows)
                {
                    let name = &self.graph.value(table).name;
                    return Err(InterpretError(format!("{name} has {rows} rows, so it has no row {row}")));
                }
            }
        }
        Ok(())
    }

    fn lengths_after(&self, tokens: &[Token]) -> Result<HashMap<u32, u32>, InterpretError> {
        let mut grown = HashMap::new();
        let is_recurrent = self.operations.iter().any(|operation| operation.op.is_recurrent());
        for &Token { sequence, position, .. } in tokens {
            let follows = match grown.insert(sequence, position.saturating_add(1)) {
                Some(length) => position == length,
                None if is_recurrent => position == 0 || self.lengths.get(&sequence) == Some(&position),
                None => position <= self.lengths.get(&sequence).copied().unwrap_or(0),
            };
            if !follows {
                return Err(InterpretError(format!(
                    "position {position} does not continue sequence {sequence}"
                )));
            }
        }
        Ok(self.lengths.clone().into_iter().chain(grown).collect())
    }

    fn run(&mut self, operation: &Operation, tokens: &[Token], results: &mut Results) {
        let Operation { op, inputs, result } = operation;
        let has_row =
            |token: &&Token| token.wants_logits || self.graph.ty(*result).rows() == Some(Rows::Tokens);
        let own_tokens: Vec<Token> = tokens.iter().filter(has_row).copied().collect();
        match *op {
            Op::Route(route) => {
                let vector = inputs.get(1).map(|vector| &self.weights[vector][..]);
                let logits = results.activations[&inputs[0]].iter().zip(&own_tokens);
                let routings = logits.map(|(row, token)| rows::route(&route, row, vector, token.id));
                results.routings.insert(*result, routings.collect());
            }
            Op::TopK { .. } => {
                let Type::Positions(selection) = *self.graph.ty(*result) else { unreachable!("verified") };
                let relevance = results.activations[&inputs[0]].iter().zip(tokens);
                let chosen = relevance.map(|(row, token)| sparse::top_k(selection, row, token.position));
                results.positions.insert(*result, chosen.collect());
            }
            Op::Transfer if results.positions.contains_key(&inputs[0]) => {
                results.positions.insert(*result, results.positions[&inputs[0]].clone());
            }
            Op::Dispatch | Op::Stream => {}
            Op::Combine if self.has_no_experts(operation) => {
                let Type::Activation(sum) = self.graph.ty(*result) else { unreachable!("verified") };
                results.activations.insert(*result, vec![vec![0.0; sum.width as usize]; own_tokens.len()]);
            }
            Op::TileByExpert { .. } | Op::Transfer if results.routings.contains_key(&inputs[0]) => {
                results.routings.insert(*result, results.routings[&inputs[0]].clone());
            }
            Op::CacheWrite { .. } => {
                for (token, row) in tokens.iter().zip(&results.activations[&inputs[0]]) {
                    let cache = self.caches.entry((*result, token.sequence)).or_default();
                    cache.truncate(token.position as usize);
                    cache.push(row.clone());
                }
            }
            Op::Convolve | Op::DeltaRule(_) | Op::StateSpace(_) => {
                let of_token = |(row, token)| self.recur(operation, row, token, results);
                let rows = tokens.iter().enumerate().map(of_token).collect();
                results.activations.insert(*result, rows);
            }
            Op::Scores { .. } => {
                let of_token = |(row, token)| self.scores(operation, row, token, results);
                let scores = own_tokens.iter().enumerate().map(of_token).collect();
                results.scores.insert(*result, scores);
            }
            Op::Softmax => {
                let sink = |head: usize| inputs.get(1).map(|sinks| self.weights[sinks][head]);
                let of_head = |(head, scores): (usize, &Row)| {
                    rows::softmax(&[scores, sink(head).as_slice()].concat())[..scores.len()].to_vec()
                };
                let of_token = |heads: &Vec<Row>| heads.iter().enumerate().map(of_head).collect();
                results.scores.insert(*result, results.scores[&inputs[0]].iter().map(of_token).collect());
            }
            Op::Collect(pool) => {
                let wanted = (0..tokens.len()).filter(|&token| tokens[token].wants_logits);
                let rows = wanted.map(|token| pooled(pool, &results.activations[&inputs[0]], tokens, token));
                results.activations.insert(*result, rows.collect());
            }
            Op::SelectOutputs => {
                results.activations.insert(*result, select(&results.activations[&inputs[0]], tokens));
            }
            _ => {
                let of_row = |row| self.row(operation, row, &own_tokens, results);
                let rows = (0..own_tokens.len()).map(of_row).collect();
                results.activations.insert(*result, rows);
            }
        }
    }

    /// Whether it reads an expert table that is empty.
    fn has_no_experts(&self, operation: &Operation) -> bool {
        let source = self.graph.table_of(operation).and_then(|table| self.graph.producer(table));
        source.is_some_and(|source| {
            let Node { operations, .. } = self.graph.node(source);
            let is_gpus = operations[0].op == Op::Stream;
            let host_has_none = is_gpus && self.graph.users(operations[0].inputs[0]).len() == 1;
            is_gpus != self.streams_experts && !host_has_none
        })
    }

    /// One row of a recurrent operation.
    fn recur(&mut self, operation: &Operation, row: usize, token: &Token, results: &Results) -> Row {
        let operand =
            |input| &self.weights.get(input).unwrap_or_else(|| &results.activations[input][row])[..];
        let operands: Vec<&[f32]> = operation.inputs.iter().map(operand).collect();
        let state = self.states.entry((operation.result, token.sequence)).or_default();
        if token.position == 0 {
            state.clear();
        }
        match operation.op {
            Op::DeltaRule(rule) => {
                let (parts, gates) = operands.split_at(operands.len() - 2);
                rows::delta_rule(rule, state, [&parts.concat(), gates[0], gates[1]])
            }
            Op::StateSpace(space) => {
                rows::state_space(space, state, [0, 1, 2, 3].map(|index| operands[index]))
            }
            _ => rows::convolve(state, operands[0], &operands[1..]),
        }
    }

    /// One row of an activation.
    fn row(&self, operation: &Operation, row: usize, tokens: &[Token], results: &Results) -> Row {
        let inputs = &operation.inputs;
        let operand = |index: usize| -> &[f32] {
            self.weights.get(&inputs[index]).unwrap_or_else(|| &results.activations[&inputs[index]][row])
        };
        let routing = |index: usize| inputs.get(index).map(|routing| &results.routings[routing][row][..]);
        let optional = |index: usize| (index < inputs.len()).then(|| operand(index));
        let written = || self.ports.get(&self.graph.value(operation.result).name)?.get(row);
        match operation.op {
            Op::ImageRows(image) if inputs.is_empty() => vec![0.0; image.count as usize],
            Op::ImageRows(_) => operand(0).to_vec(),
            Op::Concat => [operand(0), operand(1)].concat(),
            Op::Input { width } => written().cloned().unwrap_or_else(|| vec![0.0; width as usize]),
            Op::Embed(EmbedIndex::Input) => {
                let (rows, columns) = self.matrix_shape(inputs[0]);
                let index = written().map_or(0, |index| index[0] as usize).min(rows - 1);
                operand(0)[index * columns..][..columns].to_vec()
            }
            Op::Embed(index) => {
                let (count, columns) = self.matrix_shape(inputs[0]);
                let numbers = match optional(1) {
                    Some(digits) => {
                        digits.chunks(2).map(|row| (sparse::number(row) as usize).min(count - 1)).collect()
                    }
                    None => vec![table_row(index, &tokens[row], count)],
                };
                numbers
                    .into_iter()
                    .flat_map(|number| &operand(0)[number * columns..][..columns])
                    .copied()
                    .collect()
            }
            Op::TokenDigits => [&sparse::digits(tokens[row].id + 1)[..], &[0.0; 14]].concat(),
            Op::HashNgrams(ref hash) => {
                sparse::hash_ngrams(hash, tokens[row].id, &(0..inputs.len()).map(operand).collect::<Vec<_>>())
            }
            Op::Sum { group } => operand(0).chunks(group as usize).map(|group| group.iter().sum()).collect(),
            Op::Blend(blend) => sparse::blend(blend, operand(0), optional(1)),
            Op::StreamFactors(settings) => sparse::stream_factors(settings, [0, 1, 2].map(operand)),
            Op::Pool { stride } => self.pool(inputs, stride, &tokens[row]),
            Op::Relevance => {
                let (token, keys) = (&tokens[row], &self.caches[&(inputs[1], tokens[row].sequence)]);
                let ends = sparse::row_ends(token.position, self.cache(inputs[1]).stride);
                ends.map(|end| sparse::relevance(operand(0), &keys[end as usize], optional(2))).collect()
            }
            Op::Unary(unary) => operand(0).iter().map(|&x| rows::unary(unary, x)).collect(),
            Op::Binary(binary) if !self.weights.contains_key(&inputs[1]) => rows::binary(
                binary,
                operand(0),
                &rows::stretched(operand(1), operand(0).len() / operand(1).len()),
            ),
            Op::Binary(binary) => {
                let Some(choices) = routing(2) else { return rows::binary(binary, operand(0), operand(1)) };
                let Type::Routing { experts, .. } = *self.graph.ty(inputs[2]) else {
                    unreachable!("verified")
                };
                let parts: Vec<&[f32]> = operand(1).chunks(operand(1).len() / experts as usize).collect();
                let slices = operand(0).chunks(operand(0).len() / choices.len()).zip(choices);
                slices.flat_map(|(slice, choice)| rows::binary(binary, slice, parts[choice.expert])).collect()
            }
            Op::Columns { first, count } => operand(0)[first as usize..][..count as usize].to_vec(),
            Op::Spread { first, count, times } => {
                rows::stretched(&operand(0)[first as usize..][..count as usize], times as usize)
            }
            Op::Resize { from, to } => (operand(0).chunks(from as usize))
                .flat_map(|group| group.iter().copied().chain(std::iter::repeat(0.0)).take(to as usize))
                .collect(),
            Op::Temperature { length, scale } => {
                vec![1.0 + scale * ((tokens[row].position / length) as f32).ln_1p()]
            }
            Op::Earlier { lag } => {
                let in_span = (0..=row).rev().filter(|&other| tokens[other].sequence == tokens[row].sequence);
                let earlier = in_span.map(|other| &results.activations[&inputs[0]][other]).nth(lag as usize);
                earlier.cloned().unwrap_or_else(|| vec![0.0; operand(0).len()])
            }
            Op::CacheRead { lag } => {
                let rows = &self.caches[&(inputs[0], tokens[row].sequence)];
                let position = tokens[row].position.checked_sub(lag);
                position.map_or_else(|| vec![0.0; rows[0].len()], |position| rows[position as usize].clone())
            }
            Op::Norm { group, epsilon, centered } => operand(0)
                .chunks(group as usize)
                .flat_map(|group| rows::norm(group, epsilon, centered))
                .collect(),
            Op::Angles(angles) => {
                rows::angles(&angles, tokens[row].position, inputs.first().map(|_| operand(0)))
            }
            Op::Hadamard { size } => operand(0).chunks(size as usize).flat_map(rows::hadamard).collect(),
            Op::Rope { head_size } => rows::rope(operand(0), operand(1), head_size as usize),
            Op::Quantize(_) | Op::Transfer => operand(0).to_vec(),
            Op::Matmul => rows::matmul(operand(0), self.matrix_shape(inputs[0]), operand(1), routing(2)),
            Op::Combine => {
                let factors: Row = routing(1).into_iter().flatten().map(|choice| choice.factor).collect();
                rows::weighted_sum(&factors, operand(0).chunks(operand(0).len() / factors.len()))
            }
            Op::Mix => {
                let heads = &results.scores[&inputs[0]][row];
                let seen = self.seen(inputs[1], &inputs[2..], &tokens[row], results.chosen(inputs, row));
                let values = |head| self.head_of(inputs[1], &seen, head, heads.len());
                heads
                    .iter()
                    .enumerate()
                    .flat_map(|(head, scores)| rows::weighted_sum(scores, values(head)))
                    .collect()
            }
            _ => unreachable!("{} is not computed by rows", operation.op.name()),
        }
    }

    fn scores(&self, operation: &Operation, row: usize, token: &Token, results: &Results) -> Vec<Row> {
        let (&Op::Scores { scale, cap, sight }, &Type::Scores { heads, window, .. }) =
            (&operation.op, self.graph.ty(operation.result))
        else {
            unreachable!("verified")
        };
        let inputs = &operation.inputs;
        let (pairs, reach) =
            inputs.split_at(paired_operands(inputs.iter().map(|&input| self.graph.ty(input))));
        let mut scores = vec![Vec::new(); heads as usize];
        for pair in pairs.chunks(2) {
            let queries = &results.activations[&pair[0]][row];
            let mut seen = self.seen(pair[1], reach, token, results.chosen(inputs, row));
            if reach.is_empty() && matches!(sight, Sight::Causal | Sight::Image) {
                seen.truncate(token.position as usize + 1 - first_seen(token, window));
            } else if let (Sight::Around, Some(window)) = (sight, window) {
                seen.truncate(token.position as usize + window as usize - first_seen(token, Some(window)));
            }
            for (head, query) in queries.chunks(queries.len() / heads as usize).enumerate() {
                scores[head].resize(seen.len(), 0.0);
                for (score, key) in
                    scores[head].iter_mut().zip(self.head_of(pair[1], &seen, head, heads as usize))
                {
                    *score += scale * rows::dot(query, key);
                }
            }
        }
        if let Some(cap) = cap {
            scores.iter_mut().flatten().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        scores
    }

    /// The rows that a token sees of a KV cache. Without a reach, they run on to the end of its sequence.
    fn seen(&self, cache: ValueId, reach: &[ValueId], token: &Token, chosen: Option<&[u32]>) -> Vec<&Row> {
        let (rows, shape) = (&self.caches[&(cache, token.sequence)], self.cache(cache));
        let Some(&last) = reach.last() else {
            return rows[first_seen(token, shape.window)..].iter().collect();
        };
        let all: Vec<u32> = sparse::row_ends(token.position, shape.stride).collect();
        let mut seen: Vec<&Row> =
            chosen.unwrap_or(&all).iter().map(|&position| &rows[position as usize]).collect();
        if let Type::Cache(recent) = self.graph.ty(last) {
            let window = first_seen(token, recent.window)..=token.position as usize;
            seen.extend(&self.caches[&(last, token.sequence)][window]);
        }
        seen
    }

    /// What one of `heads` query heads reads of some rows of a KV cache.
    fn head_of<'r>(
        &self,
        cache: ValueId,
        rows: &[&'r Row],
        head: usize,
        heads: usize,
    ) -> impl Iterator<Item = &'r [f32]> {
        let shape = self.cache(cache);
        let size = shape.head_size as usize;
        let start = head / (heads / shape.heads as usize) * size;
        rows.iter().map(move |row| &row[start..][..size])
    }

    fn pool(&self, caches: &[ValueId], stride: u32, token: &Token) -> Row {
        let Cache { heads, head_size, .. } = self.cache(caches[0]);
        if !(token.position + 1).is_multiple_of(stride) {
            return vec![0.0; head_size as usize];
        }
        let member = |lag: u32| {
            let first = (heads - 1 - lag / stride) * head_size;
            let of = |cache: &ValueId| {
                let row = &self.caches[&(*cache, token.sequence)][(token.position - lag) as usize];
                &row[first as usize..][..head_size as usize]
            };
            (of(&caches[0]), caches.get(1).map(of))
        };
        sparse::pool(&(0..(heads * stride).min(token.position + 1)).map(member).collect::<Vec<_>>())
    }

    fn cache(&self, value: ValueId) -> Cache {
        let Type::Cache(cache) = *self.graph.ty(value) else { unreachable!("verified") };
        cache
    }

    fn matrix_shape(&self, weight: ValueId) -> (usize, usize) {
        match self.graph.ty(weight) {
            Type::Weight(crate::Weight { shape: WeightShape::Matrices { rows, columns, .. }, .. }) => {
                (*rows as usize, *columns as usize)
            }
            other => unreachable!("a verified graph has a matrix here, not {other}"),
        }
    }
}

fn first_seen(token: &Token, window: Option<u32>) -> usize {
    window.map_or(0, |window| (token.position as usize + 1).saturating_sub(window as usize))
}

fn table_row(index: EmbedIndex, token: &Token, rows: usize) -> usize {
    match index {
        EmbedIndex::Token => token.id as usize,
        EmbedIndex::Position => token.position as usize,
        EmbedIndex::Cycle => token.position as usize % rows,
        EmbedIndex::Given => unreachable!("an operand gives its rows"),
        EmbedIndex::Input => unreachable!("the caller gives the index"),
    }
}

fn select(rows: &[Row], tokens: &[Token]) -> Vec<Row> {
    rows.iter().zip(tokens).filter(|(_, token)| token.wants_logits).map(|(row, _)| row.clone()).collect()
}

/// The row of the output at index `own` of the step.
fn pooled(pool: Pool, rows: &[Row], tokens: &[Token], own: usize) -> Row {
    let members: Vec<&[f32]> = match pool {
        Pool::Span => {
            let in_span = rows.iter().zip(tokens).filter(|(_, token)| token.sequence == tokens[own].sequence);
            in_span.map(|(row, _)| &row[..]).collect()
        }
        Pool::Mean(count) | Pool::Join(count) => {
            (0..count as usize).rev().map(|lag| &rows[own.saturating_sub(lag)][..]).collect()
        }
    };
    match pool {
        Pool::Join(_) => members.concat(),
        _ => rows::weighted_sum(&vec![1.0 / members.len() as f32; members.len()], members.into_iter()),
    }
}

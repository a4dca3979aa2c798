//! Runs a graph one node at a time, so that each can be compared with another implementation.

use std::collections::HashSet;

use super::rows::Choice;
use super::{InterpretError, Interpreter, Results, Row, Tensors, Token};
use crate::{Graph, NodeId, Op, Type, ValueId};

/// It holds the weights of only one operation at a time.
pub struct Stepwise<'a> {
    interpreter: Interpreter<'a>,
    tensors: &'a dyn Tensors,
    tokens: Vec<Token>,
    results: Results,
    /// What depends on the weights of another model than the first, whose tensors it lacks, or on
    /// experts that the other device computes.
    unknown: HashSet<ValueId>,
}

impl<'a> Stepwise<'a> {
    pub fn new(graph: &'a Graph, tensors: &'a dyn Tensors) -> Result<Self, InterpretError> {
        let interpreter = Interpreter::without_weights(graph)?;
        Ok(Self {
            interpreter,
            tensors,
            tokens: Vec::new(),
            results: Results::default(),
            unknown: HashSet::new(),
        })
    }

    /// Starts a step. Its graph must derive from the same import as the first, whose state it continues.
    pub fn begin(&mut self, graph: &'a Graph, tokens: Vec<Token>) -> Result<(), InterpretError> {
        let Interpreter { operations, .. } = Interpreter::without_weights(graph)?;
        (self.interpreter.graph, self.interpreter.operations) = (graph, operations);
        self.interpreter.check_indexes(&tokens)?;
        self.interpreter.lengths = self.interpreter.lengths_after(&tokens)?;
        (self.tokens, self.results) = (tokens, Results::default());
        self.unknown.clear();
        Ok(())
    }

    /// Says which device computes the experts of a `dispatch`: a GPU, or else the host.
    pub fn stream_experts(&mut self, on_gpu: bool) {
        self.interpreter.streams_experts = on_gpu;
    }

    /// The nodes before it in the schedule must have run.
    pub fn run(&mut self, node: NodeId) -> Result<(), InterpretError> {
        let graph = self.interpreter.graph;
        for operation in &graph.node(node).operations {
            let is_foreign =
                |&input: &ValueId| matches!(graph.ty(input), Type::Weight(weight) if weight.source.model > 0);
            let is_unknown = match self.interpreter.has_no_experts(operation) {
                true => operation.op != Op::Combine,
                false => {
                    operation.inputs.iter().any(|input| is_foreign(input) || self.unknown.contains(input))
                }
            };
            if is_unknown && !matches!(operation.op, Op::Dispatch | Op::Stream) {
                self.unknown.insert(operation.result);
                continue;
            }
            self.interpreter.derive_weights(operation, self.tensors)?;
            self.interpreter.run(operation, &self.tokens, &mut self.results);
            self.interpreter.weights.clear();
        }
        Ok(())
    }

    /// Whether it has computed a result of the nodes so far.
    pub fn knows(&self, value: ValueId) -> bool {
        !self.unknown.contains(&value)
    }

    /// Has later nodes read these rows of an activation. Returns those that were computed.
    pub fn replace_rows(&mut self, value: ValueId, rows: Vec<Row>) -> Vec<Row> {
        self.results.activations.insert(value, rows).unwrap_or_default()
    }

    /// The same for a routing, whose rows are experts with their factors.
    pub fn replace_routing(&mut self, value: ValueId, rows: &[Vec<(u32, f32)>]) -> Vec<Vec<(u32, f32)>> {
        let choices = |row: &Vec<(u32, f32)>| {
            row.iter().map(|&(expert, factor)| Choice { expert: expert as usize, factor }).collect()
        };
        let computed = self.results.routings.insert(value, rows.iter().map(choices).collect());
        let pairs =
            |row: Vec<Choice>| row.iter().map(|choice| (choice.expert as u32, choice.factor)).collect();
        computed.into_iter().flatten().map(pairs).collect()
    }
}

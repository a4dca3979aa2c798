//! What a generator is asked for, and what it gives back.

use sinter_ir::{Activation, Cache, Operation, Rows, Type, ValueId, WeightShape};
use sinter_plan::{Capacity, Grid, Limits, RowCount, StepLayout};

use crate::Target;
use crate::lang::ir::Kernel;

/// The device and the batch size that a kernel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub target: Target,
    pub limits: Limits,
    /// The most rows that one run of a head yields.
    pub max_outputs: u32,
    /// The most drafts at the end of a sequence.
    pub max_drafts: u32,
    /// The step gives each token three positions for its rope.
    pub has_axes: bool,
    /// The most tokens in a step of this program.
    pub max_tokens: u32,
}

/// One node of the graph, cut loose from it. With values numbered in order of appearance and
/// tensor names left out, equal nodes of different layers make equal tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// The type of each value.
    pub values: Vec<Type>,
    /// Each comes after those that produce its inputs.
    pub operations: Vec<Operation>,
    /// The results that must reach memory: those that other nodes read, and all KV caches.
    pub outputs: Vec<ValueId>,
}

/// A kernel and the way to launch it.
#[derive(Clone, Debug, PartialEq)]
pub struct Generated {
    pub kernel: Kernel,
    pub grid: Grid,
    pub arguments: Vec<Argument>,
}

/// What a kernel's argument points at. Each is aligned to 256 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// The inputs of the step.
    Step,
    /// An input or output of the task. No two overlap.
    Value(ValueId),
    /// Scratch memory that lives for this launch.
    Temporary { bytes: u64 },
    /// The state of the recurrent operation that yields `of`: `bytes` for each state slot.
    State { of: ValueId, bytes: u64 },
    /// What the caller writes for the operation that yields `of`: `columns` words for each token.
    Port { of: ValueId, columns: u32 },
    /// The rows of the image that was encoded last.
    ImageRows { bytes: u64 },
    /// Zeroed memory that the launch leaves zeroed.
    Counters { bytes: u64 },
}

/// Why no kernel can run a task.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

impl Context {
    /// No kernel depends on the size of the KV pool, so a run may lower it.
    pub fn new(target: Target, capacity: Capacity, max_tokens: u32) -> Self {
        let Capacity { limits, outputs, drafts, has_axes, .. } = capacity;
        Self { target, limits, max_outputs: outputs, max_drafts: drafts, has_axes, max_tokens }
    }

    pub(crate) fn step_layout(&self) -> StepLayout {
        StepLayout::new(self.capacity())
    }

    pub(crate) fn capacity(&self) -> Capacity {
        Capacity {
            outputs: self.max_outputs,
            drafts: self.max_drafts,
            has_axes: self.has_axes,
            ..Capacity::of(self.limits)
        }
    }

    /// Whether a step that needs this program has far more tokens than sequences that decode.
    pub(crate) fn mostly_prefills(&self, rows: Rows) -> bool {
        rows == Rows::Tokens && self.max_tokens > 64 && self.max_tokens >= 2 * self.limits.sequences
    }

    pub fn max_rows(&self, rows: Rows) -> u32 {
        match rows {
            Rows::Tokens => self.max_tokens,
            Rows::Outputs => self.max_tokens.min(self.max_outputs),
        }
    }
}

impl Task {
    pub(crate) fn ty(&self, value: ValueId) -> &Type {
        &self.values[value.0 as usize]
    }

    pub(crate) fn producer(&self, value: ValueId) -> Option<&Operation> {
        self.operations.iter().find(|operation| operation.result == value)
    }

    pub(crate) fn activation(&self, value: ValueId) -> Activation {
        match self.ty(value) {
            Type::Activation(activation) => *activation,
            other => unreachable!("a verified graph has an activation here, not {other:?}"),
        }
    }

    pub(crate) fn cache(&self, value: ValueId) -> Cache {
        match self.ty(value) {
            Type::Cache(cache) => *cache,
            other => unreachable!("a verified graph has a KV cache here, not {other:?}"),
        }
    }

    /// The columns of an activation, a KV cache or a vector.
    pub(crate) fn width(&self, value: ValueId) -> u32 {
        match self.ty(value) {
            Type::Cache(cache) => cache.heads * cache.head_size,
            Type::Weight(weight) => match weight.shape {
                WeightShape::Vector { length } => length,
                WeightShape::Matrices { columns, .. } => columns,
            },
            _ => self.activation(value).width,
        }
    }

    /// What the rows of its results stand for.
    pub(crate) fn rows(&self) -> Rows {
        self.ty(self.operations[0].result).rows().expect("no operation produces a weight")
    }
}

pub(crate) fn row_count(rows: Rows) -> RowCount {
    match rows {
        Rows::Tokens => RowCount::Tokens,
        Rows::Outputs => RowCount::Outputs,
    }
}

/// The largest divisor of a number, up to a limit. It is at least one.
pub(crate) fn largest_divisor(number: u32, limit: u32) -> u32 {
    (1..=limit).rfind(|&divisor| number.is_multiple_of(divisor)).unwrap_or(1)
}

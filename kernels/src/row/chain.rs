//! Finds the sets of operations that share a loop over columns.

use sinter_ir::{CacheFormat, Encoding, Op, Operation, Type, ValueId};

use crate::format::GROUP;
use crate::storage::padded_width;
use crate::{Task, Unsupported};

/// Connected row-wise operations. All of their values have one width, and a column of a result
/// depends only on nearby columns of the operands.
pub(crate) struct Chain<'a> {
    pub(super) operations: Vec<&'a Operation>,
    /// The results of the surrounding kernel that the chain starts from.
    pub anchors: Vec<ValueId>,
    /// The values that it writes to memory.
    pub(super) stored: Vec<ValueId>,
    /// With padding.
    pub width: u32,
    /// The columns that depend on each other: any part of a row that it runs on is a multiple.
    pub granule: u32,
    pub(super) norm_group: Option<u32>,
    /// The columns that are stored under one scale, or 1.
    pub(super) scaled_block: u32,
    /// The columns of its largest Hadamard transform, or 1.
    pub(super) mixed_columns: u32,
}

impl<'a> Chain<'a> {
    /// Sorts operations, and the anchors that some of them read, into chains.
    pub fn find(
        task: &'a Task,
        operations: &[&'a Operation],
        anchors: &[ValueId],
        stored: &[ValueId],
    ) -> Result<Vec<Self>, Unsupported> {
        let mut sets: Vec<Vec<ValueId>> = anchors.iter().map(|&anchor| vec![anchor]).collect();
        for operation in operations {
            let (same_column, elsewhere) = split_operands(task, operation);
            if elsewhere.iter().any(|&input| task.producer(input).is_some()) {
                return Err(Unsupported(
                    "an operand is read at other rows or columns than it is made".into(),
                ));
            }
            let quantized = |&input: &ValueId| {
                task.producer(input).is_some_and(|from| matches!(from.op, Op::Quantize(_)))
            };
            if same_column.iter().any(quantized) {
                return Err(Unsupported("only a matmul reads quantized activations".into()));
            }
            let (joined, apart): (Vec<_>, Vec<_>) =
                sets.into_iter().partition(|set| same_column.iter().any(|input| set.contains(input)));
            sets = apart;
            sets.push(joined.into_iter().flatten().chain([operation.result]).collect());
        }
        sets.sort_by_key(|set| set.iter().min().copied());
        let chain = |set: Vec<ValueId>| {
            let among =
                |values: &[ValueId]| values.iter().copied().filter(|value| set.contains(value)).collect();
            let members = operations.iter().copied().filter(|operation| set.contains(&operation.result));
            Self::new(task, members.collect(), among(anchors), among(stored), task.width(set[0]))
        };
        sets.into_iter().map(chain).collect()
    }

    fn new(
        task: &Task,
        operations: Vec<&'a Operation>,
        anchors: Vec<ValueId>,
        stored: Vec<ValueId>,
        width: u32,
    ) -> Result<Self, Unsupported> {
        let (mut norm_group, mut scaled_block, mut mixed_columns) = (None, 1, 1);
        for operation in &operations {
            let needs = |what: &str, size: u32, multiple: u32| match size % multiple {
                0 => Ok(()),
                _ => Err(Unsupported(format!(
                    "{what} of {size} is not supported: it must be a multiple of {multiple}"
                ))),
            };
            match operation.op {
                Op::Norm { group, .. } => {
                    needs("a norm", group, 16)?;
                    if mixed_columns > 1 {
                        return Err(Unsupported("a norm cannot follow a Hadamard transform".into()));
                    }
                    if norm_group.replace(group).is_some_and(|other| other != group) {
                        return Err(Unsupported("the norms cover different columns".into()));
                    }
                }
                Op::Hadamard { size } => {
                    needs("a Hadamard transform", size, GROUP)?;
                    mixed_columns = mixed_columns.max(size);
                }
                Op::Rope { head_size } => needs("a head size", head_size, 16)?,
                Op::Blend(blend) => needs("a residual stream", width / blend.outputs, 16)?,
                Op::Pool { .. } => needs("a head size", width, 16)?,
                Op::Combine => needs("an expert's output", width, 16)?,
                Op::Columns { first, count } => needs("a range of columns", first | count, 16)?,
                Op::ImageRows(image) => needs("an image's row", image.first | image.count | image.width, 16)?,
                Op::Concat => needs("a part of a row", task.width(operation.inputs[0]) | width, 16)?,
                Op::Collect(_) => needs("a pooled row", task.width(operation.inputs[0]), 16)?,
                Op::Input { .. } | Op::Spread { .. } | Op::Resize { .. } => needs("a row", width, 16)?,
                Op::CacheRead { .. } => needs("a head size", task.cache(operation.inputs[0]).head_size, 16)?,
                Op::Binary(_) if operation.inputs.len() == 3 => {
                    let Type::Routing { used, .. } = task.ty(operation.inputs[2]) else {
                        unreachable!("a verified third operand is a routing")
                    };
                    needs("an expert's output", width / used, 16)?;
                }
                Op::Binary(_) if ![1, width].contains(&task.width(operation.inputs[1])) => {
                    let y = operation.inputs[1];
                    match is_stretched(task, y, operation.inputs[0]) {
                        true => needs("a run of columns under one gate", width / task.width(y), 16)?,
                        false => needs("a repeated vector", task.width(y), 16)?,
                    }
                }
                Op::Quantize(Encoding::Int8 { block }) => scaled_block = scaled_block.max(block),
                Op::CacheWrite { heads, format: CacheFormat::F16, .. } => {
                    needs("a head size", width / heads, 16)?
                }
                Op::CacheWrite { heads, .. } => {
                    needs("a quantized KV cache's head size", width / heads, GROUP)?;
                    scaled_block = scaled_block.max(GROUP);
                }
                _ => {}
            }
        }
        let granule = norm_group.unwrap_or(scaled_block.max(mixed_columns).max(16));
        if !granule.is_multiple_of(scaled_block.max(mixed_columns)) {
            return Err(Unsupported("a quantized block or a transform would span several norms".into()));
        }
        Ok(Self {
            operations,
            anchors,
            stored,
            width: padded_width(width),
            granule,
            norm_group,
            scaled_block,
            mixed_columns,
        })
    }

    /// The span of the half-float activation that it stores, if any.
    pub(super) fn half_span(&self) -> Option<u32> {
        self.operations.iter().find_map(|operation| match operation.op {
            Op::Quantize(Encoding::F16 { span }) => Some(span),
            _ => None,
        })
    }
}

/// The operands that an operation reads at the row and column of its result, and the others.
pub(super) fn split_operands<'a>(task: &Task, operation: &'a Operation) -> (&'a [ValueId], &'a [ValueId]) {
    let inputs = &operation.inputs;
    inputs.split_at(match operation.op {
        Op::SelectOutputs | Op::Combine | Op::Columns { .. } | Op::Resize { .. } | Op::Angles(_) => 0,
        Op::Spread { .. } | Op::Earlier { .. } | Op::CacheRead { .. } | Op::Temperature { .. } => 0,
        Op::Blend(_) | Op::Pool { .. } | Op::TokenDigits => 0,
        Op::Collect(_) | Op::Concat => 0,
        Op::Rope { .. } => 1,
        Op::Binary(_) if inputs.len() == 3 || is_stretched(task, inputs[1], inputs[0]) => 1,
        _ => inputs.len(),
    })
}

/// Whether each column of `y` meets several of `x`.
fn is_stretched(task: &Task, y: ValueId, x: ValueId) -> bool {
    task.width(y) < task.width(x) && (task.width(y) == 1 || !matches!(task.ty(y), Type::Weight(_)))
}

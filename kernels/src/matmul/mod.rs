//! Matmuls of activations and weight matrices, with their prologues and epilogues.

mod cpu;
mod gpu_dots;
mod gpu_matvec;
mod integer;
mod mma;
mod results;
mod schedule;

pub use schedule::{batch_sizes, expert_tile, input_encoding};
use sinter_ir::{Encoding, Op, Operation, Rows, Type, ValueId, WeightShape};
use sinter_plan::Grid;
use sinter_plan::offload::TABLE_UNIT_BYTES;

use crate::format::{GROUP, Layout, PANEL_ROWS};
use crate::frame::Frame;
use crate::lang::*;
use crate::row::{Area, Chain};
use crate::storage::{ExpertTiles, RoutingRow, column_bytes, row_bytes};
use crate::task::row_count;
use crate::{Context, Generated, Target, Task, Unsupported};

/// Matmuls that share an input.
///
/// A *slice* is one of the results that lie side by side in a row: a head's, or a chosen expert's.
pub(crate) struct Matmul<'a> {
    task: &'a Task,
    context: &'a Context,
    input: ValueId,
    encoding: Encoding,
    /// The columns of every matrix.
    columns: u32,
    rows: Rows,
    slices: u32,
    /// A routing or expert tiles. Without one, slice `i` uses matrix `i`.
    choice: Option<ValueId>,
    /// An expert table. Without one, every expert is there.
    table: Option<ValueId>,
    prologue: Option<Chain<'a>>,
    segments: Vec<Segment<'a>>,
}

/// Matrices whose results meet in one epilogue, as gate and up do.
struct Segment<'a> {
    matrices: Vec<Matrix>,
    /// The rows of each matrix, and so the columns of one slice's result.
    width: u32,
    epilogue: Chain<'a>,
}

#[derive(Clone, Copy)]
struct Matrix {
    weight: ValueId,
    layout: Layout,
    /// Its experts lie in a GPU's pool, where an expert table says.
    is_pooled: bool,
}

/// The rows that one block multiplies with one matrix.
struct Batch {
    count: Val,
    /// Its index, or on a GPU its entry in an expert table.
    matrix: Val,
    first: Val,
    members: Members,
}

enum Members {
    Consecutive { slice: Val },
    Chosen { choices: Ptr, used: u32 },
}

impl<'a> Matmul<'a> {
    pub fn new(task: &'a Task, context: &'a Context) -> Result<Self, Unsupported> {
        let refuse = |reason: &str| Err(Unsupported(reason.to_owned()));
        let (matmuls, others): (Vec<&Operation>, Vec<_>) =
            task.operations.iter().partition(|operation| operation.op == Op::Matmul);
        let (input, choice) = (matmuls[0].inputs[1], matmuls[0].inputs.get(2).copied());
        let shape = |matmul: &Operation| match task.ty(matmul.inputs[0]) {
            Type::Weight(weight) => match weight.shape {
                WeightShape::Matrices { count, rows, columns } => (weight, count, rows, columns),
                WeightShape::Vector { .. } => unreachable!("a verified matmul has a matrix"),
            },
            _ => unreachable!("a verified matmul has a weight"),
        };
        let (_, count, first_width, columns) = shape(matmuls[0]);
        if matmuls
            .iter()
            .any(|matmul| matmul.inputs[1..] != matmuls[0].inputs[1..] || shape(matmul).1 != count)
        {
            return refuse("the matmuls have different inputs");
        }
        if others.iter().any(|operation| !operation.op.is_rowwise()) {
            return refuse("only row-wise operations can join a matmul");
        }

        let activation = task.activation(input);
        let (before, after) = split_prologue(others, input);
        let made_before = |value: &ValueId| before.iter().any(|operation| operation.result == *value);
        if task.outputs.iter().chain(after.iter().flat_map(|operation| &operation.inputs)).any(made_before) {
            return refuse("a result of the prologue has a second user");
        }
        if !before.is_empty() && context.max_rows(activation.rows) > 1 {
            return refuse("every block would repeat the prologue for many rows");
        }
        if before.iter().any(|operation| operation.op == Op::Combine) && context.target.is_gpu() {
            return refuse("every block would read every expert's output");
        }
        if !before.is_empty()
            && matches!(context.target, Target::Gpu(gpu) if row_bytes(activation) > gpu.local_bytes / 2)
        {
            return refuse("the prologue's result would not fit in shared memory");
        }
        let prologue = Chain::find(task, &before, &[], &[input])?.pop();

        let anchors: Vec<ValueId> = matmuls.iter().map(|matmul| matmul.result).collect();
        let mut segments = Vec::new();
        for epilogue in Chain::find(task, &after, &anchors, &task.outputs)? {
            let (mut matrices, mut width) = (Vec::new(), 0);
            for &anchor in &epilogue.anchors {
                let matmul = task.producer(anchor).expect("an anchor is a matmul's result");
                let (weight, _, rows, _) = shape(matmul);
                if input_encoding(weight, activation.rows, context)? != activation.encoding {
                    return refuse("the weight's type wants its input in another encoding");
                }
                matrices.push(Matrix {
                    weight: matmul.inputs[0],
                    layout: Layout::of_weight(weight, &context.target)?,
                    is_pooled: matmul.inputs.len() == 4 && context.target.is_gpu(),
                });
                width = rows;
            }
            if matrices.is_empty() {
                return refuse("an operation does not depend on the matmuls");
            }
            segments.push(Segment { matrices, width, epilogue });
        }
        let slices = task.width(anchors[0]) / first_width;
        let (encoding, rows) = (activation.encoding, activation.rows);
        let table = matmuls[0].inputs.get(3).copied();
        let matmul =
            Self { task, context, input, encoding, columns, rows, slices, choice, table, prologue, segments };
        matmul.segments.iter().try_for_each(|segment| matmul.check_epilogue(segment))?;
        Ok(matmul)
    }

    pub fn generate(&self) -> Generated {
        let gpu = match self.context.target {
            Target::Cpu(cpu) => return cpu::generate(self, cpu),
            Target::Gpu(gpu) => gpu,
        };
        let mut generated = match self.encoding {
            Encoding::F16 { .. } => mma::generate(self, gpu),
            _ if self.has_many_rows() => gpu_dots::generate(self, gpu),
            _ => gpu_matvec::generate(self, gpu),
        };
        if gpu.tensor_cores {
            let room = gpu.local_bytes / generated.kernel.resident_blocks;
            generated.kernel = tables::keep_local(generated.kernel, room);
        }
        generated
    }

    /// An epilogue sees only the columns of its own block.
    fn check_epilogue(&self, segment: &Segment) -> Result<(), Unsupported> {
        let on_gpu = self.context.target.is_gpu();
        let format = |matrix: &Matrix| matrix.layout.format.name;
        if segment.matrices.len() > 2 {
            return Err(Unsupported("an epilogue combines at most two matmuls".into()));
        }
        if on_gpu && segment.matrices.iter().any(|matrix| format(matrix) != format(&segment.matrices[0])) {
            return Err(Unsupported("the matrices have different weight types".into()));
        }
        let columns = match self.encoding {
            // A launch of its own for the epilogue would also go over the slices that the table leaves out.
            _ if !on_gpu && self.table.is_some() && self.expert_tiles().is_some() => 2 * cpu::WIDEST_TILE,
            _ if !on_gpu => cpu::WIDEST_TILE,
            Encoding::F16 { .. } => mma::widest_epilogue(self, segment),
            _ if self.has_many_rows() => segment.block_columns(gpu_dots::PANELS),
            _ => GROUP,
        };
        let granule = segment.epilogue.granule;
        if !columns.is_multiple_of(granule) || (self.slices > 1 && !segment.width.is_multiple_of(granule)) {
            return Err(Unsupported(format!(
                "the epilogue needs {granule} columns at once, and a block has {columns}"
            )));
        }
        Ok(())
    }

    fn max_rows(&self) -> u32 {
        self.context.max_rows(self.rows)
    }

    /// Whether a GPU block takes a batch of rows, and not a single one.
    fn has_many_rows(&self) -> bool {
        let several_matrices = self.choice.is_some() || self.slices > 1;
        matches!(self.context.target, Target::Gpu(gpu) if self.max_rows() > schedule::gpu_few_rows(gpu, several_matrices))
    }

    /// The kind of kernel, then its weight types and the shape of its matrices together.
    fn name(&self, kind: &str) -> String {
        let mut words = vec![if self.choice.is_some() { format!("expert_{kind}") } else { kind.to_owned() }];
        let matrices = self.segments.iter().flat_map(|segment| &segment.matrices);
        words.extend(matrices.map(|matrix| matrix.layout.format.name.to_lowercase()));
        words.dedup();
        let rows: u32 =
            self.segments.iter().map(|segment| segment.width * segment.matrices.len() as u32).sum();
        format!("{}_{rows}x{}", words.join("_"), self.columns)
    }

    /// The tile and the number of experts, if the rows come sorted by expert.
    fn expert_tiles(&self) -> Option<(u32, u32)> {
        match *self.task.ty(self.choice?) {
            Type::ExpertTiles { tile, experts, .. } => Some((tile, experts)),
            _ => None,
        }
    }

    /// Whether a block learns its matrix only from the previous launch.
    ///
    /// An input with a slice for each choice comes from an earlier matmul with the same routing.
    /// That one has waited for the routing before it let any later launch start.
    fn awaits_routing(&self) -> bool {
        let follows_routed_matmul = self.expert_tiles().is_none() && self.has_sliced_input();
        self.choice.is_some() && !follows_routed_matmul
    }

    fn has_sliced_input(&self) -> bool {
        self.task.width(self.input) != self.columns
    }

    /// The slices that have blocks of their own across the grid.
    fn grid_slices(&self) -> u32 {
        if self.expert_tiles().is_some() { 1 } else { self.slices }
    }

    /// A grid with `blocks` for each batch of up to `tile` rows.
    fn grid(&self, blocks: u32, tile: u32) -> Grid {
        let grid = Grid::tiled(blocks * self.grid_slices(), row_count(self.rows), tile);
        self.expert_tiles().map_or(grid, |(_, experts)| Grid { per_row: self.slices, extra: experts, ..grid })
    }

    /// Runs `body` on a batch of [`Self::grid`], unless it is past the last. Where
    /// [`Self::awaits_routing`], the inputs must be ready.
    fn with_batch(&self, frame: &Frame, (slice, index): (Val, Val), tile: u32, body: impl FnOnce(&Batch)) {
        let Some(choice) = self.choice else {
            let first = if self.max_rows() <= tile { int(0) } else { index * tile };
            let count = if tile == 1 { int(1) } else { (frame.row_count(self.rows) - first).min(tile) };
            return body(&Batch { count, matrix: slice, first, members: Members::Consecutive { slice } });
        };
        if self.expert_tiles().is_none() {
            let expert = RoutingRow::new(frame.value(choice), self.slices, index).expert(slice);
            let starts_early = self.context.target.has_early_launch();
            let access = if starts_early { ir::Access::Coherent } else { ir::Access::Plain };
            return self.with_expert(frame, expert.load_as(I32, 1, access), |matrix| {
                body(&Batch { count: int(1), matrix, first: index, members: Members::Consecutive { slice } })
            });
        }
        let tiles = ExpertTiles::new(frame.value(choice), self.task.ty(choice), self.context);
        when(index.lt(tiles.count.load_int()), || {
            let [expert, first, count] = tiles.tile(index).map(Ptr::load_int);
            let members = Members::Chosen { choices: tiles.choices, used: self.slices };
            when(count.gt(0), || {
                self.with_expert(frame, expert, |matrix| body(&Batch { count, matrix, first, members }))
            });
        });
    }

    /// Runs `body` on an expert's [`Batch::matrix`], unless this launch leaves the expert to another.
    fn with_expert(&self, frame: &Frame, expert: Val, body: impl FnOnce(Val)) {
        let Some(table) = self.table else { return body(expert) };
        let entry = frame.value(table).at(expert, 4).load_int();
        when(entry.ge(0), || body(if frame.is_gpu() { entry } else { expert }));
    }

    /// The columns that a row of a batch gives to its matrix.
    fn input_row(&self, frame: &Frame, batch: &Batch, index: Val) -> Ptr {
        let (row, slice) = batch.member(index);
        let start = frame.row(self.input, row);
        if self.has_sliced_input() {
            start.at(slice, column_bytes(self.encoding, self.columns))
        } else {
            start
        }
    }

    /// Leaves the input in local memory, where [`Frame::keep_local`] has given it a place.
    fn run_prologue(&self, frame: &Frame) {
        if let Some(chain) = &self.prologue {
            chain.run(
                frame,
                &Area { rows: None, columns: chain.width, place: &|_| (int(0), int(0)), anchor: None },
            );
        }
    }

    /// Deals blocks to the segments in order, and gives `body` a block's index in its segment.
    fn each_segment(&self, block: Val, blocks: impl Fn(&Segment) -> u32, body: impl Fn(&Segment, Val)) {
        let mut first = 0;
        for segment in &self.segments {
            let index = block - first;
            first += blocks(segment);
            let inside = if self.segments.len() == 1 { true.val() } else { index.ge(0) & block.lt(first) };
            when(inside, || body(segment, index));
        }
    }
}

/// Separates the operations that lead to `input` from the rest.
fn split_prologue(operations: Vec<&Operation>, input: ValueId) -> (Vec<&Operation>, Vec<&Operation>) {
    let mut needed = vec![input];
    for operation in operations.iter().rev() {
        if needed.contains(&operation.result) {
            needed.extend(&operation.inputs);
        }
    }
    operations.into_iter().partition(|operation| needed.contains(&operation.result))
}

impl Segment<'_> {
    fn panels(&self) -> u32 {
        self.width.div_ceil(PANEL_ROWS)
    }

    /// The columns that a GPU block of `panels` panels computes of each matrix.
    fn block_columns(&self, panels: u32) -> u32 {
        panels * PANEL_ROWS / self.matrices.len() as u32
    }

    /// The GPU blocks of `panels` panels that cover one slice.
    fn blocks(&self, panels: u32) -> u32 {
        self.width.div_ceil(self.block_columns(panels))
    }

    /// The start of the first or second matrix.
    fn start_for(&self, frame: &Frame, batch: &Batch, columns: u32, index: Val) -> Ptr {
        let starts = self.matrices.iter().map(|matrix| matrix.start(frame, batch, self.width, columns));
        starts.reduce(|first, second| first.if_else(index.equals(0), second)).expect("a segment has a matrix")
    }

    /// Runs the epilogue on `columns` columns from `first` of each row of a batch. `result` reads a
    /// vector, given the matrix's index, the row in the batch and the column from `first`.
    fn finish(
        &self,
        frame: &Frame,
        batch: &Batch,
        (first, columns): (Val, u32),
        result: &dyn Fn(u32, Val, Val) -> Val,
    ) {
        let place = |index| {
            let (row, slice) = batch.member(index);
            (row, slice * self.width + first)
        };
        let anchor = |value, row, column| {
            let matrix = self.epilogue.anchors.iter().position(|&anchor| anchor == value);
            result(matrix.expect("the epilogue reads its own anchors") as u32, row, column)
        };
        let rows = (batch.count.constant() != Some(1)).then_some(batch.count);
        self.epilogue.run(frame, &Area { rows, columns, place: &place, anchor: Some(&anchor) });
    }
}

impl Matrix {
    /// The first panel of the matrix that a batch uses.
    fn start(&self, frame: &Frame, batch: &Batch, rows: u32, columns: u32) -> Ptr {
        let stride = if self.is_pooled { TABLE_UNIT_BYTES } else { self.layout.matrix_bytes(rows, columns) };
        frame.value(self.weight).at_far(batch.matrix, stride)
    }
}

impl Batch {
    /// The row and the slice of a member.
    fn member(&self, index: Val) -> (Val, Val) {
        match self.members {
            Members::Consecutive { slice } => (self.first + index, slice),
            Members::Chosen { choices, used } => {
                let choice = choices.at(self.first + index, 4).load_int();
                (choice / used, choice % used)
            }
        }
    }
}

//! The kernels that turn a file's tensors into the layouts that other kernels read.

use sinter_ir::{Pairing, RowSlice, Weight, WeightShape};

use super::file_row::{FileRow, gather_lane};
use super::{Format, GROUP, Layout, PANEL_ROWS};
use crate::lang::ir::Kernel;
use crate::lang::*;
use crate::storage::padded_width;
use crate::{Target, Unsupported};

/// The source bytes of a piece, unless its smallest possible part is larger.
const PIECE_BYTES: u64 = 32 << 20;

/// A launch of `blocks` by 1 blocks, whose arguments are the source range and the destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepackPiece {
    pub kernel: RepackKernel,
    pub blocks: u32,
    /// An index into the weight's source tensors, and a range of that tensor's bytes.
    pub tensor: usize,
    pub source_offset: u64,
    pub source_bytes: u64,
    /// A range of the repacked weight.
    pub offset: u64,
    pub bytes: u64,
}

/// Equal values generate equal kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepackKernel {
    format: &'static str,
    tiled: bool,
    slice: Option<RowSlice>,
    pairing: Option<Pairing>,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    /// To floats, in one block.
    Vector { length: u32 },
    /// A block for each panel. Rows past `rows` repeat the last one.
    Panels { rows: u32, columns: u32 },
    /// To half floats, with a block for each column of each matrix.
    Transposed { rows: u32, columns: u32 },
}

/// The size of a weight in the layout that a target's kernels read.
pub fn weight_bytes(weight: &Weight, target: &Target) -> Result<u64, Unsupported> {
    Ok(match weight.shape {
        WeightShape::Vector { length } => 4 * u64::from(padded_width(length)),
        WeightShape::Matrices { count, rows, columns } => {
            u64::from(count) * Layout::of_weight(weight, target)?.matrix_bytes(rows, columns)
        }
    })
}

/// The work that turns a weight's source tensors into that layout. The pieces are in order, fill
/// the weight exactly, and are small enough to stream.
pub fn repack(weight: &Weight, target: &Target) -> Result<Vec<RepackPiece>, Unsupported> {
    let (format, source) = (Format::named(&weight.format)?, &weight.source);
    let (period, taken) = source.slice.map_or((1, 1), |slice| (slice.period, slice.count));
    let source_bytes = |rows: u64, columns: u32| {
        rows / u64::from(taken) * u64::from(period) * u64::from(columns) * u64::from(format.bytes)
            / u64::from(format.block)
    };
    let kernel = |form| RepackKernel {
        format: format.name,
        tiled: target.is_gpu(),
        slice: source.slice,
        pairing: source.pairing,
        form,
    };
    let whole = |form, blocks, source_bytes| {
        let bytes = weight_bytes(weight, target)?;
        let kernel = kernel(form);
        Ok(vec![RepackPiece { kernel, blocks, tensor: 0, source_offset: 0, source_bytes, offset: 0, bytes }])
    };
    let (count, rows, columns) = match weight.shape {
        WeightShape::Vector { .. } if format.integers().is_some() || format.bytes == format.block => {
            return Err(Unsupported(format!(
                "a vector must hold floats of 16 or 32 bits, not {}",
                format.name
            )));
        }
        WeightShape::Vector { length } => {
            let skipped = source.slice.map_or(0, |slice| slice.offset / period * taken);
            return whole(
                Form::Vector { length },
                1,
                source_bytes(u64::from(skipped) + u64::from(length), 1),
            );
        }
        WeightShape::Matrices { count, rows, columns } if source.transposed => {
            let blocks = count * columns;
            return whole(Form::Transposed { rows, columns }, blocks, source_bytes(blocks.into(), rows));
        }
        WeightShape::Matrices { count, rows, columns } => (count, rows, columns),
    };

    let layout = Layout::of_weight(weight, target)?;
    let tensor_rows = u64::from(count) * u64::from(rows) / source.tensors.len() as u64;
    let whole_rows = u64::from(PANEL_ROWS * taken * source.pairing.map_or(1, |pairing| pairing.head_size));
    let piece_rows = (PIECE_BYTES / source_bytes(whole_rows, columns)).max(1) * whole_rows;
    let (mut pieces, mut offset) = (Vec::new(), 0);
    for tensor in 0..source.tensors.len() {
        for first in (0..tensor_rows).step_by(piece_rows as usize) {
            let rows = piece_rows.min(tensor_rows - first) as u32;
            let bytes = layout.matrix_bytes(rows, columns);
            // Pieces of whole panels share a kernel.
            let last_row_bound = if rows.is_multiple_of(PANEL_ROWS) { i32::MAX as u32 } else { rows };
            pieces.push(RepackPiece {
                kernel: kernel(Form::Panels { rows: last_row_bound, columns }),
                blocks: rows.div_ceil(PANEL_ROWS),
                tensor,
                source_offset: source_bytes(first, columns),
                source_bytes: source_bytes(rows.into(), columns),
                offset,
                bytes,
            });
            offset += bytes;
        }
    }
    Ok(pieces)
}

impl RepackKernel {
    /// Any target can run it: the host when compiling, or the weight's own device when loading.
    pub fn generate(&self, runner: &Target) -> Kernel {
        let format = Format::named(self.format).expect("`repack` found the format");
        let threads = runner.block_threads(128);
        trace(&format!("repack_{}", self.format.to_lowercase()), threads, || {
            let (source, destination) = (argument(0), argument(1));
            let each = |count: u32, item: &dyn Fn(Val)| {
                repeat_range(if threads == 1 { int(0) } else { gpu::thread() }, count, threads, item);
            };
            let file = |row: Val, columns: u32| {
                let start = source.at(self.source_row(row), columns / format.block * format.bytes);
                FileRow { format, start, blocks: columns / format.block, aligned_loads: threads > 1 }
            };
            match self.form {
                Form::Vector { length } => each(padded_width(length), &|index| {
                    let place =
                        source.at(self.source_row(index.min(length - 1)), format.bytes / format.block);
                    let bits = place.load(if format.bytes == 4 * format.block { I32 } else { U16 }, 1);
                    let words = Layout::of(format, false).words(|_| bits);
                    destination.at(index, 4).store(F32, format.floats(&words.group(0, 0))[0]);
                }),
                Form::Panels { rows, columns } => {
                    let layout = Layout::of(format, self.tiled);
                    let panel = destination.at(block_x(), layout.panel_bytes(columns));
                    each(layout.units(columns) * layout.lane_rows(), &|item| {
                        let (unit, lane_row) = (item / layout.lane_rows(), item % layout.lane_rows());
                        let row = |row| {
                            (block_x() * PANEL_ROWS + lane_row + row * layout.lane_rows()).min(rows - 1)
                        };
                        let sources: Vec<_> =
                            (0..layout.rows_per_lane).map(|r| file(row(r), columns)).collect();
                        store_lanes(&layout, &sources, unit, panel.at(unit, layout.unit_bytes()), lane_row);
                    });
                }
                Form::Transposed { rows, columns } => {
                    let layout = Layout::of(Format::named("F16").expect("F16 is a format"), self.tiled);
                    let matrix = destination.at_far(block_x() / columns, layout.matrix_bytes(rows, columns));
                    let source = file(block_x(), rows);
                    each(source.blocks, &|block| {
                        let panels =
                            matrix.at(block * (format.block / PANEL_ROWS), layout.panel_bytes(columns));
                        store_column(&layout, panels, columns, block_x() % columns, &source.decode(block));
                    });
                }
            }
        })
    }

    fn source_row(&self, row: Val) -> Val {
        let row = self.pairing.map_or(row, |Pairing { head_size, rotated }| {
            let index = row % head_size;
            index.lt(rotated).select(row - index + index / 2 + index % 2 * (rotated / 2), row)
        });
        self.slice.map_or(row, |slice| row / slice.count * slice.period + slice.offset + row % slice.count)
    }
}

/// Writes one unit's words for all the lanes of a row.
fn store_lanes(layout: &Layout, sources: &[FileRow], unit: Val, destination: Ptr, lane_row: Val) {
    for lane in 0..layout.lanes_per_row {
        let words = gather_lane(layout, sources, unit * (layout.columns() / layout.format.block), lane);
        for run in layout.runs().iter().filter(|run| lane == 0 || run.lane_stride > 0) {
            let place = destination.at(lane_row, run.row_stride).plus(run.offset + lane * run.lane_stride);
            for word in 0..run.words {
                place.plus(4 * word).store(I32, words[&(run.first_word + word)]);
            }
        }
    }
}

/// Writes one column of consecutive rows of a half-float matrix.
fn store_column(layout: &Layout, panels: Ptr, columns: u32, column: Val, values: &[Val]) {
    let runs = layout.runs();
    let offset = |row: u32, column: u32| {
        let (group, name) = (column / GROUP, layout.format.fields[0].name);
        let bit = layout.place(name, row / layout.lane_rows(), group / layout.lanes_per_row, column % GROUP);
        let run =
            runs.iter().rfind(|run| run.first_word <= bit / 32).expect("the first run starts at word 0");
        let lane = row % layout.lane_rows() * run.row_stride + group % layout.lanes_per_row * run.lane_stride;
        run.offset + lane + bit / 8 - 4 * run.first_word
    };
    let column_offsets: Vec<u32> = (0..layout.columns()).map(|column| offset(0, column)).collect();
    let unit = panels.at(column / layout.columns(), layout.unit_bytes());
    let first = unit.at((column % layout.columns()).lookup(&column_offsets), 1);
    for (row, &value) in (0..).zip(values) {
        first
            .plus(row / PANEL_ROWS * layout.panel_bytes(columns) + offset(row % PANEL_ROWS, 0))
            .store(F16, value);
    }
}

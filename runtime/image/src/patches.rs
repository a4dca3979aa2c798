//! Cuts a piece into the inputs of an encoder.
//!
//! The patches of a cell follow each other, and so do the cells of a window.

use sinter_plan::vision::{Positions, Preparation, ports};
use sinter_runtime::{Engine, Patches, Result};

use crate::Piece;

/// A column and a line.
type Place = [u32; 2];

pub struct Cutter<'a> {
    piece: &'a Piece,
    preparation: &'a Preparation,
    /// Of each patch, in the encoder's order.
    places: Vec<Place>,
    pub patches: Patches,
    /// The patches whose outputs are line breaks.
    breaks: Vec<u32>,
}

impl<'a> Cutter<'a> {
    pub fn new(piece: &'a Piece, preparation: &'a Preparation) -> Self {
        let ([columns, lines], merge) = (piece.cells, preparation.merge);
        let side = preparation.window.unwrap_or(u32::MAX).min(columns.max(lines));
        let (mut places, mut patches, mut breaks) = (Vec::new(), Patches::default(), Vec::new());
        let mut ends = vec![0; (columns * lines) as usize];
        for [left, top] in
            grid(piece.cells.map(|count| count.div_ceil(side))).map(|window| window.map(|at| at * side))
        {
            let size = [side.min(columns - left), side.min(lines - top)];
            patches.windows.push(size[0] * size[1] * merge * merge);
            for [column, line] in grid(size).map(|[column, line]| [left + column, top + line]) {
                places.extend(grid([merge; 2]).map(|[x, y]| [column * merge + x, line * merge + y]));
                ends[(line * columns + column) as usize] = places.len() as u32 - 1;
            }
        }
        for (index, line) in ends.chunks(columns as usize).enumerate() {
            if preparation.has_line_breaks && index > 0 {
                // Any patch will do that ends no cell.
                breaks.push(line[0] - 1);
                patches.outputs.push(line[0] - 1);
            }
            patches.outputs.extend(line);
        }
        Self { piece, preparation, places, patches, breaks }
    }

    /// Fills each input that the encoder has.
    pub fn write(&self, engine: &mut Engine) -> Result<()> {
        let Preparation { mean, deviation, turns, .. } = self.preparation;
        let levels: [[u32; 256]; 3] = std::array::from_fn(|channel| {
            std::array::from_fn(|level| {
                ((level as f32 / 255.0 - mean[channel]) / deviation[channel]).to_bits()
            })
        });
        self.fill(engine, ports::PATCHES, |_, place, row| self.copy_pixels(place, &levels, row))?;
        self.fill(engine, ports::ANGLES, |_, [column, line], row| {
            for (pair, turn) in row.as_chunks_mut().0.iter_mut().zip(turns) {
                let (sine, cosine) = (column as f32 * turn[0] + line as f32 * turn[1]).sin_cos();
                *pair = [cosine, sine].map(f32::to_bits);
            }
        })?;
        for (index, port) in ports::POSITIONS.into_iter().enumerate() {
            self.fill(engine, port, |_, place, row| row[0] = self.position(place, index).0)?;
        }
        self.fill(engine, ports::SHARES, |patch, place, row| {
            let is_break = self.breaks.binary_search(&patch).is_ok();
            let shares =
                (0..4).map(|index| self.position(place, index).1).chain([!is_break, is_break].map(f32::from));
            row.iter_mut().zip(shares).for_each(|(word, share)| *word = share.to_bits());
        })
    }

    fn fill(&self, engine: &mut Engine, port: &str, fill_row: impl Fn(u32, Place, &mut [u32])) -> Result<()> {
        let Some(columns) = engine.image_port_columns(port) else { return Ok(()) };
        let mut words = vec![0; self.places.len() * columns];
        for ((patch, &place), row) in (0..).zip(&self.places).zip(words.chunks_exact_mut(columns)) {
            fill_row(patch, place, row);
        }
        engine.write_image_port(port, &words)
    }

    fn copy_pixels(&self, place: Place, levels: &[[u32; 256]; 3], row: &mut [u32]) {
        let side = self.preparation.patch as usize;
        let [left, top] = place.map(|at| at as usize * side);
        for (channel, plane) in row.chunks_exact_mut(side * side).take(3).enumerate() {
            for (line, words) in (top..).zip(plane.chunks_exact_mut(side)) {
                for (word, pixel) in
                    words.iter_mut().zip(&self.piece.pixels.line(line).as_chunks::<3>().0[left..])
                {
                    *word = levels[channel][usize::from(pixel[channel])];
                }
            }
        }
    }

    /// One of a patch's rows in the table of positions, and its share.
    fn position(&self, place: Place, index: usize) -> (u32, f32) {
        let patches = self.piece.cells.map(|cells| cells * self.preparation.merge);
        match self.preparation.positions {
            Positions::None => (0, 0.0),
            Positions::Raster => (place[1] * patches[0] + place[0], 1.0),
            Positions::Axes { columns } => {
                (if index == 0 { place[0].min(columns - 1) } else { columns.saturating_add(place[1]) }, 1.0)
            }
            Positions::Interpolated { side } => {
                let [(column, across), (line, down)] = [0, 1].map(|axis| {
                    let at = place[axis] as f32 * (side - 1) as f32 / (patches[axis] - 1).max(1) as f32;
                    match index >> axis & 1 {
                        0 => (at as u32, 1.0 - at.fract()),
                        _ => ((at as u32 + 1).min(side - 1), at.fract()),
                    }
                });
                (line * side + column, across * down)
            }
        }
    }
}

/// Line after line.
fn grid([columns, lines]: [u32; 2]) -> impl Iterator<Item = Place> {
    (0..lines).flat_map(move |line| (0..columns).map(move |column| [column, line]))
}

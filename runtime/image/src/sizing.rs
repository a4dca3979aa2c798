//! The size that an image is given. Its arithmetic is that of llama.cpp, so that both count the same tokens.

use sinter_plan::vision::{Preparation, Sizing};

use crate::pixels::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Of each piece.
    pub size: Size,
    pub tiling: Option<Tiling>,
}

/// Tiles that come before the whole image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The image is first resized to this, and then stretched to fill the grid.
    pub proportional: Size,
    pub grid: Size,
}

impl Layout {
    pub fn new(original: Size, preparation: &Preparation) -> Self {
        let cell = preparation.cell();
        let whole = |cells: Size| Self { size: cells.map(|count| count * cell), tiling: None };
        match preparation.sizing {
            Sizing::Square { side } | Sizing::Tiles { side, across: 1 } => {
                Self { size: [side; 2], tiling: None }
            }
            Sizing::Tiles { side, across } => {
                let ([width, height], longest) = (original.map(f64::from), side * across);
                let even = |length: f64| (length as u32).next_multiple_of(2).clamp(1, longest);
                let proportional = match width / height {
                    ratio @ 1.0.. => [longest, even(f64::from(longest) / ratio)],
                    ratio => [even(f64::from(longest) * ratio), longest],
                };
                let grid = proportional.map(|length| length.div_ceil(side));
                Self { size: [side; 2], tiling: Some(Tiling { proportional, grid }) }
            }
            Sizing::Area { least, most, rounds_to_even } => {
                whole(cells_by_area(original, cell, [least, most], rounds_to_even))
            }
            Sizing::Edge { longest } => {
                let ratio = (f64::from(original[0].max(original[1])) / f64::from(longest)).max(1.0);
                whole(
                    original
                        .map(|length| ((f64::from(length) / ratio) as u32).clamp(1, longest).div_ceil(cell)),
                )
            }
        }
    }

    pub fn pieces(self) -> usize {
        1 + self.tiling.map_or(0, |Tiling { grid: [columns, lines], .. }| (columns * lines) as usize)
    }

    /// Of each piece.
    pub fn rows(self, preparation: &Preparation) -> usize {
        let [columns, lines] = self.size.map(|length| (length / preparation.cell()) as usize);
        columns * lines + if preparation.has_line_breaks { lines - 1 } else { 0 }
    }

    pub fn bytes(self) -> usize {
        self.pieces() * 3 * self.size[0] as usize * self.size[1] as usize
    }
}

fn cells_by_area(original: Size, cell: u32, [least, most]: [u32; 2], rounds_to_even: bool) -> Size {
    let (original, cell) = (original.map(|length| length as f32), cell as f32);
    let (area, cell_area) = (original[0] * original[1], cell * cell);
    let round = if rounds_to_even { f32::round_ties_even } else { f32::round };
    let near = original.map(|length| round(length / cell).max(1.0));
    let cells = match (near[0] * near[1]) as u32 {
        count if count > most => {
            original.map(|length| (length / (area / (most as f32 * cell_area)).sqrt() / cell).floor())
        }
        count if count < least => {
            original.map(|length| (length * (least as f32 * cell_area / area).sqrt() / cell).ceil())
        }
        _ => near,
    };
    // A sliver, or rounding up, could still pass the most.
    let [columns, lines] = cells.map(|count| (count as u32).clamp(1, most));
    if columns > lines { [columns.min(most / lines), lines] } else { [columns, lines.min(most / columns)] }
}

//! Plans with an image encoder: how an image is prepared for it, and how it is run.

use serde::{Deserialize, Serialize};

use crate::{Capacity, Limits, StepLayout};

/// The entry point that encodes one *piece*: an image, or one of its tiles.
pub const IMAGE: &str = "image";
/// Its output, and the buffer from which [`LOGITS`](crate::LOGITS) takes the rows of image tokens.
pub const IMAGE_ROWS: &str = "image.rows";
/// In a step's ids, this bit marks a token that stands for the row which the other bits number.
pub const IMAGE_TOKEN: u32 = 1 << 31;

/// The inputs of [`IMAGE`]. Each has a row for every patch.
pub mod ports {
    /// A patch's red, green and blue planes, normalized, and then zeros.
    pub const PATCHES: &str = "patches";
    /// A cosine and a sine for each of [`Preparation::turns`](super::Preparation::turns).
    pub const ANGLES: &str = "angles";
    /// Rows of the table of positions; see [`Positions`](super::Positions).
    pub const POSITIONS: [&str; 4] = ["position.0", "position.1", "position.2", "position.3"];
    /// The first four columns weigh those rows. The next two are 1 and 0, but the other way round where an
    /// output at this patch is a [line break](super::Preparation::has_line_breaks).
    pub const SHARES: &str = "shares";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vision {
    /// The encoder's own, in which a token is a patch and a sequence a window.
    pub limits: Limits,
    /// Most rows of one piece.
    pub rows: u32,
    pub step: StepLayout,
    /// They divide the commands of its one program, in order.
    pub stages: Vec<Stage>,
    /// A piece's tokens see each other, so they must be a span by themselves.
    pub is_bidirectional: bool,
    pub preparation: Preparation,
}

/// A part of the encoder. Other entry points may run between two stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub commands: u32,
    /// Its step has a span for each window, and otherwise one in all.
    pub is_windowed: bool,
}

/// How an image becomes patches and markers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preparation {
    pub sizing: Sizing,
    pub filter: Filter,
    /// An image keeps its proportions, between black bars. Otherwise it is stretched to its new size.
    pub pads: bool,
    /// The pixels along a patch, and the patches along a *cell*, which becomes one row.
    pub patch: u32,
    pub merge: u32,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    pub positions: Positions,
    /// For each pair of a head, what its rope multiplies a patch's column and its line by.
    pub turns: Vec<[f32; 2]>,
    /// The cells along a window of attention.
    pub window: Option<u32>,
    /// A row follows each line of cells but the last.
    pub has_line_breaks: bool,
    /// The text before and after an image.
    pub markers: [String; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Sizing {
    Square {
        side: u32,
    },
    /// Square tiles, up to `across` along the longer edge, and then the whole image as one more.
    Tiles {
        side: u32,
        across: u32,
    },
    /// Whole cells, as near to the image's own size as these counts of them allow.
    Area {
        least: u32,
        most: u32,
        rounds_to_even: bool,
    },
    /// Whole cells, of an image that is shrunk until neither edge has more than these pixels.
    Edge {
        longest: u32,
    },
}

/// Pillow's, of these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// What a patch reads of a table of learned positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Positions {
    None,
    /// The row of its place, line after line.
    Raster,
    /// The row of its column, and that of its line after the first `columns`.
    Axes {
        columns: u32,
    },
    /// The four nearest rows of a square grid, which is stretched over the image.
    Interpolated {
        side: u32,
    },
}

impl Vision {
    pub fn capacity(&self) -> Capacity {
        Capacity { outputs: self.rows, ..Capacity::of(self.limits) }
    }
}

impl Preparation {
    /// The pixels along a cell.
    pub fn cell(&self) -> u32 {
        self.patch * self.merge
    }

    /// The most cells in a piece.
    pub fn most_cells(&self) -> u32 {
        match self.sizing {
            Sizing::Square { side } | Sizing::Tiles { side, .. } => (side / self.cell()).pow(2),
            Sizing::Area { most, .. } => most,
            Sizing::Edge { longest } => longest.div_ceil(self.cell()).pow(2),
        }
    }

    /// Whether its numbers are small enough for the methods above, and for 32-bit counts of pixels.
    pub fn is_sound(&self) -> bool {
        let is_side = |pixels: u32| (self.cell()..=MOST_SIDE).contains(&pixels);
        let is_tile = |side: u32| is_side(side) && side.is_multiple_of(self.cell());
        (1..=64).contains(&self.patch)
            && (1..=8).contains(&self.merge)
            && self.mean.iter().all(|mean| mean.is_finite())
            && self.deviation.iter().all(|deviation| deviation.is_normal())
            && self.window != Some(0)
            && !matches!(
                self.positions,
                Positions::Interpolated { side: 0 | MOST_SIDE.. } | Positions::Axes { columns: 0 }
            )
            && (self.merge > 1 || !self.has_line_breaks)
            && match self.sizing {
                Sizing::Square { side } => is_tile(side),
                Sizing::Tiles { side, across } => is_tile(side) && is_side(side.saturating_mul(across)),
                Sizing::Area { least, most, .. } => least <= most && (1..=MOST_SIDE).contains(&most),
                Sizing::Edge { longest } => is_side(longest),
            }
    }
}

const MOST_SIDE: u32 = 1 << 14;

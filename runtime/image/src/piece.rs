//! An image that is ready for its encoder.

use sinter_plan::IMAGE_TOKEN;
use sinter_plan::vision::Preparation;

use crate::pixels::Pixels;
use crate::sizing::{Layout, Tiling};

#[derive(Debug)]
pub struct Image {
    pub pieces: Vec<Piece>,
    /// The markup after the last of them.
    pub closing: String,
    /// Its tokens see each other.
    pub(crate) is_bidirectional: bool,
}

/// What the encoder takes at once: an image, or one of its tiles.
#[derive(Debug)]
pub struct Piece {
    /// The markup before it.
    pub opening: String,
    /// Its tokens.
    pub rows: usize,
    pub(crate) pixels: Pixels,
    pub(crate) cells: [u32; 2],
    pub(crate) key: blake3::Hash,
}

impl Image {
    pub(crate) fn new(
        mut pixels: Pixels,
        layout: Layout,
        preparation: &Preparation,
        is_bidirectional: bool,
    ) -> Self {
        let (Preparation { filter, markers: [opening, closing], .. }, mut pieces) = (preparation, Vec::new());
        let mut add = |opening: String, pixels: Pixels| {
            let mut hasher = blake3::Hasher::new();
            let key = hasher.update(&pixels.size[0].to_le_bytes()).update(&pixels.rgb).finalize();
            let cells = pixels.size.map(|length| length / preparation.cell());
            pieces.push(Piece { opening, rows: layout.rows(preparation), pixels, cells, key });
        };
        let mut gap = "";
        if let Some(Tiling { proportional, grid }) = layout.tiling {
            let side = layout.size[0];
            pixels = pixels.resized(proportional, *filter).resized(grid.map(|tiles| tiles * side), *filter);
            for (line, column) in (0..grid[1]).flat_map(|line| (0..grid[0]).map(move |column| (line, column)))
            {
                let gap = if line > 0 && column == 0 { "\n" } else { "" };
                add(
                    format!("{gap}{closing}<row_{}_col_{}>", line + 1, column + 1),
                    pixels.tile([column, line], side),
                );
            }
            gap = "\n\n";
        }
        let resize = if preparation.pads { Pixels::fitted } else { Pixels::resized };
        add(format!("{gap}{opening}"), resize(pixels, layout.size, *filter));
        Self { pieces, closing: closing.clone(), is_bidirectional }
    }

    pub(crate) fn rows(&self) -> usize {
        self.pieces.iter().map(|piece| piece.rows).sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.pixels.rgb.len()).sum()
    }
}

impl Piece {
    /// Each id has 31 bits of its own, so two images never have more than a token or two in common.
    pub(crate) fn ids(&self) -> impl Iterator<Item = u32> {
        let mut bits = blake3::Hasher::new_keyed(self.key.as_bytes()).finalize_xof();
        (0..self.rows).map(move |_| {
            let mut word = [0; 4];
            bits.fill(&mut word);
            u32::from_le_bytes(word) | IMAGE_TOKEN
        })
    }
}

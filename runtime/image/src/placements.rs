//! Where the pieces of a prompt's images lie among its tokens, and what that asks of each step.

use std::ops::Range;
use std::sync::Arc;

use crate::{Encoder, Image, Piece};

/// In the order of their tokens.
#[derive(Clone, Debug, Default)]
pub struct Placements(Vec<Placed>);

#[derive(Clone, Debug)]
struct Placed {
    image: Arc<Image>,
    index: usize,
    tokens: Range<usize>,
    /// With M-RoPE, how far the positions have fallen behind the tokens at its start.
    lag: u32,
}

/// What the next span of a sequence may hold. A step has the rows of only the piece that the encoder holds.
#[derive(Clone, Copy, Debug)]
pub enum Room<'a> {
    /// Text alone, of at most this many tokens.
    Text(usize),
    /// At most this many tokens, with some of the held piece.
    Mixed(usize),
    /// The rest of the held piece, in a span of just this length.
    Exactly(usize),
    /// Nothing, until the encoder holds this.
    Wants(&'a Piece),
}

impl Placements {
    /// Adds the tokens of one piece to a prompt.
    pub fn append(&mut self, image: &Arc<Image>, index: usize, tokens: &mut Vec<u32>) {
        let (start, lag) = (tokens.len(), self.0.last().map_or(0, Placed::lag_after));
        tokens.extend(image.pieces[index].ids());
        self.0.push(Placed { image: image.clone(), index, tokens: start..tokens.len(), lag });
    }

    /// The most tokens that must share a step.
    pub fn longest_span(&self) -> usize {
        let whole = self.0.iter().filter(|placed| placed.image.is_bidirectional);
        whole.map(|placed| placed.tokens.len()).max().unwrap_or(0)
    }

    /// For a sequence that has this many tokens in its cache.
    pub fn room(&self, cached: usize, encoder: &Encoder) -> Room<'_> {
        let [next, later @ ..] = self.ahead(cached) else { return Room::Text(usize::MAX) };
        let is_held = encoder.holds(next.piece());
        match next.tokens.start.saturating_sub(cached) {
            _ if is_held && !next.image.is_bidirectional => {
                Room::Mixed(later.first().map_or(usize::MAX, |later| later.tokens.start - cached))
            }
            0 if is_held => Room::Exactly(next.tokens.end - cached),
            0 => Room::Wants(next.piece()),
            text => Room::Text(text),
        }
    }

    /// The row that the first image token from there on stands for.
    pub fn first_row(&self, cached: usize) -> u32 {
        self.ahead(cached).first().map_or(0, |next| cached.saturating_sub(next.tokens.start) as u32)
    }

    /// With M-RoPE, a token's position in time, in height and in width.
    pub fn axes(&self, token: usize) -> [u32; 3] {
        match self.0[..self.0.partition_point(|placed| placed.tokens.start <= token)].last() {
            None => [token as u32; 3],
            Some(placed) if token >= placed.tokens.end => [token as u32 - placed.lag_after(); 3],
            Some(placed) => {
                let (start, row) =
                    (placed.tokens.start as u32 - placed.lag, (token - placed.tokens.start) as u32);
                let columns = placed.piece().cells[0];
                [start, start + row / columns, start + row % columns]
            }
        }
    }

    /// The tokens that are no image's.
    pub fn text_of<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = &'a [u32]> {
        let starts = [0].into_iter().chain(self.0.iter().map(|placed| placed.tokens.end));
        let ends = self.0.iter().map(|placed| placed.tokens.start).chain([tokens.len()]);
        starts.zip(ends).map(|(start, end)| &tokens[start..end])
    }

    fn ahead(&self, cached: usize) -> &[Placed] {
        &self.0[self.0.partition_point(|placed| placed.tokens.end <= cached)..]
    }
}

impl Placed {
    fn piece(&self) -> &Piece {
        &self.image.pieces[self.index]
    }

    /// A piece takes as many positions as its longer edge has cells.
    fn lag_after(&self) -> u32 {
        let [columns, lines] = self.piece().cells;
        self.lag + self.tokens.len() as u32 - columns.max(lines)
    }
}

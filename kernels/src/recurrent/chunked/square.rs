//! Matrices with a row and a column for each token of a chunk, as a subgroup's registers hold them.

use std::array::from_fn;

use crate::lang::*;

pub const CHUNK: u32 = 16;

/// A matrix of 16 by 16 floats. Thread `4g + t` has rows `g` and `g + 8`, and columns `2t`,
/// `2t + 1`, `2t + 8` and `2t + 9`; [`row_of`] and [`column_of`] give their order.
pub type Square = [Val; 8];

/// A square's entries are two of each of these tiles of 8 by 8, and packed, a word of each.
const TOP_LEFT: usize = 0;
pub const BOTTOM_LEFT: usize = 1;
pub const TOP_RIGHT: usize = 2;
const BOTTOM_RIGHT: usize = 3;

/// Which of a thread's two rows an entry of a [`Square`] is in.
pub fn row_of(entry: usize) -> usize {
    entry % 4 / 2
}

/// Which of a thread's four columns it is in.
pub fn column_of(entry: usize) -> usize {
    entry / 4 * 2 + entry % 2
}

pub fn own_rows() -> [Val; 2] {
    [0, 8].map(|offset| gpu::thread() % 32 / 4 + offset)
}

pub fn own_columns() -> [Val; 4] {
    [0, 1, 8, 9].map(|offset| gpu::thread() % 4 * 2 + offset)
}

/// `sums + left * transpose(right)`, for two packed [`Square`]s.
pub fn multiply(left: [Val; 4], right: [Val; 4], sums: Square) -> Square {
    gpu::mma_square(left, gpu::left_as_right(right), sums)
}

pub fn zeros() -> Square {
    [float(0.0); 8]
}

/// The inverse of one plus the part of a matrix below its diagonal.
///
/// Inverted blocks on the diagonal double in size at each level. Unlike a sum of powers, this has
/// no large terms that must cancel when the keys are alike:
///
/// ```text
/// | P 0 |⁻¹   | P⁻¹          0   |
/// | C Q |   = | -Q⁻¹ C P⁻¹   Q⁻¹ |
/// ```
pub fn invert(matrix: Square) -> Square {
    let (row, columns) = (own_rows()[0], &own_columns()[..2]);
    let negated = gpu::pack_sums(matrix.map(|entry| -entry));
    // One MMA takes two tiles, each times the transpose of its own partner.
    let multiply = |[first, second]: [Val; 2], right: [Val; 2], sums| {
        gpu::mma([first, int(0), int(0), second], right, sums)
    };
    let pack = |sums: [Val; 4]| [0, 2].map(|first| gpu::pack_halves(sums[first], sums[first + 1]));
    let none = [float(0.0); 4];

    let identity: [Val; 4] = from_fn(|entry| row.equals(columns[entry % 2]).select(1.0, 0.0));
    let (mut inverses, mut transposes) = (identity, identity);
    for level in 0..3 {
        let in_corner = |column: Val| ((row ^ column) >> level).equals(1) & column.lt(row);
        let mask = in_corner(columns[0]).select(0xffff, 0) | in_corner(columns[1]).select(0xffff_0000, 0);
        let corners = [TOP_LEFT, BOTTOM_RIGHT].map(|tile| negated[tile] & mask);
        // The transposes of `-C P⁻¹`.
        let (blocks, right) = (pack(inverses), pack(multiply(pack(transposes), corners, none)));
        inverses = multiply(blocks, right, inverses);
        transposes = multiply(right, blocks, transposes);
    }
    let right = pack(multiply([pack(transposes)[0], int(0)], [negated[BOTTOM_LEFT], int(0)], none));
    let corner = multiply([pack(inverses)[1], int(0)], right, none);
    [inverses[0], inverses[1], corner[0], corner[1], none[0], none[1], inverses[2], inverses[3]]
}

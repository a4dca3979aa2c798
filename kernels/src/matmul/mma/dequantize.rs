//! Decodes weights to half floats, in the registers where an MMA wants them.

use crate::format::{Decoder, GROUP, Group, Layout, Words};
use crate::lang::*;

/// A word of two half floats, both one.
const HALF_ONES: u32 = 0x3c00_3c00;

/// Integer weights are this much larger as half floats, which keeps small scales out of the subnormal range.
const WEIGHT_GAIN: f32 = 64.0;

/// The factor by which a layout's half floats exceed its weights. NVFP4 fills their range by itself.
pub(super) fn gain(layout: &Layout) -> f32 {
    if layout.format.integers().is_some() && layout.format.name != "NVFP4" { WEIGHT_GAIN } else { 1.0 }
}

/// The left operands of the four MMAs that cover one band of a unit.
pub(super) fn band_operands(layout: &Layout, words: &Words, band: u32) -> [[Val; 4]; 4] {
    let [upper, lower] = [0, 1].map(|row| half_group(layout, &words.group(row, band / 2), band % 2));
    [0, 1, 2, 3].map(|step| [upper[step][0], lower[step][0], upper[step][1], lower[step][1]])
}

/// Half of a group as half floats: four quads of two words.
fn half_group(layout: &Layout, group: &Group, half: u32) -> [[Val; 2]; 4] {
    let first = half * GROUP / 2;
    let integers = match &layout.format.decoder {
        Decoder::Integers(integers) => integers,
        Decoder::Floats(weight) => {
            let pair = |index: u32| match layout.format.name {
                // Given a loaded word itself, ptxas moves it into registers that a wgmma still reads.
                "F16" => {
                    gpu::halves_mul_add(group.word(layout.format.fields[0], index), int(HALF_ONES), int(0))
                }
                _ => gpu::pack_halves(weight(group, index), weight(group, index + 1)),
            };
            return [0, 4, 8, 12].map(|quad| [pair(first + quad), pair(first + quad + 2)]);
        }
    };
    let twice = |factor: &dyn Fn(&Group, u32) -> Val| {
        let value = factor(group, first / integers.span) * gain(layout);
        gpu::pack_halves(value, value)
    };
    let scale = twice(&|group, span| integers.scale.of(group, span));
    let offset = integers.offset.map_or(int(0), |offset| twice(&offset));
    let to_halves = gpu::bytes_to_halves(integers.bias);
    let quads = (integers.quads)(group);
    std::array::from_fn(|quad| {
        [0, 1]
            .map(|pair| gpu::halves_mul_add(to_halves(quads[first as usize / 4 + quad], pair), scale, offset))
    })
}

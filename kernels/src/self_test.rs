//! A kernel whose answer is known, with which a device is tried before weights move.

use crate::Target;
use crate::lang::ir::Kernel;
use crate::lang::*;

/// Whole subgroups on every GPU.
const WORDS: u32 = 64;

/// One block of a kernel that reads `input` from its first argument, and must write `expected` to
/// its second.
pub struct SelfTest {
    pub kernel: Kernel,
    pub input: Vec<u32>,
    pub expected: Vec<u32>,
}

/// Each result mixes three words by integer and float arithmetic. On a GPU one of them passes
/// through shared memory and a barrier, and one through a shuffle.
pub fn self_test(target: &Target) -> SelfTest {
    let kernel = trace("self_test", target.block_threads(WORDS), || {
        let (input, output) = (argument(0), argument(1));
        let finish = |index: Val, own: Val, mirrored: Val, neighbour: Val| {
            let halved = (own & 255).to_float().mul_add(0.5, 1.0);
            output.at(index, 4).store(I32, (own * mirrored + neighbour) ^ halved.to_bits());
        };
        let word = |start: Ptr, index: Val| start.at(index, 4).load_int();
        if target.is_gpu() {
            let (index, shared) = (gpu::thread(), local(4 * WORDS));
            let own = word(input, index);
            shared.at(index, 4).store(I32, own);
            gpu::barrier();
            finish(index, own, word(shared, index ^ (WORDS - 1)), gpu::shuffle_xor(own, 1));
        } else {
            repeat(WORDS, |index| {
                finish(index, word(input, index), word(input, index ^ (WORDS - 1)), word(input, index ^ 1));
            });
        }
    });
    let kernel = legalize(kernel, target);

    let input: Vec<u32> = (1..=WORDS).map(|index| index.wrapping_mul(0x9e37_79b9)).collect();
    let answer = |index: usize| {
        let (own, mirrored, neighbour) = (input[index], input[input.len() - 1 - index], input[index ^ 1]);
        own.wrapping_mul(mirrored).wrapping_add(neighbour) ^ ((own & 255) as f32 * 0.5 + 1.0).to_bits()
    };
    let expected = (0..input.len()).map(answer).collect();
    SelfTest { kernel, input, expected }
}

//! Hashes the latest tokens to rows of a table. Kernels have no 64-bit integers, so a hash is four 16-bit limbs.

use sinter_ir::{DIGIT_BASE, NgramHash, Operation};
use sinter_plan::{Grid, RowCount};

use crate::frame::Frame;
use crate::lang::*;
use crate::storage::load_digits;
use crate::{Context, Generated, Task};

/// The lowest comes first.
type Limbs = [Val; 4];

/// A block for each token, whose threads share the heads.
pub(crate) fn hash(task: &Task, context: &Context, operation: &Operation, hash: &NgramHash) -> Generated {
    let threads = context.target.block_threads(32);
    Frame::trace("hash_ngrams", (task, context), threads, Grid::tiled(1, RowCount::Tokens, 1), |frame| {
        frame.await_inputs_briefly();
        let (token, mut is_cut) = (block_y(), false.val());
        let mut hashes = vec![multiply(frame.step_word(frame.step.ids, token), hash.multipliers[0])];
        for (&earlier, &multiplier) in operation.inputs.iter().zip(&hash.multipliers[1..]) {
            let id = load_digits(frame.row(earlier, token)) - 1;
            is_cut = is_cut | id.lt(0) | id.equals(hash.end_token);
            let (term, shorter) =
                (multiply(is_cut.select(hash.end_token, id), multiplier), hashes[hashes.len() - 1]);
            hashes.push(std::array::from_fn(|limb| shorter[limb] ^ term[limb]));
        }
        let lengths: Vec<u32> = (0..hash.counts.len()).map(|head| hash.length_of(head) as u32).collect();
        frame.share(hash.counts.len() as u32, |head| {
            let [length, first, count] =
                [&lengths, &hash.firsts, &hash.counts].map(|numbers| table(numbers).at(head, 4).load_int());
            let rest = Var::new(0);
            for limb in (0..4).rev() {
                let own = (1..)
                    .zip(&hashes)
                    .fold(int(0), |own, (n, limbs)| length.equals(int(n)).select(limbs[limb], own));
                // A count is below two to the 31st, so one more bit cannot overflow.
                repeat(16, |done| rest.update(|rest| (rest * 2 + ((own >> (int(15) - done)) & 1)) % count));
            }
            let (row, digits) = (first + rest.get(), frame.row(operation.result, token).at(head, 8));
            digits.store(F32, (row % DIGIT_BASE).to_float());
            digits.plus(4).store(F32, (row / DIGIT_BASE).to_float());
        });
    })
}

/// The low 64 bits of the product.
fn multiply(id: Val, multiplier: u64) -> Limbs {
    let mut product = [int(0); 4];
    for (shift, half) in [id & 0xffff, id >> 16].into_iter().enumerate() {
        let mut carry = int(0);
        for (limb, place) in product[shift..].iter_mut().enumerate() {
            let sum = half * ((multiplier >> (16 * limb)) as u32 & 0xffff) + *place + carry;
            (*place, carry) = (sum & 0xffff, sum >> 16);
        }
    }
    product
}

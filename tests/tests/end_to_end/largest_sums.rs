//! A processor without VNNI sums products of bytes in 16 bits. The largest weights times the largest activations must fit.

use sinter_compiler::Options;
use sinter_tests::cases::LLAMA;
use sinter_tests::{File, Shape, Storage};

use crate::plan::{BackEnd, Plan, run};

/// A block whose weights are all the same.
struct Block {
    ty: &'static str,
    /// The byte that fills it, and other bytes for a range.
    fill: u8,
    other: (std::ops::Range<usize>, u8),
    /// The place of its float16 scale.
    scale: usize,
    weight: f32,
}

const BLOCKS: [Block; 9] = [
    Block { ty: "Q2_K", fill: 0xff, other: (82..84, 0), scale: 80, weight: 15.0 * 3.0 },
    Block { ty: "Q3_K", fill: 0x00, other: (0..0, 0), scale: 108, weight: -32.0 * -4.0 },
    Block { ty: "Q3_K", fill: 0xff, other: (0..0, 0), scale: 108, weight: 31.0 * 3.0 },
    Block { ty: "Q4_K", fill: 0xff, other: (2..4, 0), scale: 0, weight: 63.0 * 15.0 },
    Block { ty: "Q5_K", fill: 0xff, other: (2..4, 0), scale: 0, weight: 63.0 * 31.0 },
    Block { ty: "Q6_K", fill: 0x00, other: (192..208, 0x80), scale: 208, weight: -128.0 * -32.0 },
    Block { ty: "Q6_K", fill: 0xff, other: (192..208, 0x7f), scale: 208, weight: 127.0 * 31.0 },
    Block { ty: "Q8_0", fill: 0x80, other: (0..0, 0), scale: 0, weight: -128.0 },
    Block { ty: "IQ4_XS", fill: 0x00, other: (0..0, 0), scale: 0, weight: -32.0 * -127.0 },
];

#[test]
fn through_cranelift() {
    check(BackEnd::Cranelift);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn with_avx2() {
    check(BackEnd::Avx2);
}

fn check(back_end: BackEnd) {
    for block in &BLOCKS {
        let plan = Plan::new(&model(block), &Options { step_tokens: 16, ..back_end.options(64) });
        let ids = [0, 1].repeat(8);
        for step in [1, 16] {
            for (id, logits) in ids.iter().zip(run(&mut plan.engine(), &ids, 0, step)) {
                let expected = [1.0, -1.0][*id as usize] * LLAMA.width as f32 * block.weight.abs();
                let is_close = |logit: &f32| (logit / expected - 1.0).abs() < 1e-4;
                assert!(logits.iter().all(is_close), "{}: {} for {expected}", block.ty, logits[0]);
            }
        }
    }
}

/// Its layer adds nothing, so the output matrix meets a row of ones or of minus ones: the signs of a token's embedding.
fn model(block: &Block) -> File {
    let mut file = Shape { storage: Storage::All(block.ty), layers: 1, hidden: 256, ..LLAMA }.file();
    for name in ["blk.0.attn_output.weight", "blk.0.ffn_down.weight"] {
        file.tensor(name).data.fill(0);
    }
    file.tensor("output_norm.weight").map(|_, _| 1.0);
    for (name, odd_scale) in [("token_embd.weight", -1.0), ("output.weight", 1.0)] {
        let tensor = file.tensor(name);
        let (block_bytes, row_bytes) =
            (tensor.spec.ty.block_bytes as usize, tensor.data.len() / LLAMA.vocabulary as usize);
        for (row, scale) in tensor.data.chunks_mut(row_bytes).zip([1.0, odd_scale].into_iter().cycle()) {
            for bytes in row.chunks_mut(block_bytes) {
                bytes.fill(block.fill);
                bytes[block.other.0.clone()].fill(block.other.1);
                bytes[block.scale..][..2].copy_from_slice(&half::f16::from_f32(scale).to_le_bytes());
            }
        }
    }
    file
}

//! Weights that come in the host's layout end as those that were repacked for the GPU.

use sinter_codegen::{CpuCodegen, Machine};
use sinter_ir::{Weight, WeightShape, WeightSource};
use sinter_kernels::{Arrival, Target, format_names, repack};

use crate::generated::noise;
use crate::{FAST, STRICT, run};

const EXPERTS: u32 = 2;

#[test]
fn every_format_arrives_without_loss() {
    let [cpu, gpu] =
        ["cpu", "sim:sm_90"].map(|name| Machine::parse(name, CpuCodegen::Auto).unwrap().target());
    for format in format_names() {
        let shaped = |columns| Weight {
            shape: WeightShape::Matrices { count: EXPERTS, rows: 32, columns },
            format: format.into(),
            source: WeightSource::tensor("experts"),
        };
        // Where blocks are short, a row ends inside a unit of both layouts.
        let weight =
            [160, 192, 512].map(shaped).into_iter().find(|weight| repack(weight, &gpu).is_ok()).unwrap();
        let repacked = |target: &Target| {
            let [piece] = &repack(&weight, target).unwrap()[..] else {
                panic!("{format} has several pieces")
            };
            let numbers = noise(1, piece.source_bytes as u32);
            let byte = |number: &f32| (number * 4096.0) as i32 as u8;
            let file: Vec<u32> = numbers
                .chunks(4)
                .map(|four| four.iter().fold(0, |word, each| word << 8 | u32::from(byte(each))))
                .collect();
            run(
                FAST,
                &piece.kernel.generate(&gpu),
                [piece.blocks, 1],
                &[&file, &vec![0; piece.bytes as usize / 4]],
            )
            .unwrap()
        };
        let arrival = Arrival::new(std::slice::from_ref(&weight), EXPERTS, &gpu).unwrap();
        let (expected, member_words) = (repacked(&gpu), arrival.member_bytes as usize / 4);
        let buffers = [&repacked(&cpu)[..], &vec![u32::MAX; EXPERTS as usize * member_words]];
        let arrived = run(STRICT, &arrival.generate(EXPERTS), [arrival.blocks(), EXPERTS], &buffers).unwrap();
        for (arrived, expected) in
            arrived.chunks(member_words).zip(expected.chunks(expected.len() / EXPERTS as usize))
        {
            assert!(arrived.starts_with(expected), "{format}");
        }
    }
}

//! Which instructions Cranelift selects. It matches exact trees, so an upgrade can lose one silently.

use sinter_kernels::lang::*;
use sinter_plan::{Grid, HostCode, Launch};

use super::super::{Isa, append_programs, kernel, lower_kernels};
use super::processor;

/// The mnemonics between the loads of three vectors and the store of the result.
fn instructions(host: &HostCode, operation: impl Fn([Val; 3]) -> Val) -> Vec<String> {
    let kernel = trace("operation", 1, || {
        let operands = [0, 16, 32].map(|offset| argument(0).plus(offset).load(I32, 4));
        argument(0).store(I32, operation(operands));
    });
    let listing = kernel::compile_for_cpu(&Isa::new(host).unwrap(), &kernel).unwrap().listing;
    let on_vectors = listing.lines().filter(|line| line.contains("%xmm") || line.contains(" v"));
    let mnemonics = on_vectors.filter_map(|line| line.split_whitespace().next());
    mnemonics.filter(|name| !name.contains("mov") && !name.contains("load")).map(String::from).collect()
}

fn arm() -> HostCode {
    HostCode {
        architecture: "aarch64".into(),
        features: vec!["dotprod".into(), "i8mm".into()],
        tuned_for: None,
    }
}

#[test]
fn byte_products() {
    for name in ["alderlake", "znver4"] {
        assert_eq!(instructions(&processor(name), |[a, b, c]| a.dot4(b, c)), ["vpdpbusd"]);
    }
    assert_eq!(instructions(&arm(), |[a, b, c]| a.dot4(b, c)), ["usdot"]);
    let pairs = instructions(&processor("haswell"), |[a, b, c]| a.dot_pairs(b, c).add_halves());
    assert_eq!(pairs, ["vpmaddubsw", "vpaddw", "vpmaddwd"]);
    let without_vnni = instructions(&processor("x86-64-v2"), |[a, b, c]| a.dot4(b, c));
    assert_eq!(without_vnni.iter().filter(|name| *name == "pmaddwd").count(), 2);
}

#[test]
fn floats() {
    let operation = |words: [Val; 3]| {
        let [a, b, c] = words.map(Val::bits_to_float);
        a.mul_add(b, c).min(b).max(c).round()
    };
    let with_fma = instructions(&processor("haswell"), operation);
    assert!(with_fma[0].starts_with("vfmadd"), "{with_fma:?}");
    assert_eq!(with_fma[1..], ["vminps", "vmaxps", "vroundps", "vcvttps2dq"]);
    assert_eq!(instructions(&processor("x86-64-v2"), operation)[..2], ["mulps", "addps"]);
}

#[test]
fn byte_lookup() {
    assert_eq!(instructions(&processor("haswell"), |[a, ..]| a.byte_lookup([3; 16])), ["vpshufb"]);
}

#[test]
fn a_load_folds_into_a_broadcast_that_is_used_twice() {
    let selected = instructions(&processor("alderlake"), |[a, b, c]| {
        let words = [48, 52].map(|offset| argument(0).plus(offset).load_int());
        argument(0).prefetch();
        a.dot4(b, words[0]).dot4(c, words[0]).dot4(c, words[1])
    });
    // An integer that went through a register would be broadcast by `vpbroadcastd`.
    assert_eq!(selected, ["vbroadcastss", "vbroadcastss", "vpdpbusd", "vpdpbusd", "vpdpbusd"]);
}

#[test]
fn arm_code_links() {
    let kernel = trace("convert", 1, || {
        let words = argument(0).load(U8, 4).lookup(&[1, 2]).byte_lookup([3; 16]);
        let floats = words.dot_pairs(words, words).add_halves().half_to_float();
        argument(0).store(F16, floats.max(1.0).round().to_float());
    });
    let (mut code, entries) = lower_kernels(&arm(), &[kernel]).unwrap();
    let launch = Launch { kernel: 0, grid: Grid::fixed(1, 1), arguments: Vec::new() };
    let program = append_programs(&arm(), &mut code, &entries, &[vec![launch]]).unwrap()[0] as usize;
    let words = code[program..].as_chunks().0.iter().map(|&word| i32::from_le_bytes(word));
    let (index, call) = words.enumerate().find(|(_, word)| *word as u32 >> 26 == 0b100101).unwrap();
    let dispatch = (program + 4 * index).strict_add_signed((call << 6 >> 4) as isize);
    assert!(dispatch > 0 && dispatch < program && dispatch.is_multiple_of(64), "{dispatch}");
}

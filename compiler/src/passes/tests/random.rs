//! Whatever the graph, and whatever the generators refuse, the passes change no number.

use std::collections::HashMap;
use std::fmt::Write;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use sinter_ir::{Interpreter, Token};

use super::*;

const PRELUDE: &str = "weight table: F32[4, 4]\nweight gain: F32[4]\nweight exact: F32[4, 4]
    weight narrow: Q8_0[4, 4]\nweight experts: Q4_K[4, 4, 4]\nv0 = embed(table)\n";

/// Each defines `@` from the earlier values `$x` and `$y`.
const STEPS: [&str; 10] = [
    "@ = tanh($x)",
    "@ = add($x, $y)",
    "@ = mul($x, gain)",
    "@ = norm($x, group=4, epsilon=0.1)",
    "@a = angles(pairs=1, base=10)\n@ = rope($x, @a, head_size=2)",
    "@ = matmul(exact, $x)",
    "@ = matmul(narrow, $x)",
    "@g = matmul(narrow, $x)\n@u = matmul(narrow, $x)\n@ = add(@g, @u)",
    "@r = route($y, used=2)\n@p = matmul(experts, $x, @r)\n@ = combine(@p, @r)",
    "@k = cache_write($y, heads=2, format=f16)\n@s = scores($x, @k, scale=1)\n@p = softmax(@s)\n@ = mix(@p, @k)",
];

fn graphs() -> impl Strategy<Value = String> {
    let step = (0..STEPS.len(), 0..3usize, any::<Index>(), prop::bool::weighted(0.1));
    prop::collection::vec(step, 1..24).prop_map(|steps| {
        let mut text = PRELUDE.to_owned();
        let mut unread = vec![0];
        for (last, (kind, age, far, is_elsewhere)) in steps.iter().enumerate() {
            let mut step = STEPS[*kind].replace('@', &format!("v{}", last + 1));
            for (operand, value) in [("$x", last.saturating_sub(*age)), ("$y", far.index(last + 1))] {
                unread.retain(|&other| other != value || !step.contains(operand));
                step = step.replace(operand, &format!("v{value}"));
            }
            writeln!(text, "device {}\n{step}", u32::from(*is_elsewhere)).unwrap();
            unread.push(last + 1);
        }
        let mut total = format!("v{}", unread[0]);
        for value in &unread[1..] {
            writeln!(text, "t{value} = add({total}, v{value})").unwrap();
            total = format!("t{value}");
        }
        text + &format!("s = select_outputs({total})\nlogits = matmul(narrow, s)\noutput logits")
    })
}

/// Refuses tasks of some sizes, for no reason.
struct Fickle {
    plain: Plain,
    refused_sizes: u32,
}

impl Generators for Fickle {
    fn max_tokens(&self) -> u32 {
        self.plain.max_tokens
    }

    fn check(&self, _: u32, task: &Task) -> Result<(), Unsupported> {
        let is_bare_attention = task.operations.last().is_some_and(|last| last.op == Op::Mix);
        let is_refused = !is_bare_attention && self.refused_sizes >> (task.operations.len() % 32) & 1 == 1;
        if is_refused { Err(Unsupported("not today".into())) } else { Ok(()) }
    }

    fn input_encoding(&self, device: u32, weight: &Weight, rows: Rows) -> Result<Encoding, Unsupported> {
        self.plain.input_encoding(device, weight, rows)
    }

    fn expert_tile(&self, device: u32, rows: Rows, experts: u32, used: u32) -> Option<u32> {
        self.plain.expert_tile(device, rows, experts, used)
    }
}

fn logit_bits(graph: &Graph) -> Vec<u32> {
    let sizes = [("table", 16), ("gain", 4), ("exact", 16), ("narrow", 16), ("experts", 64)];
    let floats = |name: &str, size| (0..size).map(|i| ((i * i + name.len()) as f32).sin()).collect();
    let tensors: HashMap<_, Vec<f32>> =
        sizes.map(|(name, size)| (name.to_owned(), floats(name, size))).into();
    let tokens = [0, 1, 2, 3].map(|id| Token { id, sequence: 0, position: id, wants_logits: id % 2 == 1 });
    let logits = Interpreter::new(graph, &tensors).unwrap().step(&tokens).unwrap();
    logits.concat().into_iter().map(f32::to_bits).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn rewriting_keeps_the_logits(text in graphs(), max_tokens in 1..3u32, sizes: [u32; 2]) {
        let original: Graph = text.parse().unwrap();
        let mut graph = original.clone();
        rewrite(&mut graph, &Fickle { plain: Plain { max_tokens }, refused_sizes: sizes[0] & sizes[1] }).unwrap();
        prop_assert_eq!(logit_bits(&graph), logit_bits(&original));

        for node in graph.node_ids() {
            let operations = &graph.node(node).operations;
            for operation in operations {
                if let Some(first) = original.producer(operation.result) {
                    prop_assert_eq!(original.node(first).device, graph.node(node).device);
                }
            }
            let cores: Vec<_> = operations.iter().filter(|operation| !operation.op.is_rowwise()).collect();
            let has_a_generator = match &cores[..] {
                [] => true,
                [first, ..] if first.op == Op::Matmul => {
                    cores.iter().all(|core| core.op == Op::Matmul && core.inputs[1..] == first.inputs[1..])
                }
                [_, _, last] => last.op == Op::Mix,
                _ => operations.len() == 1,
            };
            prop_assert!(has_a_generator, "{graph}");
        }
    }
}

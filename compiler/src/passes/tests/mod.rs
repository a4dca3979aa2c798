//! Each case is a graph in `cases/`, beside a snapshot of what the passes make of it. To accept new
//! results, run the tests with `INSTA_UPDATE=always`.

mod random;

use sinter_ir::{Listing, Op};

use super::*;

/// Generators with fixed limits, so that the cases test the rules and not the kernels of the day.
struct Plain {
    max_tokens: u32,
}

impl Generators for Plain {
    fn max_tokens(&self) -> u32 {
        self.max_tokens
    }

    fn check(&self, _: u32, task: &Task) -> Result<(), Unsupported> {
        let refuse = |reason: &str| Err(Unsupported(reason.into()));
        let ops: Vec<&Op> = task.operations.iter().map(|operation| &operation.op).collect();
        let Some(core) = ops.iter().position(|op| !op.is_rowwise()) else { return Ok(()) };
        if core > 0 && self.max_tokens > 1 {
            return refuse("every block would repeat the prologue");
        }
        ops[core..].iter().try_for_each(|op| match op {
            Op::Norm { group: 33.., .. } => refuse("the norm is wider than a tile"),
            Op::Quantize(_) if self.max_tokens == 1 => refuse("the quantization block is wider than a tile"),
            Op::Combine => refuse("the experts are in different blocks"),
            Op::Scores { scale: 0.0, .. } => refuse("the scale is zero"),
            _ => Ok(()),
        })
    }

    fn input_encoding(&self, _: u32, weight: &Weight, _: Rows) -> Result<Encoding, Unsupported> {
        match weight.format.as_str() {
            "F32" => Ok(Encoding::F32),
            "Q8_0" => Ok(Encoding::Int8 { block: 32 }),
            "Q4_K" => Ok(Encoding::Int8 { block: 256 }),
            other => Err(Unsupported(format!("there is no format {other}"))),
        }
    }

    fn expert_tile(&self, _: u32, rows: Rows, _: u32, _: u32) -> Option<u32> {
        (self.max_tokens > 1 && rows == Rows::Tokens).then_some(8)
    }
}

fn rewritten(text: &str, max_tokens: u32) -> Result<String> {
    let mut graph: Graph = text.parse().unwrap();
    let near_misses = rewrite(&mut graph, &Plain { max_tokens })?;
    let comments = graph.schedule().into_iter().map(|node| {
        let own = near_misses.iter().filter(|miss| graph.producer(miss.anchor) == Some(node));
        own.map(|miss| format!("no {} with {}: {}\n", miss.rule, graph.value(miss.other).name, miss.reason))
            .collect()
    });
    Ok(Listing { graph: &graph, layer: None, comments: &comments.collect::<Vec<_>>() }.to_string())
}

macro_rules! cases {
    ($($name:ident: $classes:expr,)*) => {$(
        #[test]
        fn $name() {
            let text = include_str!(concat!("cases/", stringify!($name), ".graph"));
            let program = |tokens| format!("# === max_tokens {tokens}\n{}", rewritten(text, tokens).unwrap());
            let programs = $classes.map(program).join("\n");
            insta::with_settings!(
                { snapshot_path => "cases", prepend_module_to_snapshot => false, omit_expression => true },
                { insta::assert_snapshot!(stringify!($name), programs) }
            );
        }
    )*};
}

cases! {
    attention: [64],
    devices: [1],
    encodings: [64],
    experts: [1, 64],
    feed_forward: [1, 64],
    joined_chains: [1],
    no_cycle: [1],
    selection: [1, 64],
}

#[test]
fn what_no_kernel_can_run_is_refused_by_name() {
    let refusal = |text: String| rewritten(&text, 64).unwrap_err().to_string();
    let attention = include_str!("cases/attention.graph");
    assert_eq!(
        refusal(attention.replace("scale=0.25", "scale=0")),
        "cannot compile mixed: the scale is zero"
    );
    assert_eq!(refusal(attention.replace("wk: Q8_0", "wk: Q9")), "cannot compile wk: there is no format Q9");
}

fn rewrite(graph: &mut Graph, generators: &dyn Generators) -> Result<Vec<NearMiss>> {
    narrow(graph, generators)?;
    fuse(graph, generators, &[])
}

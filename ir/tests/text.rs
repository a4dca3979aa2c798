//! The text form, and through it type inference and the verifier.

mod property;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sinter_ir::{
    Builder, EmbedIndex, Graph, Listing, Op, Rows, Type, Weight, WeightShape, WeightSource, verify,
};

/// Attention and experts with their settings, exactly as printed.
const EVERYTHING: &str = include_str!("../../fuzz/seeds/ir_text/everything.graph");

const START: &str = "weight table: F32[10, 8]\nx = embed(table)\n";

fn refusal(lines: &str) -> String {
    format!("{START}{lines}").parse::<Graph>().unwrap_err().to_string()
}

/// Windows and recurrences, exactly as printed.
const STATE: &str = include_str!("../../fuzz/seeds/ir_text/state.graph");

#[test]
fn text_parses_back_to_itself() {
    assert_eq!(STATE.parse::<Graph>().unwrap().to_string(), STATE);
    assert_eq!(EVERYTHING.parse::<Graph>().unwrap().to_string(), EVERYTHING);
}

#[test]
fn a_stored_graph_comes_back_whole_and_is_verified() {
    let json = serde_json::to_string(&EVERYTHING.parse::<Graph>().unwrap()).unwrap();
    assert_eq!(serde_json::from_str::<Graph>(&json).unwrap().to_string(), EVERYTHING);
    let damaged = json.replacen(r#""inputs":[0]"#, r#""inputs":[999]"#, 1);
    assert!(serde_json::from_str::<Graph>(&damaged).unwrap_err().to_string().contains("999 does not exist"));
}

#[test]
fn a_listing_shows_one_layer_with_its_comments() {
    let graph: Graph =
        format!("{START}layer 0\ny = silu(x)\nlayer 1\nz = tanh(y)\noutput z").parse().unwrap();
    let comments = ["first", "second\nand more", "third"].map(String::from);
    let listing = Listing { graph: &graph, layer: Some(0), comments: &comments };
    assert_eq!(listing.to_string(), "\nlayer 0\n# second\n# and more\ny = silu(x): f32[tokens, 8]\n");
}

#[test]
fn a_mismatch_names_both_shapes() {
    assert_eq!(
        refusal("weight w: Q4_K[4, 16]\ny = matmul(w, x)"),
        "line 4: matmul of (Q4_K[4, 16], f32[tokens, 8]): the row is not as wide as the weight's columns"
    );
}

#[test]
fn faults_are_refused_with_their_cause() {
    let cases = [
        ("y = silu(z)", "line 3: z is not defined"),
        ("x = silu(x)", "x is defined twice"),
        ("y = relu(x)", "no operation `relu`"),
        ("y = silu(x): f32[tokens, 9]", "y is f32[tokens, 8], not f32[tokens, 9]"),
        ("y = silu(x, group=2)", "`group` is unknown"),
        ("y = norm(x, group=8)", "`epsilon` is missing"),
        ("y = norm(x, group=3, epsilon=0)", "groups do not tile"),
        ("y = norm(x, group=0, epsilon=0)", "groups do not tile"),
        ("y = select_outputs(x)\nz = add(x, y)", "the shapes differ"),
        ("y = select_outputs(x)\nz = cache_write(y, heads=1, format=f16)", "a row for every token"),
        ("y = quantize(x, to=i8/32)\nz = silu(y)", "only matmuls read narrow"),
        ("y = route(x, used=9)", "between one and all of the experts"),
        ("y = route(x, used=3, groups=4, groups_used=1)", "groups are too small"),
        ("y = angles(pairs=8, base=10)\nz = rope(x, y, head_size=8)", "more angles than"),
        ("weight w: F32[70000, 70000, 8]\ny = route(x, used=2)\nz = matmul(w, x, y)", "one matrix"),
        ("node() {\ny = silu(x)", "not closed"),
        ("node() {\n}\noutput x", "no operations"),
        ("", "no operation yields the graph's output"),
        ("y = silu(x)\noutput x", "nothing reads y"),
        ("y = quantize(x, to=i8/32)\noutput y", "not a float32 activation"),
        ("node() {\ny = silu(x)\nz = select_outputs(y)\n}\noutput z", "share a node but not their rows"),
    ];
    for (lines, cause) in cases {
        assert!(refusal(lines).contains(cause), "{lines}: {}", refusal(lines));
    }
}

#[test]
fn text_past_a_limit_is_refused() {
    let chain: String = (0..1024).map(|index| format!("y{index} = silu(x)\n")).collect();
    assert_eq!(refusal(&chain), "line 1026: a layer has more than 1024 operations");
    assert!(refusal(&format!("y = convolve({}x)", "x, ".repeat(1024))).contains("more than 1024 operands"));
    assert!(refusal(&"#".repeat((1 << 20) + 1)).contains("line is longer than 1 MiB"));
    assert!(refusal(&"\n".repeat(32 << 20)).contains("text is longer than 32 MiB"));
}

#[test]
fn the_verifier_catches_bad_edits() {
    let graph: Graph = format!("{START}a = silu(x)\nb = tanh(a)\nc = add(a, b)\noutput c").parse().unwrap();
    let [_, a, b, c] = graph.schedule()[..] else { panic!("four nodes") };
    let fault = |edit: &dyn Fn(&mut Graph)| {
        let mut graph = graph.clone();
        edit(&mut graph);
        verify(&graph).unwrap_err().0
    };

    let around_b = fault(&|graph| {
        let mut merged = graph.node(a).clone();
        merged.operations.extend(graph.node(c).operations.clone());
        graph.merge_nodes(&[a, c], merged);
    });
    assert_eq!(around_b, "b reads a, which cannot be computed before it");
    assert_eq!(fault(&|graph| _ = graph.remove_node(b)), "c reads b, which nothing computes");
    assert_eq!(fault(&|graph| _ = graph.add_node(graph.node(b).clone())), "b is computed twice");
    assert_eq!(
        fault(&|graph| graph.set_type(graph.output.unwrap(), Type::floats(Rows::Tokens, 4))),
        "c is f32[tokens, 4], but its operation yields f32[tokens, 8]"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_name_survives_the_text_form(name: String, tensor: String) {
        let shape = WeightShape::Matrices { count: 1, rows: 2, columns: 2 };
        let mut builder = Builder::new();
        let table = builder.weight(&name, Weight { shape, format: "F32".into(), source: WeightSource { model: tensor.len() as u32 % 3, ..WeightSource::tensor(tensor) } });
        let row = builder.op(&name, Op::Embed(EmbedIndex::Token), &[table]).unwrap();
        let graph = builder.finish(row);
        let parsed: Graph = graph.to_string().parse().unwrap();
        prop_assert_eq!(parsed.values(), graph.values());
    }

    #[test]
    fn damaged_text_is_refused_or_gives_a_printable_graph(start in 0..EVERYTHING.len() - 8, cut in 0..8usize, new in "[0-9=(){}\",\\\\é ]{0,3}") {
        let text = [&EVERYTHING[..start], &new, &EVERYTHING[start + cut..]].concat();
        let line = property::prints_back_or_is_refused(&text);
        prop_assert!(line.is_none_or(|line| line > EVERYTHING[..start].matches('\n').count()));
    }
}

//! The text form, and through it type inference and the verifier.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sinter_ir::{
    Builder, EmbedIndex, Graph, Listing, Op, Rows, Type, Weight, WeightShape, WeightSource, verify,
};

/// Every operation and every setting, exactly as printed.
const EVERYTHING: &str = r#"weight table: Q8_0[100, 64]
x = embed(table): f32[tokens, 64]
weight places: F16[16, 64] from("a \22b\22", c)
p = embed(places, by_position=true): f32[tokens, 64]
output = add(x, p): f32[tokens, 64]
weight divisors: F32[4]
turn = angles(divisors, pairs=4, base=10000.0, scale=0.25, ramp_low=1.0, ramp_high=3.0, magnitude=1.1): f32[tokens, 8]

layer 0
device 1
weight q: Q4_K[64, 64] from(qkv) slice(period=192, offset=64, count=64) pairing(head_size=16, rotated=8)
node(epilogue, prologue) {
  n = norm(output, group=64, epsilon=1e-5, centered=true): f32[tokens, 64]
  e = encode(n, to=i8/32): i8/32[tokens, 64]
  y = product(q, e): f32[tokens, 64]
  r = rope(y, turn, head_size=16): f32[tokens, 64]
  k = cache_write(r, heads=4, format=q8_0): cache[q8_0, 4, 16]
}
s = scores(r, k, scale=0.25): scores[4]
w = softmax(s): scores[4]
m = mix(w, k): f32[tokens, 64]

layer none
o = select_outputs(m): f32[outputs, 64]
h = encode(o, to=f16/64): f16/64[outputs, 64]
weight bias: F32[64]
routing = route(o, bias, used=2, sigmoid=true, groups=4, groups_used=2, normalize=true, scale=2.5): routing[outputs, 2 of 64]
tiles = tile_by_expert(routing, tile=8): tiles/8[outputs, 2 of 64]
weight experts: F16[64, 32, 64] transposed
a = product(experts, h, tiles): f32[outputs, 64]
node() {
  b = silu(a): f32[outputs, 64]
  c = gelu(b): f32[outputs, 64]
  d = sigmoid(c): f32[outputs, 64]
  f = tanh(d): f32[outputs, 64]
  g = scale(f, factor=-0.5): f32[outputs, 64]
  i = mul(g, a): f32[outputs, 64]
  logits = combine(i, routing): f32[outputs, 32]
}
output logits
"#;

const START: &str = "weight table: F32[10, 8]\nx = embed(table)\n";

fn refusal(lines: &str) -> String {
    format!("{START}{lines}").parse::<Graph>().unwrap_err().to_string()
}

/// Windows, recurrences, and the operations that came with them.
const STATE: &str = r"weight table: F32[100, 64]
x = embed(table): f32[tokens, 64]
k = cache_write(x, heads=4, format=f16, window=9): cache[f16, 4, 16, last 9]
s = scores(x, k, scale=0.25, cap=50.0): scores[4]
weight sinks: F32[4]
w = softmax(s, sinks): scores[4]
m = mix(w, k): f32[tokens, 64]
weight tap: F32[64]
c = convolve(m, tap, tap): f32[tokens, 64]
node() {
  a = columns(c, first=8, count=2): f32[tokens, 2]
  b = softplus(a): f32[tokens, 2]
  d = clamp(b, low=-1.0, high=2.0): f32[tokens, 2]
  e = offset(d, by=1.0): f32[tokens, 2]
}
y = delta_rule(c, e, b, key_heads=1, head_size=16, epsilon=1e-6): f32[tokens, 32]
output y
";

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
        refusal("weight w: Q4_K[4, 16]\ny = product(w, x)"),
        "line 4: product of (Q4_K[4, 16], f32[tokens, 8]): the row is not as wide as the weight's columns"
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
        ("y = encode(x, to=i8/32)\nz = silu(y)", "only products read narrow"),
        ("y = route(x, used=9)", "between one and all of the experts"),
        ("y = route(x, used=3, groups=4, groups_used=1)", "groups are too small"),
        ("y = angles(pairs=8, base=10)\nz = rope(x, y, head_size=8)", "more angles than"),
        ("weight w: F32[70000, 70000, 8]\ny = route(x, used=2)\nz = product(w, x, y)", "one matrix"),
        ("node() {\ny = silu(x)", "not closed"),
        ("node() {\n}\noutput x", "no operations"),
        ("", "no operation yields the graph's output"),
        ("y = silu(x)\noutput x", "nothing reads y"),
        ("y = encode(x, to=i8/32)\noutput y", "not a float32 activation"),
        ("node() {\ny = silu(x)\nz = select_outputs(y)\n}\noutput z", "share a node but not their rows"),
    ];
    for (lines, cause) in cases {
        assert!(refusal(lines).contains(cause), "{lines}: {}", refusal(lines));
    }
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
        let table = builder.weight(&name, Weight { shape, format: "F32".into(), source: WeightSource::tensor(tensor) });
        let row = builder.op(&name, Op::Embed(EmbedIndex::Token), &[table]).unwrap();
        let graph = builder.finish(row);
        let parsed: Graph = graph.to_string().parse().unwrap();
        prop_assert_eq!(parsed.values(), graph.values());
    }

    #[test]
    fn damaged_text_is_refused_or_gives_a_printable_graph(start in 0..EVERYTHING.len() - 8, cut in 0..8usize, new in "[0-9=(){}\",\\\\é ]{0,3}") {
        let text = [&EVERYTHING[..start], &new, &EVERYTHING[start + cut..]].concat();
        match text.parse::<Graph>() {
            Ok(graph) => prop_assert_eq!(graph.to_string().parse::<Graph>().unwrap().to_string(), graph.to_string()),
            Err(error) => prop_assert!(error.line > EVERYTHING[..start].matches('\n').count()),
        }
    }
}

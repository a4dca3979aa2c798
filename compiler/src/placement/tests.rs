//! Seeded random graphs, budgets and constraints. Building a program runs both checkers on it.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sinter_ir::{Graph, NodeId, Op};
use sinter_kernels::Context;
use sinter_plan::{Capacity, Limits, Region};

use super::{HOST, is_routed};
use crate::family::Family;
use crate::fit::{Placed, place};
use crate::schedule::{
    Action, DeviceContents, NodeDispatch, Program, Violation, audit, audit_ownership, audit_sample,
};
use crate::{Constraints, Error, Options, Result, TargetSpec};

const LIMITS: Limits = Limits { context: 1024, sequences: 2, step_tokens: 8 };
const CAPACITY: Capacity = Capacity { limits: LIMITS, kv_pages: 32, outputs: 2, drafts: 0, has_axes: false };

const ATTENTION: &str = "
weight @attn_q: Q8_0[WIDTH, WIDTH]
weight @attn_k: Q8_0[64, WIDTH]
weight @attn_v: Q8_0[64, WIDTH]
weight @attn_output: Q8_0[WIDTH, WIDTH]
@n = norm(STREAM, group=WIDTH, epsilon=1e-5)
@q = matmul(@attn_q, @n)
@k = matmul(@attn_k, @n)
@v = matmul(@attn_v, @n)
@q.turned = rope(@q, turn, head_size=64)
@k.turned = rope(@k, turn, head_size=64)
@keys = cache_write(@k.turned, heads=1, format=f16)
@values = cache_write(@v, heads=1, format=f16)
@scores = scores(@q.turned, @keys, scale=0.125)
@shares = softmax(@scores)
@mixed = mix(@shares, @values)
@attended = matmul(@attn_output, @mixed)
@middle = add(@attended, STREAM)
@m = norm(@middle, group=WIDTH, epsilon=1e-5)
weight @ffn_up: Q8_0[HIDDEN, WIDTH]
weight @ffn_down: Q8_0[WIDTH, HIDDEN]
@u = matmul(@ffn_up, @m)
@s = silu(@u)
@common = matmul(@ffn_down, @s)";

const DENSE: &str = "
@out = add(@common, @middle)";

const EXPERTS: &str = "
weight @router: F32[16, WIDTH]
weight @ffn_gate_exps: Q8_0[16, HIDDEN, WIDTH]
weight @ffn_up_exps: Q8_0[16, HIDDEN, WIDTH]
weight @ffn_down_exps: Q8_0[16, WIDTH, HIDDEN]
@affinity = matmul(@router, @m)
@routing = route(@affinity, used=2)
@gates = matmul(@ffn_gate_exps, @m, @routing)
@ups = matmul(@ffn_up_exps, @m, @routing)
@gated = mul(@gates, @ups)
@downs = matmul(@ffn_down_exps, @gated, @routing)
@routed = combine(@downs, @routing)
@update = add(@common, @routed)
@out = add(@update, @middle)";

/// Each layer is the width of its feed-forward blocks, and whether it has routed experts.
fn model(width: u32, layers: &[(u32, bool)]) -> Graph {
    let mut text =
        "weight token_embd: Q8_0[256, WIDTH]\nx = embed(token_embd)\nturn = angles(pairs=32, base=10000)"
            .to_owned();
    let mut stream = "x".to_owned();
    for (layer, &(hidden, has_experts)) in layers.iter().enumerate() {
        let block = format!("\nlayer {layer}{ATTENTION}{}", if has_experts { EXPERTS } else { DENSE });
        text += &block
            .replace('@', &format!("blk.{layer}."))
            .replace("STREAM", &stream)
            .replace("HIDDEN", &hidden.to_string());
        stream = format!("blk.{layer}.out");
    }
    text +=
        &format!("\nlayer none\ns = select_outputs({stream})\nlogits = matmul(token_embd, s)\noutput logits");
    text.replace("WIDTH", &width.to_string()).parse().unwrap()
}

fn placed(graph: &Graph, budgets: &[Option<u64>], constraints: Constraints) -> Result<Placed> {
    placed_together(std::slice::from_ref(graph), budgets, constraints)
}

fn placed_together(graphs: &[Graph], budgets: &[Option<u64>], constraints: Constraints) -> Result<Placed> {
    let family = |(index, graph): (usize, &Graph)| Family::alone(graph.clone(), index, &format!("{index}."));
    let families: Vec<Family> = graphs.iter().enumerate().map(family).collect();
    let targets = budgets.iter().map(|&budget_bytes| TargetSpec { name: "sim:gfx906".into(), budget_bytes });
    let options = Options { targets: targets.collect(), constraints, ..Options::default() };
    place(&families, &options, CAPACITY, &mut Vec::new())
}

fn devices_of(graph: &Graph, wanted: impl Fn(NodeId, &sinter_ir::Operation) -> bool) -> Vec<u32> {
    let nodes = graph.schedule().into_iter();
    let nodes =
        nodes.filter(|&node| graph.node(node).operations.iter().any(|operation| wanted(node, operation)));
    nodes.map(|node| graph.node(node).device).collect()
}

#[test]
fn random_placements_keep_their_budgets_and_constraints() {
    let (mut fitting, mut mixed) = (0, 0);
    for seed in 0..40 {
        let random = &mut StdRng::seed_from_u64(seed);
        let layers: Vec<_> = (0..random.random_range(1..5))
            .map(|_| (64 * random.random_range(1..4), random.random()))
            .collect();
        let mut graphs = vec![model(64 * random.random_range(1..4), &layers)];
        graphs.extend((seed % 4 == 0).then(|| model(64, &layers[..1])));
        let gpus = random.random_range(1..4);
        let budgets: Vec<_> = (0..gpus)
            .map(|_| random.random_bool(0.8).then(|| random.random_range(1 << 19..1 << 22)))
            .collect();
        let pattern =
            ["attn_v", r"\.1\.ffn", "down_exps", "token_embd", "router", "absent"].choose(random).unwrap();
        let device = ["CPU", "SIM0"].choose(random).unwrap();
        let constraints = Constraints {
            gpu_layers: random.random_bool(0.5).then(|| random.random_range(0..7)),
            split: if random.random_bool(0.3) {
                (0..gpus).map(|_| random.random_range(0.0..3.0)).collect()
            } else {
                Vec::new()
            },
            overrides: vec![format!("{pattern}={device}").parse().unwrap()],
            cache_on_host: random.random_bool(0.3),
            host_expert_layers: random.random_range(0..3),
            ..Constraints::default()
        };
        let Placed { devices, programs, .. } = match placed_together(&graphs, &budgets, constraints.clone()) {
            Err(Error::OverBudget { .. }) => continue,
            outcome => outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}")),
        };

        fitting += 1;
        mixed += usize::from(programs[0][0].actions().count() > programs[0][0].launches().count());
        for contents in &devices {
            assert!(contents.total_bytes(CAPACITY) <= contents.device.room(), "seed {seed}");
            assert!(contents.scratch_bytes <= contents.live_peak_bytes * 11 / 10, "seed {seed}");
        }
        let regex = regex_lite::Regex::new(pattern).unwrap();
        for Program { graph, .. } in programs.iter().flatten() {
            let is_overridden = |operation: &sinter_ir::Operation| {
                matches!(operation.op, Op::Matmul | Op::Embed(_))
                    && regex.is_match(&graph.value(operation.inputs[0]).name)
            };
            for index in devices_of(graph, |_, operation| is_overridden(operation)) {
                assert_eq!(devices[index as usize].device.name, *device, "seed {seed}");
            }
            let belongs_on_host = |node, operation: &sinter_ir::Operation| {
                let is_early =
                    graph.node(node).layer.is_some_and(|layer| layer < constraints.host_expert_layers);
                operation.op == Op::Mix && constraints.cache_on_host
                    || is_routed(operation) && is_early && !is_overridden(operation)
            };
            assert!(devices_of(graph, belongs_on_host).iter().all(|&device| device == HOST), "seed {seed}");
        }
    }
    assert!(fitting >= 25 && mixed >= 20, "{fitting} cases fit, and {mixed} have transfers");
}

#[test]
fn experts_leave_a_full_gpu_before_attention_does() {
    let graph = model(128, &[(192, true); 4]);
    let whole = placed(&graph, &[None], Constraints::default()).unwrap().devices[1].total_bytes(CAPACITY);
    let no_cache = Constraints { expert_cache_bytes: Some(0), ..Constraints::default() };
    let tight = placed(&graph, &[Some(whole * 3 / 4)], no_cache).unwrap();
    let graph = &tight.programs[0][0].graph;
    assert_eq!(devices_of(graph, |_, operation| operation.op == Op::Mix), [1; 4]);
    let experts = devices_of(graph, |_, operation| is_routed(operation));
    assert_eq!((experts[0], experts[experts.len() - 1]), (HOST, 1));
}

#[test]
fn a_split_follows_its_shares_with_one_transfer_at_each_cut() {
    let constraints = Constraints { gpu_layers: Some(4), split: vec![1.0, 3.0], ..Constraints::default() };
    let program = &placed(&model(64, &[(64, false); 5]), &[None; 2], constraints).unwrap().programs[0][0];
    assert_eq!(devices_of(&program.graph, |_, operation| operation.op == Op::Mix), [0, 0, 1, 2, 2]);
    assert_eq!(devices_of(&program.graph, |_, operation| operation.op == Op::Transfer), [1, 2]);
}

#[test]
fn a_second_graph_follows_the_main_output_and_counts_against_the_budget() {
    let graphs = [model(128, &[(192, false); 3]), model(64, &[(64, false); 2])];
    let attention_devices = |budgets: &[Option<u64>], constraints| {
        let placed = placed_together(&graphs, budgets, constraints).unwrap();
        [0, 1]
            .map(|graph| devices_of(&placed.programs[graph][0].graph, |_, operation| operation.op == Op::Mix))
    };
    let gpu_layers = |count| Constraints { gpu_layers: Some(count), ..Constraints::default() };
    assert_eq!(attention_devices(&[None], gpu_layers(0)), [vec![0, 0, 0], vec![0, 0]]);
    assert_eq!(attention_devices(&[None], gpu_layers(2)), [vec![0, 0, 1], vec![1, 1]]);
    assert_eq!(attention_devices(&[None; 2], gpu_layers(99)), [vec![1, 1, 2], vec![2, 2]]);

    let main_alone =
        placed(&graphs[0], &[None], Constraints::default()).unwrap().devices[1].total_bytes(CAPACITY);
    let [main, second] = attention_devices(&[Some(main_alone)], Constraints::default());
    assert_eq!((main[0], second), (HOST, vec![1, 1]));
    let refusal = placed_together(&graphs, &[Some(main_alone)], gpu_layers(99)).err();
    assert!(matches!(refusal, Some(Error::OverBudget { .. })));
}

#[test]
fn the_checker_rejects_a_kv_cache_of_two_graphs() {
    let graph = model(64, &[(64, false)]);
    let Placed { devices, mut programs, .. } = placed(&graph, &[None], Constraints::default()).unwrap();
    let intruder = programs[0].pop().unwrap();
    programs.push(vec![intruder]);
    assert!(matches!(audit_ownership(programs.iter().enumerate(), &devices), Err(Violation::Shared(_, 1))));
}

fn with_experts_on_host() -> Placed {
    let constraints = Constraints { host_expert_layers: 2, ..Constraints::default() };
    placed(&model(64, &[(64, true); 2]), &[None], constraints).unwrap()
}

#[test]
fn shared_experts_start_between_the_download_and_the_hosts_work() {
    let graph = &with_experts_on_host().programs[0][0].graph;
    let schedule = graph.schedule();
    let time = |name: &str| {
        schedule
            .iter()
            .position(|&node| graph.node(node).results().any(|result| graph.value(result).name == name))
            .unwrap()
    };
    assert!(["blk.0.routing.to0", "blk.0.u", "blk.0.gates", "blk.0.routed.to1"].map(time).is_sorted());
}

fn verdict(plant: impl FnOnce(&mut Program)) -> Result<(), Violation> {
    let Placed { devices, mut programs, .. } = with_experts_on_host();
    let mut program = programs[0].pop().unwrap();
    let context = |target| Context::new(target, CAPACITY, program.max_tokens);
    let contexts: Vec<_> = devices.iter().map(|contents| context(contents.device.machine.target())).collect();
    plant(&mut program);
    audit(&program, &devices, &contexts)
}

fn first_transfer(program: &Program) -> usize {
    program.body.iter().position(|action| matches!(action, Action::Transfer(_))).unwrap()
}

#[test]
fn the_checker_rejects_a_missing_transfer() {
    assert_eq!(verdict(|_| {}), Ok(()));
    let missing = verdict(|program| drop(program.body.remove(first_transfer(program))));
    assert_eq!(missing, Err(Violation::NotThere("blk.0.m.to0".into(), HOST)));
}

#[test]
fn the_checker_rejects_a_strided_view_past_its_buffer() {
    let widened = verdict(|program| {
        let index = first_transfer(program);
        let Action::Transfer(copy) = &mut program.body[index] else { unreachable!() };
        copy.row_bytes += 64;
    });
    assert_eq!(widened, Err(Violation::PastBuffer("blk.0.m.to0".into(), HOST)));
}

#[test]
fn the_checker_rejects_an_overlap() {
    let overlapping = verdict(|program| {
        let named = |name: &str| {
            *program.buffers[1].keys().find(|&&value| program.graph.value(value).name == name).unwrap()
        };
        let (residual, moved) = (named("x"), named("blk.0.middle"));
        let onto = program.buffers[1][&residual].clone();
        for action in &mut program.body {
            let Action::Launch(launch) = action else { continue };
            for (value, address) in launch.values.iter().zip(&mut launch.launch.arguments) {
                if *value == Some(moved) && address.region == Region::Scratch {
                    address.offset = onto.start;
                }
            }
        }
        program.buffers[1].insert(moved, onto);
    });
    assert_eq!(overlapping, Err(Violation::Overwritten("x".into(), 1)));
}

fn sample_verdict(plant: impl FnOnce(&mut Placed)) -> Result<(), Violation> {
    let mut placed = with_experts_on_host();
    plant(&mut placed);
    audit_sample(placed.sample.as_ref().unwrap(), &placed.programs[0], &placed.devices, CAPACITY)
}

#[test]
fn the_checker_rejects_ports_of_the_sampler_that_are_misplaced() {
    assert_eq!(sample_verdict(|_| {}), Ok(()));
    let moved = sample_verdict(|placed| placed.programs[0][0].logits.offset += 256);
    assert_eq!(moved, Err(Violation::NotThere("logits".into(), 1)));
    let short = sample_verdict(|placed| {
        let buffers = placed.devices[1].caches.iter_mut();
        buffers.filter(|buffer| buffer.name == "sample.masks").for_each(|masks| masks.page_bytes -= 4);
    });
    assert_eq!(short, Err(Violation::PastBuffer("masks".into(), 1)));
    let shared = sample_verdict(|placed| {
        let ports = &mut placed.sample.as_mut().unwrap().ports;
        ports.insert("tokens".into(), ports["settings"]);
    });
    assert_eq!(shared, Err(Violation::Overwritten("tokens".into(), 1)));
    let no_scratch = sample_verdict(|placed| placed.devices[1].scratch_bytes = 0);
    assert_eq!(no_scratch, Err(Violation::Stray("sample".into(), 1)));
}

#[test]
fn the_checker_rejects_logits_past_their_buffer() {
    let widened = verdict(|program| program.logits.row_bytes *= 64);
    assert_eq!(widened, Err(Violation::PastBuffer("logits".into(), 1)));
}

/// Both layers' experts and the first layer's dense matrices stream, and a cache holds some experts.
fn offloading_verdict(plant: impl FnOnce(&mut Program, &mut [DeviceContents])) -> Result<(), Violation> {
    let constraints = Constraints {
        gpu_layers: Some(2),
        host_expert_layers: 2,
        op_offload: Some(true),
        expert_cache_bytes: Some(1 << 16),
        ..Constraints::default()
    };
    let capacity = Capacity { limits: Limits { step_tokens: 32, ..LIMITS }, ..CAPACITY };
    let options = Options { targets: vec!["sim:gfx906".parse().unwrap()], constraints, ..Options::default() };
    let family = Family::alone(model(64, &[(64, true); 2]), 0, "");
    let Placed { mut devices, mut programs, .. } =
        place(&[family], &options, capacity, &mut Vec::new()).unwrap();
    let mut program = programs[0].pop().unwrap();
    let contexts: Vec<_> =
        devices.iter().map(|contents| Context::new(contents.device.machine.target(), capacity, 32)).collect();
    plant(&mut program, &mut devices);
    audit(&program, &devices, &contexts)
}

#[test]
fn the_checker_rejects_streamed_weights_that_have_not_arrived_or_are_overwritten() {
    assert_eq!(offloading_verdict(|_, _| {}), Ok(()));
    let lost = |plant: fn(&mut Program, &mut [DeviceContents])| {
        matches!(offloading_verdict(plant), Err(Violation::NotThere(_, 1)))
    };
    assert!(lost(|program, _| program.body.retain(|action| !matches!(action, Action::AwaitPrefetch(_)))));
    assert!(lost(|program, _| {
        let mut prefetches = program
            .body
            .iter_mut()
            .filter_map(|action| if let Action::Prefetch(it) = action { Some(it) } else { None });
        let first = prefetches.next().unwrap().buffer;
        prefetches.next().unwrap().buffer = first;
    }));
    assert!(lost(|_, devices| devices[1]
        .offloaded
        .all
        .iter_mut()
        .for_each(|group| group.described.matrices[0].offset += 256)));
    assert!(lost(|program, _| dispatch_of(program).command.group -= 1));
    assert!(lost(|program, _| dispatch_of(program).wave_length -= 1));
}

#[test]
fn the_checker_rejects_an_expert_table_over_a_waves_input() {
    let verdict = offloading_verdict(|program, _| {
        let named = |name: &str| {
            *program.buffers[1].keys().find(|&&value| program.graph.value(value).name == name).unwrap()
        };
        let (table, onto) =
            (named("blk.0.routing.on_gpu"), program.buffers[1][&named("blk.0.routing")].clone());
        dispatch_of(program).command.table = onto.start;
        program.buffers[1].insert(table, onto);
    });
    assert!(matches!(verdict, Err(Violation::Overwritten(_, 1))), "{verdict:?}");
}

fn dispatch_of(program: &mut Program) -> &mut NodeDispatch {
    program
        .body
        .iter_mut()
        .find_map(|action| if let Action::Dispatch(it) = action { Some(it) } else { None })
        .unwrap()
}

#[test]
fn a_model_that_does_not_fit_trades_whole_layers_for_a_cache() {
    let graph = model(2048, &[(8192, true); 6]);
    let all = placed(&graph, &[None], Constraints::default()).unwrap().devices[1].total_bytes(CAPACITY);
    let on_gpu = |constraints| {
        let Placed { devices, .. } = placed(&graph, &[Some(all / 2)], constraints).unwrap();
        assert!(devices[1].total_bytes(CAPACITY) <= all / 2);
        (devices[1].offloaded.cache_bytes, devices[1].total_bytes(CAPACITY))
    };
    let (cache, total) = on_gpu(Constraints::default());
    assert!(cache > all / 5 && total > all / 2 * 99 / 100, "{cache} and {total} of {all}");
    for bytes in [0, 1 << 28] {
        assert_eq!(
            on_gpu(Constraints { expert_cache_bytes: Some(bytes), ..Constraints::default() }).0,
            bytes
        );
    }
    // Experts that a flag keeps off a GPU with room for them do not come back.
    let asked =
        placed(&graph, &[Some(2 * all)], Constraints { host_expert_layers: 6, ..Constraints::default() });
    assert_eq!(asked.unwrap().devices[1].offloaded.cache_bytes, 0);
}

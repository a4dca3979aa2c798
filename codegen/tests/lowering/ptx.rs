//! The PTX of each kind of operation. The end-to-end tests assemble that of whole models.

use sinter_codegen::{CpuCodegen, Error, Machine, compile};
use sinter_kernels::lang::gpu::*;
use sinter_kernels::lang::ir::{Access, GpuOp, Kernel};
use sinter_kernels::lang::*;
use sinter_kernels::{LogitsShape, Target, sampling};

fn try_lower(gpu_name: &str, kernels: &[Kernel]) -> Result<String, Error> {
    let machine = Machine::parse(&format!("cuda:{gpu_name}"), CpuCodegen::Auto)?;
    Ok(String::from_utf8(compile(&machine, kernels, &[])?.bytes).unwrap())
}

fn lower(gpu_name: &str, kernels: &[Kernel]) -> String {
    try_lower(gpu_name, kernels).unwrap()
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts
        .iter()
        .fold(text, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no `{part}` in\n{text}")).1);
}

#[track_caller]
fn assert_absent(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(!text.contains(part), "`{part}` in\n{text}"));
}

fn mine(index: u32) -> Ptr {
    argument(index).at(thread(), 16)
}

fn store_all(element: Element, values: &[Val]) {
    (0u32..).zip(values).for_each(|(index, &value)| mine(0).at(index, 4096).store(element, value));
}

#[test]
fn kernels_share_one_module() {
    let kernel = |name: &str| {
        trace(name, 256, || {
            keep_resident(3);
            let shared = local(1024);
            shared.at(thread(), 4).store(I32, (thread() & 3).lookup(&[5, 6, 7, 9]));
            barrier();
            let entry = table(&[1, 2, 3, 5]).at(block_y(), 8).load(I32, 2);
            mine(0).store(I32, entry + shared.at(block_x(), 4).load_int());
        })
    };
    for (gpu_name, target) in
        [("sm_75", "sm_75"), ("sm_86", "sm_86"), ("sm_87", "sm_87"), ("sm_90", "sm_90a"), ("sm_120", "sm_90")]
    {
        let text = lower(gpu_name, &[kernel("first"), kernel("second")]);
        assert_eq!(text.matches(".target").count(), 1);
        let target = format!(".target {target}\n");
        assert_in_order(&text, &[&target, ".extern .shared .align 1024", ".entry first(", ".entry second("]);
        assert_in_order(
            &text,
            &[".reqntid 256", ".minnctapersm 3", "st.shared.b32 \t[%r", "bar.sync", "ld.shared"],
        );
        assert_eq!(text.matches("ld.global.nc").count(), 4, "{text}");
        assert_absent(&text, &["st.shared.b32 \t[%rd", "\0"]);
    }
}

#[test]
fn a_vector_is_one_access() {
    for element in [U8, I8, U16, F16, I32, F32] {
        let copy = |lanes: u32, access: Access| {
            trace(&format!("copy_{lanes}_{access:?}"), 32, || {
                let value = mine(1).plus(32).load_as(element, lanes, access);
                mine(0).store(element, value * value);
            })
        };
        let accesses = [Access::Plain, Access::Streaming, Access::Coherent];
        let kernels: Vec<_> =
            [1, 2, 4].iter().flat_map(|&lanes| accesses.map(|access| copy(lanes, access))).collect();
        let text = lower("sm_80", &kernels);
        let counts =
            ["ld.global.", "ld.global.L1::no_allocate", "ld.relaxed.gpu.global", "+32]", "st.global"]
                .map(|part| text.matches(part).count());
        assert_eq!(counts, [6, 3, 3, 9, 9], "{text}");
    }
}

#[test]
fn loads_keep_their_side_of_the_wait_for_the_previous_launch() {
    let kernel = trace("early", 32, || {
        let weights = mine(1).load_as(I32, 4, Access::Streaming);
        prefetch_range(mine(1), int(4096));
        signal(GpuOp::LaunchDependents);
        repeat(block_x(), |i| {
            signal(GpuOp::AwaitPrevious);
            let input = mine(2).load(I32, 4);
            when(i.equals(block_y()), || mine(0).store(I32, weights + input));
        });
    });
    let kernels = [kernel];
    let order = [
        "ld.global.L1::no_allocate",
        "cp.async.bulk.prefetch.L2",
        "launch_dependents",
        "griddepcontrol.wait",
        "ld.global.v4",
    ];
    assert_in_order(&lower("sm_90", &kernels), &order);
    assert_absent(&lower("sm_89", &kernels), &["griddepcontrol", "bulk"]);
}

#[test]
fn arithmetic_uses_its_instructions() {
    let kernels = [trace("arithmetic", 32, || {
        let [a, b, c] = [1, 2, 3].map(|index| mine(index).load_float());
        let [i, j, k] = [4, 5, 6].map(|index| mine(index).load_int());
        mine(1).plus(512).prefetch();
        mine(2).plus(512).prefetch_far();
        let sum = reduce(a, 4, |x, y| x + y);
        store_all(
            F32,
            &[a * b + c, a.mul_add(c, b), a / b, a.sqrt(), a.min(b).max(c), exp2(a), reciprocal(a), sum],
        );
        let halves = halves_mul_add(halves_sub(pack_halves(a, b), i), j, k);
        let count = atomic_add(argument(7), int(1));
        let words =
            [i.dot4(j, k), i.byte_lookup([3; 16]), permute_bytes(i, j, 0xd140), a.round(), halves, count];
        mine(8).store(I32, words.into_iter().reduce(|x, y| x ^ y).unwrap().half_to_float().to_bits());
    })];
    let (old, new) = (lower("sm_75", &kernels), lower("sm_80", &kernels));
    for part in [
        "prefetch.global.L1",
        "prefetch.global.L2",
        "mul.rn.f32",
        "add.rn.f32",
        "fma.rn.f32",
        "div.full.f32",
        "sqrt.approx.f32",
        "min.f32",
        "max.f32",
        "ex2.approx",
        "rcp.approx",
        ", 2, 31, -1;",
        "sub.rn.f16x2",
        "fma.rn.f16x2",
        "atom.acq_rel.gpu.global.add",
        "dp4a.u32.s32",
        "prmt.b32",
        "cvt.rni.s32.f32",
        "cvt.f32.f16",
    ] {
        assert_in_order(&old, &[part]);
        assert_in_order(&new, &[part]);
    }
    assert_in_order(&new, &["cvt.rn.satfinite.f16x2.f32"]);
    assert_in_order(&old, &["0f477FE000", "cvt.rn.f16.f32"]);
}

#[test]
fn pascal_has_fences_in_place_of_memory_orders() {
    let kernels = [trace("orders", 32, || {
        let [streamed, coherent] =
            [Access::Streaming, Access::Coherent].map(|access| mine(1).load_as(I32, 1, access));
        mine(0).store(I32, atomic_add(argument(2), streamed + coherent));
    })];
    let text = lower("sm_61", &kernels);
    assert_in_order(
        &text,
        &["ld.global.cs", "ld.volatile.global", "membar.gl", "atom.global.add", "membar.gl"],
    );
    assert_in_order(&lower("sm_70", &kernels), &["L1::no_allocate", "ld.relaxed.gpu", "atom.acq_rel.gpu"]);
}

#[test]
fn musa_kernels_as_ptx_keep_their_limits() {
    let dot = trace("dot", 32, || mine(0).store(I32, int(0).dot4(mine(1).load_int(), mine(2).load_int())));
    assert_absent(&lower("mp_22", &[dot]), &["dp4a", "prmt"]);
    let shuffle = trace("shuffle", 32, || mine(0).store(I32, shuffle_xor(thread(), 1)));
    let large = trace("large", 32, || local(32 << 10).store(I32, 1));
    for (kernel, cause) in [(shuffle, "no shuffles"), (large, "shared memory")] {
        assert!(try_lower("mp_21", &[kernel]).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn staged_mma() {
    let kernels = [trace("tiles", 32, || {
        let row = local(1024).at(thread(), 16);
        copy_start(row, mine(1));
        signal(GpuOp::CopyCommit);
        signal(GpuOp::CopyWait(0));
        barrier();
        let (a, b) = (load_tiles(row, false), load_tiles(row.plus(512), true));
        store_all(F32, &mma(a, [b[0], b[1]], [float(0.0); 4]));
    })];
    let tiles = ["bar.sync", "x4.shared", "x4.trans.shared"];
    let copy = ["cp.async.cg", "commit_group", "wait_group 0"];
    assert_in_order(&lower("sm_80", &kernels), &[&copy[..], &tiles, &["m16n8k16"]].concat());
    let copy = ["ld.global.v", "st.shared.v"];
    assert_in_order(&lower("sm_75", &kernels), &[&copy[..], &tiles, &["m16n8k8", "m16n8k8"]].concat());
}

fn wgmma_loop() -> Kernel {
    trace("wgmma", 128, || {
        let rows = local(2 * 128 * 128);
        let sums: Vec<Var> = (0..64).map(|_| Var::new(0.0)).collect();
        let current = || sums.iter().map(|sum| sum.get()).collect::<Vec<_>>();
        rows.at(thread(), 16).store(I32, mine(2).load(I32, 4));
        signal(GpuOp::ProxyFence);
        barrier();
        let group = |step: Val| {
            let a = [0, 1, 2, 3].map(|part| mine(1).at(step, 8192).at(part, 2048).load(I32, 4) & 0x0f0f_0f0f);
            signal(GpuOp::WgmmaFence);
            let started = (0u32..).zip(a).fold(current(), |sums, (part, a)| {
                let a = Left::Registers([0, 1, 2, 3].map(|lane| a.lane(lane)));
                wgmma(a, rows.at(step & 1, 128 * 128).at(part, 32), false, &sums)
            });
            signal(GpuOp::WgmmaCommit);
            sums.iter().zip(wgmma_wait(1, &started)).for_each(|(sum, value)| sum.set(value));
        };
        // With two groups in the body, neither overwrites its own operands while they are in use.
        repeat(block_x(), |pair| [pair * 2, pair * 2 + 1].into_iter().for_each(group));
        store_all(F32, &wgmma_wait(0, &current()));
    })
}

#[test]
fn wgmma_stay_in_flight_around_a_loop() {
    let text = lower("sm_90", &[wgmma_loop()]);
    let wgmma = "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16";
    let order = ["fence.proxy.async", "wgmma.fence", wgmma, wgmma, wgmma, wgmma, "wgmma.commit_group"];
    assert_in_order(
        &text,
        &[&order[..], &["wait_group.sync.aligned 1", "wait_group.sync.aligned 0"]].concat(),
    );
}

#[test]
fn what_a_gpu_lacks_is_refused() {
    for (kernel, cause) in [
        (wgmma_loop(), "has no wgmma"),
        (trace("large", 32, || local(100 << 10).store(I32, 0)), "102400 bytes of shared memory"),
        (trace("crowded", 2048, || ()), "2048 threads"),
        (trace("broad", 32, || argument(0).store(I32, int(0).splat(8))), "8 lanes"),
        (trace("host", 32, || when(first_block(), || ())), "first_block"),
        (trace("two words", 32, || ()), "name"),
    ] {
        let message = try_lower("sm_86", std::slice::from_ref(&kernel)).unwrap_err().to_string();
        assert!(message.contains(&kernel.name) && message.contains(cause), "{message}");
    }
}

#[test]
fn sampling_kernels_use_no_atomics_and_no_stack() {
    for gpu_name in ["sm_75", "sm_90"] {
        let machine = Machine::parse(&format!("cuda:{gpu_name}"), CpuCodegen::Auto).unwrap();
        let Target::Gpu(gpu) = machine.target() else { unreachable!() };
        let shape = LogitsShape { vocabulary: 128_256, row_bytes: 4 * 128_256, max_rows: 64 };
        let kernels: Vec<Kernel> =
            sampling(gpu, shape).launches.into_iter().map(|launch| launch.kernel).collect();
        assert_absent(&lower(gpu_name, &kernels), &["atom.", ".local"]);
    }
}

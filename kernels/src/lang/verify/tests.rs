use super::verify;
use crate::lang::ir::{Access, GpuOp, Kernel, MatrixOp, Op, Statement, Type, ValueId};
use crate::lang::*;
use crate::{Cpu, Dot, Gpu, Memory, Target};

const CPU: Target = Target::Cpu(Cpu {
    lanes: 8,
    registers: 16,
    dot: Dot::Quads,
    byte_tables: false,
    matrix_unit: false,
    octets: false,
    memory: Memory { streams: 1, spare_units: 0, staging_bytes: 1 << 16 },
});

/// With every capability, or with none.
fn gpu_with(all: bool) -> Target {
    Target::Gpu(Gpu {
        subgroup: 32,
        local_bytes: 4096,
        processors: 1,
        dot: if all { Dot::SignedQuads } else { Dot::Quads },
        shuffles: all,
        atomics: all,
        exponentials: all,
        tensor_cores: all,
        wgmma: all,
        wmma: None,
        early_launch: all,
    })
}

/// A generator's body, and part of the error that it must get.
type Bad = (fn(), &'static str);

#[track_caller]
fn assert_refused(kernel: &Kernel, target: Target, part: &str) {
    let message = verify(kernel, &target).expect_err(part).to_string();
    assert!(message.contains(part), "no `{part}` in: {message}");
}

#[test]
fn an_error_names_the_generator_the_kernel_and_the_operation() {
    let kernel = trace("mask_rows", 64, || _ = float(1.0) & 2.0);
    assert_eq!(
        verify(&kernel, &gpu_with(true)).unwrap_err().to_string(),
        "kernels/src/lang/verify/tests.rs made a bad kernel `mask_rows`: `v2 = and v0, v1`: \
         its types are (f32, f32) -> (f32), and must be (i32, i32) -> (i32)"
    );
}

#[test]
fn wrong_types_are_refused() {
    let cases: [Bad; 9] = [
        (|| _ = block_x().splat(4) / 3, "(i32x4, i32x4) -> (i32x4), and must be (i32, i32)"),
        (|| _ = block_x() << float(1.0), "(i32, f32)"),
        (|| _ = block_x().select(1, 2), "must be (bool, i32, i32)"),
        (|| _ = vector(&[int(1), float(1.0)]), "(i32, f32) -> (i32x2)"),
        (|| _ = int(0).splat(2).lane(2), "i32x2 has no lane 2"),
        (|| _ = int(0).splat(2).shuffle(|_| 4), "its picks do not suit i32x2"),
        (|| _ = gpu::exp2(block_x()), "must be (f32) -> (f32)"),
        (|| gpu::copy_start(argument(0), local(16)), "must be (*local, *global)"),
        (|| _ = gpu::mma([int(0); 4], [float(0.0); 2], [float(0.0); 4]), "= mma "),
    ];
    for (body, part) in cases {
        assert_refused(&trace("bad", 32, body), gpu_with(true), part);
    }
}

#[test]
fn a_value_is_defined_once_before_its_uses_and_in_their_scope() {
    let escapes = |enclose: fn(&mut dyn FnMut())| {
        trace("bad", 1, || {
            let mut inner = None;
            enclose(&mut || inner = Some(block_y()));
            argument(0).store(I32, inner.unwrap());
        })
    };
    assert_refused(&escapes(|body| when(block_x().lt(1), body)), CPU, "outside the branch or loop");
    assert_refused(&escapes(|body| repeat(block_x(), |_| body())), CPU, "outside the branch or loop");

    let good = trace("good", 1, || when(block_x().lt(1), || argument(0).store(I32, Var::new(1).get())));
    verify(&good, &CPU).unwrap();
    let broken = |change: fn(&mut Kernel), part: &str| {
        let mut kernel = good.clone();
        change(&mut kernel);
        assert_refused(&kernel, CPU, part);
    };
    broken(|kernel| kernel.body.swap(0, 2), "v0 is used before its definition");
    broken(|kernel| kernel.body.push(kernel.body[0].clone()), "v0 is defined twice");
    broken(|kernel| kernel.values.clear(), "v0 has no type");
    broken(|kernel| kernel.arguments = 0, "no argument 0");
    broken(|kernel| kernel.variables.clear(), "no variable 0");
    broken(|kernel| kernel.variables[0] = Type::F32, "must be (f32) -> ()");
    broken(
        |kernel| kernel.body.push(Statement::If { condition: ValueId(0), then: vec![], otherwise: vec![] }),
        "`if v0`: its condition is i32",
    );
    broken(
        |kernel| kernel.body.push(Statement::Do { op: Op::Select, operands: vec![], results: vec![] }),
        "`select`: its types are () -> ()",
    );
}

#[test]
fn known_accesses_stay_inside_local_memory() {
    let cases: [Bad; 6] = [
        (
            || local(64).plus(64).store(I32, 0),
            "thread 0 touches 4 bytes of local memory at 64, and the kernel has 64",
        ),
        (|| when(block_x().lt(1), || _ = local(64).plus(56).load(I32, 4)), "16 bytes of local memory at 56"),
        (
            || local(192).at(gpu::thread(), 4).store(I32, 0),
            "thread 63 touches 4 bytes of local memory at 252",
        ),
        (|| local(256).at(gpu::thread() - 1, 4).store(I32, 0), "at -4"),
        (|| when(gpu::thread().ge(32), || local(128).at(gpu::thread(), 4).store(I32, 0)), "thread 63"),
        (|| _ = gpu::load_tiles(local(64).plus(8), false), "at 8, which is not aligned"),
    ];
    for (body, part) in cases {
        assert_refused(&trace("bad", 64, body), gpu_with(true), part);
    }
    let guarded = trace("good", 64, || {
        let own = local(128).at(gpu::thread(), 4);
        when(gpu::thread().lt(32), || own.store(I32, 0));
        when(gpu::thread().lt(block_x()), || own.store(I32, 0));
    });
    verify(&guarded, &gpu_with(true)).unwrap();
}

#[test]
fn what_the_target_lacks_is_refused() {
    let optional: [Bad; 7] = [
        (|| _ = gpu::shuffle_xor(int(0), 1), "no shuffles"),
        (|| _ = gpu::atomic_add(argument(0), int(1)), "no atomics"),
        (|| _ = argument(0).load_as(I32, 1, Access::Coherent), "no atomics"),
        (|| _ = gpu::exp2(float(0.0)), "no exponentials"),
        (|| _ = gpu::pack_halves(float(0.0), float(0.0)), "no tensor cores"),
        (|| gpu::signal(GpuOp::WgmmaFence), "`wgmma_fence`: the target has no wgmma"),
        (|| _ = int(0).signed_dot4(int(0), int(0)), "no dot product of signed bytes"),
    ];
    for (body, part) in optional {
        let kernel = trace("optional", 32, body);
        verify(&kernel, &gpu_with(true)).unwrap();
        assert_refused(&kernel, gpu_with(false), part);
    }
    let on_cpu: [Bad; 4] = [
        (gpu::barrier, "no GPU operations"),
        (|| _ = int(0).splat(16), "a vector of 16 lanes"),
        (|| _ = int(0).dot_pairs(int(0), int(0)), "no dot product of pairs"),
        (|| matrix_operation(MatrixOp::Close, &[]), "no AMX"),
    ];
    for (body, part) in on_cpu {
        assert_refused(&trace("bad", 1, body), CPU, part);
    }
    assert_refused(&trace("bad", 2, || ()), CPU, "its launch: it has 2 threads");
    assert_refused(&trace("bad", 32, || _ = local(8192)), gpu_with(true), "8192 bytes of shared memory");
    assert_refused(&trace("bad", 32, || _ = first_block()), gpu_with(true), "no CPU operations");
    assert_refused(
        &trace("bad", 64, || _ = gpu::shuffle_xor(int(0), 32)),
        gpu_with(true),
        "between subgroups",
    );
}

//! Each kernel here has one planted bug.

use sinter_kernels::lang::gpu::*;
use sinter_kernels::lang::ir::GpuOp;
use sinter_kernels::lang::*;
use sinter_plan::simulated::Access::{GlobalRead, GlobalWrite, LocalRead, LocalWrite};
use sinter_plan::simulated::Collective;
use sinter_sim::{Device, Error, Options, POISON, Problem};

use crate::{FAST, STRICT, launch, run};

/// The thread and the problem of one block of 128 threads, with a buffer of 128 words.
fn fault(options: Options, body: impl FnOnce()) -> (u32, Problem) {
    let fault = run(options, &trace("faulty", 128, body), [1, 1], &[&[0; 128]]).unwrap_err();
    (fault.thread, fault.problem)
}

macro_rules! assert_fault {
    ($options:expr, $expected:pat, $body:expr) => {
        let found = fault($options, $body);
        assert!(matches!(found, $expected), "{found:?}");
    };
}

fn keep(value: Val) {
    argument(0).at(thread(), 4).store(I32, value);
}

#[test]
fn a_fault_names_the_first_block_its_thread_and_the_address() {
    let kernel =
        trace("overrun", 64, || argument(0).at((block_y() * 2 + block_x()) * 64 + thread(), 4).store(I32, 1));
    let mut device = Device::new(FAST).unwrap();
    let (small, large) = (device.allocate(800).unwrap(), device.allocate(4096).unwrap());
    assert_eq!(
        launch(&mut device, &kernel, [2, 8], &[small]).unwrap_err().to_string(),
        format!(
            "thread 8 of block (1, 1) writes global memory at {:#x} (4 bytes), which is offset 800 in a range of \
             800 bytes",
            small + 800
        )
    );
    launch(&mut device, &kernel, [2, 8], &[large]).expect("a device works after a fault");
}

#[test]
fn global_accesses() {
    assert_fault!(FAST, (0, Problem::OutOfBounds { access: GlobalRead, offset: -4, size: 512, .. }), || {
        keep(argument(0).at(thread() - 1, 4).load_int())
    });
    assert_fault!(FAST, (1, Problem::Misaligned { access: GlobalRead, bytes: 16, .. }), || {
        keep(argument(0).at(thread(), 4).load(I32, 4).lane(0))
    });
    assert_fault!(FAST, (0, Problem::OutOfBounds { access: GlobalWrite, offset: 512, .. }), || {
        atomic_add(argument(0).plus(512), int(1));
    });
    assert_fault!(FAST, (32, Problem::OutOfBounds { access: GlobalRead, bytes: 16, .. }), || {
        copy_start(local(2048).at(thread(), 16), argument(0).at(thread(), 16))
    });
    assert_fault!(FAST, (0, Problem::Unallocated { address: 0, .. }), || keep(argument(1).load_int()));
    assert_fault!(FAST, (0, Problem::Unallocated { access: GlobalWrite, .. }), || table(&[1]).store(I32, 2));
}

#[test]
fn a_vector_may_not_straddle_the_end() {
    let kernel = trace("straddle", 1, || argument(0).plus(16).store(I32, int(0).splat(4)));
    let fault = run(FAST, &kernel, [1, 1], &[&[0; 7]]).unwrap_err();
    assert!(matches!(fault.problem, Problem::OutOfBounds { offset: 16, size: 28, .. }), "{fault}");
}

#[test]
fn addresses_belong_to_one_live_allocation_of_one_device() {
    let kernel = trace("store", 1, || argument(0).store(I32, 1));
    let (mut device, mut other) = (Device::new(FAST).unwrap(), Device::new(FAST).unwrap());
    let (freed, foreign, host) = (device.allocate(8).unwrap(), other.allocate(8).unwrap(), [0u32]);
    device.free(freed).unwrap();
    for address in [freed, foreign, host.as_ptr() as u64] {
        let fault = launch(&mut device, &kernel, [1, 1], &[address]).unwrap_err();
        assert_eq!(fault.problem, Problem::Unallocated { access: GlobalWrite, address, bytes: 4 });
    }
    let mut bytes = [0; 8];
    other.zero(foreign + 2, 3).unwrap();
    other.download(foreign, &mut bytes).unwrap();
    assert_eq!(bytes, [POISON, POISON, 0, 0, 0, POISON, POISON, POISON]);
    assert!(matches!(other.upload(foreign + 1, &bytes), Err(Error::Range { bytes: 8, .. })));
    assert!(matches!(other.load(&bytes), Err(Error::ForeignCode)));
}

#[test]
fn local_accesses() {
    // The block's index is zero, and hides each address from the verifier.
    let local = |bytes| local(bytes).at(block_x(), 16);
    for options in [FAST, STRICT] {
        assert_fault!(options, (64, Problem::OutOfBounds { access: LocalWrite, address: 256, .. }), || {
            local(256).at(thread(), 4).store(I32, 1)
        });
        assert_fault!(options, (1, Problem::Misaligned { access: LocalWrite, address: 3, bytes: 2 }), || {
            local(512).at(thread(), 3).store(F16, 1.0)
        });
        assert_fault!(options, (0, Problem::Misaligned { access: LocalRead, address: 8, bytes: 16 }), || {
            load_tiles(local(64).plus(8), false);
        });
    }
}

#[test]
fn threads_that_never_meet() {
    assert_fault!(FAST, (0, Problem::BarrierNotReached { absent: 64 }), || when(thread().lt(64), barrier));
    assert_fault!(FAST, (3, Problem::BarrierNotReached { absent: 0 }), || when(thread().ge(3), barrier));
    assert_fault!(FAST, (0, Problem::BarrierNotReached { absent: 32 }), || branch(
        thread().lt(32),
        barrier,
        barrier
    ));
    assert_fault!(FAST, (16, Problem::Deadlock { collective: Collective::ShuffleXor, absent: 0 }), || {
        when(thread().ge(16), || keep(shuffle_xor(thread(), 1)));
        barrier();
    });
    assert_fault!(FAST, (0, Problem::Stuck), || repeat_while(|| argument(0).load_int().equals(0), || {}));
}

#[test]
fn races() {
    let own = |words: Ptr| words.at(thread(), 4);
    let neighbour = |words: Ptr| words.at(thread() ^ 1, 4);
    assert_fault!(STRICT, (1, Problem::Race { access: LocalWrite, address: 0, other: 0 }), || {
        local(512).at(thread() / 2, 4).store(I32, thread())
    });
    assert_fault!(STRICT, (1, Problem::Race { access: LocalRead, address: 0, other: 0 }), || {
        let words = local(512);
        when(thread().equals(0), || words.store(I32, 1));
        keep(words.load_int());
    });
    assert_fault!(STRICT, (0, Problem::Race { access: LocalWrite, address: 0, other: 1 }), || {
        let words = local(512);
        own(words).store(I32, 1);
        barrier();
        let value = shuffle_xor(own(words).load_int() + neighbour(words).load_int(), 1);
        own(words).store(I32, value);
    });
}

#[test]
fn unwritten_local_memory() {
    let body = || {
        let words = local(512).at(thread(), 4);
        when(thread().differs(9), || words.store(I32, 0));
        keep(words.load_int());
    };
    assert_fault!(STRICT, (9, Problem::Uninitialized { address: 36 }), body);
    assert!(
        f32::from_bits(run(FAST, &trace("poison", 128, body), [1, 1], &[&[0; 128]]).unwrap()[9]).is_nan()
    );
}

#[test]
fn missing_waits() {
    let copy_then = |signals: &[GpuOp]| {
        let staged = local(512);
        when(thread().lt(32), || copy_start(staged.at(thread(), 16), argument(0).at(thread(), 16)));
        signals.iter().copied().for_each(signal);
        keep(staged.load_int());
    };
    assert_fault!(STRICT, (0, Problem::CopyUnfinished { access: LocalRead, address: 0, other: 0 }), || {
        copy_then(&[GpuOp::CopyCommit, GpuOp::Barrier])
    });
    assert_fault!(STRICT, (1, Problem::Race { access: LocalRead, address: 0, other: 0 }), || {
        copy_then(&[GpuOp::CopyCommit, GpuOp::Barrier, GpuOp::CopyWait(0)])
    });
}

#[test]
fn misused_wgmma() {
    use GpuOp::{Barrier, ProxyFence, WgmmaCommit, WgmmaFence};
    let start = |rows: Ptr| wgmma(Left::Registers([int(0); 4]), rows, false, &[float(0.0); 4]);
    let prepare = |signals: &[GpuOp]| {
        let rows = local(1024);
        rows.at(thread(), 8).store(I32, int(0).splat(2));
        signals.iter().copied().for_each(signal);
        rows
    };
    let ready = [ProxyFence, Barrier, WgmmaFence];
    assert_fault!(STRICT, (0, Problem::Unpublished { address: 0, other: 0 }), || {
        start(prepare(&[Barrier, WgmmaFence]));
    });
    assert_fault!(FAST, (0, Problem::WgmmaUnfenced), || drop(start(prepare(&[ProxyFence, Barrier]))));
    assert_fault!(FAST, (0, Problem::WgmmaUnfinished), || drop(wgmma_wait(0, &start(prepare(&ready)))));
    assert_fault!(FAST, (0, Problem::Misaligned { address: 16, .. }), || drop(start(
        prepare(&ready).plus(16)
    )));
    assert_fault!(FAST, (0, Problem::Deadlock { collective: Collective::Wgmma, absent: 96 }), || {
        let rows = prepare(&ready);
        when(thread().lt(96), || drop(start(rows)));
    });
    // The barrier does not free the rows, since the wgmma has not been waited for.
    assert_fault!(STRICT, (_, Problem::Race { .. }), || {
        let rows = prepare(&ready);
        let sums = start(rows);
        signal(WgmmaCommit);
        barrier();
        wgmma_wait(0, &sums);
        when(thread().equals(127), || rows.store(I32, 1));
    });
}

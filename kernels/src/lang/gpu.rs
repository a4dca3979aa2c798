//! The operations that only GPUs have. [`GpuOp`] defines each.

use super::ir::{GpuOp, Op, Type};
use super::trace::{effect, emit, emit_many, with_kernel};
use super::{F32, Ptr, Val, float, int};

/// Asks that this many blocks fit on one processor at once.
pub fn keep_resident(blocks: u32) {
    with_kernel(|kernel| kernel.resident_blocks = blocks);
}

pub fn thread() -> Val {
    emit(Op::Gpu(GpuOp::Thread), &[], Type::I32)
}

pub fn barrier() {
    signal(GpuOp::Barrier);
}

/// See [`GpuOp::Rendezvous`].
pub fn rendezvous() {
    signal(GpuOp::Rendezvous { threads: with_kernel(|kernel| kernel.threads) });
}

/// An operation with no operands and no results.
pub fn signal(op: GpuOp) {
    effect(Op::Gpu(op), &[]);
}

pub fn shuffle_xor(value: Val, mask: u32) -> Val {
    emit(Op::Gpu(GpuOp::ShuffleXor(mask)), &[value], value.ty)
}

/// See [`GpuOp::Uniform`].
pub fn uniform(value: Val) -> Val {
    emit(Op::Gpu(GpuOp::Uniform), &[value], Type::I32)
}

/// Combines a value over each aligned run of `threads` threads, all of which get the result.
pub fn reduce(value: Val, threads: u32, combine: impl Fn(Val, Val) -> Val) -> Val {
    (0..threads.ilog2()).fold(value, |value, level| combine(value, shuffle_xor(value, 1 << level)))
}

/// The sums of a value over some threads.
#[derive(Clone, Copy)]
pub struct PrefixSum {
    /// Over those before this thread.
    pub before: Val,
    pub all: Val,
}

/// Adds a value over runs of `threads` threads that are `apart` apart. Both are powers of two.
pub fn prefix_sum(value: Val, threads: u32, apart: u32) -> PrefixSum {
    let zero = if value.ty == Type::F32 { float(0.0) } else { int(0) };
    (0..threads.ilog2()).fold(PrefixSum { before: zero, all: value }, |sums, level| {
        let other = shuffle_xor(sums.all, apart << level);
        let is_second = (thread() & (apart << level)).differs(0);
        PrefixSum { before: sums.before + is_second.select(other, zero), all: sums.all + other }
    })
}

pub fn atomic_add(place: Ptr, value: Val) -> Val {
    emit(Op::Gpu(GpuOp::AtomicAdd), &[place.address(), value], Type::I32)
}

pub fn exp2(x: Val) -> Val {
    emit(Op::Gpu(GpuOp::Exp2), &[x], Type::F32)
}

pub fn reciprocal(x: Val) -> Val {
    emit(Op::Gpu(GpuOp::Reciprocal), &[x], Type::F32)
}

pub fn permute_bytes(a: Val, b: Val, selector: u16) -> Val {
    emit(Op::Gpu(GpuOp::PermuteBytes(selector)), &[a, b], Type::I32)
}

pub fn pick_bytes(a: Val, b: Val, selector: Val) -> Val {
    emit(Op::Gpu(GpuOp::PickBytes), &[a, b, selector], Type::I32)
}

pub fn pack_halves(low: Val, high: Val) -> Val {
    emit(Op::Gpu(GpuOp::PackHalves), &[low, high], Type::I32)
}

/// Two neighbouring lanes as a word of half floats.
pub fn pack_lanes(floats: Val, first: u32) -> Val {
    pack_halves(floats.lane(first), floats.lane(first + 1))
}

/// Eight floats from memory, as four words of half floats.
pub fn load_as_halves(start: Ptr) -> [Val; 4] {
    let [low, high] = [start, start.plus(16)].map(|place| place.load(F32, 4));
    [(low, 0), (low, 2), (high, 0), (high, 2)].map(|(floats, first)| pack_lanes(floats, first))
}

/// Gives the function from a word's first or second pair of unsigned bytes to two half floats, less `bias`.
pub fn bytes_to_halves(bias: u32) -> impl Fn(Val, usize) -> Val {
    // The half float with bits 0x6400 + n is 1024 + n.
    let zero = int((0x6400 + bias) * 0x1_0001);
    move |word, pair| halves_sub(permute_bytes(word, int(0x64), [0x4140, 0x4342][pair]), zero)
}

pub fn halves_sub(a: Val, b: Val) -> Val {
    emit(Op::Gpu(GpuOp::HalvesSub), &[a, b], Type::I32)
}

pub fn halves_mul_add(a: Val, b: Val, c: Val) -> Val {
    emit(Op::Gpu(GpuOp::HalvesMulAdd), &[a, b, c], Type::I32)
}

pub fn copy_start(to: Ptr, from: Ptr) {
    effect(Op::Gpu(GpuOp::CopyStart), &[to.address(), from.address()]);
}

pub fn prefetch_range(start: Ptr, bytes: Val) {
    effect(Op::Gpu(GpuOp::PrefetchRange), &[start.address(), bytes]);
}

pub fn load_tiles(row: Ptr, transposed: bool) -> [Val; 4] {
    let tiles = emit_many(Op::Gpu(GpuOp::LoadTiles { transposed }), &[row.address()], &[Type::I32; 4]);
    std::array::from_fn(|i| tiles[i])
}

pub fn mma(a: [Val; 4], b: [Val; 2], c: [Val; 4]) -> [Val; 4] {
    let sums = emit_many(Op::Gpu(GpuOp::Mma), &[&a[..], &b, &c].concat(), &[Type::F32; 4]);
    std::array::from_fn(|i| sums[i])
}

/// 16 rows of 16 half floats, `stride` bytes apart, as the `a` of an MMA.
pub fn load_left(start: Ptr, stride: u32) -> [Val; 4] {
    let lane = thread() % 32;
    load_tiles(start.at(lane % 16, stride).at(lane / 16, 16), false)
}

/// The same as the `b` of two MMAs, one for each eight rows.
pub fn load_right(start: Ptr, stride: u32) -> [Val; 4] {
    let lane = thread() % 32;
    load_tiles(start.at(lane % 8 + lane / 16 * 8, stride).at(lane / 8 % 2, 16), false)
}

/// As [`load_right`], of the transpose: each row in memory is one term of the sums.
pub fn load_right_transposed(start: Ptr, stride: u32) -> [Val; 4] {
    let lane = thread() % 32;
    load_tiles(start.at(lane % 16, stride).at(lane / 16, 16), true)
}

/// The `a` of an MMA as the `b` of two.
pub fn left_as_right([top_left, bottom_left, top_right, bottom_right]: [Val; 4]) -> [Val; 4] {
    [top_left, top_right, bottom_left, bottom_right]
}

/// Two MMAs side by side: `c + a * transpose(b)`, with all three 16 by 16.
pub fn mma_square(a: [Val; 4], b: [Val; 4], c: [Val; 8]) -> [Val; 8] {
    let halves = [0, 1].map(|half| mma(a, b.as_chunks().0[half], c.as_chunks().0[half]));
    std::array::from_fn(|i| halves[i / 4][i % 4])
}

/// The results of [`mma_square`] as the `a` of another MMA.
pub fn pack_sums(sums: [Val; 8]) -> [Val; 4] {
    std::array::from_fn(|i| pack_halves(sums[2 * i], sums[2 * i + 1]))
}

/// The `a` of a wgmma.
#[derive(Clone, Copy)]
pub enum Left {
    Registers([Val; 4]),
    Local(Ptr),
}

pub fn wgmma(a: Left, b: Ptr, transposed: bool, c: &[Val]) -> Vec<Val> {
    let op = GpuOp::Wgmma { columns: 2 * c.len() as u32, transposed };
    let a = match a {
        Left::Registers(words) => words.to_vec(),
        Left::Local(rows) => vec![rows.address()],
    };
    emit_many(Op::Gpu(op), &[&a[..], &[b.address()], c].concat(), &vec![Type::F32; c.len()])
}

/// Starts a group that adds `a * transpose(b)` to the sums, for each `(a, b)` in turn.
pub fn wgmma_group(factors: impl Iterator<Item = (Left, Ptr)>, transposed: bool, sums: Vec<Val>) -> Vec<Val> {
    signal(GpuOp::WgmmaFence);
    let sums = factors.fold(sums, |sums, (a, b)| wgmma(a, b, transposed, &sums));
    signal(GpuOp::WgmmaCommit);
    sums
}

pub fn wgmma_wait(unfinished: u32, c: &[Val]) -> Vec<Val> {
    emit_many(Op::Gpu(GpuOp::WgmmaWait(unfinished)), c, &vec![Type::F32; c.len()])
}

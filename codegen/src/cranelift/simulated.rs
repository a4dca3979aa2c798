//! What a kernel does differently as a thread of the simulated GPU; see [`sinter_plan::simulated`].

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I8, I32, I64};
use cranelift_codegen::ir::{AtomicRmwOp, InstBuilder, TrapCode, Type, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::Variable;
use sinter_kernels::lang::ir::{GpuOp, Space};
use sinter_plan::simulated::{
    ALLOCATION_SHIFT, Access, Allocation, Block, Collective, EXCHANGE_STRIDE, MAX_LOOP_TURNS,
    MAX_WGMMA_COLUMNS, Signal, Thread, WGMMA_LOCAL_LEFT, WGMMA_TRANSPOSED,
};

use super::emitter::{Emitter, MEMORY, build};
use super::isa::Isa;
use super::kernel::Inputs;
use super::link::{Object, Symbol};
use crate::Result;

/// The simulator does not return from a fault, so no trap is ever reached.
const UNREACHABLE: TrapCode = TrapCode::unwrap_user(1);

/// The site that all of a kernel's rendezvous share. Other collectives count from 1.
const ANY_SITE: u32 = 0;

pub(super) struct GpuThread {
    thread: Value,
    block: Value,
    /// The entry of [`compile_check`].
    check: u64,
    turns_left: Variable,
    /// Collective operations so far.
    sites: u32,
}

/// Calls the simulator's `check` and keeps every register, so that a kernel's rare calls to it do
/// not make the common path spill.
pub(super) fn compile_check(isa: &Isa) -> Result<Object> {
    let function = build(isa, CallConv::PreserveAll, &[I64, I64, I32, I32], |e, parameters| {
        let block = e.field(I64, parameters[0], offset_of!(Thread, block));
        let check = e.field(I64, block, offset_of!(Block, host.check));
        e.call_pointer(check, parameters, None);
        Ok(())
    })?;
    isa.compile("check", function, &[])
}

impl GpuThread {
    pub fn start(e: &mut Emitter, thread: Value, check: u64) -> (Self, Inputs) {
        let block = e.field(I64, thread, offset_of!(Thread, block));
        let inputs = Inputs {
            arguments: e.field(I64, block, offset_of!(Block, arguments)),
            local: e.ins().iconst(I64, 0),
            x: e.field(I32, block, offset_of!(Block, x)),
            y: e.field(I32, block, offset_of!(Block, y)),
        };
        let (turns_left, turns) = (e.declare_var(I32), e.int(MAX_LOOP_TURNS));
        e.def_var(turns_left, turns);
        (Self { thread, block, check, turns_left, sites: 0 }, inputs)
    }

    /// The device address of one of the kernel's tables.
    pub fn table(&self, e: &mut Emitter, index: u32) -> Value {
        let table = e.address_of(Symbol::Table(index));
        let distance = e.field(I64, self.block, offset_of!(Block, code_to_device));
        e.ins().iadd(table, distance)
    }

    pub fn count_loop_turn(&self, e: &mut Emitter) {
        let turns = e.use_var(self.turns_left);
        let turns = e.ins().iadd_imm_s(turns, -1);
        e.def_var(self.turns_left, turns);
        unless(e, turns, false, |e| self.signal(e, Signal::Stuck, 0));
    }

    /// Checks an access whose size is a power of two, and gives its host address.
    pub fn translate(
        &self,
        e: &mut Emitter,
        space: Space,
        address: Value,
        bytes: u32,
        writes: bool,
    ) -> Value {
        let (base, end, to_host) = match space {
            Space::Local => (self.block, offset_of!(Block, local_unchecked), offset_of!(Block, local)),
            Space::Global => {
                let id = e.ins().ushr_imm_u(address, i64::from(ALLOCATION_SHIFT));
                let offset = e.ins().ishl_imm_u(id, i64::from(size_of::<Allocation>().ilog2()));
                let allocations = e.field(I64, self.block, offset_of!(Block, allocations));
                let end =
                    if writes { offset_of!(Allocation, write_end) } else { offset_of!(Allocation, read_end) };
                (e.ins().iadd(allocations, offset), end, offset_of!(Allocation, device_to_host))
            }
        };
        // The rotation makes a misaligned address huge, so one comparison tests for both faults.
        let end = e.field(I64, base, end);
        let count = e.ins().ushr_imm_u(end, i64::from(bytes.ilog2()));
        let index = e.ins().rotr_imm_u(address, i64::from(bytes.ilog2()));
        let passes = e.ins().icmp(IntCC::UnsignedLessThan, index, count);
        let access = match (space, writes) {
            (Space::Global, false) => Access::GlobalRead,
            (Space::Global, true) => Access::GlobalWrite,
            (Space::Local, false) => Access::LocalRead,
            (Space::Local, true) => Access::LocalWrite,
        };
        unless(e, passes, space == Space::Local, |e| {
            let arguments = [self.thread, address, e.int(access as u32), e.int(bytes)];
            e.call_code(CallConv::PreserveAll, self.check, &arguments);
        });
        let to_host = e.field(I64, base, to_host);
        e.ins().iadd(address, to_host)
    }

    /// Gives the results, or nothing if the operation cannot have these operands.
    pub fn operation(
        &mut self,
        e: &mut Emitter,
        op: GpuOp,
        operands: &[Value],
        results: &[Type],
    ) -> Option<Vec<Value>> {
        if operands.iter().any(|&operand| e.type_of(operand).is_vector()) {
            return None;
        }
        if let Some((signal, parameter)) = as_signal(op) {
            self.signal(e, signal, parameter);
            return Some(operands.to_vec());
        }
        if let Some((collective, mut parameter, first_result)) = as_collective(op) {
            let mut operands = operands.to_vec();
            if collective == Collective::Wgmma && operands.len() == 2 + results.len() {
                parameter |= WGMMA_LOCAL_LEFT;
                operands.splice(..1, [operands[0]; 4]);
            }
            self.sites += 1;
            let site = if matches!(op, GpuOp::Rendezvous { .. }) { ANY_SITE } else { self.sites };
            self.meet(e, collective, parameter, site, &operands);
            return Some(self.read_exchange(e, first_result, results));
        }
        let result = match (op, operands) {
            (GpuOp::Thread, []) => Some(e.field(I32, self.thread, offset_of!(Thread, index))),
            (GpuOp::Uniform, &[value]) => Some(value),
            (GpuOp::AtomicAdd, &[address, value]) => {
                let pointer = self.translate(e, Space::Global, address, 4, true);
                Some(e.ins().atomic_rmw(I32, MEMORY, AtomicRmwOp::Add, pointer, value))
            }
            (GpuOp::Reciprocal, &[x]) => {
                let one = e.ins().f32const(1.0);
                Some(e.ins().fdiv(one, x))
            }
            (GpuOp::PermuteBytes(selector), &[a, b]) => Some(e.permute_bytes(a, b, selector)),
            (GpuOp::PickBytes, &[a, b, selector]) => Some(pick_bytes(e, a, b, selector)),
            (GpuOp::Exp2, [_]) => self.call(e, offset_of!(Block, host.exp2), operands, Some(F32)),
            (GpuOp::PackHalves, [_, _]) => {
                self.call(e, offset_of!(Block, host.pack_halves), operands, Some(I32))
            }
            (GpuOp::HalvesSub, [_, _]) => {
                self.call(e, offset_of!(Block, host.halves_sub), operands, Some(I32))
            }
            (GpuOp::HalvesMulAdd, [_, _, _]) => {
                self.call(e, offset_of!(Block, host.halves_mul_add), operands, Some(I32))
            }
            (GpuOp::CopyStart, &[local, global]) => {
                self.call(e, offset_of!(Block, host.copy_start), &[self.thread, local, global], None)
            }
            // Launches run one after another, and there is no cache.
            (GpuOp::PrefetchRange | GpuOp::LaunchDependents | GpuOp::AwaitPrevious, _) => None,
            _ => return None,
        };
        Some(result.into_iter().collect())
    }

    fn meet(&self, e: &mut Emitter, collective: Collective, parameter: u32, site: u32, operands: &[Value]) {
        let exchange = e.field(I64, self.thread, offset_of!(Thread, exchange));
        for (register, &operand) in operands.iter().enumerate() {
            let word = match e.type_of(operand) {
                I8 => e.ins().uextend(I32, operand),
                // A local pointer has 32 bits, as on a real GPU.
                I64 => e.ins().ireduce(I32, operand),
                _ => operand,
            };
            e.ins().store(MEMORY, word, exchange, exchange_offset(register) as i32);
        }
        let arguments = [self.thread, e.int(collective as u32), e.int(parameter), e.int(site)];
        self.call(e, offset_of!(Block, host.meet), &arguments, None);
    }

    fn read_exchange(&self, e: &mut Emitter, first: usize, types: &[Type]) -> Vec<Value> {
        let exchange = e.field(I64, self.thread, offset_of!(Thread, exchange));
        let read = |(register, &ty)| match ty {
            I64 => e.ins().uload32(MEMORY, exchange, exchange_offset(register) as i32),
            _ => e.field(ty, exchange, exchange_offset(register)),
        };
        (first..).zip(types).map(read).collect()
    }

    fn signal(&self, e: &mut Emitter, signal: Signal, parameter: u32) {
        let arguments = [self.thread, e.int(signal as u32), e.int(parameter)];
        self.call(e, offset_of!(Block, host.signal), &arguments, None);
    }

    /// Calls the function at an offset in [`Block`].
    fn call(
        &self,
        e: &mut Emitter,
        offset: usize,
        arguments: &[Value],
        result: Option<Type>,
    ) -> Option<Value> {
        let function = e.field(I64, self.block, offset);
        e.call_pointer(function, arguments, result)
    }
}

fn pick_bytes(e: &mut Emitter, a: Value, b: Value, selector: Value) -> Value {
    let [low, high] = [a, b].map(|word| e.ins().uextend(I64, word));
    let high = e.ins().ishl_imm_u(high, 32);
    let bytes = e.ins().bor(low, high);
    let mut picked = e.int(0);
    for place in 0..4 {
        let nibble = e.ins().ushr_imm_u(selector, 4 * place);
        // A shift takes its count modulo 64, which drops the other nibbles.
        let first_bit = e.ins().ishl_imm_u(nibble, 3);
        let shifted = e.ins().ushr(bytes, first_bit);
        let byte = e.ins().ireduce(I8, shifted);
        let byte = e.ins().uextend(I32, byte);
        let byte = e.ins().ishl_imm_u(byte, 8 * place);
        picked = e.ins().bor(picked, byte);
    }
    picked
}

/// Emits code out of line, for when the condition is zero.
fn unless(e: &mut Emitter, condition: Value, returns: bool, rare_code: impl FnOnce(&mut Emitter)) {
    let [rare, next] = [(); 2].map(|()| e.create_block());
    e.set_cold_block(rare);
    e.ins().brif(condition, next, &[], rare, &[]);
    e.enter(rare);
    rare_code(e);
    if returns {
        e.ins().jump(next, &[]);
    } else {
        e.ins().trap(UNREACHABLE);
    }
    e.enter(next);
}

fn as_signal(op: GpuOp) -> Option<(Signal, u32)> {
    Some(match op {
        GpuOp::CopyCommit => (Signal::CopyCommit, 0),
        GpuOp::CopyWait(unfinished) => (Signal::CopyWait, unfinished),
        GpuOp::WgmmaFence => (Signal::WgmmaFence, 0),
        GpuOp::WgmmaCommit => (Signal::WgmmaCommit, 0),
        GpuOp::WgmmaWait(unfinished) => (Signal::WgmmaWait, unfinished),
        GpuOp::ProxyFence => (Signal::ProxyFence, 0),
        _ => return None,
    })
}

/// The collective, its parameter, and the exchange register of its first result.
fn as_collective(op: GpuOp) -> Option<(Collective, u32, usize)> {
    Some(match op {
        GpuOp::Barrier | GpuOp::Rendezvous { .. } => (Collective::Barrier, 0, 0),
        GpuOp::ShuffleXor(mask) => (Collective::ShuffleXor, mask, 0),
        GpuOp::LoadTiles { transposed } => (Collective::LoadTiles, transposed.into(), 0),
        GpuOp::Mma => (Collective::Mma, 0, 6),
        GpuOp::Wmma(fragments) => (Collective::Wmma, fragments.words(), 2 * fragments.words() as usize),
        GpuOp::Wgmma { columns, transposed }
            if columns.is_multiple_of(8) && columns as usize <= MAX_WGMMA_COLUMNS =>
        {
            (Collective::Wgmma, columns | if transposed { WGMMA_TRANSPOSED } else { 0 }, 5)
        }
        _ => return None,
    })
}

fn exchange_offset(register: usize) -> usize {
    register * EXCHANGE_STRIDE * size_of::<u32>()
}

//! Prefetches on x86-64, which Cranelift has no instruction for.
//!
//! A prefetch is emitted as a load of one byte with a trap code of its own, which makes Cranelift
//! keep it and report its place. That load, `[REX] 0F B6 /r`, differs from `prefetcht0`,
//! `[REX] 0F 18 /1`, and from `prefetcht1`, `/2`, only in its opcode and its register field.

use cranelift_codegen::CompiledCode;
use cranelift_codegen::ir::{InstBuilder, TrapCode, Value, types};

use super::emitter::{Emitter, MEMORY};
use crate::{Error, Result};

/// The low three bits of each trap code are the register field of its prefetch.
const NEAR: TrapCode = TrapCode::unwrap_user(0x41);
const FAR: TrapCode = TrapCode::unwrap_user(0x42);

impl Emitter<'_> {
    pub fn prefetch(&mut self, pointer: Value, offset: i32, near: bool) {
        if self.abilities.x86 {
            let marked = MEMORY.with_trap_code(Some(if near { NEAR } else { FAR }));
            self.ins().uload8(types::I32, marked, pointer, offset);
        }
    }
}

/// The function's bytes, with its marked loads turned into prefetches.
pub(super) fn finished_bytes(code: &CompiledCode) -> Result<Vec<u8>> {
    let mut bytes = code.code_buffer().to_vec();
    for trap in code.buffer.traps().iter().filter(|trap| [NEAR, FAR].contains(&trap.code)) {
        match &mut bytes[trap.offset as usize..] {
            [0x40..=0x4f, 0x0f, opcode @ 0xb6, operands, ..] | [0x0f, opcode @ 0xb6, operands, ..] => {
                *opcode = 0x18;
                *operands = *operands & 0b1100_0111 | (trap.code.as_raw().get() & 7) << 3;
            }
            _ => return Err(Error::Internal("Cranelift encoded a prefetch's load in an unknown way".into())),
        }
    }
    Ok(bytes)
}

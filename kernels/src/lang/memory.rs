//! Pointers, loads and stores.

use super::ir::{Access, CpuOp, Element, MatrixOp, Op, Space, Type};
use super::trace::{effect, emit, intern_table, with_kernel};
use super::{Operand, Val, int};

/// A CPU's cache line.
pub const LINE_BYTES: u32 = 64;

/// An address: a computed base, and a constant that folds into the instructions that use it.
#[derive(Clone, Copy, Debug)]
pub struct Ptr {
    base: Val,
    offset: i32,
}

pub fn argument(index: u32) -> Ptr {
    with_kernel(|kernel| kernel.arguments = kernel.arguments.max(index + 1));
    Ptr { base: emit(Op::Argument(index), &[], Type::pointer(Space::Global)), offset: 0 }
}

/// Reserves local memory at a multiple of 64 bytes. The first reservation is at its start.
pub fn local(bytes: u32) -> Ptr {
    let offset = with_kernel(|kernel| {
        let offset = kernel.local_bytes;
        kernel.local_bytes += bytes.next_multiple_of(64);
        offset
    });
    Ptr { base: emit(Op::LocalBase, &[], Type::pointer(Space::Local)), offset: offset as i32 }
}

/// Constant words in the kernel's code.
pub fn table(words: &[u32]) -> Ptr {
    Ptr { base: emit(Op::Table(intern_table(words)), &[], Type::pointer(Space::Global)), offset: 0 }
}

pub fn matrix_operation(op: MatrixOp, operands: &[Ptr]) {
    effect(Op::Cpu(CpuOp::Matrix(op)), &operands.iter().map(|operand| operand.address()).collect::<Vec<_>>());
}

impl Ptr {
    pub(super) fn new(base: Val) -> Self {
        Self { base, offset: 0 }
    }

    /// This address plus a constant number of bytes.
    pub fn plus(self, bytes: u32) -> Ptr {
        Ptr { offset: self.offset + bytes as i32, ..self }
    }

    /// The address of item `index`, with `stride` bytes from one item to the next.
    pub fn at(self, index: impl Operand, stride: u32) -> Ptr {
        self.at_far(index, stride.into())
    }

    /// As [`Self::at`], for strides that may pass 32 bits.
    pub fn at_far(self, index: impl Operand, stride: u64) -> Ptr {
        let index = index.val();
        assert_eq!(index.ty, Type::I32);
        match index.known.map(|index| u64::from(index) * stride) {
            Some(bytes) if bytes < 1 << 24 => self.plus(bytes as u32),
            _ => {
                let base = emit(Op::Offset { stride: stride as i64 }, &[self.base, index], self.base.ty);
                Ptr { base, ..self }
            }
        }
    }

    /// This address if the condition holds, and otherwise the other.
    pub fn if_else(self, condition: Val, other: Ptr) -> Ptr {
        Ptr { base: condition.select(self.address(), other.address()), offset: 0 }
    }

    pub fn load(self, element: Element, lanes: u32) -> Val {
        self.load_as(element, lanes, Access::Plain)
    }

    pub fn load_as(self, element: Element, lanes: u32, access: Access) -> Val {
        let ty = Type { scalar: element.scalar(), lanes };
        emit(Op::Load { element, offset: self.offset, access }, &[self.base], ty)
    }

    pub fn load_int(self) -> Val {
        self.load(Element::I32, 1)
    }

    pub fn load_float(self) -> Val {
        self.load(Element::F32, 1)
    }

    pub fn store(self, element: Element, value: impl Operand) {
        let value = value.val();
        assert_eq!(value.ty.scalar, element.scalar(), "a store of {element:?}");
        effect(Op::Store { element, offset: self.offset }, &[self.base, value]);
    }

    /// See [`CpuOp::AtomicAdd`].
    pub fn atomic_add(self, value: impl Operand) -> Val {
        emit(Op::Cpu(CpuOp::AtomicAdd), &[self.address(), value.val()], Type::I32)
    }

    /// Hints that the line will be read at once.
    pub fn prefetch(self) {
        effect(Op::Prefetch { offset: self.offset, near: true }, &[self.base]);
    }

    /// Hints that the line will be read a while from now.
    pub fn prefetch_far(self) {
        effect(Op::Prefetch { offset: self.offset, near: false }, &[self.base]);
    }

    /// The address as one value, for operations that take no offset.
    pub(super) fn address(self) -> Val {
        if self.offset == 0 {
            return self.base;
        }
        emit(Op::Offset { stride: 1 }, &[self.base, int(self.offset as u32)], self.base.ty)
    }
}

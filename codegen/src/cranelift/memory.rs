//! Loads and stores at host addresses. Each touches exactly the bytes of its elements.

use cranelift_codegen::ir::types::{F32, F32X4, F64, I8X16, I16, I16X8, I32, I32X4, I64};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use sinter_kernels::lang::ir::Element;

use super::emitter::{Emitter, MEMORY};

/// A host pointer and a constant number of bytes.
pub(super) type Address = (Value, i32);

impl Emitter<'_> {
    pub fn offset(&mut self, pointer: Value, index: Value, stride: i64) -> Value {
        let index = self.ins().sextend(I64, index);
        let bytes = match stride.cast_unsigned() {
            1 => index,
            power if power.is_power_of_two() => self.ins().ishl_imm_u(index, i64::from(power.ilog2())),
            _ => self.ins().imul_imm_s(index, stride),
        };
        self.ins().iadd(pointer, bytes)
    }

    pub fn load(&mut self, element: Element, lanes: u32, address: Address) -> Value {
        let (pointer, offset) = address;
        match (element, lanes) {
            (Element::F16, _) => {
                let halves = self.load(Element::U16, lanes, address);
                self.half_to_float(halves)
            }
            (Element::U8, 1) => self.ins().uload8(I32, MEMORY, pointer, offset),
            (Element::I8, 1) => self.ins().sload8(I32, MEMORY, pointer, offset),
            (Element::U16, 1) => self.ins().uload16(I32, MEMORY, pointer, offset),
            (Element::I32, 1) => self.ins().load(I32, MEMORY, pointer, offset),
            (Element::F32, 1) => self.ins().load(F32, MEMORY, pointer, offset),
            (Element::U8, _) => {
                let bytes = self.load_low_bytes(I8X16, lanes, address);
                let halves = self.ins().uwiden_low(bytes);
                self.ins().uwiden_low(halves)
            }
            (Element::I8, _) => {
                let bytes = self.load_low_bytes(I8X16, lanes, address);
                let halves = self.ins().swiden_low(bytes);
                self.ins().swiden_low(halves)
            }
            (Element::U16, 4) => self.ins().uload16x4(MEMORY, pointer, offset),
            (Element::U16, _) => {
                let halves = self.load_low_bytes(I16X8, 2 * lanes, address);
                self.ins().uwiden_low(halves)
            }
            (Element::I32, _) => self.load_low_bytes(I32X4, 4 * lanes, address),
            (Element::F32, _) => self.load_low_bytes(F32X4, 4 * lanes, address),
        }
    }

    pub fn store(&mut self, element: Element, lanes: u32, (pointer, offset): Address, value: Value) {
        let size = element.bytes() as u8;
        let mut value = if element == Element::F16 { self.float_to_half(value) } else { value };
        if lanes > 1 && size < 4 {
            value = self.shuffle_bytes(value, value, |byte| byte / size % 4 * 4 + byte % size);
        }
        let bytes = element.bytes() * lanes;
        if lanes > 1 && bytes < 16 {
            let vector = self.cast(vector_of(carrier(bytes)), value);
            value = self.ins().extractlane(vector, 0);
        }
        match (size, lanes) {
            (1, 1) => self.ins().istore8(MEMORY, value, pointer, offset),
            (2, 1) => self.ins().istore16(MEMORY, value, pointer, offset),
            _ => self.ins().store(MEMORY, value, pointer, offset),
        };
    }

    /// The entry for each index in a table whose length is a power of two.
    pub fn lookup(&mut self, table: Value, length: usize, indices: Value, lanes: u32) -> Value {
        let entry = |e: &mut Self, index| {
            let index = e.ins().band_imm_u(index, length as i64 - 1);
            let index = e.ins().uextend(I64, index);
            let bytes = e.ins().ishl_imm_u(index, 2);
            let pointer = e.ins().iadd(table, bytes);
            e.ins().load(I32, MEMORY, pointer, 0)
        };
        if lanes == 1 {
            return entry(self, indices);
        }
        let entries = (0..lanes).map(|lane| {
            let index = self.lane(indices, lane, I32);
            entry(self, index)
        });
        let entries: Vec<_> = entries.collect();
        self.vector(I32X4, &entries)
    }

    fn load_low_bytes(&mut self, ty: Type, bytes: u32, (pointer, offset): Address) -> Value {
        if bytes == 16 {
            return self.ins().load(ty, MEMORY, pointer, offset);
        }
        let scalar = self.ins().load(carrier(bytes), MEMORY, pointer, offset);
        let vector = self.ins().splat(vector_of(carrier(bytes)), scalar);
        self.cast(ty, vector)
    }
}

/// A scalar of this size. A float goes straight to and from a vector register.
fn carrier(bytes: u32) -> Type {
    match bytes {
        2 => I16,
        4 => F32,
        _ => F64,
    }
}

fn vector_of(lane: Type) -> Type {
    lane.by(16 / lane.bytes()).expect("128 bits make a vector")
}

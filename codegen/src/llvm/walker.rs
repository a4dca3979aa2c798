//! Translates a kernel to LLVM IR, for any target.

use inkwell::module::Linkage;
use inkwell::types::BasicTypeEnum;
use inkwell::values::InstructionOpcode as Opcode;
use inkwell::{FloatPredicate, IntPredicate};
use sinter_kernels::lang::ir::{
    Binary, Compare, Element, Kernel, Op, Scalar, Space, Statement, Type, Unary, ValueId,
};

use super::builder::{Builder, Lane, Value, lanes};
use super::portable;
use super::primitives::{Frame, Load, Primitives, Refusal, Setup, Table};

/// Adds a verified kernel's function and tables to the builder's module.
pub fn translate(b: &Builder, target: &impl Primitives, kernel: &Kernel) -> Result<(), Refusal> {
    let setup = target.setup();
    let mut walker = Walker {
        b,
        target,
        kernel,
        frame: target.begin(b, kernel)?,
        values: vec![None; kernel.values.len()],
        variables: Vec::new(),
        tables: (0..kernel.tables.len()).map(|index| define_table(b, &setup, kernel, index)).collect(),
        setup,
    };
    walker.variables = kernel.variables.iter().map(|&ty| b.variable(walker.ty(ty))).collect();
    walker.statements(&kernel.body)?;
    b.finish();
    Ok(())
}

fn define_table<'a, 'c>(b: &Builder<'c>, setup: &Setup, kernel: &'a Kernel, index: usize) -> Table<'a, 'c> {
    let words = &kernel.tables[index];
    let constants: Vec<_> = words.iter().map(|&word| b.word(word).into_int_value()).collect();
    let array = b.context.i32_type().const_array(&constants);
    let name = format!("{}$table{index}", kernel.name);
    let global = b.module.add_global(array.get_type(), Some(setup.global_space), &name);
    global.set_initializer(&array);
    global.set_constant(true);
    global.set_linkage(Linkage::Private);
    global.set_alignment(64);
    Table { words, address: global.as_pointer_value().into() }
}

struct Walker<'a, 'c, P> {
    b: &'a Builder<'c>,
    target: &'a P,
    setup: Setup,
    kernel: &'a Kernel,
    frame: Frame<'c>,
    values: Vec<Option<Value<'c>>>,
    /// The stack slot of each variable, which optimization turns into registers.
    variables: Vec<Value<'c>>,
    tables: Vec<Table<'a, 'c>>,
}

impl<'c, P: Primitives> Walker<'_, 'c, P> {
    fn statements(&mut self, statements: &[Statement]) -> Result<(), Refusal> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), Refusal> {
        let b = self.b;
        match statement {
            Statement::Do { op, operands, results } => {
                let values = self.operation(op, operands, results)?;
                for (result, value) in results.iter().zip(values) {
                    self.values[result.0 as usize] = Some(value);
                }
            }
            Statement::If { condition, then, otherwise } => {
                let [then_block, otherwise_block, end] = [(); 3].map(|()| b.new_block());
                b.branch(self.value(*condition), then_block, otherwise_block);
                for (block, statements) in [(then_block, then), (otherwise_block, otherwise)] {
                    b.enter(block);
                    self.statements(statements)?;
                    b.jump(end);
                }
                b.enter(end);
            }
            Statement::While { head, condition, body } => {
                let [head_block, body_block, end] = [(); 3].map(|()| b.new_block());
                b.jump(head_block);
                b.enter(head_block);
                self.statements(head)?;
                b.branch(self.value(*condition), body_block, end);
                b.enter(body_block);
                self.statements(body)?;
                b.jump(head_block);
                b.enter(end);
            }
        }
        Ok(())
    }

    fn operation(
        &self,
        op: &Op,
        operands: &[ValueId],
        results: &[ValueId],
    ) -> Result<Vec<Value<'c>>, Refusal> {
        let (b, target) = (self.b, self.target);
        let x: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
        let operand = || self.kernel.values[operands[0].0 as usize].scalar;
        let result = || self.kernel.values[results[0].0 as usize];
        let space = || if operand() == Scalar::Pointer(Space::Local) { Space::Local } else { Space::Global };
        let value = match *op {
            Op::Constant(bits) => self.constant(bits, result()),
            Op::Argument(index) => self.frame.arguments[index as usize],
            Op::BlockX => self.frame.block_x,
            Op::BlockY => self.frame.block_y,
            Op::LocalBase => self.frame.local,
            Op::Table(index) => self.tables[index as usize].address,
            Op::Get(index) => b.load(self.ty(result()), self.variables[index as usize], 1),
            Op::Set(index) => {
                b.store(self.variables[index as usize], x[0], 1);
                return Ok(Vec::new());
            }

            Op::Unary(op) => self.unary(op, x[0], result()),
            Op::Binary(op) if operand() == Scalar::F32 => self.float_binary(op, x[0], x[1]),
            Op::Binary(op) => self.integer_binary(op, x[0], x[1]),
            Op::Compare(op) => self.compare(op, operand(), x[0], x[1]),
            Op::Select => b.select(x[0], x[1], x[2]),
            Op::MulAdd if operand() == Scalar::I32 => {
                b.binary(Opcode::Add, b.binary(Opcode::Mul, x[0], x[1]), x[2])
            }
            Op::MulAdd if target.has_fused_multiply_add() => b.lanewise_intrinsic("llvm.fma", &x),
            Op::MulAdd => b.binary(Opcode::FAdd, b.binary(Opcode::FMul, x[0], x[1]), x[2]),

            Op::Splat => b.splat(x[0], result().lanes),
            Op::Vector => b.vector(&x),
            Op::Lane(lane) => b.lane(x[0], lane),
            Op::Shuffle(ref picks) => b.shuffle(x[0], x[1], picks.iter().map(|&pick| pick.into())),

            Op::Offset { stride } => b.offset(x[0], x[1], stride),
            Op::Load { element, offset, access } => {
                let ty = b.ty(stored_lane(element), result().lanes);
                let alignment = self.alignment(element, result().lanes);
                let load = Load { base: x[0], offset, ty, alignment, space: space(), access };
                self.widen(element, target.load(b, load))
            }
            Op::Store { element, offset } => {
                b.store(
                    b.plus(x[0], offset),
                    self.narrow(element, x[1]),
                    self.alignment(element, lanes(x[1])),
                );
                return Ok(Vec::new());
            }
            Op::Prefetch { offset, near } => {
                target.prefetch(b, b.plus(x[0], offset), space(), near);
                return Ok(Vec::new());
            }

            Op::Lookup(index) => target.lookup(b, self.tables[index as usize], x[0]),
            Op::ByteLookup(table) => {
                let words = std::array::from_fn(|index| u32::from_le_bytes(table.as_chunks().0[index]));
                target.byte_lookup(b, words, x[0])
            }
            Op::Dot4 => target.dot4(b, x[0], x[1], x[2]),
            Op::SignedDot4 => target.signed_dot4(b, x[0], x[1], x[2]),
            Op::Cpu(_) | Op::Gpu(_) => return target.special(b, op, &x),
        };
        Ok(vec![value])
    }

    fn value(&self, id: ValueId) -> Value<'c> {
        self.values[id.0 as usize].expect("a verified value is defined before it is used")
    }

    fn ty(&self, ty: Type) -> BasicTypeEnum<'c> {
        match ty.scalar {
            Scalar::Bool => self.b.ty(Lane::Bit, ty.lanes),
            Scalar::I32 => self.b.ty(Lane::Word, ty.lanes),
            Scalar::F32 => self.b.ty(Lane::Float, ty.lanes),
            Scalar::Pointer(space) => self.b.context.ptr_type(self.setup.address_space(space)).into(),
        }
    }

    fn constant(&self, bits: u32, ty: Type) -> Value<'c> {
        let lane = if ty.scalar == Scalar::Bool { Lane::Bit } else { Lane::Word };
        self.b.bitcast(self.b.constant(lane, ty.lanes, bits.into()), self.ty(ty))
    }

    fn unary(&self, op: Unary, x: Value<'c>, result: Type) -> Value<'c> {
        let b = self.b;
        match op {
            Unary::Abs => b.lanewise_intrinsic("llvm.fabs", &[x]),
            Unary::Sqrt => self.target.square_root(b, x),
            Unary::ToFloat => b.cast(Opcode::SIToFP, x, Lane::Float),
            Unary::Round => self.target.round(b, x),
            Unary::Bitcast => b.bitcast(x, self.ty(result)),
            Unary::HalfToFloat => self.widen(Element::F16, b.cast(Opcode::Trunc, x, Lane::Short)),
        }
    }

    fn float_binary(&self, op: Binary, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        let b = self.b;
        match op {
            Binary::Add => b.binary(Opcode::FAdd, x, y),
            Binary::Sub => b.binary(Opcode::FSub, x, y),
            Binary::Mul => b.binary(Opcode::FMul, x, y),
            Binary::Div => self.target.float_divide(b, x, y),
            Binary::Min => self.target.float_min(b, x, y),
            Binary::Max => self.target.float_max(b, x, y),
            _ => unreachable!("a verified kernel has no {op:?} of floats"),
        }
    }

    fn integer_binary(&self, op: Binary, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        let opcode = match op {
            Binary::Min => return self.b.lanewise_intrinsic("llvm.smin", &[x, y]),
            Binary::Max => return self.b.lanewise_intrinsic("llvm.smax", &[x, y]),
            Binary::Add => Opcode::Add,
            Binary::Sub => Opcode::Sub,
            Binary::Mul => Opcode::Mul,
            Binary::Div => Opcode::UDiv,
            Binary::Rem => Opcode::URem,
            Binary::And => Opcode::And,
            Binary::Or => Opcode::Or,
            Binary::Xor => Opcode::Xor,
            Binary::ShiftLeft => Opcode::Shl,
            Binary::ShiftRight => Opcode::LShr,
            Binary::ShiftRightSigned => Opcode::AShr,
        };
        // The count of a shift is a scalar.
        self.b.binary(opcode, x, if lanes(y) == 1 { self.b.splat(y, lanes(x)) } else { y })
    }

    fn compare(&self, op: Compare, scalar: Scalar, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        let (float, integer) = match op {
            Compare::Equal => (FloatPredicate::OEQ, IntPredicate::EQ),
            Compare::NotEqual => (FloatPredicate::UNE, IntPredicate::NE),
            Compare::Less => (FloatPredicate::OLT, IntPredicate::SLT),
            Compare::LessOrEqual => (FloatPredicate::OLE, IntPredicate::SLE),
        };
        if scalar == Scalar::F32 {
            self.b.compare_floats(float, x, y)
        } else {
            self.b.compare_integers(integer, x, y)
        }
    }

    fn alignment(&self, element: Element, lanes: u32) -> u32 {
        if self.setup.aligned_accesses { element.bytes() * lanes } else { 1 }
    }

    fn widen(&self, element: Element, stored: Value<'c>) -> Value<'c> {
        let b = self.b;
        match element {
            Element::U8 | Element::U16 => b.cast(Opcode::ZExt, stored, Lane::Word),
            Element::I8 => b.cast(Opcode::SExt, stored, Lane::Word),
            Element::F16 if self.target.has_halves() => {
                b.cast(Opcode::FPExt, b.view(stored, Lane::Half), Lane::Float)
            }
            Element::F16 => portable::half_to_float(b, stored),
            Element::I32 | Element::F32 => stored,
        }
    }

    fn narrow(&self, element: Element, value: Value<'c>) -> Value<'c> {
        let b = self.b;
        match element {
            Element::U8 | Element::I8 | Element::U16 => b.cast(Opcode::Trunc, value, stored_lane(element)),
            Element::F16 if self.target.has_halves() => {
                b.view(b.cast(Opcode::FPTrunc, value, Lane::Half), Lane::Short)
            }
            Element::F16 => portable::float_to_half(b, value),
            Element::I32 | Element::F32 => value,
        }
    }
}

/// Half floats move as integers, which every target can load and store.
fn stored_lane(element: Element) -> Lane {
    match element {
        Element::U8 | Element::I8 => Lane::Byte,
        Element::U16 | Element::F16 => Lane::Short,
        Element::I32 => Lane::Word,
        Element::F32 => Lane::Float,
    }
}

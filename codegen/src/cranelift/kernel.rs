//! Walks a kernel's statements and emits each where it stands.
//!
//! A vector is always 128 bits; one of two lanes leaves the upper ones undefined.

use std::collections::HashMap;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::immediates::Ieee32;
use cranelift_codegen::ir::types::{F32, F32X4, I8, I32, I32X4, I64};
use cranelift_codegen::ir::{AtomicRmwOp, InstBuilder, Type, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::Variable;
use sinter_kernels::lang::ir::{self, CpuOp, Element, GpuOp, Kernel, Op, Scalar, Statement, ValueId};
use sinter_plan::simulated::MAX_ARGUMENTS;

use super::emitter::{Emitter, MEMORY, build};
use super::isa::Isa;
use super::link::{Object, Symbol};
use super::memory::Address;
use super::simulated::GpuThread;
use crate::{Error, Result};

/// A function with the signature of [`sinter_plan::abi::Kernel`].
pub(super) fn compile_for_cpu(isa: &Isa, kernel: &Kernel) -> Result<Object> {
    let function = build(isa, CallConv::SystemV, &[I64, I64, I32, I32, I32], |emitter, parameters| {
        let &[arguments, local, x, y, first] = parameters else { unreachable!("there are five parameters") };
        lower(emitter, kernel, Inputs { arguments, local, x, y }, Runner::Cpu { first })
    })?;
    isa.compile(&kernel.name, function, &kernel.tables)
}

/// A function with the signature of [`sinter_plan::simulated::Kernel`]. `check` is the entry of
/// [`compile_check`](super::simulated::compile_check).
pub(super) fn compile_for_simulator(isa: &Isa, kernel: &Kernel, check: u64) -> Result<Object> {
    if kernel.arguments as usize > MAX_ARGUMENTS {
        return Err(unsupported(kernel, format!("more than {MAX_ARGUMENTS} arguments")));
    }
    let function = build(isa, CallConv::SystemV, &[I64], |emitter, parameters| {
        let (thread, inputs) = GpuThread::start(emitter, parameters[0], check);
        lower(emitter, kernel, inputs, Runner::Simulator(thread))
    })?;
    isa.compile(&kernel.name, function, &kernel.tables)
}

/// What a kernel starts from, wherever it runs.
pub(super) struct Inputs {
    pub arguments: Value,
    pub local: Value,
    pub x: Value,
    pub y: Value,
}

enum Runner {
    Cpu { first: Value },
    Simulator(GpuThread),
}

/// What a [`ValueId`] has become.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lowered {
    /// Emitted where it is used, so that it ties up no register meanwhile.
    Constant(u32),
    Value(Value),
}

type Expression<'a> = (&'a Op, Vec<Lowered>);

struct Lowering<'a, 'b> {
    emitter: &'a mut Emitter<'b>,
    kernel: &'a Kernel,
    inputs: Inputs,
    runner: Runner,
    values: Vec<Option<Lowered>>,
    variables: Vec<Variable>,
    /// For each value, whether anything but a splat uses it.
    needed_as_scalar: Vec<bool>,
    /// The pointers and integer scalars computed in each enclosing list of statements.
    scopes: Vec<HashMap<Expression<'a>, Value>>,
}

fn lower(emitter: &mut Emitter, kernel: &Kernel, inputs: Inputs, runner: Runner) -> Result<()> {
    if let Some(ty) = kernel.values.iter().find(|ty| !matches!(ty.lanes, 1 | 2 | 4)) {
        return Err(unsupported(kernel, format!("vectors of {} lanes", ty.lanes)));
    }
    let variables = kernel.variables.iter().map(|&ty| emitter.declare_var(machine_type(ty))).collect();
    let mut needed_as_scalar = vec![false; kernel.values.len()];
    mark_scalar_uses(&kernel.body, &mut needed_as_scalar);
    let values = vec![None; kernel.values.len()];
    Lowering { emitter, kernel, inputs, runner, values, variables, needed_as_scalar, scopes: Vec::new() }
        .scope(&kernel.body)
}

impl<'a> Lowering<'a, '_> {
    fn scope(&mut self, statements: &'a [Statement]) -> Result<()> {
        self.scopes.push(HashMap::new());
        self.statements(statements)?;
        self.scopes.pop();
        Ok(())
    }

    fn statements(&mut self, statements: &'a [Statement]) -> Result<()> {
        for statement in statements {
            match statement {
                Statement::Do { op, operands, results } => self.operation(op, operands, results)?,
                Statement::If { condition, then, otherwise } => {
                    let [on_true, on_false, after] = [(); 3].map(|()| self.emitter.create_block());
                    let condition = self.value(*condition);
                    self.emitter.ins().brif(condition, on_true, &[], on_false, &[]);
                    for (block, statements) in [(on_true, then), (on_false, otherwise)] {
                        self.emitter.enter(block);
                        self.scope(statements)?;
                        self.emitter.ins().jump(after, &[]);
                    }
                    self.emitter.enter(after);
                }
                Statement::While { head, condition, body } => {
                    let [top, after] = [(); 2].map(|()| self.emitter.create_block());
                    self.emitter.ins().jump(top, &[]);
                    self.emitter.enter_loop(top);
                    self.scope(head)?;
                    let condition = self.value(*condition);
                    self.emitter.continue_if(condition, after);
                    self.scope(body)?;
                    if let Runner::Simulator(thread) = &self.runner {
                        thread.count_loop_turn(self.emitter);
                    }
                    self.emitter.ins().jump(top, &[]);
                    self.emitter.seal_block(top);
                    self.emitter.enter(after);
                }
            }
        }
        Ok(())
    }

    fn operation(&mut self, op: &'a Op, operands: &[ValueId], results: &[ValueId]) -> Result<()> {
        match *op {
            Op::Constant(bits) => self.values[results[0].0 as usize] = Some(Lowered::Constant(bits)),
            Op::Prefetch { .. } if matches!(self.runner, Runner::Simulator(_)) => {}
            Op::Prefetch { offset, near } => {
                let pointer = self.value(operands[0]);
                self.emitter.prefetch(pointer, offset, near);
            }
            Op::Set(variable) => {
                let value = self.value(operands[0]);
                self.emitter.def_var(self.variables[variable as usize], value);
            }
            Op::Store { element, offset } => {
                let (value, lanes) = (self.value(operands[1]), self.ty(operands[1]).lanes);
                let address = self.address(operands[0], offset, element.bytes() * lanes, true);
                self.emitter.store(element, lanes, address, value);
            }
            Op::Gpu(op) => self.gpu_operation(op, operands, results)?,
            _ => {
                let value = self.shared_expression(op, operands, results[0])?;
                self.values[results[0].0 as usize] = Some(Lowered::Value(value));
            }
        }
        Ok(())
    }

    /// Generators repeat address arithmetic freely, and it is computed once. Other work is repeated
    /// as written, since keeping a result may cost a vector register that the generator had counted on.
    fn shared_expression(&mut self, op: &'a Op, operands: &[ValueId], result: ValueId) -> Result<Value> {
        let ty = self.ty(result);
        if ty.lanes > 1 {
            self.emitter.age_constants();
        }
        let is_address_arithmetic = matches!(op, Op::Argument(_) | Op::Offset { .. })
            || matches!(op, Op::Binary(_)) && ty == ir::Type::I32;
        if !is_address_arithmetic {
            return self.expression(op, operands, result);
        }
        let key = (op, operands.iter().map(|&operand| self.lowered(operand)).collect());
        if let Some(&value) = self.scopes.iter().find_map(|scope| scope.get(&key)) {
            return Ok(value);
        }
        let value = self.expression(op, operands, result)?;
        self.scopes.last_mut().expect("a statement is in a scope").insert(key, value);
        Ok(value)
    }

    fn expression(&mut self, op: &Op, operands: &[ValueId], result: ValueId) -> Result<Value> {
        let (lanes, ty) = (self.ty(result).lanes, machine_type(self.ty(result)));
        if let Op::Load { element, offset, .. } = *op {
            let address = self.address(operands[0], offset, element.bytes() * lanes, false);
            let value = self.emitter.load(element, lanes, address);
            // A load can fold into its broadcast only if nothing comes between them.
            let broadcasts = lanes == 1
                && matches!(element, Element::I32 | Element::F32)
                && !self.needed_as_scalar[result.0 as usize];
            let vector = machine_type(self.ty(result).with_lanes(4));
            return Ok(if broadcasts { self.emitter.ins().splat(vector, value) } else { value });
        }
        if let Some(value) = self.with_constant_operand(op, operands) {
            return Ok(value);
        }
        let operands: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
        let e = &mut *self.emitter;
        let value = match (op, &operands[..], &self.runner) {
            (&Op::Argument(index), [], _) => Some(e.field(I64, self.inputs.arguments, 8 * index as usize)),
            (Op::BlockX, [], _) => Some(self.inputs.x),
            (Op::BlockY, [], _) => Some(self.inputs.y),
            (Op::LocalBase, [], _) => Some(self.inputs.local),
            (&Op::Table(index), [], Runner::Cpu { .. }) => Some(e.address_of(Symbol::Table(index))),
            (&Op::Table(index), [], Runner::Simulator(thread)) => Some(thread.table(e, index)),
            (&Op::Get(variable), [], _) => Some(e.use_var(self.variables[variable as usize])),
            (&Op::Unary(op), &[x], _) => Some(e.unary(op, x, ty)),
            (&Op::Binary(op), &[a, b], _) => e.binary(op, a, b),
            (&Op::Compare(op), &[a, b], _) => Some(e.compare(op, a, b)),
            (Op::Select, &[condition, a, b], _) => Some(e.select(condition, a, b)),
            (Op::MulAdd, &[a, b, c], _) => Some(e.mul_add(a, b, c)),
            (Op::Splat, &[broadcast], _) if e.type_of(broadcast).is_vector() => Some(broadcast),
            (Op::Splat | Op::Vector, &[scalar], _) if lanes == 1 => Some(scalar),
            (Op::Splat, &[scalar], _) => {
                let lane = e.as_lane(scalar);
                Some(e.ins().splat(ty, lane))
            }
            (Op::Vector, scalars, _) => Some(e.vector(ty, scalars)),
            (&Op::Lane(index), &[vector], _) => Some(e.lane(vector, index, ty)),
            (Op::Shuffle(pattern), &[a, b], _) if lanes > 1 => Some(e.shuffle(a, b, pattern)),
            (Op::Shuffle(pattern), scalars, _) => scalars.get(usize::from(pattern[0])).copied(),
            (&Op::Offset { stride }, &[pointer, index], _) => Some(e.offset(pointer, index, stride)),
            (&Op::Lookup(index), &[indices], _) => {
                let table = e.address_of(Symbol::Table(index));
                Some(e.lookup(table, self.kernel.tables[index as usize].len(), indices, lanes))
            }
            (&Op::ByteLookup(table), &[words], _) => Some(e.byte_lookup(words, table)),
            (Op::SignedDot4, &[sum, a, b], _) => Some(e.signed_dot4(sum, a, b)),
            (Op::Dot4, &[sum, unsigned, signed], _) => Some(e.dot4(sum, unsigned, signed)),
            (Op::Cpu(CpuOp::DotPairs), &[sums, unsigned, signed], Runner::Cpu { .. }) => {
                Some(e.dot_pairs(sums, unsigned, signed))
            }
            (Op::Cpu(CpuOp::ApplySigns), &[bytes, signs], Runner::Cpu { .. }) => {
                Some(e.apply_signs(bytes, signs))
            }
            (Op::Cpu(CpuOp::DotHalves), &[a, b], Runner::Cpu { .. }) => Some(e.dot_halves(a, b)),
            (Op::Cpu(CpuOp::AtomicAdd), &[pointer, value], Runner::Cpu { .. }) => {
                Some(e.ins().atomic_rmw(I32, MEMORY, AtomicRmwOp::Add, pointer, value))
            }
            (Op::Cpu(CpuOp::FirstBlock), [], &Runner::Cpu { first }) => {
                Some(e.ins().icmp_imm_u(IntCC::NotEqual, first, 0))
            }
            _ => None,
        };
        value.ok_or_else(|| unsupported(self.kernel, format!("{op:?} with a result of type {ty}")))
    }

    fn with_constant_operand(&mut self, op: &Op, operands: &[ValueId]) -> Option<Value> {
        let &[a, b] = operands else { return None };
        let (Lowered::Value(a), Lowered::Constant(b)) = (self.lowered(a), self.lowered(b)) else {
            return None;
        };
        match *op {
            Op::Binary(op) => self.emitter.binary_with_constant(op, a, b),
            Op::Offset { stride } => {
                Some(self.emitter.ins().iadd_imm_s(a, stride.wrapping_mul(b.cast_signed().into())))
            }
            _ => None,
        }
    }

    fn gpu_operation(&mut self, op: GpuOp, operands: &[ValueId], results: &[ValueId]) -> Result<()> {
        let operands: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
        let types: Vec<_> = results.iter().map(|&result| machine_type(self.ty(result))).collect();
        let values = match &mut self.runner {
            Runner::Cpu { .. } => None,
            Runner::Simulator(thread) => thread.operation(self.emitter, op, &operands, &types),
        };
        let values = values.ok_or_else(|| unsupported(self.kernel, format!("{op:?} in this form")))?;
        for (result, value) in results.iter().zip(values) {
            self.values[result.0 as usize] = Some(Lowered::Value(value));
        }
        Ok(())
    }

    fn address(&mut self, pointer: ValueId, offset: i32, bytes: u32, writes: bool) -> Address {
        let base = self.value(pointer);
        match (&self.runner, self.ty(pointer).scalar) {
            (Runner::Simulator(thread), Scalar::Pointer(space)) => {
                let address = self.emitter.ins().iadd_imm_s(base, i64::from(offset));
                (thread.translate(self.emitter, space, address, bytes, writes), 0)
            }
            _ => (base, offset),
        }
    }

    fn ty(&self, id: ValueId) -> ir::Type {
        self.kernel.values[id.0 as usize]
    }

    fn lowered(&self, id: ValueId) -> Lowered {
        self.values[id.0 as usize].expect("a value is defined before it is used")
    }

    fn value(&mut self, id: ValueId) -> Value {
        let (scalar, ty) = (self.ty(id).scalar, machine_type(self.ty(id)));
        match self.lowered(id) {
            Lowered::Value(value) => value,
            Lowered::Constant(bits) if ty.is_vector() => {
                self.emitter.repeated(ty, if scalar == Scalar::Bool { bits.wrapping_neg() } else { bits })
            }
            Lowered::Constant(bits) if ty == F32 => self.emitter.ins().f32const(Ieee32::with_bits(bits)),
            Lowered::Constant(bits) => self.emitter.ins().iconst(ty, i64::from(bits)),
        }
    }
}

fn machine_type(ty: ir::Type) -> Type {
    match (ty.scalar, ty.lanes) {
        (Scalar::Pointer(_), _) => I64,
        (Scalar::Bool, 1) => I8,
        (Scalar::I32, 1) => I32,
        (Scalar::F32, 1) => F32,
        (Scalar::Bool | Scalar::I32, _) => I32X4,
        (Scalar::F32, _) => F32X4,
    }
}

fn mark_scalar_uses(statements: &[Statement], needed: &mut [bool]) {
    for statement in statements {
        match statement {
            Statement::Do { op: Op::Splat, .. } => {}
            Statement::Do { operands, .. } => operands.iter().for_each(|id| needed[id.0 as usize] = true),
            Statement::If { then: a, otherwise: b, .. } | Statement::While { head: a, body: b, .. } => {
                mark_scalar_uses(a, needed);
                mark_scalar_uses(b, needed);
            }
        }
    }
}

fn unsupported(kernel: &Kernel, what: String) -> Error {
    Error::Unsupported {
        kernel: kernel.name.clone(),
        reason: format!("Cranelift cannot lower {what} for this target"),
    }
}

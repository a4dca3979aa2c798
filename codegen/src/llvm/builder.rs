//! inkwell's builder, with one type for all values, so that code serves scalars and vectors alike.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::BuilderError;
use inkwell::context::Context;
use inkwell::llvm_sys::core::{LLVMGetSyncScopeID, LLVMSetAtomicSyncScopeID};
use inkwell::module::Module;
use inkwell::targets::{TargetData, TargetMachine};
use inkwell::types::{BasicType, BasicTypeEnum, FunctionType, VectorType};
use inkwell::values::{
    AsValueRef, BasicMetadataValueEnum, BasicValue, BasicValueEnum, FunctionValue, InstructionOpcode,
    InstructionValue,
};
use inkwell::{AtomicOrdering, AtomicRMWBinOp, FloatPredicate, IntPredicate};

pub type Value<'c> = BasicValueEnum<'c>;

/// The type of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Bit,
    Byte,
    Short,
    Word,
    Long,
    Half,
    Float,
}

/// What inline assembly does besides computing its results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    None,
    /// Threads run it together, and it touches no memory.
    Collective,
    /// It keeps its place among memory accesses, and threads may run it together.
    Ordered,
}

pub struct Builder<'c> {
    pub context: &'c Context,
    pub module: Module<'c>,
    layout: TargetData,
    inner: inkwell::builder::Builder<'c>,
}

pub fn lanes(value: Value) -> u32 {
    if let Value::VectorValue(vector) = value { vector.get_type().get_size() } else { 1 }
}

/// The part of an overloaded intrinsic's name that stands for a 32-bit type.
pub fn mangled(ty: BasicTypeEnum) -> String {
    match ty {
        BasicTypeEnum::VectorType(vector) => {
            format!("v{}{}", vector.get_size(), mangled(vector.get_element_type()))
        }
        BasicTypeEnum::FloatType(_) => "f32".to_owned(),
        _ => "i32".to_owned(),
    }
}

/// Functions and control flow.
impl<'c> Builder<'c> {
    pub fn new(context: &'c Context, machine: &TargetMachine) -> Self {
        let (module, layout) = (context.create_module("kernel"), machine.get_target_data());
        module.set_triple(&machine.get_triple());
        module.set_data_layout(&layout.get_data_layout());
        Self { context, module, layout, inner: context.create_builder() }
    }

    /// Adds a function that returns nothing, and moves to its entry block.
    pub fn define(
        &self,
        name: &str,
        parameters: &[BasicTypeEnum<'c>],
        attributes: &[(&str, &str)],
    ) -> FunctionValue<'c> {
        let function = self.module.add_function(name, self.signature(None, parameters.iter().copied()), None);
        function.add_attribute(AttributeLoc::Function, self.flag("nounwind"));
        for (key, value) in [("no-builtins", ""), ("no-jump-tables", "true")].iter().chain(attributes) {
            function.add_attribute(AttributeLoc::Function, self.context.create_string_attribute(key, value));
        }
        self.enter(self.context.append_basic_block(function, ""));
        function
    }

    pub fn function(&self) -> FunctionValue<'c> {
        self.inner.get_insert_block().and_then(BasicBlock::get_parent).expect("a function is being built")
    }

    /// An attribute whose value is zero or absent.
    pub fn flag(&self, name: &str) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), 0)
    }

    pub fn new_block(&self) -> BasicBlock<'c> {
        self.context.append_basic_block(self.function(), "")
    }

    /// Continues in this block, and lays it out after the current one.
    pub fn enter(&self, block: BasicBlock<'c>) {
        if let Some(current) = self.inner.get_insert_block() {
            block.move_after(current).expect("both blocks are in a function");
        }
        self.inner.position_at_end(block);
    }

    pub fn jump(&self, block: BasicBlock<'c>) {
        built(self.inner.build_unconditional_branch(block));
    }

    pub fn branch(&self, condition: Value<'c>, then: BasicBlock<'c>, otherwise: BasicBlock<'c>) {
        built(self.inner.build_conditional_branch(condition.into_int_value(), then, otherwise));
    }

    pub fn finish(&self) {
        built(self.inner.build_return(None));
    }
}

/// Types and constants.
impl<'c> Builder<'c> {
    /// One lane makes a scalar.
    pub fn ty(&self, lane: Lane, lanes: u32) -> BasicTypeEnum<'c> {
        let scalar = match lane {
            Lane::Bit => self.context.bool_type().into(),
            Lane::Byte => self.context.i8_type().into(),
            Lane::Short => self.context.i16_type().into(),
            Lane::Word => self.context.i32_type().into(),
            Lane::Long => self.context.i64_type().into(),
            Lane::Half => self.context.f16_type().into(),
            Lane::Float => self.context.f32_type().into(),
        };
        if lanes == 1 { scalar } else { vector_type(scalar, lanes).into() }
    }

    pub fn bits(&self, ty: BasicTypeEnum<'c>) -> u32 {
        self.layout.get_bit_size(&ty) as u32
    }

    /// The same integer in every lane.
    pub fn constant(&self, lane: Lane, lanes: u32, bits: u64) -> Value<'c> {
        self.splat(self.ty(lane, 1).into_int_type().const_int(bits, false).into(), lanes)
    }

    pub fn word(&self, bits: u32) -> Value<'c> {
        self.constant(Lane::Word, 1, bits.into())
    }

    pub fn words(&self, words: impl IntoIterator<Item = u32>) -> Value<'c> {
        let words: Vec<_> = words.into_iter().map(|word| self.word(word)).collect();
        VectorType::const_vector(&words).into()
    }

    /// A constant with the lanes of another value.
    pub fn word_like(&self, other: Value<'c>, bits: u32) -> Value<'c> {
        self.splat(self.word(bits), lanes(other))
    }
}

/// Arithmetic.
impl<'c> Builder<'c> {
    pub fn binary(&self, op: InstructionOpcode, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        built(self.inner.build_binop(op, x, y, ""))
    }

    /// An operation between words and a constant.
    pub fn immediate(&self, op: InstructionOpcode, x: Value<'c>, constant: u32) -> Value<'c> {
        self.binary(op, x, self.word_like(x, constant))
    }

    /// Converts each lane.
    pub fn cast(&self, op: InstructionOpcode, x: Value<'c>, lane: Lane) -> Value<'c> {
        built(self.inner.build_cast(op, x, self.ty(lane, lanes(x)), ""))
    }

    /// The same bits, in as many lanes as they fill.
    pub fn view(&self, x: Value<'c>, lane: Lane) -> Value<'c> {
        self.bitcast(x, self.ty(lane, self.bits(x.get_type()) / self.bits(self.ty(lane, 1))))
    }

    pub fn bitcast(&self, x: Value<'c>, ty: BasicTypeEnum<'c>) -> Value<'c> {
        built(self.inner.build_bit_cast(x, ty, ""))
    }

    pub fn compare_integers(&self, test: IntPredicate, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        match x {
            Value::VectorValue(x) => {
                built(self.inner.build_int_compare(test, x, y.into_vector_value(), "")).into()
            }
            _ => built(self.inner.build_int_compare(test, x.into_int_value(), y.into_int_value(), "")).into(),
        }
    }

    pub fn compare_floats(&self, test: FloatPredicate, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        match x {
            Value::VectorValue(x) => {
                built(self.inner.build_float_compare(test, x, y.into_vector_value(), "")).into()
            }
            _ => built(self.inner.build_float_compare(test, x.into_float_value(), y.into_float_value(), ""))
                .into(),
        }
    }

    pub fn select(&self, condition: Value<'c>, then: Value<'c>, otherwise: Value<'c>) -> Value<'c> {
        built(match condition {
            Value::VectorValue(condition) => self.inner.build_select(condition, then, otherwise, ""),
            _ => self.inner.build_select(condition.into_int_value(), then, otherwise, ""),
        })
    }
}

/// Lanes. A scalar counts as a vector of one.
impl<'c> Builder<'c> {
    pub fn splat(&self, scalar: Value<'c>, lanes: u32) -> Value<'c> {
        if lanes == 1 {
            return scalar;
        }
        let empty = vector_type(scalar.get_type(), lanes).get_poison();
        let first = built(self.inner.build_insert_element(empty, scalar, self.word(0).into_int_value(), ""));
        let zeros = self.ty(Lane::Word, lanes).const_zero().into_vector_value();
        built(self.inner.build_shuffle_vector(first, empty, zeros, "")).into()
    }

    pub fn vector(&self, scalars: &[Value<'c>]) -> Value<'c> {
        if let [scalar] = scalars {
            return *scalar;
        }
        let empty = vector_type(scalars[0].get_type(), scalars.len() as u32).get_poison();
        let filled = (0..).zip(scalars).fold(empty, |vector, (lane, &scalar)| {
            built(self.inner.build_insert_element(vector, scalar, self.word(lane).into_int_value(), ""))
        });
        filled.into()
    }

    pub fn lane(&self, x: Value<'c>, lane: u32) -> Value<'c> {
        let Value::VectorValue(vector) = x else { return x };
        built(self.inner.build_extract_element(vector, self.word(lane).into_int_value(), ""))
    }

    /// Picks lanes from `x` followed by `y`.
    pub fn shuffle(&self, x: Value<'c>, y: Value<'c>, picks: impl IntoIterator<Item = u32>) -> Value<'c> {
        let picks: Vec<u32> = picks.into_iter().collect();
        if lanes(x) == 1 || picks.len() == 1 {
            let pick = |&pick: &u32| self.lane([x, y][(pick / lanes(x)) as usize], pick % lanes(x));
            return self.vector(&picks.iter().map(pick).collect::<Vec<_>>());
        }
        let picks = self.words(picks).into_vector_value();
        built(self.inner.build_shuffle_vector(x.into_vector_value(), y.into_vector_value(), picks, "")).into()
    }

    /// Drops or repeats lanes until there are `count`.
    pub fn resize(&self, x: Value<'c>, count: u32) -> Value<'c> {
        if lanes(x) == count { x } else { self.shuffle(x, x, (0..count).map(|lane| lane % lanes(x))) }
    }

    /// Applies a function of scalars to each lane.
    pub fn per_lane<const N: usize>(
        &self,
        operands: [Value<'c>; N],
        function: impl Fn([Value<'c>; N]) -> Value<'c>,
    ) -> Value<'c> {
        let results = (0..lanes(operands[0])).map(|lane| function(operands.map(|x| self.lane(x, lane))));
        self.vector(&results.collect::<Vec<_>>())
    }
}

/// Memory.
impl<'c> Builder<'c> {
    pub fn variable(&self, ty: BasicTypeEnum<'c>) -> Value<'c> {
        built(self.inner.build_alloca(ty, "")).into()
    }

    /// Adds `index * stride` bytes, for a signed word `index`, at the width of the pointer.
    pub fn offset(&self, pointer: Value<'c>, index: Value<'c>, stride: i64) -> Value<'c> {
        let pointer = pointer.into_pointer_value();
        let integer =
            self.context.ptr_sized_int_type(&self.layout, Some(pointer.get_type().get_address_space()));
        let index = built(self.inner.build_int_s_extend_or_bit_cast(index.into_int_value(), integer, ""));
        let bytes = built(self.inner.build_int_nsw_mul(index, integer.const_int(stride as u64, true), ""));
        // SAFETY: Any single index is valid for the type `i8`.
        built(unsafe { self.inner.build_in_bounds_gep(self.context.i8_type(), pointer, &[bytes], "") }).into()
    }

    pub fn plus(&self, pointer: Value<'c>, bytes: i32) -> Value<'c> {
        if bytes == 0 { pointer } else { self.offset(pointer, self.word(bytes as u32), 1) }
    }

    pub fn load(&self, ty: BasicTypeEnum<'c>, address: Value<'c>, alignment: u32) -> Value<'c> {
        let value = built(self.inner.build_load(ty, address.into_pointer_value(), ""));
        let load = value.as_instruction_value().expect("a load is an instruction");
        load.set_alignment(alignment).expect("alignments are powers of two");
        value
    }

    pub fn store(&self, address: Value<'c>, value: Value<'c>, alignment: u32) {
        let store = built(self.inner.build_store(address.into_pointer_value(), value));
        store.set_alignment(alignment).expect("alignments are powers of two");
    }
}

/// Atomic operations, each within one of the target's named scopes.
impl<'c> Builder<'c> {
    pub fn fence(&self, ordering: AtomicOrdering, scope: &str) {
        self.narrow_scope(built(self.inner.build_fence(ordering, false, "")), scope);
    }

    /// Acquires and releases, and gives the earlier word.
    pub fn atomic_add(&self, address: Value<'c>, word: Value<'c>, scope: &str) -> Value<'c> {
        let (address, word) = (address.into_pointer_value(), word.into_int_value());
        let earlier = built(self.inner.build_atomicrmw(
            AtomicRMWBinOp::Add,
            address,
            word,
            AtomicOrdering::AcquireRelease,
        ));
        self.narrow_scope(earlier.as_instruction().expect("an addition is an instruction"), scope);
        earlier.into()
    }

    pub fn atomic_load(&self, scalar: BasicTypeEnum<'c>, address: Value<'c>, scope: &str) -> Value<'c> {
        let value = self.load(scalar, address, self.bits(scalar) / 8);
        let load = value.as_instruction_value().expect("a load is an instruction");
        load.set_atomic_ordering(AtomicOrdering::Monotonic).expect("a load can be monotonic");
        self.narrow_scope(load, scope);
        value
    }

    fn narrow_scope(&self, atomic: InstructionValue<'c>, scope: &str) {
        // SAFETY: The instruction is atomic and of this context, and the name has that length.
        unsafe {
            let scope = LLVMGetSyncScopeID(self.context.raw(), scope.as_ptr().cast(), scope.len());
            LLVMSetAtomicSyncScopeID(atomic.as_value_ref(), scope);
        }
    }
}

/// Calls.
impl<'c> Builder<'c> {
    /// Calls an intrinsic by its full name.
    pub fn intrinsic(&self, name: &str, result: BasicTypeEnum<'c>, operands: &[Value<'c>]) -> Value<'c> {
        self.call(name, Some(result), operands).expect("the signature has a result")
    }

    /// Calls an intrinsic that is overloaded on the one type of its operands and result.
    pub fn lanewise_intrinsic(&self, stem: &str, operands: &[Value<'c>]) -> Value<'c> {
        let ty = operands[0].get_type();
        self.intrinsic(&format!("{stem}.{}", mangled(ty)), ty, operands)
    }

    pub fn call(
        &self,
        name: &str,
        result: Option<BasicTypeEnum<'c>>,
        operands: &[Value<'c>],
    ) -> Option<Value<'c>> {
        let function = self.module.get_function(name).unwrap_or_else(|| {
            self.module.add_function(name, self.signature(result, operands.iter().map(Value::get_type)), None)
        });
        built(self.inner.build_call(function, &call_operands(operands), "")).try_as_basic_value().basic()
    }

    pub fn assembly(
        &self,
        text: &str,
        constraints: &str,
        effect: Effect,
        results: &[BasicTypeEnum<'c>],
        operands: &[Value<'c>],
    ) -> Vec<Value<'c>> {
        let result = match results {
            [] => None,
            [single] => Some(*single),
            several => Some(self.context.struct_type(several, false).into()),
        };
        let signature = self.signature(result, operands.iter().map(Value::get_type));
        let volatile = effect != Effect::None;
        let (text, constraints) = (text.to_owned(), constraints.to_owned());
        let code = self.context.create_inline_asm(signature, text, constraints, volatile, false, None, false);
        let call = built(self.inner.build_indirect_call(signature, code, &call_operands(operands), ""));
        // A `memory` attribute of zero says that the call accesses none.
        let flags: &[&str] = match effect {
            Effect::None => &["nounwind", "willreturn", "memory"],
            Effect::Collective => &["nounwind", "willreturn", "memory", "convergent"],
            Effect::Ordered => &["nounwind", "convergent"],
        };
        for flag in flags {
            call.add_attribute(AttributeLoc::Function, self.flag(flag));
        }
        match call.try_as_basic_value().basic() {
            Some(Value::StructValue(fields)) => (0..results.len() as u32)
                .map(|field| built(self.inner.build_extract_value(fields, field, "")))
                .collect(),
            other => other.into_iter().collect(),
        }
    }

    fn signature(
        &self,
        result: Option<BasicTypeEnum<'c>>,
        parameters: impl Iterator<Item = BasicTypeEnum<'c>>,
    ) -> FunctionType<'c> {
        let parameters: Vec<_> = parameters.map(Into::into).collect();
        match result {
            Some(result) => result.fn_type(&parameters, false),
            None => self.context.void_type().fn_type(&parameters, false),
        }
    }
}

fn vector_type(scalar: BasicTypeEnum, lanes: u32) -> VectorType {
    match scalar {
        BasicTypeEnum::FloatType(float) => float.vec_type(lanes),
        _ => scalar.into_int_type().vec_type(lanes),
    }
}

fn call_operands<'c>(operands: &[Value<'c>]) -> Vec<BasicMetadataValueEnum<'c>> {
    operands.iter().map(|&operand| operand.into()).collect()
}

fn built<T>(result: Result<T, BuilderError>) -> T {
    result.expect("the builder is inside a function, and the operands suit the instruction")
}

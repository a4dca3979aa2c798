//! Cranelift's function builder, with the helpers that every kind of function needs.

use std::ops::{Deref, DerefMut};

use cranelift_codegen::ir::types::{I8X16, I32, I32X4, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Endianness, ExtFuncData, ExternalName, Function, GlobalValueData, InstBuilder,
    MemFlagsData, Signature, Type, Value,
};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};

use super::isa::{Abilities, Isa};
use super::link::Symbol;
use crate::Result;

/// Accesses never trap, and promise no alignment.
pub(super) const MEMORY: MemFlagsData = MemFlagsData::new().with_notrap();

/// Cranelift cannot reload a constant in place of spilling, so a constant keeps its register only
/// while it is used at least once in this many operations.
const CONSTANT_LIFE: u32 = 12;

pub(super) struct Emitter<'a> {
    builder: FunctionBuilder<'a>,
    pub abilities: Abilities,
    /// Vector constants, each with the operations that it has left to live.
    constants: Vec<([u8; 16], Value, u32)>,
}

/// Builds a function that returns nothing. `body` gets its parameters.
pub(super) fn build(
    isa: &Isa,
    convention: CallConv,
    parameters: &[Type],
    body: impl FnOnce(&mut Emitter, &[Value]) -> Result<()>,
) -> Result<Function> {
    let mut function = Function::with_name_signature(Default::default(), signature(convention, parameters));
    let mut context = FunctionBuilderContext::new();
    let builder = FunctionBuilder::new(&mut function, &mut context);
    let mut emitter = Emitter { builder, abilities: isa.abilities, constants: Vec::new() };
    let entry = emitter.create_block();
    emitter.append_block_params_for_function_params(entry);
    emitter.enter(entry);
    let parameters = emitter.block_params(entry).to_vec();
    body(&mut emitter, &parameters)?;
    emitter.ins().return_(&[]);
    emitter.seal_all_blocks();
    emitter.builder.finalize(isa.frontend_config());
    Ok(function)
}

fn signature(convention: CallConv, parameters: &[Type]) -> Signature {
    let params = parameters.iter().copied().map(AbiParam::new).collect();
    Signature { params, returns: Vec::new(), call_conv: convention }
}

impl Emitter<'_> {
    /// Continues in a block that has all of its predecessors.
    pub fn enter(&mut self, block: Block) {
        self.enter_loop(block);
        self.seal_block(block);
    }

    /// Continues in a block that later code will jump back to.
    pub fn enter_loop(&mut self, block: Block) {
        self.constants.clear();
        self.switch_to_block(block);
    }

    /// Goes on if the condition holds, and otherwise jumps.
    pub fn continue_if(&mut self, condition: Value, otherwise: Block) {
        let next = self.create_block();
        self.ins().brif(condition, next, &[], otherwise, &[]);
        self.enter(next);
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.func.dfg.value_type(value)
    }

    pub fn int(&mut self, value: u32) -> Value {
        self.ins().iconst(I32, i64::from(value))
    }

    /// The same bits as another type.
    pub fn cast(&mut self, ty: Type, value: Value) -> Value {
        if self.type_of(value) == ty {
            return value;
        }
        self.ins().bitcast(ty, MemFlagsData::new().with_endianness(Endianness::Little), value)
    }

    /// A vector of this type with these bits in every 32.
    pub fn repeated(&mut self, ty: Type, word: u32) -> Value {
        self.vector_constant(ty, std::array::from_fn(|byte| word.to_le_bytes()[byte % 4]))
    }

    pub fn vector_constant(&mut self, ty: Type, bytes: [u8; 16]) -> Value {
        let value = match self.constants.iter().position(|constant| constant.0 == bytes) {
            Some(index) => self.constants.swap_remove(index).1,
            None => {
                let constant = self.func.dfg.constants.insert(bytes.as_slice().into());
                self.ins().vconst(I32X4, constant)
            }
        };
        self.constants.push((bytes, value, CONSTANT_LIFE));
        self.cast(ty, value)
    }

    /// Counts one operation against the life of the constants.
    pub fn age_constants(&mut self) {
        self.constants.retain_mut(|(_, _, life)| {
            *life -= 1;
            *life > 0
        });
    }

    /// Picks bytes from `a` followed by `b`.
    pub fn shuffle_bytes(&mut self, a: Value, b: Value, pick: impl Fn(u8) -> u8) -> Value {
        let pattern: [u8; 16] = std::array::from_fn(|byte| pick(byte as u8));
        let pattern = self.func.dfg.immediates.push(pattern.as_slice().into());
        let (a, b) = (self.cast(I8X16, a), self.cast(I8X16, b));
        self.ins().shuffle(a, b, pattern)
    }

    /// Applies an operation on vectors to vectors, or to scalars by way of lane 0.
    pub fn on_vectors<const N: usize>(
        &mut self,
        operands: [Value; N],
        operation: impl FnOnce(&mut Self, [Value; N]) -> Value,
    ) -> Value {
        let ty = self.type_of(operands[0]);
        if ty.is_vector() {
            return operation(self, operands);
        }
        let vector = ty.by(4).expect("four lanes make a vector");
        let operands = operands.map(|operand| self.ins().scalar_to_vector(vector, operand));
        let result = operation(self, operands);
        self.ins().extractlane(result, 0)
    }

    /// Loads from a `repr(C)` structure or an array.
    pub fn field(&mut self, ty: Type, base: Value, offset: usize) -> Value {
        self.ins().load(ty, MEMORY, base, offset as i32)
    }

    pub fn address_of(&mut self, symbol: Symbol) -> Value {
        let name = ExternalName::user(self.func.declare_imported_user_function(symbol.name()));
        let data = GlobalValueData::Symbol { name, offset: 0.into(), colocated: true, tls: false };
        let global = self.create_global_value(data);
        self.ins().symbol_value(I64, global)
    }

    /// Calls a function at an offset in the code.
    pub fn call_code(&mut self, convention: CallConv, entry: u64, arguments: &[Value]) {
        let name = ExternalName::user(self.func.declare_imported_user_function(Symbol::Code(entry).name()));
        let signature = self.signature_for(convention, arguments);
        let signature = self.import_signature(signature);
        let function =
            self.import_function(ExtFuncData { name, signature, colocated: true, patchable: false });
        self.ins().call(function, arguments);
    }

    /// Calls an `extern "C"` function.
    pub fn call_pointer(
        &mut self,
        function: Value,
        arguments: &[Value],
        result: Option<Type>,
    ) -> Option<Value> {
        let mut signature = self.signature_for(CallConv::SystemV, arguments);
        signature.returns.extend(result.map(AbiParam::new));
        let signature = self.import_signature(signature);
        let call = self.ins().call_indirect(signature, function, arguments);
        self.constants.clear();
        self.inst_results(call).first().copied()
    }

    fn signature_for(&self, convention: CallConv, arguments: &[Value]) -> Signature {
        signature(convention, &arguments.iter().map(|&argument| self.type_of(argument)).collect::<Vec<_>>())
    }
}

impl<'a> Deref for Emitter<'a> {
    type Target = FunctionBuilder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

impl DerefMut for Emitter<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}

//! The stages of lowering that a listing can show.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// What Cranelift selects instructions from.
    Clif,
    /// What LLVM selects instructions from.
    LlvmIr,
    /// For an NVIDIA GPU, PTX.
    Assembly,
}

//! Lowering through LLVM.

use sinter_kernels::lang::ir::Kernel;
use sinter_plan::HostCode;

use crate::Result;
use crate::machine::nvidia::Card;

pub(crate) fn lower_x86(_host: &HostCode, _kernels: &[Kernel]) -> Result<(Vec<u8>, Vec<u64>)> {
    todo!()
}

pub(crate) fn lower_ptx(_card: Card, _kernels: &[Kernel]) -> Result<String> {
    todo!()
}

//! Lowering through Cranelift.

use sinter_kernels::lang::ir::Kernel;
use sinter_plan::{HostCode, Launch};

use crate::Result;

pub(crate) fn lower_kernels(_host: &HostCode, _kernels: &[Kernel]) -> Result<(Vec<u8>, Vec<u64>)> {
    todo!()
}

pub(crate) fn lower_simulated(_host: &HostCode, _kernels: &[Kernel]) -> Result<(Vec<u8>, Vec<u64>)> {
    todo!()
}

pub(crate) fn append_programs(
    _host: &HostCode,
    _code: &mut Vec<u8>,
    _kernel_entries: &[u64],
    _programs: &[Vec<Launch>],
) -> Result<Vec<u64>> {
    todo!()
}

//! Chooses among the code for several GPUs that a plan may hold, as for `cuda:sm_86,sm_89`.

use sinter_plan::{DeviceKind, Manifest, PlanFile};

use super::cuda;
use super::hip_musa::{Hip, HipMusa};
use crate::{Options, Result};

impl Options {
    /// The plan with the first code that this machine's GPUs run, unless it has that already. If they run
    /// none, it gets the last, whose load then says what is lacking. No GPU gets a context.
    #[doc(hidden)]
    pub fn for_local_gpus(&self, plan: &PlanFile) -> Result<Option<PlanFile>> {
        let Some((_, others)) = plan.alternatives().split_last() else { return Ok(None) };
        if self.gpus_run(plan.manifest()) {
            return Ok(None);
        }
        let chosen = others.iter().position(|manifest| self.gpus_run(manifest)).unwrap_or(others.len());
        Ok(Some(plan.with_alternative(chosen)?))
    }

    fn gpus_run(&self, manifest: &Manifest) -> bool {
        (1..manifest.devices.len()).all(|index| match self.device_kind(&manifest.devices, index) {
            Ok(DeviceKind::Cuda { ordinal, capability, exact }) => {
                let shared_bytes =
                    manifest.devices[index].kernels.iter().map(|kernel| kernel.local_bytes).max();
                cuda::runs(ordinal, capability, exact, shared_bytes.unwrap_or(0))
            }
            Ok(DeviceKind::Rocm { ordinal, architecture }) => {
                Hip::new(&architecture).is_ok_and(|hip| HipMusa::runs(hip, ordinal))
            }
            _ => true,
        })
    }
}

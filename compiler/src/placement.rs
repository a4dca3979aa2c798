//! The devices of a plan, and which of them runs each node.

use sinter_codegen::Machine;
use sinter_ir::Graph;
use sinter_plan::DeviceKind;

use crate::{Error, Options, Result, TargetSpec};

#[derive(Clone, Debug)]
pub struct Device {
    /// `CPU`, `CUDA0` and so on.
    pub name: String,
    pub machine: Machine,
    pub budget_bytes: Option<u64>,
}

/// Chooses the devices, the host first, and gives every node one. The whole model goes on the last.
pub fn assign_devices(graph: &mut Graph, options: &Options) -> Result<Vec<Device>> {
    let named: Vec<Device> =
        options.targets.iter().map(|spec| resolve(spec, options)).collect::<Result<_>>()?;
    let (mut hosts, mut gpus): (Vec<_>, Vec<_>) =
        named.into_iter().partition(|device| matches!(device.machine.device_kind(), DeviceKind::Cpu(_)));
    if hosts.len() > 1 {
        return Err(Error::Refused(format!(
            "a plan has one host, but {} CPU targets were given",
            hosts.len()
        )));
    }
    if gpus.len() > 1 {
        return Err(Error::Refused(format!(
            "{} GPU targets were given, but this release runs a model on one GPU",
            gpus.len()
        )));
    }

    let layers = graph.layer_count();
    let gpu = match (gpus.pop(), options.gpu_layers) {
        (_, Some(0)) => None,
        (Some(_), Some(asked)) if asked <= layers => {
            return Err(Error::Refused(format!(
                "-ngl {asked} would split the model between the CPU and the GPU, which this release \
                 cannot do; give 0, all, or at least {}",
                layers + 1
            )));
        }
        (gpu, _) => gpu,
    };
    let host = match (hosts.pop(), &gpu) {
        (Some(host), _) => host,
        (None, Some(_)) => Device::new(Machine::portable_host(options.cpu_codegen)?, None),
        (None, None) => Device::new(Machine::host(options.cpu_codegen)?, None),
    };

    let devices: Vec<Device> = [host].into_iter().chain(gpu).collect();
    for node in graph.node_ids().collect::<Vec<_>>() {
        graph.set_device(node, devices.len() as u32 - 1);
    }
    Ok(devices)
}

impl Device {
    fn new(machine: Machine, budget_bytes: Option<u64>) -> Self {
        let name = match machine.device_kind() {
            DeviceKind::Cpu(_) => "CPU".to_owned(),
            DeviceKind::Cuda { ordinal, .. } => format!("CUDA{ordinal}"),
            DeviceKind::Rocm { ordinal, .. } => format!("ROCm{ordinal}"),
            DeviceKind::Musa { ordinal, .. } => format!("MUSA{ordinal}"),
            DeviceKind::Simulated { .. } => "SIM0".to_owned(),
        };
        Self { name, machine, budget_bytes }
    }
}

fn resolve(spec: &TargetSpec, options: &Options) -> Result<Device> {
    let name = if spec.name == "cuda" { local_card()? } else { spec.name.clone() };
    Ok(Device::new(Machine::parse(&name, options.cpu_codegen)?, spec.budget_bytes))
}

/// The target of this machine's first NVIDIA card.
fn local_card() -> Result<String> {
    match sinter_runtime::cuda_cards() {
        Ok(cards) => Ok(format!("cuda:sm_{}", cards[0].capability)),
        Err(error) => Err(Error::Refused(format!(
            "target `cuda`: {error}; to compile without a card, name its architecture, as in cuda:sm_90"
        ))),
    }
}

//! Turns targets into named devices.

use sinter_codegen::Machine;
use sinter_plan::DeviceKind;

use super::Speed;
use crate::{Error, Options, Result};

const MOST_GPUS: usize = 64;

/// A driver's context, the plan's code, recorded graphs, and the staging of weights at load.
const DRIVER_BYTES: u64 = 768 << 20;

/// The same without the context, which is already outside a GPU's free memory.
const DRIVER_BYTES_OF_FREE_MEMORY: u64 = 384 << 20;

#[derive(Clone, Debug)]
pub struct Device {
    /// `CPU`, `CUDA0` and so on.
    pub name: String,
    pub machine: Machine,
    pub budget_bytes: Option<u64>,
    /// The part of the budget that is left to the driver.
    pub driver_bytes: u64,
    pub speed: Speed,
    /// It is an integrated GPU, whose budget the host draws on too.
    pub shares_host_memory: bool,
    /// Its number among its vendor's GPUs.
    ordinal: u32,
}

/// The host, and then the GPUs that may be used.
pub fn resolve(options: &Options) -> Result<Vec<Device>> {
    let (mut hosts, mut gpus) = (Vec::new(), Vec::<Device>::new());
    for spec in &options.targets {
        let mut device = Device::new(Machine::parse(&spec.name, options.cpu_codegen)?, spec.budget_bytes);
        let vendor = vendor(&device.machine);
        if vendor == "CPU" {
            hosts.push(device);
            continue;
        }
        device.ordinal = gpus.iter().filter(|gpu| gpu.name.starts_with(vendor)).count() as u32;
        device.name = format!("{vendor}{}", device.ordinal);
        if let Some(found) = options.found_gpus.iter().find(|found| found.name == device.name) {
            device.shares_host_memory = found.is_integrated;
            if found.has_free_memory_as_budget && device.budget_bytes.is_some() {
                device.driver_bytes = DRIVER_BYTES_OF_FREE_MEMORY;
            }
        }
        gpus.push(device);
    }
    if hosts.len() > 1 {
        return Err(Error::Refused(format!(
            "a plan has one host, but {} CPU targets were given",
            hosts.len()
        )));
    }
    if gpus.len() > MOST_GPUS {
        return Err(Error::Refused(format!("{} GPUs are more than the {MOST_GPUS} of a plan", gpus.len())));
    }
    if hosts.is_empty() {
        hosts.push(Device::new(Machine::host(options.cpu_codegen)?, None));
    }
    if let DeviceKind::Cpu(processor) = hosts[0].machine.device_kind()
        && hosts[0].machine.name() != "cpu"
    {
        gpus.iter_mut().for_each(|gpu| gpu.machine.simulate_on(&processor));
    }
    let mut devices = [hosts, gpus].concat();

    for (name, bandwidth) in &options.constraints.bandwidths {
        let is_link = name.eq_ignore_ascii_case("link");
        let index = if is_link { None } else { Some(find(&devices, name, "--bandwidth")?) };
        if !(1e8..=1e15).contains(bandwidth) {
            return Err(Error::Refused(format!("the bandwidth of {name} must be from 0.1 to 1000000 GB/s")));
        }
        match index {
            Some(index) => devices[index].speed.bandwidth = *bandwidth,
            None => devices.iter_mut().for_each(|device| device.speed.link = *bandwidth),
        }
    }
    devices.retain(|device| !options.unusable_gpus.contains(&device.name));
    let Some(names) = &options.constraints.gpus else { return Ok(devices) };
    let mut chosen = vec![0];
    for name in names {
        let index = find(&devices, name, "--device")?;
        if !chosen.contains(&index) {
            chosen.push(index);
        }
    }
    Ok(chosen.into_iter().map(|index| devices[index].clone()).collect())
}

/// The index of the device that a flag names. A simulated GPU also answers to its vendor's name.
pub fn find(devices: &[Device], name: &str, flag: &str) -> Result<usize> {
    let by = |name_of: fn(&Device) -> String| {
        devices.iter().position(|device| name_of(device).eq_ignore_ascii_case(name))
    };
    by(|device| device.name.clone()).or_else(|| by(Device::name_in_hardware)).ok_or_else(|| {
        let names: Vec<&str> = devices.iter().map(|device| &*device.name).collect();
        Error::Refused(format!("{flag} names the device `{name}`, but the targets give {}", names.join(", ")))
    })
}

impl Device {
    /// The most bytes that weights, KV caches and scratch may take.
    pub fn room(&self) -> u64 {
        self.budget_bytes.map_or(u64::MAX, |budget| budget.saturating_sub(self.driver_bytes))
    }

    /// What the runtime must find.
    pub fn kind(&self) -> DeviceKind {
        let mut kind = self.machine.device_kind();
        if let DeviceKind::Cuda { ordinal, .. }
        | DeviceKind::Rocm { ordinal, .. }
        | DeviceKind::Musa { ordinal, .. } = &mut kind
        {
            *ordinal = self.ordinal;
        }
        kind
    }

    /// Lets a host that runs no kernels be any processor, unless a target named it.
    pub(super) fn make_portable(&mut self, options: &Options) -> Result<()> {
        if !options.targets.iter().any(|spec| spec.name.starts_with("cpu")) {
            self.machine = Machine::portable_host(options.cpu_codegen)?;
        }
        Ok(())
    }

    /// A budget too small to be a whole GPU is a share of one, and leaves the driver an eighth.
    fn new(machine: Machine, budget_bytes: Option<u64>) -> Self {
        let name = vendor(&machine).to_owned();
        let driven = budget_bytes.filter(|_| name != "CPU" && name != "SIM");
        let driver_bytes = driven.map_or(0, |budget| DRIVER_BYTES.min(budget / 8));
        Self {
            name,
            speed: Speed::of(&machine),
            machine,
            budget_bytes,
            driver_bytes,
            shares_host_memory: false,
            ordinal: 0,
        }
    }

    fn name_in_hardware(&self) -> String {
        let vendors = [("sim:sm_", "CUDA"), ("sim:gfx", "ROCm"), ("sim:mp_", "MUSA")];
        let simulated = vendors.iter().find(|(prefix, _)| self.machine.name().starts_with(prefix));
        simulated.map_or_else(|| self.name.clone(), |(_, vendor)| format!("{vendor}{}", self.ordinal))
    }
}

fn vendor(machine: &Machine) -> &'static str {
    match machine.device_kind() {
        DeviceKind::Cpu(_) => "CPU",
        DeviceKind::Cuda { .. } => "CUDA",
        DeviceKind::Rocm { .. } => "ROCm",
        DeviceKind::Musa { .. } => "MUSA",
        DeviceKind::Simulated { .. } => "SIM",
    }
}

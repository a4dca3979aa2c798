//! Checks every index and range of a manifest, so that readers can use them without checking.
//!
//! It asks that a layout is safe, never that it is the one which today's compiler would choose.

use crate::{
    Blob, Cache, Capacity, Device, DeviceKind, LoadStep, Manifest, PAGE_POSITIONS, Retention, limits,
};

type Checked<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod entry_points;
mod offload;
mod speculation;
mod vision;

impl Manifest {
    /// `blobs` are those of the file.
    pub(crate) fn validate(&self, blobs: &[Blob]) -> Checked {
        require!(self.devices.len() <= limits::DEVICES, "it has more than {} devices", limits::DEVICES);
        self.validate_names()?;
        self.validate_limits()?;
        for name in self.shared_weights().filter_map(|blob| blob.file.as_ref()) {
            let is_plain =
                name.len() <= limits::NAME_BYTES && !name.contains(|c: char| c == '/' || c.is_control());
            require!(is_plain, "the name of its weights' file is too long, or has a folder");
        }
        let weights =
            self.devices.iter().flat_map(|device| &device.weights).filter(|blob| blob.file.is_none());
        let others = self.devices.iter().map(|device| &device.code).chain([&self.text, &self.inspection]);
        for blob in others.flatten().chain(weights) {
            require!(blobs.contains(blob), "the file has no such blob as the one at {}", blob.offset);
        }

        require!(!self.devices.is_empty(), "it has no devices");
        for (index, device) in self.devices.iter().enumerate() {
            let is_cpu = matches!(device.kind, DeviceKind::Cpu(_));
            require!(is_cpu == (index == 0), "the first device, and no other, must be a CPU");
            self.validate_device(device).map_err(|reason| format!("{}: {reason}", device.name))?;
        }

        // Other entry points may read the image encoder's output, and then rely on its place.
        self.validate_vision().map_err(|reason| format!("its image encoder: {reason}"))?;
        self.validate_entry_points()?;
        self.validate_speculation()?;

        if let Some(external) = &self.external {
            require!(external.files.len() <= limits::SHARDS, "it has more than {} shards", limits::SHARDS);
            for file in &external.files {
                let is_plain = file.name.len() <= limits::NAME_BYTES && !file.name.contains(['/', '\0']);
                require!(is_plain, "the name of its GGUF is too long, or has a folder");
            }
            for (index, step) in external.steps.iter().enumerate() {
                self.validate_load_step(step, external.files.len())
                    .map_err(|reason| format!("load step {index}: {reason}"))?;
            }
        }
        Ok(())
    }

    /// Names reach terminals, logs and paths.
    fn validate_names(&self) -> Checked {
        let mut names = vec![&self.producer, &self.model.name, &self.model.architecture];
        for device in &self.devices {
            names.extend([&device.name, &device.target]);
            names.extend(device.kernels.iter().map(|kernel| &kernel.name));
            names.extend(device.caches.iter().map(|cache| &cache.name));
            match &device.kind {
                DeviceKind::Cpu(host) | DeviceKind::Simulated { host, .. } => {
                    names.extend(host.features.iter().chain([&host.architecture]).chain(&host.tuned_for));
                }
                DeviceKind::Rocm { architecture, .. } => names.push(architecture),
                DeviceKind::Cuda { .. } | DeviceKind::Musa { .. } => {}
            }
        }
        for entry_point in &self.entry_points {
            names.push(&entry_point.name);
            names.extend(entry_point.ports().map(|port| &port.name));
        }
        for name in names {
            require!(name.len() <= limits::NAME_BYTES, "a name is over {} bytes long", limits::NAME_BYTES);
            require!(!name.contains(char::is_control), "a name has control characters");
        }
        Ok(())
    }

    fn validate_limits(&self) -> Checked {
        let limits = self.limits;
        let counts = [limits.context, limits.sequences, limits.step_tokens, self.kv_pages, self.max_outputs];
        require!(!counts.contains(&0) && self.model.vocabulary > 0, "a limit or the vocabulary is zero");
        let pages = u64::from(limits.context.div_ceil(PAGE_POSITIONS)) * u64::from(limits.sequences);
        require!(
            pages * u64::from(PAGE_POSITIONS) <= u32::MAX.into(),
            "{} sequences of {} tokens need more than 2^32 KV cache positions",
            limits.sequences,
            limits.context
        );
        require!(
            limits.step_tokens <= limits::STEP_TOKENS,
            "steps of {} tokens are too large",
            limits.step_tokens
        );
        require!(self.kv_pages <= Capacity::of(limits).kv_pages, "its KV pool is larger than all contexts");
        require!(self.step.holds(self.capacity()), "the step layout does not hold the limits");
        Ok(())
    }

    fn validate_device(&self, device: &Device) -> Checked {
        match &device.weights {
            Some(blob) => require!(blob.bytes == device.weights_bytes, "its weights have the wrong size"),
            None => require!(device.weights_bytes == 0 || self.external.is_some(), "it lacks its weights"),
        }
        for cache in &device.caches {
            if let Retention::Ring { window, pages } = cache.retention {
                let needed = u64::from(window) + u64::from(self.limits.step_tokens) - 1;
                require!(
                    window > 0
                        && needed <= u64::from(pages) * u64::from(PAGE_POSITIONS)
                        && pages <= self.limits.context.div_ceil(PAGE_POSITIONS),
                    "the ring of {} has the wrong size",
                    cache.name
                );
            }
        }
        for kernel in &device.kernels {
            require!(kernel.entry < code_bytes(device), "kernel {} starts outside the code", kernel.name);
            require!(kernel.threads > 0, "kernel {} has no threads", kernel.name);
        }
        self.validate_offload(device)?;
        device.self_test.iter().try_for_each(|test| has_kernel(device, test.kernel))
    }

    fn validate_load_step(&self, step: &LoadStep, files: usize) -> Checked {
        let device = self.device(step.device)?;
        has_kernel(device, step.kernel)?;
        require!((step.file as usize) < files, "there is no file {}", step.file);
        require!(device.weights.is_none(), "the weights of {} are embedded", device.name);
        require!(step.weights_offset < device.weights_bytes, "it writes outside the weights");
        require!(
            fits(step.source_offset, step.source_bytes, i64::MAX as u64),
            "its source range is impossible"
        );
        Ok(())
    }

    fn device(&self, index: u32) -> Checked<&Device> {
        self.devices.get(index as usize).ok_or_else(|| format!("there is no device {index}"))
    }
}

fn has_kernel(device: &Device, kernel: u32) -> Checked {
    require!((kernel as usize) < device.kernels.len(), "{} has no kernel {kernel}", device.name);
    Ok(())
}

fn code_bytes(device: &Device) -> u64 {
    device.code.as_ref().map_or(0, |code| code.bytes)
}

fn buffer(device: &Device, index: u32) -> Option<&Cache> {
    device.caches.get(index as usize).filter(|cache| cache.retention == Retention::Buffer)
}

fn fits(offset: u64, bytes: u64, end: u64) -> bool {
    offset.checked_add(bytes).is_some_and(|last| last <= end)
}

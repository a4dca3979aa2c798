//! A toy model whose logits depend on every earlier token, its position and its KV page.
//!
//! A plan's code is a table of jumps to the functions below.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use sinter_plan::simulated::{ALLOCATION_SHIFT, HEADER, Thread};
use sinter_plan::*;
use sinter_runtime::{Engine, Options};
use tempfile::TempDir;

pub const LIMITS: Limits = Limits { context: 200, sequences: 3, step_tokens: 48 };
pub const VOCABULARY: u32 = 50;
/// Its embedding is not a number.
pub const POISONED_TOKEN: u32 = VOCABULARY - 1;
const KERNELS: [&str; 5] = ["embed", "store", "attend", "head", "repack"];

const ROW_BYTES: u64 = 256;
const EMBEDDED: u64 = 0;
const ATTENDED: u64 = 256;
const LOGITS: u64 = 512;
const JUMP_BYTES: u64 = 16;
const GGUF_HEADER: &[u8] = b"GGUF and so on..";

/// The logits after these tokens.
pub fn expected(tokens: &[u32]) -> Vec<f32> {
    let attended: f32 = tokens.iter().zip(1..).map(|(&id, place)| embedding(id) * place as f32).sum();
    (0..VOCABULARY).map(|id| attended + id as f32).collect()
}

pub fn tokens(count: u32, seed: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index + seed * (index + 3)) % POISONED_TOKEN).collect()
}

fn embedding(id: u32) -> f32 {
    if id == POISONED_TOKEN { f32::NAN } else { (id * 7 % 53) as f32 }
}

pub struct Toy {
    /// The devices of the embedding, the attention and the head.
    pub placement: [u32; 3],
    pub gpu: DeviceKind,
    /// Keep the weights in a GGUF of two shards.
    pub external: bool,
    pub edit: fn(&mut Manifest),
    /// Further kinds of GPU that a fat plan has code for, in place of its first GPU.
    pub fallbacks: Vec<DeviceKind>,
}

pub struct Written {
    pub folder: TempDir,
    pub path: PathBuf,
}

impl Written {
    pub fn load(&self, options: &Options) -> sinter_runtime::Result<Engine> {
        Engine::load(&PlanFile::open(&self.path).unwrap(), options)
    }

    pub fn engine(&self, threads: u32) -> Engine {
        self.load(&Options { threads: Some(threads), ..Options::default() }).unwrap()
    }

    pub fn refusal(&self, options: &Options) -> String {
        self.load(options).err().expect("the plan loaded").to_string()
    }
}

impl Toy {
    pub fn on(placement: [u32; 3]) -> Self {
        let gpu = DeviceKind::Simulated { host: host_code(), subgroup: 32 };
        Self { placement, gpu, external: false, edit: |_| {}, fallbacks: Vec::new() }
    }

    pub fn write(&self) -> Written {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("toy.plan");
        let mut writer = PlanWriter::create(&path).unwrap();
        let devices =
            (0..=*self.placement.iter().max().unwrap()).map(|index| self.device(index, &mut writer));
        let programs = vec![self.program(1, 0..4, 4..4), self.program(LIMITS.step_tokens, 0..3, 3..4)];
        let mut manifest = Manifest {
            producer: "test".into(),
            model: Model {
                name: "toy".into(),
                architecture: "toy".into(),
                vocabulary: VOCABULARY,
                trained_context: LIMITS.context,
                bytes_read_per_token: 4,
                operations_per_token: 2,
            },
            limits: LIMITS,
            kv_pages: Capacity::of(LIMITS).kv_pages,
            max_outputs: LIMITS.sequences,
            step: StepLayout::new(Capacity::of(LIMITS)),
            devices: devices.collect(),
            entry_points: vec![EntryPoint::of_model(sinter_plan::LOGITS, VOCABULARY, programs)],
            speculation: None,
            embedding: None,
            vision: None,
            external: self.external.then(|| self.write_gguf(folder.path())),
            text: None,
            inspection: None,
        };
        (self.edit)(&mut manifest);
        let fallback = |kind: &DeviceKind| {
            let mut manifest = manifest.clone();
            manifest.devices[1].kind = kind.clone();
            manifest
        };
        writer
            .finish_with_fallbacks(&manifest, &Vec::from_iter(self.fallbacks.iter().map(fallback)))
            .unwrap();
        Written { folder, path }
    }

    fn device(&self, index: u32, writer: &mut PlanWriter) -> Device {
        let kind = if index == 0 { DeviceKind::Cpu(host_code()) } else { self.gpu.clone() };
        let code = match kind {
            DeviceKind::Cpu(_) => {
                jumps(HOST_KERNELS.map(|f| f as usize).into_iter().chain(PROGRAMS.map(|f| f as usize)))
            }
            DeviceKind::Simulated { .. } => jumps(SIMULATED_KERNELS.map(|f| f as usize)),
            DeviceKind::Cuda { .. } | DeviceKind::Rocm { .. } | DeviceKind::Musa { .. } => {
                let lines =
                    KERNELS.iter().zip(HOST_KERNELS).map(|(name, f)| format!("{name} {}\n", f as usize));
                // The toy's code for mp_21 is what an SDK has yet to finish.
                let magic =
                    if matches!(kind, DeviceKind::Musa { capability: 22, .. }) { "\x7fELF" } else { "" };
                format!("{magic}{}\0", lines.collect::<String>()).into_bytes()
            }
        };
        let kernels = (1..).zip(KERNELS).map(|(place, name)| Kernel {
            name: name.into(),
            entry: place * JUMP_BYTES,
            threads: 1,
            local_bytes: if name == "attend" { 100_000 } else { 0 },
            starts_early: name != "store",
            work: Default::default(),
        });
        let weights: Vec<u8> = (0..VOCABULARY).flat_map(|id| embedding(id).to_le_bytes()).collect();
        let has_weights = index == self.placement[0];
        Device {
            name: if index == 0 { "CPU".into() } else { format!("GPU{}", index - 1) },
            target: "toy".into(),
            kind,
            code: Some(writer.blob(&code).unwrap()),
            kernels: kernels.collect(),
            weights_bytes: if has_weights { weights.len() as u64 } else { 0 },
            weights: (has_weights && !self.external).then(|| writer.blob(&weights).unwrap()),
            scratch_bytes: LOGITS + u64::from(LIMITS.sequences) * ROW_BYTES,
            counters_bytes: 0,
            self_test: None,
            offload: None,
            caches: vec![Cache {
                only_drafts: false,
                name: "values".into(),
                page_bytes: 4 * u64::from(PAGE_POSITIONS),
                retention: Default::default(),
            }],
        }
    }

    fn program(&self, max_tokens: u32, body: std::ops::Range<u32>, head: std::ops::Range<u32>) -> Program {
        let [embedding, attention, device] = self.placement;
        let command = |kernel: u32| match [embedding, attention, attention, device][kernel as usize] {
            0 => Command::Host { entry: u64::from(6 + kernel) * JUMP_BYTES, launches: vec![kernel] },
            device => Command::Launch { device, launch: launch(kernel) },
        };
        let copy_after = |kernel| {
            let (from, to, offset) = match kernel {
                0 => (embedding, attention, EMBEDDED),
                2 => (attention, device, ATTENDED),
                _ => return None,
            };
            let rows = RowCount::Tokens;
            (from != to).then_some(Command::Copy {
                from,
                from_offset: offset,
                to,
                to_offset: offset,
                rows,
                row_bytes: 4,
            })
        };
        let commands = |kernels: std::ops::Range<u32>| -> Vec<_> {
            if self.placement == [0; 3] && kernels == (0..3) {
                return vec![Command::Host { entry: 10 * JUMP_BYTES, launches: kernels.collect() }];
            }
            kernels.flat_map(|kernel| [command(kernel)].into_iter().chain(copy_after(kernel))).collect()
        };
        let logits = Location::in_scratch(device, LOGITS, ROW_BYTES);
        Program::with_logits(max_tokens, commands(body), commands(head), logits)
    }

    /// Each shard holds half of the embeddings, negated.
    fn write_gguf(&self, folder: &Path) -> ExternalWeights {
        let half = VOCABULARY / 2;
        let shard = |file: u32| {
            let name = format!("toy-{:05}-of-00002.gguf", file + 1);
            let header = [GGUF_HEADER, &[file as u8]].concat();
            let values = (file * half..(file + 1) * half).flat_map(|id| (-embedding(id)).to_le_bytes());
            std::fs::write(folder.join(&name), header.iter().copied().chain(values).collect::<Vec<_>>())
                .unwrap();
            let (header_bytes, bytes) = (header.len() as u64, 4 * u64::from(half));
            let step = LoadStep {
                device: self.placement[0],
                kernel: 4,
                blocks: half,
                file,
                source_offset: header_bytes,
                source_bytes: bytes,
                weights_offset: u64::from(file) * bytes,
            };
            (ExternalFile { name, header_bytes, header_hash: blake3::hash(&header).to_string() }, step)
        };
        let (files, steps) = (0..2).map(shard).unzip();
        ExternalWeights { files, steps }
    }
}

fn host_code() -> HostCode {
    HostCode { architecture: std::env::consts::ARCH.into(), features: Vec::new(), tuned_for: None }
}

/// A header, and then a jump to each address.
fn jumps(addresses: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let mut code = [HEADER, [0; 8]].concat();
    for address in addresses.into_iter().map(usize::to_le_bytes) {
        code.extend(match std::env::consts::ARCH {
            // jmp [rip + 2]
            "x86_64" => [0xff, 0x25, 2, 0, 0, 0, 0, 0],
            // ldr x16, 8; br x16
            "aarch64" => [0x50, 0, 0, 0x58, 0, 2, 0x1f, 0xd6],
            other => panic!("no jump is written for {other}"),
        });
        code.extend(address);
    }
    code
}

fn grid(kernel: u32) -> Grid {
    if kernel == 3 {
        Grid::tiled(VOCABULARY, RowCount::Outputs, 1)
    } else {
        Grid::tiled(1, RowCount::Tokens, 1)
    }
}

const ARGUMENTS: [Region; 4] = [Region::Weights, Region::Scratch, Region::Step, Region::Cache(0)];

fn launch(kernel: u32) -> Launch {
    Launch {
        kernel,
        grid: grid(kernel),
        arguments: ARGUMENTS.map(|region| Address { region, offset: 0 }).into(),
    }
}

const HOST_KERNELS: [abi::Kernel; 5] = [kernel::<0>, kernel::<1>, kernel::<2>, kernel::<3>, repack];
const PROGRAMS: [abi::Program; 5] =
    [program::<0, 1>, program::<1, 2>, program::<2, 3>, program::<3, 4>, program::<0, 3>];
const SIMULATED_KERNELS: [simulated::Kernel; 5] =
    [simulate::<0>, simulate::<1>, simulate::<2>, simulate::<3>, simulate::<4>];

unsafe extern "C" fn kernel<const KERNEL: u32>(
    arguments: *const *mut u8,
    _: *mut u8,
    x: u32,
    y: u32,
    _: u32,
) {
    let layout = StepLayout::new(Capacity::of(LIMITS));
    // SAFETY: the engine passes `ARGUMENTS`, with a step that it has checked.
    unsafe {
        let [weights, scratch, step, cache] = arguments.cast::<[*mut f32; 4]>().read();
        let word = |field: u32, index: u32| step.cast::<u32>().add((field + index) as usize).read();
        let value = |offset: u64, index: u32| scratch.add(offset as usize / 4 + index as usize);
        match KERNEL {
            0 => *value(EMBEDDED, y) = *weights.add(word(layout.ids, y) as usize),
            1 => *cache.add(word(layout.slots, y) as usize) = *value(EMBEDDED, y),
            2 => {
                let span = word(layout.token_spans, y);
                let (first, count) = (word(layout.spans, 2 * span), word(layout.spans, 2 * span + 1));
                assert!((first..first + count).contains(&y));
                let term = |position: u32| {
                    let page = word(
                        layout.page_tables,
                        span * layout.pages_per_sequence + position / PAGE_POSITIONS,
                    );
                    *cache.add((page * PAGE_POSITIONS + position % PAGE_POSITIONS) as usize)
                        * (position + 1) as f32
                };
                *value(ATTENDED, y) = (0..=word(layout.positions, y)).map(term).sum();
            }
            _ => {
                *value(LOGITS + u64::from(y) * ROW_BYTES, x) =
                    *value(ATTENDED, word(layout.outputs, y)) + x as f32
            }
        }
    }
}

unsafe extern "C" fn repack(arguments: *const *mut u8, _: *mut u8, x: u32, _: u32, _: u32) {
    // SAFETY: the engine passes a load step's source and destination, with a value for each block.
    unsafe {
        let [source, destination] = arguments.cast::<[*mut f32; 2]>().read();
        *destination.add(x as usize) = -*source.add(x as usize);
    }
}

unsafe extern "C" fn simulate<const KERNEL: usize>(thread: *const Thread) {
    // SAFETY: the simulator passes a live thread, with an allocation for every address.
    unsafe {
        let block = &*(*thread).block;
        let arguments = block.arguments.cast::<[u64; 4]>().read().map(|address| {
            address
                .wrapping_add((*block.allocations.add((address >> ALLOCATION_SHIFT) as usize)).device_to_host)
                as *mut u8
        });
        HOST_KERNELS[KERNEL](arguments.as_ptr(), block.local, block.x, block.y, 1);
    }
}

/// Runs kernels `FIRST..END` as [`abi`] describes. The last worker of a pool of [`SLUGGISH_THREADS`]
/// stops after the first launch until [`SLUGGARD`] is `RELEASED`.
unsafe extern "C" fn program<const FIRST: u32, const END: u32>(pointer: *const abi::Worker) {
    // SAFETY: the engine passes a worker with counters for these launches.
    unsafe {
        let worker = &*pointer;
        let arguments = ARGUMENTS.map(|region| *worker.regions.add(region.index()));
        for (launch, kernel) in (FIRST..END).enumerate() {
            let [tokens, outputs, spans] = arguments[2].cast::<[u32; 3]>().read();
            let across = grid(kernel).x;
            let blocks = across * grid(kernel).y(StepCounts { tokens, outputs, spans });
            let finished = &*worker.finished.add(launch * abi::FINISHED_STRIDE);
            for owner in (0..worker.threads).map(|turn| (worker.index + turn) % worker.threads) {
                let claims = &*worker.claims.add((owner * worker.claims_stride) as usize + launch);
                let claim = || blocks * owner / worker.threads + claims.fetch_add(1, Ordering::Relaxed);
                for block in std::iter::repeat_with(claim)
                    .take_while(|&block| block < blocks * (owner + 1) / worker.threads)
                {
                    HOST_KERNELS[kernel as usize](
                        arguments.as_ptr(),
                        worker.local,
                        block % across,
                        block / across,
                        1,
                    );
                    finished.fetch_add(1, Ordering::Release);
                }
            }
            (worker.wait)(pointer, finished, blocks);
            if (worker.threads, worker.index, launch, END - FIRST)
                == (SLUGGISH_THREADS, SLUGGISH_THREADS - 1, 0, 3)
            {
                dawdle();
            }
        }
    }
}

pub const SLUGGISH_THREADS: u32 = 5;
pub static SLUGGARD: AtomicU32 = AtomicU32::new(0);
pub const CAUGHT: u32 = 1;
pub const RELEASED: u32 = 2;

fn dawdle() {
    SLUGGARD.fetch_max(CAUGHT, Ordering::SeqCst);
    while SLUGGARD.load(Ordering::SeqCst) != RELEASED {
        std::thread::yield_now();
    }
}

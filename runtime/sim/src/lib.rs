//! A simulated GPU that checks the kernels it runs.
//!
//! It runs the host code that the compiler makes for a `sim:` target; [`sinter_plan::simulated`] is
//! the interface between the two. The threads of a block are fibers on one core, and blocks run in
//! parallel. Every call has finished when it returns.
//!
//! This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod block;
mod error;
mod fiber;
mod halves;
mod host;
mod local;
mod memory;
mod state;
mod tiles;
mod wmma;

use std::sync::atomic::{AtomicU64, Ordering};

use rayon::iter::{IntoParallelRefMutIterator, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};
use sinter_plan::simulated::{HEADER, Kernel, MAX_ARGUMENTS};

use block::{Job, Processor};
pub use error::{Error, Fault, Problem};
use memory::Memory;

/// The byte that fills memory which nothing has written. It makes a NaN in every float format.
pub const POISON: u8 = 0xff;

const MAX_THREADS: u32 = 1024;
const MAX_LOCAL_BYTES: u32 = 1 << 20;

/// Each processor keeps a stack for every thread of a block, and the system limits mappings.
const MAX_PROCESSORS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Threads in a subgroup: 32 or 64.
    pub subgroup: u32,
    /// Also reports races in local memory and reads of bytes that nothing wrote. Slower.
    pub strict: bool,
}

/// One simulated GPU. Its addresses mean nothing to the host or to another device.
pub struct Device {
    options: Options,
    memory: Memory,
    processors: Vec<Processor>,
    /// A thread for each processor.
    pool: ThreadPool,
}

/// Code that a [`Device`] has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Module {
    address: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub module: Module,
    /// The kernel's offset in the module's code.
    pub entry: u64,
    /// Blocks across and down. Either may be zero.
    pub grid: [u32; 2],
    pub threads: u32,
    pub local_bytes: u32,
    /// Device addresses.
    pub arguments: &'a [u64],
}

impl Device {
    pub fn new(options: Options) -> Result<Self, Error> {
        if !matches!(options.subgroup, 32 | 64) {
            return Err(Error::Subgroup(options.subgroup));
        }
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
        let processors: Vec<_> = (0..cores.min(MAX_PROCESSORS)).map(|_| Processor::default()).collect();
        let pool = ThreadPoolBuilder::new().num_threads(processors.len());
        let pool = pool.thread_name(|index| format!("sinter-sim-{index}")).build().map_err(Error::Threads)?;
        Ok(Self { options, memory: Memory::new()?, processors, pool })
    }

    /// The device address of new memory, full of [`POISON`] and aligned to a page.
    pub fn allocate(&mut self, bytes: u64) -> Result<u64, Error> {
        self.memory.allocate(bytes)
    }

    /// Takes an address that [`Self::allocate`] gave. Dropping the device frees the rest.
    pub fn free(&mut self, address: u64) -> Result<(), Error> {
        self.memory.free(address)
    }

    pub fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        self.memory.bytes_mut(address, bytes.len() as u64)?.copy_from_slice(bytes);
        Ok(())
    }

    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        bytes.copy_from_slice(self.memory.bytes(address, bytes.len() as u64)?);
        Ok(())
    }

    pub fn zero(&mut self, address: u64, bytes: u64) -> Result<(), Error> {
        self.memory.bytes_mut(address, bytes)?.fill(0);
        Ok(())
    }

    /// Copies code into executable memory.
    pub fn load(&mut self, code: &[u8]) -> Result<Module, Error> {
        if !code.starts_with(&HEADER) {
            return Err(Error::ForeignCode);
        }
        Ok(Module { address: self.memory.load_code(code)? })
    }

    /// Runs a kernel to its end. If blocks fault, the error is the [`Fault`] of the first of them.
    ///
    /// # Safety
    ///
    /// The module is the compiler's simulated code for features that this processor has, and
    /// `entry` is the entry of one of its kernels. Whatever that kernel does is checked.
    pub unsafe fn launch(&mut self, launch: &Launch) -> Result<(), Error> {
        let Launch { module, entry, grid, threads, local_bytes, arguments } = *launch;
        if !(1..=MAX_THREADS).contains(&threads)
            || local_bytes > MAX_LOCAL_BYTES
            || arguments.len() > MAX_ARGUMENTS
        {
            return Err(Error::LaunchLimits { threads, local_bytes, arguments: arguments.len() });
        }
        let entry = module.address.saturating_add(entry);
        let code = self.memory.bytes(entry, 1)?.as_ptr();
        let job = Job {
            // SAFETY: the caller promises that this is the entry of a kernel.
            kernel: unsafe { std::mem::transmute::<*const u8, Kernel>(code) },
            code_to_device: entry.wrapping_sub(code as u64),
            // An argument that is missing is null, and so faults where it is used.
            arguments: std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0)),
            threads,
            local_bytes,
            options: self.options,
            memory: &self.memory,
        };
        run_grid(&self.pool, &mut self.processors, &job, grid)
    }
}

fn run_grid(
    pool: &ThreadPool,
    processors: &mut [Processor],
    job: &Job,
    [across, down]: [u32; 2],
) -> Result<(), Error> {
    let blocks = u64::from(across) * u64::from(down);
    let next = AtomicU64::new(0);
    // Blocks are claimed in order and always finish, so the first faulty one is always found.
    let work = |processor: &mut Processor| loop {
        let block = next.fetch_add(1, Ordering::Relaxed);
        if block >= blocks {
            return None;
        }
        let place = [block % u64::from(across), block / u64::from(across)].map(|index| index as u32);
        if let Err(error) = processor.run(job, place) {
            next.store(blocks, Ordering::Relaxed);
            return Some((block, error));
        }
    };
    let busy = blocks.min(processors.len() as u64) as usize;
    let first_failure = match &mut processors[..busy] {
        [] => None,
        [only] => work(only),
        several => pool.install(|| several.par_iter_mut().filter_map(work).min_by_key(|(block, _)| *block)),
    };
    first_failure.map_or(Ok(()), |(_, error)| Err(error))
}

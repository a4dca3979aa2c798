//! Moves the rows of an entry point's inputs and outputs between the caller and their device.

use std::ops::Range;

use sinter_plan::{Address, Capacity, Location, Program, RowCount};

use crate::machine::Machine;
use crate::{InputError, Result};

/// A port that the caller writes or reads.
pub(crate) struct Port {
    pub name: String,
    pub is_input: bool,
    pub rows: RowCount,
    pub columns: usize,
    /// One for each program of its entry point.
    locations: Vec<Location>,
    /// The most that any program holds.
    bytes: u64,
    /// Pinned memory of that size through which its rows pass, if any of them lie on a GPU.
    staging: *mut u8,
    /// The step in which it was last written.
    written_in: Option<u64>,
}

// SAFETY: the pointer is to memory that the machine owns, and is used only while that is borrowed.
unsafe impl Send for Port {}
// SAFETY: as above.
unsafe impl Sync for Port {}

/// Rows of an output, lent from the engine's own memory.
#[derive(Clone, Copy)]
pub struct Rows<'engine> {
    words: &'engine [u32],
    stride: usize,
    columns: usize,
    were_downloaded: bool,
}

impl Port {
    /// The ports of an entry point that neither the batch nor another entry point fills.
    pub fn all_of(
        entry_point: &sinter_plan::EntryPoint,
        capacity: Capacity,
        machine: &mut Machine,
    ) -> Result<Vec<Self>> {
        let is_open = |port: &&sinter_plan::Port| port.source.is_none();
        let load = |port: &sinter_plan::Port| {
            let location = |program: &Program| program.ports[&port.name];
            let bytes = |program: &Program| {
                u64::from(port.rows.of(capacity.largest_step(program.max_tokens)))
                    * location(program).row_bytes
            };
            let locations: Vec<_> = entry_point.programs.iter().map(location).collect();
            let bytes = entry_point.programs.iter().map(bytes).max().unwrap_or(0);
            let is_on_gpu = locations.iter().any(|location| location.device > 0);
            Ok(Self {
                name: port.name.clone(),
                is_input: entry_point.inputs.contains(port),
                rows: port.rows,
                columns: port.columns as usize,
                locations,
                bytes,
                staging: if is_on_gpu {
                    machine.gpus[0].allocate_pinned(bytes)?
                } else {
                    std::ptr::null_mut()
                },
                written_in: None,
            })
        };
        entry_point.ports().filter(is_open).map(load).collect()
    }

    /// Queues a copy of `words` to the start of an input. `step` is the number of the current step.
    pub fn write(&mut self, words: &[u32], step: u64, machine: &mut Machine) -> Result<()> {
        let (location, bytes) = (self.locations[0], size_of_val(words) as u64);
        if bytes > self.bytes {
            return Err(
                InputError::Port(format!("{} holds {} bytes, not {bytes}", self.name, self.bytes)).into()
            );
        }
        if self.written_in.replace(step) == Some(step) {
            machine.wait()?;
        }
        let to = self.host_address(location, machine);
        // SAFETY: the port holds that many bytes. Host code runs only inside a call, each step begins with
        // idle GPUs, and any earlier upload from this buffer in this step has just been awaited.
        unsafe { to.cast::<u32>().copy_from_nonoverlapping(words.as_ptr(), words.len()) };
        if location.device > 0 && bytes > 0 {
            machine.is_busy = true;
            let address = Address { region: location.region, offset: location.offset };
            // SAFETY: the buffer is pinned, and is not written again before the GPUs are idle.
            unsafe { machine.gpus[location.device as usize - 1].queue_upload(address, to, bytes) }?;
        }
        Ok(())
    }

    /// Waits for all queued work, and brings rows of an output to the host. The program must hold them.
    pub fn fetch(&self, program: usize, rows: Range<usize>, machine: &mut Machine) -> Result<()> {
        let location = self.locations[program];
        if location.device > 0 && !rows.is_empty() {
            let skipped = rows.start as u64 * location.row_bytes;
            let from = Address { region: location.region, offset: location.offset + skipped };
            let to = self.staging.wrapping_add(skipped as usize);
            let gpu = &mut machine.gpus[location.device as usize - 1];
            machine.is_busy = true;
            // SAFETY: the buffer is pinned and holds the rows, and nothing borrows it while `machine` is.
            unsafe { gpu.queue_download(to, from, rows.len() as u64 * location.row_bytes) }?;
        }
        machine.wait()
    }

    /// Rows that have been [fetched](Self::fetch).
    pub fn fetched<'a>(&self, program: usize, rows: Range<usize>, machine: &'a Machine) -> Rows<'a> {
        let location = self.locations[program];
        let stride = location.row_bytes as usize / size_of::<u32>();
        let start = self.host_address(location, machine).cast::<u32>().wrapping_add(rows.start * stride);
        // SAFETY: the manifest was checked to hold aligned rows for the largest step, and no device writes
        // them again before the machine is borrowed mutably.
        let words = unsafe { std::slice::from_raw_parts(start, rows.len() * stride) };
        Rows { words, stride, columns: self.columns, were_downloaded: location.device > 0 }
    }

    fn host_address(&self, location: Location, machine: &Machine) -> *mut u8 {
        match location.device {
            0 => machine.host.region(location.region).wrapping_add(location.offset as usize),
            _ => self.staging,
        }
    }
}

impl<'engine> Rows<'engine> {
    /// `row` counts from the first that was read. Panics past the last.
    pub fn words(&self, row: usize) -> &'engine [u32] {
        &self.words[row * self.stride..][..self.columns]
    }

    pub fn floats(&self, row: usize) -> &'engine [f32] {
        let words = self.words(row);
        // SAFETY: the two types have one size and alignment, and all bits are valid in both.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), words.len()) }
    }

    /// Whether a row of logits is sound. Reading a whole downloaded row would add several percent to a
    /// GPU's step. A value that is not finite in any layer reaches every logit, so a few runs find it.
    pub fn is_finite(&self, row: usize) -> bool {
        const RUNS: usize = 16;
        const RUN_VALUES: usize = 64;
        let words = self.words(row);
        if !self.were_downloaded {
            return all_finite(words);
        }
        words.chunks(words.len().div_ceil(RUNS)).all(|part| all_finite(&part[..part.len().min(RUN_VALUES)]))
    }
}

/// Has no early exit, so that it vectorizes.
fn all_finite(floats: &[u32]) -> bool {
    const EXPONENT: u32 = 0x7f80_0000;
    const EXPONENT_UNIT: u32 = 0x0080_0000;
    // Only an exponent of all ones carries into the sign bit.
    floats.iter().fold(0, |seen, bits| seen | ((bits & EXPONENT) + EXPONENT_UNIT)) >> 31 == 0
}

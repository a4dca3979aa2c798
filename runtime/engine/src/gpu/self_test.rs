//! A GPU's part in the self-tests. Each has memory of its own, and leaves the regions untouched.

use sinter_plan::SelfTest;

use super::Gpu;
use crate::Result;

impl Gpu {
    /// The words that the kernel writes.
    pub fn run_self_test(&mut self, test: &SelfTest) -> Result<Vec<u32>> {
        let words = self.run_known_answer(test, false)?;
        let is_doubtful = self.driver.graphs().is_some_and(|graphs| graphs.needs_test());
        if is_doubtful && !self.run_known_answer(test, true).is_ok_and(|replayed| replayed == words) {
            self.synchronize()?;
            self.driver.graphs().into_iter().for_each(|graphs| graphs.give_up());
        }
        Ok(words)
    }

    pub fn has_graphs(&mut self) -> bool {
        self.driver.graphs().is_some()
    }

    fn run_known_answer(&mut self, test: &SelfTest, as_graph: bool) -> Result<Vec<u32>> {
        let mut contents: Vec<u8> = test.input.iter().flat_map(|word| word.to_le_bytes()).collect();
        let output_offset = contents.len().next_multiple_of(256);
        contents.resize(output_offset + 4 * test.expected.len(), 0);
        self.with_pinned(&mut contents, |gpu, buffer| {
            let start = gpu.call(|driver| driver.allocate(&[buffer.len() as u64]))?[0];
            let arguments = [start, start + output_offset as u64];
            let done = match as_graph {
                true => gpu.replay_round_trip(buffer, test.kernel, arguments),
                false => gpu.queue_round_trip(buffer, test.kernel, arguments),
            };
            done.and(gpu.synchronize())?;
            gpu.call(|driver| driver.free(start))
        })?;
        Ok(contents[output_offset..].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// Copies `from` to `to` by way of this GPU's memory. Both are pinned, and of one length.
    pub fn pass_through(&mut self, from: &[u8], to: &mut [u8]) -> Result<()> {
        let bytes = from.len().min(to.len()) as u64;
        let start = self.call(|driver| driver.allocate(&[bytes]))?[0];
        // SAFETY: both slices stay borrowed until the queue is idle.
        let queued = self.call(|driver| unsafe {
            driver.upload(start, from.as_ptr(), bytes)?;
            driver.download(to.as_mut_ptr(), start, bytes)
        });
        queued.and(self.synchronize())?;
        self.call(|driver| driver.free(start))
    }

    /// Lets `work` change a pinned copy of `contents`, and takes the result back.
    pub fn with_pinned(
        &mut self,
        contents: &mut [u8],
        work: impl FnOnce(&mut Self, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let start = self.allocate_pinned(contents.len().max(1) as u64)?;
        // SAFETY: the memory is new, zeroed and long enough.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, contents.len()) };
        buffer.copy_from_slice(contents);
        work(self, buffer).and(self.synchronize())?;
        contents.copy_from_slice(buffer);
        // SAFETY: the queue is idle, and the slice is not used again.
        self.call(|driver| unsafe { driver.free_pinned(start) })
    }

    /// Uploads a pinned buffer to a kernel's first argument, runs that, and downloads the buffer again.
    /// The caller keeps the buffer until the queue is idle.
    fn queue_round_trip(&mut self, buffer: &mut [u8], kernel: u32, arguments: [u64; 2]) -> Result<()> {
        let (host, bytes) = (buffer.as_mut_ptr(), buffer.len() as u64);
        // SAFETY: the buffer is pinned, and the caller keeps it.
        self.call(|driver| unsafe { driver.upload(arguments[0], host, bytes) })?;
        self.launch(kernel, [1, 1], &arguments, false)?;
        // SAFETY: as above.
        self.call(|driver| unsafe { driver.download(host, arguments[0], bytes) })
    }

    /// The same as a graph. The buffer is blank meanwhile, so only work that waits for the replay sees the input.
    fn replay_round_trip(&mut self, buffer: &mut [u8], kernel: u32, arguments: [u64; 2]) -> Result<()> {
        let input = buffer.to_vec();
        buffer.fill(0);
        self.call_graphs(|graphs| graphs.begin())?;
        let queued = self.queue_round_trip(buffer, kernel, arguments);
        let graph = queued.and(self.call_graphs(|graphs| graphs.end()))?;
        self.synchronize()?;
        buffer.copy_from_slice(&input);
        self.call_graphs(|graphs| graphs.replay(graph))?;
        self.call_graphs(|graphs| graphs.destroy(graph))
    }
}

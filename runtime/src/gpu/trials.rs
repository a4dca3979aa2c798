//! A GPU's part in the self-tests. Each has memory of its own, and leaves the regions untouched.

use sinter_plan::SelfTest;

use super::Gpu;
use crate::Result;

impl Gpu {
    /// The words that the kernel writes.
    pub fn run_self_test(&mut self, test: &SelfTest) -> Result<Vec<u32>> {
        let mut output = vec![0u32; test.expected.len()];
        let (input_bytes, output_bytes) = (4 * test.input.len() as u64, 4 * output.len() as u64);
        let output_offset = input_bytes.next_multiple_of(256);
        let start = self.call(|driver| driver.allocate(&[output_offset + output_bytes]))?[0];
        let queue = |gpu: &mut Self, output: &mut [u32]| {
            // SAFETY: the input outlives the wait below.
            gpu.call(|driver| unsafe { driver.upload(start, test.input.as_ptr().cast(), input_bytes) })?;
            gpu.launch(test.kernel, [1, 1], &[start, start + output_offset], false)?;
            // SAFETY: the output is not used before the wait below.
            gpu.call(|driver| unsafe {
                driver.download(output.as_mut_ptr().cast(), start + output_offset, output_bytes)
            })
        };
        queue(self, &mut output).and(self.synchronize())?;
        self.call(|driver| driver.free(start))?;
        Ok(output)
    }

    /// Copies between two host buffers of one length by way of this GPU's memory.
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
}

//! Bit arrangements that several GGUF formats share. Each gives the place of `(entry, bit)`.

/// Runs of `BYTES` bytes hold `BYTES` entries in their lowest `BITS` bits, the next `BYTES` entries
/// above those, and so on until the bytes are full.
pub fn stacked<const BITS: u32, const BYTES: u32>(entry: u32, bit: u32) -> u32 {
    let per_run = BYTES * 8 / BITS;
    let byte = entry / per_run * BYTES + entry % BYTES;
    8 * byte + entry % per_run / BYTES * BITS + bit
}

/// One entry every `STRIDE` bits, the first at bit `FIRST`.
pub fn strided<const FIRST: u32, const STRIDE: u32>(entry: u32, bit: u32) -> u32 {
    FIRST + entry * STRIDE + bit
}

/// Eight 6-bit scales (`KIND` 0) and eight minimums (`KIND` 1) in 12 bytes. The first four of each
/// have a byte to themselves, whose top bits belong to the last four.
pub fn six_bit_pairs<const KIND: u32>(entry: u32, bit: u32) -> u32 {
    match (entry, bit) {
        (0..4, _) => 8 * (4 * KIND + entry) + bit,
        (_, 0..4) => 8 * (4 + entry) + 4 * KIND + bit,
        _ => 8 * (4 * KIND + entry - 4) + 2 + bit,
    }
}

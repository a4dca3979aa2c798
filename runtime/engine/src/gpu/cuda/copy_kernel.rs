//! Small copies between pinned and device memory, made by a kernel.
//!
//! A copy engine and the processors hand work to each other far more slowly than one kernel follows
//! another, and a layer whose experts are on the host has three copies of a few kilobytes.

/// The driver assembles it for any GPU that Sinter compiles for. Each thread moves one word.
pub(super) const PTX: &[u8] = b"
.version 6.3
.target sm_61
.address_size 64
.visible .entry sinter_copy(.param .u64 to, .param .u64 from, .param .u64 bytes)
{
    .reg .u64 %to, %from, %bytes, %offset;
    .reg .u32 %block, %index, %threads, %word;
    .reg .pred %past;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    ld.param.u64 %bytes, [bytes];
    mov.u32 %block, %ctaid.x;
    mov.u32 %index, %tid.x;
    mov.u32 %threads, %ntid.x;
    mad.lo.u32 %index, %block, %threads, %index;
    mul.wide.u32 %offset, %index, 4;
    setp.ge.u64 %past, %offset, %bytes;
    @%past ret;
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.volatile.global.u32 %word, [%from];
    st.volatile.global.u32 [%to], %word;
    ret;
}
";

pub(super) const NAME: &str = "sinter_copy";
pub(super) const THREADS: u32 = 256;
/// It holds a row of the widest models. The engines' latency matters little beside a longer copy.
const MOST_BYTES: u64 = 64 << 10;

/// The blocks for a copy, unless it is one for the copy engines.
pub(super) fn blocks(to: u64, from: u64, bytes: u64) -> Option<u32> {
    let suits = (1..=MOST_BYTES).contains(&bytes) && (to | from | bytes).is_multiple_of(4);
    suits.then(|| (bytes as u32 / 4).div_ceil(THREADS))
}

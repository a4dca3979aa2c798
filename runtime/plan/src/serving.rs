//! What the server takes beside a plan. The compiler's report counts on these, and the server keeps to them.

/// Copies of sliding or recurrent state for each sequence, unless the operator asks for another number.
pub const CHECKPOINTS_PER_SEQUENCE: u32 = 3;
/// For bodies, queued prompts and unsent replies.
pub const HELD_REQUEST_BYTES: usize = 64 << 20;
/// For the requests that are being parsed, rendered and tokenized.
pub const PREPARING_REQUEST_BYTES: usize = 160 << 20;

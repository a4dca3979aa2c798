//! The host memory that `sinter-run serve` takes beside a plan's own.
//!
//! The compiler's report states it, the server checks for it at load, and then keeps to it.

use crate::{Capacity, Limits};

/// Copies of sliding or recurrent state for each sequence, unless the operator asks for another number.
pub const CHECKPOINTS_PER_SEQUENCE: u32 = 3;
/// For all of a plan's checkpoints, unless the operator asks for their number. llama-server's prompt cache has as much.
pub const CHECKPOINT_BUDGET_BYTES: u64 = 8 << 30;
/// Sequences that may wait for a slot, unless the operator asks for another number.
pub const QUEUED_SEQUENCES: u32 = 128;
/// The largest request body, unless the operator asks for another size.
pub const BODY_BYTES: usize = 8 << 20;
/// For the requests that are being parsed, rendered and tokenized.
pub const PREPARING_REQUEST_BYTES: usize = 160 << 20;
/// The largest request body where a plan takes images, unless the operator asks for another size.
pub const IMAGE_BODY_BYTES: usize = 32 << 20;
/// For the one image that is being decoded, as its file has it. Its copy in 8-bit RGB takes as much at most.
pub const DECODED_IMAGE_BYTES: usize = 256 << 20;
/// For the resized images of all open requests.
pub const IMAGE_PIXEL_BYTES: usize = 256 << 20;
/// For copies of the rows of recent images.
pub const IMAGE_ROW_BYTES: usize = 128 << 20;
/// All that images add to a server.
pub const IMAGE_BYTES: usize = 2 * DECODED_IMAGE_BYTES + IMAGE_PIXEL_BYTES + IMAGE_ROW_BYTES;
/// A sequence pauses while its client has this much left to read.
pub const BACKLOG_BYTES: usize = 32 << 10;
/// Most threads that sample and follow grammars beside the engine's.
pub const SAMPLING_THREADS: u32 = 8;

/// The program, the plan's code and manifest, stacks and connections.
const PROGRAM_BYTES: u64 = 48 << 20;
/// The tokenizer and the vocabulary's index for schemas, at their peak while they are built.
const TEXT_BYTES_PER_TOKEN: u64 = 400;
/// What a thread needs to sample a row of logits.
const SAMPLER_BYTES_PER_TOKEN: u64 = 16;
/// The tokens of a running sequence, of its KV cache pages, its checkpoints and its penalties, and the index of
/// its n-grams.
const TOKEN_LIST_BYTES_PER_POSITION: u64 = 32;
const NGRAM_TABLE_BYTES: u64 = 64 << 10;

/// The capacity that sizes a server's own memory. The texts in a step of a plan that embeds need no slots.
pub fn served(capacity: Capacity, embeds: bool) -> Capacity {
    if embeds { capacity.within(Limits { sequences: 1, ..capacity.limits }) } else { capacity }
}

/// How many checkpoints of `each_bytes` the slots share. The budget never leaves fewer than one conversation needs.
pub fn checkpoints(slots: u32, per_slot: u32, each_bytes: u64, budget_bytes: u64) -> u64 {
    let fitting = (budget_bytes / each_bytes.max(1)).max(per_slot.into());
    fitting.min(u64::from(slots) * u64::from(per_slot))
}

/// Rows of logits that may wait for a sampling thread, beyond one for each sequence.
pub fn spare_draft_rows(sequences: u32, max_drafts: u32) -> u32 {
    sequences.saturating_mul(max_drafts).min(16)
}

/// For bodies, prompts and unsent replies. Every slot's prompt has room beside the rest.
pub fn held_request_bytes(limits: Limits, body_bytes: usize) -> usize {
    let prompts = size_of::<u32>() * limits.context as usize * limits.sequences as usize;
    body_bytes.saturating_mul(2).max(64 << 20).saturating_add(prompts)
}

/// For compiled schemas and tool lists. It holds the largest that a request may have.
pub fn grammar_bytes(limits: Limits) -> usize {
    (limits.sequences as usize * (4 << 20)).max(32 << 20)
}

/// The most that requests add to a server that has loaded.
pub fn request_bytes(limits: Limits, body_bytes: usize, queued_sequences: u32) -> u64 {
    let sequences = u64::from(limits.sequences);
    let pools = [held_request_bytes(limits, body_bytes), PREPARING_REQUEST_BYTES, grammar_bytes(limits)];
    let token_lists =
        (TOKEN_LIST_BYTES_PER_POSITION * u64::from(limits.context) + NGRAM_TABLE_BYTES) * sequences;
    // A paused sequence may go back to the queue with its tokens.
    let each_open = BACKLOG_BYTES as u64 + size_of::<u32>() as u64 * u64::from(limits.context);
    let backlogs = each_open * (sequences + u64::from(queued_sequences));
    pools.into_iter().fold(token_lists + backlogs, |sum, pool| sum.saturating_add(pool as u64))
}

/// All of it, under the default settings. `checkpoint_bytes` is the size of one checkpoint.
pub fn runner_bytes(
    Capacity { limits, drafts, .. }: Capacity,
    vocabulary: u32,
    checkpoint_bytes: u64,
) -> u64 {
    let vocabulary = u64::from(vocabulary);
    let samplers = 1 + u64::from(limits.sequences.min(SAMPLING_THREADS));
    let logits_row = size_of::<f32>() as u64 * vocabulary;
    let checkpoints =
        checkpoints(limits.sequences, CHECKPOINTS_PER_SEQUENCE, checkpoint_bytes, CHECKPOINT_BUDGET_BYTES);
    PROGRAM_BYTES
        + (TEXT_BYTES_PER_TOKEN + samplers * SAMPLER_BYTES_PER_TOKEN) * vocabulary
        + checkpoints * checkpoint_bytes
        + logits_row * u64::from(limits.sequences)
        + logits_row * u64::from(spare_draft_rows(limits.sequences, drafts))
        + request_bytes(limits, BODY_BYTES, QUEUED_SEQUENCES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_grow_with_the_slots_up_to_their_budget() {
        let count = |slots, each_mib: u64| checkpoints(slots, 3, each_mib << 20, CHECKPOINT_BUDGET_BYTES);
        assert_eq!([count(4, 64), count(128, 64), count(128, 0), count(4, 5000)], [12, 128, 384, 3]);
        assert_eq!(checkpoints(128, 3, 64 << 20, u64::MAX), 384);
        assert_eq!(checkpoints(128, 0, 64 << 20, u64::MAX), 0);
    }
}

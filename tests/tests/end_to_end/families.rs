//! Models with sliding windows, shared KV caches or recurrent state.

use sinter_compiler::Options;
use sinter_runtime::{Checkpoint, Error, InputError, PageAllocator, Sequence};
use sinter_tests::cases::{self, Case, ROWS};
use sinter_tests::{Random, Shape, Storage};

use crate::judge::Recording;
use crate::plan::{BackEnd, Plan, assert_same_bits, fill_cache, run, run_together};
use crate::random_shapes;

on_every_back_end!(accuracy, agreement_with_the_interpreter);

fn accuracy(back_end: BackEnd) {
    judge(back_end, cases::families());
}

/// The importer is what sets them apart, so one back end does.
#[test]
fn relatives_of_llama() {
    judge(BackEnd::Cranelift, cases::relatives());
}

#[test]
fn hybrids() {
    judge(BackEnd::Cranelift, cases::hybrids());
}

#[test]
fn matrices_with_scales() {
    judge(BackEnd::Cranelift, cases::scaled_matrices());
}

#[test]
fn the_operations_that_they_add_on_a_simulated_gpu() {
    let names = ["heads-of-100", "mistral3", "laguna", "lfm2"];
    judge(BackEnd::SM_90, names.map(cases::named));
}

#[test]
#[ignore = "takes minutes, and adds few kernels to those of the other tests"]
fn every_relative_and_hybrid_on_a_simulated_gpu() {
    judge(
        BackEnd::SM_90,
        [cases::relatives(), cases::hybrids(), cases::scaled_matrices()].into_iter().flatten(),
    );
}

#[test]
fn recurrences_on_amd_and_musa_gpus() {
    judge(BackEnd::Simulated("sim:gfx906"), ["kimi-linear"].map(cases::named));
    judge(BackEnd::Simulated("sim:mp_22"), ["granitehybrid"].map(cases::named));
}

/// Steps are so short that a sliding KV cache is a ring of two pages.
pub fn judge(back_end: BackEnd, cases: impl IntoIterator<Item = Case>) {
    let mut complaints = Vec::new();
    for case in cases {
        println!("compiling {}", case.name);
        let plan = Plan::new(&case.file(), &Options { step_tokens: ROWS, ..back_end.options_for(&case) });
        let (ids, first) = (case.ids(), (case.tokens - ROWS) as usize);
        for step in [ROWS as usize, 1] {
            let mut engine = plan.engine();
            fill_cache(&mut engine, &ids[..first]);
            let what = format!("{} in steps of {step}", case.name);
            complaints.extend(Recording::of(&case).complaint(&what, &run(&mut engine, &ids, first, step)));
        }
    }
    assert!(complaints.is_empty(), "less accurate than llama.cpp:\n{}", complaints.join("\n"));
}

fn agreement_with_the_interpreter(back_end: BackEnd) {
    for (name, sequences) in [("gemma4", 40), ("gpt-oss", 2), ("qwen35moe", 4)] {
        let shape = Shape { storage: Storage::All("F32"), width: 96, ..cases::named(name).shape };
        random_shapes::compare(back_end, shape, sequences, &mut Random::new(13));
    }
}

#[test]
fn cpu_logits_keep_their_bits_in_a_ring_in_any_step_and_among_other_sequences() {
    for case in ["gemma4", "gpt-oss", "qwen35", "kimi-linear", "nemotron_h"].map(cases::named) {
        assert_bits_under_any_batching(&case);
    }
}

pub fn assert_bits_under_any_batching(case: &Case) {
    let options = BackEnd::Native.options_for(case);
    let sequences: Vec<_> = (0..3).map(|seed| Random::new(seed).tokens(150 - 9 * seed as u32, 64)).collect();
    let mut paged = Plan::new(&case.file(), &options).engine();
    let alone: Vec<_> = sequences.iter().map(|ids| run(&mut paged, ids, 0, ids.len())).collect();

    let plan = Plan::new(&case.file(), &Options { step_tokens: 45, sequences: 3, ..options });
    let mut engine = plan.engine_with(sinter_runtime::Options { threads: Some(2), ..Default::default() });
    for step in [1, 2, 45] {
        let what = format!("{} in steps of {step}", case.name);
        assert_same_bits(&run(&mut engine, &sequences[0], 0, step), &alone[0], &what);
    }
    for (together, alone) in run_together(&mut engine, &sequences).iter().zip(&alone) {
        assert_same_bits(together, alone, &format!("{} among others", case.name));
    }
}

#[test]
fn recurrent_gpu_kernels_have_no_races_and_read_nothing_unwritten() {
    for case in ["qwen35", "kimi-linear", "nemotron_h"].map(cases::named) {
        let plan = Plan::new(&case.file(), &BackEnd::SM_90.options_for(&case));
        let mut engine = plan.strict_engine();
        let (ids, first) = (case.ids(), (case.tokens - ROWS) as usize);
        fill_cache(&mut engine, &ids[..first]);
        let mut logits = run(&mut engine, &ids[..146], first, 24);
        logits.extend(run(&mut engine, &ids, 146, 1));
        assert_eq!(Recording::of(&case).complaint(&case.name, &logits), None);
    }
}

#[test]
fn state_comes_back_from_a_checkpoint_and_a_cut_keeps_nothing_once_it_is_gone() {
    // The ring has 128 positions, of which the next token reads 19. Rejected drafts may have taken 3.
    for (name, deepest_cut) in [("gemma3", 300 - 128 + 19 + 3), ("qwen35", 300)] {
        let plan = with_two_state_slots(name, BackEnd::Native);
        goes_on_from_a_checkpoint(&plan, name);
        can_be_cut_down_to(&plan, name, deepest_cut);
    }
}

#[test]
fn state_comes_back_from_a_checkpoint_on_a_simulated_gpu() {
    goes_on_from_a_checkpoint(&with_two_state_slots("gemma3", BackEnd::SM_90), "gemma3");
}

/// A sequence does, and so does its fork.
fn goes_on_from_a_checkpoint(plan: &Plan, name: &str) {
    let (engine, ids) = (&mut plan.engine(), Random::new(5).tokens(300, 64));
    let pages = &mut PageAllocator::for_engine(engine);
    let (mut sequence, mut checkpoint) = (Sequence::new(), Checkpoint::new(engine).unwrap());
    sequence.extend(engine, pages, &ids[..128]).unwrap();
    sequence.save(engine, &mut checkpoint).unwrap();
    let expected = sequence.feed(engine, pages, &ids[128..131]).unwrap().to_vec();
    sequence.extend(engine, pages, &ids[131..]).unwrap();

    let mut fork = sequence.fork_at(engine, pages, &checkpoint).unwrap();
    sequence.restore(engine, pages, &checkpoint).unwrap();
    for resumed in [&mut fork, &mut sequence] {
        assert_eq!(resumed.len(), 128);
        assert_eq!(resumed.feed(engine, pages, &ids[128..131]).unwrap(), expected, "{name}");
    }
    let third = Sequence::new().extend(engine, pages, &ids[..1]);
    assert!(matches!(third, Err(Error::Input(InputError::Seat { seats: 2 }))), "{third:?}");
}

/// Of a sequence of 300 tokens.
fn can_be_cut_down_to(plan: &Plan, name: &str, deepest_cut: u32) {
    let (engine, ids) = (&mut plan.engine(), Random::new(5).tokens(300, 64));
    let pages = &mut PageAllocator::for_engine(engine);
    let (mut sequence, mut uncut) = (Sequence::new(), Sequence::new());
    sequence.extend(engine, pages, &ids).unwrap();
    assert_eq!(sequence.kept_by_cut(pages, deepest_cut - 1), 0);
    assert!(sequence.fork(pages, 256).is_empty());

    sequence.truncate(pages, deepest_cut);
    assert_eq!(sequence.len(), deepest_cut);
    uncut.extend(engine, pages, &ids[..deepest_cut as usize]).unwrap();
    let expected = uncut.feed(engine, pages, &[7]).unwrap().to_vec();
    assert_eq!(sequence.feed(engine, pages, &[7]).unwrap(), expected, "{name}");
}

fn with_two_state_slots(name: &str, back_end: BackEnd) -> Plan {
    Plan::new(&cases::named(name).file(), &Options { step_tokens: 64, sequences: 2, ..back_end.options(320) })
}

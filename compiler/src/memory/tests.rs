use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::check::Fault;
use super::*;

/// Each launch reads a few recent buffers, and writes one or two.
fn traces() -> impl Strategy<Value = Trace> {
    let sizes = prop::collection::vec(prop_oneof![1..2000u64, 1..200_000u64], 1..3);
    let launches = prop::collection::vec((prop::collection::vec(1..9usize, 0..4), sizes), 1..60);
    (launches, any::<Index>()).prop_map(|(launches, head_start)| {
        let mut trace = Trace::default();
        for (ages, sizes) in launches {
            let reads = ages.into_iter().filter_map(|age| trace.sizes.len().checked_sub(age)).collect();
            let writes = sizes.into_iter().map(|bytes| trace.add_buffer(bytes)).collect();
            trace.body.push(Access { reads, writes });
        }
        trace.head = trace.body.split_off(head_start.index(trace.body.len() + 1));
        trace.results = vec![trace.sizes.len() - 1];
        trace
    })
}

/// Whether every read finds its own bytes, by painting each unit of memory with its last writer.
fn survives_painting(trace: &Trace, arena: &Arena) -> bool {
    let units = |buffer: usize| {
        let start = arena.offsets[buffer];
        (start / ALIGNMENT) as usize..(start + trace.sizes[buffer]).div_ceil(ALIGNMENT) as usize
    };
    let mut memory = vec![usize::MAX; arena.bytes.div_ceil(ALIGNMENT) as usize];
    let mut run = |access: &Access| {
        access.writes.iter().for_each(|&buffer| memory[units(buffer)].fill(buffer));
        access
            .reads
            .iter()
            .chain(&access.writes)
            .all(|&buffer| memory[units(buffer)].iter().all(|&o| o == buffer))
    };
    let results = Access { reads: trace.results.clone(), writes: Vec::new() };
    trace.body.iter().all(&mut run) && (0..3).all(|_| trace.head.iter().chain([&results]).all(&mut run))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn planned_arenas_are_sound_and_tight(trace in traces()) {
        let arena = plan(&trace);
        prop_assert_eq!(check(&trace, &arena), Ok(()));
        prop_assert!(survives_painting(&trace, &arena));
        // The peak cannot always be reached. Models are held to a tenth above it elsewhere.
        prop_assert!((arena.live_peak..=arena.live_peak * 6 / 5).contains(&arena.bytes), "{arena:?}");
    }

    #[test]
    fn the_checker_refuses_exactly_the_moves_that_lose_data(trace in traces(), moved: Index, onto: Index) {
        let mut arena = plan(&trace);
        let moved = moved.index(trace.sizes.len());
        arena.offsets[moved] = *onto.get(&arena.offsets);
        arena.bytes += trace.sizes[moved];
        prop_assert_eq!(check(&trace, &arena).is_ok(), survives_painting(&trace, &arena));
    }
}

/// The body writes 0. The head turns 0 into 1, 1 into 2, and 2 into the result, 3.
fn chain() -> Trace {
    let link = |buffer| Access { reads: vec![buffer - 1], writes: vec![buffer] };
    let body = vec![Access { reads: Vec::new(), writes: vec![0] }];
    Trace { sizes: vec![200; 4], body, head: (1..4).map(link).collect(), results: vec![3] }
}

#[test]
fn what_the_head_reads_from_the_body_is_never_reused() {
    assert_eq!(plan(&chain()).bytes, 3 * ALIGNMENT);
}

#[test]
fn planted_faults_are_named() {
    let verdict =
        |offsets: [u64; 4]| check(&chain(), &Arena { offsets: offsets.into(), bytes: 768, live_peak: 0 });
    assert_eq!(verdict([0, 256, 512, 256]), Ok(()));
    assert_eq!(verdict([0, 256, 0, 256]), Err(Fault::Lost(0)));
    assert_eq!(verdict([0, 256, 256, 512]), Err(Fault::Overlap(2, 1)));
    assert_eq!(verdict([0, 256, 512, 264]), Err(Fault::Misplaced(3)));
    assert_eq!(verdict([0, 256, 512, 768]), Err(Fault::Misplaced(3)));
}

//! The CUDA driver code, against a stand-in for NVIDIA's library.

use std::sync::{Mutex, MutexGuard, OnceLock};

use sinter_plan::DeviceKind;
use sinter_runtime::{GpuVendor, Options, Span};

use crate::loading::assert_says;
use crate::stand_in;
use crate::steps::{PLACEMENTS, exercise};
use crate::toy::{Toy, expected};

/// As in the stand-in.
#[derive(Clone, Copy)]
enum Count {
    LiveObjects,
    DirectLaunches,
    EarlyLaunches,
    Replays,
}

/// Exclusive use of the stand-in, which takes the library's name once it is loaded.
pub struct Driver {
    count: extern "C" fn(usize) -> i64,
    _turn: MutexGuard<'static, ()>,
}

impl Driver {
    pub fn take() -> Self {
        static COUNT: OnceLock<extern "C" fn(usize) -> i64> = OnceLock::new();
        static TURN: Mutex<()> = Mutex::new(());
        let count = *COUNT.get_or_init(|| {
            let library = stand_in::load("cuda.rs", "libcuda.so", &[]);
            // SAFETY: the stand-in defines the function with this type.
            unsafe { *library.get("count").unwrap() }
        });
        Self { count, _turn: TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) }
    }

    fn count(&self, count: Count) -> i64 {
        (self.count)(count as usize)
    }

    /// Direct launches, early launches and replays during `work`.
    fn during(&self, work: impl FnOnce()) -> [i64; 3] {
        let counts = [Count::DirectLaunches, Count::EarlyLaunches, Count::Replays];
        let before = counts.map(|count| self.count(count));
        work();
        std::array::from_fn(|index| self.count(counts[index]) - before[index])
    }
}

fn on_gpu(placement: [u32; 3], ordinal: u32, capability: u32, exact: bool) -> Toy {
    Toy { gpu: DeviceKind::Cuda { ordinal, capability, exact }, ..Toy::on(placement) }
}

#[test]
fn every_placement_gives_the_right_logits_and_frees_everything() {
    let driver = Driver::take();
    for (placement, external) in
        PLACEMENTS.into_iter().flat_map(|placement| [(placement, false), (placement, true)])
    {
        let mut engine = Toy { external, ..on_gpu(placement, 0, 80, false) }.write().engine(2);
        exercise(&mut engine);
        engine.start_profile();
        std::thread::spawn(move || exercise(&mut engine)).join().unwrap();
        assert_eq!(driver.count(Count::LiveObjects), 0);
    }
}

#[test]
fn decode_is_one_graph_and_other_shapes_earn_theirs() {
    let driver = Driver::take();
    let mut engine = on_gpu([1; 3], 0, 90, true).write().engine(1);
    let mut step = |tokens: &[u32]| {
        let span = Span { tokens, position: 0, pages: &[0], seat: None, outputs: 1 };
        driver.during(|| assert_eq!(engine.step(&[span]).unwrap().row(0), expected(tokens)))
    };
    // Of four kernels, one follows a copy and one does not wait for its predecessor.
    assert_eq!(step(&[7]), [0, 2, 1]);
    assert_eq!([1, 2, 3, 4].map(|id| step(&[id, 5])), [[4, 2, 0], [4, 2, 0], [0, 2, 1], [0, 2, 1]]);

    let mut most_live = Vec::new();
    for lengths in [2..40, 40..49] {
        lengths.flat_map(|length| [length; 3]).for_each(|length| _ = step(&vec![1; length]));
        most_live.push(driver.count(Count::LiveObjects));
    }
    assert_eq!(most_live[0], most_live[1], "old graphs are destroyed");
}

#[test]
fn gpus_are_listed_and_the_wrong_one_is_refused() {
    let driver = Driver::take();
    let gpus = GpuVendor::Cuda.gpus().unwrap();
    assert_eq!(
        (gpus.len(), &*gpus[0].exact_target(), gpus[0].free_bytes()),
        (1, "cuda:sm_90@132", Ok(Some(1 << 30)))
    );

    let refusal = |toy: Toy| toy.write().refusal(&Options::default());
    assert_says(&refusal(on_gpu([1; 3], 1, 90, false)), "there is no GPU 1");
    assert_says(&refusal(on_gpu([1; 3], 0, 100, false)), "GPU 0 (Stand-in) is sm_90");
    assert_says(&refusal(on_gpu([1; 3], 0, 80, true)), "is sm_90");
    let edited = |edit| refusal(Toy { edit, ..on_gpu([1; 3], 0, 90, true) });
    assert_says(
        &edited(|manifest| manifest.devices[1].scratch_bytes = 2 << 30),
        "GPU0 needs 2049 MiB of memory and has 1024 MiB free",
    );
    assert_says(
        &edited(|manifest| manifest.devices[1].code = manifest.devices[0].code.clone()),
        "line 1: syntax error",
    );
    assert_says(&edited(|manifest| manifest.devices[1].kernels[1].name = "absent".into()), "kernel absent");
    assert_says(
        &edited(|manifest| manifest.devices[1].kernels[1].threads = 2048),
        "kernel store, 1 by 1 blocks",
    );
    assert_eq!(driver.count(Count::LiveObjects), 0);
}

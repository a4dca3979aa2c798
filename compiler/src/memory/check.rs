//! Judges an arena by replaying its program. It shares no reasoning with the planner, and knows
//! nothing of lifetimes.

use super::{ALIGNMENT, Arena, Trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("buffer {0} is not aligned, or ends outside the arena")]
    Misplaced(usize),
    #[error("buffers {0} and {1} overlap in one launch")]
    Overlap(usize, usize),
    #[error("buffer {0} is read, but does not own its bytes")]
    Lost(usize),
}

/// Runs the body and then the head twice, tracking which buffers still own all of their bytes.
pub fn check(trace: &Trace, arena: &Arena) -> Result<(), Fault> {
    let range = |buffer: usize| arena.offsets[buffer]..arena.offsets[buffer] + trace.sizes[buffer];
    let overlap = |a: usize, b: usize| range(a).start.max(range(b).start) < range(a).end.min(range(b).end);
    for buffer in 0..trace.sizes.len() {
        if !range(buffer).start.is_multiple_of(ALIGNMENT) || range(buffer).end > arena.bytes {
            return Err(Fault::Misplaced(buffer));
        }
    }

    let read =
        |owners: &[usize], buffers: &[usize]| match buffers.iter().find(|buffer| !owners.contains(buffer)) {
            Some(&buffer) => Err(Fault::Lost(buffer)),
            None => Ok(()),
        };
    let mut owners: Vec<usize> = Vec::new();
    for (launches, results) in
        [(&trace.body, &[][..]), (&trace.head, &trace.results), (&trace.head, &trace.results)]
    {
        for launch in launches {
            read(&owners, &launch.reads)?;
            for &written in &launch.writes {
                let mut others = launch.reads.iter().chain(&launch.writes);
                if let Some(&other) = others.find(|&&other| other != written && overlap(other, written)) {
                    return Err(Fault::Overlap(written, other));
                }
                owners.retain(|&owner| !overlap(owner, written));
                owners.push(written);
            }
        }
        read(&owners, results)?;
    }
    Ok(())
}

//! The accuracy rule of `bench/accuracy.py`, over recorded logits, and its like for vectors.

use std::fs;
use std::path::Path;

use sinter_tests::cases::Case;
use sinter_tests::checksum;

use crate::plan::Logits;

/// The KL divergence of some logits from the exact ones, over their positions.
#[derive(Clone, Copy, Debug)]
pub struct Divergence {
    pub median: f64,
    pub worst: f64,
}

impl Divergence {
    /// Below this, divergence is float16 rounding and ratios mean nothing.
    pub const FLOOR: f64 = 1e-5;

    pub fn new(exact: &Logits, other: &Logits) -> Self {
        assert_eq!(exact.len(), other.len());
        assert!(other.iter().flatten().all(|logit| logit.is_finite()), "a logit is not finite");
        let mut rows: Vec<f64> = exact.iter().zip(other).map(|(p, q)| row_divergence(p, q)).collect();
        rows.sort_by(f64::total_cmp);
        let last = rows.len() - 1;
        Self { median: (rows[last / 2] + rows[rows.len() / 2]) / 2.0, worst: rows[last] }
    }

    /// The worst position has a wide margin, since rounding can flip the choice of an expert.
    fn is_as_small_as(self, peer: Self) -> bool {
        self.median <= (1.5 * peer.median).max(Self::FLOOR) && self.worst <= (10.0 * peer.worst).max(0.05)
    }
}

pub struct Recording {
    exact: Logits,
    llama_cpp: Divergence,
}

impl Recording {
    /// `bench/record_test_data.py` describes the format.
    pub fn of(case: &Case) -> Self {
        let stale = format!("{} needs recording again, by bench/record_test_data.py", case.name);
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("recorded/{}.logits", case.name));
        let bytes = fs::read(path).expect(&stale);
        let inputs = checksum(case.file().bytes().into_iter().map(u32::from).chain(case.ids()));
        assert!(bytes[..8] == inputs.to_le_bytes(), "{stale}");
        Self::from_bytes(&bytes[8..], case.shape.vocabulary)
    }

    /// From what follows the checksum.
    pub fn from_bytes(bytes: &[u8], vocabulary: u32) -> Self {
        let float = |at: usize| f32::from_le_bytes(bytes[at..][..4].try_into().unwrap()).into();
        let logit = |&pair: &[u8; 2]| f32::from(i16::from_le_bytes(pair)) / 2048.0;
        let rows = bytes[8..].as_chunks().0.chunks(vocabulary as usize);
        Self {
            exact: rows.map(|row| row.iter().map(logit).collect()).collect(),
            llama_cpp: Divergence { median: float(0), worst: float(4) },
        }
    }

    /// Prints the figures, and returns them if they fail.
    pub fn complaint(&self, what: &str, logits: &Logits) -> Option<String> {
        let (ours, theirs) = (Divergence::new(&self.exact, logits), self.llama_cpp);
        let figures = format!(
            "{what}: median {:.2e} (llama.cpp {:.2e}), worst {:.2e} (llama.cpp {:.2e})",
            ours.median, theirs.median, ours.worst, theirs.worst
        );
        println!("{figures}");
        (!ours.is_as_small_as(theirs)).then_some(figures)
    }
}

pub fn relative_error(actual: &[f32], exact: &[f32]) -> f32 {
    assert_eq!(actual.len(), exact.len());
    let error: f32 = actual.iter().zip(exact).map(|(actual, exact)| (actual - exact).powi(2)).sum();
    (error / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt()
}

/// The rule for vectors, whose [relative errors](relative_error) these are.
pub fn is_as_accurate(ours: f32, theirs: f32) -> bool {
    /// Below this, an error is float16 rounding and ratios mean nothing.
    const FLOOR: f32 = 2e-3;
    ours <= (1.5 * theirs).max(FLOOR)
}

pub fn row_divergence(exact: &[f32], other: &[f32]) -> f64 {
    assert_eq!(exact.len(), other.len());
    log_softmax(exact).zip(log_softmax(other)).map(|(p, q)| p.exp() * (p - q)).sum()
}

fn log_softmax(row: &[f32]) -> impl Iterator<Item = f64> {
    let largest = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
    let total = row.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln() + largest;
    row.iter().map(move |&logit| f64::from(logit) - total)
}

#[test]
fn the_rule_catches_a_small_error_everywhere_and_a_large_one_anywhere() {
    let recording = Recording::of(&sinter_tests::cases::named("Q8_0"));
    assert!(recording.complaint("exact", &recording.exact).is_none());
    let sharper = recording.exact.iter().map(|row| row.iter().map(|logit| 1.05 * logit).collect()).collect();
    assert!(recording.complaint("sharper", &sharper).is_some());
    let mut one_wrong_row = recording.exact.clone();
    one_wrong_row[64] = one_wrong_row[63].clone();
    assert!(recording.complaint("one wrong row", &one_wrong_row).is_some());
}

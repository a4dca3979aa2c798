//! What one launch of a kernel must at least move and compute.

use serde::{Deserialize, Serialize};

/// Each byte counts once, however often a kernel reads it. Operations are the multiplications and
/// additions of matmuls and attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Work {
    /// Its rows are the step's outputs, not its tokens.
    pub on_outputs: bool,
    /// Weights that every launch reads.
    pub weights_bytes: u64,
    /// The weights of all `experts`, of which a row reads `experts_used`.
    pub expert_bytes: u64,
    pub experts: u32,
    pub experts_used: u32,
    pub row_bytes: u64,
    pub row_operations: u64,
    /// Recurrent state, read and written for each sequence.
    pub state_bytes: u64,
    /// The most positions that a row sees.
    pub window: Option<u32>,
    /// For each cached position of each sequence.
    pub position_bytes: u64,
    /// For each position that each row sees.
    pub position_operations: u64,
}

/// The mean size of some steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeanStep {
    pub tokens: f64,
    /// Each has one output.
    pub sequences: f64,
    /// The cached positions of one sequence.
    pub positions: f64,
    /// The positions that one token sees.
    pub seen: f64,
}

impl Work {
    /// Rows are taken to choose their experts evenly and independently.
    pub fn bytes(&self, step: MeanStep) -> f64 {
        let rows = self.rows(step);
        let positions = step.positions.min(self.window() + rows / step.sequences - 1.0);
        let unchosen = 1.0 - f64::from(self.experts_used) / f64::from(self.experts.max(1));
        self.weights_bytes as f64
            + self.expert_bytes as f64 * (1.0 - unchosen.powf(rows))
            + self.row_bytes as f64 * rows
            + step.sequences * (self.state_bytes as f64 + self.position_bytes as f64 * positions)
    }

    pub fn operations(&self, step: MeanStep) -> f64 {
        self.rows(step)
            * (self.row_operations as f64 + self.position_operations as f64 * step.seen.min(self.window()))
    }

    fn window(&self) -> f64 {
        self.window.map_or(f64::INFINITY, f64::from)
    }

    fn rows(&self, step: MeanStep) -> f64 {
        if self.on_outputs { step.sequences } else { step.tokens }
    }
}

#[test]
fn one_row_reads_its_own_experts_and_many_rows_read_all() {
    let work = Work { expert_bytes: 6400, experts: 64, experts_used: 8, ..Work::default() };
    let bytes = |tokens| work.bytes(MeanStep { tokens, sequences: 1.0, positions: 0.0, seen: 0.0 }).round();
    assert_eq!([1.0, 2.0, 512.0].map(bytes), [800.0, 1500.0, 6400.0]);
}

//! What a caller gets of each pooled row.

use sinter_plan::{PlanFile, Pooling};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// The first columns, scaled to a length of one if `is_normalized`.
    Vector { dimensions: usize, is_normalized: bool },
    /// The first column, or with `softmax` its share.
    Score { softmax: bool },
}

impl Output {
    /// All that a plan gives. There is none for one that generates.
    pub fn of(plan: &PlanFile) -> Option<Self> {
        let manifest = plan.manifest();
        let dimensions = manifest.entry_points[0].outputs[0].columns as usize;
        manifest.embedding.map(|embedding| match embedding.pooling {
            Pooling::Rank => Self::Score { softmax: embedding.softmax },
            _ => Self::Vector { dimensions, is_normalized: true },
        })
    }

    /// A part of this output, if it is a vector.
    pub fn vector(self, dimensions: Option<usize>, is_normalized: bool) -> Result<Self> {
        let Self::Vector { dimensions: most, .. } = self else { return Err(Error::Ranks) };
        match dimensions.unwrap_or(most) {
            dimensions if (1..=most).contains(&dimensions) => Ok(Self::Vector { dimensions, is_normalized }),
            asked => Err(Error::Dimensions { asked, most }),
        }
    }

    pub fn score(self) -> Result<Self> {
        if matches!(self, Self::Score { .. }) { Ok(self) } else { Err(Error::Embeds) }
    }

    /// The numbers for each text.
    pub fn width(self) -> usize {
        match self {
            Self::Vector { dimensions, .. } => dimensions,
            Self::Score { .. } => 1,
        }
    }

    /// Appends the numbers of the text at `index`.
    pub fn append(self, index: usize, row: &[f32], numbers: &mut Vec<f32>) -> Result<()> {
        if !row.iter().fold(true, |is_finite, number| is_finite & number.is_finite()) {
            return Err(Error::NotFinite { index });
        }
        match self {
            Self::Vector { dimensions, is_normalized } => {
                let row = &row[..dimensions];
                let length = row.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt();
                let scale = if is_normalized && length > 0.0 { length.recip() } else { 1.0 };
                numbers.extend(row.iter().map(|&number| (f64::from(number) * scale) as f32));
            }
            Self::Score { softmax: false } => numbers.push(row[0]),
            Self::Score { softmax: true } => {
                numbers.push(row.iter().map(|logit| (logit - row[0]).exp()).sum::<f32>().recip());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(output: Output, row: &[f32]) -> Result<Vec<f32>> {
        let mut numbers = Vec::new();
        output.append(7, row, &mut numbers).map(|()| numbers)
    }

    #[test]
    fn a_vector_is_cut_before_it_is_normalized() {
        let whole = Output::Vector { dimensions: 3, is_normalized: true };
        assert_eq!(numbers(whole.vector(Some(2), true).unwrap(), &[3.0, 4.0, 9.0]).unwrap(), [0.6, 0.8]);
        assert_eq!(numbers(whole.vector(None, false).unwrap(), &[3.0, 4.0, 9.0]).unwrap(), [3.0, 4.0, 9.0]);
        assert_eq!(numbers(whole, &[0.0; 3]).unwrap(), [0.0; 3]);
        assert!(matches!(numbers(whole, &[0.0, f32::NAN, 0.0]), Err(Error::NotFinite { index: 7 })));
    }

    #[test]
    fn a_share_stays_finite_however_far_apart_the_classes_are() {
        let share = |row| numbers(Output::Score { softmax: true }, row).unwrap()[0];
        assert_eq!([share(&[2.0, 2.0]), share(&[500.0, 0.0]), share(&[0.0, 500.0])], [0.5, 1.0, 0.0]);
    }
}

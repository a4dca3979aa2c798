//! An image in memory. It is resized bit for bit as Pillow does it, which is what the models were trained with.

use std::f64::consts::PI;

use sinter_plan::vision::Filter;

/// A width and a height.
pub type Size = [u32; 2];

/// The fraction bits of a filter's weights.
const PRECISION: u32 = 22;
const HALF: i32 = 1 << (PRECISION - 1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub size: Size,
    pub rgb: Vec<u8>,
}

/// What makes one pixel of a resized line: the weights of the old ones from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Pixels {
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.rgb.chunks_exact(3 * self.size[0] as usize)
    }

    pub fn line(&self, index: usize) -> &[u8] {
        let bytes = 3 * self.size[0] as usize;
        &self.rgb[index * bytes..][..bytes]
    }

    pub fn resized(mut self, [width, height]: Size, filter: Filter) -> Self {
        if width != self.size[0] {
            self = self.with_width(width, filter);
        }
        if height != self.size[1] { self.with_height(height, filter) } else { self }
    }

    /// Keeps its proportions, in the middle of black.
    pub fn fitted(self, size: Size, filter: Filter) -> Self {
        let scale = (size[0] as f32 / self.size[0] as f32).min(size[1] as f32 / self.size[1] as f32);
        let inner = [0, 1].map(|axis| ((self.size[axis] as f32 * scale).ceil() as u32).min(size[axis]));
        let [left, top] = [0, 1].map(|axis| ((size[axis] - inner[axis]) / 2) as usize);
        let mut rgb = vec![0; 3 * size[0] as usize * size[1] as usize];
        for (to, from) in
            rgb.chunks_exact_mut(3 * size[0] as usize).skip(top).zip(self.resized(inner, filter).lines())
        {
            to[3 * left..][..from.len()].copy_from_slice(from);
        }
        Self { size, rgb }
    }

    /// One square of a grid that covers it.
    pub fn tile(&self, [column, line]: [u32; 2], side: u32) -> Self {
        let lines = self.lines().skip((line * side) as usize).take(side as usize);
        let parts = lines.map(|own| &own[(3 * column * side) as usize..][..3 * side as usize]);
        Self { size: [side; 2], rgb: Vec::from_iter(parts).concat() }
    }

    fn with_width(&self, width: u32, filter: Filter) -> Self {
        let all_taps = Taps::of_line(self.size[0], width, filter);
        let mut rgb = Vec::with_capacity(3 * width as usize * self.size[1] as usize);
        for line in self.lines() {
            for Taps { first, weights } in &all_taps {
                let mut sums = [HALF; 3];
                for (pixel, &weight) in line.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    sums = [0, 1, 2].map(|channel| add(sums[channel], pixel[channel], weight));
                }
                rgb.extend(sums.map(level));
            }
        }
        Self { size: [width, self.size[1]], rgb }
    }

    fn with_height(&self, height: u32, filter: Filter) -> Self {
        let mut sums = vec![0; 3 * self.size[0] as usize];
        let mut rgb = Vec::with_capacity(sums.len() * height as usize);
        for Taps { first, weights } in Taps::of_line(self.size[1], height, filter) {
            sums.fill(HALF);
            for (line, weight) in (first..).zip(weights) {
                sums.iter_mut().zip(self.line(line)).for_each(|(sum, &own)| *sum = add(*sum, own, weight));
            }
            rgb.extend(sums.iter().copied().map(level));
        }
        Self { size: [self.size[0], height], rgb }
    }
}

impl Taps {
    fn of_line(from: u32, to: u32, filter: Filter) -> Vec<Self> {
        let scale = f64::from(from) / f64::from(to);
        let stretch = scale.max(1.0);
        let (radius, weigh): (f64, fn(f64) -> f64) = match filter {
            Filter::Bilinear => (1.0, |x| 1.0 - x),
            Filter::Bicubic => (2.0, |x| {
                if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 }
            }),
            Filter::Lanczos => (3.0, |x| sinc(x) * sinc(x / 3.0)),
        };
        let taps = |index: u32| {
            let centre = (f64::from(index) + 0.5) * scale;
            let [first, end] =
                [-radius, radius].map(|reach| ((centre + reach * stretch + 0.5) as u32).min(from));
            let distances = (first..end).map(|at| ((f64::from(at) - centre + 0.5) * stretch.recip()).abs());
            let exact = Vec::from_iter(distances.map(|x| if x < radius { weigh(x) } else { 0.0 }));
            let total: f64 = exact.iter().sum();
            let weights =
                exact.iter().map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32);
            Self { first: first as usize, weights: weights.collect() }
        };
        (0..to).map(taps).collect()
    }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) }
}

/// The precision leaves room for any sum. Wrapping only lets builds with overflow checks vectorize this.
fn add(sum: i32, level: u8, weight: i32) -> i32 {
    sum.wrapping_add(i32::from(level).wrapping_mul(weight))
}

fn level(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

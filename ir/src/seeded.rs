//! Seeded values, which stand in for weights in tests and benchmarks.

use std::ops::Range;

use crate::{WeightError, Weights};

/// Weights from a formula of a seed, the tensor's name and the element's index.
///
/// A matrix has variance 1 / fan-in, so a layer keeps its input's scale at any depth. A norm's
/// scale and a variance are near 1, and a bias is small.
/// `tests/conformance/seeded.py` repeats the formula.
#[derive(Clone, Copy, Debug)]
pub struct SeededWeights(pub u64);

impl SeededWeights {
    /// Values in [−1, 1): SplitMix64, started from the seed and the name's FNV-1a hash.
    pub fn uniform(self, name: &str, count: usize) -> impl Iterator<Item = f32> + use<> {
        self.uniform_at(name, 0..count)
    }

    fn uniform_at(self, name: &str, indices: Range<usize>) -> impl Iterator<Item = f32> + use<> {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |z: u64| {
            let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ (z >> 31)
        };
        let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let start = hash ^ mix(self.0);
        indices.map(move |index| {
            let bits = mix(start.wrapping_add(GOLDEN.wrapping_mul(index as u64 + 1)));
            (bits >> 40) as i32 as f32 / (1 << 23) as f32 - 1.0
        })
    }
}

impl Weights for SeededWeights {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        self.read_rows(name, shape, 0..shape[0])
    }

    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let row_length: usize = shape[1..].iter().product();
        let indices = rows.start * row_length..rows.end * row_length;
        let around = |centre: f32, spread: f32| {
            self.uniform_at(name, indices.clone()).map(move |u| centre + spread * u)
        };
        let values = match shape {
            [_] if name.ends_with("weight") || name.ends_with("running_var") => around(1.0, 0.25),
            [_] => around(0.0, 0.125),
            _ => around(0.0, (3.0 / row_length as f64).sqrt() as f32),
        };
        Ok(values.collect())
    }

    fn largest(&self, _: &str, _: &[usize]) -> Result<f32, WeightError> {
        Ok(3f32.sqrt())
    }
}

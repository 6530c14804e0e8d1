//! The values of `--random-weights`.

use crate::weight::nearest;
use crate::{WeightError, Weights};

/// The step of a seeded int8 weight, and the scale of a seeded layer's input.
const WEIGHT_STEP: f32 = 1.0 / 512.0;
const INPUT_SCALE: f32 = 32.0;

/// Weights from a formula of a seed, the tensor's name and the element's index.
///
/// A matrix has variance 1 / fan-in, so a layer keeps its input's scale at any depth. A norm's
/// scale and a variance are near 1, and a bias is small. An int8 layer's tensors stand for such values.
/// `tests/conformance/seeded.py` repeats the formula.
#[derive(Clone, Copy, Debug)]
pub struct SeededWeights(pub u64);

impl SeededWeights {
    /// Values in [−1, 1): SplitMix64, started from the seed and the name's FNV-1a hash.
    pub fn uniform(self, name: &str, count: usize) -> impl Iterator<Item = f32> + use<> {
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
        (0..count).map(move |index| {
            let bits = mix(start.wrapping_add(GOLDEN.wrapping_mul(index as u64 + 1)));
            (bits >> 40) as i32 as f32 / (1 << 23) as f32 - 1.0
        })
    }
}

impl Weights for SeededWeights {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let count: usize = shape.iter().product();
        let around = |centre: f32, spread: f32| self.uniform(name, count).map(move |u| centre + spread * u);
        let matrix_spread = (3.0 / (count / shape[0]) as f64).sqrt() as f32;
        Ok(match (name.rsplit('.').next().unwrap_or(name), shape) {
            ("weight:qs", _) => {
                let zero_points = self.read(&name.replace(":qs", ":m"), &shape[..1])?;
                let mut bytes: Vec<f32> = around(0.0, matrix_spread / WEIGHT_STEP).collect();
                for (row, zero) in bytes.chunks_mut(count / shape[0]).zip(zero_points) {
                    row.iter_mut().for_each(|x| *x = (nearest(*x) + zero).clamp(-128.0, 127.0));
                }
                bytes
            }
            ("weight:m", _) => around(0.0, 2.0).map(nearest).collect(),
            ("weight:d", _) => around(WEIGHT_STEP, WEIGHT_STEP / 4.0).collect(),
            ("q_input:scale", _) => vec![INPUT_SCALE; count],
            ("q_input:rscale", _) => vec![INPUT_SCALE.recip(); count],
            ("bias:qs", _) => around(0.0, 0.125 * INPUT_SCALE / WEIGHT_STEP).map(nearest).collect(),
            ("bias:d", _) => vec![WEIGHT_STEP / INPUT_SCALE; count],
            ("premul_input", _) => around(1.0, 0.25).collect(),
            (_, [_]) if name.ends_with("weight") || name.ends_with("running_var") => {
                around(1.0, 0.25).collect()
            }
            (_, [_]) => around(0.0, 0.125).collect(),
            _ => around(0.0, matrix_spread).collect(),
        })
    }

    fn largest(&self, name: &str, _: &[usize]) -> Result<f32, WeightError> {
        Ok(if name.contains(':') { INPUT_SCALE / WEIGHT_STEP } else { 3f32.sqrt() })
    }
}

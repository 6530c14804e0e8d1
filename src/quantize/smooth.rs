//! One layer's quantiser.
//!
//! SmoothQuant divides input channel c by s = (largest activation)^α / (largest weight)^(1 − α), and
//! multiplies its weights by s. α trades the activations' rounding against the weights'. Rounding to
//! a step Δ adds noise of variance Δ²/12, so each α's error can be estimated without running it.

use super::calibrate::Activations;

/// The estimate knows nothing of clipping. Towards α = 1 every channel fills the whole range, and so clips
/// as soon as it is louder than in calibration, which costs the real DDPM 8 dB.
const ALPHAS: [f32; 4] = [0.0, 0.25, 0.4, 0.5];
/// A channel that calibration found quiet may not stay so, and keeps this share of the loudest's range.
const QUIETEST: f32 = 1.0 / 64.0;
/// Keeps the scales of a layer that is all zeros finite.
const TINY: f32 = 1e-12;

pub(super) struct Quantizer {
    /// 1 / s, for each input channel.
    pub(super) premul: Vec<f32>,
    /// The step of the premultiplied input.
    pub(super) rscale: f32,
    /// The step and the zero point of each row of the matrix.
    pub(super) steps: Vec<f32>,
    pub(super) zero_points: Vec<f32>,
}

impl Quantizer {
    /// The quantiser of least estimated error for a matrix `[O, C, ..]`, and that error.
    pub(super) fn best(matrix: &[f32], shape: &[usize], activations: &Activations) -> (Self, f64) {
        let (channels, taps) = (shape[1], shape[2..].iter().product::<usize>());
        // The least and the greatest weight over each output's and channel's taps.
        let ranges: Vec<(f32, f32)> = matrix
            .chunks(taps)
            .map(|filter| filter.iter().fold((0.0, 0.0), |(low, high), &w| (w.min(low), w.max(high))))
            .collect();
        let (mut largest, mut squares) = (vec![0.0f32; channels], vec![0.0; channels]);
        for (channel, filter) in (0..channels).cycle().zip(matrix.chunks(taps)) {
            largest[channel] = filter.iter().fold(largest[channel], |max, w| w.abs().max(max));
            squares[channel] += filter.iter().map(|&w| f64::from(w).powi(2)).sum::<f64>();
        }
        let (weights, inputs) = (floored(&largest), floored(&activations.largest));

        let candidate = |alpha: f32| {
            let s: Vec<f32> =
                inputs.iter().zip(&weights).map(|(x, w)| x.powf(alpha) / w.powf(1.0 - alpha)).collect();
            let quantizer = Self::smoothed_by(&s, &inputs, &ranges);
            let mut noise = 0.0;
            let steps: f64 = quantizer.steps.iter().map(|&step| f64::from(step).powi(2)).sum();
            for ((&s, squares), power) in s.iter().zip(&squares).zip(&activations.power) {
                noise += activations.runs as f64 * squares * f64::from(quantizer.rscale * s).powi(2);
                noise += steps * taps as f64 * power / f64::from(s).powi(2);
            }
            (quantizer, (noise / 12.0 / activations.output_power.max(TINY.into())).sqrt())
        };
        ALPHAS[1..]
            .iter()
            .map(|&alpha| candidate(alpha))
            .fold(candidate(ALPHAS[0]), |a, b| if b.1 < a.1 { b } else { a })
    }

    fn smoothed_by(s: &[f32], inputs: &[f32], ranges: &[(f32, f32)]) -> Self {
        let row = |ranges: &[(f32, f32)]| {
            let (low, high) = ranges.iter().zip(s).fold((0.0, 0.0), |(low, high): (f32, f32), (own, s)| {
                (low.min(own.0 * s), high.max(own.1 * s))
            });
            let step = ((high - low) / 255.0).max(TINY);
            (step, (-low / step).round() - 128.0)
        };
        let (steps, zero_points) = ranges.chunks(s.len()).map(row).unzip();
        let rscale = inputs.iter().zip(s).fold(TINY, |max, (x, s)| max.max(x / s)) / 127.0;
        Self { premul: s.iter().map(|s| s.recip()).collect(), rscale, steps, zero_points }
    }

    /// The matrix as signed bytes.
    pub(super) fn bytes(&self, matrix: &[f32]) -> Vec<u8> {
        let taps = matrix.len() / (self.steps.len() * self.premul.len());
        let mut bytes = Vec::with_capacity(matrix.len());
        for ((row, step), zero) in
            matrix.chunks(taps * self.premul.len()).zip(&self.steps).zip(&self.zero_points)
        {
            for (filter, premul) in row.chunks(taps).zip(&self.premul) {
                bytes.extend(
                    filter.iter().map(|w| ((w / (premul * step)).round_ties_even() + zero) as i8 as u8),
                );
            }
        }
        bytes
    }
}

fn floored(magnitudes: &[f32]) -> Vec<f32> {
    let floor = magnitudes.iter().fold(TINY, |max, &own| max.max(own)) * QUIETEST;
    magnitudes.iter().map(|own| own.max(floor)).collect()
}

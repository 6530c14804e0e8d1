//! Lanczos resampling as Pillow does it, which is how diffusers' pipelines resize a picture.

use std::borrow::Cow;
use std::f64::consts::PI;

/// The filter spans this many pixels to each side.
const LOBES: f64 = 3.0;

/// Pixels of some width and height, at another.
pub(super) fn resized(pixels: &[u8], from: (u32, u32), to: (u32, u32)) -> Cow<'_, [u8]> {
    if from == to {
        return Cow::Borrowed(pixels);
    }
    let channels = pixels.len() / (from.0 as usize * from.1 as usize);
    let across = along(pixels, from.0 as usize, to.0 as usize, channels);
    Cow::Owned(along(&across, from.1 as usize, to.1 as usize, to.0 as usize * channels))
}

/// Resamples one axis, whose neighbours are `stride` bytes apart.
fn along(bytes: &[u8], from: usize, to: usize, stride: usize) -> Vec<u8> {
    let taps: Vec<_> = (0..to).map(|index| taps(index, from, to)).collect();
    let mut result = Vec::with_capacity(bytes.len() / from * to);
    for line in bytes.chunks(from * stride) {
        for (first, weights) in &taps {
            for lane in 0..stride {
                let levels = line[first * stride + lane..].iter().step_by(stride);
                let level: f64 = levels.zip(weights).map(|(&level, weight)| f64::from(level) * weight).sum();
                result.push(level.round() as u8);
            }
        }
    }
    result
}

/// The first pixel that a new one is mixed from, and the weights of that and the next.
fn taps(index: usize, from: usize, to: usize) -> (usize, Vec<f64>) {
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
    let scale = from as f64 / to as f64;
    let spread = scale.max(1.0);
    let centre = (index as f64 + 0.5) * scale;
    let first = (centre - LOBES * spread + 0.5) as usize;
    let end = from.min((centre + LOBES * spread + 0.5) as usize);
    let mut weights = Vec::new();
    for pixel in first..end {
        let distance = (pixel as f64 + 0.5 - centre) / spread;
        weights.push(sinc(distance) * sinc(distance / LOBES));
    }
    let total: f64 = weights.iter().sum();
    (first, weights.into_iter().map(|weight| weight / total).collect())
}

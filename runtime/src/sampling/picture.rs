//! A finished picture.

use super::Sampler;

/// 8-bit pixels, and the settings that painted them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Picture {
    /// Pixels in a row.
    pub width: u32,
    /// Rows.
    pub height: u32,
    /// Bytes in a pixel: 1 for grey, 2 for grey and alpha, 3 for RGB, 4 for RGBA.
    pub channels: usize,
    /// Rows from the top, without padding.
    pub pixels: Vec<u8>,
    /// The seed of the noise.
    pub seed: u64,
    /// The sampler that ran.
    pub sampler: Sampler,
    /// How many steps its schedule has. An edit takes only the last of them.
    pub steps: u32,
    /// The guidance, for a model that takes text.
    pub guidance: Option<f32>,
    /// The strength, for an edit.
    pub strength: Option<f64>,
}

/// Planes of values in [−1, 1] as pixels, rounded as diffusers rounds them.
pub fn interleave(planes: &[f32], channels: usize) -> Vec<u8> {
    let area = planes.len() / channels;
    let level = |value: f32| ((value / 2.0 + 0.5).clamp(0.0, 1.0) * 255.0).round_ties_even() as u8;
    (0..planes.len()).map(|index| level(planes[index % channels * area + index / channels])).collect()
}

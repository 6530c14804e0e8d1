//! A finished picture, and those that preview it.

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
    /// The sampler that ran. It has no meaning where `steps` is 0.
    pub sampler: Sampler,
    /// How many steps its schedule has. An edit takes only the last of them. It is 0 for a model that does
    /// not sample, such as an autoencoder.
    pub steps: u32,
    /// The guidance, for a model that takes text.
    pub guidance: Option<f32>,
    /// The strength, for an edit.
    pub strength: Option<f64>,
    /// Sentences on settings that may not have done what was meant, such as a weighted prompt read as plain text.
    pub notes: Vec<String>,
}

/// One step's guess at the finished picture. With a tiny autoencoder for previews, it has the size being painted.
/// Otherwise it has one pixel for each latent, and its colours are rough.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preview {
    /// The step that made the guess, from 1.
    pub step: u32,
    /// How many steps are taken.
    pub steps: u32,
    /// Pixels in a row.
    pub width: u32,
    /// Rows.
    pub height: u32,
    /// Bytes in a pixel, as in a [`Picture`].
    pub channels: usize,
    /// Rows from the top, without padding.
    pub pixels: Vec<u8>,
}

/// Planes of values in [−1, 1] as pixels, rounded as diffusers rounds them.
pub(super) fn interleave(planes: &[f32], channels: usize) -> Vec<u8> {
    let area = planes.len() / channels;
    let mut pixels = Vec::with_capacity(planes.len());
    for pixel in 0..area {
        for channel in 0..channels {
            let level = (planes[channel * area + pixel] / 2.0 + 0.5).clamp(0.0, 1.0);
            pixels.push((level * 255.0).round_ties_even() as u8);
        }
    }
    pixels
}

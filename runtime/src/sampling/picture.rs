//! A finished picture, and the rough ones that preview it.

use super::stepping::Stepping;
use super::table::Level;
use super::{Sampler, inconsistent};
use crate::format::Prediction;
use crate::format::recipe::{self, Process};
use crate::{Failure, Tensor};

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

/// One step's guess at the finished picture. It is made without the decoder, so it has one pixel for each
/// latent, and its colours are rough.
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

/// Makes the previews of one picture.
pub(super) struct Previewer<'a> {
    recipe: &'a recipe::Preview,
    stepping: &'a Stepping<'a>,
    guidance: f64,
    width: usize,
    height: usize,
    state_channels: usize,
}

impl<'a> Previewer<'a> {
    /// Fails unless the state has an element for each pixel of the preview.
    pub(super) fn new(
        recipe: &'a recipe::Preview,
        stepping: &'a Stepping<'a>,
        guidance: f32,
        state: &Tensor,
        picture: (u32, u32),
    ) -> Result<Self, Failure> {
        let width = picture.0.checked_div(recipe.pixels_per_element).unwrap_or(0) as usize;
        let height = picture.1.checked_div(recipe.pixels_per_element).unwrap_or(0) as usize;
        let channel_axis = if recipe.channels_last { state.shape.last() } else { state.shape.get(1) };
        let state_channels = channel_axis.copied().unwrap_or(1);
        let has_colours = !recipe.colours.is_empty() || state_channels <= 4;
        if state.data.len() / state_channels != width * height || !has_colours {
            return Err(inconsistent("has a preview that does not fit its state"));
        }
        Ok(Self { recipe, stepping, guidance: guidance.into(), width, height, state_channels })
    }

    /// `state` is what the step started from. `predictions` are those without and with the prompt, or only one.
    pub(super) fn preview(&self, index: usize, state: &[f32], predictions: &[f32]) -> Preview {
        let steps = &self.stepping.table.steps;
        let (of_state, of_prediction) = self.shares(steps[index].level);
        let prompted = &predictions[predictions.len() - state.len()..];
        let area = self.width * self.height;

        // The guess at the final state has one plane for each channel, whatever the state's layout.
        let mut guess = Vec::with_capacity(state.len());
        for channel in 0..self.state_channels {
            for pixel in 0..area {
                let at = if self.recipe.channels_last {
                    pixel * self.state_channels + channel
                } else {
                    channel * area + pixel
                };
                let plain = f64::from(predictions[at]);
                let guided = plain + self.guidance * (f64::from(prompted[at]) - plain);
                guess.push((of_state * f64::from(state[at]) + of_prediction * guided) as f32);
            }
        }

        let planes = if self.recipe.colours.is_empty() { guess } else { self.colour(&guess) };
        let channels = planes.len() / area;
        Preview {
            step: index as u32 + 1,
            steps: steps.len() as u32,
            width: self.width as u32,
            height: self.height as u32,
            channels,
            pixels: interleave(&planes, channels),
        }
    }

    /// The shares of the state and of the prediction in the guess at the final state.
    fn shares(&self, level: Level) -> (f64, f64) {
        let signal = f64::from(level.signal);
        let noise = f64::from(level.noise);
        let norm = signal.hypot(noise);
        match self.stepping.process {
            Process::Flow { is_reversed, .. } => (1.0, if *is_reversed { noise } else { -noise }),
            Process::Diffusion { prediction, .. } => match prediction {
                Prediction::Epsilon => (1.0 / signal, -noise / signal),
                Prediction::VPrediction => (signal / norm.powi(2), -noise / norm),
                Prediction::Sample => (0.0, 1.0),
            },
        }
    }

    /// Planes of latents as planes of red, green and blue.
    fn colour(&self, latents: &[f32]) -> Vec<f32> {
        let area = self.width * self.height;
        let mut planes = vec![0.0; 3 * area];
        for (latent_plane, colour) in latents.chunks(area).zip(&self.recipe.colours) {
            for (plane, share) in planes.chunks_mut(area).zip(colour) {
                for (total, latent) in plane.iter_mut().zip(latent_plane) {
                    *total += share * latent;
                }
            }
        }
        planes
    }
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

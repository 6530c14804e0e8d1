//! Makes a preview of each step, from the step's guess at the final state.

use super::inconsistent;
use super::picture::{Preview, interleave};
use super::stepping::Stepping;
use super::table::Level;
use crate::artifact::Artifact;
use crate::executor::Program;
use crate::format::recipe::{self, Process};
use crate::format::{Prediction, Stage, StageSize};
use crate::progress::Observer;
use crate::stages::{Stages, read_outputs};
use crate::{Error, Failure, Tensor};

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

    /// A step's guess at the final state. `state` is what the step started from. `predictions` are those without and with
    /// the prompt, or only one.
    pub(super) fn guess(&self, index: usize, state: &[f32], predictions: &[f32]) -> Vec<f32> {
        let (of_state, of_prediction) = self.shares(self.stepping.table.steps[index].level);
        let prompted = &predictions[predictions.len() - state.len()..];
        let mut guess = Vec::with_capacity(state.len());
        for at in 0..state.len() {
            let plain = f64::from(predictions[at]);
            let guided = plain + self.guidance * (f64::from(prompted[at]) - plain);
            guess.push((of_state * f64::from(state[at]) + of_prediction * guided) as f32);
        }
        guess
    }

    /// A picture with one pixel for each element of a guess.
    pub(super) fn rough(&self, guess: &[f32]) -> Tensor {
        let mut planes = guess.to_vec();
        if self.recipe.channels_last {
            let plane = |channel: usize| guess[channel..].iter().step_by(self.state_channels);
            planes = (0..self.state_channels).flat_map(plane).copied().collect();
        }
        let data = if self.recipe.colours.is_empty() { planes } else { self.colour(&planes) };
        Tensor { shape: vec![1, data.len() / (self.width * self.height), self.height, self.width], data }
    }

    pub(super) fn preview(&self, index: usize, Tensor { shape, data }: Tensor) -> Preview {
        Preview {
            step: index as u32 + 1,
            steps: self.stepping.table.steps.len() as u32,
            width: shape[3] as u32,
            height: shape[2] as u32,
            channels: shape[1],
            pixels: interleave(&data, shape[1]),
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

/// The stage that makes sharp previews.
pub(super) struct Decoder<'a> {
    stage: &'a Stage,
    size: &'a StageSize,
}

impl<'a> Decoder<'a> {
    /// It is loaded before the denoiser, which takes its memory back if both do not fit.
    pub(super) fn load(
        artifact: &'a Artifact,
        stages: &mut Stages,
        name: &str,
        state: &Tensor,
        picture: (u32, u32),
        observer: &mut Observer<'_>,
    ) -> Result<Self, Failure> {
        let misfit = || inconsistent("has a preview that does not fit its state");
        let stage = artifact.index.stages.iter().find(|stage| stage.name == name).ok_or_else(misfit)?;
        let size = stage.sizes.iter().find(|size| size.picture == Some(picture)).ok_or_else(misfit)?;
        let ([input], [output]) = (&size.inputs[..], &size.outputs[..]) else { return Err(misfit()) };
        if input.shape != state.shape || !matches!(output.shape[..], [1, 1..=4, _, _]) {
            return Err(misfit());
        }
        match stages.executor(artifact, stage, size, observer) {
            Ok(_) | Err(Failure { error: Error::OutOfMemory { .. }, .. }) => Ok(Self { stage, size }),
            Err(failure) => Err(failure),
        }
    }

    /// There is no picture if the stage is not on the device, or overflows. Neither should cost the caller its own.
    pub(super) fn decode(&self, stages: &Stages, guess: &[f32]) -> Result<Option<Tensor>, Failure> {
        let Some(executor) = stages.ready(self.stage, self.size) else { return Ok(None) };
        let gpu = &stages.gpu;
        executor.write(gpu, executor.input(&self.size.inputs[0].name)?, guess)?;
        executor.submit(gpu, Program::Setup)?;
        executor.submit(gpu, Program::Step)?;
        match read_outputs(gpu, executor, &self.stage.name, self.size) {
            Ok(outputs) => Ok(outputs.into_values().next()),
            Err(Failure { error: Error::NotFinite { .. }, .. }) => Ok(None),
            Err(failure) => Err(failure),
        }
    }
}

//! The parts of a recipe that samplers and tokenizers read.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A sampler's settings, or why it cannot follow the model's scheduler config.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Offer {
    Refusal(String),
    Schedule(Schedule),
}

/// One scheduler's reading of the model's config. diffusers' classes differ in their defaults, and each reads
/// only some of these fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// How a run's timesteps are chosen among the trained ones.
    pub spacing: Spacing,
    /// It is added to every timestep of the `leading` spacing.
    pub steps_offset: u32,
    /// Whether ᾱ is rescaled so that the last timestep is pure noise.
    pub zero_snr: bool,
    /// The bound on the predicted clean sample, where it is clipped.
    pub clip: Option<f32>,
    /// The variance of the noise that DDPM adds at each step.
    pub variance: Variance,
    /// Whether DDIM and PNDM end at ᾱ = 1, or at the ᾱ of timestep 0.
    pub set_alpha_to_one: bool,
    /// Whether PNDM starts without its Runge-Kutta steps.
    pub skip_prk_steps: bool,
    /// Whether it does so wherever the request has a mask.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inpaints_without_prk: bool,
    /// How the samplers that work in σ space it.
    pub sigmas: Sigmas,
    /// The last σ of any spacing but the trained one, in place of the model's.
    pub sigma_min: Option<f64>,
    /// The first σ of such a spacing, in place of the model's.
    pub sigma_max: Option<f64>,
    /// Whether the last step ends at no noise, or at that of timestep 0.
    pub ends_at_zero: bool,
    pub solver: Solver,
    /// How many timesteps a consistency model was distilled on. LCM chooses among those.
    pub original_steps: u32,
    /// What LCM multiplies a timestep by in its boundary condition.
    pub timestep_scaling: f64,
}

/// The settings of DPM-Solver++, UniPC and DEIS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Solver {
    /// Whether a step also uses the clean sample of the step before it.
    pub second_order: bool,
    /// Whether it also uses the one before that. DPM-Solver++ never does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub third_order: bool,
    /// Whether UniPC's B(h) is h, or eʰ − 1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bh1: bool,
    /// The steps whose results UniPC does not correct.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uncorrected: Vec<usize>,
    /// Whether DPM-Solver++'s second-order term is Heun's, or the midpoint's.
    pub heun: bool,
    /// Whether it is the SDE solver, which adds fresh noise at every step.
    pub stochastic: bool,
    /// Whether a run of fewer than 15 steps ends with a step of the first order.
    pub lower_order_final: bool,
    /// Whether every run does.
    pub euler_at_final: bool,
    /// Whether a timestep between two trained ones is rounded to the nearest, or down.
    pub rounds_timesteps: bool,
}

/// What a denoiser's output stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prediction {
    /// The noise in the sample.
    Epsilon,
    /// The velocity: √ᾱ times the noise, less √(1 − ᾱ) times the clean sample.
    VPrediction,
    /// The clean sample.
    Sample,
}

/// How a run's timesteps are chosen among the trained ones. It is diffusers' `timestep_spacing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Spacing {
    /// Whole strides, counted up from timestep 0.
    Leading,
    /// Even strides, counted down from the last timestep.
    Trailing,
    /// Even strides from the last timestep to timestep 0.
    Linspace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variance {
    /// The posterior's variance. diffusers' `fixed_small_log` reaches the same number by another route.
    #[serde(alias = "fixed_small_log")]
    FixedSmall,
    /// The step's β.
    FixedLarge,
}

/// How a run's levels of noise, σ, are spaced. It is diffusers' `use_karras_sigmas` and its kin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sigmas {
    /// Those of the spacing's timesteps.
    Trained,
    /// They are evenly spaced in their seventh root.
    Karras,
    /// They are evenly spaced in their logarithm.
    Exponential,
    /// They are evenly spaced quantiles of the distribution Beta(0.6, 0.6), so they crowd at both ends.
    Beta,
}

/// What the brackets in a prompt mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PromptSyntax {
    /// They are text, as in diffusers.
    #[default]
    Plain,
    /// They give weights, and `BREAK` starts a chunk, as in AUTOMATIC1111's web UI.
    A1111,
    /// Round ones give weights, as in ComfyUI.
    Comfy,
}

/// Has a setting printed and parsed by the words that the format has for it.
macro_rules! spelt_as_in_the_format {
    ($($setting:ty),*) => {$(
        impl fmt::Display for $setting {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        impl FromStr for $setting {
            type Err = Error;

            fn from_str(word: &str) -> Result<Self, Error> {
                let word = word.trim().to_lowercase();
                serde_json::from_value(word.into())
                    .map_err(|error| Error::Request(error.to_string().replace("variant", "value")))
            }
        }
    )*};
}
spelt_as_in_the_format!(Spacing, Sigmas, PromptSyntax);

/// The symbols that a word starts as: each byte, then each byte at a word's end.
pub const SYMBOLS: usize = 512;

/// Text that is one token wherever it stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddedToken {
    pub text: String,
    pub id: u32,
    /// Whether it is looked for after the prompt is normalised, or before.
    pub normalized: bool,
    /// It is set for a textual inversion, which stands for this many ids from `id` up. Such text counts only
    /// where no ASCII letter or digit touches it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vectors: Option<u16>,
}

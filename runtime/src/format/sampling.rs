//! The parts of a recipe that samplers and tokenizers read.

use serde::{Deserialize, Serialize};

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
    /// How the Euler samplers and DPM-Solver++ space σ.
    pub sigmas: Sigmas,
    /// The last σ of a Karras or exponential spacing, in place of the model's.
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

/// DPM-Solver++'s own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Solver {
    /// Whether a step also uses the clean sample of the step before it.
    pub second_order: bool,
    /// Whether that correction is Heun's, or the midpoint's.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sigmas {
    /// Those of the spacing's timesteps.
    Trained,
    /// They are evenly spaced in their seventh root.
    Karras,
    /// They are evenly spaced in their logarithm.
    Exponential,
}

/// The symbols that a word starts as: each byte, then each byte at a word's end.
pub const SYMBOLS: usize = 512;

/// Text that is one token wherever it stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddedToken {
    pub text: String,
    pub id: u32,
    /// Whether it is looked for after the prompt is normalised, or before.
    pub normalized: bool,
}

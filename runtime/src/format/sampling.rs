//! How an artifact paints: its schedules, its prompts and its latents.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// A key of `samplers`.
    pub default_sampler: String,
    pub default_steps: u32,
    pub prediction: Prediction,
    /// ᾱ for each training timestep, before any rescaling to zero terminal SNR.
    pub alphas_cumprod: Vec<f32>,
    pub samplers: BTreeMap<String, Offer>,
    /// Absent for a model that takes no prompt.
    pub text: Option<Text>,
    /// Absent for a model that denoises pixels.
    pub latents: Option<Latents>,
}

/// A sampler's settings, or why it cannot follow the model's scheduler config.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Offer {
    Refusal(String),
    Schedule(Schedule),
}

/// One scheduler's reading of the model's config. Classes differ in their defaults, and each reads
/// only some of these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub spacing: Spacing,
    pub steps_offset: u32,
    pub zero_snr: bool,
    /// The bound on the predicted clean sample, where it is clipped.
    pub clip: Option<f32>,
    pub variance: Variance,
    pub set_alpha_to_one: bool,
    pub skip_prk_steps: bool,
    pub sigmas: Sigmas,
    pub sigma_min: Option<f64>,
    pub sigma_max: Option<f64>,
    /// Whether the last step ends at no noise, or at that of timestep 0.
    pub ends_at_zero: bool,
    pub solver: Solver,
    pub original_steps: u32,
    pub timestep_scaling: f64,
}

/// DPM-Solver++'s own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Solver {
    pub second_order: bool,
    pub heun: bool,
    pub stochastic: bool,
    pub lower_order_final: bool,
    pub euler_at_final: bool,
    pub rounds_timesteps: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prediction {
    Epsilon,
    VPrediction,
    Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spacing {
    Leading,
    Trailing,
    Linspace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variance {
    /// diffusers' `fixed_small_log` reaches the same number by another route.
    #[serde(alias = "fixed_small_log")]
    FixedSmall,
    FixedLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sigmas {
    /// Those of the spacing's timesteps.
    Trained,
    Karras,
    Exponential,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Text {
    /// Their hidden states are joined along the channels, in this order.
    pub encoders: Vec<TextEncoder>,
    /// The ids in one run of an encoder, the start and end tokens among them.
    pub chunk: usize,
    /// The longest prompt, without such tokens.
    pub max_tokens: usize,
    pub default_guidance: f32,
    /// Whether an absent negative prompt is zeros, or the empty prompt.
    pub zero_negative: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextEncoder {
    pub stage: String,
    pub tokenizer: Tokenizer,
}

/// The symbols that a word starts as: each byte, then each byte at a word's end.
pub const SYMBOLS: usize = 512;

/// CLIP's byte-pair encoding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokenizer {
    /// Little-endian u32: the id of each of the [`SYMBOLS`], then for each merge, in order of
    /// rank, the ids of its left part, right part and result.
    pub file: String,
    pub sha256: String,
    pub start: u32,
    pub end: u32,
    pub pad: u32,
    pub added: Vec<AddedToken>,
}

/// Text that is one token wherever it stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddedToken {
    pub text: String,
    pub id: u32,
    /// Whether it is looked for after the prompt is normalised, or before.
    pub normalized: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latents {
    /// The decoder takes `latent / scale + shift`. Each has one number, or one for each channel.
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
    /// Whether the denoiser's sample goes on with a mask, and the latents of the masked picture.
    pub inpaints: bool,
}

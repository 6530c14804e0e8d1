//! `artifact.json`: the stages, their plans, and how to sample.

use serde::{Deserialize, Serialize};

use super::{AdapterKind, Capabilities};
use crate::Error;

pub const INDEX_FILE: &str = "artifact.json";
pub const ARTIFACT_FORMAT: &str = "diffc-artifact";
/// The version of the index and of the plans that it lists.
pub const ARTIFACT_VERSION: u32 = 1;

/// The stage that sampling runs, and its ports.
pub const DENOISER: &str = "unet";
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";

/// An autoencoder's stages, and the ports that join them.
pub const ENCODER: &str = "vae_encoder";
pub const DECODER: &str = "vae_decoder";
pub const LATENT_PARAMETERS: &str = "latent_parameters";
pub const LATENT_SAMPLE: &str = "latent_sample";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Index {
    pub format: String,
    pub version: u32,
    pub compiler: String,
    pub architecture: String,
    pub target: String,
    pub precision: String,
    pub assumptions: Vec<String>,
    pub unused: Vec<String>,
    pub stages: Vec<Stage>,
    /// Absent where the stages cannot paint.
    pub sampling: Option<Sampling>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub tensors: u64,
    pub parameters: u64,
    pub inferred: u64,
    pub pack: String,
    /// The first is the default.
    pub sizes: Vec<StageSize>,
}

impl Stage {
    /// The size with this width and height, or the default.
    pub fn size(&self, wanted: Option<(usize, usize)>) -> Result<&StageSize, Error> {
        self.sizes.iter().find(|size| wanted.is_none() || size.picture_size() == wanted).ok_or_else(|| {
            let spell = |(width, height)| format!("{width}x{height}");
            let offered: Vec<String> =
                self.sizes.iter().filter_map(StageSize::picture_size).map(spell).collect();
            Error::Request(format!(
                "the artifact has no size {}; it has {}. Compile it again with --size",
                wanted.map(spell).unwrap_or_default(),
                offered.join(", ")
            ))
        })
    }
}

/// A stage compiled for one set of input shapes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageSize {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Plans that compute the same, in order of preference.
    pub variants: Vec<Variant>,
}

impl StageSize {
    /// The width and height of the `sample` input or output, where there is one.
    pub fn picture_size(&self) -> Option<(usize, usize)> {
        match self.inputs.iter().chain(&self.outputs).find(|port| port.name == SAMPLE)?.shape[..] {
            [_, _, height, width] => Some((width, height)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub shape: Vec<usize>,
    /// An input that is zero unless it is given.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variant {
    pub name: String,
    pub tuned_for: AdapterKind,
    pub needs: Capabilities,
    pub plan: String,
}

/// The model's scheduler settings, with diffusers' meanings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    pub default_sampler: String,
    pub default_steps: u32,
    pub prediction: Prediction,
    pub spacing: Spacing,
    pub steps_offset: u32,
    /// The bound on the predicted clean sample, where it is clipped.
    pub clip: Option<f32>,
    pub variance: Variance,
    pub set_alpha_to_one: bool,
    /// ᾱ for each training timestep.
    pub alphas_cumprod: Vec<f32>,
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

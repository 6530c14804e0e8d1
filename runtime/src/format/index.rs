//! `artifact.json`: the stages, their plans, and how to sample.

use serde::{Deserialize, Serialize};

use super::{AdapterKind, Capabilities, Sampling};
use crate::Error;

pub const INDEX_FILE: &str = "artifact.json";
/// In the folder of the text encoder that it serves.
pub const TOKENIZER_FILE: &str = "tokenizer.bin";
pub const ARTIFACT_FORMAT: &str = "diffc-artifact";
/// The version of the index and of the plans that it lists.
pub const ARTIFACT_VERSION: u32 = 1;

/// The longest side of a picture.
pub const MAX_SIDE: u32 = 16_384;

/// The stage that sampling runs, and its ports.
pub const DENOISER: &str = "unet";
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";
pub const CONTEXT: &str = "encoder_hidden_states";
/// An input of a denoiser that has learnt guidance, and so needs no second prediction.
pub const GUIDANCE: &str = "guidance_scale";

/// A text encoder's ports. The denoiser takes the pooled one under the same name.
pub const INPUT_IDS: &str = "input_ids";
pub const HIDDEN_STATES: &str = "hidden_states";
pub const POOLED: &str = "text_embeds";

/// An autoencoder's stages, and the ports that join them.
pub const ENCODER: &str = "vae_encoder";
pub const DECODER: &str = "vae_decoder";
pub const LATENT_PARAMETERS: &str = "latent_parameters";
pub const LATENT_SAMPLE: &str = "latent_sample";
pub const POSTERIOR_NOISE: &str = "noise";
pub const LATENTS: &str = "latents";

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
    /// What the stages lack to paint, where that can be said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cannot_paint: Option<String>,
}

impl Index {
    pub fn sampling(&self) -> Result<&Sampling, Error> {
        self.sampling.as_ref().ok_or_else(|| cannot_paint(self.cannot_paint.as_deref()))
    }
}

/// The error for stages that do not paint, with the reason where one is known.
pub fn cannot_paint(why: Option<&str>) -> Error {
    let why = why.unwrap_or(
        "that needs a `unet` stage from a sample of 1 to 4 channels and a timestep to a prediction of the same shape",
    );
    Error::Request(format!("this model cannot paint: {why}. `diffc run` can still run its stages"))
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
    /// The first size with this width and height, or the default.
    pub fn size(&self, wanted: Option<(u32, u32)>) -> Result<&StageSize, Error> {
        self.sizes.iter().find(|size| wanted.is_none() || size.picture == wanted).ok_or_else(|| {
            Error::Request(format!(
                "the artifact has no size {}; it has {}. Compile it again with --size",
                wanted.map(spell_size).unwrap_or_default(),
                self.pictures().join(", ")
            ))
        })
    }

    /// Each picture size, as `WxH`.
    pub fn pictures(&self) -> Vec<String> {
        let mut sizes: Vec<String> =
            self.sizes.iter().filter_map(|size| size.picture.map(spell_size)).collect();
        sizes.dedup();
        sizes
    }
}

pub fn spell_size((width, height): (u32, u32)) -> String {
    format!("{width}x{height}")
}

/// A stage compiled for one set of input shapes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageSize {
    /// The width and height in pixels, for a stage that has to do with a picture.
    pub picture: Option<(u32, u32)>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Plans that compute the same, in order of preference.
    pub variants: Vec<Variant>,
}

impl StageSize {
    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub shape: Vec<usize>,
    /// An input that is zero unless it is given.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// For an input whose axis 1 may be shorter: the plan's input that takes the actual extent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub length: Option<String>,
    /// For an input of ids: they are whole numbers from 0 to one less than this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids_below: Option<u32>,
    /// For an input that is the same in every picture: its values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<Vec<f32>>,
}

impl Port {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().fold(4, |bytes, &extent| bytes.saturating_mul(extent as u64))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variant {
    pub name: String,
    pub tuned_for: AdapterKind,
    pub needs: Capabilities,
    pub plan: String,
}

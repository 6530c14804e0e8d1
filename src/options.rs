//! What a caller chooses about a compile.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use diffc_ir::{BlockFormat, DType};
use diffc_runtime::{PromptSyntax, Sampler, Settings, Sigmas, Spacing};

use crate::Error;
use crate::models::{Choices, Reading, Request};
use crate::source::Downloads;

/// The settings of a compile. Start from [`Options::default`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Where the weights' values come from.
    pub weights: Weights,
    /// The picture sizes to compile for. With none, the model's own.
    pub sizes: Vec<Size>,
    /// The stages to compile. With none, all.
    pub stages: Vec<String>,
    /// How weights are stored.
    pub precision: Precision,
    /// Which adapters the shaders are for.
    pub target: Target,
    /// What the model predicts, in place of what its scheduler config says.
    pub prediction: Option<Prediction>,
    /// A UNet in place of the model's own, in any form that a model may have. A graph may also replace a transformer.
    pub unet: Option<PathBuf>,
    /// An autoencoder, likewise.
    pub vae: Option<PathBuf>,
    /// A text encoder, likewise.
    pub text_encoder: Option<PathBuf>,
    /// The second text encoder of SDXL, SD 3 or FLUX.1, likewise.
    pub text_encoder_2: Option<PathBuf>,
    /// SD 3's T5, likewise.
    pub text_encoder_3: Option<PathBuf>,
    /// Tokenizers, in place of any that came with the model. Each goes to the next text encoder of its kind.
    pub tokenizers: Vec<PathBuf>,
    /// LoRAs to merge into the weights.
    pub loras: Vec<Lora>,
    /// LoRAs to pack beside the weights. A request chooses among them, and weighs them.
    pub adapters: Vec<Adapter>,
    /// ControlNets for a UNet of SD 1, SD 2 or SDXL, as files or diffusers folders. A request gives a hint for each, or none.
    pub controlnets: Vec<PathBuf>,
    /// A tiny autoencoder, such as TAESD, that makes the previews.
    pub preview: Option<PathBuf>,
    /// Textual inversions. A prompt calls each by its file's stem.
    pub embeddings: Vec<PathBuf>,
    /// Which layer of the text encoders gives their states, counted from the last as in A1111. 2 leaves out SD 1's
    /// last layer, and is what SD 2 and SDXL do anyway.
    pub clip_skip: Option<u32>,
    /// What the artifact paints with where a request does not say.
    pub defaults: Defaults,
    /// Whether to take a checkpoint's moving averages over its plain weights. With none, only DDPM's own
    /// checkpoints give theirs.
    pub ema: Option<bool>,
    /// The longest prompt, in tokens. With none, 225. A transformer pads every prompt to this length, which with none is its own.
    pub max_tokens: Option<u32>,
    /// How many reference pictures a request may give, for a model that edits by those. With none, 0.
    pub max_references: Option<u32>,
    /// The most that any file of the artifact may take, in MiB. With none, shards take up to 64, and other files
    /// have no limit.
    pub shard_size: Option<NonZeroU32>,
    /// Whether downloads draw a progress bar on standard error.
    pub show_downloads: bool,
    /// Whether int8 weights are signed, where their archive does not say.
    pub(crate) signed_bytes: Option<bool>,
    /// What a conditional UNet's timestep embedding divides by: 160 as in diffusers, or 159 as in
    /// sharktank. At other widths than SDXL's they stand for half the width, and one less.
    pub(crate) timestep_divisor: Option<u32>,
    /// Optional passes to leave out: `fold-int8`, `fuse`, `hoist`.
    pub(crate) skip_passes: Vec<String>,
    /// A folder to write the graph to after each pass.
    pub(crate) dump_ir: Option<PathBuf>,
    /// The size of a picture to start from. Without `sizes`, a round trip is compiled for the nearest size below it,
    /// and an edit for its shape.
    pub(crate) picture_size: Option<Size>,
    /// The size of a second pass that is about to be painted. It is compiled too.
    pub(crate) hires_size: Option<Size>,
    /// The sizes of the references that are about to be painted with. The artifact takes exactly those.
    pub(crate) reference_sizes: Vec<Size>,
}

impl Options {
    /// The settings that the back end takes.
    pub(crate) fn codegen(&self) -> diffc_codegen::Settings<'_> {
        diffc_codegen::Settings {
            storage: self.precision.storage(),
            skip_passes: &self.skip_passes,
            file_bytes: self.shard_size.map(|mebibytes| u64::from(mebibytes.get()) << 20),
        }
    }

    /// The options that the front end reads.
    pub(crate) fn request(&self) -> Request<'_> {
        let mut replacements = Vec::new();
        for (part, path) in [
            ("text_encoder", &self.text_encoder),
            ("text_encoder_2", &self.text_encoder_2),
            ("text_encoder_3", &self.text_encoder_3),
            ("unet", &self.unet),
            ("vae", &self.vae),
        ] {
            replacements.extend(path.as_deref().map(|path| (part, path)));
        }
        Request {
            weights: &self.weights,
            replacements,
            tokenizers: &self.tokenizers,
            loras: &self.loras,
            adapters: &self.adapters,
            controlnets: (!self.controlnets.is_empty()).then(|| self.controlnets.clone()),
            preview: self.preview.as_deref(),
            embeddings: &self.embeddings,
            defaults: &self.defaults,
            stages: &self.stages,
            reading: Reading {
                ema: self.ema,
                signed_bytes: self.signed_bytes,
                downloads: Downloads {
                    shows_progress: self.show_downloads,
                    prefers_half: self.precision != Precision::F32,
                },
            },
            choices: Choices {
                sizes: self.sizes.clone(),
                picture_size: self.picture_size,
                hires_size: self.hires_size,
                controlnets: 0,
                prediction: self.prediction,
                max_tokens: self.max_tokens.map(|tokens| tokens as usize),
                max_references: self.max_references,
                reference_sizes: self.reference_sizes.clone(),
                timestep_divisor: self.timestep_divisor,
                clip_skip: self.clip_skip,
                inversions: Vec::new(),
            },
        }
    }
}

/// An artifact's defaults for the [`Settings`] of the same names. What is not set is the model's own.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Settings` describes each")]
pub struct Defaults {
    pub steps: Option<u32>,
    pub guidance: Option<f32>,
    pub sampler: Option<Sampler>,
    pub spacing: Option<Spacing>,
    pub sigmas: Option<Sigmas>,
    pub prompt: Option<String>,
    pub negative: Option<String>,
    pub prompt_syntax: Option<PromptSyntax>,
}

impl Defaults {
    /// A request that gives each of them.
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = self.steps.into_iter().fold(Settings::default(), Settings::steps);
        settings = self.guidance.into_iter().fold(settings, Settings::guidance);
        settings = self.sampler.into_iter().fold(settings, Settings::sampler);
        settings = self.spacing.into_iter().fold(settings, Settings::spacing);
        settings = self.sigmas.into_iter().fold(settings, Settings::sigmas);
        settings = self.prompt.iter().fold(settings, Settings::prompt);
        settings = self.negative.iter().fold(settings, Settings::negative);
        self.prompt_syntax.into_iter().fold(settings, Settings::prompt_syntax)
    }
}

/// A LoRA's file or folder, and the weight that it is added at.
#[derive(Clone, Debug)]
pub struct Lora {
    pub(crate) path: PathBuf,
    pub(crate) weight: f32,
}

impl Lora {
    /// A weight of 1 is the LoRA as it was trained.
    pub fn new(path: impl Into<PathBuf>, weight: f32) -> Self {
        Self { path: path.into(), weight }
    }
}

/// A LoRA's file or folder, and the name by which a request chooses it.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
}

impl Adapter {
    /// The name may be any text without a colon.
    pub fn new(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), path: path.into() }
    }
}

/// Where the weights' values come from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Weights {
    /// The model's own. For a listing, a description or a graph, the artifact gets no shards.
    #[default]
    Own,
    /// A safetensors, GGUF, PyTorch, `.npz` or IRPA file, a pack's manifest, or a diffusers folder.
    File(PathBuf),
    /// Seeded values that keep activations lively, for tests and benchmarks.
    Random(u64),
}

/// How float matrices are stored. Their sums are f32 under each. Layers that arrive as int8 stay int8, and
/// those that arrive in a GGUF's blocks stay so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Exactly, and so is every activation. Under the others, some of a denoiser's largest are f16.
    F32,
    /// In half the space.
    #[default]
    F16,
    /// In a quarter of the space: bytes, with a scale for each output channel.
    Int8,
    /// In about a seventh: four bits, with a step and a zero point for each 32 weights. Sensitive layers keep eight.
    Int4,
}

/// Which adapters the shaders are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Any WebGPU device: default limits, and no optional feature.
    #[default]
    Portable,
    /// This machine's adapter, with its features and limits.
    Native,
}

/// What a denoiser's output means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prediction {
    /// The noise in the sample.
    Epsilon,
    /// The velocity.
    V,
    /// The clean sample, as SDXL-Lightning's UNet for one step gives it.
    Sample,
}

impl Precision {
    pub(crate) const ALL: [Self; 4] = [Self::F32, Self::F16, Self::Int8, Self::Int4];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    pub(crate) fn storage(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Int8 => DType::I8,
            Self::Int4 => DType::Blocks(BlockFormat::Int4),
        }
    }
}

impl Target {
    pub(crate) const ALL: [Self; 2] = [Self::Portable, Self::Native];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Native => "native",
        }
    }
}

impl Prediction {
    pub(crate) const ALL: [Self; 3] = [Self::Epsilon, Self::V, Self::Sample];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Epsilon => "epsilon",
            Self::V => "v",
            Self::Sample => "sample",
        }
    }
}

/// A picture's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    /// Pixels in a row.
    pub width: u32,
    /// Rows.
    pub height: u32,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

impl FromStr for Size {
    type Err = Error;

    /// Reads `WIDTHxHEIGHT`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let side = |text: &str| text.trim().parse().ok();
        let size = text
            .split_once(['x', 'X', '×'])
            .and_then(|(width, height)| Some(Self { width: side(width)?, height: side(height)? }));
        size.ok_or_else(|| Error::Options("a size is WIDTHxHEIGHT in pixels, such as 64x32".into()))
    }
}

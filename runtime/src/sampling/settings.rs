//! What a caller chooses about a picture.

use std::fmt;
use std::str::FromStr;

use super::references::Reference;
use super::{Hint, Hires};
use crate::Error;
use crate::adapters::Mix;
use crate::format::recipe::{CONTROL, GUIDANCE, IMAGE, MASK, NEGATIVE, PROMPT, REFERENCE, STRENGTH};
use crate::format::{PromptSyntax, Sigmas, Spacing};

/// A way from noise to a picture. Each is the diffusers scheduler of the same name, built from the
/// model's scheduler config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampler {
    /// `DDPMScheduler`, which adds fresh noise at every step.
    Ddpm,
    /// `DDIMScheduler` with η = 0, which adds none.
    Ddim,
    /// `PNDMScheduler`
    Pndm,
    /// `EulerDiscreteScheduler`
    Euler,
    /// `EulerAncestralDiscreteScheduler`, which adds fresh noise at every step.
    EulerAncestral,
    /// `DPMSolverMultistepScheduler`
    DpmPlusPlus2m,
    /// `DPMSolverMultistepScheduler` with Karras's sigmas.
    DpmPlusPlus2mKarras,
    /// `LCMScheduler`, for latent consistency models.
    Lcm,
    /// `DPMSolverMultistepScheduler` as `sde-dpmsolver++`, which adds fresh noise at every step.
    DpmPlusPlus2mSde,
    /// `UniPCMultistepScheduler`
    UniPc,
    /// `DEISMultistepScheduler`
    Deis,
    /// `HeunDiscreteScheduler`, which runs the denoiser twice in every step but the last.
    Heun,
    /// `LMSDiscreteScheduler`
    Lms,
    /// `TCDScheduler` with η = 0, which is what diffusers' pipelines give it.
    Tcd,
}

impl Sampler {
    /// Whether it follows a [`Spacing`]. The others visit the timesteps that a model was distilled on.
    pub(super) fn has_spacing(self) -> bool {
        !matches!(self, Self::Lcm | Self::Tcd)
    }

    /// Whether it follows [`Sigmas`].
    pub(super) fn has_sigmas(self) -> bool {
        self.has_spacing() && !matches!(self, Self::Ddpm | Self::Ddim | Self::Pndm | Self::EulerAncestral)
    }
}

/// Every sampler.
pub const SAMPLERS: [Sampler; 14] = [
    Sampler::Ddpm,
    Sampler::Ddim,
    Sampler::Pndm,
    Sampler::Euler,
    Sampler::EulerAncestral,
    Sampler::DpmPlusPlus2m,
    Sampler::DpmPlusPlus2mKarras,
    Sampler::DpmPlusPlus2mSde,
    Sampler::UniPc,
    Sampler::Deis,
    Sampler::Heun,
    Sampler::Lms,
    Sampler::Lcm,
    Sampler::Tcd,
];

impl fmt::Display for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ddpm => "ddpm",
            Self::Ddim => "ddim",
            Self::Pndm => "pndm",
            Self::Euler => "euler",
            Self::EulerAncestral => "euler-a",
            Self::DpmPlusPlus2m => "dpm++2m",
            Self::DpmPlusPlus2mKarras => "dpm++2m-karras",
            Self::DpmPlusPlus2mSde => "dpm++2m-sde",
            Self::UniPc => "unipc",
            Self::Deis => "deis",
            Self::Heun => "heun",
            Self::Lms => "lms",
            Self::Lcm => "lcm",
            Self::Tcd => "tcd",
        })
    }
}

impl FromStr for Sampler {
    type Err = Error;

    /// Case, spaces, hyphens and underscores do not matter, so `DPM++ 2M Karras` is a name too. So are
    /// ComfyUI's and k-diffusion's, such as `euler_ancestral` and `dpmpp_2m`.
    fn from_str(name: &str) -> Result<Self, Error> {
        let bare = |name: &str| {
            let name = name.to_lowercase().replace(|c: char| c.is_whitespace() || "-_".contains(c), "");
            name.trim_start_matches('k')
                .replace("dpmpp", "dpm++")
                .replace("ancestral", "a")
                .replace("plms", "pndm")
        };
        SAMPLERS.into_iter().find(|sampler| bare(name) == bare(&sampler.to_string())).ok_or_else(|| {
            let names = SAMPLERS.map(|sampler| sampler.to_string()).join(", ");
            Error::Request(format!("there is no sampler {name:?}; choose one of: {names}"))
        })
    }
}

/// The settings of one picture. What is not set is the artifact's default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    pub(super) seed: u64,
    pub(super) steps: Option<u32>,
    pub(super) sampler: Option<Sampler>,
    pub(super) spacing: Option<Spacing>,
    pub(super) sigmas: Option<Sigmas>,
    pub(super) prompt_syntax: Option<PromptSyntax>,
    pub(super) size: Option<(u32, u32)>,
    pub(super) prompt: Option<String>,
    pub(super) negative: Option<String>,
    pub(super) guidance: Option<f32>,
    pub(super) image: Option<Vec<u8>>,
    pub(super) mask: Option<Vec<u8>>,
    pub(super) strength: Option<f64>,
    pub(super) references: Vec<Reference>,
    pub(super) hints: Vec<Hint>,
    pub(super) adapters: Mix,
    pub(super) hires: Option<Hires>,
}

impl Settings {
    /// The noise is that of `torch.Generator().manual_seed(seed)`. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many steps to take.
    pub fn steps(self, steps: u32) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Which sampler to use.
    pub fn sampler(self, sampler: Sampler) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// Which timesteps to visit. A model for one to four steps, such as a Turbo, needs [`Spacing::Trailing`].
    pub fn spacing(self, spacing: Spacing) -> Self {
        Self { spacing: Some(spacing), ..self }
    }

    /// How to space the levels of noise, for a sampler whose scheduler in diffusers can.
    pub fn sigmas(self, sigmas: Sigmas) -> Self {
        Self { sigmas: Some(sigmas), ..self }
    }

    /// What the brackets in both prompts mean.
    pub fn prompt_syntax(self, syntax: PromptSyntax) -> Self {
        Self { prompt_syntax: Some(syntax), ..self }
    }

    /// One of the sizes that the artifact was compiled for. For an upscaler, it is the size of the [image](Self::image).
    pub fn size(self, width: u32, height: u32) -> Self {
        Self { size: Some((width, height)), ..self }
    }

    /// What to paint, for a model that takes text.
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: Some(prompt.into()), ..self }
    }

    /// What guidance steers away from.
    pub fn negative(self, negative: impl Into<String>) -> Self {
        Self { negative: Some(negative.into()), ..self }
    }

    /// How hard to steer towards the prompt. At 1 or less there is no guidance, and half the work.
    pub fn guidance(self, guidance: f32) -> Self {
        Self { guidance: Some(guidance), ..self }
    }

    /// A picture to start from: RGB bytes in rows from the top, at the size being painted. An autoencoder
    /// alone encodes and decodes it, and takes one byte in a pixel for each of its 1 to 4 channels.
    pub fn image(self, pixels: Vec<u8>) -> Self {
        Self { image: Some(pixels), ..self }
    }

    /// A byte for each pixel of the [image](Self::image). Those of 128 or more are repainted.
    pub fn mask(self, pixels: Vec<u8>) -> Self {
        Self { mask: Some(pixels), ..self }
    }

    /// The share of the steps that an edit takes, up to 1. The default is 0.8, or 1 with a mask.
    pub fn strength(self, strength: f64) -> Self {
        Self { strength: Some(strength), ..self }
    }

    /// Adds a picture to edit or draw on, for a model that takes such pictures: RGB bytes in rows from the top. Its
    /// size must be one that the artifact was compiled for, or less than a token larger on each side, which is cropped.
    /// Unless a [size](Self::size) is set, the first one gives it.
    pub fn reference(mut self, width: u32, height: u32, pixels: Vec<u8>) -> Self {
        self.references.push(Reference { width, height, pixels });
        self
    }

    /// Adds the hint of the next ControlNet. A model with ControlNets takes one for each, or none at all. Unless a
    /// [size](Self::size) is set, the first one gives it, if the artifact has that size.
    pub fn control(mut self, hint: Hint) -> Self {
        self.hints.push(hint);
        self
    }

    /// Chooses one of the artifact's adapters. A weight of 1 is the LoRA as it was trained.
    pub fn adapter(mut self, name: impl Into<String>, weight: f32) -> Self {
        self.adapters.insert(name.into(), weight);
        self
    }

    /// Adds a second pass, which enlarges the picture and repaints its detail.
    pub fn hires(self, hires: Hires) -> Self {
        Self { hires: Some(hires), ..self }
    }

    /// Whether the settings give a recipe's control.
    pub(super) fn gives(&self, control: &str) -> bool {
        if control == REFERENCE {
            return !self.references.is_empty();
        }
        if control == CONTROL {
            return self.hints.iter().any(Hint::has_effect);
        }
        self.text(control).is_some() || self.number(control).is_some() || self.pixels(control).is_some()
    }

    pub(super) fn text(&self, control: &str) -> Option<&str> {
        match control {
            PROMPT => self.prompt.as_deref(),
            NEGATIVE => self.negative.as_deref(),
            _ => None,
        }
    }

    pub(super) fn number(&self, control: &str) -> Option<f64> {
        match control {
            GUIDANCE => self.guidance.map(f64::from),
            STRENGTH => self.strength,
            _ => None,
        }
    }

    pub(super) fn pixels(&self, control: &str) -> Option<&[u8]> {
        match control {
            IMAGE => self.image.as_deref(),
            MASK => self.mask.as_deref(),
            _ => None,
        }
    }
}

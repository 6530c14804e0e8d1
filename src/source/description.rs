//! A model's structure without its weights: the configs of its parts, in diffusers' own keys.

use std::path::Path;

use serde_json::{Value, json};

use super::{Config, folder};
use crate::Result;

const FORMAT: &str = "diffc-description";
const VERSION: u32 = 1;
const CLASS_KEY: &str = "_class_name";

/// The architectures, as far as reading their files tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Unet,
    Autoencoder,
}

impl Family {
    /// The diffusers classes of the family. A config without a class is of the first.
    pub(crate) fn classes(self) -> &'static [&'static str] {
        match self {
            Self::Unet => &["UNet2DModel"],
            Self::Autoencoder => &["AutoencoderKL", "AutoencoderKLFlux2"],
        }
    }

    /// Where a description keeps the family's config.
    fn key(self) -> &'static str {
        match self {
            Self::Unet => "unet",
            Self::Autoencoder => "vae",
        }
    }

    /// A config that must be of this family, with its class made explicit.
    fn classify(self, mut config: Config) -> Result<Config> {
        config
            .clone()
            .require(CLASS_KEY, &self.classes().iter().map(|&class| class.into()).collect::<Vec<_>>())?;
        if !config.has(CLASS_KEY) {
            config.set(CLASS_KEY, self.classes()[0].into());
        }
        Ok(config)
    }

    /// The family of a diffusers config, if diffc implements its class.
    pub(crate) fn of(config: &Config) -> Result<Self> {
        let all: Vec<Value> = [Self::Unet, Self::Autoencoder]
            .iter()
            .flat_map(|family| family.classes())
            .map(|&class| class.into())
            .collect();
        config.clone().require(CLASS_KEY, &all)?;
        let is_autoencoder = match config.clone().take(CLASS_KEY, None::<String>)? {
            Some(class) => Self::Autoencoder.classes().contains(&class.as_str()),
            None => config.has("latent_channels"),
        };
        Ok(if is_autoencoder { Self::Autoencoder } else { Self::Unet })
    }
}

#[derive(Default)]
pub(crate) struct Description {
    pub(crate) model: Option<Config>,
    pub(crate) scheduler: Option<Config>,
    /// The model is one part of a larger pipeline, so what it denoises is not a picture.
    pub(crate) is_latent: bool,
}

impl Description {
    /// Whether a JSON object is a description or a diffusers config.
    pub(super) fn is_in(json: &Config) -> bool {
        json.has("format") || folder::is_model_config(json)
    }

    /// Reads a description file, or a diffusers `config.json` with the scheduler's beside it.
    pub(super) fn from_file(path: &Path, mut json: Config) -> Result<Self> {
        if folder::is_model_config(&json) {
            return Ok(Self { model: Some(json), ..folder::scheduler_beside(path)? });
        }
        json.require("format", &[FORMAT.into()])?;
        match json.take("version", 0)? {
            VERSION => {}
            0 => return Err(json.invalid(&format!("the description needs \"version\": {VERSION}"))),
            newer => {
                return Err(json.invalid(&format!("version {newer} is newer than this diffc; upgrade it")));
            }
        }
        let model = match (json.section(Family::Unet.key())?, json.section(Family::Autoencoder.key())?) {
            (Some(config), None) => Some(Family::Unet.classify(config)?),
            (None, Some(config)) => Some(Family::Autoencoder.classify(config)?),
            _ => return Err(json.invalid("a description has either a \"unet\" or a \"vae\"")),
        };
        let scheduler = json.section("scheduler")?;
        json.finish()?;
        Ok(Self { model, scheduler, is_latent: false })
    }

    /// What this lacks comes from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            model: self.model.or(other.model),
            scheduler: self.scheduler.or(other.scheduler),
            is_latent: self.is_latent || other.is_latent,
        }
    }

    /// The contents of a description file.
    pub(crate) fn to_json(family: Family, model: &Config, scheduler: Option<&Config>) -> Value {
        let mut description = json!({ "format": FORMAT, "version": VERSION, family.key(): model.to_json() });
        if let Some(scheduler) = scheduler {
            description["scheduler"] = scheduler.to_json();
        }
        description
    }
}

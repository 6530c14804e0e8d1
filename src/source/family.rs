//! The parts that a model may have, and the architectures that a config may describe.

use serde_json::Value;

use super::Config;
use crate::Result;

pub(crate) const CLASS_KEY: &str = "_class_name";
const TEXT_MODEL_TYPE: &str = "clip_text_model";

/// In the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    TextEncoder,
    /// SDXL's, which also gives the pooled state.
    TextEncoder2,
    Unet,
    Vae,
}

impl Part {
    pub(crate) const ALL: [Self; 4] = [Self::TextEncoder, Self::TextEncoder2, Self::Unet, Self::Vae];

    /// Its subfolder in a pipeline, and its key in a description.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::TextEncoder => "text_encoder",
            Self::TextEncoder2 => "text_encoder_2",
            Self::Unet => "unet",
            Self::Vae => "vae",
        }
    }

    /// The option that supplies it.
    pub(crate) fn flag(self) -> String {
        format!("--{}", self.key().replace('_', "-"))
    }

    pub(crate) fn is_text(self) -> bool {
        matches!(self, Self::TextEncoder | Self::TextEncoder2)
    }

    /// The part that a config on its own describes.
    pub(crate) fn of(config: &Config) -> Result<Self> {
        let classes: Option<Vec<String>> = config.peek("architectures", None)?;
        Ok(match Family::of(config)? {
            Family::TextEncoder
                if classes.into_iter().flatten().any(|class| class.ends_with("WithProjection")) =>
            {
                Self::TextEncoder2
            }
            Family::TextEncoder => Self::TextEncoder,
            Family::Unet | Family::ConditionalUnet => Self::Unet,
            Family::Autoencoder => Self::Vae,
        })
    }

    /// A config that must be of this part, with its class made explicit.
    pub(super) fn classify(self, mut config: Config) -> Result<Config> {
        let families = match self {
            Self::Unet if config.has("cross_attention_dim") => &[Family::ConditionalUnet, Family::Unet][..],
            Self::Unet => &[Family::Unet, Family::ConditionalUnet],
            Self::Vae => &[Family::Autoencoder],
            _ => {
                config.require("model_type", &[TEXT_MODEL_TYPE.into()])?;
                config.set("model_type", TEXT_MODEL_TYPE.into());
                return Ok(config);
            }
        };
        let classes = Family::classes_of(families);
        config.clone().require(CLASS_KEY, &classes)?;
        if !config.has(CLASS_KEY) {
            config.set(CLASS_KEY, classes[0].clone());
        }
        Ok(config)
    }
}

/// The architectures, as far as reading their files tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Unet,
    ConditionalUnet,
    Autoencoder,
    TextEncoder,
}

impl Family {
    /// The classes of the family. A config without a class is of the first.
    pub(crate) fn classes(self) -> &'static [&'static str] {
        match self {
            Self::Unet => &["UNet2DModel"],
            Self::ConditionalUnet => &["UNet2DConditionModel"],
            Self::Autoencoder => &["AutoencoderKL", "AutoencoderKLFlux2"],
            Self::TextEncoder => &["CLIPTextModel", "CLIPTextModelWithProjection"],
        }
    }

    fn classes_of(families: &[Self]) -> Vec<Value> {
        families.iter().flat_map(|family| family.classes()).map(|&class| class.into()).collect()
    }

    /// The family of a diffusers or transformers config, if diffc implements its class.
    pub(crate) fn of(config: &Config) -> Result<Self> {
        if config.has("model_type") {
            return config
                .clone()
                .require("model_type", &[TEXT_MODEL_TYPE.into()])
                .map(|()| Self::TextEncoder);
        }
        let families = [Self::Unet, Self::ConditionalUnet, Self::Autoencoder];
        config.clone().require(CLASS_KEY, &Self::classes_of(&families))?;
        let class = config.peek(CLASS_KEY, String::new())?;
        Ok(match families.into_iter().find(|family| family.classes().contains(&class.as_str())) {
            Some(family) => family,
            None if config.has("latent_channels") => Self::Autoencoder,
            None if config.has("cross_attention_dim") => Self::ConditionalUnet,
            None => Self::Unet,
        })
    }
}

/// Whether a JSON object is a network's config, of a class that diffc may or may not implement.
pub(super) fn is_model_config(json: &Config) -> bool {
    json.has(CLASS_KEY)
        || json.has("block_out_channels")
        || json.peek("model_type", String::new()).is_ok_and(|own| own == TEXT_MODEL_TYPE)
}

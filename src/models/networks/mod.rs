//! The networks that families are made of, one folder each, and the blocks that they share.
//!
//! A network's folder has four jobs, usually a file each:
//!
//! - `config.rs` reads the network's config, in its library's own keys.
//! - `infer.rs` reads such a config off the names and shapes of a file that has none.
//! - `naming.rs` finds the network in a file, and spells its names as that file does.
//! - `mod.rs` builds its stages, and has the [`Network`] by which the loader knows it.
//!
//! A network knows no family. `Clip`, for example, is told which layer its states come from and whether
//! to pool them, and so serves as each of Stable Diffusion's text encoders.

pub(crate) mod autoencoder;
pub(crate) mod blocks;
pub(crate) mod clip;
pub(crate) mod conditional;
pub(crate) mod flux1;
pub(crate) mod flux2;
pub(crate) mod joint;
pub(crate) mod language;
mod original;
pub(crate) mod patches;
mod resnet_naming;
mod rotary;
pub(crate) mod sd3;
pub(crate) mod settings;
pub(crate) mod t5;
mod transformer;
pub(crate) mod unet2d;
pub(crate) mod upscaler;
pub(crate) mod z_image;

use serde_json::Value;

use super::naming::Naming;
use crate::Result;
use crate::source::{CLASS_KEY, Checkpoint, Config};

/// The key under which transformers' configs say what they describe.
const MODEL_TYPE_KEY: &str = "model_type";

/// What the loader knows of a network: enough to tell its config, and to find its tensors.
pub(crate) struct Network {
    /// Its classes in diffusers or transformers. The first names it in messages.
    pub(crate) classes: &'static [&'static str],
    /// For a network of transformers, each `model_type` that its configs may have. One of diffusers has none.
    pub(crate) model_types: &'static [&'static str],
    /// A key that only its configs have, which tells a config without a class.
    pub(crate) telltale_key: Option<&'static str>,
    /// A tensor that every file of it has, for the message about a file that has no known network.
    pub(crate) telltale_tensor: &'static str,
    /// How a file names it, if the file has it.
    pub(crate) find: Find,
}

pub(crate) type Find = fn(&Checkpoint) -> Result<Option<Box<dyn Naming>>>;

impl PartialEq for Network {
    fn eq(&self, other: &Self) -> bool {
        self.class() == other.class()
    }
}

impl Network {
    pub(crate) fn class(&self) -> &'static str {
        self.classes[0]
    }

    /// Which of some networks a config describes. There must be at least one.
    pub(crate) fn of(config: &Config, candidates: &[&'static Self]) -> Result<&'static Self> {
        let (of_transformers, of_diffusers): (Vec<&Self>, Vec<&Self>) =
            candidates.iter().partition(|network| !network.model_types.is_empty());

        if of_diffusers.is_empty() || !of_transformers.is_empty() && config.has(MODEL_TYPE_KEY) {
            let types: Vec<Value> = of_transformers
                .iter()
                .flat_map(|network| network.model_types)
                .map(|&own| own.into())
                .collect();
            config.clone().require(MODEL_TYPE_KEY, &types)?;
            let stated = config.peek(MODEL_TYPE_KEY, String::new())?;
            let named = of_transformers.iter().find(|network| network.model_types.contains(&stated.as_str()));
            // Only CLIP's configs are old enough to lack the key.
            let oldest = of_transformers.iter().find(|network| ***network == clip::NETWORK);
            return Ok(named.or(oldest).unwrap_or(&of_transformers[0]));
        }

        let steering = &conditional::controlnet::NETWORK;
        if steering.classes.contains(&config.peek(CLASS_KEY, String::new())?.as_str())
            && !candidates.contains(&steering)
        {
            return Err(crate::Failure::model(format!(
                "{} describes a ControlNet, which steers a model; give that model, and this as the option `controlnet`",
                config.origin()
            )));
        }
        let classes = of_diffusers.iter().flat_map(|network| network.classes);
        config.clone().require(CLASS_KEY, &classes.map(|&class| class.into()).collect::<Vec<Value>>())?;
        let stated = config.peek(CLASS_KEY, String::new())?;
        let named = of_diffusers.iter().find(|network| network.classes.contains(&stated.as_str()));
        // A later network's config may have an earlier one's key too.
        let told =
            of_diffusers.iter().rfind(|network| network.telltale_key.is_some_and(|key| config.has(key)));
        let plainest = of_diffusers.iter().find(|network| network.telltale_key.is_none());
        Ok(named.or(told).or(plainest).unwrap_or(&of_diffusers[0]))
    }

    /// Makes a config say that it is of this network, so that a description which holds it does too.
    pub(crate) fn label(&self, config: &mut Config) {
        let (key, usual) =
            self.model_types.first().map_or((CLASS_KEY, self.class()), |&first| (MODEL_TYPE_KEY, first));
        if !config.has(key) {
            config.set(key, usual.into());
        }
    }

    /// Whether a JSON object is a network's config, of a class that diffc may or may not implement.
    pub(crate) fn is_config(json: &Config, known: &[&'static Self]) -> bool {
        let stated = json.peek(MODEL_TYPE_KEY, String::new()).unwrap_or_default();
        json.has(CLASS_KEY)
            || json.has("block_out_channels")
            || known.iter().any(|network| network.model_types.contains(&stated.as_str()))
    }
}

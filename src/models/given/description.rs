//! A model's structure without its weights: the configs of its parts, in their libraries' own keys. It is a
//! file of its own, or lies in the metadata of a safetensors file.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::{Given, folder};
use crate::models::families::{all_keys, all_parts, networks_of};
use crate::models::networks::Network;
use crate::models::tokenizer::Vocabulary;
use crate::source::{Checkpoint, Config};
use crate::{Failure, Result};

const FORMAT: &str = "diffc-description";
const VERSION: u32 = 1;
const METADATA_KEY: &str = "diffc.description";

#[derive(Default)]
pub(crate) struct Description {
    /// By the parts' keys. Each says which network it describes.
    pub(crate) parts: BTreeMap<&'static str, Config>,
    /// A config that was found on its own, so that only its class tells which part it describes.
    pub(crate) lone_config: Option<Config>,
    pub(crate) scheduler: Option<Config>,
    /// The settings of `model_index.json` that may change a picture.
    pub(crate) pipeline: Option<Config>,
    pub(crate) surroundings: Surroundings,
}

/// What the folder around a lone part tells about it.
#[derive(Default)]
pub(crate) struct Surroundings {
    /// It is the denoiser of a larger pipeline, so what it denoises is not a picture.
    pub(crate) is_latent: bool,
    /// For a text encoder, the keys of the pipeline's other text encoders.
    pub(crate) neighbours: Vec<&'static str>,
}

pub(super) fn is_config(json: &Config) -> bool {
    Network::is_config(json, &networks_of(all_parts()))
}

impl Description {
    /// Whether a JSON object is a description or a network's config.
    pub(super) fn is_in(json: &Config) -> bool {
        json.has("format") || is_config(json)
    }

    /// Reads a description file, or a `config.json` with the scheduler's beside it.
    pub(super) fn from_file(path: &Path, mut json: Config) -> Result<Self> {
        if is_config(&json) {
            // The weights that it describes lie beside it.
            if let Some(folder) = std::path::absolute(path).ok().as_deref().and_then(Path::parent) {
                crate::source::folder::note_inputs(folder);
            }
            return Ok(Self { lone_config: Some(json), ..folder::around(path)? });
        }
        json.require("format", &[FORMAT.into()])?;
        match json.take("version", 0)? {
            VERSION => {}
            0 => return Err(json.invalid(&format!("the description needs \"version\": {VERSION}"))),
            newer => {
                return Err(json.invalid(&format!("version {newer} is newer than this diffc; upgrade it")));
            }
        }

        let mut description = Self {
            scheduler: json.section("scheduler")?,
            pipeline: json.section("pipeline")?,
            ..Self::default()
        };
        for key in all_keys() {
            if let Some(mut config) = json.section(key)? {
                let candidates = networks_of(all_parts().filter(|part| part.key == key));
                Network::of(&config, &candidates)?.label(&mut config);
                description.parts.insert(key, config);
            }
        }
        if description.parts.is_empty() {
            return Err(json.invalid(&format!("a description has at least one of {:?}", all_keys())));
        }
        json.finish()?;
        Ok(description)
    }

    /// The contents of a description file.
    pub(crate) fn to_json(&self) -> Value {
        let mut description = json!({ "format": FORMAT, "version": VERSION });
        for (key, config) in &self.parts {
            description[key] = config.to_json();
        }
        for (key, config) in [("scheduler", &self.scheduler), ("pipeline", &self.pipeline)] {
            if let Some(config) = config {
                description[key] = config.to_json();
            }
        }
        description
    }
}

/// The description's version covers what is stored under this key too.
fn tokenizer_key(part: &str) -> String {
    format!("diffc.tokenizer.{part}")
}

/// The metadata that holds a description, and the vocabularies of its text encoders.
pub(crate) fn metadata(
    description: &Value,
    vocabularies: &BTreeMap<&str, Vocabulary>,
) -> BTreeMap<String, String> {
    let mut metadata = BTreeMap::from([(METADATA_KEY.into(), description.to_string())]);
    for (part, vocabulary) in vocabularies {
        metadata.insert(tokenizer_key(part), json!(vocabulary).to_string());
    }
    metadata
}

pub(super) fn is_in_metadata(file: &Checkpoint) -> bool {
    file.metadata.contains_key(METADATA_KEY)
}

pub(super) fn read_metadata(file: Checkpoint) -> Result<Given> {
    let path = &file.path;
    let mut vocabularies = BTreeMap::new();
    for key in all_keys() {
        if let Some(text) = file.metadata.get(&tokenizer_key(key)) {
            let vocabulary = serde_json::from_str(text).map_err(|error| {
                Failure::model(format!("{path:?} has a damaged tokenizer in its metadata: {error}"))
            })?;
            vocabularies.insert(key, vocabulary);
        }
    }
    let description = Description::from_file(path, Config::parse(path, &file.metadata[METADATA_KEY])?)?;
    Ok(Given { description, vocabularies, file: Some(file), ..Given::default() })
}

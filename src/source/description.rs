//! A model's structure without its weights: the configs of its parts, in their libraries' own keys.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::family::is_model_config;
use super::{Config, Part, folder};
use crate::Result;

const FORMAT: &str = "diffc-description";
const VERSION: u32 = 1;

#[derive(Default)]
pub(crate) struct Description {
    /// A config that was found on its own, whose class says what it describes.
    pub(crate) model: Option<Config>,
    pub(crate) parts: BTreeMap<Part, Config>,
    pub(crate) scheduler: Option<Config>,
    /// The settings of `model_index.json` that change a picture.
    pub(crate) pipeline: Option<Config>,
    /// The model is one part of a larger pipeline, so what it denoises is not a picture.
    pub(crate) is_latent: bool,
    /// The model is the first of a pipeline's two text encoders.
    pub(crate) is_first_encoder: bool,
}

impl Description {
    /// Whether a JSON object is a description or a network's config.
    pub(super) fn is_in(json: &Config) -> bool {
        json.has("format") || is_model_config(json)
    }

    /// Reads a description file, or a `config.json` with the scheduler's beside it.
    pub(super) fn from_file(path: &Path, mut json: Config) -> Result<Self> {
        if is_model_config(&json) {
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
        let (scheduler, pipeline) = (json.section("scheduler")?, json.section("pipeline")?);
        let mut description = Self { scheduler, pipeline, ..Self::default() };
        for part in Part::ALL {
            if let Some(config) = json.section(part.key())? {
                description.parts.insert(part, part.classify(config)?);
            }
        }
        if description.parts.is_empty() {
            return Err(
                json.invalid(&format!("a description has at least one of {:?}", Part::ALL.map(Part::key)))
            );
        }
        json.finish()?;
        Ok(description)
    }

    /// The contents of a description file.
    pub(crate) fn to_json(&self) -> Value {
        let mut description = json!({ "format": FORMAT, "version": VERSION });
        let settings = [("scheduler", &self.scheduler), ("pipeline", &self.pipeline)];
        let settings = settings.into_iter().filter_map(|(key, config)| Some((key, config.as_ref()?)));
        for (key, config) in self.parts.iter().map(|(part, config)| (part.key(), config)).chain(settings) {
            description[key] = config.to_json();
        }
        description
    }
}

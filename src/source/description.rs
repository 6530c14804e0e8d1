//! A model's structure without its weights: the configs of its parts, in diffusers' own keys.

use std::path::Path;

use super::{Config, folder};
use crate::Result;

const FORMAT: &str = "diffc-description";
const VERSION: u32 = 1;

#[derive(Default)]
pub(crate) struct Description {
    pub(crate) unet: Option<Config>,
    pub(crate) scheduler: Option<Config>,
}

impl Description {
    /// Reads a description file, or a diffusers `config.json` with the scheduler's beside it.
    pub(super) fn from_file(path: &Path, mut json: Config) -> Result<Self> {
        if folder::is_model_config(&json) {
            return Ok(Self { unet: Some(json), scheduler: folder::scheduler_beside(path)? });
        }
        if json.take("format", String::new())? != FORMAT {
            return Err(json.invalid(&format!("a description has \"format\": {FORMAT:?}, and a diffusers config has \"_class_name\"; this has neither")));
        }
        match json.take("version", 0)? {
            VERSION => {}
            0 => return Err(json.invalid(&format!("the description needs \"version\": {VERSION}"))),
            newer => {
                return Err(json.invalid(&format!("version {newer} is newer than this diffc; upgrade it")));
            }
        }
        let description = Self { unet: json.section("unet")?, scheduler: json.section("scheduler")? };
        json.finish()?;
        if description.unet.is_none() {
            return Err(json.invalid("the description has no \"unet\""));
        }
        Ok(description)
    }
}

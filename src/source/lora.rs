//! A LoRA's file, and PEFT's settings for it: in the file's metadata, or in a config beside it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{Checkpoint, Config, open_weights_file};
use crate::Result;

const PEFT_STEM: &str = "adapter_model";
/// The key of the metadata where diffusers keeps PEFT's settings. Each setting's key starts with its part's name.
const SETTINGS_KEY: &str = "lora_adapter_metadata";

/// `path` is the file, or the folder that diffusers or PEFT saved it in. PEFT writes dozens of settings
/// that only steer training, so they are a plain map.
pub(crate) fn open(path: &Path) -> Result<(Checkpoint, Map<String, Value>)> {
    super::folder::note_inputs(path);
    let path = file_in(path).unwrap_or_else(|| path.into());
    let file = open_weights_file(&path)?;

    let config_path = path.with_file_name("adapter_config.json");
    let is_pefts =
        path.file_stem().is_some_and(|stem| stem == PEFT_STEM) || file.has_name_starting("base_model.model.");
    let config = if let Some(text) = file.metadata.get(SETTINGS_KEY) {
        Config::parse(&path, text)?
    } else if is_pefts && config_path.exists() {
        Config::read(&config_path)?
    } else {
        return Ok((file, Map::new()));
    };
    let settings = config.to_json().as_object().cloned().unwrap_or_default();
    Ok((file, settings))
}

/// The LoRA's file in a folder that diffusers or PEFT saved, if the path is such a folder.
fn file_in(folder: &Path) -> Option<PathBuf> {
    for stem in ["pytorch_lora_weights", PEFT_STEM] {
        for extension in ["safetensors", "bin"] {
            let file = folder.join(format!("{stem}.{extension}"));
            if file.exists() {
                return Some(file);
            }
        }
    }
    None
}

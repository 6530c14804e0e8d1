//! A LoRA's file, and PEFT's settings for it: in the file's metadata, or in a config beside it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{Checkpoint, Config, Downloads, Place, folder, hub_name, open_weights_file};
use crate::{Failure, Result};

const PEFT_STEM: &str = "adapter_model";
/// The key of the metadata where diffusers keeps PEFT's settings. Each setting's key starts with its part's name.
const SETTINGS_KEY: &str = "lora_adapter_metadata";
const PEFT_CONFIG: &str = "adapter_config.json";
/// What diffusers and PEFT call the file in a folder of theirs.
const USUAL_NAMES: [&str; 4] = [
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
];

/// PEFT writes dozens of settings that only steer training, so they are a plain map.
pub(crate) fn open(path: &Path, downloads: Downloads) -> Result<(Checkpoint, Map<String, Value>)> {
    let path = locate(path, downloads)?;
    let file = open_weights_file(&path)?;

    let config_path = path.with_file_name(PEFT_CONFIG);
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

/// The LoRA's file. `path` is that, or the folder that diffusers or PEFT saved it in, here or on the hub.
pub(crate) fn locate(path: &Path, downloads: Downloads) -> Result<PathBuf> {
    let Some(name) = hub_name(path) else {
        folder::note_inputs(path);
        return Ok(USUAL_NAMES
            .map(|name| path.join(name))
            .into_iter()
            .find(|file| file.exists())
            .unwrap_or(path.into()));
    };
    let names = name.file.clone().map_or(USUAL_NAMES.map(String::from).into(), |file| vec![file]);
    Place::Hub(name).read(downloads, |files| {
        for name in &names {
            let Some(file) = files.file(name)? else { continue };
            if let Some((subfolder, _)) = name.split_once(PEFT_STEM)
                && files.file(&format!("{subfolder}{PEFT_CONFIG}"))?.is_none()
            {
                files.note_incomplete();
            }
            return Ok(file);
        }
        Err(Failure::model("no such file"))
    })
}

//! A LoRA's file, and PEFT's settings for it: in the file's metadata, or in a config beside it.

use std::path::Path;

use serde_json::{Map, Value};

use super::{Checkpoint, Config, open_weights_file};
use crate::Result;

const PEFT_STEM: &str = "adapter_model";
/// Where diffusers keeps the settings, each behind its part's name.
const SETTINGS_KEY: &str = "lora_adapter_metadata";

/// `path` is the file, or the folder that diffusers or PEFT saved it in. PEFT writes dozens of settings
/// that only steer training, so they are a plain map.
pub(crate) fn open(path: &Path) -> Result<(Checkpoint, Map<String, Value>)> {
    super::folder::note_inputs(path);
    let names = ["pytorch_lora_weights", PEFT_STEM]
        .into_iter()
        .flat_map(|stem| ["safetensors", "bin"].map(|end| path.join(format!("{stem}.{end}"))));
    let path = names.into_iter().find(|file| file.exists()).unwrap_or_else(|| path.into());
    let (file, beside) = (open_weights_file(&path)?, path.with_file_name("adapter_config.json"));
    let is_pefts =
        path.file_stem().is_some_and(|stem| stem == PEFT_STEM) || file.has_name_starting("base_model.model.");
    let config = match file.metadata.get(SETTINGS_KEY) {
        Some(text) => Some(Config::parse(&path, text)?),
        None => (is_pefts && beside.exists()).then(|| Config::read(&beside)).transpose()?,
    };
    Ok((file, config.and_then(|config| config.to_json().as_object().cloned()).unwrap_or_default()))
}

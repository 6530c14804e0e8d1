//! diffusers' folders: a pipeline with `unet/` and `scheduler/`, or the same files side by side.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Checkpoint, Config, Description, Source, Structure, safetensors};
use crate::error::{Error, Result};

const CONFIG: &str = "config.json";
const SCHEDULER_CONFIG: &str = "scheduler_config.json";
const WEIGHTS: [&str; 2] =
    ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"];

/// A folder here or on the hub.
pub(super) trait Folder {
    /// The folder as the user gave it.
    fn name(&self) -> String;
    /// Where a file of the folder is on this machine, if the folder has it.
    fn file(&self, name: &str) -> Result<Option<PathBuf>>;
}

pub(super) struct Local<'a>(pub(super) &'a Path);

impl Folder for Local<'_> {
    fn name(&self) -> String {
        format!("{:?}", self.0)
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        // A broken link counts as a file, so that reading it names the fault.
        Ok(Some(self.0.join(name)).filter(|path| path.symlink_metadata().is_ok()))
    }
}

/// Reads the small files first, so that a model which diffc refuses outright is not downloaded.
pub(super) fn open(folder: &dyn Folder, needs_weights: bool) -> Result<Source> {
    if let Some(path) = folder.file("model_index.json")? {
        check_pipeline(Config::read(&path)?)?;
    }
    let unet = first(folder, &["unet/", ""], &[CONFIG])?;
    let subfolders: &[&str] =
        unet.as_ref().map_or(&["unet/", ""], |(subfolder, _)| std::slice::from_ref(subfolder));
    let mut scheduler = first(folder, &["scheduler/", ""], &[SCHEDULER_CONFIG])?
        .map(|(_, path)| Config::read(&path))
        .transpose()?;
    if let (None, Some((_, config))) = (&scheduler, &unet) {
        scheduler = scheduler_beside(config)?;
    }
    let description =
        Description { unet: unet.as_ref().map(|(_, path)| Config::read(path)).transpose()?, scheduler };
    if let Some(config) = &description.unet {
        config.clone().require("_class_name", &["UNet2DModel".into()])?;
    }
    let checkpoint = (needs_weights || unet.is_none()).then(|| weights_in(folder, subfolders)).transpose()?;
    Ok(Source { structure: Structure::Described(description), checkpoint })
}

pub(super) fn weights(folder: &dyn Folder) -> Result<Checkpoint> {
    weights_in(folder, &["unet/", ""])
}

fn weights_in(folder: &dyn Folder, subfolders: &[&'static str]) -> Result<Checkpoint> {
    let (_, path) = first(folder, subfolders, &WEIGHTS)?.ok_or_else(|| {
        Error::Model(format!(
            "{} has no {}{}. Give a diffusers folder saved as one safetensors file, or name the file itself",
            folder.name(),
            if let [subfolder] = subfolders { subfolder } else { "" },
            WEIGHTS[0]
        ))
    })?;
    safetensors::open(&path)
}

/// The first of the files that exists, and its subfolder.
fn first(
    folder: &dyn Folder,
    subfolders: &[&'static str],
    names: &[&str],
) -> Result<Option<(&'static str, PathBuf)>> {
    for &subfolder in subfolders {
        for name in names {
            if let Some(path) = folder.file(&format!("{subfolder}{name}"))? {
                return Ok(Some((subfolder, path)));
            }
        }
    }
    Ok(None)
}

/// A pipeline with any other part, such as a decoder, would have its latents painted as pixels.
fn check_pipeline(mut index: Config) -> Result<()> {
    index.ignore(&["unet", "scheduler"]);
    index.finish()?;
    index.require("_class_name", &["DDPMPipeline", "DDIMPipeline", "PNDMPipeline"].map(Value::from))
}

pub(super) fn is_model_config(json: &Config) -> bool {
    json.has("_class_name") || json.has("block_out_channels")
}

/// The configs that lie beside a checkpoint file.
pub(super) fn configs_beside(file: &Path) -> Result<Description> {
    let unet = read_if_present(&file.with_file_name(CONFIG))?.filter(is_model_config);
    Ok(Description { unet, scheduler: scheduler_beside(file)? })
}

/// The scheduler config beside a file, or that of the pipeline whose `unet/` the file is in.
pub(super) fn scheduler_beside(file: &Path) -> Result<Option<Config>> {
    if let Some(config) = read_if_present(&file.with_file_name(SCHEDULER_CONFIG))? {
        return Ok(Some(config));
    }
    let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
    match file.parent().filter(|folder| folder.ends_with("unet")) {
        Some(unet) => read_if_present(&unet.with_file_name("scheduler").join(SCHEDULER_CONFIG)),
        None => Ok(None),
    }
}

fn read_if_present(path: &Path) -> Result<Option<Config>> {
    path.exists().then(|| Config::read(path)).transpose()
}

//! diffusers' folders: a pipeline with `unet/` and `scheduler/`, or one model's files side by side.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Config, Description, Family, Source, Wanted, safetensors};
use crate::error::{Error, Result};

const PIPELINE_INDEX: &str = "model_index.json";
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
pub(super) fn open(folder: &dyn Folder, wanted: Wanted) -> Result<Source> {
    if wanted != Wanted::Values
        && let Some(path) = folder.file(PIPELINE_INDEX)?
    {
        check_pipeline(Config::read(&path)?)?;
    }
    let config = first(folder, &["unet/", ""], &[CONFIG])?;
    let mut description = Description::default();
    if let Some((_, path)) = &config {
        description = Description { model: Some(Config::read(path)?), ..scheduler_beside(path)? };
    }
    let family = if wanted == Wanted::Values {
        None
    } else {
        description.model.as_ref().map(Family::of).transpose()?
    };
    if family != Some(Family::Autoencoder)
        && let Some((_, path)) = first(folder, &["scheduler/", ""], &[SCHEDULER_CONFIG])?
    {
        description.scheduler = Some(Config::read(&path)?);
    }
    if config.is_some() && wanted == Wanted::Structure {
        return Ok(Source { description, ..Source::default() });
    }

    let subfolders: &[&str] =
        config.as_ref().map_or(&["unet/", ""], |(subfolder, _)| std::slice::from_ref(subfolder));
    let (_, path) = first(folder, subfolders, &WEIGHTS)?.ok_or_else(|| {
        Error::Model(format!(
            "{} has no {}{}. Give a diffusers folder saved as one safetensors file, or name the file itself",
            folder.name(),
            if let [subfolder] = subfolders { subfolder } else { "" },
            WEIGHTS[0]
        ))
    })?;
    let mut checkpoint = safetensors::open(&path)?;
    if !path.ends_with(WEIGHTS[0]) {
        checkpoint
            .notes
            .push(format!("the weights are those of {}, since there is no {}", WEIGHTS[1], WEIGHTS[0]));
    }
    Ok(Source { graphs: None, description, checkpoint: Some(checkpoint) })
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

/// The configs that lie beside a checkpoint or a listing.
pub(super) fn configs_beside(file: &Path) -> Result<Description> {
    let model = read_if_present(&file.with_file_name(CONFIG))?.filter(is_model_config);
    Ok(Description { model, ..scheduler_beside(file)? })
}

/// The scheduler config beside a file, or what the pipeline whose `unet/` the file is in says.
pub(super) fn scheduler_beside(file: &Path) -> Result<Description> {
    let mut description = Description {
        scheduler: read_if_present(&file.with_file_name(SCHEDULER_CONFIG))?,
        ..Description::default()
    };
    let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
    if let Some(unet) = file.parent().filter(|folder| folder.ends_with("unet")) {
        description.is_latent = read_if_present(&unet.with_file_name(PIPELINE_INDEX))?
            .is_some_and(|index| check_pipeline(index).is_err());
        if description.scheduler.is_none() {
            description.scheduler =
                read_if_present(&unet.with_file_name("scheduler").join(SCHEDULER_CONFIG))?;
        }
    }
    Ok(description)
}

fn read_if_present(path: &Path) -> Result<Option<Config>> {
    path.exists().then(|| Config::read(path)).transpose()
}

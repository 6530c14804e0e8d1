//! Finds out what a `MODEL` argument is, by its content, and reads it.

mod checkpoint;
mod description;
mod folder;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod safetensors;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use diffc_ir::Graph;
use diffc_runtime::internal::Artifact;

pub(crate) use self::checkpoint::Checkpoint;
pub(crate) use self::description::Description;
pub(crate) use self::json::Config;
pub(crate) use self::safetensors::open as open_safetensors;
use crate::error::{Error, IoContext, Result};
use crate::{Options, Weights};

/// The largest description, config or graph, so that a wrong file is refused without being read.
const MAX_TEXT_BYTES: u64 = 64 << 20;

const FORMS: &str = "diffc reads a safetensors file, a diffusers folder, a Hugging Face name, a description in JSON, \
                     or a graph that starts with `diffc-ir 1`";

/// A model as its files give it.
pub(crate) struct Source {
    pub(crate) structure: Structure,
    pub(crate) checkpoint: Option<Checkpoint>,
}

pub(crate) enum Structure {
    /// The configs that were found. Without the UNet's, the checkpoint's names must tell.
    Described(Description),
    Graphs(Vec<Graph>),
}

pub(crate) fn open(model: &Path, options: &Options) -> Result<Source> {
    let needs_weights = matches!(options.weights, Weights::Own);
    match model.metadata() {
        Ok(_) if Artifact::is_at(model) => Err(Error::Model(format!(
            "{model:?} is already compiled; give the model that it was compiled from"
        ))),
        Ok(metadata) if metadata.is_dir() => folder::open(&folder::Local(model), needs_weights),
        Ok(_) => open_file(model),
        Err(error) if error.kind() == io::ErrorKind::NotFound => match hub_name(model) {
            #[cfg(feature = "hub")]
            Some((owner, name)) => hub::open(owner, name, needs_weights, options.show_downloads),
            #[cfg(not(feature = "hub"))]
            Some(_) => Err(Error::Download(format!(
                "{model:?} does not exist, and this diffc was built without its `hub` feature; download the model's folder and give that"
            ))),
            None => Err(Error::Model(format!("{model:?} does not exist; check the path. {FORMS}"))),
        },
        Err(error) => Err(error).reading(model),
    }
}

/// Reads the values that `--weights` names.
pub(crate) fn open_weights(path: &Path) -> Result<Checkpoint> {
    if !path.exists() {
        return Err(Error::Weights(format!(
            "{path:?} does not exist; --weights takes a safetensors file or a diffusers folder"
        )));
    }
    if path.is_dir() { folder::weights(&folder::Local(path)) } else { safetensors::open(path) }
}

fn open_file(path: &Path) -> Result<Source> {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(9).read_to_end(&mut start)).reading(path)?;
    if safetensors::is_start(&start) {
        let structure = Structure::Described(folder::configs_beside(path)?);
        return Ok(Source { structure, checkpoint: Some(safetensors::open(path)?) });
    }

    let unknown = || Error::Model(format!("{path:?} {}. {FORMS}", safetensors::diagnose(&start)));
    let text = read_text(path).map_err(|_| unknown())?;
    let structure = if diffc_ir::is_text_form(&text) {
        Structure::Graphs(diffc_ir::parse(&text).map_err(|error| Error::Model(format!("{path:?}, {error}")))?)
    } else if text.trim_start().starts_with('{') {
        Structure::Described(Description::from_file(path, Config::parse(path, &text)?)?)
    } else {
        return Err(unknown());
    };
    Ok(Source { structure, checkpoint: None })
}

fn read_text(path: &Path) -> Result<String> {
    if path.metadata().reading(path)?.len() > MAX_TEXT_BYTES {
        return Err(Error::Model(format!(
            "{path:?} is larger than the {} MiB that a text file may be",
            MAX_TEXT_BYTES >> 20
        )));
    }
    let text =
        File::open(path).and_then(|file| io::read_to_string(file.take(MAX_TEXT_BYTES))).reading(path)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The owner and name, if a path that does not exist looks like a model on Hugging Face.
fn hub_name(path: &Path) -> Option<(&str, &str)> {
    let (owner, name) = path.to_str()?.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = [".safetensors", ".json", ".ir", ".txt", ".bin", ".ckpt", ".pt"]
        .iter()
        .any(|end| name.ends_with(end));
    (is_word(owner) && is_word(name) && !is_file).then_some((owner, name))
}

//! Reads what one path gives: a file, a folder or a model on the hub, as configs and checkpoints.
//!
//! `source` knows the formats of files. This module knows how models are laid out in them, by the parts
//! that the families declare. A diffusers folder, for example, gives a config and a checkpoint for each part,
//! while a single file gives one checkpoint, whose parts are still to be recognised.

mod description;
mod folder;
mod foreign;

use std::collections::BTreeMap;
use std::path::Path;

use diffc_ir::Graph;

pub(super) use self::description::{Description, Surroundings, metadata};
pub(super) use self::foreign::{note_on_spares, refuse_foreign};
use super::tokenizer::Vocabulary;
use super::{Request, families, sharktank};
use crate::source::{self, Checkpoint, Contents, Downloads, Location};
use crate::{Failure, Result, Weights};

/// The options that say how to read a file.
#[derive(Clone, Copy)]
pub(crate) struct Reading {
    /// Whether to take moving averages over plain weights, if the user has said.
    pub(crate) ema: Option<bool>,
    /// Whether int8 weights are signed, if the user has said.
    pub(crate) signed_bytes: Option<bool>,
    pub(crate) downloads: Downloads,
}

/// A model as its files give it. Without graphs or a config, the checkpoint's names must tell what it is.
#[derive(Default)]
pub(super) struct Given {
    pub(super) graphs: Option<Vec<Graph>>,
    pub(super) description: Description,
    /// A file on its own, which may hold several parts.
    pub(super) file: Option<Checkpoint>,
    /// A pipeline's files, by their parts' keys.
    pub(super) part_files: BTreeMap<&'static str, Checkpoint>,
    pub(super) vocabularies: BTreeMap<&'static str, Vocabulary>,
    /// Whether a pipeline's index says that it has a ControlNet.
    pub(super) lists_controlnet: bool,
    /// What the user should know about how it was read.
    pub(super) notes: Vec<String>,
}

/// What a path is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    /// The architecture, since the values come from elsewhere.
    Structure,
    /// The tensors, whether or not diffc implements their architecture.
    Values,
    Both,
}

/// Where graphs replace some of its parts, the option `weights` is for those, unless the model has no values of its own.
pub(super) fn open_model(path: &Path, request: &Request<'_>, has_graphs: bool) -> Result<Given> {
    let replaced: Vec<&str> = request.replacements.iter().map(|&(key, _)| key).collect();
    let open_for = |wanted| open(path, wanted, &replaced, request.reading.downloads);
    let given = match request.weights {
        Weights::Own => open_for(Wanted::Both),
        Weights::File(_) if has_graphs => open_for(Wanted::Both).or_else(|_| open_for(Wanted::Structure)),
        _ => open_for(Wanted::Structure),
    };
    given?.read_as(None, request.reading)
}

/// Reads a replacement for one part. Of a pipeline's folder, only that part is read.
pub(super) fn open_part(path: &Path, key: &str, reading: Reading) -> Result<Given> {
    let mut others = families::all_keys();
    others.retain(|other| *other != key);
    open(path, Wanted::Both, &others, reading.downloads)?.read_as(None, reading)
}

/// Reads a network that no family has as a part: its file or folder, or only its config.
pub(super) fn open_add_on(path: &Path, reading: Reading) -> Result<Given> {
    open(path, Wanted::Values, &families::all_keys(), reading.downloads)?.read_as(None, reading)
}

/// The graphs in a file that has the IR's text form. A file that cannot be read fails when it is opened as a part.
pub(super) fn graphs_in(path: &Path) -> Option<Vec<Graph>> {
    match path.is_file().then(|| source::open_file(path, false, Description::is_in)) {
        Some(Ok(Contents::Graphs(graphs))) => Some(graphs),
        _ => None,
    }
}

/// Reads the values for a model that has none of its own.
pub(super) fn open_weights(path: &Path, model: &Given, reading: Reading) -> Result<Given> {
    if !path.exists() && !source::is_hub_file(path) {
        let message = format!("{path:?} does not exist; give the option `weights` a file or a folder");
        return Err(Failure::weights(message).with_setting("weights"));
    }
    open_values(path, reading.downloads)?.read_as(model.file.as_ref(), reading)
}

/// Reads one file's worth of tensors, of any architecture.
pub(crate) fn open_tensors(path: &Path) -> Result<Checkpoint> {
    open_values(path, Downloads { shows_progress: true, prefers_half: false })?.file.ok_or_else(|| {
        Failure::weights(format!(
            "{path:?} is a pipeline of several parts; give one part's subfolder, such as unet"
        ))
    })
}

fn open_values(path: &Path, downloads: Downloads) -> Result<Given> {
    let given = open(path, Wanted::Values, &[], downloads)?;
    if given.file.iter().chain(given.part_files.values()).any(Checkpoint::has_values) {
        return Ok(given);
    }
    let why =
        given.file.and_then(|listing| listing.absent).unwrap_or_else(|| "it only describes a model".into());
    Err(Failure::weights(format!(
        "{path:?} has no values: {why}. Give safetensors, a GGUF, a PyTorch checkpoint, an .npz, an IRPA archive, a whole pack \
         or a diffusers folder"
    )))
}

/// The parts that are `skipped` are not read, and so are not downloaded.
fn open(path: &Path, wanted: Wanted, skipped: &[&str], downloads: Downloads) -> Result<Given> {
    match source::locate(path)? {
        Location::Folder(place) => place.read(downloads, |files| folder::open(files, wanted, skipped)),
        Location::HubFile => {
            let mut given = open_file(&source::local_file(path, downloads)?, wanted)?;
            // What lies beside it in the hub's cache depends on earlier downloads, and must not count.
            if given.description.parts.is_empty() && given.file.is_some() {
                given.description = Description::default();
            }
            Ok(given)
        }
        Location::File(file) => open_file(&file, wanted),
        Location::Pack(manifest) => {
            // A manifest alone may be meant as a listing, but a pack's folder without shards is broken.
            let given = open_file(&manifest, wanted)?;
            if let Some(why) = given.file.as_ref().and_then(|pack| pack.absent.as_ref()) {
                return Err(Failure::weights(format!(
                    "{path:?} is not a whole pack: {why}; download them again"
                )));
            }
            Ok(given)
        }
    }
}

fn open_file(path: &Path, wanted: Wanted) -> Result<Given> {
    match source::open_file(path, wanted != Wanted::Structure, Description::is_in)? {
        Contents::Graphs(graphs) => {
            Ok(Given { graphs: Some(graphs), description: folder::around(path)?, ..Given::default() })
        }
        Contents::Settings(json) => {
            Ok(Given { description: Description::from_file(path, json)?, ..Given::default() })
        }
        Contents::Tensors(file) => {
            let has_shapes = file.names().len() == 0 || file.names().any(|name| file.shape(name).is_some());
            if wanted != Wanted::Values && !has_shapes {
                return Err(Failure::model(format!(
                    "{path:?} is an IRPA archive without shapes, so it does not tell its model; give it as the option \
                     `weights` to the model's listing or description"
                )));
            }
            if description::is_in_metadata(&file) {
                return description::read_metadata(*file);
            }
            Ok(Given { description: folder::configs_beside(path)?, file: Some(*file), ..Given::default() })
        }
    }
}

impl Given {
    /// Settles what the files leave open. `listing` is the model that they have values for.
    fn read_as(mut self, listing: Option<&Checkpoint>, reading: Reading) -> Result<Self> {
        for file in self.file.iter_mut().chain(self.part_files.values_mut()) {
            file.choose_averages(reading.ema);
            sharktank::assume_types(file, listing, reading.signed_bytes)?;
        }
        Ok(self)
    }
}

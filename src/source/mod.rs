//! Finds out what a `MODEL` argument is, by its content, and reads it.

mod checkpoint;
mod config;
mod description;
pub(crate) mod embedded;
mod family;
mod folder;
mod foreign;
mod fp8;
#[cfg(feature = "hub")]
mod hub;
mod hub_name;
mod irpa;
mod limits;
mod listing;
pub(crate) mod lora;
mod npz;
mod pipeline;
mod pytorch;
mod reading;
mod safetensors;
mod shapeless;
mod sharded;
mod tokenizer;
mod training;
pub(crate) mod trellis;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use diffc_ir::Graph;
use diffc_runtime::internal::Artifact;

pub(crate) use self::checkpoint::Checkpoint;
pub(crate) use self::config::Config;
pub(crate) use self::description::Description;
pub(crate) use self::family::{CLASS_KEY, Family, Part};
use self::hub_name::hub_name;
use self::limits::MAX_TEXT_BYTES;
use self::listing::Page;
use self::reading::InputFile;
pub(crate) use self::reading::list_inputs;
pub(crate) use self::safetensors::open as open_safetensors;
pub(crate) use self::tokenizer::Vocabulary;
use crate::error::{Error, IoContext, Result};
use crate::{Options, Weights};

/// How much of a file's start tells its form.
const START_BYTES: usize = 512;

const FORMS: &str = "diffc reads a safetensors, PyTorch, .npz or IRPA file, a diffusers folder, a Hugging Face name, a listing of \
                     names and shapes, a pack manifest, a description in JSON, or a graph that starts with `diffc-ir 1`";

/// A model as its files give it. Without graphs or a config, the checkpoint's names must tell.
#[derive(Default)]
pub(crate) struct Source {
    pub(crate) graphs: Option<Vec<Graph>>,
    pub(crate) description: Description,
    /// A file on its own, which may hold several parts.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// A pipeline's files, each of one part.
    pub(crate) files: BTreeMap<Part, Checkpoint>,
    pub(crate) vocabularies: BTreeMap<Part, Vocabulary>,
    /// What the user should know about how it was read.
    pub(crate) notes: Vec<String>,
    /// A folder lacks a file that its kind usually has, as an interrupted download does.
    is_partial: bool,
}

impl Source {
    fn with_types(mut self, listing: Option<&Checkpoint>, options: &Options) -> Result<Self> {
        let mut files = self.checkpoint.iter_mut().chain(self.files.values_mut());
        files.try_for_each(|file| {
            file.choose_averages(options.ema);
            file.assume_types(listing, options.signed_bytes)
        })?;
        Ok(self)
    }
}

/// What a source is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    /// The architecture, since the values come from elsewhere.
    Structure,
    /// The tensors, whether or not diffc implements their architecture.
    Values,
    Both,
}

pub(crate) fn open(model: &Path, options: &Options) -> Result<Source> {
    let wanted = if matches!(options.weights, Weights::Own) { Wanted::Both } else { Wanted::Structure };
    let replaced: Vec<Part> = options.replacements().map(|(part, _)| part).collect();
    open_for(model, wanted, &replaced, options.show_downloads)?.with_types(None, options)
}

/// Reads what `--vae` or its like names. Of a pipeline's folder, only that part is read.
pub(crate) fn open_part(path: &Path, part: Part, options: &Options) -> Result<Source> {
    let others: Vec<Part> = Part::ALL.into_iter().filter(|&other| other != part).collect();
    open_for(path, Wanted::Both, &others, options.show_downloads)?.with_types(None, options)
}

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn open_for(model: &Path, wanted: Wanted, replaced: &[Part], show_downloads: bool) -> Result<Source> {
    match model.metadata() {
        Ok(_) if Artifact::is_at(model) => Err(Error::Model(format!(
            "{model:?} is already compiled; give the model that it was compiled from"
        ))),
        Ok(_) if trellis::is_at(model) => {
            // A manifest alone may be meant as a listing, but a pack's folder without shards is broken.
            let source = open_file(&model.join(trellis::MANIFEST_FILE), wanted)?;
            match source.checkpoint.as_ref().and_then(|pack| pack.absent.as_ref()) {
                Some(why) => {
                    Err(Error::Weights(format!("{model:?} is not a whole pack: {why}; download them again")))
                }
                None => Ok(source),
            }
        }
        Ok(metadata) if metadata.is_dir() => {
            let files = folder::snapshot(model);
            folder::note_inputs(&files);
            folder::open(&folder::Local(&files), wanted, replaced)
        }
        Ok(_) => open_file(model, wanted),
        Err(error) if error.kind() == io::ErrorKind::NotFound => match hub_name(model) {
            #[cfg(feature = "hub")]
            Some((owner, name, revision)) => {
                hub::open(owner, name, revision, wanted, replaced, show_downloads)
            }
            #[cfg(not(feature = "hub"))]
            Some(_) => Err(Error::Download(format!(
                "{model:?} does not exist, and this diffc was built without its `hub` feature; download the model's folder and give that"
            ))),
            None => Err(Error::Model(format!("{model:?} does not exist; check the path. {FORMS}"))),
        },
        Err(error) => Err(error).reading(model),
    }
}

/// Reads a source that must have values.
fn open_values(path: &Path, show_downloads: bool) -> Result<Source> {
    let source = open_for(path, Wanted::Values, &[], show_downloads)?;
    if source.checkpoint.iter().chain(source.files.values()).any(Checkpoint::has_values) {
        return Ok(source);
    }
    let why = source
        .checkpoint
        .and_then(|listing| listing.absent)
        .unwrap_or_else(|| "it only describes a model".into());
    Err(Error::Weights(format!(
        "{path:?} has no values: {why}. Give safetensors, a PyTorch checkpoint, an .npz, an IRPA archive, a whole pack or a diffusers folder"
    )))
}

/// Reads one file's worth of tensors, of any architecture.
pub(crate) fn open_tensors(path: &Path) -> Result<Checkpoint> {
    open_values(path, true)?.checkpoint.ok_or_else(|| {
        Error::Weights(format!(
            "{path:?} is a pipeline of several parts; give one part's subfolder, such as unet"
        ))
    })
}

/// Reads what `--weights` names, for a model.
pub(crate) fn open_weights(path: &Path, model: &Source, options: &Options) -> Result<Source> {
    if !path.exists() {
        return Err(Error::Weights(format!("{path:?} does not exist; give --weights a file or a folder")));
    }
    open_values(path, false)?.with_types(model.checkpoint.as_ref(), options)
}

fn read_start(path: &Path) -> Result<Vec<u8>> {
    let file = InputFile::open(path)?;
    file.read(0..file.len().min(START_BYTES))
}

/// A file that is not text, by its first bytes. Fails on what is known to be no model.
fn open_binary(path: &Path) -> Result<Option<Checkpoint>> {
    let start = read_start(path)?;
    let open = match foreign::by_start(&start) {
        _ if safetensors::is_start(&start) => safetensors::open,
        _ if pytorch::is_start(&start) => pytorch::open,
        _ if start.starts_with(irpa::MAGIC) => irpa::open,
        _ if start.starts_with(npz::MAGIC) => npz::open,
        Some(what) => return Err(Error::Model(format!("{path:?} {what}"))),
        None => return Ok(None),
    };
    open(path)?.within_limits().map(Some)
}

/// A file that must hold values.
fn open_weights_file(path: &Path) -> Result<Checkpoint> {
    open_binary(path)?.ok_or_else(|| {
        Error::Model(format!("{path:?} is neither safetensors nor a PyTorch checkpoint; download it again"))
    })
}

fn open_file(path: &Path, wanted: Wanted) -> Result<Source> {
    let with_configs = |checkpoint: Checkpoint| {
        Ok(Source {
            description: folder::configs_beside(path)?,
            checkpoint: Some(checkpoint.within_limits()?),
            ..Source::default()
        })
    };
    if let Some(mut file) = open_binary(path)? {
        file.parameterization = folder::parameterization_beside(path)?;
        if wanted != Wanted::Values
            && file.names().len() > 0
            && file.names().all(|name| file.shape(name).is_none())
        {
            return Err(Error::Model(format!(
                "{path:?} is an IRPA archive without shapes, so it does not tell its model; give it as --weights \
                 to the model's listing or description"
            )));
        }
        return if embedded::is_in(&file) { embedded::read(file) } else { with_configs(file) };
    }

    let unknown = || Error::Model(format!("{path:?} is not in a form that diffc knows. {FORMS}"));
    let text = Some(read_text(path)?).filter(|text| !text.contains('\0')).ok_or_else(unknown)?;
    if diffc_ir::is_text_form(&text) {
        let graphs = diffc_ir::parse(&text).map_err(|error| Error::Model(format!("{path:?}, {error}")))?;
        return Ok(Source {
            graphs: Some(graphs),
            description: folder::scheduler_beside(path)?,
            ..Source::default()
        });
    }
    let page = Page::new(path, text);
    if listing::mlir::is_in(&page) {
        return with_configs(listing::mlir::read(&page)?);
    }
    let Some(json) = page.json_object() else {
        return with_configs(listing::lines::read(&page)?.ok_or_else(unknown)?);
    };
    let config = Config::parse(path, &json)?;
    if config.has("schema") {
        with_configs(trellis::open(&page, &json, wanted != Wanted::Structure)?)
    } else if config.has(sharded::MAP_KEY) {
        with_configs(sharded::open(path, |name| {
            Ok(Some(path.with_file_name(name)).filter(|shard| shard.exists()))
        })?)
    } else if Description::is_in(&config) {
        Ok(Source { description: Description::from_file(path, config)?, ..Source::default() })
    } else {
        with_configs(listing::json::read(&page, &json)?)
    }
}

fn read_text(path: &Path) -> Result<String> {
    let file = InputFile::open(path)?;
    if file.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::Model(format!(
            "{path:?} is no checkpoint that diffc knows, and is past the limit of {} MiB for text. {FORMS}",
            MAX_TEXT_BYTES >> 20
        )));
    }
    let bytes = file.read(0..file.len())?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    // Every reader then meets one kind of line end.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

//! The formats of files. A path goes in, and named tensors, graphs or settings come out. Nothing here knows
//! an architecture.
//!
//! A format is told by a file's content, never by its extension. `model.ckpt` starts as a zip archive with a
//! pickle in it, so [`open_file`] reads it as PyTorch's, and gives a [`Checkpoint`]. That has each tensor's name,
//! shape and type, and reads a tensor's values only when it is asked for them.

mod checkpoint;
mod config;
pub(crate) mod folder;
mod foreign;
mod fp8;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod hub_name;
mod irpa;
mod limits;
mod listing;
pub(crate) mod lora;
mod npz;
mod pytorch;
mod reading;
mod safetensors;
mod shapeless;
mod sharded;
mod training;
pub(crate) mod trellis;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use diffc_ir::Graph;
use diffc_runtime::internal::Artifact;

pub(crate) use self::checkpoint::Checkpoint;
pub(crate) use self::config::{CLASS_KEY, Config, Problem};
use self::folder::Folder;
pub(crate) use self::fp8::is_quantisers_note;
pub(crate) use self::gguf::Tokens;
use self::hub_name::HubName;
use self::limits::MAX_TEXT_BYTES;
use self::listing::Page;
use self::reading::InputFile;
pub(crate) use self::reading::{file_digest, list_inputs};
pub(crate) use self::safetensors::open as open_safetensors;
use crate::error::{Failure, IoContext, Result};

/// How much of a file's start tells its form.
const START_BYTES: usize = 512;

const FORMS: &str = "diffc reads a safetensors, GGUF, PyTorch, .npz or IRPA file, a diffusers folder, a Hugging Face name, a listing of \
                     names and shapes, a pack manifest, a description in JSON, or a graph that starts with `diffc-ir 1`";

/// The options that say how to fetch from the hub.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "nothing is downloaded"))]
pub(crate) struct Downloads {
    pub(crate) shows_progress: bool,
    /// Whether `fp16` files serve as well as those of twice their size.
    pub(crate) prefers_half: bool,
}

/// What a path names.
pub(crate) enum Location {
    File(PathBuf),
    /// A pack's folder, which is read through this manifest.
    Pack(PathBuf),
    Folder(Place),
    /// One file of a repository, which [`local_file`] fetches.
    HubFile,
}

/// Where a folder is.
pub(crate) enum Place {
    Local(PathBuf),
    Hub(HubName),
}

pub(crate) fn locate(path: &Path) -> Result<Location> {
    match path.metadata() {
        Ok(_) if Artifact::is_at(path) => Err(Failure::model(format!(
            "{path:?} is already compiled; give the model that it was compiled from"
        ))),
        Ok(_) if trellis::is_at(path) => Ok(Location::Pack(path.join(trellis::MANIFEST_FILE))),
        Ok(metadata) if metadata.is_dir() => Ok(Location::Folder(Place::Local(folder::snapshot(path)))),
        Ok(_) => Ok(Location::File(path.into())),
        Err(error) => match hub_name(path) {
            Some(name) if name.file.is_some() => Ok(Location::HubFile),
            Some(name) => Ok(Location::Folder(Place::Hub(name))),
            None if error.kind() == io::ErrorKind::NotFound => {
                Err(Failure::model(format!("{path:?} does not exist; check the path. {FORMS}")))
            }
            None => Err(error).reading(path),
        },
    }
}

/// What a path names on the hub, if it names nothing here. On Windows an address is not even a valid path.
fn hub_name(path: &Path) -> Option<HubName> {
    let is_absent =
        |error: io::Error| matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename);
    HubName::of(path).filter(|_| path.metadata().is_err_and(is_absent))
}

pub(crate) fn is_on_hub(path: &Path) -> bool {
    hub_name(path).is_some()
}

pub(crate) fn is_hub_file(path: &Path) -> bool {
    hub_name(path).is_some_and(|name| name.file.is_some())
}

/// The path itself, or else the place in the hub's cache of the file that it names, which is fetched if need be.
pub(crate) fn local_file(path: &Path, downloads: Downloads) -> Result<PathBuf> {
    let Some((file, name)) = hub_name(path).and_then(|name| Some((name.file.clone()?, name))) else {
        return Ok(path.into());
    };
    Place::Hub(name).read(downloads, |files| files.file(&file)?.ok_or_else(|| Failure::model("no such file")))
}

impl Place {
    /// Gives `read` the folder. For a folder on the hub it may be called again: first with the files in the cache,
    /// and then with downloads.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables, reason = "nothing is downloaded"))]
    pub(crate) fn read<T>(&self, downloads: Downloads, read: impl Fn(&dyn Folder) -> Result<T>) -> Result<T> {
        match self {
            Self::Local(path) => {
                folder::note_inputs(path);
                read(&folder::Local(path))
            }
            #[cfg(feature = "hub")]
            Self::Hub(name) => hub::open(name, downloads, read),
            #[cfg(not(feature = "hub"))]
            Self::Hub(name) => Err(Failure::download(format!(
                "\"{name}\" does not exist, and this diffc was built without its `hub` feature; download the model \
                 and give its path"
            ))),
        }
    }
}

/// What a file holds.
pub(crate) enum Contents {
    /// Tensors with values, or a listing of their names and shapes.
    Tensors(Box<Checkpoint>),
    Graphs(Vec<Graph>),
    Settings(Config),
}

/// Reads a file of any format. A pack's shards are not looked for unless values are needed. A JSON object is a
/// listing, unless `is_settings` says otherwise.
pub(crate) fn open_file(
    path: &Path,
    needs_values: bool,
    is_settings: fn(&Config) -> bool,
) -> Result<Contents> {
    let tensors = |checkpoint: Checkpoint| Ok(Contents::Tensors(Box::new(checkpoint.within_limits()?)));
    if let Some(checkpoint) = open_binary(path)? {
        return Ok(Contents::Tensors(Box::new(checkpoint)));
    }

    let unknown = || Failure::model(format!("{path:?} is not in a form that diffc knows. {FORMS}"));
    let text = read_text(path)?;
    if text.contains('\0') {
        return Err(unknown());
    }
    if diffc_ir::is_text_form(&text) {
        let graphs = diffc_ir::parse(&text).map_err(|error| Failure::model(format!("{path:?}, {error}")))?;
        return Ok(Contents::Graphs(graphs));
    }
    let page = Page::new(path, text);
    if listing::mlir::is_in(&page) {
        return tensors(listing::mlir::read(&page)?);
    }
    let Some(json) = page.json_object() else {
        return tensors(listing::lines::read(&page)?.ok_or_else(unknown)?);
    };
    let object = Config::parse(path, &json)?;
    if object.has("schema") {
        tensors(trellis::open(&page, &json, needs_values)?)
    } else if object.has(sharded::MAP_KEY) {
        tensors(sharded::open(path, |name| {
            Ok(Some(path.with_file_name(name)).filter(|shard| shard.exists()))
        })?)
    } else if is_settings(&object) {
        Ok(Contents::Settings(object))
    } else {
        tensors(listing::json::read(&page, &json)?)
    }
}

fn read_start(path: &Path) -> Result<Vec<u8>> {
    let file = InputFile::open(path)?;
    file.read(0..file.len().min(START_BYTES))
}

/// A file that is not text, by its first bytes. Fails on what is known to be no model.
pub(crate) fn open_binary(path: &Path) -> Result<Option<Checkpoint>> {
    let start = read_start(path)?;
    let open = match foreign::by_start(&start) {
        _ if start.starts_with(gguf::MAGIC) => gguf::open,
        _ if safetensors::is_start(&start) => safetensors::open,
        _ if pytorch::is_start(&start) => pytorch::open,
        _ if start.starts_with(irpa::MAGIC) => irpa::open,
        _ if start.starts_with(npz::MAGIC) => npz::open,
        Some(what) => return Err(Failure::model(format!("{path:?} {what}"))),
        None => return Ok(None),
    };
    open(path)?.within_limits().map(Some)
}

/// A file that must hold values.
pub(crate) fn open_weights_file(path: &Path) -> Result<Checkpoint> {
    open_binary(path)?.ok_or_else(|| {
        Failure::model(format!("{path:?} is neither safetensors nor a PyTorch checkpoint; download it again"))
    })
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(decode(&read_bytes(path)?).0)
}

/// A whole file, which may be as large as a text.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let file = InputFile::open(path)?;
    if file.len() as u64 > MAX_TEXT_BYTES {
        return Err(Failure::model(format!(
            "{path:?} is no checkpoint that diffc knows, and is past the limit of {} MiB for text. {FORMS}",
            MAX_TEXT_BYTES >> 20
        )));
    }
    file.read(0..file.len())
}

/// A text with one kind of line end, and whether any of its bytes were not of its encoding.
fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (text.replace("\r\n", "\n").replace('\r', "\n"), has_errors)
}

/// A text of the user's own, in which every letter counts. It may come through a pipe.
pub(crate) fn read_lines(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)).reading(path)?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Failure::options(format!(
            "{path:?} is past the limit of {} MiB for text",
            MAX_TEXT_BYTES >> 20
        )));
    }
    match decode(&bytes) {
        (text, false) if !text.contains('\0') => Ok(text),
        _ => Err(Failure::options(format!("{path:?} is not text in UTF-8; save it in that encoding"))),
    }
}

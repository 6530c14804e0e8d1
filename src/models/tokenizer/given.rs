//! What the option `tokenizer` may name: a folder, a repository on the hub, or one file of any usual form.

use std::path::Path;

use diffc_runtime::internal::recipe::TokenizerKind;

use super::{Vocabulary, files, qwen, t5};
use crate::source::{self, Checkpoint, Downloads, Location, Place};
use crate::{Failure, Result};

pub(crate) fn open(path: &Path, downloads: Downloads) -> Result<Vocabulary> {
    let found = match source::locate(path)? {
        Location::Folder(place) => in_folder(&place, downloads)?,
        Location::File(_) | Location::HubFile => in_file(&source::local_file(path, downloads)?, downloads)?,
        Location::Pack(_) => None,
    };
    found.ok_or_else(|| {
        Failure::options(format!(
            "{path:?} has no tokenizer; give the option `tokenizer` a tokenizer.json, a folder with one or with \
             vocab.json and merges.txt, a .tiktoken file, a spiece.model, or a text encoder's GGUF"
        ))
        .with_setting("tokenizer")
    })
}

fn in_folder(place: &Place, downloads: Downloads) -> Result<Option<Vocabulary>> {
    place.read(downloads, |folder| {
        // A pipeline with a T5 has CLIP's tokenizer first, and diffc carries that one.
        for subfolder in ["tokenizer_3", "tokenizer_2"] {
            let is_t5s = |vocabulary: &Vocabulary| vocabulary.kind == TokenizerKind::Unigram;
            if let Some(vocabulary) = files::read(folder, subfolder)?.filter(is_t5s) {
                return Ok(Some(vocabulary));
            }
        }
        for subfolder in ["tokenizer", ""] {
            if let Some(vocabulary) = files::read(folder, subfolder)? {
                return Ok(Some(vocabulary));
            }
        }
        folder.note_incomplete();
        Ok(None)
    })
}

fn in_file(path: &Path, downloads: Downloads) -> Result<Option<Vocabulary>> {
    if path.extension().is_some_and(|extension| extension == "model") {
        return t5::from_sentencepiece(&source::read_bytes(path)?)
            .map(Some)
            .map_err(|problem| unreadable(path, &problem));
    }
    if let Some(file) = source::open_binary(path)? {
        return carried_by(&file);
    }
    let folder = Place::Local(path.with_file_name("."));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if files::NAMES.contains(&&*name) {
        return folder.read(downloads, |folder| files::read(folder, ""));
    }
    let text = source::read_text(path)?;
    if text.trim_start().starts_with('{') {
        return folder.read(downloads, |folder| files::read_renamed(folder, &name));
    }
    qwen::from_tiktoken(&text).transpose().map_err(|problem| unreadable(path, &problem))
}

/// The tokenizer in a GGUF, if it has T5's, or one that cuts words as Qwen's does.
pub(crate) fn carried_by(file: &Checkpoint) -> Result<Option<Vocabulary>> {
    let Some(tokens) = &file.tokens else { return Ok(None) };
    let setting = |key: &str| file.metadata.get(&format!("tokenizer.ggml.{key}")).map(String::as_str);
    let read = match (setting("model"), setting("pre")) {
        (Some("t5"), _) => t5::from_gguf(tokens),
        (_, None | Some("qwen2")) if !tokens.merges.is_empty() => qwen::from_gguf(tokens),
        _ => return Ok(None),
    };
    read.map(Some).map_err(|problem| unreadable(&file.path, &problem))
}

fn unreadable(path: &Path, problem: &str) -> Failure {
    Failure::model(format!("the tokenizer in {path:?} cannot be read: {problem}. Download it again"))
}

//! Folders as diffusers and transformers save them, on this machine or on the hub.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::reading::note_input;
use super::{Checkpoint, Config, foreign, open_weights_file, sharded};
use crate::{Failure, Result};

pub(crate) const PIPELINE_INDEX: &str = "model_index.json";
pub(crate) const CONFIG: &str = "config.json";
const VARIANTS: [&str; 2] = ["fp16", "bf16"];

pub(crate) trait Folder {
    /// The folder as the user gave it.
    fn name(&self) -> String;
    fn is_local(&self) -> bool;
    /// Whether a variant in half precision is taken before the plain file, to spare a download.
    fn prefers_half(&self) -> bool {
        false
    }
    /// Where a file of the folder is on this machine, if the folder has it.
    fn file(&self, name: &str) -> Result<Option<PathBuf>>;
    /// Says that the folder lacks a file that its kind usually has, as it does after an interrupted download.
    fn note_incomplete(&self) {}
}

pub(super) struct Local<'a>(pub(super) &'a Path);

impl Folder for Local<'_> {
    fn name(&self) -> String {
        format!("{:?}", self.0)
    }

    fn is_local(&self) -> bool {
        true
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        // A broken link counts as a file, so that reading it names the fault.
        Ok(Some(self.0.join(name)).filter(|path| path.symlink_metadata().is_ok()))
    }
}

/// A JSON file of the folder, if the folder has it.
pub(crate) fn config(folder: &dyn Folder, name: &str) -> Result<Option<Config>> {
    folder.file(name)?.map(|path| Config::read(&path)).transpose()
}

/// The library that saved a network. Each has its own names for the files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Library {
    Diffusers,
    Transformers,
}

impl Library {
    /// What the names of its safetensors and of its pickles start with.
    fn stems(self) -> [&'static str; 2] {
        match self {
            Self::Diffusers => ["diffusion_pytorch_model"; 2],
            Self::Transformers => ["model", "pytorch_model"],
        }
    }

    /// The names of its weights, in order of preference: safetensors before a pickle, and full precision before
    /// a variant, unless `fp16` is preferred.
    fn weight_files(self, prefers_half: bool) -> Vec<String> {
        let variants = if prefers_half { [".fp16", "", ".bf16"] } else { ["", ".fp16", ".bf16"] };
        let mut names = Vec::new();
        for (stem, extension) in self.stems().into_iter().zip(["safetensors", "bin"]) {
            for variant in variants {
                let whole = format!("{stem}{variant}.{extension}");
                let index = format!("{stem}.{extension}.index{variant}.json");
                // Saving in shards leaves an older whole file behind, and the libraries differ on which they take.
                names.extend(if self == Self::Transformers { [whole, index] } else { [index, whole] });
            }
        }
        names
    }
}

/// The weights in the first of the subfolders that has any. A subfolder's name is empty, or ends with a slash.
pub(crate) fn weights(folder: &dyn Folder, subfolders: &[String], library: Library) -> Result<Checkpoint> {
    let usual_name = format!("{}.safetensors", library.stems()[0]);
    let Some((subfolder, path)) = first(folder, subfolders, &library.weight_files(folder.prefers_half()))?
    else {
        let place = if let [subfolder] = subfolders { subfolder.as_str() } else { "" };
        return Err(Failure::model(format!(
            "{} has no {place}{usual_name}, or its shards, variants or pickle. Give a whole diffusers folder, or name \
             the file itself; a LoRA goes with the option `lora`",
            folder.name()
        )));
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut checkpoint = if name.ends_with(".json") {
        sharded::open(&path, |shard| folder.file(&format!("{subfolder}{shard}")))?
    } else {
        open_weights_file(&path)?
    };
    let is_preferred = folder.prefers_half() && name.contains("fp16");
    if !is_preferred && VARIANTS.iter().any(|variant| name.contains(variant)) {
        // The hub may have the plain file, though an earlier download left it out.
        folder.note_incomplete();
        checkpoint
            .notes
            .push(format!("the weights are those of {subfolder}{name}, since {usual_name} is not there"));
    }
    Ok(checkpoint)
}

/// The first of the files that exists, and its subfolder. A Git LFS pointer counts only if there is nothing
/// else, since people fetch just one variant.
pub(crate) fn first(
    folder: &dyn Folder,
    subfolders: &[String],
    names: &[impl AsRef<str>],
) -> Result<Option<(String, PathBuf)>> {
    let mut pointer = None;
    for subfolder in subfolders {
        for name in names {
            if let Some(path) = folder.file(&format!("{subfolder}{}", name.as_ref()))? {
                if !foreign::is_pointer(&super::read_start(&path)?) {
                    return Ok(Some((subfolder.clone(), path)));
                }
                pointer.get_or_insert((subfolder.clone(), path));
            }
        }
    }
    Ok(pointer)
}

/// Notes as inputs the files of a folder that some run could read, whether or not this one does: other
/// parts, other variants of the weights, and the shards of any index. A picture or an earlier output
/// that lies among them is no input.
pub(crate) fn note_inputs(root: &Path) {
    for entry in entries(root) {
        for file in entries(&entry) {
            note_if_input(&file);
        }
        note_if_input(&entry);
    }
}

/// What a folder holds. It is empty for a file, and for a folder that cannot be read.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

fn note_if_input(file: &Path) {
    const SMALL_FILES: [&str; 11] = [
        CONFIG,
        PIPELINE_INDEX,
        "adapter_config.json",
        "preprocessor_config.json",
        "scheduler_config.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "added_tokens.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
    ];
    const STEMS: [&str; 4] =
        ["diffusion_pytorch_model", "pytorch_model", "pytorch_lora_weights", "adapter_model"];

    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut is_weights = false;
    if let Some((stem, _)) = name.split_once('.')
        && (name.ends_with(".safetensors") || name.ends_with(".bin"))
    {
        // People call their own files `model` too, so that name counts only beside a config of transformers.
        let is_of_transformers =
            || Config::read(&file.with_file_name(CONFIG)).is_ok_and(|config| config.has("model_type"));
        is_weights = STEMS.contains(&stem) || stem == "model" && is_of_transformers();
    }
    if is_weights || SMALL_FILES.contains(&&*name) {
        note_input(file);
    }
    if name.contains(".index.") && name.ends_with(".json") {
        note_shards(file);
    }
}

/// Notes the shards that an index lists. Reading the index notes the index itself.
fn note_shards(path: &Path) {
    let Ok(index) = Config::read(path) else { return };
    let Ok(shards) = index.peek(sharded::MAP_KEY, BTreeMap::<String, String>::new()) else { return };
    for shard in shards.values() {
        note_input(&path.with_file_name(shard));
    }
}

/// If a folder is a model's entry in the hub's cache, this gives the folder of its main branch's files. Any other
/// folder is returned as it is.
pub(super) fn snapshot(folder: &Path) -> PathBuf {
    if let Ok(text) = super::read_text(&folder.join("refs/main")) {
        let commit = text.trim();
        let files = folder.join("snapshots").join(commit);
        if commit.bytes().all(|byte| byte.is_ascii_hexdigit()) && files.is_dir() {
            return files;
        }
    }
    folder.into()
}

//! The artifacts that commands are given.

use std::path::Path;

use diffc_runtime::Model;
use diffc_runtime::internal::{Artifact, INDEX_FILE, Tools};

use super::{cache, output};
use crate::Result;
use crate::files::written::LIST_FILE;

/// Whether a path is an artifact, whole or damaged, and not a model's folder that has another tool's index.
pub(super) fn is_meant(path: &Path) -> bool {
    let is_model = ["config.json", "model_index.json"].iter().any(|file| path.join(file).exists());
    Artifact::is_at(path) || [INDEX_FILE, LIST_FILE].iter().any(|file| path.join(file).exists()) && !is_model
}

/// Opens an artifact on the best adapter, with its earlier pipelines and the verdicts of its earlier trials.
pub(super) fn open(folder: &Path) -> Result<Model> {
    let mut model = Model::load(folder)?;
    Tools(&mut model).on_overflow(|text| output::note(&format!("note: {text}")));
    if let Ok(root) = cache::root() {
        Tools(&mut model).remember_trials(&root.join(cache::TRIALS));
        // SAFETY: the folder is diffc's own, in the user's cache.
        unsafe { Tools(&mut model).cache_pipelines(&root.join(cache::PIPELINES)) };
    }
    Ok(model)
}

/// Also says which adapter that is.
pub(super) fn open_and_announce(folder: &Path) -> Result<Model> {
    let model = open(folder)?;
    output::note(&format!("adapter: {}", model.adapter()));
    Ok(model)
}

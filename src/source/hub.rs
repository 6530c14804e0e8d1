//! Fetches models by their Hugging Face name, through the cache that the hub's other clients use.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget};

use super::folder::{self, Folder};
use super::reading::note_input;
use crate::error::{Error, Failure, Result};
use crate::progress::bar_style;

/// A model that is whole in the cache is used without asking the hub. That works offline, and a
/// change upstream cannot change a compile.
pub(super) fn open<T>(
    owner: &str,
    name: &str,
    revision: Option<&str>,
    show_progress: bool,
    read: impl Fn(&dyn Folder) -> Result<T>,
) -> Result<T> {
    let client = HFClient::builder().retry_max_attempts(3).build_sync().map_err(|error| {
        Failure::download(format!(
            "cannot set up the download of {owner}/{name}: {error}. Check HF_ENDPOINT and HF_TOKEN"
        ))
    })?;
    let repository = |cached_only, suspect| Repository {
        files: client.model(owner, name),
        revision: revision.map(Into::into),
        cached_only,
        show_progress,
        suspect,
        found: RefCell::default(),
        is_incomplete: Cell::new(false),
    };

    let cache = repository(true, None);
    let cached = read(&cache);
    if cached.is_ok() && !cache.is_incomplete.get() {
        return cached;
    }
    if is_offline() {
        let problem = format!(
            "{owner}/{name} is not a local path or in the cache, and HF_HUB_OFFLINE forbids a download; unset it"
        );
        return cached.map_err(|_| Failure::download(problem));
    }
    let online = repository(false, None);
    let failure = match read(&online) {
        Ok(contents) => return Ok(contents),
        Err(failure) => failure,
    };
    match failure.error {
        // A copy in the cache that may lack some files is better than none.
        Error::Download(_) if cached.is_ok() => cached,
        Error::Model(_) if online.found.borrow().is_empty() => Err(online.not_found()),
        Error::Model(_) => match online.blamed_by(&failure) {
            Some(suspect) => read(&repository(false, Some(suspect))),
            None => Err(failure),
        },
        _ => Err(failure),
    }
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

struct Repository {
    files: HFRepositorySync<RepoTypeModel>,
    /// A branch, a tag or a commit. The default is `main`.
    revision: Option<String>,
    cached_only: bool,
    show_progress: bool,
    /// A file to fetch again, even if the cache has it.
    suspect: Option<String>,
    /// The name and path of each file that has been found. The hub gives the same answer for a missing file as
    /// for a missing model, so a model is known to be missing only if this stays empty.
    found: RefCell<Vec<(String, PathBuf)>>,
    is_incomplete: Cell<bool>,
}

impl Repository {
    /// The small file that an error names, if there is one. It is worth fetching again, since hf-hub stores
    /// whatever a download returns, even a server's error.
    fn blamed_by(&self, error: &Failure) -> Option<String> {
        let message = error.to_string();
        for (name, path) in self.found.borrow().iter() {
            if message.contains(&format!("{path:?}"))
                && path.metadata().is_ok_and(|file| file.len() < 1 << 20)
            {
                return Some(name.clone());
            }
        }
        None
    }

    /// Records a file that was found. The first one shows where the model's folder is in the cache.
    fn note_found(&self, name: &str, path: &Path) {
        let depth = name.split('/').count();
        if self.found.borrow().is_empty()
            && let Some(root) = path.ancestors().nth(depth)
        {
            folder::note_inputs(root);
            // The cache keeps the commit of each branch in a file beside its snapshots.
            note_input(&root.join("../../refs").join(self.revision.as_deref().unwrap_or("main")));
        }
        self.found.borrow_mut().push((name.into(), path.into()));
    }

    /// Words the error from downloading the file `name`.
    fn download_failure(&self, name: &str, error: HFError) -> Failure {
        let model = self.name();
        match error {
            HFError::Forbidden { .. } => Failure::download(format!(
                "Hugging Face refuses access to {model}. If it is gated, accept its terms on its page, and set HF_TOKEN to that account's"
            )),
            HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. }
            | HFError::AuthRequired { .. } => self.not_found(),
            HFError::Io(error) => Failure::download(format!(
                "cannot store {name} of {model} in the Hugging Face cache: {error}. Free some space, or set HF_HOME"
            )),
            error => {
                let mut cause: &dyn std::error::Error = &error;
                while let Some(deeper) = cause.source() {
                    cause = deeper;
                }
                Failure::download(format!(
                    "{model} is not a local path, and cannot be downloaded from Hugging Face: {cause}. Check the network \
                     connection, or give the model's folder instead"
                ))
            }
        }
    }

    fn not_found(&self) -> Failure {
        Failure::download(format!(
            "{} is not a local path, and no diffusers model of that name was found on Hugging Face. Check the name and any revision; \
             for a private or gated model, set HF_TOKEN",
            self.name()
        ))
    }
}

impl Folder for Repository {
    fn name(&self) -> String {
        let path = self.files.repo_path();
        match &self.revision {
            Some(revision) => format!("{path}@{revision}"),
            None => path,
        }
    }

    fn is_local(&self) -> bool {
        false
    }

    fn note_incomplete(&self) {
        self.is_incomplete.set(true);
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let bar = ProgressBar::hidden()
            .with_style(bar_style("{bytes}/{total_bytes}"))
            .with_message(format!("downloading {name}"));
        let shows_bar = self.show_progress && !self.cached_only;
        let progress = if shows_bar { Some(Progress::new(DownloadBar(bar.clone()))) } else { None };
        let outcome = self
            .files
            .download_file()
            .filename(name)
            .maybe_revision(self.revision.clone())
            .local_files_only(self.cached_only)
            .force_download(self.suspect.as_deref() == Some(name))
            .maybe_progress(progress)
            .send();
        bar.finish_and_clear();
        match outcome {
            Ok(path) => {
                self.note_found(name, &path);
                Ok(Some(path))
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.download_failure(name, error)),
        }
    }
}

struct DownloadBar(ProgressBar);

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                self.0.set_draw_target(ProgressDrawTarget::stderr());
            }
            DownloadEvent::Progress { files } => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum())
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}

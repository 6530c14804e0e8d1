//! Models by their Hugging Face name, through the cache that the hub's other clients use.

use std::cell::{Cell, RefCell};
use std::error::Error as _;
use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget};

use super::folder::{self, Folder};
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
    if std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
    {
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
        Error::Download(_) if cached.is_ok() => cached,
        Error::Model(_) if online.found.borrow().is_empty() => Err(online.not_found()),
        Error::Model(_) => match online.blamed_by(&failure) {
            None => Err(failure),
            suspect => read(&repository(false, suspect)),
        },
        _ => Err(failure),
    }
}

struct Repository {
    files: HFRepositorySync<RepoTypeModel>,
    /// A branch, a tag or a commit. With none, `main`.
    revision: Option<String>,
    cached_only: bool,
    show_progress: bool,
    /// A file to fetch again, even if the cache has it.
    suspect: Option<String>,
    /// Each file that has been found, and its place. The hub answers alike for a missing file and model.
    found: RefCell<Vec<(String, PathBuf)>>,
    is_incomplete: Cell<bool>,
}

impl Repository {
    /// The small file that an error names. hf-hub stores whatever a download answers, a server's error too.
    fn blamed_by(&self, error: &Failure) -> Option<String> {
        let is_blamed = |path: &PathBuf| {
            error.to_string().contains(&format!("{path:?}"))
                && path.metadata().is_ok_and(|file| file.len() < 1 << 20)
        };
        self.found.borrow().iter().find(|(_, path)| is_blamed(path)).map(|(name, _)| name.clone())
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
        self.files.repo_path()
            + &self.revision.as_ref().map(|revision| format!("@{revision}")).unwrap_or_default()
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
        let progress =
            (self.show_progress && !self.cached_only).then(|| Progress::new(DownloadBar(bar.clone())));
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
                let root = path.ancestors().nth(name.split('/').count());
                if let Some(root) = root.filter(|_| self.found.borrow().is_empty()) {
                    folder::note_inputs(root);
                }
                self.found.borrow_mut().push((name.into(), path.clone()));
                Ok(Some(path))
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::Forbidden { .. }) => Err(Failure::download(format!(
                "Hugging Face refuses access to {}. If it is gated, accept its terms on its page, and set HF_TOKEN to that account's",
                self.name()
            ))),
            Err(
                HFError::RepoNotFound { .. }
                | HFError::RevisionNotFound { .. }
                | HFError::AuthRequired { .. },
            ) => Err(self.not_found()),
            Err(HFError::Io(error)) => Err(Failure::download(format!(
                "cannot store {name} of {} in the Hugging Face cache: {error}. Free some space, or set HF_HOME",
                self.name()
            ))),
            Err(error) => {
                let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
                Err(Failure::download(format!(
                    "{} is not a local path, and cannot be downloaded from Hugging Face: {}. Check the network \
                     connection, or give the model's folder instead",
                    self.name(),
                    root.map_or_else(|| error.to_string(), ToString::to_string)
                )))
            }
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

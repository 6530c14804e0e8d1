//! Fetches models by their Hugging Face name, through the cache that the hub's other clients use.

mod cache;
mod client;

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};

use diffc_runtime::internal::hex;
use indicatif::ProgressBar;
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use self::cache::{Cache, variable};
use self::client::{Client, Facts, Fault};
use super::Downloads;
use super::folder::{self, Folder};
use super::hub_name::{HubName, is_inside};
use super::reading::note_input;
use crate::error::{Error, Failure, Result};
use crate::progress::bar_style;

/// A model that is whole in the cache is used without asking the hub. That works offline, and a
/// change upstream cannot change a compile.
pub(super) fn open<T>(
    name: &HubName,
    downloads: Downloads,
    read: impl Fn(&dyn Folder) -> Result<T>,
) -> Result<T> {
    let repository = |cached_only, suspect| Repository {
        name,
        cache: Cache::of(&name.repository),
        client: OnceCell::new(),
        cached_only,
        downloads,
        suspect,
        found: RefCell::default(),
        is_incomplete: Cell::new(false),
    };

    let cache = repository(true, None);
    let cached = read(&cache);
    if cached.is_ok() && !cache.is_incomplete.get() {
        return cached;
    }
    if is_switched_on("HF_HUB_OFFLINE") {
        let problem = format!(
            "{name} is not a local path or in the cache, and HF_HUB_OFFLINE forbids a download; unset it"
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

fn is_switched_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

struct Repository<'a> {
    name: &'a HubName,
    cache: Cache,
    /// It is made for the first request.
    client: OnceCell<Client>,
    cached_only: bool,
    downloads: Downloads,
    /// A file to fetch again, even if the cache has it.
    suspect: Option<String>,
    /// The name and path of each file that has been found. The hub gives the same answer for a missing file as
    /// for a missing model, so a model is known to be missing only if this stays empty.
    found: RefCell<Vec<(String, PathBuf)>>,
    is_incomplete: Cell<bool>,
}

impl Repository<'_> {
    /// The small file that an error names, if there is one. It is worth fetching again, since some clients store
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

    fn revision(&self) -> &str {
        self.name.revision.as_deref().unwrap_or("main")
    }

    /// Where the cache has a file of the revision's commit, or would have it.
    fn cached(&self, name: &str) -> PathBuf {
        self.cache.snapshot(&self.cache.commit(self.revision())).join(name)
    }

    fn note_found(&self, name: &str, path: &Path) {
        if self.found.borrow().is_empty() {
            folder::note_inputs(&self.cached(""));
            note_input(&self.cache.reference(self.revision()));
        }
        self.found.borrow_mut().push((name.into(), path.into()));
    }

    fn client(&self) -> Result<&Client, Fault> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let tell = |text: &str| drop(writeln!(std::io::stderr(), "{text}"));
        let client = Client::new(if self.downloads.shows_progress { tell } else { |_| {} })?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Brings a file into the cache, unless it is there at the revision's newest commit.
    fn download(&self, name: &str) -> Result<PathBuf, Fault> {
        let client = self.client()?;
        let address = client.address(&self.name.repository, self.revision(), name);
        let Facts { commit, etag, bytes } = client.facts(&address)?;
        let file = self.cache.snapshot(&commit).join(name);
        let is_suspect = self.suspect.as_deref() == Some(name);
        if file.exists() && !is_suspect {
            self.cache.set_commit(self.revision(), &commit)?;
            return Ok(file);
        }

        let lock = self.cache.lock_file(&etag)?;
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            (client.tell)(&format!("waiting for another program's download of {name:?}"));
            lock.lock()?;
        }
        let blob = self.cache.blob(&etag)?;
        if is_suspect || !blob.exists() && !file.exists() {
            let part_path = self.cache.blob(&format!("{etag}.incomplete"))?;
            // Windows cannot shorten a file that is open only for appending.
            let part =
                File::options().read(true).write(true).create(true).truncate(false).open(&part_path)?;
            let bar = self.bar(name, bytes);
            let outcome = client.fetch(&address, &part, bytes, &bar);
            bar.finish_and_clear();
            outcome?;
            if !matches_etag(&part_path, &etag)? {
                part.set_len(0)?;
                return Err(Fault::Network(format!("{name:?} arrived damaged")));
            }
            drop(part);
            fs::rename(part_path, &blob)?;
        }
        if blob.exists() {
            self.cache.link(&blob, &file)?;
        }
        self.cache.set_commit(self.revision(), &commit)?;
        Ok(file)
    }

    fn bar(&self, name: &str, bytes: Option<u64>) -> ProgressBar {
        let Some(bytes) = bytes.filter(|_| self.downloads.shows_progress) else {
            return ProgressBar::hidden();
        };
        let bar = ProgressBar::new(bytes).with_style(bar_style("{bytes}/{total_bytes}"));
        bar.with_message(format!("downloading {}", name.escape_debug()))
    }

    /// Words the fault in downloading the file `name`.
    fn download_failure(&self, name: &str, fault: Fault) -> Failure {
        let model = self.name;
        let cause = match fault {
            Fault::Status(StatusCode::UNAUTHORIZED, _) => return self.not_found(),
            Fault::Status(StatusCode::FORBIDDEN, _) => {
                return Failure::download(format!(
                    "Hugging Face refuses access to {model}. If it is gated, accept its terms on its page, and set HF_TOKEN to that account's"
                ));
            }
            Fault::Status(StatusCode::TOO_MANY_REQUESTS, pause) => {
                let when = pause.map_or("later".into(), |pause| format!("in {} s", pause.as_secs()));
                return Failure::download(format!(
                    "Hugging Face refuses {model} for now, after too many requests (429). Try again {when}, or set HF_TOKEN, which raises the rate limit"
                ));
            }
            Fault::Cache(error) => {
                return Failure::download(format!(
                    "cannot store {name} of {model} in the Hugging Face cache: {error}. Free some space, or set HF_HOME"
                ));
            }
            Fault::Status(status, _) => format!("the server answered {status}"),
            Fault::Network(cause) => cause,
        };
        Failure::download(format!(
            "{model} is not a local path, and cannot be downloaded from Hugging Face: {cause}. Check the network \
             connection and run again, which goes on from where this stopped, or give the model's folder instead"
        ))
    }

    fn not_found(&self) -> Failure {
        let (absence, kind) = if self.name.file.is_some() {
            ("does not exist", "file")
        } else {
            ("is not a local path", "diffusers model")
        };
        Failure::download(format!(
            "{} {absence}, and no {kind} of that name was found on Hugging Face. Check the name and any revision; \
             for a private or gated model, set HF_TOKEN",
            self.name
        ))
    }
}

/// A large file's ETag is its SHA-256, which shows whether its pieces make it up.
fn matches_etag(path: &Path, etag: &str) -> std::io::Result<bool> {
    if etag.len() != 64 || !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(true);
    }
    let mut reader = std::io::BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = Sha256::new();
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hex(&hasher.finalize()) == etag);
        }
        hasher.update(chunk);
        let count = chunk.len();
        reader.consume(count);
    }
}

impl Folder for Repository<'_> {
    fn name(&self) -> String {
        self.name.to_string()
    }

    fn is_local(&self) -> bool {
        false
    }

    fn prefers_half(&self) -> bool {
        self.downloads.prefers_half
    }

    fn note_incomplete(&self) {
        self.is_incomplete.set(true);
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        // An index of shards may name anything.
        if !is_inside(name) {
            return Ok(None);
        }
        let cached = Some(self.cached(name)).filter(|path| path.exists());
        let path = match self.cached_only {
            true => cached,
            false => match self.download(name) {
                Ok(path) => Some(path),
                Err(Fault::Status(StatusCode::NOT_FOUND, _)) => None,
                Err(fault) => return Err(self.download_failure(name, fault)),
            },
        };
        Ok(path.inspect(|path| self.note_found(name, path)))
    }
}

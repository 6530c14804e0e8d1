//! Every read of a model's files goes through here. That gives the list of the files that no output
//! may replace, and it catches a file that changes while it is read.
//!
//! Files are read, not mapped into memory, since a mapped file that is cut short kills the process.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use diffc_runtime::internal::hex;
use sha2::{Digest, Sha256};

use crate::error::{Failure, IoContext, Result};

thread_local! {
    /// The inputs so far, while [`list_inputs`] runs.
    static INPUTS: RefCell<Option<BTreeSet<PathBuf>>> = const { RefCell::new(None) };
    /// A model's file takes seconds to hash, and both the cache's key and a picture's record need that.
    static DIGESTS: RefCell<BTreeMap<InputFile, String>> = const { RefCell::new(BTreeMap::new()) };
}

/// Runs `open`, and also gives every file that it read or could have read.
pub(crate) fn list_inputs<T>(open: impl FnOnce() -> Result<T>) -> Result<(T, Vec<PathBuf>)> {
    INPUTS.set(Some(BTreeSet::new()));
    let opened = open();
    let inputs = INPUTS.take().unwrap_or_default();
    Ok((opened?, inputs.into_iter().collect()))
}

pub(super) fn note_input(path: &Path) {
    INPUTS.with_borrow_mut(|inputs| {
        if let Some(inputs) = inputs {
            inputs.insert(path.into());
        }
    });
}

/// A file as it was when it was opened. It holds no handle, since a model may have more shards than
/// a process may have open files.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InputFile {
    path: PathBuf,
    length: u64,
    modified: Option<SystemTime>,
}

impl InputFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        note_input(path);
        let metadata = path.metadata().reading(path)?;
        if !metadata.is_file() {
            return Err(Failure::model(format!("{path:?} is not a file")));
        }
        Ok(Self { path: path.into(), length: metadata.len(), modified: metadata.modified().ok() })
    }

    pub(super) fn len(&self) -> usize {
        self.length as usize
    }

    /// Gives `read` the file, and fails if that has changed by the time `read` is done. What `read`
    /// makes of a changed file does not count, whether it is a result or an error.
    pub(super) fn with_handle<T>(&self, read: impl FnOnce(File) -> T) -> Result<T> {
        let outcome = File::open(&self.path).map(read);
        self.check_unchanged()?;
        outcome.reading(&self.path)
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        let is_same = |now: Metadata| now.len() == self.length && now.modified().ok() == self.modified;
        if self.path.metadata().is_ok_and(is_same) {
            return Ok(());
        }
        Err(Failure::weights(format!(
            "{:?} changed while it was being read; wait until it is written, and run again",
            self.path
        )))
    }

    /// A range that lies inside the file.
    pub(super) fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.with_handle(|file| read_range(&file, range))?.reading(&self.path)
    }

    /// Its SHA-256, in hexadecimal.
    pub(super) fn digest(&self) -> Result<String> {
        const CHUNK: usize = 4 << 20;
        if let Some(digest) = DIGESTS.with_borrow(|digests| digests.get(self).cloned()) {
            return Ok(digest);
        }
        let mut hasher = Sha256::new();
        for start in (0..self.len()).step_by(CHUNK) {
            hasher.update(self.read(start..self.len().min(start + CHUNK))?);
        }
        let digest = hex(&hasher.finalize());
        DIGESTS.with_borrow_mut(|digests| digests.insert(self.clone(), digest.clone()));
        Ok(digest)
    }
}

/// A file's SHA-256, in hexadecimal.
pub(crate) fn file_digest(path: &Path) -> Result<String> {
    InputFile::open(path)?.digest()
}

pub(super) fn read_range(mut file: &File, range: Range<usize>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    file.seek(SeekFrom::Start(range.start as u64))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

//! Some hosts refuse large files. Shards and bundles are cut to fit, and this module refuses any other file that
//! does not.

use std::cell::Cell;
use std::path::Path;

use diffc_runtime::internal::Manifest;

use crate::{Error, Folder, Result};

/// At least what the list of an artifact's files spends around each name, and on its other fields.
const BYTES_BESIDE_NAME: u64 = 8;
const LIST_HEADER_BYTES: u64 = 256;

/// A folder that takes no file past a limit.
pub(crate) struct Bounded<'a> {
    folder: &'a dyn Folder,
    allowed: u64,
    /// The size that the list of the files so far would have.
    list_bytes: Cell<u64>,
}

impl<'a> Bounded<'a> {
    pub(crate) fn new(folder: &'a dyn Folder, allowed: Option<u64>) -> Self {
        Self { folder, allowed: allowed.unwrap_or(u64::MAX), list_bytes: Cell::new(LIST_HEADER_BYTES) }
    }

    /// The folder's owner writes that list last.
    pub(crate) fn check_list(&self) -> Result<()> {
        self.check("the list of its files", self.list_bytes.get())
    }

    fn check(&self, file: &str, needed: u64) -> Result<()> {
        if needed > self.allowed {
            return Err(Error::FileTooLarge { file: file.into(), needed, allowed: self.allowed });
        }
        Ok(())
    }

    fn count_in(&self, file: &str) {
        self.list_bytes.set(self.list_bytes.get() + file.len() as u64 + BYTES_BESIDE_NAME);
    }
}

impl Folder for Bounded<'_> {
    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn write_file(&self, file: &str, contents: &[u8]) -> Result<()> {
        self.check(file, contents.len() as u64)?;
        self.count_in(file);
        self.folder.write_file(file, contents)
    }

    fn record_file(&self, file: &str) {
        self.count_in(file);
        self.folder.record_file(file);
    }

    fn adopt_pack(&self, stage: &str, layout: &str) -> Result<Option<Manifest>> {
        self.folder.adopt_pack(stage, layout)
    }
}

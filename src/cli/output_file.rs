//! The single files that commands save.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::output::print;
use crate::error::{Error, IoContext, Result};

/// A file that appears whole or not at all.
pub(super) struct OutputFile(PathBuf);

impl OutputFile {
    /// Checks the place before any work is spent on the contents. It must not be one of `inputs`.
    pub(super) fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        if path.canonicalize().is_ok_and(|own| {
            inputs.into_iter().any(|input| input.canonicalize().is_ok_and(|input| input == own))
        }) {
            return Err(Error::Output(format!(
                "{path:?} is also an input, and would be lost; write to another file"
            )));
        }
        if path.is_dir() || path.file_name().is_none() {
            return Err(Error::Output(format!("{path:?} is a folder; give -o a file's name")));
        }
        let file = Self(path.into());
        if !file.folder().is_dir() {
            return Err(Error::Output(format!(
                "cannot write {path:?}: its folder does not exist; create it first"
            )));
        }
        Ok(file)
    }

    pub(super) fn folder(&self) -> &Path {
        self.0.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// Writes the file, and prints its path.
    pub(super) fn save(&self, contents: &[u8]) -> Result<()> {
        self.write(|file| file.write_all(contents).writing(&self.0))?;
        print(&self.0.display().to_string())
    }

    pub(super) fn write(&self, write_contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let fill = |file: &fs::File| {
            let mut file = BufWriter::new(file);
            write_contents(&mut file)?;
            file.flush().writing(&self.0)
        };
        // A rename would replace a device, or a link instead of the file that it leads to.
        let place = Self(self.0.canonicalize().unwrap_or_else(|_| self.0.clone()));
        if place.0.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return fill(&fs::File::create(&self.0).writing(&self.0)?);
        }
        let draft = tempfile::Builder::new()
            .prefix(".diffc-")
            .make_in(place.folder(), |path| fs::File::create_new(path))
            .writing(&self.0)?;
        fill(draft.as_file())?;
        draft.persist(&place.0).map(drop).map_err(io::Error::from).writing(&self.0)
    }
}

//! The files that a run reads or could read, which no output may replace.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::written;
use crate::{Failure, Result};

#[derive(Default)]
pub(crate) struct Inputs {
    files: Vec<PathBuf>,
    artifact: Option<PathBuf>,
    /// An artifact has thousands of files, so they are looked at only once an output's place is taken.
    identities: OnceCell<HashSet<Identity>>,
}

impl Inputs {
    pub(crate) fn of_files<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        Self { files: files.into_iter().cloned().collect(), ..Self::default() }
    }

    /// Adds every file that diffc wrote in an artifact.
    pub(crate) fn and_artifact(self, folder: &Path) -> Self {
        Self { files: self.files, artifact: Some(folder.into()), identities: OnceCell::new() }
    }

    /// Fails if the path leads to an input, under whatever name.
    pub(crate) fn refuse(&self, output: &Path) -> Result<()> {
        let Some(output_identity) = identity(output) else { return Ok(()) };
        if self.identities.get_or_init(|| self.identify()).contains(&output_identity) {
            return Err(Failure::output(format!(
                "{output:?} is also an input, and would be lost; write to another place"
            )));
        }
        Ok(())
    }

    fn identify(&self) -> HashSet<Identity> {
        let mut identities: HashSet<Identity> = self.files.iter().filter_map(|file| identity(file)).collect();
        if let Some(folder) = &self.artifact {
            for file in written::in_artifact(folder).unwrap_or_default().files {
                identities.extend(identity(&folder.join(file)));
            }
        }
        identities
    }
}

/// What all the names of one file have in common: its device and its inode.
#[cfg(unix)]
type Identity = (u64, u64);

#[cfg(unix)]
fn identity(path: &Path) -> Option<Identity> {
    use std::os::unix::fs::MetadataExt;
    let metadata = path.metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}

#[cfg(not(unix))]
type Identity = PathBuf;

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<Identity> {
    path.canonicalize().ok()
}

/// Whether the path leads to wherever the process's standard output goes.
pub(super) fn is_standard_output(path: &Path) -> bool {
    identity(path).is_some_and(|output| Some(output) == identity(Path::new("/dev/stdout")))
}

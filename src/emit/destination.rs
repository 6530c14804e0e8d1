//! Where an artifact goes. It is built in a hidden folder beside its place and swapped in whole, so
//! a failure or a kill at any moment leaves what was there before.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, INDEX_FILE};
use tempfile::TempDir;

use crate::error::{Error, IoContext, Result};

const WORKSPACE_PREFIX: &str = ".diffc-compiling-";
/// Locked for as long as its workspace's compile is alive.
const LOCK_FILE: &str = "lock";

/// An absolute path that is free, an empty folder, or an artifact.
pub(crate) struct Destination(PathBuf);

impl Destination {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Output(format!("{path:?} {problem}; give -o a new folder")));
        if path.symlink_metadata().is_err() {
            let absolute = std::path::absolute(path).writing(path)?;
            return if absolute.file_name().is_some() {
                Ok(Self(absolute.components().collect()))
            } else {
                refuse("has no name")
            };
        }
        let real = path.canonicalize().writing(path)?;
        if !real.is_dir() {
            return refuse("is a file");
        }
        if real.read_dir().reading(path)?.next().is_some() && !Artifact::is_at(&real) {
            return refuse("is not empty and is not a diffc artifact, so diffc will not replace it");
        }
        if std::env::current_dir()
            .and_then(|here| here.canonicalize())
            .is_ok_and(|here| here.starts_with(&real))
        {
            return refuse("holds the current folder, which cannot be swapped for another");
        }
        Ok(Self(real))
    }

    pub(crate) fn stage(self) -> Result<Staging> {
        // The nearest folder that exists is on the right file system, and a failure creates no other.
        let beside = self.0.ancestors().skip(1).find(|ancestor| ancestor.exists()).unwrap_or(&self.0);
        remove_abandoned(beside);
        let workspace =
            tempfile::Builder::new().prefix(WORKSPACE_PREFIX).tempdir_in(beside).writing(&self.0)?;
        // The lock gets its name only once it is held, so that no other compile finds it free.
        let unnamed = workspace.path().join("locking");
        let lock = File::create(&unnamed).writing(&self.0)?;
        if lock.try_lock().is_ok() {
            fs::rename(unnamed, workspace.path().join(LOCK_FILE)).writing(&self.0)?;
        }
        Ok(Staging { _lock: lock, folder: workspace.path().join("artifact"), workspace, destination: self.0 })
    }
}

/// An artifact being written. Dropping it leaves nothing behind.
pub(crate) struct Staging {
    /// First, so that it is closed before the workspace is removed.
    _lock: File,
    workspace: TempDir,
    folder: PathBuf,
    destination: PathBuf,
}

impl Staging {
    pub(super) fn path(&self) -> &Path {
        &self.folder
    }

    pub(super) fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.folder.join(file);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, contents))
            .writing(&self.destination.join(file))
    }

    pub(crate) fn publish(self) -> Result<()> {
        let destination = &self.destination;
        destination.parent().map_or(Ok(()), fs::create_dir_all).writing(destination)?;
        // A rename replaces nothing but an empty folder.
        if fs::rename(&self.folder, destination).is_ok() {
            return Ok(());
        }
        // The compile took time, in which the folder may have become someone else's.
        Destination::new(destination)?;
        self.keep_other_files()?;
        swap(&self.folder, destination, &self.workspace.path().join("replaced")).writing(destination)
    }

    /// Links what the user has put beside the old artifact's own files into the new one.
    fn keep_other_files(&self) -> Result<()> {
        let old = Artifact::open(&self.destination).map(|artifact| artifact.index.stages).unwrap_or_default();
        let own: HashSet<OsString> =
            old.into_iter().map(|stage| stage.name.into()).chain([INDEX_FILE.into()]).collect();
        for entry in self.destination.read_dir().reading(&self.destination)? {
            let entry = entry.reading(&self.destination)?;
            let kept = self.folder.join(entry.file_name());
            if !own.contains(&entry.file_name()) && !kept.exists() {
                link_tree(&entry.path(), &kept).reading(&entry.path())?;
            }
        }
        Ok(())
    }
}

/// Removes the workspaces of compiles that were killed.
fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let is_workspace = entry.file_name().to_string_lossy().starts_with(WORKSPACE_PREFIX);
        if is_workspace && File::open(entry.path().join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !from.symlink_metadata()?.is_dir() {
        return fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop));
    }
    fs::create_dir(to)?;
    from.read_dir()?
        .try_for_each(|entry| entry.and_then(|entry| link_tree(&entry.path(), &to.join(entry.file_name()))))
}

/// Puts `new` in the place of `old`: in one step where the system can, and else by way of `aside`.
fn swap(new: &Path, old: &Path, aside: &Path) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        if renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE).is_ok() {
            return Ok(());
        }
    }
    fs::rename(old, aside)?;
    fs::rename(new, old).inspect_err(|_| drop(fs::rename(aside, old)))
}

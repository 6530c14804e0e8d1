//! Where a folder of output goes. It is built in a hidden folder beside its place and swapped in
//! whole, so a failure or a kill at any moment leaves what was there before.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, INDEX_FILE, TOKENIZER_FILE};
use tempfile::TempDir;

use super::web::{self, PAGE_FILE, RUNTIME_FILE};
use crate::error::{Error, IoContext, Result};
use crate::source::trellis::{self, MANIFEST_FILE};

const WORKSPACE_PREFIX: &str = ".diffc-compiling-";
/// Locked for as long as its workspace's compile is alive.
const LOCK_FILE: &str = "lock";

/// What is being written, which is also all that it may replace.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    Artifact,
    TrellisPack,
}

/// An absolute path that is free, an empty folder, or a folder of the same contents.
pub(crate) struct Destination {
    path: PathBuf,
    contents: Contents,
}

impl Destination {
    pub(crate) fn new(path: &Path, contents: Contents) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Output(format!("{path:?} {problem}; give -o a new folder")));
        if path.symlink_metadata().is_err() {
            let absolute: PathBuf = std::path::absolute(path).writing(path)?.components().collect();
            return if absolute.file_name().is_some() {
                Ok(Self { path: absolute, contents })
            } else {
                refuse("has no name")
            };
        }
        let real = path.canonicalize().writing(path)?;
        if !real.is_dir() {
            return refuse("is a file");
        }
        let (is_replaceable, kind) = match contents {
            Contents::Artifact => (Artifact::is_at(&real), "a diffc artifact"),
            Contents::TrellisPack => (trellis::is_at(&real), "a pack"),
        };
        if !is_replaceable && real.read_dir().reading(path)?.next().is_some() {
            return refuse(&format!("is not empty and is not {kind}, so diffc will not replace it"));
        }
        let holds_current = std::env::current_dir()
            .and_then(|here| here.canonicalize())
            .is_ok_and(|here| here.starts_with(&real));
        if holds_current || is_mount_point(&real) {
            return refuse(
                "cannot be swapped for another, since it is a mount point or holds the current folder",
            );
        }
        Ok(Self { path: real, contents })
    }

    /// Fails if `--dump-ir` would write into the folder that is about to be replaced.
    pub(crate) fn check_outside(&self, dump: Option<&Path>) -> Result<()> {
        match dump.filter(|dump| std::path::absolute(dump).is_ok_and(|dump| dump.starts_with(&self.path))) {
            Some(dump) => Err(Error::Output(format!(
                "{dump:?} is inside the output; give --dump-ir a folder of its own"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn stage(self) -> Result<Staging> {
        // The nearest folder that exists is on the right file system, and a failure creates no other.
        let beside = self.path.ancestors().skip(1).find(|ancestor| ancestor.exists()).unwrap_or(&self.path);
        remove_abandoned(beside);
        let workspace =
            tempfile::Builder::new().prefix(WORKSPACE_PREFIX).tempdir_in(beside).writing(beside)?;
        // The lock gets its name only once it is held, so that no other compile finds it free.
        let unnamed = workspace.path().join("locking");
        let lock = File::create(&unnamed).writing(beside)?;
        if lock.try_lock().is_ok() {
            fs::rename(unnamed, workspace.path().join(LOCK_FILE)).writing(beside)?;
        }
        let folder = workspace.path().join("new");
        fs::create_dir(&folder).writing(beside)?;
        Ok(Staging { _lock: lock, folder, workspace, destination: self })
    }

    /// The folders, relative to the destination, in which diffc wrote the files of a pack.
    fn pack_folders(&self) -> Vec<PathBuf> {
        match self.contents {
            Contents::Artifact => {
                let stages =
                    Artifact::open(&self.path).map(|artifact| artifact.index.stages).unwrap_or_default();
                stages.into_iter().map(|stage| stage.name.into()).collect()
            }
            Contents::TrellisPack => vec![PathBuf::new()],
        }
    }
}

/// A folder being written. Dropping it leaves nothing behind.
pub(crate) struct Staging {
    /// First, so that it is closed before the workspace is removed.
    _lock: File,
    workspace: TempDir,
    folder: PathBuf,
    destination: Destination,
}

impl Staging {
    pub(super) fn path(&self) -> &Path {
        &self.folder
    }

    pub(super) fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.folder.join(file);
        let written =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, contents));
        written.writing(&self.destination.path.join(file))
    }

    pub(crate) fn publish(self) -> Result<()> {
        let Destination { path, contents } = &self.destination;
        path.parent().map_or(Ok(()), fs::create_dir_all).writing(path)?;
        // A rename replaces nothing but an empty folder.
        if fs::rename(&self.folder, path).is_ok() {
            return Ok(());
        }
        // The work took time, in which the folder may have become someone else's.
        Destination::new(path, *contents)?;
        self.keep_users_files(Path::new(""), &self.destination.pack_folders())?;
        swap(&self.folder, path, &self.workspace.path().join("old")).writing(path)
    }

    /// Links into the new folder every file of the old that diffc did not write.
    fn keep_users_files(&self, inside: &Path, pack_folders: &[PathBuf]) -> Result<()> {
        let (old, is_pack) =
            (self.destination.path.join(inside), pack_folders.iter().any(|folder| folder == inside));
        for entry in old.read_dir().reading(&old)? {
            let entry = entry.reading(&old)?;
            let (from, relative) = (entry.path(), inside.join(entry.file_name()));
            let to = self.folder.join(&relative);
            if entry.file_type().reading(&from)?.is_dir() {
                if !pack_folders.contains(&relative) {
                    fs::create_dir_all(&to).writing(&from)?;
                }
                self.keep_users_files(&relative, pack_folders)?;
            } else if relative == Path::new(PAGE_FILE) {
                if !web::is_own_page(&from) {
                    fs::copy(&from, &to).reading(&from)?;
                }
            } else if !([INDEX_FILE, RUNTIME_FILE].map(Path::new).contains(&&*relative)
                || is_pack && is_generated(&entry.file_name().to_string_lossy()))
            {
                if to.symlink_metadata().is_ok() {
                    return Err(Error::Output(format!(
                        "{from:?} is in the way, and diffc did not write it; move it, or give -o a new folder"
                    )));
                }
                fs::create_dir_all(self.folder.join(inside)).writing(&from)?;
                fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).reading(&from)?;
            }
        }
        Ok(())
    }
}

/// Whether a name in a pack's folder is of a kind that diffc writes there.
fn is_generated(name: &str) -> bool {
    let patterns = [
        (MANIFEST_FILE, MANIFEST_FILE),
        (TOKENIZER_FILE, TOKENIZER_FILE),
        ("stage-", ".bin"),
        ("plan-", ".json"),
        ("plan.", ".json"),
        ("", ".wgsl"),
    ];
    patterns.iter().any(|(start, end)| name.starts_with(start) && name.ends_with(end))
}

#[cfg(unix)]
fn is_mount_point(folder: &Path) -> bool {
    let device =
        |path: &Path| path.metadata().ok().map(|metadata| std::os::unix::fs::MetadataExt::dev(&metadata));
    folder.parent().is_none_or(|parent| device(parent) != device(folder))
}

#[cfg(not(unix))]
fn is_mount_point(folder: &Path) -> bool {
    folder.parent().is_none()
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

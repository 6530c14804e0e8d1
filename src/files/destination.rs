//! Where a folder of output goes. It is built in a workspace beside its place and swapped in whole,
//! so a failure or a kill at any moment leaves what was there before.

use std::cell::RefCell;
use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use diffc_codegen::web::PAGE_FILE;
use diffc_codegen::{Folder, to_json_text};
use diffc_runtime::internal::Manifest;

use super::shared_packs::{KEY_FILE, SharedPacks};
use super::written::{self, LIST_FILE, List, Written};
use super::{Inputs, Workspace, access, remove_abandoned};
use crate::error::{Failure, IoContext, Result};

/// What is being written, which is also all that it may replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Artifact,
    /// An artifact whose folder is named by the hash of what it holds. No one else chooses that name,
    /// so the folder is diffc's even when damage has taken every mark.
    CacheEntry,
    TrellisPack,
}

/// An absolute path that is free, an empty folder, or a folder of the same contents.
pub(crate) struct Destination {
    path: PathBuf,
    contents: Contents,
    /// The files there that will be deleted.
    replaced: Written,
}

impl Destination {
    pub(crate) fn new(path: &Path, contents: Contents) -> Result<Self> {
        let destination = Self::examine(path, contents)?;
        remove_abandoned(destination.beside());
        // Only a real write shows every reason why a folder cannot be written to.
        destination.workspace()?;
        if destination.path.exists() {
            destination.check_subfolder(Path::new(""))?;
        }
        Ok(destination)
    }

    fn examine(path: &Path, contents: Contents) -> Result<Self> {
        let refuse = |problem: &str| {
            Err(Failure::output(format!("{path:?} {problem}; give the option `output` a new folder")))
        };
        if let Err(error) = path.symlink_metadata() {
            if error.kind() != io::ErrorKind::NotFound {
                return Err(error).writing(path);
            }
            let absolute: PathBuf = std::path::absolute(path).writing(path)?.components().collect();
            if absolute.file_name().is_none() {
                return refuse("has no name");
            }
            return Ok(Self { path: absolute, contents, replaced: Written::default() });
        }

        let real = path.canonicalize().writing(path)?;
        if !real.is_dir() {
            return refuse("is a file");
        }
        let (replaced, kind) = match contents {
            Contents::Artifact => (written::in_artifact(&real), "a diffc artifact"),
            Contents::TrellisPack => (written::in_trellis_pack(&real), "a pack"),
            Contents::CacheEntry => {
                let known = written::in_artifact(&real).unwrap_or_default();
                return Ok(Self { path: real, contents, replaced: Written { is_complete: false, ..known } });
            }
        };
        if replaced.is_none() && real.read_dir().reading(path)?.next().is_some() {
            return refuse(&format!(
                "is not empty and is not {kind}, or is too damaged to tell, so diffc will not replace it"
            ));
        }
        let current = std::env::current_dir().and_then(|current| current.canonicalize());
        if current.is_ok_and(|current| current.starts_with(&real)) || access::is_mount_point(&real) {
            return refuse(
                "cannot be swapped for another, since it is a mount point or holds the current folder",
            );
        }

        let replaced = replaced.unwrap_or_default();
        access::refuse_read_only(path, &real.metadata().reading(path)?)?;
        for file in &replaced.files {
            let file = path.join(file);
            if let Ok(metadata) = file.symlink_metadata() {
                access::refuse_read_only(&file, &metadata)?;
            }
        }
        Ok(Self { path: real, contents, replaced })
    }

    /// Fails on whatever in the old folder could not be carried over into the new one.
    fn check_subfolder(&self, subfolder: &Path) -> Result<()> {
        let folder = self.path.join(subfolder);
        let entries = match folder.read_dir() {
            // Another run may be replacing the folder just now.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries.reading(&folder)?,
        };
        for entry in entries.flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            let relative = subfolder.join(entry.file_name());
            if kind.is_dir() && access::is_mount_point(&entry.path()) {
                return Err(Failure::output(format!(
                    "{:?} is a mount point, so the folder that holds it cannot be swapped for another; give the \
                     option `output` a new folder",
                    entry.path()
                )));
            }
            if kind.is_dir() {
                self.check_subfolder(&relative)?;
            } else if kind.is_symlink()
                && !self.replaced.files.contains(&relative)
                && self.replaced.has_files_in(&relative)
            {
                return Err(in_the_way(&entry.path()));
            }
        }
        Ok(())
    }

    /// The nearest folder above that exists. It is on the right file system, and a failure creates no other.
    fn beside(&self) -> &Path {
        self.path.ancestors().skip(1).find(|ancestor| ancestor.exists()).unwrap_or(&self.path)
    }

    fn workspace(&self) -> Result<Workspace> {
        Workspace::new(self.beside()).writing(&self.path)
    }

    /// Whether a path, which need not exist, is the folder or lies inside it.
    pub(crate) fn holds(&self, path: &Path) -> bool {
        resolved(path).starts_with(resolved(&self.path))
    }

    /// Starts the new folder, unless it would replace one of the inputs.
    pub(crate) fn stage(self, inputs: &Inputs) -> Result<Staging> {
        for file in &self.replaced.files {
            inputs.refuse(&self.path.join(file))?;
        }
        let workspace = self.workspace()?;
        let folder = workspace.work();
        fs::create_dir(&folder).writing(&self.path)?;
        // The mode is set first, so that a private folder stays private, and new files get its group.
        if let Ok(old) = self.path.metadata() {
            access::inherit(&old, &folder).writing(&self.path)?;
        }
        Ok(Staging { workspace, folder, destination: self, list: RefCell::new(List::new()), packs: None })
    }
}

/// A path with the links followed in as much of it as exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    for ancestor in path.ancestors() {
        if let (Ok(real), Ok(rest)) = (ancestor.canonicalize(), path.strip_prefix(ancestor)) {
            return real.join(rest);
        }
    }
    path
}

/// A folder being written. Dropping it leaves nothing behind.
pub(crate) struct Staging {
    workspace: Workspace,
    folder: PathBuf,
    destination: Destination,
    list: RefCell<List>,
    packs: Option<SharedPacks>,
}

impl Folder for Staging {
    fn path(&self) -> &Path {
        &self.folder
    }

    fn write_file(&self, file: &str, contents: &[u8]) -> Result<(), diffc_codegen::Error> {
        // Only one level is made, so that a write cannot bring back a workspace that an interrupt
        // has removed. If it is not made, the write says why.
        if let Some((subfolder, _)) = file.split_once('/') {
            let _ = fs::create_dir(self.folder.join(subfolder));
        }
        if let Err(cause) = fs::write(self.folder.join(file), contents) {
            return Err(diffc_codegen::Error::Write { path: self.destination.path.join(file), cause });
        }
        self.record_file(file);
        if self.destination.contents == Contents::CacheEntry {
            self.list.borrow_mut().sha256.insert(file.into(), written::sha256(contents));
        }
        Ok(())
    }

    fn record_file(&self, file: &str) {
        self.list.borrow_mut().files.insert(file.into());
    }

    fn adopt_pack(&self, stage: &str, layout: &str) -> Result<Option<Manifest>, diffc_codegen::Error> {
        let Some(packs) = &self.packs else { return Ok(None) };
        let key = packs.key(layout);
        self.write_file(&format!("{stage}/{KEY_FILE}"), key.as_bytes())?;
        Ok(packs.link(stage, &key, &self.folder.join(stage)))
    }
}

impl Staging {
    pub(crate) fn share(&mut self, packs: SharedPacks) {
        self.packs = Some(packs);
    }

    /// Writes a file at the top of the folder, or one level down.
    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.write_file(file, contents.as_ref())?)
    }

    pub(crate) fn publish(self) -> Result<()> {
        let Destination { path, contents, .. } = &self.destination;
        // A pack's manifest is its list.
        if *contents != Contents::TrellisPack {
            let list = to_json_text(&*self.list.borrow())?;
            self.write(LIST_FILE, list)?;
        }
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).writing(path)?;
        }
        // A rename replaces nothing but an empty folder.
        if self.workspace.publish(path).is_ok() {
            return Ok(());
        }
        let _turn = path.parent().and_then(take_turn);
        // The work took time, in which the folder may have changed, or become someone else's.
        let replaced = Destination::examine(path, *contents)?.replaced;
        self.carry_over(Path::new(""), &replaced)?;
        self.workspace.swap(path, |old| rescue(old, path, Path::new(""), &replaced)).writing(path)
    }

    /// Brings into the new folder every file of the old that diffc did not write, and every mode.
    fn carry_over(&self, subfolder: &Path, replaced: &Written) -> Result<()> {
        let old_folder = self.destination.path.join(subfolder);
        for entry in old_folder.read_dir().reading(&old_folder)? {
            let entry = entry.reading(&old_folder)?;
            let relative = subfolder.join(entry.file_name());
            let old = entry.path();
            let new = self.folder.join(&relative);
            let metadata = entry.metadata().reading(&old)?;

            if metadata.is_dir() {
                if new.is_file() {
                    return Err(in_the_way(&old));
                }
                if !new.exists() {
                    fs::create_dir(&new).writing(&old)?;
                }
                self.carry_over(&relative, replaced)?;
                // The folder of a stage that is gone goes too, unless the user has files in it.
                let is_gone = replaced.has_files_in(&relative) && fs::remove_dir(&new).is_ok();
                if !is_gone {
                    access::inherit(&metadata, &new).writing(&old)?;
                }
            } else if replaced.files.contains(&relative) {
                if metadata.is_file() && new.is_file() {
                    access::inherit(&metadata, &new).writing(&old)?;
                }
            } else if !new.exists() {
                link(&old, &metadata, &new).reading(&old)?;
            } else if relative == Path::new(PAGE_FILE) && self.destination.contents == Contents::Artifact {
                fs::remove_file(&new).writing(&old)?;
                link(&old, &metadata, &new).reading(&old)?;
            } else if replaced.is_complete || new.is_dir() {
                // Where the list is damaged, a file with the very name that diffc gives it is diffc's.
                return Err(in_the_way(&old));
            }
        }
        Ok(())
    }
}

fn in_the_way(path: &Path) -> Failure {
    Failure::output(format!(
        "{path:?} is in the way, and diffc did not write it; move it, or give the option `output` a new folder"
    ))
}

/// Locks a folder, so that runs which replace something in it do so one after another. Another program may
/// hold such a lock for good, so after a while the run goes on without it.
fn take_turn(folder: &Path) -> Option<File> {
    const ATTEMPTS: usize = 500;
    let lock = File::open(folder).ok()?;
    for _ in 0..ATTEMPTS {
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            _ => break,
        }
    }
    Some(lock)
}

/// Moves over the files that were saved in the old folder after the others had been carried over, and before
/// the swap. A file that cannot be moved out of its folder cannot be deleted from it either.
fn rescue(old_root: &Path, new_root: &Path, subfolder: &Path, replaced: &Written) {
    for entry in old_root.join(subfolder).read_dir().into_iter().flatten().flatten() {
        let relative = subfolder.join(entry.file_name());
        let new = new_root.join(&relative);
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            rescue(old_root, new_root, &relative, replaced);
        } else if metadata.is_file() && !replaced.files.contains(&relative) {
            let is_newer = |carried: Metadata| metadata.modified().ok() > carried.modified().ok();
            if new.symlink_metadata().map_or(true, is_newer) {
                let _ = fs::create_dir_all(new_root.join(subfolder));
                let _ = fs::rename(entry.path(), new);
            }
        }
    }
}

/// Gives a file a second name, which keeps everything about it. Where that is refused, it is copied.
fn link(old: &Path, metadata: &Metadata, new: &Path) -> io::Result<()> {
    #[cfg(unix)]
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(old)?, new);
    }
    if fs::hard_link(old, new).is_err() {
        fs::copy(old, new)?;
        access::inherit(metadata, new)?;
    }
    Ok(())
}

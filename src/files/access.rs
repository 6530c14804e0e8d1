//! Modes and owners of the files and folders that an output replaces.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use crate::{Failure, Result};

/// Fails if the user may not write to what is at the path, or has marked it read-only. A rename would
/// replace it all the same, and so would any write by the superuser.
pub(super) fn refuse_read_only(path: &Path, metadata: &Metadata) -> Result<()> {
    #[cfg(unix)]
    let is_forbidden = rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_err();
    #[cfg(not(unix))]
    let is_forbidden = false;
    if is_forbidden || metadata.permissions().readonly() {
        return Err(Failure::output(format!("{path:?} is read-only; make it writable, or write elsewhere")));
    }
    Ok(())
}

/// Gives a new file or folder the mode of an old one, and its owner and group as far as the system allows.
pub(super) fn inherit(old: &Metadata, new: &Path) -> io::Result<()> {
    // The owner comes first, since a change of owner clears the set-id bits of the mode.
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, chown};
        if chown(new, Some(old.uid()), Some(old.gid())).is_err() {
            let _ = chown(new, None, Some(old.gid()));
        }
    }
    // Some file systems have one mode for every file, and refuse to set even that one.
    if new.metadata()?.permissions() == old.permissions() {
        return Ok(());
    }
    fs::set_permissions(new, old.permissions())
}

/// Lets the owner empty every folder of a tree.
pub(super) fn unlock_folders(folder: &Path) {
    #[cfg(unix)]
    let _ = fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            unlock_folders(&entry.path());
        }
    }
}

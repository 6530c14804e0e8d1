//! Modes and owners of the files and folders that an output replaces.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use crate::{Failure, Result};

/// Fails if the user may not write to what is at the path, or has marked it read-only. A rename would
/// replace it all the same, and so would any write by the superuser.
pub(super) fn refuse_read_only(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.permissions().readonly() || is_forbidden(path, metadata) {
        return Err(Failure::output(format!("{path:?} is read-only; make it writable, or write elsewhere")));
    }
    Ok(())
}

#[cfg(unix)]
fn is_forbidden(path: &Path, metadata: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    const STICKY: u32 = 0o1000;

    // A file that another run has just replaced is not there, which forbids nothing.
    let access = rustix::fs::access(path, rustix::fs::Access::WRITE_OK);
    if access.is_err_and(|error| error != rustix::io::Errno::NOENT) {
        return true;
    }
    // In a sticky folder such as /tmp, only the file's owner, the folder's owner and the superuser may replace a file.
    let folder = path.canonicalize().ok().and_then(|real| real.parent()?.metadata().ok());
    let user = rustix::process::geteuid().as_raw();
    let is_replaced = metadata.is_file() || metadata.is_dir();
    is_replaced
        && folder.is_some_and(|folder| {
            folder.mode() & STICKY != 0 && ![0, metadata.uid(), folder.uid()].contains(&user)
        })
}

#[cfg(not(unix))]
fn is_forbidden(_: &Path, _: &Metadata) -> bool {
    false
}

/// Whether a folder is the top of a file system, or of a volume that is mounted there.
#[cfg(unix)]
pub(super) fn is_mount_point(folder: &Path) -> bool {
    // A bind mount may be on the same device as its parent, and only Linux has those.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
        let status = statx(CWD, folder, AtFlags::empty(), StatxFlags::empty());
        if status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return true;
        }
    }
    let Some(parent) = folder.parent() else { return true };
    match (folder.metadata(), parent.metadata()) {
        (Ok(folder), Ok(parent)) => {
            use std::os::unix::fs::MetadataExt;
            folder.dev() != parent.dev()
        }
        _ => false,
    }
}

#[cfg(not(unix))]
pub(super) fn is_mount_point(folder: &Path) -> bool {
    folder.parent().is_none()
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

/// Removes as much of a file or a tree as the user may, and tells whether that was all of it.
pub(super) fn remove_tree(path: &Path) -> bool {
    let Ok(metadata) = path.symlink_metadata() else { return true };
    if !metadata.is_dir() {
        return fs::remove_file(path).is_ok();
    }
    // The user's read-only folders come to be removed with the artifact that they were in.
    #[cfg(unix)]
    let _ = fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700));
    for entry in path.read_dir().into_iter().flatten().flatten() {
        remove_tree(&entry.path());
    }
    fs::remove_dir(path).is_ok()
}

//! Hidden folders for unfinished work. Each is removed when its work ends, when the process is
//! interrupted, or after a kill by the next run that writes beside it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::access;
use crate::error::{IoContext, Result};

const PREFIX: &str = ".diffc-";
/// This file holds the mark, and is locked for as long as the workspace's process is alive.
const LOCK_FILE: &str = "lock";
const MARK: &str =
    "This folder holds unfinished work of diffc's. It is safe to delete once diffc has ended.\n";

/// What is being built in a workspace.
const NEW: &str = "new";
/// What that replaces, between the two renames of a swap.
const OLD: &str = "old";

/// The workspaces of this process. An interrupt takes the lock and keeps it, so that no workspace is
/// made or published afterwards.
static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn live() -> MutexGuard<'static, Vec<PathBuf>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Workspace {
    path: PathBuf,
    lock: Option<File>,
}

impl Workspace {
    /// Makes a workspace inside a folder, so that a rename can move its work to a place there.
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        let mut workspace = {
            let mut live = live();
            let path = tempfile::Builder::new().prefix(PREFIX).tempdir_in(folder)?.keep();
            live.push(path.clone());
            Self { path, lock: None }
        };
        // The mark is written only once the lock is held, so that no other run finds a marked lock free.
        let mut lock = File::create(workspace.path.join(LOCK_FILE))?;
        if lock.lock().is_ok() {
            lock.write_all(MARK.as_bytes())?;
        }
        workspace.lock = Some(lock);
        Ok(workspace)
    }

    /// Where to build a file or a folder. Nothing is there yet.
    pub(super) fn work(&self) -> PathBuf {
        self.path.join(NEW)
    }

    /// Moves the work to a place that is free, or holds a file or an empty folder.
    pub(super) fn publish(&self, place: &Path) -> io::Result<()> {
        let _uninterrupted = live();
        // A folder that is in the way is no passing hindrance.
        if place.is_dir() { fs::rename(self.work(), place) } else { rename(&self.work(), place) }
    }

    /// Swaps the work with a folder: in one step where the system can, and else in two. `inspect` is then shown
    /// where the old folder is, before an interrupt can remove that.
    pub(super) fn swap(&self, place: &Path, inspect: impl FnOnce(&Path)) -> io::Result<()> {
        let _uninterrupted = live();
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            if renameat_with(CWD, self.work(), CWD, place, RenameFlags::EXCHANGE).is_ok() {
                inspect(&self.work());
                return Ok(());
            }
        }
        let aside = self.path.join(OLD);
        rename(place, &aside)?;
        rename(&self.work(), place).inspect_err(|_| drop(rename(&aside, place)))?;
        inspect(&aside);
        Ok(())
    }
}

/// Windows refuses to rename a folder while any file in it is open, and virus scanners open every new file.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let attempts = if cfg!(windows) { 100 } else { 1 };
    while_held(attempts, || fs::rename(from, to))
}

/// Tries an action again while it fails as it does on a file that another program holds.
fn while_held(attempts: usize, mut action: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    /// `ERROR_SHARING_VIOLATION`
    const IN_USE: i32 = 32;
    for _ in 1..attempts {
        match action() {
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    || error.raw_os_error() == Some(IN_USE) =>
            {
                std::thread::sleep(Duration::from_millis(100));
            }
            outcome => return outcome,
        }
    }
    action()
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let mut live = live();
        // Windows and NFS cannot remove a folder that holds an open file.
        self.lock = None;
        remove(&self.path);
        live.retain(|path| *path != self.path);
    }
}

/// An empty folder for files that a run needs only for a while.
pub(crate) struct Scratch(Workspace);

impl Scratch {
    pub(crate) fn inside(folder: &Path) -> Result<Self> {
        remove_abandoned(folder);
        let workspace = Workspace::new(folder).writing(folder)?;
        fs::create_dir(workspace.work()).writing(folder)?;
        Ok(Self(workspace))
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.0.work()
    }
}

fn remove(workspace: &Path) {
    // A swap that stopped between its two renames has the only copy of the user's files here.
    if workspace.join(OLD).exists() && workspace.join(NEW).exists() {
        return;
    }
    // The mark goes last, so that a kill or a failure leaves a folder that the next run knows.
    let is_emptied = [NEW, OLD].map(|name| access::remove_tree(&workspace.join(name))) == [true; 2];
    if is_emptied {
        access::remove_tree(workspace);
    }
}

/// Removes the workspaces in a folder whose processes were killed.
pub(crate) fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_folder && entry.file_name().to_string_lossy().starts_with(PREFIX) && is_abandoned(&entry.path())
        {
            remove(&entry.path());
        }
    }
}

fn is_abandoned(folder: &Path) -> bool {
    // NFS locks only a file that is open for writing.
    let Ok(lock) = File::options().read(true).write(true).open(folder.join(LOCK_FILE)) else { return false };
    let mut mark = Vec::new();
    if (&lock).take(2 * MARK.len() as u64).read_to_end(&mut mark).is_err() {
        return false;
    }
    let is_marked = mark == MARK.as_bytes() || mark.is_empty() && is_of_first_release(folder);
    is_marked && lock.try_lock().is_ok()
}

/// The first release left its lock empty. Its workspaces are known by their name together with all that they hold.
fn is_of_first_release(folder: &Path) -> bool {
    let mut names: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(".diffc-compiling-") && names == [LOCK_FILE, NEW]
}

/// Removes this process's workspaces. The caller keeps the lock until the process has ended.
fn remove_live() -> MutexGuard<'static, Vec<PathBuf>> {
    // The main thread may add a file to a folder while that is being emptied.
    const ATTEMPTS: usize = 100;
    let live = live();
    for workspace in live.iter() {
        for _ in 0..ATTEMPTS {
            remove(workspace);
            if !workspace.exists() {
                break;
            }
        }
    }
    live
}

/// Has Ctrl-C, a request to terminate and a closed terminal remove the workspaces, and then end the
/// process as they would have. Only the command calls this, since signals belong to the application.
#[cfg(unix)]
pub(crate) fn clean_up_on_interrupt() {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

    // `nohup` and a shell's background jobs start with a signal ignored, and mean it to stay so.
    let is_heeded = |&signal: &i32| {
        // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut current);
            current.sa_sigaction != libc::SIG_IGN
        }
    };
    let heeded = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_heeded);
    let Ok(mut signals) = signal_hook::iterator::Signals::new(heeded) else { return };
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            let _live = remove_live();
            let _ = signal_hook::low_level::emulate_default_handler(signal);
            // The first process of a container outlives a signal that it does not handle.
            std::process::exit(128 + signal);
        }
    });
}

/// Has Ctrl-C remove the workspaces, and then end the process.
#[cfg(windows)]
pub(crate) fn clean_up_on_interrupt() {
    let _ = ctrlc::set_handler(|| {
        let _live = remove_live();
        std::process::exit(130);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_that_may_pass_is_tried_again() {
        use io::ErrorKind::{NotFound, PermissionDenied};
        for (failures, expected_calls, succeeds) in [
            (&[PermissionDenied; 2][..], 3, true),
            (&[PermissionDenied; 3], 3, false),
            (&[NotFound], 1, false),
        ] {
            let mut calls = 0;
            let outcome = while_held(3, || {
                calls += 1;
                failures.get(calls - 1).map_or(Ok(()), |&kind| Err(kind.into()))
            });
            assert_eq!((calls, outcome.is_ok()), (expected_calls, succeeds));
        }
    }
}

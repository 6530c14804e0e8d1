//! A repository's place in the cache that the hub's own clients use.
//!
//! `refs/REVISION` holds a commit, and `snapshots/COMMIT/` has that commit's files. Each is a link to its contents in
//! `blobs/`, which are named by their ETags.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A variable's value, unless that is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A path from the environment. As in Python's client, `~` is the user's home, which Windows has in no `HOME`.
fn path_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or(path))
}

fn home() -> PathBuf {
    let caches =
        || path_in("XDG_CACHE_HOME").unwrap_or_else(|| dirs::home_dir().unwrap_or_default().join(".cache"));
    path_in("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// The token in the environment, or else the one that `hf auth login` stored.
pub(super) fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_in("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn of(repository: &str) -> Self {
        let root = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let root = root.unwrap_or_else(|| home().join("hub"));
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that a revision was at when it was last fetched. A commit is a revision too.
    pub(super) fn commit(&self, revision: &str) -> String {
        fs::read_to_string(self.reference(revision)).map_or(revision.into(), |commit| commit.trim().into())
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision) == commit {
            return Ok(());
        }
        fs::write(with_folder(self.reference(revision))?, commit)
    }

    pub(super) fn blob(&self, etag: &str) -> io::Result<PathBuf> {
        with_folder(self.folder.join("blobs").join(etag))
    }

    /// The file whose lock a client holds while it downloads a blob.
    pub(super) fn lock_file(&self, etag: &str) -> io::Result<File> {
        File::options().append(true).create(true).open(with_folder(self.locks.join(format!("{etag}.lock")))?)
    }

    /// Gives a blob its name in a snapshot. Where links cannot be made, it is moved there, and so is never stored twice.
    pub(super) fn link(&self, blob: &Path, file: &Path) -> io::Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let file = with_folder(file.into())?;
        let target =
            file.parent().and_then(|folder| pathdiff::diff_paths(blob, folder)).unwrap_or(blob.into());
        if file.symlink_metadata().is_ok() {
            fs::remove_file(&file)?;
        }
        symlink(target, &file).or_else(|_| fs::rename(blob, &file))
    }
}

fn with_folder(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(path)
}

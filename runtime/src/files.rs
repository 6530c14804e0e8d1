//! Where an artifact's files come from.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::Error;

type Opener = dyn Fn(&str) -> io::Result<Box<dyn Read>> + Send + Sync;

/// An artifact's files: in a folder, in memory, or behind any reader, such as an app's asset system.
///
/// A file is named by its path in the artifact, with `/` between its parts, such as `STAGE/manifest.json`. Only
/// the files that a call needs are read, and a file may be read again after its stage has been unloaded.
pub struct Files {
    /// It is absent where the files are not in a folder.
    folder: Option<PathBuf>,
    open: Box<Opener>,
}

impl Files {
    /// The files in a folder.
    pub fn in_folder(folder: impl AsRef<Path>) -> Self {
        let root = folder.as_ref().to_owned();
        Self { folder: Some(root.clone()), ..Self::from_reader(move |name| File::open(root.join(name))) }
    }

    /// Each file's name and bytes. The bytes are not copied, so they may be those of `include_bytes!`.
    ///
    /// ```no_run
    /// let index: &'static [u8] = b"...";
    /// let model = diffc_runtime::Model::from_files(diffc_runtime::Files::in_memory([("artifact.json", index)]))?;
    /// # Ok::<(), diffc_runtime::Error>(())
    /// ```
    pub fn in_memory<N, B>(files: impl IntoIterator<Item = (N, B)>) -> Self
    where
        N: Into<String>,
        B: AsRef<[u8]> + Send + Sync + 'static,
    {
        let mut by_name = HashMap::new();
        for (name, bytes) in files {
            by_name.insert(name.into(), Arc::new(bytes));
        }
        Self::from_reader(move |name| match by_name.get(name) {
            Some(bytes) => Ok(Cursor::new(Shared(Arc::clone(bytes)))),
            None => Err(io::ErrorKind::NotFound.into()),
        })
    }

    /// A function that opens a file by its name. Each reader is read once, from its start to its end.
    pub fn from_reader<R: Read + 'static>(
        open: impl Fn(&str) -> io::Result<R> + Send + Sync + 'static,
    ) -> Self {
        Self { folder: None, open: Box::new(move |name| Ok(Box::new(open(name)?))) }
    }

    /// Whether there is certainly no such file.
    pub(crate) fn lacks(&self, name: &str) -> bool {
        let is_absent = |kind| matches!(kind, io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
        (self.open)(name).is_err_and(|error| is_absent(error.kind()))
    }

    /// What messages call the artifact as a whole.
    pub(crate) fn root(&self) -> PathBuf {
        self.folder.clone().unwrap_or_else(|| "the given files".into())
    }

    /// What messages call a file.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.as_ref().map_or_else(|| name.into(), |folder| folder.join(name))
    }

    pub(crate) fn open(&self, name: &str) -> Result<Box<dyn Read>, Error> {
        check_inside(name)?;
        (self.open)(name).map_err(|error| Error::unreadable(self.path(name), error))
    }

    /// The file itself, where the files are in a folder.
    pub(crate) fn open_on_disk(&self, name: &str) -> Result<Option<File>, Error> {
        check_inside(name)?;
        let file = self.folder.as_ref().map(|folder| File::open(folder.join(name)));
        file.transpose().map_err(|error| Error::unreadable(self.path(name), error))
    }

    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.open(name)?
            .read_to_end(&mut bytes)
            .map_err(|error| Error::unreadable(self.path(name), error))?;
        Ok(bytes)
    }

    /// A file's size, where that is known without reading it.
    pub(crate) fn size(&self, name: &str) -> Result<Option<u64>, Error> {
        check_inside(name)?;
        if self.folder.is_none() {
            return Ok(None);
        }
        let path = self.path(name);
        Ok(Some(path.metadata().map_err(|error| Error::unreadable(&path, error))?.len()))
    }
}

/// An artifact's files name each other, and no name may reach outside it.
fn check_inside(name: &str) -> Result<(), Error> {
    if Path::new(name).components().all(|component| matches!(component, Component::Normal(_))) {
        Ok(())
    } else {
        Err(Error::damaged(name, "is outside its folder"))
    }
}

struct Shared<B>(Arc<B>);

impl<B: AsRef<[u8]>> AsRef<[u8]> for Shared<B> {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

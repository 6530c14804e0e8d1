//! The single files that commands save.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::inputs::is_standard_output;
use super::{Inputs, Scratch, Workspace, access, remove_abandoned};
use crate::error::{Failure, IoContext, Result};

/// A path that a file can be written to. It is checked before the model is read or downloaded.
pub(crate) struct Place {
    /// As the user gave it.
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    /// A file, which need not exist yet, at the end of any links.
    File(PathBuf),
    /// A device or a pipe, which a rename would replace.
    Stream,
    StandardOutput,
}

impl Place {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let place = Self::unprobed(path)?;
        place.probe()?;
        Ok(place)
    }

    /// Another place, whose folder is tried only if it is not this one's.
    pub(crate) fn sibling(&self, path: &Path) -> Result<Self> {
        let place = Self::unprobed(path)?;
        if place.folder() != self.folder() {
            place.probe()?;
        }
        Ok(place)
    }

    fn unprobed(path: &Path) -> Result<Self> {
        let ends_as_folder = path.to_string_lossy().ends_with(std::path::is_separator);
        if path.is_dir() || ends_as_folder || path.file_name().is_none() {
            return Err(Failure::output(format!("{path:?} is a folder; give a file's name")));
        }
        let kind = match path.metadata() {
            Ok(_) if is_standard_output(path) => Kind::StandardOutput,
            Ok(metadata) => {
                access::refuse_read_only(path, &metadata)?;
                if metadata.is_file() { Kind::File(follow_links(path)) } else { Kind::Stream }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Kind::File(follow_links(path)),
            Err(error) => return Err(error).writing(path),
        };
        Ok(Self { path: path.into(), kind })
    }

    /// Only a real write shows every reason why a folder cannot be written to.
    fn probe(&self) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        if !folder.is_dir() {
            return Err(Failure::output(format!(
                "cannot write {:?}: its folder does not exist; create it first",
                self.path
            )));
        }
        remove_abandoned(folder);
        Workspace::new(folder).map(drop).writing(&self.path)
    }

    fn folder(&self) -> Option<&Path> {
        match &self.kind {
            Kind::File(file) => Some(folder_of(file)),
            Kind::Stream | Kind::StandardOutput => None,
        }
    }

    /// The file to write, unless it is one of the inputs.
    pub(crate) fn apart_from(self, inputs: &Inputs) -> Result<OutputFile> {
        if self.path.is_file() {
            inputs.refuse(&self.path)?;
        }
        Ok(OutputFile(self))
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where a path leads, even if nothing is there. The caller has seen that its links form no loop.
fn follow_links(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    while let Ok(target) = fs::read_link(&path) {
        path = folder_of(&path).join(target);
    }
    path
}

/// A file that appears whole or not at all.
pub(crate) struct OutputFile(Place);

impl OutputFile {
    pub(crate) fn path(&self) -> &Path {
        &self.0.path
    }

    /// If it is, anything else that is printed there would spoil the file.
    pub(crate) fn is_standard_output(&self) -> bool {
        matches!(self.0.kind, Kind::StandardOutput)
    }

    /// Room for large work that leads to this file.
    pub(crate) fn scratch(&self) -> Result<Scratch> {
        Scratch::inside(&self.0.folder().map_or_else(std::env::temp_dir, Path::to_owned))
    }

    pub(crate) fn write(&self, contents: impl AsRef<[u8]>) -> Result<()> {
        self.write_with(|file| file.write_all(contents.as_ref()).writing(self.path()))
    }

    pub(crate) fn write_with(&self, write_contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let path = self.path();
        let fill = |file: &mut dyn Write| {
            let mut file = BufWriter::new(file);
            write_contents(&mut file)?;
            file.flush().writing(path)
        };
        let target = match &self.0.kind {
            Kind::StandardOutput => return fill(&mut io::stdout().lock()),
            Kind::Stream => return fill(&mut File::create(path).writing(path)?),
            Kind::File(target) => target,
        };
        let workspace = Workspace::new(folder_of(target)).writing(path)?;
        let mut draft = File::create(workspace.work()).writing(path)?;
        // The mode is set first, so that a private file is private while it is written too.
        if let Ok(old) = target.metadata() {
            access::inherit(&old, &workspace.work()).writing(path)?;
        }
        fill(&mut draft)?;
        drop(draft);
        workspace.publish(target).writing(path)
    }
}

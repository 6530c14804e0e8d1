//! Everything that commands print or save.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::Report;
use crate::error::{Error, IoContext, Result, first_few};

/// Names come from users' files, and must not steer the terminal.
fn printable(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() && c != '\n' || reorders(c), "\u{fffd}")
}

pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Prints a result. A reader that has seen enough, such as `head`, is no failure.
pub(super) fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{}", printable(text)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).writing(Path::new("standard output"))
        }
        _ => Ok(()),
    }
}

pub(super) fn note_report(report: &Report) {
    for assumption in &report.assumptions {
        note(&format!("assuming: {assumption}"));
    }
    report.notes.iter().for_each(|text| note(&format!("note: {text}")));
    if !report.unused.is_empty() {
        note(&format!("unused tensors: {}", first_few(report.unused.iter().map(|name| format!("{name:?}")))));
    }
}

/// Opens an artifact on the best adapter, and says which that is.
pub(super) fn load_model(folder: &Path) -> Result<diffc_runtime::Model> {
    let model = super::cache::open_model(folder)?;
    note(&format!("adapter: {}", model.adapter()));
    Ok(model)
}

/// A file that appears whole or not at all.
pub(super) struct OutputFile(PathBuf);

impl OutputFile {
    /// Checks the place before any work is spent on the contents. It must not be one of `inputs`.
    pub(super) fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        if path.canonicalize().is_ok_and(|own| {
            inputs.into_iter().any(|input| input.canonicalize().is_ok_and(|input| input == own))
        }) {
            return Err(Error::Output(format!(
                "{path:?} is also an input, and would be lost; write to another file"
            )));
        }
        if path.is_dir() || path.file_name().is_none() {
            return Err(Error::Output(format!("{path:?} is a folder; give -o a file's name")));
        }
        let file = Self(path.into());
        if !file.folder().is_dir() {
            return Err(Error::Output(format!(
                "cannot write {path:?}: its folder does not exist; create it first"
            )));
        }
        Ok(file)
    }

    pub(super) fn folder(&self) -> &Path {
        self.0.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// Writes the file, and prints its path.
    pub(super) fn save(&self, contents: &[u8]) -> Result<()> {
        self.write(|file| file.write_all(contents).writing(&self.0))?;
        print(&self.0.display().to_string())
    }

    pub(super) fn write(&self, write_contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let fill = |file: &fs::File| {
            let mut file = BufWriter::new(file);
            write_contents(&mut file)?;
            file.flush().writing(&self.0)
        };
        // A rename would replace a device, or a link instead of the file that it leads to.
        let place = Self(self.0.canonicalize().unwrap_or_else(|_| self.0.clone()));
        if place.0.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return fill(&fs::File::create(&self.0).writing(&self.0)?);
        }
        let draft = tempfile::Builder::new()
            .prefix(".diffc-")
            .make_in(place.folder(), |path| fs::File::create_new(path))
            .writing(&self.0)?;
        fill(draft.as_file())?;
        draft.persist(&place.0).map(drop).map_err(io::Error::from).writing(&self.0)
    }
}

//! Everything that commands print.

use std::io::{self, Write};
use std::path::Path;

use crate::Report;
use crate::error::{IoContext, Result, first_few};
use crate::files::OutputFile;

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

/// Prints a result that goes with a file, and then the file's path. If the file is standard output itself,
/// the result goes to standard error.
pub(super) fn print_saved(result: &str, file: &OutputFile) -> Result<()> {
    if !file.is_standard_output() {
        return print(&format!("{result}{}", file.path().display()));
    }
    if !result.is_empty() {
        note(result.trim_end());
    }
    Ok(())
}

/// A name from a user's file, which must not start a line of its own.
pub(super) fn on_one_line(name: &str) -> String {
    name.replace('\n', "\u{fffd}")
}

pub(super) fn note_report(report: &Report) {
    for assumption in &report.assumptions {
        note(&format!("assuming: {}", on_one_line(assumption)));
    }
    report.notes.iter().for_each(|text| note(&format!("note: {text}")));
    if !report.unused.is_empty() {
        note(&format!("unused tensors: {}", first_few(report.unused.iter().map(|name| format!("{name:?}")))));
    }
}

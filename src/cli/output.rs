//! Everything that commands print.
//!
//! The libraries and artifacts name no flag. Where a message of theirs says "give the option `max_tokens`",
//! this module prints "give --max-tokens". It also adds the advice that only makes sense on a command line.

use std::io::{self, Write};
use std::path::Path;

use diffc_runtime::internal::CANNOT_PAINT;

use crate::Report;
use crate::error::{Error, IoContext, Result, first_few};
use crate::files::OutputFile;

/// Names come from users' files, and must not steer the terminal.
fn printable(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() && c != '\n' || reorders(c), "\u{fffd}")
}

/// A message with each option spelt as its flag. Text in double quotes is the user's own, and stays as it is.
pub(super) fn with_flags(message: &str) -> String {
    let mut rewritten = String::new();
    let mut rest = message;
    while let Some(first) = rest.chars().next() {
        let starts_word = !rewritten.ends_with(char::is_alphanumeric);
        if starts_word && let Some((name, after)) = leading_option(rest) {
            rewritten += &format!("--{}", name.replace('_', "-"));
            rest = after;
            continue;
        }
        let length = leading_quotation(rest).unwrap_or(first.len_utf8());
        rewritten += &rest[..length];
        rest = &rest[length..];
    }
    rewritten
}

/// The name of the option that a text starts with, and the text after it.
fn leading_option(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix("the ").or(text.strip_prefix("The ")).unwrap_or(text);
    let (name, after) = text.strip_prefix("option `")?.split_once('`')?;
    let is_name = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    if is_name && !name.is_empty() { Some((name, after)) } else { None }
}

/// The length of the quotation that a text starts with, as `{:?}` writes one.
fn leading_quotation(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    for (index, c) in text.strip_prefix('"')?.char_indices() {
        if c == '"' && !is_escaped {
            return Some(index + 2);
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    None
}

/// Prints a message to standard error.
pub(super) fn note(text: &str) {
    note_verbatim(&with_flags(text));
}

fn note_verbatim(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Prints why a command failed.
pub(super) fn note_error(error: &Error) {
    use diffc_runtime::Error::{NotAnArtifact, Request};
    let message = match error {
        Error::Runtime(NotAnArtifact(path)) => format!(
            "{path:?} is not a diffc artifact: it has no artifact.json of diffc's. Make one with `diffc compile \
             MODEL -o DIR`"
        ),
        Error::Runtime(Request(problem)) if problem.starts_with(CANNOT_PAINT) => {
            format!("{problem}. `diffc run` can still run its stages")
        }
        _ => error.to_string(),
    };
    note(&format!("error: {message}"));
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
        note_verbatim(result.trim_end());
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

#[cfg(test)]
mod tests {
    use super::with_flags;

    #[test]
    fn options_become_flags_outside_quotations() {
        for (message, expected) in [
            ("give the option `image` and option `mask`.", "give --image and --mask."),
            ("a larger option `text_encoder_2`", "a larger --text-encoder-2"),
            ("bathe option `a`; adoption `b`; option `not one`", "bathe --a; adoption `b`; option `not one`"),
            (r#""é \" option `a` \\" needs option `b`"#, r#""é \" option `a` \\" needs --b"#),
            (r#"a lone " before option `a`"#, r#"a lone " before --a"#),
        ] {
            assert_eq!(with_flags(message), expected);
        }
    }
}

//! Listings: names and shapes, with no values, often copied off a web page.

pub(super) mod json;
pub(super) mod lines;
pub(super) mod mlir;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;
use std::path::Path;

use diffc_ir::List;
use serde::de::DeserializeOwned;

use super::checkpoint::{Checkpoint, Entry};
use super::limits::{MAX_TENSORS, too_many_tensors};
use crate::error::{Failure, Result};

/// A text file whose table gutters have become spaces, so that every position is the file's own.
pub(super) struct Page<'a> {
    pub(super) path: &'a Path,
    text: String,
}

impl<'a> Page<'a> {
    pub(super) fn new(path: &'a Path, text: String) -> Self {
        let has_gutters = text.lines().any(|line| line.trim_start().starts_with('|'));
        let text = if has_gutters { text.split_inclusive('\n').map(without_gutters).collect() } else { text };
        Self { path, text }
    }

    /// Each line, and where it starts.
    fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        self.text
            .split_inclusive('\n')
            .scan(0, |next, line| Some((std::mem::replace(next, *next + line.len()), line)))
    }

    /// The JSON object that starts a line, as text in which all else on the page is blank. Where the
    /// object is malformed or more JSON follows it, the rest is kept, for the parser to report.
    pub(super) fn json_object(&self) -> Option<String> {
        let opens_object = |&(start, line): &(usize, &str)| {
            line.trim_start().starts_with('{')
                && self.text[start..].trim_start()[1..]
                    .trim_start()
                    .chars()
                    .next()
                    .is_none_or(|next| "\"}".contains(next))
        };
        let (start, _) = self.lines().find(opens_object)?;
        let (before, rest) = self.text.split_at(start);
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<serde::de::IgnoredAny>();
        let end = values
            .next()
            .and_then(Result::ok)
            .map(|_| values.byte_offset())
            .filter(|&end| !rest[end..].contains("\":"));
        Some("\n".repeat(before.matches('\n').count()) + &rest[..end.unwrap_or(rest.len())])
    }

    pub(super) fn parse_json<T: DeserializeOwned>(&self, json: &str) -> Result<T> {
        serde_json::from_str(json).map_err(|error| Failure::model(format!("{:?}: {error}", self.path)))
    }

    fn line_at(&self, offset: usize) -> usize {
        self.text[..offset].matches('\n').count() + 1
    }

    fn error_at(&self, offset: usize, problem: &str) -> Failure {
        let column = self.text[..offset].chars().rev().take_while(|&c| c != '\n').count() + 1;
        Failure::model(format!("{:?}, line {}, column {column}: {problem}", self.path, self.line_at(offset)))
    }
}

/// A row of a table, `| text | |` or `| 12 | text |`, with all but its text blanked.
fn without_gutters(line: &str) -> String {
    let Some(cells) = line.trim_start().strip_prefix('|') else { return line.into() };
    let is_gutter = |c: char| c == '|' || c.is_whitespace();
    let cells = cells.trim_end_matches(is_gutter);
    let is_number = |cell: &str| cell.trim().bytes().all(|byte| byte.is_ascii_digit());
    let text = cells.split_once('|').filter(|(first, _)| is_number(first)).map_or(cells, |(_, text)| text);
    let before = line.trim_end_matches(is_gutter).chars().count().saturating_sub(text.chars().count());
    format!("{}{text}\n", " ".repeat(before))
}

/// The tensors found so far.
#[derive(Default)]
struct Listed(BTreeMap<String, Entry>);

impl Listed {
    /// A name may come again, but only with the same shape.
    fn add(&mut self, name: String, shape: Vec<usize>) -> Result<(), String> {
        if self.0.len() > MAX_TENSORS {
            return Err(too_many_tensors());
        }
        match self.0.entry(name) {
            Slot::Occupied(first) if first.get().shape != shape => Err(format!(
                "{:?} is listed as both {} and {}",
                first.key(),
                List(&first.get().shape),
                List(&shape)
            )),
            slot => {
                slot.or_insert(Entry { shape, stored: None });
                Ok(())
            }
        }
    }

    fn into_checkpoint(self, page: &Page<'_>) -> Result<Checkpoint> {
        if self.0.is_empty() {
            return Err(Failure::model(format!("{:?} lists no tensors. {}", page.path, super::FORMS)));
        }
        Ok(Checkpoint::new(page.path, self.0, None))
    }
}

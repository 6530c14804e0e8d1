//! One variable to a line, as TensorFlow's tools print them: `model/conv_in/W [3, 3, 3, 128]`.
//!
//! The name may be quoted, a type may follow it, and the shape may be in round brackets. Other
//! lines are the page's own text, unless they start as the variables' names do.

use std::collections::HashSet;

use super::{Listed, Page};
use crate::Result;
use crate::source::Checkpoint;

/// Where a name ends. A `:` is left to it, for TensorFlow's `:0`.
const AFTER_NAME: [char; 9] = [' ', '\t', '\r', '\n', '[', '(', '\'', '"', ','];

/// The listing, or `None` where no line is a variable.
pub(in crate::source) fn read(page: &Page<'_>) -> Result<Option<Checkpoint>> {
    let (mut listed, mut others) = (Listed::default(), Vec::new());
    for (start, line) in page.lines() {
        let from_name = without_line_number(line).trim_start_matches(['(', '[', '\'', '"']);
        let (name, rest) = from_name.split_at(from_name.find(AFTER_NAME).unwrap_or(from_name.len()));
        let (name, at) = (name.trim_end_matches(':'), start + line.len() - rest.trim_start().len());
        match shape(rest) {
            Some(shape) if !name.is_empty() => {
                listed.add(name.into(), shape).map_err(|problem| page.error_at(at, &problem))?
            }
            _ => others.push((name, rest, at.min(start + line.trim_end().len()))),
        }
    }
    if listed.0.is_empty() {
        return Ok(None);
    }

    let roots: HashSet<&str> = listed.0.keys().filter_map(|name| root(name)).collect();
    let is_variable = |name: &str, rest: &str| {
        root(name).is_some_and(|root| roots.contains(root) || rest.trim_start().starts_with('['))
    };
    match others.into_iter().find(|&(name, rest, _)| is_variable(name, rest)) {
        Some((name, _, at)) => Err(page.error_at(
            at,
            &format!("expected the shape of {name:?}, such as [3, 3, 128, 128], and nothing after it"),
        )),
        None => listed.into_checkpoint(page).map(Some),
    }
}

fn without_line_number(line: &str) -> &str {
    let line = line.trim_start();
    let rest = line.trim_start_matches(|c: char| c.is_ascii_digit());
    if rest.starts_with([' ', '\t']) { rest.trim_start() } else { line }
}

/// A name's first segment, if it has several.
fn root(name: &str) -> Option<&str> {
    name.split_once(['/', '.'])
        .filter(|(root, rest)| !root.is_empty() && !rest.is_empty())
        .map(|(root, _)| root)
}

/// The shape in what follows a name: punctuation and perhaps a type, the extents in brackets, and
/// perhaps a type again.
fn shape(rest: &str) -> Option<Vec<usize>> {
    let (open, close) = if rest.contains('[') { ('[', ']') } else { ('(', ')') };
    let (before, rest) = rest.split_once(open)?;
    let (extents, after) = rest.split_once(close)?;
    let is_decoration = |text: &str| {
        let word = text.trim_matches(|c: char| c.is_whitespace() || "()]'\",:".contains(c));
        let is_word = word.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        word.is_empty()
            || is_word
                && ["float", "int", "bool", "dt_", "torch."].iter().any(|ty| word.to_lowercase().contains(ty))
    };
    let extents = extents.trim().trim_end_matches(',');
    let shape = extents
        .split(',')
        .filter(|_| !extents.is_empty())
        .map(|extent| extent.trim().parse().ok())
        .collect::<Option<_>>();
    shape.filter(|_| is_decoration(before) && is_decoration(after))
}

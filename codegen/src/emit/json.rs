//! An artifact's JSON is laid out for people to read, with one line for each dispatch, tensor or short
//! record.

use serde::Serialize;
use serde_json::Value;

use crate::{Error, Result};

const LINE_WIDTH: usize = 100;

/// A document as indented JSON, in which each short value stays on one line.
pub fn to_json_text(document: &impl Serialize) -> Result<String, Error> {
    // Going through text keeps each f32 at its shortest spelling.
    let not_json = |error| Error::Internal(format!("a document is not JSON: {error}"));
    let text = serde_json::to_string(document).map_err(not_json)?;
    let value: Value = serde_json::from_str(&text).map_err(not_json)?;
    Ok(spell(&value, 0) + "\n")
}

/// The text of a value that lies inside `depth` others.
fn spell(value: &Value, depth: usize) -> String {
    let compact = value.to_string();
    // A dispatch has `bindings`, and a tensor has `data`.
    let is_record = depth > 1 && (value.get("bindings").is_some() || value.get("data").is_some());
    if is_record || compact.len() + 2 * depth <= LINE_WIDTH {
        return compact;
    }
    let mut lines = Vec::new();
    match value {
        Value::Array(items) if !items.iter().all(Value::is_number) => {
            for item in items {
                lines.push(spell(item, depth + 1));
            }
            bracketed('[', &lines, ']', depth)
        }
        Value::Object(fields) => {
            for (key, item) in fields {
                lines.push(format!("{}: {}", Value::from(key.as_str()), spell(item, depth + 1)));
            }
            bracketed('{', &lines, '}', depth)
        }
        _ => compact,
    }
}

/// Puts indented lines between two brackets, with commas between the lines.
fn bracketed(open: char, lines: &[String], close: char, depth: usize) -> String {
    let indent = "  ".repeat(depth);
    format!("{open}\n{indent}  {}\n{indent}{close}", lines.join(&format!(",\n{indent}  ")))
}

//! JSON for people to read: one line for each dispatch, tensor or short record.

use serde::Serialize;
use serde_json::Value;

use crate::{Error, Result};

const LINE_WIDTH: usize = 100;

/// A document as indented JSON, in which each short value stays on one line.
pub fn to_json_text(document: &impl Serialize) -> Result<String, Error> {
    // Going through text keeps each f32 at its shortest spelling.
    let value = serde_json::to_string(document).and_then(|text| serde_json::from_str(&text));
    let value: Value = value.map_err(|error| Error::Internal(format!("a document is not JSON: {error}")))?;
    Ok(spell(&value, 0) + "\n")
}

fn spell(value: &Value, depth: usize) -> String {
    let compact = value.to_string();
    let is_record = ["bindings", "data"].iter().any(|key| value.get(key).is_some()) && depth > 1;
    let (open, close, items): (_, _, Vec<String>) = match value {
        _ if is_record || compact.len() + 2 * depth <= LINE_WIDTH => return compact,
        Value::Array(items) if !items.iter().all(Value::is_number) => {
            ('[', ']', items.iter().map(|item| spell(item, depth + 1)).collect())
        }
        Value::Object(fields) => {
            let field = |(key, item): (&String, _)| {
                format!("{}: {}", Value::from(key.as_str()), spell(item, depth + 1))
            };
            ('{', '}', fields.iter().map(field).collect())
        }
        _ => return compact,
    };
    let indent = "  ".repeat(depth);
    format!("{open}\n{indent}  {}\n{indent}{close}", items.join(&format!(",\n{indent}  ")))
}

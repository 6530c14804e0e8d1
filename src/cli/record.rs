//! The settings that are stored in a picture, in the text that other diffusion tools write and read:
//!
//! ```text
//! a red kite
//! Negative prompt: blurry
//! Steps: 20, Sampler: euler, CFG scale: 7.5, Seed: 0, Size: 512x512, Model: "a, b.safetensors"
//! ```

use std::fmt;

use serde_json::{Value, json};

const NEGATIVE: &str = "Negative prompt: ";
/// A prompt with a line that looks like a negative prompt is ambiguous, so both are then repeated in these fields.
const EXACT_KEYS: [&str; 2] = ["Exact prompt", "Exact negative prompt"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Record {
    pub(super) prompt: Option<String>,
    pub(super) negative: Option<String>,
    /// Each key, and its value as it is written: a bare word, or a string in JSON.
    fields: Vec<(String, String)>,
}

impl Record {
    /// Adds a value that has no comma, quotation mark or line break.
    pub(super) fn add(&mut self, key: &str, value: Option<impl fmt::Display>) {
        self.fields.extend(value.map(|value| (key.into(), value.to_string())));
    }

    pub(super) fn add_text(&mut self, key: &str, text: &str) {
        self.add(key, Some(Value::from(text)));
    }

    pub(super) fn append(&mut self, other: &Self) {
        self.fields.extend_from_slice(&other.fields);
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.fields.iter().find(|(own, _)| own == key).map(|(_, value)| unquoted(value))
    }

    /// There is none unless the last line is a list of fields with the picture's size.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (texts, line) =
            text.trim_end().rsplit_once('\n').map_or((None, text), |(texts, line)| (Some(texts), line));
        let mut record = Self { fields: fields(line)?, ..Self::default() };
        record.get("Size")?;

        let [prompt, negative] = match texts {
            _ if record.get(EXACT_KEYS[0]).is_some() => EXACT_KEYS.map(|key| record.get(key)),
            Some(texts) => match (texts.strip_prefix(NEGATIVE), texts.split_once(&format!("\n{NEGATIVE}"))) {
                (Some(negative), _) => [None, Some(negative.into())],
                (None, Some((prompt, negative))) => [Some(prompt.into()), Some(negative.into())],
                (None, None) => [Some(texts.into()), None],
            },
            None => [None, None],
        };
        record.fields.retain(|(key, _)| !EXACT_KEYS.contains(&key.as_str()));
        Some(Self { prompt, negative, ..record })
    }

    fn entries(&self) -> impl Iterator<Item = (&str, String)> {
        let texts = [("Prompt", &self.prompt), ("Negative prompt", &self.negative)];
        let texts = texts.into_iter().filter_map(|(key, text)| Some((key, text.clone()?)));
        texts.chain(self.fields.iter().map(|(key, value)| (key.as_str(), unquoted(value))))
    }

    /// A line for each setting.
    pub(super) fn to_table(&self) -> String {
        let width = self.entries().map(|(key, _)| key.len().min(30)).max().unwrap_or(0);
        let line = |(key, value): (&str, String)| format!("{key:width$}  {}", value.replace('\n', "\\n"));
        self.entries().map(line).collect::<Vec<_>>().join("\n")
    }

    pub(super) fn to_json(&self) -> Value {
        let fields: Value = self.fields.iter().map(|(key, value)| (key.clone(), unquoted(value))).collect();
        json!({ "prompt": self.prompt, "negative": self.negative, "settings": fields })
    }
}

fn unquoted(value: &str) -> String {
    serde_json::from_str(value).unwrap_or_else(|_| value.into())
}

/// The fields of a line, unless it has something else.
fn fields(mut line: &str) -> Option<Vec<(String, String)>> {
    let mut fields = Vec::new();
    while !line.trim().is_empty() {
        let (key, rest) = line.split_once(':')?;
        let rest = rest.trim_start();
        let mut length = rest.find(',').unwrap_or(rest.len());
        if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            strings.next()?.ok()?;
            length = strings.byte_offset();
        }
        fields.push((key.trim().into(), rest[..length].trim_end().into()));
        line = rest[length..].trim_start_matches(',');
    }
    Some(fields)
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut whole = self.clone();
        for (start, text, key) in
            [("", &self.prompt, EXACT_KEYS[0]), (NEGATIVE, &self.negative, EXACT_KEYS[1])]
        {
            let Some(text) = text else { continue };
            writeln!(f, "{start}{text}")?;
            if self.prompt.as_ref().is_some_and(|prompt| prompt.contains(NEGATIVE)) {
                whole.add_text(key, text);
            }
        }
        let fields: Vec<String> = whole.fields.iter().map(|(key, value)| format!("{key}: {value}")).collect();
        f.write_str(&fields.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::option;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a1111s_own_text() {
        let text = "a cat,\nsitting\nNegative prompt: dog\nSteps: 20, Sampler: DPM++ 2M, Size: 512x768, \
                    Lora hashes: \"a: 12, b: 34\", Version: v1.10.1\n";
        let record = Record::parse(text).unwrap();
        assert_eq!(
            (record.prompt.as_deref(), record.negative.as_deref()),
            (Some("a cat,\nsitting"), Some("dog"))
        );
        for (key, value) in [("Sampler", "DPM++ 2M"), ("Lora hashes", "a: 12, b: 34"), ("Version", "v1.10.1")]
        {
            assert_eq!(record.get(key).unwrap(), value);
        }
        for text in ["", "Taken at noon", "Steps: 20", "Size: 1x1, Model: \"cut"] {
            assert_eq!(Record::parse(text), None, "{text}");
        }
    }

    const TEXT: &str = "(Negative prompt: |\nSize: 9x9|Exact prompt: |[\n\r ,:\"\\\\]|.){0,8}";

    proptest! {
        #[test]
        fn any_texts_come_back_as_they_were(prompt in option::of(TEXT), negative in option::of(TEXT), name in TEXT) {
            let mut record = Record { prompt, negative, ..Record::default() };
            record.add("Size", Some("8x8"));
            record.add_text("Model", &name);
            record.add("Seed", Some(7));
            let parsed = Record::parse(&record.to_string()).unwrap();
            prop_assert_eq!(parsed.get("Model"), Some(name));
            prop_assert_eq!(parsed, record);
        }
    }
}

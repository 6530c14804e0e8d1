//! A model's settings in a safetensors file's metadata, so that the file needs nothing beside it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Checkpoint, Config, Description, Part, Source, Vocabulary};
use crate::{Error, Result};

const DESCRIPTION: &str = "diffc.description";

/// The description's version covers these too.
fn tokenizer_key(part: Part) -> String {
    format!("diffc.tokenizer.{}", part.key())
}

pub(crate) fn metadata(description: &Value, vocabularies: &[(Part, Vocabulary)]) -> BTreeMap<String, String> {
    let tokenizers =
        vocabularies.iter().map(|(part, vocabulary)| (tokenizer_key(*part), json!(vocabulary).to_string()));
    tokenizers.chain([(DESCRIPTION.into(), description.to_string())]).collect()
}

pub(super) fn is_in(file: &Checkpoint) -> bool {
    file.metadata.contains_key(DESCRIPTION)
}

pub(super) fn read(file: Checkpoint) -> Result<Source> {
    let (path, mut vocabularies) = (&file.path, BTreeMap::new());
    for part in Part::ALL {
        if let Some(text) = file.metadata.get(&tokenizer_key(part)) {
            let damaged =
                |error| Error::Model(format!("{path:?} has a damaged tokenizer in its metadata: {error}"));
            vocabularies.insert(part, serde_json::from_str(text).map_err(damaged)?);
        }
    }
    let description = Description::from_file(path, Config::parse(path, &file.metadata[DESCRIPTION])?)?;
    Ok(Source { description, vocabularies, checkpoint: Some(file), ..Source::default() })
}

//! A tokenizer's folder as transformers saves it: `tokenizer.json`, or in older ones `vocab.json`
//! and `merges.txt`, with the special tokens in `tokenizer_config.json`.

use std::collections::{BTreeMap, HashMap};

use diffc_runtime::internal::{AddedToken, SYMBOLS};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{END, START, Vocabulary, bytes_by_id};
use crate::error::{Failure, Result};
use crate::source::folder::Folder;
use crate::source::read_text;

const END_OF_WORD: &str = "</w>";

#[derive(Deserialize)]
struct Saved {
    model: Encoding,
    #[serde(default)]
    added_tokens: Vec<Listed>,
}

#[derive(Deserialize)]
struct Encoding {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Line(String),
}

#[derive(Deserialize)]
struct Listed {
    content: String,
    id: Option<u32>,
    #[serde(default)]
    normalized: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Special {
    Text(String),
    Token(Listed),
}

#[derive(Default, Deserialize)]
struct Settings {
    bos_token: Option<Special>,
    eos_token: Option<Special>,
    pad_token: Option<Special>,
    unk_token: Option<Special>,
    added_tokens_decoder: Option<BTreeMap<u32, Listed>>,
    /// Unset, it is saved as 1e30.
    model_max_length: Option<f64>,
}

struct Files<'a> {
    folder: &'a dyn Folder,
    subfolder: &'a str,
}

/// The vocabulary in a subfolder, if it has one.
pub(crate) fn read(folder: &dyn Folder, subfolder: &str) -> Result<Option<Vocabulary>> {
    let files = Files { folder, subfolder };
    let mut settings: Settings = files.json("tokenizer_config.json")?.unwrap_or_default();
    let (mut ids, mut normalized) = (BTreeMap::new(), HashMap::new());
    match settings.added_tokens_decoder.take() {
        Some(listed) => listed.into_iter().for_each(|(id, token)| {
            normalized.insert(token.content.clone(), token.normalized);
            ids.insert(token.content, id);
        }),
        // In older folders these files have the last word. Only the first gives SD 2 its padding.
        None => {
            let map: Settings = files.json("special_tokens_map.json")?.unwrap_or_default();
            settings.bos_token = map.bos_token.or(settings.bos_token);
            settings.eos_token = map.eos_token.or(settings.eos_token);
            settings.pad_token = map.pad_token.or(settings.pad_token);
            settings.unk_token = map.unk_token.or(settings.unk_token);
            ids = files.json("added_tokens.json")?.unwrap_or_default();
        }
    }
    let Some(Saved { model, added_tokens }) = files.encoding()? else { return Ok(None) };
    for Listed { content, id, normalized: is_normalized } in added_tokens {
        ids.extend(id.map(|id| (content.clone(), id)));
        normalized.insert(content, is_normalized);
    }

    let mut special = |token: Option<Special>, default: &str| {
        let (text, is_normalized) = match token {
            Some(Special::Token(token)) => (token.content, token.normalized),
            Some(Special::Text(text)) => (text, false),
            None => (default.into(), false),
        };
        let id = ids.get(&text).or(model.vocab.get(&text)).copied().ok_or_else(|| files.lacks(&text))?;
        normalized.entry(text.clone()).or_insert(is_normalized);
        ids.insert(text, id);
        Ok::<_, Failure>(id)
    };
    let (start, end) = (special(settings.bos_token, START)?, special(settings.eos_token, END)?);
    let (unknown, pad) = (special(settings.unk_token, END)?, special(settings.pad_token, END)?);
    let added = |(text, id): (String, u32)| AddedToken {
        normalized: *normalized.get(&text).unwrap_or(&true),
        text,
        id,
    };
    Ok(Some(Vocabulary {
        table: files.table(&model, unknown)?,
        start,
        end,
        pad,
        added: ids.into_iter().map(added).collect(),
        length: settings.model_max_length.map(|length| length as usize),
    }))
}

impl Files<'_> {
    fn text(&self, name: &str) -> Result<Option<String>> {
        self.folder.file(&format!("{}/{name}", self.subfolder))?.map(|path| read_text(&path)).transpose()
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            serde_json::from_str(&text).map_err(|error| self.damaged(&format!("{name}: {error}")))
        };
        self.text(name)?.map(parse).transpose()
    }

    fn encoding(&self) -> Result<Option<Saved>> {
        if let Some(saved) = self.json("tokenizer.json")? {
            return Ok(Some(saved));
        }
        match (self.json("vocab.json")?, self.text("merges.txt")?) {
            (None, None) => Ok(None),
            (Some(vocab), Some(merges)) => {
                let lines = merges
                    .lines()
                    .map(str::trim)
                    .filter(|line| !line.is_empty() && !line.starts_with("#version"));
                let merges = lines.map(|line| Merge::Line(line.into())).collect();
                Ok(Some(Saved { model: Encoding { vocab, merges }, added_tokens: Vec::new() }))
            }
            _ => Err(self.damaged("it has only one of vocab.json and merges.txt")),
        }
    }

    fn table(&self, Encoding { vocab, merges }: &Encoding, unknown: u32) -> Result<Vec<u32>> {
        let mut table = vec![unknown; SYMBOLS];
        for (byte, symbol) in bytes_by_id() {
            for (first, suffix) in [(0, ""), (256, END_OF_WORD)] {
                table[first + usize::from(byte)] =
                    *vocab.get(&format!("{symbol}{suffix}")).unwrap_or(&unknown);
            }
        }
        for merge in merges {
            let (left, right) = match merge {
                Merge::Pair(left, right) => (left.as_str(), right.as_str()),
                Merge::Line(line) => line
                    .split_once(' ')
                    .ok_or_else(|| self.damaged(&format!("the merge {line:?} is not a pair")))?,
            };
            for token in [left, right, &format!("{left}{right}")] {
                table.push(*vocab.get(token).ok_or_else(|| self.lacks(token))?);
            }
        }
        Ok(table)
    }

    fn lacks(&self, token: &str) -> Failure {
        self.damaged(&format!("its vocabulary lacks {token:?}"))
    }

    fn damaged(&self, problem: &str) -> Failure {
        Failure::model(format!(
            "{}/ of {} is not a CLIP tokenizer that diffc can read: {problem}. Download it again, or remove it to use CLIP's own",
            self.subfolder,
            self.folder.name()
        ))
    }
}

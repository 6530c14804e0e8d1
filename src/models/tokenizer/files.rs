//! A tokenizer's folder as transformers saves it: `tokenizer.json`, or in older ones `vocab.json`
//! and `merges.txt`, with the special tokens in `tokenizer_config.json`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use diffc_runtime::internal::{AddedToken, SYMBOLS};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{END, START, Vocabulary, bytes_by_id, clips_kind, qwen, t5};
use crate::error::{Failure, Result};
use crate::source::folder::Folder;
use crate::source::{read_bytes, read_text};

const END_OF_WORD: &str = "</w>";
const SAVED: &str = "tokenizer.json";
/// The files that are read together with the others beside them.
pub(super) const NAMES: [&str; 4] = [SAVED, "tokenizer_config.json", "vocab.json", "merges.txt"];

#[derive(Deserialize)]
struct Saved {
    model: Encoding,
    #[serde(default)]
    added_tokens: Vec<Listed>,
    #[serde(default)]
    pre_tokenizer: Value,
}

/// A `tokenizer.json` whose model is a unigram one.
#[derive(Deserialize)]
struct SavedPieces {
    model: Pieces,
    #[serde(default)]
    added_tokens: Vec<Listed>,
    #[serde(default)]
    normalizer: Value,
}

#[derive(Deserialize)]
struct Pieces {
    vocab: Vec<(String, f64)>,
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

impl Merge {
    fn parts(&self) -> Result<(&str, &str), String> {
        match self {
            Self::Pair(left, right) => Ok((left, right)),
            Self::Line(line) => qwen::split_merge(line),
        }
    }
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
    /// transformers saves 1e30 here when the length is not set.
    model_max_length: Option<f64>,
    tokenizer_class: Option<String>,
    padding_side: Option<String>,
    truncation_side: Option<String>,
}

struct Files<'a> {
    folder: &'a dyn Folder,
    /// It is empty for the folder itself.
    subfolder: &'a str,
    /// The name of the file that has the whole tokenizer.
    saved: &'a str,
}

/// The tokens that are matched whole, before any text is split. Both maps are keyed by a token's text.
#[derive(Default)]
struct AddedTokens {
    ids: BTreeMap<String, u32>,
    normalized: HashMap<String, bool>,
}

impl AddedTokens {
    fn extend(&mut self, tokens: Vec<Listed>) {
        for token in tokens {
            if let Some(id) = token.id {
                self.ids.insert(token.content.clone(), id);
            }
            self.normalized.insert(token.content, token.normalized);
        }
    }

    fn into_list(self) -> Vec<AddedToken> {
        let mut tokens = Vec::new();
        for (text, id) in self.ids {
            let normalized = self.normalized.get(&text).copied().unwrap_or(true);
            tokens.push(AddedToken { text, id, normalized, vectors: None });
        }
        tokens
    }
}

/// The vocabulary in a subfolder, if it has one.
pub(crate) fn read(folder: &dyn Folder, subfolder: &str) -> Result<Option<Vocabulary>> {
    let files = Files { folder, subfolder, saved: SAVED };
    vocabulary(&files, files.settings()?)
}

/// The vocabulary in a `tokenizer.json` that has another name, and so has nothing to do with the files beside it.
pub(super) fn read_renamed(folder: &dyn Folder, name: &str) -> Result<Option<Vocabulary>> {
    vocabulary(&Files { folder, subfolder: "", saved: name }, Default::default())
}

fn vocabulary(
    files: &Files<'_>,
    (settings, mut added): (Settings, AddedTokens),
) -> Result<Option<Vocabulary>> {
    if let Some(saved) = files.text(files.saved)?.and_then(|text| serde_json::from_str(&text).ok()) {
        return files.t5s(saved, added).map(Some);
    }
    let Some(Saved { model, added_tokens, pre_tokenizer }) = files.encoding()? else {
        return files.sentencepiece();
    };
    added.extend(added_tokens);
    // CLIP marks the ends of words, and Qwen keeps the space before them.
    if model.vocab.contains_key("Ġ") && !model.vocab.keys().any(|token| token.ends_with(END_OF_WORD)) {
        return files.qwens(settings, added, &model, &pre_tokenizer).map(Some);
    }

    let start = files.add_special(settings.bos_token, START, &model, &mut added)?;
    let end = files.add_special(settings.eos_token, END, &model, &mut added)?;
    let unknown = files.add_special(settings.unk_token, END, &model, &mut added)?;
    let pad = files.add_special(settings.pad_token, END, &model, &mut added)?;
    Ok(Some(Vocabulary {
        kind: clips_kind(),
        table: files.table(&model, unknown)?,
        start,
        end,
        pad,
        added: added.into_list(),
        length: settings.model_max_length.map(|length| length as usize),
    }))
}

impl Files<'_> {
    fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        self.folder.file(format!("{}/{name}", self.subfolder).trim_start_matches('/'))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        self.path(name)?.map(|path| read_text(&path)).transpose()
    }

    /// Of the saved normalisers, transformers keeps only SentencePiece's.
    fn t5s(&self, saved: SavedPieces, mut added: AddedTokens) -> Result<Vocabulary> {
        added.extend(saved.added_tokens);
        let steps =
            saved.normalizer["normalizers"].as_array().into_iter().flatten().chain([&saved.normalizer]);
        let charsmap =
            steps.filter_map(|step| step["precompiled_charsmap"].as_str()).next().unwrap_or_default();
        let charsmap =
            STANDARD.decode(charsmap).map_err(|error| self.damaged(&format!("its normaliser: {error}")))?;
        t5::vocabulary(&saved.model.vocab, &charsmap, added.into_list())
            .map_err(|problem| self.damaged(&problem))
    }

    fn sentencepiece(&self) -> Result<Option<Vocabulary>> {
        let Some(path) = self.path(t5::PIECES_FILE)? else { return Ok(None) };
        t5::from_sentencepiece(&read_bytes(&path)?).map(Some).map_err(|problem| self.damaged(&problem))
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        let value = serde_json::from_str(&text).map_err(|error| self.damaged(&format!("{name}: {error}")))?;
        Ok(Some(value))
    }

    /// Reads the tokenizer's settings, and the added tokens that are listed with them.
    fn settings(&self) -> Result<(Settings, AddedTokens)> {
        let mut settings: Settings = self.json("tokenizer_config.json")?.unwrap_or_default();
        let mut added = AddedTokens::default();
        if let Some(listed) = settings.added_tokens_decoder.take() {
            for (id, token) in listed {
                added.normalized.insert(token.content.clone(), token.normalized);
                added.ids.insert(token.content, id);
            }
        } else {
            // In an older folder, two more files override the config. SD 2's padding token is stated only in
            // special_tokens_map.json.
            let map: Settings = self.json("special_tokens_map.json")?.unwrap_or_default();
            settings.bos_token = map.bos_token.or(settings.bos_token);
            settings.eos_token = map.eos_token.or(settings.eos_token);
            settings.pad_token = map.pad_token.or(settings.pad_token);
            settings.unk_token = map.unk_token.or(settings.unk_token);
            added.ids = self.json("added_tokens.json")?.unwrap_or_default();
        }
        Ok((settings, added))
    }

    fn encoding(&self) -> Result<Option<Saved>> {
        if let Some(saved) = self.json(self.saved)? {
            return Ok(Some(saved));
        }
        match (self.json("vocab.json")?, self.text("merges.txt")?) {
            (None, None) => Ok(None),
            (Some(vocab), Some(text)) => {
                let mut merges = Vec::new();
                for line in text.lines().map(str::trim) {
                    if !line.is_empty() && !line.starts_with("#version") {
                        merges.push(Merge::Line(line.into()));
                    }
                }
                Ok(Some(Saved {
                    model: Encoding { vocab, merges },
                    added_tokens: Vec::new(),
                    pre_tokenizer: Value::Null,
                }))
            }
            _ => Err(self.damaged("it has only one of vocab.json and merges.txt")),
        }
    }

    fn qwens(
        &self,
        settings: Settings,
        mut added: AddedTokens,
        model: &Encoding,
        pre_tokenizer: &Value,
    ) -> Result<Vocabulary> {
        // Qwen's class in transformers has the pattern built in, whatever the files say.
        let is_qwens = match &settings.tokenizer_class {
            Some(class) if class.starts_with("Qwen") => true,
            class if pre_tokenizer.is_null() => class.is_none(),
            _ => pre_tokenizer["pretokenizers"][0]["pattern"]["Regex"] == qwen::PATTERN,
        };
        if !is_qwens {
            return Err(self.damaged("it cuts a text into words neither as CLIP's nor as Qwen's does"));
        }
        if [&settings.padding_side, &settings.truncation_side]
            .iter()
            .any(|side| side.as_deref() == Some("left"))
        {
            return Err(self.damaged("it pads or cuts a prompt on the left"));
        }
        let pad = match settings.pad_token {
            Some(Special::Text(text) | Special::Token(Listed { content: text, .. })) => text,
            None => END.into(),
        };
        for text in added.ids.keys() {
            added.normalized.entry(text.clone()).or_insert(false);
        }
        qwen::vocabulary(&model.vocab, model.merges.iter().map(Merge::parts), added.into_list(), &pad)
            .map_err(|problem| self.damaged(&problem))
    }

    /// Puts a special token among the added ones, and returns its id. `default` is its text if none is stated.
    fn add_special(
        &self,
        token: Option<Special>,
        default: &str,
        encoding: &Encoding,
        added: &mut AddedTokens,
    ) -> Result<u32> {
        let (text, is_normalized) = match token {
            Some(Special::Token(token)) => (token.content, token.normalized),
            Some(Special::Text(text)) => (text, false),
            None => (default.into(), false),
        };
        let Some(&id) = added.ids.get(&text).or(encoding.vocab.get(&text)) else {
            return Err(self.lacks(&text));
        };
        added.normalized.entry(text.clone()).or_insert(is_normalized);
        added.ids.insert(text, id);
        Ok(id)
    }

    /// Builds a [`Vocabulary`]'s table. A symbol that the vocabulary lacks gets the id `unknown`.
    fn table(&self, encoding: &Encoding, unknown: u32) -> Result<Vec<u32>> {
        let Encoding { vocab, merges } = encoding;
        let symbol_id = |symbol: String| vocab.get(&symbol).copied().unwrap_or(unknown);
        let mut table = vec![unknown; SYMBOLS];
        for (byte, symbol) in bytes_by_id() {
            table[usize::from(byte)] = symbol_id(symbol.to_string());
            table[256 + usize::from(byte)] = symbol_id(format!("{symbol}{END_OF_WORD}"));
        }
        for merge in merges {
            let (left, right) = merge.parts().map_err(|problem| self.damaged(&problem))?;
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
            "{}/ of {} is not a tokenizer that diffc can read: {problem}. Download it again. A CLIP needs none, so there it may be removed",
            self.subfolder,
            self.folder.name()
        ))
    }
}

//! Qwen's vocabulary, from transformers' files, from a GGUF, or from the file that tiktoken reads.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use diffc_runtime::internal::recipe::TokenizerKind;
use diffc_runtime::internal::{AddedToken, SYMBOLS};

use super::{END, Vocabulary, bytes_by_id};
use crate::source::Tokens;

/// The pattern by which Qwen's tokenizer cuts a text into words, as `tokenizer.json` has it.
pub(super) const PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Every Qwen has so many ordinary tokens. Qwen3's added tokens follow them, in this order.
const ORDINARY_TOKENS: u32 = 151_643;
const QWEN3_TOKENS: [&str; 26] = [
    END,
    "<|im_start|>",
    "<|im_end|>",
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<tool_call>",
    "</tool_call>",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
];

/// A problem continues "the tokenizer cannot be read: ".
type Read = Result<Vocabulary, String>;

/// `ids` has the id of each token, spelled as vocabularies spell bytes. `pad` is the text of the padding.
pub(super) fn vocabulary<'a>(
    ids: &HashMap<String, u32>,
    merges: impl Iterator<Item = Result<(&'a str, &'a str), String>>,
    mut added: Vec<AddedToken>,
    pad: &str,
) -> Read {
    let has_qwens_ids = ids.len() >= ORDINARY_TOKENS as usize && ids.get("Ġkite") == Some(&98_119);
    if added.is_empty() && has_qwens_ids {
        added = qwen3_tokens();
    }
    let lacks = |token: &str| format!("its vocabulary lacks {token:?}");
    let added_pad = added.iter().find(|token| token.text == pad).map(|token| token.id);
    let pad = added_pad.or(ids.get(pad).copied()).ok_or_else(|| lacks(pad))?;
    let mut table = vec![pad; SYMBOLS];
    for (byte, symbol) in bytes_by_id() {
        if let Some(&id) = ids.get(&symbol.to_string()) {
            table[usize::from(byte)] = id;
            table[256 + usize::from(byte)] = id;
        }
    }
    for merge in merges {
        let (left, right) = merge?;
        for token in [left, right, &format!("{left}{right}")] {
            table.push(*ids.get(token).ok_or_else(|| lacks(token))?);
        }
    }
    Ok(Vocabulary { kind: TokenizerKind::ByteBpe, table, start: pad, end: pad, pad, added, length: None })
}

fn qwen3_tokens() -> Vec<AddedToken> {
    (ORDINARY_TOKENS..).zip(QWEN3_TOKENS).map(|(id, text)| whole_token(text, id)).collect()
}

fn whole_token(text: &str, id: u32) -> AddedToken {
    AddedToken { text: text.into(), id, normalized: false, vectors: None }
}

impl Vocabulary {
    /// An earlier Qwen's vocabulary lacks some of Qwen3's added tokens. This gives it those, and says whether it did.
    pub(crate) fn update_to_qwen3(&mut self) -> bool {
        let has = |text: &str, id: u32| self.added.iter().any(|token| token.text == text && token.id == id);
        let is_earlier =
            has(QWEN3_TOKENS[1], ORDINARY_TOKENS + 1) && !has(QWEN3_TOKENS[24], ORDINARY_TOKENS + 24);
        if is_earlier {
            self.added = qwen3_tokens();
        }
        is_earlier
    }
}

pub(super) fn split_merge(line: &str) -> Result<(&str, &str), String> {
    line.split_once(' ').ok_or_else(|| format!("the merge {line:?} is not a pair"))
}

pub(super) fn from_gguf(Tokens { texts, is_added, merges, .. }: &Tokens) -> Read {
    let mut ids = HashMap::new();
    let mut added = Vec::new();
    for ((id, text), &is_added) in (0..).zip(texts).zip(is_added) {
        if is_added {
            added.push(whole_token(text, id));
        } else {
            ids.insert(text.clone(), id);
        }
    }
    vocabulary(&ids, merges.iter().map(|line| split_merge(line)), added, END)
}

/// Each line is a token's bytes in base64, and its id. There is none if the text is not of that form.
pub(super) fn from_tiktoken(text: &str) -> Option<Read> {
    /// Finding a token's merge takes time with the square of its length.
    const LONGEST_TOKEN: usize = 256;
    let spellings: BTreeMap<u8, char> = bytes_by_id().into_iter().collect();
    let mut tokens = BTreeMap::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let (bytes, id) = line.trim().split_once(' ')?;
        let bytes = STANDARD.decode(bytes).ok().filter(|bytes| bytes.len() <= LONGEST_TOKEN)?;
        tokens.insert(id.parse::<u32>().ok()?, bytes.iter().map(|byte| spellings[byte]).collect::<String>());
    }
    let ids: HashMap<String, u32> = tokens.iter().map(|(&id, token)| (token.clone(), id)).collect();
    let merged = tokens.iter().filter(|(_, token)| token.chars().nth(1).is_some());
    Some(vocabulary(&ids, merged.map(|(&id, token)| last_merge(token, id, &ids)), Vec::new(), END))
}

/// The two parts that a token is left in by the merges before its own. A merge's rank is its result's id.
fn last_merge<'a>(token: &'a str, id: u32, ids: &HashMap<String, u32>) -> Result<(&'a str, &'a str), String> {
    let mut cuts: Vec<usize> = token.char_indices().map(|(at, _)| at).chain([token.len()]).collect();
    while cuts.len() > 3 {
        let ranks = (1..cuts.len() - 1)
            .filter_map(|cut| Some((*ids.get(&token[cuts[cut - 1]..cuts[cut + 1]])?, cut)));
        let Some((_, cut)) = ranks.min().filter(|&(rank, _)| rank < id) else {
            return Err(format!("no merge gives the token {id}"));
        };
        cuts.remove(cut);
    }
    Ok(token.split_at(cuts[1]))
}

//! A tokenizer's vocabulary: CLIP's own, which diffc carries, or one from the user's files.

mod files;
mod given;
mod qwen;
mod t5;

use diffc_runtime::internal::recipe::{Frame, Overflow, Tokenizer, TokenizerKind};
use diffc_runtime::internal::{AddedToken, SYMBOLS, hex};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(super) use self::files::read;
pub(super) use self::given::{carried_by, open};

/// CLIP's merges, as pairs of little-endian u16 ids. The file's credit and licence are beside it.
const CLIP_MERGES: &[u8] = include_bytes!("clip-merges.bin");

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Vocabulary {
    /// The metadata of format 1 has none, since it knew only CLIP's.
    #[serde(default = "clips_kind")]
    pub(crate) kind: TokenizerKind,
    /// The id of each byte, and of each byte at the end of a word. After those come three ids for each merge:
    /// its left part, its right part and its result. A unigram model has a table of its own form.
    table: Vec<u32>,
    start: u32,
    pub(crate) end: u32,
    pub(crate) pad: u32,
    added: Vec<AddedToken>,
    /// How many ids the pipeline pads a prompt to, where the tokenizer says.
    pub(crate) length: Option<usize>,
}

fn clips_kind() -> TokenizerKind {
    TokenizerKind::WordBpe
}

impl Vocabulary {
    /// CLIP's own vocabulary. OpenCLIP's encoders were trained with id 0 as padding, which is `!`.
    pub(crate) fn clip(pads_with_zero: bool) -> Self {
        let bytes = bytes_by_id();
        let mut table = vec![0; SYMBOLS];
        for (id, &(byte, _)) in (0..).zip(&bytes) {
            table[usize::from(byte)] = id;
            table[256 + usize::from(byte)] = 256 + id;
        }
        let pairs = CLIP_MERGES.as_chunks().0;
        for (result, &[a, b, c, d]) in (SYMBOLS as u32..).zip(pairs) {
            let left = u16::from_le_bytes([a, b]);
            let right = u16::from_le_bytes([c, d]);
            table.extend([left.into(), right.into(), result]);
        }

        let start = (SYMBOLS + pairs.len()) as u32;
        let end = start + 1;
        let token = |text: &str, id| AddedToken { text: text.into(), id, normalized: true, vectors: None };
        let mut added = vec![token(START, start), token(END, end)];
        let mut pad = end;
        if pads_with_zero {
            pad = 0;
            added.push(token("!", pad));
        }
        Self { kind: clips_kind(), table, start, end, pad, added, length: None }
    }

    /// The vocabulary's entry in an artifact's index, and the bytes of the `file` that the entry names.
    pub(crate) fn in_artifact(&self, file: &str) -> (Tokenizer, Vec<u8>) {
        let table: Vec<u8> = self.table.iter().flat_map(|id| id.to_le_bytes()).collect();
        let sha256 = hex(&Sha256::digest(&table));
        let tokenizer = Tokenizer { kind: self.kind, file: file.into(), sha256, added: self.added.clone() };
        (tokenizer, table)
    }

    /// How a prompt's ids are laid out in a row: between any start token and the end token, and then padded.
    pub(crate) fn frame(&self, length: usize, overflow: Overflow) -> Frame {
        Frame {
            before: if self.kind == TokenizerKind::Unigram { Vec::new() } else { vec![self.start] },
            after: vec![self.end],
            pad: self.pad,
            length,
            overflow,
            template: None,
        }
    }

    /// The frame of a prompt that is put between two texts, and has no other marks.
    pub(crate) fn templated(&self, length: usize, template: [&str; 2]) -> Frame {
        let template = Some(template.map(String::from));
        Frame { before: Vec::new(), after: Vec::new(), template, ..self.frame(length, Overflow::Cut) }
    }

    /// Says why an encoder with so many `ids` cannot read prompts, if the tokenizer has more.
    pub(crate) fn check_fit(&self, encoder: &str, ids: usize) -> Result<(), String> {
        match self.largest_id() {
            largest if largest as usize >= ids => Err(format!(
                "`{encoder}` has {ids} tokens, but the tokenizer's ids reach {largest}; give the option `tokenizer` its own"
            )),
            _ => Ok(()),
        }
    }

    /// Has a word stand for the ids of a textual inversion, in place of any token that it was.
    pub(crate) fn add_inversion(&mut self, word: &str, id: u32, vectors: u16) {
        self.added.retain(|token| token.text != word);
        self.added.push(AddedToken { text: word.into(), id, normalized: true, vectors: Some(vectors) });
    }

    /// Textual inversions do not count, since they bring their own rows.
    pub(crate) fn largest_id(&self) -> u32 {
        let added_ids = self.added.iter().filter(|token| token.vectors.is_none()).map(|token| token.id);
        let own = match self.kind {
            TokenizerKind::Unigram => self.table.first().map(|count| count.saturating_sub(1)),
            TokenizerKind::WordBpe | TokenizerKind::ByteBpe => self.table.iter().copied().max(),
        };
        added_ids.chain(own).max().unwrap_or(0)
    }
}

/// Each byte and the character that vocabularies spell it as, in the order of CLIP's ids.
fn bytes_by_id() -> Vec<(u8, char)> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    let mut bytes = Vec::new();
    for byte in printable {
        bytes.push((byte, char::from(byte)));
    }
    // The bytes that cannot be printed are spelled as the characters from U+0100 on.
    for (byte, spelling) in others.into_iter().zip('\u{100}'..) {
        bytes.push((byte, spelling));
    }
    bytes
}

#[cfg(test)]
mod tests {
    use diffc_runtime::internal::Encoder;

    use super::*;

    #[test]
    fn qwens_ids_are_transformers() {
        check_ids("DIFFC_QWEN_TOKENS", "klein", "tokenizer.json");
    }

    #[test]
    fn t5s_ids_are_transformers() {
        for file in ["spiece.model", "t5-tokenizer.json", "t5.gguf"] {
            check_ids("DIFFC_T5_TOKENS", "flows", file);
        }
    }

    /// By the `variable`, conformance names a folder that has the real vocabulary, and thousands of texts.
    fn check_ids(variable: &str, stored: &str, file: &str) {
        let (folder, file) = match std::env::var(variable) {
            Ok(folder) => (folder, "tokenizer"),
            Err(_) => (format!("{}/tests/references/{stored}", env!("CARGO_MANIFEST_DIR")), file),
        };
        let folder = std::path::Path::new(&folder);
        let vocabulary = open(&folder.join(file), crate::source::Downloads::default()).unwrap();
        let (tokenizer, table) = vocabulary.in_artifact("");
        let encoder = Encoder::new(&tokenizer, &table).unwrap();
        let vectors: Vec<serde_json::Value> =
            serde_json::from_slice(&std::fs::read(folder.join("tokens.json")).unwrap()).unwrap();
        assert!(vectors.len() > 100);
        for vector in vectors {
            let ids = encoder.encode(vector["text"].as_str().unwrap());
            assert_eq!(serde_json::json!(ids), vector["ids"], "{}", vector["text"]);
        }
    }

    #[test]
    fn ids_are_transformers() {
        let vectors: Vec<serde_json::Value> =
            serde_json::from_str(include_str!("../../../runtime/vectors/tokens.json")).unwrap();
        for pad in [END, "!"] {
            let vocabulary = Vocabulary::clip(pad == "!");
            let (tokenizer, table) = vocabulary.in_artifact("");
            assert_eq!((vocabulary.start, vocabulary.end), (49_406, 49_407));
            let encoder = Encoder::new(&tokenizer, &table).unwrap();
            for vector in vectors.iter().filter(|vector| vector["pad"] == pad) {
                let ids = encoder.encode(vector["text"].as_str().unwrap());
                assert_eq!(serde_json::json!(ids), vector["ids"], "{}", vector["text"]);
            }
        }
    }
}

//! T5's vocabulary, from transformers' `tokenizer.json`, from SentencePiece's `spiece.model`, or from a GGUF.

use diffc_runtime::internal::recipe::TokenizerKind;
use diffc_runtime::internal::{AddedToken, unigram_table};
use prost::Message;

use super::Vocabulary;
use crate::source::Tokens;

pub(super) const PIECES_FILE: &str = "spiece.model";

/// transformers' class has this id for unknown text, whatever the files say.
const UNKNOWN: u32 = 2;
const END: &str = "</s>";
const PAD: &str = "<pad>";
/// T5 has so many tokens for masked spans, which follow the pieces from the last to the first.
const SENTINELS: usize = 100;

/// A problem continues "the tokenizer cannot be read: ".
type Read = Result<Vocabulary, String>;

/// `pieces` has each id's text and score. `charsmap` is SentencePiece's compiled normaliser, or is empty.
pub(super) fn vocabulary(pieces: &[(String, f64)], charsmap: &[u8], mut added: Vec<AddedToken>) -> Read {
    let mut special = |text: &str| {
        let id =
            pieces.iter().position(|(own, _)| own == text).ok_or(format!("its vocabulary lacks {text:?}"))?
                as u32;
        if added.iter().all(|token| token.text != text) {
            added.push(AddedToken { text: text.into(), id, normalized: false, vectors: None });
        }
        Ok::<_, String>(id)
    };
    let (pad, end) = (special(PAD)?, special(END)?);
    if special("<unk>")? != UNKNOWN {
        return Err("its pieces are not T5's".into());
    }
    let table = unigram_table(pieces, UNKNOWN, charsmap);
    Ok(Vocabulary { kind: TokenizerKind::Unigram, table, start: pad, end, pad, added, length: None })
}

/// The fields that are read of SentencePiece's `ModelProto`.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    charsmap: Vec<u8>,
}

pub(super) fn from_sentencepiece(bytes: &[u8]) -> Read {
    let model = Model::decode(bytes).map_err(|error| error.to_string())?;
    let mut pieces: Vec<(String, f64)> =
        model.pieces.into_iter().map(|piece| (piece.text, piece.score.into())).collect();
    let added = add_sentinels(&mut pieces);
    vocabulary(&pieces, &model.normalizer.unwrap_or_default().charsmap, added)
}

fn add_sentinels(pieces: &mut Vec<(String, f64)>) -> Vec<AddedToken> {
    let mut added = Vec::new();
    for number in (0..SENTINELS).rev() {
        let text = format!("<extra_id_{number}>");
        added.push(AddedToken {
            text: text.clone(),
            id: pieces.len() as u32,
            normalized: false,
            vectors: None,
        });
        pieces.push((text, 0.0));
    }
    added
}

pub(super) fn from_gguf(tokens: &Tokens) -> Read {
    let mut pieces = Vec::new();
    let mut added = Vec::new();
    for (id, (text, &score)) in tokens.texts.iter().zip(&tokens.scores).enumerate() {
        // llama.cpp fills the list up to the rows of the table, and may leave the sentinels among those.
        if *text == format!("[PAD{id}]") {
            break;
        }
        if tokens.is_added[id] {
            added.push(AddedToken { text: text.clone(), id: id as u32, normalized: false, vectors: None });
        }
        pieces.push((text.clone(), if tokens.is_added[id] { 0.0 } else { score }));
    }
    if tokens.texts.len() >= pieces.len() + SENTINELS {
        added.extend(add_sentinels(&mut pieces));
    }
    vocabulary(&pieces, &tokens.charsmap, added)
}

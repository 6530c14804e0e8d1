//! The tokenizers, as transformers runs them: added tokens, normalising, words, then merges.

mod unigram;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use unicode_normalization::UnicodeNormalization;
use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

use self::unigram::Unigram;
pub use self::unigram::unigram_table;
use crate::Error;
use crate::format::recipe::{Tokenizer, TokenizerKind};
use crate::format::{AddedToken, SYMBOLS};

const CONTRACTIONS: [&str; 7] = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"];
/// Where one of these is left after the added tokens are taken out, it is three words.
const MARKERS: [&str; 2] = ["<|startoftext|>", "<|endoftext|>"];

/// A tokenizer with its table read.
pub struct Encoder<'a> {
    kind: TokenizerKind,
    added: &'a [AddedToken],
    symbols: Vec<u32>,
    /// The rank and the result of each pair's merge.
    merges: HashMap<[u32; 2], (usize, u32)>,
    /// A tokenizer of this kind has no symbols and no merges.
    unigram: Option<Unigram>,
}

impl<'a> Encoder<'a> {
    /// `table` is the contents of the tokenizer's file.
    pub fn new(tokenizer: &'a Tokenizer, table: &[u8]) -> Result<Self, Error> {
        let Tokenizer { kind, added, file, .. } = tokenizer;
        let empty = Self { kind: *kind, added, symbols: Vec::new(), merges: HashMap::new(), unigram: None };
        if *kind == TokenizerKind::Unigram {
            let unigram = Unigram::new(table).ok_or_else(|| Error::damaged(file, "is too short"))?;
            return Ok(Self { unigram: Some(unigram), ..empty });
        }
        let ids: Vec<u32> = table.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let (symbols, merges) =
            ids.split_at_checked(SYMBOLS).ok_or_else(|| Error::damaged(file, "is too short"))?;
        let merges = merges.as_chunks().0.iter().enumerate();
        Ok(Self {
            symbols: symbols.to_vec(),
            merges: merges.map(|(rank, &[left, right, result])| ([left, right], (rank, result))).collect(),
            ..empty
        })
    }

    /// The ids of a text, without start, end or padding.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        self.around_added(text, false, &mut ids, &|text, ids| {
            self.around_added(&self.normalize(text), true, ids, &|text, ids| {
                let words = match (&self.unigram, self.kind) {
                    (Some(unigram), _) => return unigram.encode(text, ids),
                    (None, TokenizerKind::WordBpe) => words(text),
                    (None, _) => spaced_words(text),
                };
                words.into_iter().for_each(|word| ids.extend(self.merge(word.as_bytes())));
            });
        });
        ids
    }

    /// How many ids a textual inversion has, if this is its first.
    pub(crate) fn vectors(&self, id: u32) -> Option<usize> {
        self.added.iter().find(|token| token.id == id)?.vectors.map(usize::from)
    }

    /// Takes the added tokens of one kind, leftmost and longest first, and hands on the rest.
    fn around_added(
        &self,
        text: &str,
        normalized: bool,
        ids: &mut Vec<u32>,
        between: &dyn Fn(&str, &mut Vec<u32>),
    ) {
        let tokens =
            self.added.iter().filter(|token| token.normalized == normalized && !token.text.is_empty());
        let tokens: Vec<(String, &AddedToken)> = tokens
            .map(|token| (if normalized { self.normalize(&token.text) } else { token.text.clone() }, token))
            .collect();
        let is_in_word = |c: char| c.is_ascii_alphanumeric();
        let mut taken = 0;
        for (at, _) in text.char_indices() {
            let is_here = |(own, token): &&(String, &AddedToken)| {
                let Some(after) = text[at..].strip_prefix(own).filter(|_| at >= taken) else { return false };
                token.vectors.is_none() || !text[..at].ends_with(is_in_word) && !after.starts_with(is_in_word)
            };
            if let Some((own, token)) = tokens.iter().filter(is_here).max_by_key(|(own, _)| own.len()) {
                between(&text[taken..at], ids);
                ids.extend(
                    (0..token.vectors.unwrap_or(1)).map(|index| token.id.saturating_add(index.into())),
                );
                taken = at + own.len();
            }
        }
        between(&text[taken..], ids);
    }

    /// Letters are lowered one at a time, so a final Σ is σ. Whitespace only separates those words, and needs no
    /// collapsing.
    fn normalize(&self, text: &str) -> String {
        match (&self.unigram, self.kind) {
            (Some(unigram), _) => unigram.normalize(text),
            (None, TokenizerKind::WordBpe) => text.nfc().flat_map(char::to_lowercase).collect(),
            (None, _) => text.nfc().collect(),
        }
    }

    /// Merges pairs of a word's symbols, lowest rank first and then leftmost.
    fn merge(&self, word: &[u8]) -> impl Iterator<Item = u32> + use<> {
        let symbol = |(at, &byte): (usize, &u8)| {
            (at, self.symbols[usize::from(byte) + if at + 1 == word.len() { 256 } else { 0 }])
        };
        // Each part by the byte that it starts at.
        let mut parts: BTreeMap<usize, u32> = word.iter().enumerate().map(symbol).collect();
        let candidate = |parts: &BTreeMap<usize, u32>, at: usize| {
            let (&next, &right) = parts.range(at + 1..).next()?;
            let &(rank, result) = self.merges.get(&[*parts.get(&at)?, right])?;
            Some(Reverse((rank, at, next, result)))
        };
        let mut queue: BinaryHeap<_> = (0..word.len()).filter_map(|at| candidate(&parts, at)).collect();
        while let Some(best @ Reverse((_, at, next, result))) = queue.pop() {
            // An earlier merge may have taken one of the two.
            if candidate(&parts, at) == Some(best) {
                parts.remove(&next);
                parts.insert(at, result);
                queue.extend(parts.range(..=at).rev().take(2).filter_map(|(&at, _)| candidate(&parts, at)));
            }
        }
        parts.into_values()
    }
}

#[derive(PartialEq)]
enum Class {
    Space,
    Letter,
    Number,
    Other,
}

fn class(c: char) -> Class {
    match c.general_category_group() {
        _ if c.is_whitespace() => Class::Space,
        GeneralCategoryGroup::Letter => Class::Letter,
        GeneralCategoryGroup::Number => Class::Number,
        _ => Class::Other,
    }
}

/// Contractions, runs of letters, single digits, and runs of anything else but whitespace.
fn words(mut text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(first) = text.chars().next() {
        let starting = |list: &[&'static str]| list.iter().copied().find(|start| text.starts_with(start));
        if let Some(marker) = starting(&MARKERS) {
            words.extend(["<|", &marker[2..marker.len() - 2], "|>"]);
            text = &text[marker.len()..];
            continue;
        }
        let length = match (starting(&CONTRACTIONS), class(first)) {
            (Some(contraction), _) => contraction.len(),
            (_, Class::Number) => first.len_utf8(),
            (_, own) => text.find(|c| class(c) != own).unwrap_or(text.len()),
        };
        words.extend(Some(&text[..length]).filter(|_| !first.is_whitespace()));
        text = &text[length..];
    }
    words
}

/// The words of `byte_bpe`, which together are the whole text.
fn spaced_words(mut text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(first) = text.chars().next() {
        let (word, rest) = text.split_at(contraction(text).unwrap_or_else(|| spaced_word(text, first)));
        words.push(word);
        text = rest;
    }
    words
}

/// The length of the contraction that a text starts with, in any case. To Unicode, `ſ` is a case of `s`.
fn contraction(text: &str) -> Option<usize> {
    let is_start = |own: &&str| text.get(..own.len()).is_some_and(|start| start.eq_ignore_ascii_case(own));
    CONTRACTIONS.into_iter().chain(["'ſ"]).find(is_start).map(str::len)
}

/// The length of the word that a text starts with, where that is no contraction.
fn spaced_word(text: &str, first: char) -> usize {
    let is_line_end = |c: char| c == '\r' || c == '\n';
    let end_of = |start: usize, own: Class| {
        text[start..].find(|c| class(c) != own).map_or(text.len(), |at| start + at)
    };
    let after_first = first.len_utf8();
    match (class(first), text[after_first..].chars().next().map(class)) {
        (Class::Number, _) => after_first,
        (Class::Letter, _) => end_of(0, Class::Letter),
        // Letters take any one character before them but a line end.
        (_, Some(Class::Letter)) if !is_line_end(first) => end_of(after_first, Class::Letter),
        // Other signs take a space before them, and the line ends after them.
        (own, next) if own == Class::Other || first == ' ' && next == Some(Class::Other) => {
            text.len() - text[end_of(after_first, Class::Other)..].trim_start_matches(is_line_end).len()
        }
        _ => {
            let spaces = &text[..end_of(0, Class::Space)];
            match (spaces.rfind(is_line_end), spaces.char_indices().next_back()) {
                (Some(line_end), _) => line_end + 1,
                // The last of several spaces is left for the next word.
                (None, Some((last @ 1.., _))) if spaces.len() < text.len() => last,
                (None, _) => spaces.len(),
            }
        }
    }
}

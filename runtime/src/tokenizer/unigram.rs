//! SentencePiece's unigram model as transformers runs it for T5: each word is cut into the pieces whose scores have the
//! highest sum. `runtime/web/src/unigram.js` follows the same rules.

use std::collections::HashMap;

use unicode_segmentation::UnicodeSegmentation;

/// It stands for the space before a word.
const SPACE: char = '▁';
/// A character that no piece spells scores this much less than the rarest piece.
const UNKNOWN_PENALTY: f64 = 10.0;
/// A grapheme with fewer bytes is looked up whole in the normaliser, and any other character by character.
const LONG_GRAPHEME: usize = 6;

/// The table of a tokenizer with these pieces, each of which is a text and its score. `charsmap` is SentencePiece's
/// compiled normaliser, or is empty.
pub fn unigram_table(pieces: &[(String, f64)], unknown: u32, charsmap: &[u8]) -> Vec<u32> {
    // No word has a line end, so a piece with one is never chosen.
    let texts: Vec<&str> =
        pieces.iter().map(|(text, _)| if text.contains('\n') { "" } else { text }).collect();
    let texts = texts.join("\n");
    let head = [pieces.len() as u32, unknown, charsmap.len() as u32, texts.len() as u32];
    let mut bytes: Vec<u8> = head.into_iter().flat_map(u32::to_le_bytes).collect();
    bytes.extend(pieces.iter().flat_map(|(_, score)| score.to_le_bytes()));
    bytes.extend(charsmap);
    bytes.extend(texts.as_bytes());
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    words_of(&bytes)
}

fn words_of(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

pub(super) struct Unigram {
    /// The id and the score of each piece.
    pieces: HashMap<String, (u32, f64)>,
    longest: usize,
    unknown: (u32, f64),
    /// The normaliser: a double-array trie of bytes, whose leaves point at texts that each end with a zero.
    trie: Vec<u32>,
    replacements: Vec<u8>,
}

impl Unigram {
    /// There is none if the table is damaged.
    pub(super) fn new(table: &[u8]) -> Option<Self> {
        let (head, rest) = table.split_at_checked(16)?;
        let &[count, unknown, charsmap_bytes, text_bytes] = &words_of(head)[..] else { return None };
        let (scores, rest) = rest.split_at_checked((count as usize).checked_mul(8)?)?;
        let (charsmap, rest) = rest.split_at_checked(charsmap_bytes as usize)?;
        let texts = str::from_utf8(rest.get(..text_bytes as usize)?).ok()?;

        let mut model = Self {
            pieces: HashMap::new(),
            longest: 0,
            unknown: (unknown, f64::INFINITY),
            trie: Vec::new(),
            replacements: Vec::new(),
        };
        for ((id, text), &score) in (0..).zip(texts.split('\n')).zip(scores.as_chunks().0) {
            let score = f64::from_le_bytes(score);
            model.pieces.insert(text.into(), (id, score));
            model.longest = model.longest.max(text.len());
            model.unknown.1 = model.unknown.1.min(score - UNKNOWN_PENALTY);
        }
        if let Some((&trie_bytes, rest)) = charsmap.split_first_chunk() {
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(trie_bytes) as usize)?;
            model.trie = words_of(trie);
            model.replacements = replacements.into();
        }
        Some(model)
    }

    pub(super) fn normalize(&self, text: &str) -> String {
        let mut normal = String::new();
        for grapheme in text.graphemes(true) {
            if let Some(replacement) = self.replacement(grapheme).filter(|_| grapheme.len() < LONG_GRAPHEME) {
                normal += replacement;
                continue;
            }
            for own in grapheme.split_inclusive(|_| true) {
                normal += self.replacement(own).unwrap_or(own);
            }
        }
        normal
    }

    /// What replaces a text, which is that of its shortest start that has an entry.
    fn replacement(&self, text: &str) -> Option<&str> {
        let offset = |unit: u32| (unit >> 10 << ((unit & 512) >> 6)) as usize;
        let mut place = offset(*self.trie.first()?);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            place ^= usize::from(byte);
            let unit = *self.trie.get(place).filter(|&&unit| unit & 0x8000_00ff == u32::from(byte))?;
            place ^= offset(unit);
            if unit & 256 != 0 {
                let rest = self.replacements.get((self.trie.get(place)? & 0x7fff_ffff) as usize..)?;
                return str::from_utf8(rest.split(|&byte| byte == 0).next()?).ok();
            }
        }
        None
    }

    /// Adds the ids of a text that has been normalised.
    pub(super) fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        for run in text.split_whitespace() {
            for word in run.strip_prefix(SPACE).unwrap_or(run).split(SPACE) {
                ids.extend(self.best_pieces(&format!("{SPACE}{word}")));
            }
        }
    }

    /// Viterbi's search. Of equal sums, the one whose last piece is longest wins.
    fn best_pieces(&self, word: &str) -> Vec<u32> {
        // For each end of a piece: the best sum up to there, and its last piece's start and id.
        let mut best: Vec<Option<(f64, usize, u32)>> = vec![None; word.len() + 1];
        for (start, first) in word.char_indices() {
            let before = best[start].map_or(0.0, |(sum, ..)| sum);
            let first_end = start + first.len_utf8();
            let last_end = word.len().min(start + self.longest).max(first_end);
            for (end, so_far) in (first_end..).zip(&mut best[first_end..=last_end]) {
                let piece = word.get(start..end).and_then(|text| self.pieces.get(text).copied());
                let Some((id, score)) = piece.or((end == first_end).then_some(self.unknown)) else {
                    continue;
                };
                if so_far.is_none_or(|(sum, ..)| before + score > sum) {
                    *so_far = Some((before + score, start, id));
                }
            }
        }
        let mut ids = Vec::new();
        let mut end = word.len();
        while let Some((_, start, id)) = best[end] {
            // Neighbouring unknown characters are one token.
            if id != self.unknown.0 || ids.last() != Some(&id) {
                ids.push(id);
            }
            end = start;
        }
        ids.reverse();
        ids
    }
}

// CLIP's tokenizer, as transformers runs it: added tokens, normalising, words, then merges.

/** @import { Tokenizer } from "./format.js" */

/** The symbols that a word starts as: each byte, then each byte at a word's end. */
const SYMBOLS = 512;
/** A start or end marker that is left after the added tokens are taken out is three words. */
const WORDS =
  /(<\|)(startoftext|endoftext)(\|>)|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\p{White_Space}\p{L}\p{N}]+/gu;

/** Letters are lowered one at a time, so a final Σ is σ. @param {string} text */
const normalize = (text) => Array.from(text.normalize("NFC"), (letter) => letter.toLowerCase()).join("");

/** @param {number} left @param {number} right */
const pairKey = (left, right) => left * 2 ** 24 + right;

/**
 * A function from a text to its ids, without start, end or padding.
 * @param {Pick<Tokenizer, "added">} tokenizer @param {Uint32Array} table @returns {(text: string) => number[]}
 */
export function createTokenizer({ added }, table) {
  /** Where each pair's merge is in the table, which is in order of rank. @type {Map<number, number>} */
  const places = new Map();
  for (let at = SYMBOLS; at + 2 < table.length; at += 3) places.set(pairKey(table[at], table[at + 1]), at);

  /** Merges pairs of a word's symbols, lowest rank first and then leftmost. @param {string} word */
  const merge = (word) => {
    const bytes = new TextEncoder().encode(word);
    const ids = Array.from(bytes, (byte, at) => table[byte + (at + 1 === bytes.length ? SYMBOLS / 2 : 0)]);
    /** @param {number} at */
    const rank = (at) => places.get(pairKey(ids[at], ids[at + 1])) ?? table.length;
    const ranks = ids.map((_, at) => rank(at));
    for (;;) {
      let best = 0;
      for (let at = 1; at < ranks.length; at++) if (ranks[at] < ranks[best]) best = at;
      if (ranks[best] === table.length) return ids;
      ids.splice(best, 2, table[ranks[best] + 2]);
      ranks.splice(best, 2, rank(best));
      if (best) ranks[best - 1] = rank(best - 1);
    }
  };

  /**
   * Takes the added tokens of one kind, leftmost and longest first, and hands on the rest.
   * @param {boolean} normalized @param {(text: string) => number[]} between
   */
  const aroundAdded = (normalized, between) => {
    const own = added.filter((token) => token.normalized === normalized && token.text);
    const ids = new Map(own.map(({ text, id }) => [normalized ? normalize(text) : text, id]));
    const escaped = [...ids.keys()]
      .sort((a, b) => b.length - a.length)
      .map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    const pattern = new RegExp(`(${escaped.join("|") || "(?!)"})`);
    return (/** @type {string} */ text) =>
      text.split(pattern).flatMap((part, index) => (index % 2 ? (ids.get(part) ?? []) : between(part)));
  };

  const ofNormalized = aroundAdded(true, (text) =>
    [...text.matchAll(WORDS)].flatMap((match) => (match[1] ? match.slice(1) : match[0])).flatMap(merge),
  );
  return aroundAdded(false, (text) => ofNormalized(normalize(text)));
}

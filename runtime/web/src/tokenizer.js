// The tokenizers, as transformers runs them: added tokens, normalising, words, then merges.

/** @import { Tokenizer } from "./format.js" */
import { BYTE_RULES } from "./byte-words.js";
import { damagedRecipe, linked } from "./errors.js";
import { list } from "./numbers.js";
import { unigramRules } from "./unigram.js";

/** The symbols that a word starts as: each byte, then each byte at a word's end. */
const SYMBOLS = 512;
/** A start or end marker that is left after the added tokens are taken out is three words. */
const WORDS =
  /(<\|)(startoftext|endoftext)(\|>)|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\p{White_Space}\p{L}\p{N}]+/gu;

/** Letters are lowered one at a time, so a final Σ is σ. @param {string} text */
const lowered = (text) => Array.from(text.normalize("NFC"), (letter) => letter.toLowerCase()).join("");

/** @param {number} left @param {number} right */
const pairKey = (left, right) => left * 2 ** 24 + right;

/** A binary heap of numbers, which gives the least first. */
class Heap {
  /** @type {number[]} */
  #items = [];

  /** @param {number} item */
  push(item) {
    const items = this.#items;
    let at = items.length;
    while (at > 0 && items[(at - 1) >> 1] > item) {
      items[at] = items[(at - 1) >> 1];
      at = (at - 1) >> 1;
    }
    items[at] = item;
  }

  pop() {
    const items = this.#items;
    const last = items.pop();
    if (last === undefined || !items.length) return last;
    const least = items[0];
    let at = 0;
    for (let child = 1; child < items.length; child = 2 * at + 1) {
      if (items[child + 1] < items[child]) child++;
      if (last <= items[child]) break;
      items[at] = items[child];
      at = child;
    }
    items[at] = last;
    return least;
  }
}

/**
 * The function that normalises a text, and the one that gives a normalised text's ids, for a byte-pair encoding.
 * @param {Uint32Array} table @param {[(text: string) => string, RegExp]} rules
 * @returns {[(text: string) => string, (text: string) => number[]]}
 */
function mergingRules(table, [normalize, words]) {
  /** Where each pair's merge is in the table, which is in order of rank. @type {Map<number, number>} */
  const places = new Map();
  for (let at = SYMBOLS; at + 2 < table.length; at += 3) places.set(pairKey(table[at], table[at + 1]), at);

  /**
   * Merges pairs of a word's symbols, lowest rank first and then leftmost. The symbols are a linked list and the
   * pairs wait in a heap, so that a very long word does not freeze the page.
   * @param {string} word
   */
  const merge = (word) => {
    const bytes = new TextEncoder().encode(word);
    const count = bytes.length;
    const ids = Array.from(bytes, (byte, at) => table[byte + (at + 1 === count ? SYMBOLS / 2 : 0)]);
    const previous = ids.map((_, at) => at - 1);
    const next = ids.map((_, at) => at + 1);
    const pairs = new Heap();
    /** @param {number} left */
    const placeOfPair = (left) => places.get(pairKey(ids[left], ids[next[left]]));
    /** @param {number} left */
    const offer = (left) => {
      const place = placeOfPair(left);
      if (place) pairs.push(place * count + left);
    };

    for (let left = 0; left < count; left++) offer(left);
    for (let pair = pairs.pop(); pair !== undefined; pair = pairs.pop()) {
      const left = pair % count;
      const place = (pair - left) / count;
      // Another merge may have taken one of the pair's symbols since it was offered.
      if (placeOfPair(left) !== place) continue;
      const right = next[left];
      ids[left] = table[place + 2];
      ids[right] = Number.NaN;
      next[left] = next[right];
      previous[next[left]] = left;
      offer(previous[left]);
      offer(left);
    }
    return ids.filter((id) => !Number.isNaN(id));
  };
  return [
    normalize,
    (text) =>
      [...text.matchAll(words)].flatMap((match) => (match[1] ? match.slice(1) : match[0])).flatMap(merge),
  ];
}

/**
 * A function from a text to its ids, without start, end or padding.
 * @param {Pick<Tokenizer, "added" | "kind">} tokenizer @param {Uint32Array} table @returns {(text: string) => number[]}
 */
export function createTokenizer({ added, kind }, table) {
  let rules = kind === "word_bpe" ? mergingRules(table, [lowered, WORDS]) : undefined;
  if (kind === "byte_bpe") rules = mergingRules(table, linked(BYTE_RULES, "a tokenizer")); // For flows.
  if (kind === "unigram") rules = linked(unigramRules, "a tokenizer")(table); // For flows.
  const [normalize, encode] = rules ?? damagedRecipe(`lacks the tokenizer "${kind}"`);

  /**
   * Takes the added tokens of one kind, leftmost and longest first, and hands on the rest.
   * @param {boolean} normalized @param {(text: string) => number[]} between
   */
  const aroundAdded = (normalized, between) => {
    const tokens = added.filter((token) => token.normalized === normalized && token.text);
    const byText = new Map(tokens.map((token) => [normalized ? normalize(token.text) : token.text, token]));
    const escaped = [...byText]
      .sort(([a], [b]) => b.length - a.length)
      .map(([text, { vectors }]) => {
        const literal = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
        // A textual inversion is a whole word.
        return vectors ? `(?<![a-z\\d])${literal}(?![a-z\\d])` : literal;
      });
    const pattern = new RegExp(`(${escaped.join("|") || "(?!)"})`);
    return (/** @type {string} */ text) =>
      text.split(pattern).flatMap((part, index) => {
        const token = index % 2 && byText.get(part);
        return token ? list(token.vectors ?? 1, (at) => token.id + at) : between(part);
      });
  };

  const ofNormalized = aroundAdded(true, encode);
  return aroundAdded(false, (text) => ofNormalized(normalize(text)));
}

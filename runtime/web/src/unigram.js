// SentencePiece's unigram model as transformers runs it for T5: each word is cut into the pieces whose scores have the
// highest sum. `runtime/src/tokenizer/unigram.rs` follows the same rules.

/** It stands for the space before a word. */
const WORD_START = "▁";
/** A character that no piece spells scores this much less than the rarest piece. */
const UNKNOWN_PENALTY = 10;
/** A grapheme with fewer bytes is looked up whole in the normaliser, and any other character by character. */
const LONG_GRAPHEME = 6;

/** The normaliser of a compiled `charsmap`: a double-array trie of bytes, and then texts that each end with a zero. @param {Uint8Array<ArrayBuffer>} charsmap */
function charsmapNormalizer(charsmap) {
  if (!charsmap.length) return (/** @type {string} */ text) => text;
  const [trieBytes] = new Uint32Array(charsmap.buffer, charsmap.byteOffset, 1);
  const trie = new Uint32Array(charsmap.buffer, charsmap.byteOffset + 4, trieBytes / 4);
  const replacements = charsmap.subarray(4 + trieBytes);
  const encoder = new TextEncoder();
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  /** @param {number} unit */
  const offset = (unit) => (unit >>> 10) << ((unit & 512) >> 6);

  /** What replaces a text, which is that of its shortest start that has an entry. @param {Uint8Array} bytes */
  const replacement = (bytes) => {
    let place = offset(trie[0]);
    for (const byte of bytes) {
      place ^= byte;
      const unit = trie[place];
      if (!byte || (unit & 0x800000ff) !== byte) break;
      place ^= offset(unit);
      if (unit & 256) {
        const start = trie[place] & 0x7fffffff;
        return decoder.decode(replacements.subarray(start, replacements.indexOf(0, start)));
      }
    }
    return undefined;
  };

  const graphemes = new Intl.Segmenter();
  return (/** @type {string} */ text) => {
    let normal = "";
    for (const { segment } of graphemes.segment(text)) {
      const bytes = encoder.encode(segment);
      const whole = bytes.length < LONG_GRAPHEME ? replacement(bytes) : undefined;
      normal += whole ?? Array.from(segment, (own) => replacement(encoder.encode(own)) ?? own).join("");
    }
    return normal;
  };
}

/**
 * The function that normalises a text, and the one that gives a normalised text's ids.
 * @param {Uint32Array} table @returns {[(text: string) => string, (text: string) => number[]]}
 */
export function unigramRules(table) {
  const [count, unknown, charsmapBytes, textBytes] = table;
  const { buffer } = table.slice();
  const scores = new Float64Array(buffer, 16, count);
  const charsmap = new Uint8Array(buffer, 16 + 8 * count, charsmapBytes);
  const texts = new Uint8Array(buffer, 16 + 8 * count + charsmapBytes, textBytes);
  const ids = new Map();
  let longest = 1;
  let unknownScore = Infinity;
  for (const [id, text] of new TextDecoder("utf-8", { ignoreBOM: true })
    .decode(texts)
    .split("\n")
    .entries()) {
    ids.set(text, id);
    longest = Math.max(longest, text.length);
    unknownScore = Math.min(unknownScore, scores[id] - UNKNOWN_PENALTY);
  }

  /** Viterbi's search. Of equal sums, the one whose last piece is longest wins. @param {string} word */
  const bestPieces = (word) => {
    const letters = [WORD_START, ...word];
    /** For each end of a piece: the best sum up to there, and its last piece's start and id. @type {number[][]} */
    const best = [[0]];
    for (let start = 0; start < letters.length; start++) {
      let text = "";
      for (let end = start + 1; end <= Math.min(letters.length, start + longest); end++) {
        text += letters[end - 1];
        const id = ids.get(text);
        if (id === undefined && end > start + 1) continue;
        const sum = best[start][0] + (id === undefined ? unknownScore : scores[id]);
        if (!best[end] || sum > best[end][0]) best[end] = [sum, start, id ?? unknown];
      }
    }
    /** @type {number[]} */
    const pieces = [];
    for (let end = letters.length; end > 0; end = best[end][1]) {
      const id = best[end][2];
      // Neighbouring unknown characters are one token.
      if (id !== unknown || pieces.at(-1) !== id) pieces.push(id);
    }
    return pieces.reverse();
  };

  /** @param {string} text */
  const encode = (text) => {
    const runs = text.match(/\P{White_Space}+/gu) ?? [];
    return runs.flatMap((run) => run.replace(/^▁/, "").split(WORD_START)).flatMap(bestPieces);
  };
  return [charsmapNormalizer(charsmap), encode];
}

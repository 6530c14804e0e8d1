// Prompts with weights, as AUTOMATIC1111's web UI and ComfyUI read them. `runtime/src/sampling/prompts/` follows the
// same rules, and explains them.

/** @import { Frame, Tokenizer } from "./format.js" */
/** @import { Chunks } from "./prompts.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { sum } from "./numbers.js";

/** The weight of round brackets without a number. */
const EMPHASIS = 1.1;
/** A1111 ends a full chunk after its last comma, if that is among this many last tokens. */
const COMMA_REACH = 20;
/** ComfyUI does not cut a piece that has fewer tokens. */
const SHORT_PIECE = 8;

export const BREAK = /(?<![\p{L}\p{N}_])BREAK(?![\p{L}\p{N}_])/u;
const TAGS = /<[\p{L}\p{N}_]+:[^>]+>/gu;
/** An escape, a weight with its closing bracket, a run of plain text, or any one character. */
const A1111_TOKENS = /\\([\\()[\]]?)|:\s*([+-]?[.\d]+)\s*\)|[^\\()[\]:]+|./gs;
const FLOAT = /^\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)\s*$/i;

/** A run of text with one weight. @typedef {{ text: string, weight: number }} Piece */

/** @param {string} prompt */
function a1111Pieces(prompt) {
  /** @type {Piece[]} */
  const pieces = [];
  /** Where each open bracket's pieces start. @type {number[]} */
  const round = [];
  /** @type {number[]} */
  const square = [];
  /** @param {number[]} starts @param {number} factor */
  const close = (starts, factor) => {
    for (const piece of pieces.slice(starts.pop())) piece.weight *= factor;
  };
  for (const [token, escaped, number] of prompt.replace(TAGS, "").matchAll(A1111_TOKENS)) {
    if (escaped !== undefined) pieces.push({ text: escaped, weight: 1 });
    else if (token === "(") round.push(pieces.length);
    else if (token === "[") square.push(pieces.length);
    else if (token.endsWith(")") && round.length) close(round, Number(number ?? EMPHASIS));
    else if (token === "]" && square.length) close(square, 1 / EMPHASIS);
    else {
      for (const [index, text] of token.split(BREAK).entries()) {
        if (index) pieces.push({ text: "BREAK", weight: -1 });
        pieces.push({ text, weight: 1 });
      }
    }
  }
  for (const start of round) close([start], EMPHASIS);
  for (const start of square) close([start], 1 / EMPHASIS);

  /** @type {Piece[]} */
  const merged = [];
  for (const piece of pieces) {
    const last = merged.at(-1);
    if (last?.weight === piece.weight) last.text += piece.text;
    else merged.push(piece);
  }
  return merged;
}

/** A text's outermost groups in round brackets, and the text between them, last first. @param {string} text @param {number} weight */
function outerParts(text, weight) {
  const parts = [];
  let start = 0;
  let depth = 0;
  for (let at = 0; at < text.length; at++) {
    const change = Number(text[at] === "(") - Number(text[at] === ")");
    if (change && depth === Number(change < 0)) {
      parts.push(text.slice(start, at + depth));
      start = at + depth;
    }
    depth += change;
  }
  parts.push(text.slice(start));
  return parts
    .filter(Boolean)
    .map((text) => ({ text, weight }))
    .reverse();
}

/** @param {string} prompt */
function comfyPieces(prompt) {
  /** @type {Piece[]} */
  const pieces = [];
  const pending = outerParts(prompt.replaceAll("\\)", "\0\x01").replaceAll("\\(", "\0\x02"), 1);
  for (let part = pending.pop(); part; part = pending.pop()) {
    const { text, weight } = part;
    if (!text.startsWith("(") || !text.endsWith(")")) {
      pieces.push({ text: text.replaceAll("\0\x01", ")").replaceAll("\0\x02", "("), weight });
      continue;
    }
    const colon = text.lastIndexOf(":");
    const number = text.slice(colon + 1, -1);
    if (colon > 1 && FLOAT.test(number)) pending.push(...outerParts(text.slice(1, colon), Number(number)));
    else pending.push(...outerParts(text.slice(1, -1), weight * EMPHASIS));
  }
  return pieces;
}

/** @param {string} prompt @param {string} syntax */
export function parsePrompt(prompt, syntax) {
  if (syntax === "a1111") return a1111Pieces(prompt);
  if (syntax === "comfy") return comfyPieces(prompt);
  return refuse(`There is no syntax "${syntax}". Choose one of: plain, a1111, comfy.`, {
    setting: "promptSyntax",
  });
}

/**
 * Deals the pieces' tokens into chunks of at most `room`.
 * @param {Piece[]} pieces @param {boolean} isComfy @param {(text: string) => number[]} encode
 * @param {Pick<Tokenizer, "added">} tokenizer @param {number} room
 */
function deal(pieces, isComfy, encode, { added }, room) {
  /** @type {{ id: number, weight: number }[][]} */
  const chunks = [];
  /** @type {{ id: number, weight: number }[]} */
  const open = [];
  /** The place of the open chunk's last comma. */
  let comma = -Infinity;
  const close = (kept = room) => {
    chunks.push(open.splice(0, kept));
    comma = -Infinity;
  };
  /** @param {number} id */
  const vectors = (id) => added.find((token) => token.id === id)?.vectors;
  const [commaId] = encode(",");

  for (const { text, weight } of pieces) {
    if (!isComfy && text === "BREAK" && weight === -1) {
      close();
      continue;
    }
    const ids = encode(text);
    while (ids.length) {
      const plainRun = isComfy ? ids.findIndex(vectors) : 1;
      // The ids of a textual inversion go together.
      const group = ids.splice(0, vectors(ids[0]) || (plainRun > 0 ? plainRun : ids.length));
      if (!isComfy && group[0] === commaId) comma = open.length;
      else if (open.length === room && room - comma <= COMMA_REACH) close(comma + 1);
      if ((!isComfy || group.length < SHORT_PIECE) && open.length + group.length > room) close();
      for (const id of group) {
        if (open.length === room) close();
        open.push({ id, weight });
      }
    }
  }
  if (open.length || !chunks.length) close();
  return chunks;
}

/**
 * A prompt's chunks of ids, and the function that weighs their states.
 * @param {string} prompt @param {string} syntax @param {(text: string) => number[]} encode
 * @param {Pick<Tokenizer, "added">} tokenizer @param {Frame} frame @param {string} setting @returns {Chunks}
 */
export function weightedChunks(prompt, syntax, encode, tokenizer, { length, before, after }, setting) {
  const pieces = parsePrompt(prompt, syntax);
  if (!pieces.every(({ weight }) => Number.isFinite(Math.fround(weight))))
    refuse(`The ${setting} has a weight that is not a finite number. Write one as in (a cat:1.4).`, {
      setting,
    });
  const isComfy = syntax === "comfy";
  const chunks = deal(pieces, isComfy, encode, tokenizer, length - before.length - after.length);
  return {
    rows: chunks.map((chunk) => chunk.map(({ id }) => id)),
    weigh({ shape, data }, empty) {
      const [, tokens, width] = shape;
      if (tokens !== length || (isComfy && empty?.data.length !== tokens * width))
        damagedRecipe("weighs states that do not fit their ids");
      const weighted = data.slice();
      for (const [index, chunk] of chunks.entries()) {
        const row = weighted.subarray(index * tokens * width, (index + 1) * tokens * width);
        const firstSum = sum(Array.from(row));
        for (let at = 0; at < row.length; at++) {
          const weight = chunk[Math.floor(at / width) - before.length]?.weight ?? 1;
          const origin = isComfy && empty ? empty.data[at] : 0;
          if (weight !== 1) row[at] = origin + weight * (row[at] - origin);
        }
        // A1111 brings the whole chunk back to the mean that it had.
        const scale = isComfy ? 1 : firstSum / sum(Array.from(row));
        row.set(row.map((value) => value * scale));
      }
      return { shape, data: weighted };
    },
  };
}

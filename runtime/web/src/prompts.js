// From the texts of a request to rows of ids.
//
// A row is the frame's `before`, some ids, its `after`, and padding. With a length of 5, the ids 1 2 3 4 become
// the rows `start 1 2 3 end` and `start 4 end pad pad`, or only the first if the frame cuts.

/** @import { Artifact } from "./artifact.js" */
/** @import { Frame, Tokenize, Tokenizer } from "./format.js" */
/** @import { Request } from "./recipe.js" */
/** @import { Tensor } from "./tensors.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { loadExtras } from "./lazy.js";
import { list } from "./numbers.js";
import { spellControl } from "./recipe.js";
import { zeros } from "./tensors.js";
import { createTokenizer } from "./tokenizer.js";

/** Longer text is refused without being tokenized, as in the native runtime. */
const MAX_PLAIN_BYTES = 1 << 20;
const MAX_WEIGHTED_BYTES = 1 << 14;

/** A text's ids, cut to fit rows. Under a syntax, they can weigh their states. @typedef {{ rows: number[][], weigh?: Tensor["weigh"] }} Chunks */

/** Each table is fetched once for a model. @type {WeakMap<Tokenizer, (text: string) => number[]>} */
const encoders = new WeakMap();

/** The value of each of a request's actions that tokenizes. @param {Artifact} artifact @param {Request} request @param {AbortSignal} signal */
export async function tokenizeAll(artifact, request, signal) {
  /** @type {Map<Tokenize, Chunks>} */
  const allChunks = new Map();
  let rows = 1;
  // Actions that do not run are checked too, so that a text which is too long is refused at any guidance.
  for (const action of request.recipe.actions) {
    if (action.do !== "tokenize") continue;
    const chunks = await tokenize(artifact, request, action, signal);
    if (!request.actions.includes(action)) continue;
    allChunks.set(action, chunks);
    if (action.frame.overflow.kind === "rows") rows = Math.max(rows, chunks.rows.length);
  }

  /** @type {Map<Tokenize, Tensor>} */
  const values = new Map();
  for (const [action, chunks] of allChunks) {
    values.set(action, inRows(chunks, action.frame, action.frame.overflow.kind === "rows" ? rows : 1));
  }
  return values;
}

/** @param {Artifact} artifact @param {Request} request @param {Tokenize} action @param {AbortSignal} signal @returns {Promise<Chunks>} */
async function tokenize(artifact, { recipe, given, syntax }, action, signal) {
  const { control = "", frame } = action;
  const room = frame.length - frame.before.length - frame.after.length;
  const tokenizer = recipe.tokenizers[action.tokenizer];
  if (!tokenizer?.file || !Array.isArray(tokenizer.added)) {
    damagedRecipe(`lacks the tokenizer "${action.tokenizer}"`);
  }
  if ((control && recipe.controls[control]?.kind !== "text") || room < 1)
    damagedRecipe("has no room for a prompt");
  const encode =
    encoders.get(tokenizer) ?? createTokenizer(tokenizer, await artifact.table(tokenizer, signal));
  encoders.set(tokenizer, encode);

  const text = given.get(control) ?? "";
  const { overflow } = frame;
  const limit = overflow.kind === "rows" ? overflow.max_tokens : room;
  /** @param {string} length @param {number} [needed] */
  const refuseLength = (length, needed) => {
    const message = `The ${spellControl(control)} is ${length} long, but the model takes ${limit} tokens. Shorten it.`;
    refuse(message, { setting: control, limit, needed });
  };
  const bytes = new TextEncoder().encode(text).length;
  const isPlain = syntax === "plain";
  if (bytes > (isPlain ? MAX_PLAIN_BYTES : MAX_WEIGHTED_BYTES)) refuseLength(`${bytes} bytes`);
  const ids = isPlain ? encode(frame.template?.join(text) ?? text) : [];
  const chunks = isPlain
    ? { rows: list(Math.ceil(ids.length / room), (row) => ids.slice(row * room, (row + 1) * room)) }
    : (await loadExtras(artifact, signal)).weightedChunks(text, syntax, encode, tokenizer, frame, control);
  if (overflow.kind === "rows") {
    const { rows } = chunks;
    const count = rows.flat().length;
    if (count > limit) refuseLength(`${count} tokens`, count);
    if (rows.length > Math.ceil(limit / room))
      refuseLength(`${rows.length} chunks of ${room} tokens`, rows.length * room);
  }
  return chunks;
}

/** @param {Chunks} chunks @param {Frame} frame @param {number} count */
function inRows({ rows, weigh }, frame, count) {
  const tensor = zeros([count, frame.length]);
  tensor.data.fill(frame.pad);
  for (let row = 0; row < count; row++) {
    tensor.data.set([...frame.before, ...(rows[row] ?? []), ...frame.after], row * frame.length);
  }
  tensor.isCut = rows.length > count; // For flows.
  return { ...tensor, weigh };
}

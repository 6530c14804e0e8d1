// From the texts of a request to rows of ids.
//
// A row is the frame's `before`, some ids, its `after`, and padding. With a length of 5, the ids 1 2 3 4 become
// the rows `start 1 2 3 end` and `start 4 end pad pad`, or only the first if the frame cuts.

/** @import { Artifact } from "./artifact.js" */
/** @import { Frame, Tokenize, Tokenizer } from "./format.js" */
/** @import { Request } from "./recipe.js" */
/** @import { Tensor } from "./tensors.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { spellControl } from "./recipe.js";
import { zeros } from "./tensors.js";
import { createTokenizer } from "./tokenizer.js";

/** Longer text is refused without being tokenized, as in the native runtime. */
const MAX_PROMPT_BYTES = 1 << 20;

/** Each table is fetched once for a model. @type {WeakMap<Tokenizer, (text: string) => number[]>} */
const encoders = new WeakMap();

/** How many of a text's ids fit in one row. @param {Frame} frame */
const roomIn = ({ length, before, after }) => length - before.length - after.length;

/** The value of each of a request's actions that tokenizes. @param {Artifact} artifact @param {Request} request @param {AbortSignal} signal */
export async function tokenizeAll(artifact, request, signal) {
  /** @type {Map<Tokenize, number[]>} */
  const allIds = new Map();
  let rows = 1;
  // Actions that do not run are checked too, so that a text which is too long is refused at any guidance.
  for (const action of request.recipe.actions) {
    if (action.do !== "tokenize") continue;
    const ids = await tokenize(artifact, request, action, signal);
    if (!request.actions.includes(action)) continue;
    allIds.set(action, ids);
    if (action.frame.overflow.kind === "rows")
      rows = Math.max(rows, Math.ceil(ids.length / roomIn(action.frame)));
  }

  /** @type {Map<Tokenize, Tensor>} */
  const values = new Map();
  for (const [action, ids] of allIds) {
    values.set(action, inRows(ids, action.frame, action.frame.overflow.kind === "rows" ? rows : 1));
  }
  return values;
}

/** A text's ids, without the frame. @param {Artifact} artifact @param {Request} request @param {Tokenize} action @param {AbortSignal} signal */
async function tokenize(artifact, { recipe, given }, action, signal) {
  const { control, frame } = action;
  const tokenizer = recipe.tokenizers[action.tokenizer];
  if (tokenizer?.kind !== "word_bpe" || !tokenizer.file || !Array.isArray(tokenizer.added)) {
    damagedRecipe(`lacks the tokenizer "${action.tokenizer}"`);
  }
  if (recipe.controls[control]?.kind !== "text" || roomIn(frame) < 1)
    damagedRecipe("has no room for a prompt");
  const encode =
    encoders.get(tokenizer) ?? createTokenizer(tokenizer, await artifact.table(tokenizer, signal));
  encoders.set(tokenizer, encode);

  const text = given.get(control) ?? "";
  const { overflow } = frame;
  const limit = overflow.kind === "rows" ? overflow.max_tokens : roomIn(frame);
  /** @param {string} length @param {number} [needed] */
  const refuseLength = (length, needed) => {
    const message = `The ${spellControl(control)} is ${length} long, but the model takes ${limit} tokens. Shorten it.`;
    refuse(message, { setting: control, limit, needed });
  };
  const bytes = new TextEncoder().encode(text).length;
  if (bytes > MAX_PROMPT_BYTES) refuseLength(`${bytes} bytes`);
  const ids = encode(text);
  if (overflow.kind === "rows" && ids.length > limit) refuseLength(`${ids.length} tokens`, ids.length);
  return ids;
}

/** @param {number[]} ids @param {Frame} frame @param {number} rows */
function inRows(ids, frame, rows) {
  const room = roomIn(frame);
  const tensor = zeros([rows, frame.length]);
  tensor.data.fill(frame.pad);
  for (let row = 0; row < rows; row++) {
    const piece = ids.slice(row * room, (row + 1) * room);
    tensor.data.set([...frame.before, ...piece, ...frame.after], row * frame.length);
  }
  return tensor;
}

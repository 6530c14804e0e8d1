// From prompts to the denoiser's context.
//
// A long prompt is encoded in chunks, each between its own start and end token, and their states are
// joined. The shorter of the two prompts gets empty chunks. The first chunk gives the pooled state.

/** @import { Artifact } from "./artifact.js" */
/** @import { Settings } from "../diffc.js" */
/** @import { Text, Tokenizer } from "./format.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Job } from "./paint.js" */
import { refuse } from "./errors.js";
import { joined, list } from "./numbers.js";
import { createTokenizer } from "./tokenizer.js";

/** No token has more characters than this, so longer text is refused without being tokenized. */
const LONGEST_TOKEN = 64;

/** @type {WeakMap<Tokenizer, (text: string) => number[]>} */
const tokenizers = new WeakMap();

/**
 * For each encoder, the ids of the negative prompt and of the prompt. `undefined` stands for zeros.
 * @param {Artifact} artifact @param {Text} text @param {Settings} settings @param {AbortSignal} signal
 */
export async function tokenize(artifact, text, { prompt, negative }, signal) {
  const prompts = {
    "negative prompt": negative ?? (text.zero_negative ? undefined : ""),
    prompt: prompt ?? "",
  };
  const all = [];
  for (const { tokenizer } of text.encoders) {
    const encode =
      tokenizers.get(tokenizer) ?? createTokenizer(tokenizer, await artifact.table(tokenizer, signal));
    tokenizers.set(tokenizer, encode);
    all.push(
      Object.entries(prompts).map(([which, words]) => {
        if (words === undefined) return undefined;
        if (typeof words !== "string") refuse(`The ${which} must be a string.`);
        const ids =
          words.replace(/\s/g, "").length > LONGEST_TOKEN * text.max_tokens ? undefined : encode(words);
        if (ids && ids.length <= text.max_tokens) return ids;
        return refuse(
          `The ${which} is ${ids ? `${ids.length} tokens` : `${words.length} characters`} long, but the model takes ${text.max_tokens} tokens. Shorten it.`,
        );
      }),
    );
  }
  return all;
}

/**
 * The denoiser's inputs: of the prompt alone at batch 1, and of both prompts at batch 2.
 * @param {Job} job @param {Text} text @param {(number[] | undefined)[][]} all @param {number} batch
 */
export async function encodePrompts(job, text, all, batch) {
  const [length, room] = [text.chunk, text.chunk - 2];
  const used = all.map((pair) => pair.slice(2 - batch));
  const chunks = Math.ceil(Math.max(1, ...used.flat().map((ids) => ids?.length ?? 0)) / room);

  /** @type {Tensors} */
  const inputs = {};
  /** Each token's state from each encoder. @type {Float32Array[][]} */
  const rows = list(batch * chunks * length, () => []);
  for (const [index, { stage, tokenizer }] of text.encoders.entries()) {
    /** @type {(Tensors | undefined)[]} */
    const runs = [];
    for (const ids of used[index]) {
      for (let chunk = 0; chunk < chunks; chunk++) {
        const framed = [
          tokenizer.start,
          ...(ids ?? []).slice(chunk * room, (chunk + 1) * room),
          tokenizer.end,
        ];
        const input_ids = Float32Array.from({ length }, (_, at) => framed[at] ?? tokenizer.pad);
        runs.push(ids && (await job.run(stage, { input_ids })));
      }
    }
    const last = /** @type {Tensors} */ (runs.at(-1));
    /** @param {(Tensors | undefined)[]} runs @param {string} output */
    const endToEnd = (runs, output) =>
      joined(runs.map((run) => run?.[output] ?? new Float32Array(last[output].length)));
    const states = endToEnd(runs, "hidden_states");
    const width = states.length / rows.length;
    for (const [at, row] of rows.entries()) row.push(states.subarray(at * width, (at + 1) * width));
    if (last.text_embeds)
      inputs.text_embeds = endToEnd(
        runs.filter((_, at) => at % chunks === 0),
        "text_embeds",
      );
  }
  inputs.encoder_hidden_states = joined(rows.flat());
  return inputs;
}

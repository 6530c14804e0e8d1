// A picture's settings as text, in the form that `diffc generate` stores and reads. docs/pictures.md specifies it.

/** @import { Info, Settings, Size } from "../diffc.js" */
/** @import { Index } from "../src/format.js" */
import { spellSize } from "./words.js";

const NEGATIVE = "Negative prompt: ";
const HASH_DIGITS = 10;

/** @param {Blob} contents */
async function shortHash(contents) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await contents.arrayBuffer()));
  return Array.from(digest.subarray(0, HASH_DIGITS / 2), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );
}

/** It changes with the model's weights. @param {Index} index */
export const artifactHash = ({ stages }) =>
  shortHash(new Blob(stages.map((stage) => `${stage.pack_sha256}`)));

/** A field whose value is undefined is left out. @typedef {[string, string | number | undefined][]} Entries */

/** @param {Info} info @param {Settings} settings @param {Size} painted @returns {Entries} */
function samplingEntries({ steps, samplers, sizes, upscale, promptSyntax, guidance }, settings, painted) {
  if (!steps) {
    return [
      ["Size", spellSize(painted)],
      ["Tile", upscale && spellSize(sizes[0])],
    ];
  }
  return [
    ["Steps", settings.steps],
    ["Sampler", settings.sampler ?? samplers[0]],
    ["CFG scale", settings.guidance ?? guidance],
    ["Seed", `${settings.seed}`],
    ["Size", spellSize(settings.size ?? painted)],
    ["Denoising strength", settings.strength],
    ["Prompt syntax", promptSyntax === "plain" ? undefined : promptSyntax],
  ];
}

/** @param {Settings} settings */
function addOnEntries({ control = [], adapters = {}, hires }) {
  /** @type {Entries} */
  const entries = [];
  for (const [index, hint] of [control].flat().entries()) {
    const { scale = 0, start = 0, end = 1 } = Object(hint);
    entries.push([`Control ${index + 1} scale`, scale], [`Control ${index + 1} range`, `${start}:${end}`]);
  }
  for (const [index, [name, weight]] of Object.entries(adapters).entries()) {
    entries.push([`With ${index + 1}`, JSON.stringify(`${name}:${weight}`)]);
  }
  if (hires) {
    entries.push(["Hires resize", spellSize(hires.size)]);
    entries.push(["Hires strength", hires.strength], ["Hires steps", hires.steps]);
  }
  return entries;
}

/**
 * What the page made of a file has another name than the file, so the command asks for it rather than paint with the original.
 * @param {Settings} settings @param {Record<string, File>} files @param {string[]} touched The names of those that the page changed.
 */
async function fileEntries({ mask, control }, files, touched) {
  /** @type {Entries} */
  const entries = [];
  /** @param {string} key @param {string} name */
  const add = async (key, name) => {
    const file = files[name];
    if (touched.includes(name)) entries.push([key, JSON.stringify(`${file.name}, as the page fitted it`)]);
    else entries.push([key, JSON.stringify(file.name)], [`${key} hash`, await shortHash(file)]);
  };
  if (files.image) await add("Init image", "image");
  if (mask) entries.push(["Mask", JSON.stringify("a mask that was brushed on the page")]);
  const references = Object.keys(files).filter((name) => name.startsWith("reference"));
  for (const [index, name] of references.entries()) await add(`Reference ${index + 1}`, name);
  // The command wants a file even for a hint that has no effect.
  const anyHint = Object.keys(files).find((name) => name.startsWith("hint"));
  for (const index of [control ?? []].flat().keys()) {
    const name = `hint${index + 1}`;
    await add(`Control ${index + 1}`, name in files ? name : `${anyHint}`);
  }
  return entries;
}

/**
 * @param {Index} index @param {Info} info @param {Settings} settings @param {Size} painted
 * @param {Record<string, File>} files @param {string[]} touched
 */
export async function recordOf(index, info, settings, painted, files, touched) {
  const { prompt, negative = info.negative } = settings;
  /** @type {Entries} */
  const entries = [
    ...samplingEntries(info, settings, painted),
    ...addOnEntries(settings),
    ...(await fileEntries(settings, files, touched)),
    ["Precision", index.precision],
    ["Artifact hash", await artifactHash(index)],
  ];
  // A prompt that seems to hold the negative one is ambiguous, so both are repeated.
  if (prompt?.includes(NEGATIVE)) {
    entries.push(
      ["Exact prompt", JSON.stringify(prompt)],
      ["Exact negative prompt", JSON.stringify(negative)],
    );
  }
  const fields = entries.flatMap(([key, value]) => (value === undefined ? [] : `${key}: ${value}`));
  const lines = [prompt, negative === undefined ? undefined : NEGATIVE + negative, fields.join(", ")];
  return lines.filter((line) => line !== undefined).join("\n");
}

// What the next picture costs: the bytes that are not yet in the browser's cache, and the GPU's memory.

/** @import { Info, Settings } from "../diffc.js" */
/** @import { Index, Recipe, Shard } from "../src/format.js" */
import { spellBytes } from "./words.js";

/** Where the runtime keeps shards. Each key ends with the shard's hash. */
const SHARD_CACHE = "diffc-shards";

/** @type {Map<string, Promise<any>>} */
const readFiles = new Map();

/** One of the artifact's JSON files. The runtime has just fetched most of them, so the browser's copy is fresh. @param {string} file */
export function readJson(file) {
  const address = file.split("/").map(encodeURIComponent).join("/");
  const read =
    readFiles.get(file) ?? fetch(address, { cache: "force-cache" }).then((answer) => answer.json());
  readFiles.set(file, read);
  read.catch(() => readFiles.delete(file));
  return read;
}

/** The names of the stages that some settings may run. @param {Recipe} recipe @param {Settings} settings */
function stagesOf({ actions, controls, tiles }, settings) {
  const names = new Set([tiles?.stage]);
  /** @param {string} fact */
  const isRuledOut = (fact) => {
    const [control] = fact.split(".");
    const isGiven = Reflect.get(settings, control) || (control === "image" && settings.hires);
    return control in controls && !controls[control].required && !isGiven;
  };
  for (const action of actions) {
    if (action.when?.some(isRuledOut)) continue;
    if (action.do === "run" || action.do === "sample") names.add(action.stage);
    if (action.do === "sample") names.add(action.preview.stage);
  }
  return names;
}

/** @param {Index} index @param {Recipe} recipe @param {Settings} settings */
async function shardsOf({ stages }, recipe, settings) {
  const names = stagesOf(recipe, settings);
  /** @type {Shard[]} */
  const shards = [];
  for (const { name, pack, first_shards, adapters = {} } of stages) {
    if (!names.has(name)) continue;
    shards.push(...(await readJson(pack)).shards.slice(0, settings.control ? undefined : first_shards));
    for (const [adapter, { file }] of Object.entries(adapters)) {
      if (Object.hasOwn(settings.adapters ?? {}, adapter)) shards.push(...(await readJson(file)).shards);
    }
  }
  return shards;
}

/** A browser without a cache has none. */
async function cachedHashes() {
  const keys = await globalThis.caches
    ?.open(SHARD_CACHE)
    .then((cache) => cache.keys())
    .catch(() => []);
  return new Set(keys?.map(({ url }) => url.slice(-64)));
}

/** @param {Index} index @param {Recipe} recipe @param {Info} info @param {Settings} settings */
export async function describeCost(index, recipe, { memory }, settings) {
  const [shards, cached] = await Promise.all([shardsOf(index, recipe, settings), cachedHashes()]);
  let [missing, total] = [0, 0];
  for (const { bytes, sha256 } of shards) {
    total += bytes;
    if (!cached.has(`${sha256}`)) missing += bytes;
  }
  const which = missing < total ? "next" : "first";
  const download = missing
    ? `The ${which} picture downloads ${spellBytes(missing)}, which your browser keeps for next time.`
    : "The model is cached in your browser, so there is nothing to download.";
  const held = Math.max(memory.least, Math.min(memory.picture, memory.budget));
  const warning = memory.least > memory.budget ? " That may be more than this device has." : "";
  return `${download} Painting takes about ${spellBytes(held)} of GPU memory.${warning}`;
}

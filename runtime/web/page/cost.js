// What the next picture costs: the bytes that are not yet in the browser's cache, and the GPU's memory.

/** @import { Info, Settings } from "../diffc.js" */
/** @import { Index, Recipe, Shard, StageSize } from "../src/format.js" */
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

/** A browser without a cache gives nothing. */
async function cachedHashes() {
  try {
    const keys = await (await caches.open(SHARD_CACHE)).keys();
    return new Set(keys.map(({ url }) => url.slice(-64)));
  } catch {
    return undefined;
  }
}

/**
 * The bytes of GPU memory that a picture's stages take together, and the least that they can run in. Only the runtime
 * knows which variants this GPU runs, so these are of the smallest.
 * @param {Index} index @param {Recipe} recipe @param {Info} info @param {Settings} settings
 */
function memoryOf({ stages }, recipe, info, settings) {
  const { sampling, actions } = recipe;
  const { width, height } = settings.hires?.size ?? settings.size ?? info.sizes[0];
  const isGuided = Number(settings.guidance ?? info.guidance) + (sampling?.guidance_offset ?? 0) > 1;
  const hintPorts = actions.flatMap((action) => (action.do === "sample" && action.scales) || []);
  /** Of sizes that are equally near, the first is for the fewest references. @param {StageSize} size */
  const distance = ({ picture, guided, inputs }) =>
    4 * Number(`${picture}` !== `${width},${height}`) +
    2 * Number(!!guided !== isGuided) +
    Number(inputs.some(({ name }) => hintPorts.includes(name)) !== !!settings.control);
  const names = stagesOf(recipe, settings);
  let [together, least] = [0, 0];
  for (const { sizes } of stages.filter(({ name }) => names.has(name))) {
    const [{ variants }] = sizes.toSorted((a, b) => distance(a) - distance(b));
    together += Math.min(...variants.map(({ memory = 0 }) => memory));
    least = Math.max(least, Math.min(...variants.map((own) => own.streamed_memory ?? own.memory ?? 0)));
  }
  return { together, least };
}

/** The runtime's figures are for the default settings, so they are moved by what the settings change. @param {Index} index @param {Recipe} recipe @param {Info} info @param {Settings} settings */
function describeMemory(index, recipe, info, settings) {
  const { memory } = info;
  const [usual, chosen] = [{}, settings].map((own) => memoryOf(index, recipe, info, own));
  const together = memory.picture + chosen.together - usual.together;
  const least = memory.least + chosen.least - usual.least;
  const held = Math.max(least, Math.min(together, memory.budget));
  const warning = least > memory.budget ? " That may be more than this device has." : "";
  return `Painting takes about ${spellBytes(held)} of GPU memory.${warning}`;
}

/** @param {Index} index @param {Recipe} recipe @param {Info} info @param {Settings} settings */
export async function describeCost(index, recipe, info, settings) {
  const [shards, cached] = await Promise.all([shardsOf(index, recipe, settings), cachedHashes()]);
  let [missing, total] = [0, 0];
  for (const { bytes, sha256 } of shards) {
    total += bytes;
    if (!cached?.has(`${sha256}`)) missing += bytes;
  }
  const which = missing < total ? "next" : "first";
  const keeping = cached ? "keeps for next time if it has room" : "cannot keep for next time";
  const download = missing
    ? `The ${which} picture downloads ${spellBytes(missing)}, which your browser ${keeping}.`
    : "The model is cached in your browser, so there is nothing to download.";
  return `${download} ${describeMemory(index, recipe, info, settings)}`;
}

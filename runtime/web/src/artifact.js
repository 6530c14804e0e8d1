// An artifact's files. Nothing here needs a device.

/** @import { Fetch, LoadOptions } from "../diffc.js" */
/** @import { Bundle, Index, Manifest, Plan, Shard, Stage, Tokenizer, Variant } from "./format.js" */
import { checkHash, download, fetchShard } from "./download.js";
import { damaged, damagedRecipe, fail, INDEX_FILE, linked, refuse } from "./errors.js";
import { upgrade } from "./legacy.js";
import { sum } from "./numbers.js";
import { checkRecipe } from "./recipe.js";

const INDEX_VERSION = 2;
const PACK_VERSION = 1;
const MAX_SHARD_BYTES = 64 << 20;

/** @param {{ version: number }} file @param {number} limit */
function checkVersion({ version }, limit) {
  if (version > limit) {
    const message = `The model has format version ${version}, which is newer than this diffc.js. Upgrade diffc.js.`;
    fail("newer-format", message, { limit, needed: version });
  }
}

/** An index of any format as a whole one of the current format. @param {Index} stored */
function checkedIndex(stored) {
  checkVersion(stored, INDEX_VERSION);
  const hasPlans = stored.stages?.every(
    (stage) => stage.sizes?.length && stage.sizes.every((size) => size.variants?.length),
  );
  if (!hasPlans) damaged(INDEX_FILE, "lists a stage without a plan");

  let index = stored;
  if (stored.version !== INDEX_VERSION) {
    linked(upgrade, "format 1");
    try {
      index = upgrade(stored);
    } catch {
      // The translation reads only the index, so it fails only where that lacks a field.
      damaged(INDEX_FILE, "is not whole");
    }
  }
  if (index.recipe) checkRecipe(index.recipe);
  return index;
}

/** The field of an error that names a stage. Callers never see an internal one. @param {Stage} stage */
export const stageField = ({ name, internal }) => (internal ? {} : { stage: name });

/** A stage as messages name it. @param {Stage} stage */
export const spellStage = ({ name, internal }) => (internal ? "model" : `model's ${name}`);

/** The address of a folder, which may be given by its index's. @param {string | URL} url */
function folderAt(url) {
  const folder = new URL(url, globalThis.location?.href);
  folder.pathname = folder.pathname.replace(/(\/artifact\.json|\/)?$/, "/");
  return folder;
}

export class Artifact {
  /** @type {Record<string, Manifest>} */
  manifests = Object.create(null);
  /** The plans that have been fetched. @type {Map<Variant, Plan>} */
  #plans = new Map();
  /** Where nothing caches them, the shards that adapters change. @type {Map<Shard, Blob>} */
  #kept = new Map(); // For adapters.
  #folder;
  #shardFolder;

  /** @param {URL} folder @param {Index} index @param {Fetch} send @param {LoadOptions} options */
  constructor(folder, index, send, options) {
    this.#folder = folder;
    this.index = index;
    this.send = send;
    this.#shardFolder = folderAt(options.weights ?? folder);
    this.isCached = options.cache ?? true;
  }

  /** @param {string | URL} url @param {LoadOptions} options @param {AbortSignal} signal */
  static async open(url, options, signal) {
    const folder = folderAt(url);
    const send = options.fetch ?? fetch;
    const stored = await download(send, { url: `${new URL(INDEX_FILE, folder)}` }, signal, async (data) => {
      const index = await new Response(data).json().catch(() => {});
      if (index?.format !== "diffc-artifact")
        fail("not-an-artifact", "it is not a model that diffc compiled");
      return index;
    });
    const index = checkedIndex(stored);
    const artifact = new Artifact(folder, index, send, options);
    await Promise.all(index.stages.map((stage) => artifact.#readManifest(stage, signal)));
    return artifact;
  }

  /** @param {Stage} stage @param {AbortSignal} signal */
  async #readManifest(stage, signal) {
    const { name, pack } = stage;
    const fields = stageField(stage);
    /** @type {Manifest} */
    const manifest = await this.read(pack, stage.pack_sha256, signal);
    if (manifest?.schema !== "diffc-pack") damaged(pack, "is not a diffc pack", fields);
    checkVersion(manifest, PACK_VERSION);
    if (!Array.isArray(manifest.shards) || !manifest.tensors) damaged(pack, "is not whole", fields);
    if (manifest.shards.some((shard) => !shard.file || !shard.sha256)) {
      fail("no-weights", "The model was compiled without weights. Compile it again with them.", fields);
    }
    if (manifest.shards.some((shard) => !(shard.bytes <= MAX_SHARD_BYTES)))
      damaged(pack, "has a shard that is too large", fields);
    this.manifests[name] = manifest;
  }

  /** No name reaches outside the folder. @param {string} file */
  url(file, folder = this.#folder) {
    const segments = file.split("/");
    if (segments.some((segment) => /^\.{0,2}$/.test(segment))) damaged(file, "is outside its folder");
    return `${new URL(segments.map(encodeURIComponent).join("/"), folder)}`;
  }

  /**
   * A text file. Format 1 gives no hash of one.
   * @param {string} file @param {string | undefined} sha256 @param {AbortSignal} signal @param {(text: string) => any} parse
   */
  read(file, sha256, signal, parse = JSON.parse) {
    return download(this.send, { url: this.url(file), sha256 }, signal, async (data) => {
      // git may add carriage returns on Windows, so those do not count.
      const text = new TextDecoder().decode(data).replaceAll("\r", "");
      if (/^\s*</.test(text)) fail("damaged", "the server sent a web page in its place");
      if (sha256) await checkHash(new TextEncoder().encode(text), sha256);
      return parse(text);
    });
  }

  /** @param {Variant} variant @param {AbortSignal} signal @returns {Promise<Plan>} */
  async plan(variant, signal) {
    const plan = this.#plans.get(variant) ?? (await this.read(variant.plan, variant.plan_sha256, signal));
    const isWhole =
      ["buffers", "pipelines", "setup", "step"].every((key) => Array.isArray(plan?.[key])) &&
      plan.inputs &&
      plan.outputs;
    if (!isWhole) damaged(variant.plan, "is not whole");
    this.#plans.set(variant, plan);
    return plan;
  }

  /**
   * A function that gives a shader's text: from one of the bundles, or where there are none from its own file.
   * @param {{ bundles?: Bundle[] }} owner @param {AbortSignal} signal
   * @returns {Promise<(file: string, signal: AbortSignal) => Promise<string>>}
   */
  async shaders({ bundles = [] }, signal) {
    const parts = await Promise.all(bundles.map(({ file, sha256 }) => this.read(file, sha256, signal)));
    const bundled = Object.assign({}, ...parts);
    /** A device accepts a module without an entry point, and its later failure would look like the driver's. @param {string} code */
    const checkWhole = (code) =>
      /@compute[\s\S]*\}/.test(code) && code.split("{").length === code.split("}").length
        ? code
        : fail("damaged", "it is empty or cut short");
    return async (file, signal) => bundled[file] ?? this.read(file, undefined, signal, checkWhole);
  }

  /** @param {Tokenizer} tokenizer @param {AbortSignal} signal */
  async table({ file, sha256 }, signal) {
    const data = await download(this.send, { url: this.url(file), sha256 }, signal, (data) =>
      checkHash(data, sha256),
    );
    return new Uint32Array(data.slice().buffer);
  }

  /**
   * One of a stage's shards, from the cache or the server.
   * @param {Stage} stage @param {Shard} shard @param {AbortSignal} signal @param {(bytes: number) => void} [onBytes]
   */
  async shard(stage, shard, signal, onBytes) {
    const kept = this.#kept.get(shard); // For adapters.
    if (kept) return new Uint8Array(await kept.arrayBuffer()); // For adapters.
    const { file, bytes, sha256 } = shard;
    const url = this.url(
      stage.pack.replace(/[^/]*$/, () => `${file}`),
      this.#shardFolder,
    );
    const shards = Object.values(this.manifests).flatMap(({ shards }) => shards);
    const tables = Object.values(this.manifests).flatMap(({ tables = {} }) => Object.values(tables)); // For flows.
    shards.push(...tables.flatMap(({ shards }) => shards)); // For flows.
    const hashes = this.isCached ? shards.map(({ sha256 }) => sha256) : undefined;
    const data = await fetchShard(this.send, { url, bytes, sha256: `${sha256}`, onBytes }, hashes, signal);
    const isNeededAgain = stage.adapters && shards.includes(shard); // For adapters.
    if (isNeededAgain && !(hashes && globalThis.caches)) this.#kept.set(shard, new Blob([data])); // For adapters.
    return data;
  }

  /** The stages that callers can see. */
  get publicStages() {
    return this.index.stages.filter((stage) => !stage.internal);
  }

  /** A stage that a caller names. @param {string} name */
  stage(name) {
    const stages = this.publicStages;
    const names = stages.map((stage) => stage.name);
    return (
      stages[names.indexOf(name)] ??
      refuse(`The model has no stage "${name}". It has: ${names.join(", ")}.`, { stage: name })
    );
  }

  /** A stage that the recipe names, which may be internal. @param {string} name */
  recipeStage(name) {
    const stage = this.index.stages.find((stage) => stage.name === name);
    return stage ?? damagedRecipe(`names the unknown stage "${name}"`);
  }

  /** The bytes of some stages' shards. @param {Iterable<Stage>} stages */
  shardBytes(stages) {
    const shards = [...stages].flatMap(({ name }) => this.manifests[name].shards);
    return sum(shards.map(({ bytes }) => bytes));
  }
}

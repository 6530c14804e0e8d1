// An artifact's files. Nothing here needs a device.

/** @import { Index, Manifest, Plan, Stage, Tokenizer, Variant } from "./format.js" */
import { download, hashOf } from "./download.js";
import { DiffcError, damaged, damagedRecipe, fail, INDEX_FILE, refuse } from "./errors.js";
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

export class Artifact {
  /** @type {Record<string, Manifest>} */
  manifests = Object.create(null);

  /** @param {URL} folder @param {Index} index */
  constructor(folder, index) {
    this.folder = folder;
    this.index = index;
  }

  /** @param {string | URL} url @param {AbortSignal} signal */
  static async open(url, signal) {
    const folder = new URL(url, globalThis.location?.href);
    folder.pathname = folder.pathname.replace(/(\/artifact\.json|\/)?$/, "/");
    /** @type {Index} */
    const stored = await download(new URL(INDEX_FILE, folder), "no-cache", signal, async (response) => {
      const index = await response.json().catch(() => {});
      if (index?.format !== "diffc-artifact")
        throw new DiffcError("not-an-artifact", "it is not a model that diffc compiled");
      return index;
    });
    const index = checkedIndex(stored);
    const artifact = new Artifact(folder, index);
    await Promise.all(index.stages.map((stage) => artifact.#readManifest(stage, signal)));
    return artifact;
  }

  /** @param {Stage} stage @param {AbortSignal} signal */
  async #readManifest(stage, signal) {
    const { name, pack } = stage;
    const fields = stageField(stage);
    /** @type {Manifest} */
    const manifest = await this.#read(pack, signal, JSON.parse);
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
  url(file) {
    const segments = file.split("/");
    if (segments.some((segment) => /^\.{0,2}$/.test(segment))) damaged(file, "is outside its folder");
    return new URL(segments.map(encodeURIComponent).join("/"), this.folder);
  }

  /**
   * These files keep their names from one compile to the next, so a cached copy is never taken on trust.
   * @template T @param {string} file @param {AbortSignal} signal @param {(text: string) => T} parse
   */
  #read(file, signal, parse) {
    return download(this.url(file), "no-cache", signal, async (response) => {
      const text = await response.text();
      if (text.trimStart().startsWith("<"))
        throw new DiffcError("damaged", "the server sent a web page in its place");
      return parse(text);
    });
  }

  /** @param {Variant} variant @param {AbortSignal} signal @returns {Promise<Plan>} */
  async plan(variant, signal) {
    const plan = await this.#read(variant.plan, signal, JSON.parse);
    const isWhole =
      ["buffers", "pipelines", "setup", "step"].every((key) => Array.isArray(plan?.[key])) &&
      plan.inputs &&
      plan.outputs;
    return isWhole ? plan : damaged(variant.plan, "is not whole");
  }

  /** @param {string} file @param {AbortSignal} signal */
  shader(file, signal) {
    return this.#read(file, signal, (code) => {
      // A device accepts a module without an entry point, and its later failure would look like the driver's.
      if (!/@compute[\s\S]*\}/.test(code)) fail("damaged", "it is empty or cut short");
      return code;
    });
  }

  /** @param {Tokenizer} tokenizer @param {AbortSignal} signal */
  table({ file, sha256 }, signal) {
    return download(this.url(file), "default", signal, async (response) => {
      const data = await response.arrayBuffer();
      if ((await hashOf(new Uint8Array(data))) !== sha256)
        throw new DiffcError("damaged", "it does not match its SHA-256");
      return new Uint32Array(data);
    });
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

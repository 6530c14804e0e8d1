// An artifact's files. Nothing here needs a device.

/** @import { Index, Manifest, Plan, Stage, StageSize, Tokenizer, Variant } from "./format.js" */
/** @import { Size } from "../diffc.js" */
import { download, hasHash } from "./download.js";
import { DiffcError, damaged, refuse } from "./errors.js";

export const INDEX_FILE = "artifact.json";
const FORMAT_VERSION = 1;
const MAX_SHARD_BYTES = 64 << 20;

/** @param {{ version: number }} file */
function checkVersion({ version }) {
  if (version > FORMAT_VERSION) {
    throw new DiffcError(
      "newer-format",
      `The model has format version ${version}, which is newer than this diffc.js. Upgrade diffc.js.`,
    );
  }
}

/** @param {StageSize} size */
export const spellSize = (size) => size.picture?.join("x");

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
    const index = await download(new URL(INDEX_FILE, folder), "no-cache", signal, async (response) => {
      const index = await response.json().catch(() => {});
      if (index?.format !== "diffc-artifact")
        throw new DiffcError("not-an-artifact", "it is not a model that diffc compiled");
      return index;
    });
    checkVersion(index);
    if (
      !index.stages?.every(
        (stage) => stage.sizes?.length && stage.sizes.every((size) => size.variants?.length),
      )
    ) {
      damaged(INDEX_FILE, "lists a stage without a plan");
    }
    const artifact = new Artifact(folder, index);
    await Promise.all(index.stages.map((stage) => artifact.#readManifest(stage, signal)));
    return artifact;
  }

  /** @param {Stage} stage @param {AbortSignal} signal */
  async #readManifest({ name, pack }, signal) {
    /** @type {Manifest} */
    const manifest = await this.#read(pack, signal, JSON.parse);
    if (manifest?.schema !== "diffc-pack") damaged(pack, "is not a diffc pack");
    checkVersion(manifest);
    if (!Array.isArray(manifest.shards) || !manifest.tensors) damaged(pack, "is not whole");
    if (manifest.shards.some((shard) => !shard.file || !shard.sha256)) {
      throw new DiffcError(
        "no-weights",
        "The model was compiled without weights. Compile it again with --weights.",
      );
    }
    if (manifest.shards.some((shard) => !(shard.bytes <= MAX_SHARD_BYTES)))
      damaged(pack, "has a shard that is too large");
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
    return this.#read(file, signal, String);
  }

  /** @param {Tokenizer} tokenizer @param {AbortSignal} signal */
  table({ file, sha256 }, signal) {
    return download(this.url(file), "default", signal, async (response) => {
      const data = await response.arrayBuffer();
      if (!(await hasHash(new Uint8Array(data), sha256)))
        throw new DiffcError("damaged", "it does not match its SHA-256");
      return new Uint32Array(data);
    });
  }

  /** @param {string} name */
  stage(name) {
    const { stages } = this.index;
    return (
      stages.find((stage) => stage.name === name) ??
      refuse(`The model has no stage "${name}". It has: ${stages.map((stage) => stage.name).join(", ")}.`)
    );
  }

  /** A stage's first size with this width and height, or its default. @param {string} name @param {Size} [wanted] */
  size(name, wanted) {
    const { sizes } = this.stage(name);
    const spelled = wanted && `${wanted.width}x${wanted.height}`;
    const size = sizes.find((size) => !wanted || !size.picture || spellSize(size) === spelled);
    return (
      size ??
      refuse(`The model has no size ${spelled}. It has: ${[...new Set(sizes.map(spellSize))].join(", ")}.`)
    );
  }
}

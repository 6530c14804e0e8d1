// Adds the chosen adapters to a stage's weights. `runtime/src/adapters.rs` follows the same rules.
//
// Every weight that a stage has on the device has its current adapters in it. A sum cannot be undone exactly, so another
// choice uploads the weights that the last one changed again, from the cache.

/** @import { Artifact } from "./artifact.js" */
/** @import { Call } from "./call.js" */
/** @import { AdapterFile, AdapterUpdates, Recipe, Stage } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Resident } from "./residents.js" */
import { damaged, refuse } from "./errors.js";
import { createPipeline } from "./pipelines.js";

/** A request's adapters with their weights, in the order of their names. @typedef {[string, number][]} Mix */
/** A weight's name, the buffer that holds it, and where it starts there. @typedef {[string, GPUBuffer, number]} Place */
/** @typedef {{ list: AdapterUpdates, contents: Uint8Array<ArrayBuffer> }} Fetched */
/** @typedef {Fetched & { share: number, compiled: GPUComputePipeline }} Chosen */

/** An update's rough cost for each byte of its weight. */
const UPDATE_COST = 64;

/** The adapters that have been downloaded. They outlast a device. @type {WeakMap<AdapterFile, Fetched>} */
const fetchedAdapters = new WeakMap();
/** What each stage's weights have in them. @type {WeakMap<Resident, { key: string, chosen: Chosen[] }>} */
const appliedAdapters = new WeakMap();

/** @param {unknown} given @returns {given is object} */
const isMix = (given) => typeof given === "object" && !!given && !(Symbol.iterator in given);

/** What is no mix stays as it is, to be refused. @template T @param {T} given @returns {T} */
export const copyOfMix = (given) => (isMix(given) ? { ...given } : given);

/** @param {Recipe} recipe @param {unknown} given @returns {Mix} */
export function readMix(recipe, given = {}) {
  const setting = { setting: "adapters" };
  if (!isMix(given)) {
    refuse("The adapters must be an object with a weight for each name.", setting);
  }
  const { names = [] } = recipe.controls.adapters ?? {};
  const mix = Object.entries(given);
  for (const [name, share] of mix) {
    if (!names.includes(name))
      refuse(`The model has no adapter "${name}". It has: ${names.join(", ")}.`, setting);
    if (!Number.isFinite(share))
      refuse(
        `The weight of "${name}" is ${typeof share === "string" ? "text" : share}. It must be a finite number.`,
        setting,
      );
  }
  return mix.sort(([a], [b]) => (a < b ? -1 : 1));
}

/** Those of a mix that change a stage. @param {Mix} mix @param {Stage} stage */
const shareOf = (mix, { adapters = {} }) =>
  mix.filter(([name, share]) => share && Object.hasOwn(adapters, name));

/** @param {Resident} resident @param {Stage} stage @param {Mix} mix */
export const hasMix = (resident, stage, mix) =>
  (appliedAdapters.get(resident)?.key ?? "[]") === JSON.stringify(shareOf(mix, stage));

/** The bytes that each adapter downloads, in the order in which they were compiled. @param {Artifact} artifact */
export function adapterBytes({ index: { recipe, stages } }) {
  const sizes = new Map((recipe?.controls.adapters?.names ?? []).map((name) => [name, 0]));
  for (const [name, { bytes }] of stages.flatMap(({ adapters = {} }) => Object.entries(adapters))) {
    sizes.set(name, (sizes.get(name) ?? 0) + bytes);
  }
  return Object.fromEntries(sizes);
}

/** @param {Artifact} artifact @param {Stage} stage @param {AdapterFile} file @param {AbortSignal} signal */
async function fetchAdapter(artifact, stage, file, signal) {
  /** @type {AdapterUpdates} */
  const list = await artifact.read(file.file, file.sha256, signal);
  if (!Array.isArray(list?.shards) || !Array.isArray(list.updates)) damaged(file.file, "is not whole");
  const parts = await Promise.all(list.shards.map((shard) => artifact.shard(stage, shard, signal)));
  const contents = new Uint8Array(await new Blob(parts).arrayBuffer());
  if (!list.updates.every(({ offset, bytes }) => bytes >= 4 && offset + bytes <= contents.length)) {
    damaged(file.file, "points outside its shards");
  }
  return { list, contents };
}

/**
 * Gives a stage's weights a mix. Those that had another in them are dropped, to be uploaded again.
 * @param {Gpu} gpu @param {Artifact} artifact @param {Stage} stage @param {Resident} resident @param {Mix} mix @param {Call} call
 */
export async function chooseAdapters(gpu, artifact, stage, resident, mix, { signal }) {
  if (hasMix(resident, stage, mix)) return;
  /** @type {Chosen[]} */
  const chosen = [];
  for (const [name, share] of shareOf(mix, stage)) {
    const file = /** @type {AdapterFile} */ (stage.adapters?.[name]);
    const fetched = fetchedAdapters.get(file) ?? (await fetchAdapter(artifact, stage, file, signal));
    fetchedAdapters.set(file, fetched);
    const { shader } = fetched.list;
    const compiled = resident.pipelines.get(shader) ?? (await createPipeline(gpu, file.file, shader, signal));
    resident.pipelines.set(shader, compiled);
    chosen.push({ ...fetched, share, compiled });
  }

  /** @param {Chosen[]} adapters */
  const changedBy = (adapters) =>
    new Set(adapters.flatMap(({ list }) => list.updates.map(({ weight }) => weight)));
  const [before, now] = [changedBy(appliedAdapters.get(resident)?.chosen ?? []), changedBy(chosen)];
  resident.dropExecutor();
  resident.dropWeights((name) => {
    // A derived weight is named after its source, with a `#` and more.
    const [source] = name.split("#");
    return before.has(source) || (source !== name && now.has(source));
  });
  appliedAdapters.set(resident, { key: JSON.stringify(shareOf(mix, stage)), chosen });
  resident.adapt = (places, signal) => applyUpdates(gpu, stage, chosen, places, signal);
  try {
    await adaptWeights(resident, now, signal);
  } catch (error) {
    resident.dropWeights((name) => now.has(name));
    throw error;
  }
}

/** Changes those of some weights that are on the device. @param {Resident} resident @param {Set<string>} names @param {AbortSignal} signal */
export async function adaptWeights(resident, names, signal) {
  /** @type {Place[]} */
  const places = [];
  for (const [name, buffer] of resident.weights) if (names.has(name)) places.push([name, buffer, 0]);
  await resident.adapt?.(places, signal);
}

/** @param {Gpu} gpu @param {Stage} stage @param {Chosen[]} chosen @param {Place[]} places @param {AbortSignal} signal */
async function applyUpdates(gpu, stage, chosen, places, signal) {
  if (!chosen.length) return;
  const byName = new Map(places.map(([name, buffer, offset]) => [name, { buffer, offset }]));
  /** @type {GPUBuffer[]} */
  const factors = [];
  try {
    const commands = await gpu.checked(stage.pack, signal, () =>
      chosen.flatMap(({ list, contents, share, compiled }) =>
        list.updates.flatMap(({ weight, weight_bytes, offset, bytes, workgroups }) => {
          const place = byName.get(weight);
          if (!place) return [];
          const buffer = gpu.buffer("adapter", bytes, GPUBufferUsage.STORAGE);
          factors.push(buffer);
          gpu.device.queue.writeBuffer(buffer, 0, contents, offset, bytes);
          gpu.device.queue.writeBuffer(buffer, 0, Float32Array.of(share));
          const ranges = [
            { ...place, size: weight_bytes },
            { buffer, offset: 0, size: bytes },
          ];
          return [gpu.command(compiled, ranges, workgroups, UPDATE_COST * weight_bytes)];
        }),
      ),
    );
    await gpu.queue.run(commands, signal);
  } finally {
    for (const buffer of factors) buffer.destroy();
  }
}

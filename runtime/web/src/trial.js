// Lets a short trial on the device choose among variants, since features alone do not say which is fastest.
//
// For example, many GPUs that have f16 multiply it no faster than f32. There `hardware-half` loses its trial, and
// goes behind `hardware`.

/** @import { Artifact } from "./artifact.js" */
/** @import { Trial, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Entrant } from "./race.js" */
import { cacheKey, hashOf, inCache } from "./download.js";
import { damaged, INDEX_FILE } from "./errors.js";
import { loadExtras } from "./lazy.js";
import { elements, sum } from "./numbers.js";
import { BROKEN, FAST, SLOW } from "./verdicts.js";

/** Far more than any trial takes. They keep a damaged one from filling or hanging the device. */
const MAX_TRIAL_BYTES = 64 << 20;
const MAX_TRIAL_WORKGROUPS = 65_535;

/** @param {unknown} value */
const isCount = (value) => Number.isInteger(value) && Number(value) > 0;

/** @param {Trial} trial */
function isPossible({ shader, workgroups, buffers }) {
  if (typeof shader !== "string" || !Array.isArray(workgroups) || !Array.isArray(buffers)) return false;
  const sizes = buffers.map((buffer) => buffer?.bytes);
  const isWhole = workgroups.length === 3 && sizes.length > 0;
  return (
    isWhole &&
    workgroups.every(isCount) &&
    elements(workgroups) <= MAX_TRIAL_WORKGROUPS &&
    sizes.every((bytes) => isCount(bytes / 4)) &&
    sum(sizes) <= MAX_TRIAL_BYTES
  );
}

/** Frees this many bytes of device memory within the budget, and says whether it could. @typedef {(bytes: number) => boolean} FindRoom */

/** The verdicts that a model has reached. They outlast its devices. */
export class Trials {
  /** One verdict for each entrant, by the adapter and the trials' shaders. @type {Map<string, string[]>} */
  #known = new Map();
  #artifact;

  /** @param {Artifact} artifact */
  constructor(artifact) {
    this.#artifact = artifact;
  }

  /**
   * The variants without those that are broken, and with the slow ones last. At least one is left.
   * @param {Gpu} gpu @param {Variant[]} variants @param {FindRoom} findRoom @param {AbortSignal} signal
   */
  async rank(gpu, variants, findRoom, signal) {
    /** @type {Map<string, Trial>} */
    const trials = new Map();
    for (const { trial } of variants) {
      if (trial) trials.set(trial.shader, trial);
    }
    if (trials.size < 2 || !variants[0].trial) return variants;

    const shaders = [...trials.keys()];
    const contest = `${[gpu.description, ...shaders]}`;
    const verdicts =
      this.#known.get(contest) ?? (await this.#verdicts(gpu, [...trials.values()], findRoom, signal));
    this.#known.set(contest, verdicts);
    /** @param {string} verdict */
    const having = (verdict) =>
      variants.filter(({ trial }) => (trial ? verdicts[shaders.indexOf(trial.shader)] : FAST) === verdict);
    const ranked = [...having(FAST), ...having(SLOW)];
    // The plainest variant is the one that would run if there were no trials.
    return ranked.length ? ranked : variants.slice(-1);
  }

  /** @param {Gpu} gpu @param {Trial[]} trials @param {FindRoom} findRoom @param {AbortSignal} signal */
  async #verdicts(gpu, trials, findRoom, signal) {
    /** @type {Entrant[]} */
    const entrants = [];
    for (const trial of trials) {
      if (!isPossible(trial)) damaged(INDEX_FILE, "lists a trial of an impossible size");
      const readShader = await this.#artifact.shaders(trial, signal);
      entrants.push({ ...trial, code: await readShader(trial.shader, signal) });
    }
    // A browser tells little of the driver, but has a shader compiler of its own. No file's name counts, so the
    // artifacts of an origin share their verdicts.
    const { vendor, architecture, device, description } = gpu.info;
    const nameless = entrants.map((entrant) => ({ ...entrant, shader: "", bundles: [] }));
    const facts = JSON.stringify([vendor, architecture, device, description, navigator.userAgent, nameless]);
    const key = cacheKey(`trial-${await hashOf(new TextEncoder().encode(facts))}`);

    const saved = await inCache(this.#artifact.isCached, signal, (cache) =>
      savedVerdicts(cache, key, entrants.length),
    );
    if (saved) return saved;

    // A result's copy is at most as large as all of a trial's buffers.
    const bytes = 2 * sum(trials.flatMap(({ buffers }) => buffers.map(({ bytes }) => bytes)));
    // Only the plainest is known to work without a trial.
    const extras = await loadExtras(this.#artifact, signal).catch(console.warn);
    if (!extras || !findRoom(bytes)) return trials.map(() => SLOW).with(-1, FAST);
    const verdicts = await extras.race(gpu, entrants, signal);
    // Where nothing works, the fault may be the device's, and may pass.
    const isWorthSaving = this.#artifact.isCached && verdicts.includes(FAST);
    await inCache(isWorthSaving, signal, (cache) => cache.put(key, new Response(verdicts.join())));
    return verdicts;
  }
}

/** @param {Cache} cache @param {string} key @param {number} count */
async function savedVerdicts(cache, key, count) {
  const response = await cache.match(key);
  const verdicts = (await response?.text())?.split(",");
  const isWhole = verdicts?.length === count && verdicts.every((word) => [FAST, SLOW, BROKEN].includes(word));
  return isWhole ? verdicts : undefined;
}

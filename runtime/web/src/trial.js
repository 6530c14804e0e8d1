// Lets a short trial on the device choose among variants, since features alone do not say which is fastest.
//
// For example, many GPUs that have f16 multiply it no faster than f32. There `hardware-half` loses its trial, and
// goes behind `hardware`.

/** @import { Artifact } from "./artifact.js" */
/** @import { Trial, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { loadExtras } from "./lazy.js";
import { FAST, SLOW } from "./verdicts.js";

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
    const extras = await loadExtras(this.#artifact, signal).catch(console.warn);
    const verdicts = await extras?.judge(this.#artifact, gpu, trials, findRoom, signal);
    // Only the plainest is known to work without a trial.
    return verdicts ?? trials.map(() => SLOW).with(-1, FAST);
  }
}

// Lets a short trial on the device choose among variants, since features alone do not say which is fastest.
//
// For example, many GPUs that have f16 multiply it no faster than f32. There `hardware-half` loses its trial, and
// goes behind `hardware`.

/** @import { Artifact } from "./artifact.js" */
/** @import { Trial, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { judge } from "./judge.js";
import { FAST, SLOW } from "./verdicts.js";

/** Frees this many bytes of device memory within the budget, and says whether it could. @typedef {(bytes: number) => boolean} FindRoom */

/**
 * The variants without those that are broken, and with the slow ones last. At least one is left.
 * @param {Artifact} artifact @param {Gpu} gpu @param {Variant[]} variants
 * @param {Map<string, string[]>} known One verdict for each entrant, by the adapter and the trials' shaders.
 * @param {FindRoom} findRoom @param {AbortSignal} signal
 */
export async function rankByTrials(artifact, gpu, variants, known, findRoom, signal) {
  /** @type {Map<string, Trial>} */
  const trials = new Map();
  for (const { trial } of variants) {
    if (trial) trials.set(trial.shader, trial);
  }
  if (trials.size < 2) return variants;

  const shaders = [...trials.keys()];
  const contest = `${[gpu.description, ...shaders]}`;
  // Only the plainest is known to work without a trial.
  const verdicts =
    known.get(contest) ??
    (await judge(artifact, gpu, [...trials.values()], findRoom, signal)) ??
    shaders.map(() => SLOW).with(-1, FAST);
  known.set(contest, verdicts);
  /** @param {string} verdict */
  const having = (verdict) =>
    variants.filter(({ trial }) => (trial ? verdicts[shaders.indexOf(trial.shader)] : FAST) === verdict);
  const ranked = [...having(FAST), ...having(SLOW)];
  // The plainest variant is the one that would run if there were no trials.
  return ranked.length ? ranked : variants.slice(-1);
}

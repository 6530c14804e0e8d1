// How much device memory a model may hold, and how much a stage takes.
//
// WebGPU does not say how much there is, and taking too much need not give an error. Windows and macOS page, and iOS
// ends the tab.

/** @import { Artifact } from "./artifact.js" */
/** @import { Stage, Variant } from "./format.js" */
import { refuse } from "./errors.js";
import { readbackBytes } from "./executor.js";
import { sum } from "./numbers.js";

/** An iPhone ends a tab at about 1.5 GB, and the shards on their way to the device count too. */
const IPHONE_BYTES = 1.2e9;
/** The GiB of a machine whose browser does not tell, and the most that is taken for a sign of a GPU's memory. */
const USUAL_GIBIBYTES = 8;
const MOST_GIBIBYTES = 16;

/** A stage that cannot keep to a firm budget is refused. Under any other, it runs alone. @typedef {{ bytes: number, isFirm: boolean }} Budget */

/** The caller's budget, or else a guess. @param {number} [maxMemory] @returns {Budget} */
export function chooseBudget(maxMemory) {
  if (maxMemory !== undefined) {
    if (!(maxMemory > 0))
      refuse(`The maxMemory is ${maxMemory}. It must be above 0.`, { setting: "maxMemory" });
    return { bytes: Number(maxMemory), isFirm: true };
  }
  const { userAgent, deviceMemory = USUAL_GIBIBYTES } = /** @type {Navigator & { deviceMemory?: number }} */ (
    navigator
  );
  if (/iPhone/.test(userAgent)) return { bytes: IPHONE_BYTES, isFirm: true };
  return { bytes: Math.min(deviceMemory, MOST_GIBIBYTES) * 2 ** 29, isFirm: false };
}

/**
 * No less than a variant holds at any moment. It is for format 1, whose index does not say.
 * @param {Artifact} artifact @param {Stage} stage @param {Variant} variant @param {AbortSignal} signal
 */
export async function boundMemory(artifact, stage, variant, signal) {
  const plan = await artifact.plan(variant, signal);
  const derived = (plan.derived ?? []).map(({ bytes }) => bytes);
  // Each dispatch may have 256 bytes of numbers. The spare ones are for the sampler and the tally.
  const numbers = 256 * (plan.setup.length + plan.step.length + 4);
  return sum([artifact.shardBytes([stage]), ...derived, ...plan.buffers, readbackBytes(plan), numbers]);
}

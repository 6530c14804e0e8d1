// How much device memory a model may hold, and how much a stage takes.
//
// WebGPU does not say how much there is, and taking too much need not give an error. Windows and macOS page, and iOS
// ends the tab.

/** @import { Artifact } from "./artifact.js" */
/** @import { Stage, Variant } from "./format.js" */
import { spellStage, stageField } from "./artifact.js";
import { fail, refuse } from "./errors.js";
import { readbackBytes } from "./executor.js";
import { sum } from "./numbers.js";

/** An iPhone ends a tab at about 1.5 GB, and the shards on their way to the device count too. */
const IPHONE_BYTES = 1.2e9;
/** The GiB of a machine whose browser does not tell, and the most that is taken for a sign of a GPU's memory. */
const USUAL_GIBIBYTES = 8;
const MOST_GIBIBYTES = 16;

/** A stage that cannot keep to a firm budget is refused. Under any other, it runs alone. @typedef {{ bytes: number, isFirm: boolean }} Budget */

/** A variant to load, and the most that it takes. One that streams has `spare` bytes beyond its least. @typedef {{ variant: Variant, bytes: number, spare?: number }} Choice */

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
 * The most bytes that a variant holds at any moment. The index of format 1 does not say, so there it is a bound that
 * is made from the plan.
 * @param {Artifact} artifact @param {Stage} stage @param {Variant} variant @param {AbortSignal} signal
 */
export async function memoryOf(artifact, stage, variant, signal) {
  if (variant.memory) return variant.memory;
  const plan = await artifact.plan(variant, signal);
  const derived = (plan.derived ?? []).map(({ bytes }) => bytes);
  // Each dispatch may have 256 bytes of numbers. The spare ones are for the sampler and the tally.
  const numbers = 256 * (plan.setup.length + plan.step.length + 4);
  return sum([artifact.shardBytes([stage]), ...derived, ...plan.buffers, readbackBytes(plan), numbers]);
}

/**
 * The first of some variants that fits the budget, and its bytes. No later one is looked at, since that may cost a
 * download. If none fits, it is the first that does with its weights streamed, or else the smallest.
 * @param {Budget} budget @param {Artifact} artifact @param {Stage} stage @param {Variant[]} variants @param {AbortSignal} signal
 */
export async function fittingVariant(budget, artifact, stage, variants, signal) {
  /** @type {Choice} */
  let best = { variant: variants[0], bytes: Infinity };
  for (const variant of variants) {
    const bytes = await memoryOf(artifact, stage, variant, signal);
    if (bytes < best.bytes) best = { variant, bytes };
    if (bytes <= budget.bytes) return best;
  }
  for (const variant of variants) {
    const spare = budget.bytes - (variant.streamed_memory ?? Infinity);
    if (spare >= 0) return { variant, bytes: budget.bytes, spare };
  }
  return best;
}

/** Fails if a stage cannot keep to a firm budget. @param {Budget} budget @param {Stage} stage @param {number} needed */
export function admit({ bytes: limit, isFirm }, stage, needed) {
  if (!isFirm || needed <= limit) return;
  const message = `The ${spellStage(stage)} needs ${Math.ceil(needed / 1e6)} MB of GPU memory, but the limit is ${Math.floor(limit / 1e6)} MB. Choose a smaller size or model, or raise maxMemory.`;
  fail("out-of-memory", message, { ...stageField(stage), setting: "maxMemory", limit, needed });
}

// A sampler as a table: a time and a row of coefficients for every step. One kernel applies any such row.

import { list } from "../numbers.js";

/** The planes that a sampler keeps between steps. */
const HISTORY_PLANES = 5;
export const LARGEST_F32 = 3.4028234e38;

/** A noisy state is `signal · clean + noise · ε`. In a flow, adding `slopeShare` of the slope makes it clean. @typedef {{ signal: number, noise: number, slopeShare?: number }} Level */

/**
 * One step of any sampler. docs/artifact.md has the formula.
 * @typedef {ReturnType<typeof noCoefficients>} Coefficients
 * @typedef {{ timestep: number, level: Level, inputScale: number, drawsNoise: boolean, coefficients: Coefficients }} TableStep
 * @typedef {{ steps: TableStep[], firstDeviation: number }} Table
 */

export const noCoefficients = () => ({
  cleanFromSample: 0,
  cleanFromPrediction: 0,
  clip: LARGEST_F32,
  sample: 0,
  clean: 0,
  prediction: 0,
  noise: 0,
  history: list(HISTORY_PLANES, () => ({ weight: 0, keep: 1, fromSample: 0, fromPrediction: 0 })),
});

/** Replaces a plane of history. @param {Coefficients} coefficients @param {number} plane @param {number} fromSample @param {number} fromPrediction */
export const storePlane = ({ history }, plane, fromSample, fromPrediction) =>
  Object.assign(history[plane], { keep: 0, fromSample, fromPrediction });

/** A step's coefficients, as the sampler's kernel takes them. @param {Table} table @param {number} index @param {number} guidance */
export function tableRow({ steps }, index, guidance) {
  const { coefficients } = steps[index];
  const next = steps[index + 1] ?? { level: { signal: 1, noise: 0 }, inputScale: 1 };
  const row = [
    guidance,
    coefficients.cleanFromSample,
    coefficients.cleanFromPrediction,
    coefficients.clip,
    coefficients.sample,
    coefficients.clean,
    coefficients.prediction,
    coefficients.noise,
    next.level.signal,
    next.level.noise,
    next.inputScale,
  ];
  for (const plane of coefficients.history) {
    row.push(plane.weight, plane.keep, plane.fromSample, plane.fromPrediction);
  }
  return row;
}

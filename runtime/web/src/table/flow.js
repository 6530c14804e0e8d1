// Euler's method for a flow. The state is (1 − σ) · picture + σ · noise, and the prediction is its slope in σ.

/** @import { Size } from "../../diffc.js" */
/** @import { Flow } from "../format.js" */
/** @import { Table } from "./coefficients.js" */
import { damagedRecipe } from "../errors.js";
import { noCoefficients } from "./coefficients.js";

/**
 * `skipped` steps are left out at the start of an edit.
 * @param {Flow} flow @param {number} count @param {number} skipped @param {Size} picture @returns {Table}
 */
export function buildFlowTable(flow, count, skipped, { width, height }) {
  const own = flow.shifts?.find(({ size }) => `${size}` === `${width},${height}`);
  const shift = own ? Math.exp(own.base + own.per_step * count) : flow.shift;
  if (!(shift > 0)) damagedRecipe("has an impossible flow");
  /** @param {number} index */
  const noiseAt = (index) => {
    const fall = flow.last && index < count ? (1 - flow.last) / Math.max(count - 1, 1) : 1 / count;
    const unshifted = index < count ? 1 - index * fall : 0;
    return (shift * unshifted) / (1 + (shift - 1) * unshifted);
  };
  const direction = flow.is_reversed ? -1 : 1;
  const steps = [];
  for (let index = skipped; index < count; index++) {
    const sigma = noiseAt(index);
    const time = flow.is_reversed ? 1 - sigma : sigma;
    steps.push({
      timestep: flow.takes_sigma ? time : flow.training_steps * time,
      level: { signal: 1 - sigma, noise: sigma, slopeShare: -direction * sigma },
      inputScale: 1,
      drawsNoise: false,
      coefficients: { ...noCoefficients(), sample: 1, prediction: direction * (noiseAt(index + 1) - sigma) },
    });
  }
  return { steps, firstDeviation: 1 };
}

// What each sampler's table is made from, and the timesteps that a run visits, rounded as NumPy rounds them.

/** @import { Diffusion, Schedule } from "../format.js" */
/** @import { Coefficients, Level, Table, TableStep } from "./coefficients.js" */
import { refuse } from "../errors.js";
import { list, roundEven } from "../numbers.js";
import { LARGEST_F32, noCoefficients } from "./coefficients.js";

export const f32 = Math.fround;

/** @param {number} alpha @returns {Level} */
export const levelAt = (alpha) => ({ signal: Math.sqrt(alpha), noise: Math.sqrt(1 - alpha) });

export class Course {
  /** `skipped` steps are left out at the start of an edit. @param {Diffusion} process @param {Schedule} schedule @param {number} count @param {number} skipped */
  constructor(process, schedule, count, skipped) {
    this.schedule = schedule;
    this.prediction = process.prediction;
    this.count = count;
    this.skipped = skipped;
    /** ᾱ for each training timestep. Where differences of it lose digits, the arithmetic is diffusers' f32. */
    this.alphas = process.alphas_cumprod.map(f32);
    if (schedule.zero_snr) {
      const roots = this.alphas.map((alpha) => f32(Math.sqrt(alpha)));
      const [first, last] = [roots[0], roots[roots.length - 1]];
      this.alphas = roots.map((root) => f32(f32(f32(root - last) * f32(first / f32(first - last))) ** 2));
    }
    /** How far DDIM and PNDM step back, wherever the next timestep is. */
    this.stride = Math.floor(this.alphas.length / count);
  }

  /**
   * The first `count` of `points` timesteps. Those of `linspace` may lie between trained ones, and
   * `steps_offset` may put the first of `leading` past them.
   * @param {number} points
   */
  spaced(points) {
    const { spacing, steps_offset } = this.schedule;
    const trained = this.alphas.length;
    return list(this.count, (index) => {
      if (spacing === "leading") return (points - 1 - index) * Math.floor(trained / points) + steps_offset;
      if (spacing === "linspace")
        return Math.min(trained - 1, (points - 1 - index) * ((trained - 1) / Math.max(points - 1, 1)));
      // `arange` takes its increment from the difference of its first two values.
      return roundEven(trained + index * (trained - trained / this.count - trained)) - 1;
    });
  }

  /** A whole timestep for each step, the skipped ones included. Those that are run are trained ones. */
  timesteps() {
    const timesteps = this.spaced(this.count).map(roundEven);
    this.checkStart(timesteps[this.skipped]);
    return timesteps;
  }

  /** Refuses to start at a timestep that has no ᾱ. @param {number} timestep */
  checkStart(timestep) {
    if (timestep >= this.alphas.length)
      refuse(`${this.count} steps start past the model's last timestep. Take fewer.`, { setting: "steps" });
  }

  /** ᾱ at a timestep, which may be before the first. @param {number} timestep */
  alphaOrFinal(timestep) {
    return this.alphas[timestep] ?? (this.schedule.set_alpha_to_one ? 1 : this.alphas[0]);
  }

  /** The coefficients that recover the clean sample, which every sampler starts from. @param {Level} level */
  denoising({ signal, noise }) {
    const [cleanFromSample, cleanFromPrediction] = {
      epsilon: [1 / signal, -noise / signal],
      v_prediction: [signal, -noise],
      sample: [0, 1],
    }[this.prediction];
    return {
      ...noCoefficients(),
      cleanFromSample,
      cleanFromPrediction,
      clip: this.schedule.clip ?? LARGEST_F32,
    };
  }

  /** The shares of the sample and of the prediction in the predicted noise, which clipping does not affect. @param {Level} level */
  noiseShares({ signal, noise }) {
    return {
      epsilon: [0, 1],
      v_prediction: [noise, signal],
      sample: [1 / noise, -signal / noise],
    }[this.prediction];
  }

  /** A step at a training timestep. @param {number} timestep @param {Coefficients} coefficients @returns {TableStep} */
  step(timestep, coefficients, drawsNoise = false) {
    return { timestep, level: levelAt(this.alphas[timestep]), inputScale: 1, drawsNoise, coefficients };
  }

  /** A step for each index that is not skipped. @param {(index: number) => TableStep} step @returns {Table} */
  table(step, firstDeviation = 1) {
    return { steps: list(this.count - this.skipped, (index) => step(index + this.skipped)), firstDeviation };
  }
}

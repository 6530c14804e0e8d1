// The samplers that work in σ, the ratio of noise to signal: Euler's and DPM-Solver++.

/** @import { Course } from "./course.js" */
import { list, roundEven } from "../numbers.js";
import { storePlane } from "./coefficients.js";
import { f32 } from "./course.js";

const KARRAS_RHO = 7;
/** With `lower_order_final`, runs of fewer steps end with a first-order one. */
export const SHORT_RUN = 15;

/** σ at each training timestep. Zero terminal SNR would be an infinite one. @param {Course} course */
const sigmaCurve = ({ alphas, schedule }) =>
  alphas.map((trained) => {
    const alpha = trained || (schedule.zero_snr ? 2 ** -24 : 0);
    return f32(Math.sqrt(f32(f32(1 - alpha) / alpha)));
  });

/** Past the last timestep σ stays level, as in NumPy's `interp`. @param {number[]} curve @param {number} timestep */
function sigmaAt(curve, timestep) {
  const at = Math.min(timestep, curve.length - 1);
  return curve[Math.floor(at)] + (curve[Math.ceil(at)] - curve[Math.floor(at)]) * (at % 1);
}

/** Interpolates in log σ. diffusers has the trained logarithms in f32. @param {number[]} curve @param {number} sigma */
function timestepAt(curve, sigma) {
  const low = Math.min(
    Math.max(
      curve.findLastIndex((trained) => trained <= sigma),
      0,
    ),
    curve.length - 2,
  );
  const [below, above] = [f32(Math.log(curve[low])), f32(Math.log(curve[low + 1]))];
  return low + Math.min(Math.max((Math.log(sigma) - below) / (above - below), 0), 1);
}

/**
 * The timesteps and σ of a run, and after them the σ that it ends at. A spacing of σ replaces the
 * timesteps, and spans `ends` unless the schedule has its own.
 * @param {Course} course @param {number[]} curve @param {number[]} timesteps @param {number[]} ends
 */
function sigmaPoints({ schedule, count }, curve, timesteps, ends) {
  const [first, last] = [schedule.sigma_max ?? ends[0], schedule.sigma_min ?? ends[1]];
  const sigmas = list(count, (index) => {
    /** @param {number} from @param {number} to */
    const between = (from, to) => from + ((to - from) * index) / Math.max(count - 1, 1);
    if (schedule.sigmas === "karras")
      return between(first ** (1 / KARRAS_RHO), last ** (1 / KARRAS_RHO)) ** KARRAS_RHO;
    if (schedule.sigmas === "exponential") return Math.exp(between(Math.log(first), Math.log(last)));
    if (schedule.quantile) return last + (first - last) * schedule.quantile(between(1, 0));
    return sigmaAt(curve, timesteps[index]);
  });
  return [
    schedule.sigmas === "trained" ? timesteps : sigmas.map((sigma) => timestepAt(curve, sigma)),
    [...sigmas, schedule.ends_at_zero ? 0 : curve[0]],
  ];
}

/** The signal in a sample of unit variance. @param {number} sigma */
export const signalAt = (sigma) => 1 / Math.hypot(sigma, 1);

/** @param {number} sigma */
export const unitLevel = (sigma) => ({ signal: signalAt(sigma), noise: sigma * signalAt(sigma) });

/** As Euler's scheduler has them. A spacing of σ spans the timesteps' own range. @param {Course} course */
export function eulerPoints(course) {
  const [curve, spaced] = [sigmaCurve(course), course.spaced(course.count)];
  return sigmaPoints(course, curve, spaced, [
    sigmaAt(curve, spaced[0]),
    sigmaAt(curve, spaced[course.count - 1]),
  ]);
}

/** As DPM-Solver's has them, but for the rounding. A spacing of σ spans the model's whole range. @param {Course} course */
export function solverPoints(course) {
  const curve = sigmaCurve(course);
  return sigmaPoints(course, curve, course.spaced(course.count + 1).map(roundEven), [
    curve[curve.length - 1],
    curve[0],
  ]);
}

/** The sample is `clean + σ · ε`, and is scaled to unit variance for the denoiser. @param {Course} course @param {boolean} isAncestral */
export function euler(course, isAncestral) {
  const [timesteps, sigmas] = eulerPoints(course);
  const largest = Math.max(...sigmas);
  /** @param {number} index */
  const step = (index) => {
    const [sigma, next] = sigmas.slice(index);
    // An ancestral step goes below the next level, and makes up the rest with fresh noise.
    const down = isAncestral ? (next * next) / sigma : next;
    const coefficients = {
      ...course.denoising(unitLevel(sigma)),
      sample: down / sigma,
      clean: 1 - down / sigma,
      noise: Math.sqrt(Math.max(next * next - down * down, 0)),
    };
    coefficients.cleanFromSample *= signalAt(sigma);
    return {
      timestep: timesteps[index],
      level: { signal: 1, noise: sigma },
      inputScale: signalAt(sigma),
      drawsNoise: isAncestral,
      coefficients,
    };
  };
  return course.table(step, course.schedule.spacing === "leading" ? Math.hypot(largest, 1) : largest);
}

/** History's first plane is the last step's clean sample. @param {Course} course */
export function dpmSolver(course) {
  const { count, schedule } = course;
  const { solver } = schedule;
  const [timesteps, sigmas] = solverPoints(course);
  const endsPlainly =
    solver.euler_at_final || (solver.lower_order_final && count < SHORT_RUN) || schedule.ends_at_zero;
  return course.table((index) => {
    const [sigma, next] = sigmas.slice(index);
    // The step's length in log SNR, which the stochastic solver decays over twice.
    const length = Math.log(sigma / next);
    const decay = solver.stochastic ? 2 * length : length;
    const gain = -Math.expm1(-decay);
    // The share of the change in the clean sample since the last step.
    let slope = 0;
    if (
      solver.second_order &&
      index > course.skipped &&
      !(endsPlainly && index + 1 === count) &&
      length &&
      sigmas[index - 1] !== sigma
    ) {
      slope =
        (signalAt(next) * (solver.heun ? 1 - gain / decay : gain / 2) * length) /
        Math.log(sigmas[index - 1] / sigma);
    }
    const coefficients = {
      ...course.denoising(unitLevel(sigma)),
      sample: (signalAt(next) / signalAt(sigma)) * Math.exp(-decay),
      clean: signalAt(next) * gain + slope,
      noise: solver.stochastic ? next * signalAt(next) * Math.sqrt(Math.max(gain, 0)) : 0,
    };
    storePlane(coefficients, 0, coefficients.cleanFromSample, coefficients.cleanFromPrediction).weight =
      -slope;
    const timestep = (solver.rounds_timesteps ? roundEven : Math.trunc)(timesteps[index]);
    return { timestep, level: unitLevel(sigma), inputScale: 1, drawsNoise: solver.stochastic, coefficients };
  });
}

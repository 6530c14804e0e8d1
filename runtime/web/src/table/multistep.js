// The samplers that fit a polynomial through the last few predictions: LMS, DEIS and UniPC.
// `runtime/src/sampling/table/multistep.rs` has the same steps, and explains them.

/** @import { Coefficients } from "./coefficients.js" */
/** @import { Course } from "./course.js" */
import { list, roundEven } from "../numbers.js";
import { noCoefficients, storePlane } from "./coefficients.js";
import { euler, eulerPoints, SHORT_RUN, signalAt, solverPoints, unitLevel } from "./sigmas.js";

/** History's first planes are a ring of past estimates. */
const PAST_ESTIMATES = 3;

/**
 * The weight of the value at each node, in an integral of the polynomial through those values.
 * @param {number[]} nodes @param {number[]} moments That integral of each power.
 */
function quadrature(nodes, moments) {
  return nodes.map((node, index) => {
    const integrals = [...moments];
    for (const other of nodes.toSpliced(index, 1)) {
      for (let power = 0; power + 1 < integrals.length; power++)
        integrals[power] = (integrals[power + 1] - other * integrals[power]) / (node - other);
    }
    return integrals[0];
  });
}

/** The σ of a step and of those before it, newest first. No polynomial goes through equal ones. @param {number[]} sigmas @param {number} index @param {number} order */
function recentSigmas(sigmas, index, order) {
  const recent = [sigmas[index]];
  for (let age = 1; age < order && age <= index && !recent.includes(sigmas[index - age]); age++)
    recent.push(sigmas[index - age]);
  return recent;
}

/**
 * The coefficients of a share of the sample, and a sum of estimates. This run's takes the place of the oldest.
 * @param {number} index @param {number} ofSample @param {number[]} weights By age.
 * @param {number[]} shares Those of the sample and of the prediction in this run's estimate.
 */
function combine(index, ofSample, weights, [fromSample, fromPrediction]) {
  const coefficients = {
    ...noCoefficients(),
    sample: ofSample + weights[0] * fromSample,
    prediction: weights[0] * fromPrediction,
  };
  for (let age = 1; age < weights.length && age <= index; age++)
    coefficients.history[(index - age) % PAST_ESTIMATES].weight = weights[age];
  storePlane(coefficients, index % PAST_ESTIMATES, fromSample, fromPrediction);
  return coefficients;
}

/** The noise is a polynomial in σ. @param {Course} course */
export function lms(course) {
  const [, sigmas] = eulerPoints(course);
  const table = euler(course, false);
  for (const [run, step] of table.steps.entries()) {
    const index = course.skipped + run;
    const [sigma, next] = sigmas.slice(index);
    const nodes = recentSigmas(sigmas, index, PAST_ESTIMATES + 1).map((own) => own - sigma);
    const moments = [1, 2, 3, 4].map((power) => (next - sigma) ** power / power);
    const [fromSample, fromPrediction] = course.noiseShares(unitLevel(sigma));
    step.coefficients = combine(index, 1, quadrature(nodes, moments), [
      fromSample * step.inputScale,
      fromPrediction,
    ]);
  }
  return table;
}

/**
 * The table of DEIS or UniPC. They end a spacing of σ at its own last value, unless they end at zero.
 * @param {Course} course @param {boolean} falls Whether the order may fall towards the end.
 * @param {(index: number, sigmas: number[], order: number) => Coefficients} coefficientsAt
 */
function solverTable(course, falls, coefficientsAt) {
  const { count, schedule } = course;
  const { solver } = schedule;
  const [timesteps, sigmas] = solverPoints(course);
  if (schedule.sigmas !== "trained" && !schedule.ends_at_zero) sigmas[count] = sigmas[count - 1];
  const highest = solver.third_order ? 3 : 1 + Number(solver.second_order);
  return course.table((index) => {
    const left = falls && solver.lower_order_final ? count - index : highest;
    return {
      timestep: (schedule.sigmas === "karras" ? roundEven : Math.trunc)(timesteps[index]),
      level: unitLevel(sigmas[index]),
      inputScale: 1,
      drawsNoise: false,
      coefficients: coefficientsAt(index, sigmas, Math.min(highest, index - course.skipped + 1, left)),
    };
  });
}

/** The noise is a polynomial in log σ, and is integrated over σ. @param {Course} course */
export function deis(course) {
  return solverTable(course, course.count < SHORT_RUN, (index, sigmas, order) => {
    const [sigma, next] = sigmas.slice(index);
    const nodes = recentSigmas(sigmas, index, order).map((own) => Math.log(own / sigma));
    const moments = [signalAt(next) * (next - sigma)];
    for (const power of [1, 2])
      moments.push(signalAt(next) * next * Math.log(next / sigma) ** power - power * moments[power - 1]);
    const shares = course.noiseShares(unitLevel(sigma));
    return combine(index, signalAt(next) / signalAt(sigma), quadrature(nodes, moments), shares);
  });
}

/**
 * One of UniPC's steps. `recent` has the σ that it starts at, and those of the earlier estimates that it uses.
 * @typedef {{ recent: number[], next: number, bh1?: boolean }} Stride
 */

/**
 * Adds a share of a stride's terms above the first order to the estimates' weights.
 * @param {Stride} stride @param {number[]} weights @param {number} age That of the estimate at its start.
 * @param {number} share @param {boolean} corrects Whether it also has the estimate at its end.
 */
function addDifferences({ recent: [start, ...earlier], next, bh1 }, weights, age, share, corrects) {
  const length = Math.log(next / start);
  const ages = earlier.map((_, index) => age + 1 + index);
  const nodes = earlier.map((own) => Math.log(own / start) / length);
  if (corrects) {
    ages.push(age - 1);
    nodes.push(1);
  }
  const moments = [Math.expm1(length) / length - 1];
  for (const power of [1, 2]) moments.push(((power + 1) * moments[power - 1]) / length - 1);
  if (nodes.length === 1) moments[0] = (bh1 ? length : Math.expm1(length)) / 2;
  for (const [index, integral] of quadrature(nodes, moments).entries()) {
    const weight = (share * signalAt(next) * integral) / nodes[index];
    weights[ages[index]] -= weight;
    weights[age] += weight;
  }
}

/** The clean sample is a polynomial in log σ. Each run corrects the last step, and then predicts. @param {Course} course */
export function unipc(course) {
  const { bh1, uncorrected = [] } = course.schedule.solver;
  /** @type {Stride | undefined} */
  let last;
  return solverTable(course, true, (index, sigmas, order) => {
    const [sigma, next] = sigmas.slice(index);
    const ofSample = (next * signalAt(next)) / (sigma * signalAt(sigma));
    const stride = { recent: recentSigmas(sigmas, index, next && next !== sigma ? order : 1), next, bh1 };
    const weights = list(PAST_ESTIMATES + 1, () => 0);
    weights[0] = signalAt(next) * (1 - next / sigma);
    addDifferences(stride, weights, 0, 1, false);
    if (last && last.recent[0] !== sigma && !uncorrected.includes(index - 1)) {
      addDifferences(last, weights, 1, ofSample, true);
      addDifferences(last, weights, 1, -ofSample, false);
    }
    last = stride;
    const { cleanFromSample, cleanFromPrediction } = course.denoising(unitLevel(sigma));
    return combine(index, ofSample, weights, [cleanFromSample, cleanFromPrediction]);
  });
}

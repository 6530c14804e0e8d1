// PNDM: Adams-Bashforth steps over the last four predictions. It starts with three Runge-Kutta steps of
// four runs each or, with `skip_prk_steps`, with one step of two runs.

/** @import { Table } from "./coefficients.js" */
/** @import { Course } from "./course.js" */
import { list } from "../numbers.js";
import { noCoefficients, storePlane } from "./coefficients.js";
import { levelAt } from "./course.js";

/** History's first planes are a ring of past predictions. */
const PAST = 3;
const SAVED_SAMPLE = 3;
const RUNNING_SUM = 4;

/** The weights of the newest prediction and those before it, by how many there are. */
const ADAMS_BASHFORTH = [
  [1],
  [3 / 2, -1 / 2],
  [23 / 12, -16 / 12, 5 / 12],
  [55 / 24, -59 / 24, 37 / 24, -9 / 24],
];

/** The next sample's shares of a sample and of a mix of predictions. @param {Course} course @param {number} alpha @param {number} next */
function transfer(course, alpha, next) {
  const ofSample = Math.sqrt(next / alpha);
  const ofNoise = (alpha - next) / (alpha * Math.sqrt(1 - next) + Math.sqrt(alpha * (1 - alpha) * next));
  const { signal, noise } = levelAt(alpha);
  return {
    epsilon: [ofSample, ofNoise],
    v_prediction: [ofSample + ofNoise * noise, ofNoise * signal],
    sample: [ofSample + ofNoise / noise, (-ofNoise * signal) / noise],
  }[course.prediction];
}

/** @param {Course} course @returns {Table} */
export function pndm(course) {
  const { alphas, stride } = course;
  const [timesteps, half] = [course.timesteps(), stride >> 1];
  // Fewer than four steps have no room for the longer start.
  const isShort = course.schedule.skip_prk_steps || course.count <= PAST;
  const rungeKutta = list(isShort ? 0 : PAST, (at) => [
    timesteps[at],
    timesteps[at + 1] + half,
    timesteps[at + 1] + half,
    timesteps[at + 1],
  ]).flat();
  if (isShort) timesteps.splice(1, 0, ...timesteps.slice(1, 2));
  else timesteps.splice(0, PAST, ...rungeKutta);
  // The Runge-Kutta start takes its ᾱ from the first timesteps, whatever an edit skips.
  course.checkStart(rungeKutta[0] ?? timesteps[course.skipped]);

  let stored = 0;
  // An edit drops runs from the front and counts from there, as diffusers does.
  const steps = timesteps.slice(course.skipped).map((timestep, run) => {
    // At first the coefficients only select the sample, and mix the predictions.
    const c = { ...noCoefficients(), sample: 1, prediction: 1 };
    const remember = () => {
      storePlane(c, stored++ % PAST, 0, 1);
      storePlane(c, SAVED_SAMPLE, 1, 0);
    };
    let [from, to] = [timestep, timestep - stride];
    if (run < rungeKutta.length) {
      [from, to] = [rungeKutta[run - (run % 4)], timestep - (run % 2 ? 0 : half)];
      if (run % 4 === 0) {
        remember();
        storePlane(c, RUNNING_SUM, 0, 1 / 6);
      } else if (run % 4 === 3) {
        [c.sample, c.prediction, c.history[RUNNING_SUM].weight] = [0, 1 / 6, 1];
      } else {
        [c.sample, c.history[RUNNING_SUM].fromPrediction] = [0, 1 / 3];
      }
    } else if (run === 1) {
      [from, to] = [Math.min(timestep + stride, alphas.length - 1), timestep];
      [c.sample, c.prediction, c.history[0].weight] = [0, 0.5, 0.5];
    } else {
      const weights = ADAMS_BASHFORTH[Math.min(stored, PAST)];
      c.prediction = weights[0];
      for (let age = 1; age < weights.length; age++) c.history[(stored - age) % PAST].weight = weights[age];
      remember();
    }

    const [ofSample, ofMix] = transfer(course, alphas[from], course.alphaOrFinal(to));
    c.prediction *= ofMix;
    for (const plane of c.history) plane.weight *= ofMix;
    c.history[SAVED_SAMPLE].weight = (1 - c.sample) * ofSample;
    c.sample *= ofSample;
    return course.step(timestep, c);
  });
  return { steps, firstDeviation: 1 };
}

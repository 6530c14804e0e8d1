// Builds the table of any sampler of a diffusion, with any spacing.

/** @import { Settings } from "../../diffc.js" */
/** @import { Diffusion, Schedule } from "../format.js" */
/** @import { Table } from "./coefficients.js" */
/** @import { Course } from "./course.js" */
import { refuse } from "../errors.js";
import { warn } from "../warnings.js";
import { storePlane } from "./coefficients.js";
import { ddimStep, distilledTimesteps } from "./discrete.js";
import { deis, lms, unipc } from "./multistep.js";
import { euler } from "./sigmas.js";
import { buildTable, USUAL_SAMPLERS } from "./table.js";

/** Both parameters of the beta distribution. */
const BETA_SHAPE = 0.6;

/** Each setting's values, and the samplers that it has no effect on. */
const SPACINGS = /** @type {const} */ ([
  ["spacing", ["leading", "trailing", "linspace"], ["lcm", "tcd"]],
  ["sigmas", ["karras", "exponential", "beta", "trained"], ["lcm", "tcd", "ddpm", "ddim", "pndm", "euler-a"]],
]);

/** Without fresh noise, TCD takes DDIM's steps between LCM's timesteps, and ends at timestep 0. @param {Course} course */
function tcd(course) {
  const timesteps = distilledTimesteps(course);
  return course.table((index) =>
    ddimStep(course, timesteps[index], course.alphas[timesteps[index + 1] ?? 0]),
  );
}

/**
 * Each of Euler's steps but the last is followed by a run at its end. That goes half a step on, from midway between
 * the two samples, and so takes the mean of both slopes. History's first plane is the earlier sample.
 * @param {Course} course
 */
function heun(course) {
  const table = euler(course, false);
  const steps = [];
  for (const [index, first] of table.steps.entries()) {
    steps.push(first);
    const second = structuredClone(table.steps[index + 1]);
    if (!second) break;
    storePlane(first.coefficients, 0, 1, 0);
    const halfStride = (1 - first.level.noise / second.level.noise) / 2;
    second.coefficients.history[0].weight = 0.5;
    second.coefficients.sample = 0.5 + halfStride;
    second.coefficients.clean = -halfStride;
    steps.push(second);
  }
  return { ...table, steps };
}

/**
 * The value below which this share of the beta distribution lies. The distribution is symmetric, so only its lower
 * half is searched, where the series of its area converges quickly.
 * @param {number} share @returns {number}
 */
function betaQuantile(share) {
  if (share > 0.5) return 1 - betaQuantile(1 - share);
  /** @param {number} x */
  const area = (x) => {
    let term = x ** BETA_SHAPE;
    let total = 0;
    for (let power = 0; power < 50; power++) {
      total += term / (power + BETA_SHAPE);
      term *= (x * (power + 1 - BETA_SHAPE)) / (power + 1);
    }
    return total;
  };
  const wanted = 2 * share * area(0.5);
  let below = 0;
  for (let halvings = 2; halvings < 50; halvings++) {
    if (area(below + 0.5 ** halvings) <= wanted) below += 0.5 ** halvings;
  }
  return below;
}

/** @type {Record<string, (course: Course) => Table>} */
const ALL_SAMPLERS = { ...USUAL_SAMPLERS, heun, lms, deis, unipc, tcd };

/** @param {Diffusion} process @param {Schedule} own @param {string} sampler @param {number} count @param {number} skipped @param {Settings} settings */
export function buildAnyTable(process, own, sampler, count, skipped, settings) {
  const schedule = structuredClone(own);
  for (const [setting, values, exempt] of SPACINGS) {
    const value = settings[setting];
    if (!value) continue;
    if (!values.some((known) => known === value))
      refuse(`There is no ${setting} "${value}". Choose one of: ${values.join(", ")}.`, { setting });
    if (exempt.some((name) => name === sampler))
      warn(settings, setting, `The ${setting} has no effect on ${sampler}, as in diffusers.`);
    else Object.assign(schedule, { [setting]: value });
  }
  if (settings.sigmas) {
    // Whether DPM-Solver++ rounds Karras's timesteps depends on the betas, which only this offer still tells.
    const karras = process.samplers["dpm++2m-karras"];
    schedule.solver.rounds_timesteps =
      schedule.sigmas === "karras" && typeof karras === "object" && karras.solver.rounds_timesteps;
  }
  if (schedule.sigmas === "beta") schedule.quantile = betaQuantile;
  const build =
    ALL_SAMPLERS[sampler] ??
    refuse(`This diffc.js has no sampler "${sampler}". Upgrade it.`, { setting: "sampler" });
  return buildTable(process, schedule, sampler, count, skipped, build);
}

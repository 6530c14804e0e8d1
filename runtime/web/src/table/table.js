// Each sampler as a table: a timestep and a row of coefficients for every step.

/** @import { Sampling, Schedule } from "../format.js" */
/** @import { Table } from "./course.js" */
import { refuse } from "../errors.js";
import { Course, levelAt } from "./course.js";
import { ddim, ddpm, lcm } from "./discrete.js";
import { pndm } from "./pndm.js";
import { dpmSolver, euler } from "./sigmas.js";

/** @type {Record<string, (course: Course) => Table>} */
const SAMPLERS = {
  ddpm,
  ddim,
  pndm,
  lcm,
  euler: (course) => euler(course, false),
  "euler-a": (course) => euler(course, true),
  "dpm++2m": dpmSolver,
  "dpm++2m-karras": dpmSolver,
};

/** A step's coefficients, as the sampler's kernel takes them. @param {Table} table @param {number} index @param {number} guidance */
export function tableRow({ steps }, index, guidance) {
  const c = steps[index].coefficients;
  const { level, inputScale } = steps[index + 1] ?? { level: levelAt(1), inputScale: 1 };
  const history = c.history.flatMap(({ weight, keep, fromSample, fromPrediction }) => [
    weight,
    keep,
    fromSample,
    fromPrediction,
  ]);
  return [
    guidance,
    c.cleanFromSample,
    c.cleanFromPrediction,
    c.clip,
    c.sample,
    c.clean,
    c.prediction,
    c.noise,
    level.signal,
    level.noise,
    inputScale,
    ...history,
  ];
}

/** @param {Sampling} sampling @param {Schedule} schedule @param {string} sampler @param {number} count @param {number} skipped */
export function buildTable(sampling, schedule, sampler, count, skipped) {
  const build = SAMPLERS[sampler] ?? refuse(`This diffc.js has no sampler "${sampler}". Upgrade it.`);
  const table = build(new Course(sampling, schedule, count, skipped));
  const broken = table.steps.find((_, index) => !tableRow(table, index, 1).every(Number.isFinite));
  if (broken)
    refuse(
      `${sampler} divides by zero at timestep ${broken.timestep} of this model's schedule. Take fewer steps.`,
    );
  return table;
}

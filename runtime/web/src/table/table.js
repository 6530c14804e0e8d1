// Builds the table of a sampler of a diffusion. `any.js` has the less usual samplers.

/** @import { Diffusion, Schedule } from "../format.js" */
/** @import { Table } from "./coefficients.js" */
import { refuse } from "../errors.js";
import { tableRow } from "./coefficients.js";
import { Course } from "./course.js";
import { ddim, ddpm, lcm } from "./discrete.js";
import { pndm } from "./pndm.js";
import { dpmSolver, euler } from "./sigmas.js";

/** @type {Record<string, (course: Course) => Table>} */
export const USUAL_SAMPLERS = {
  ddpm,
  ddim,
  pndm,
  lcm,
  euler: (course) => euler(course, false),
  "euler-a": (course) => euler(course, true),
  "dpm++2m": dpmSolver,
  "dpm++2m-karras": dpmSolver,
  "dpm++2m-sde": dpmSolver,
};

/** @param {Diffusion} process @param {Schedule} schedule @param {string} sampler @param {number} count @param {number} skipped */
export function buildTable(process, schedule, sampler, count, skipped, build = USUAL_SAMPLERS[sampler]) {
  const table = build(new Course(process, schedule, count, skipped));
  const broken = table.steps.find((_, index) => !tableRow(table, index, 1).every(Number.isFinite));
  if (broken)
    refuse(
      `${sampler} divides by zero at timestep ${broken.timestep} of this model's schedule. Take fewer steps.`,
      { setting: "steps" },
    );
  return table;
}

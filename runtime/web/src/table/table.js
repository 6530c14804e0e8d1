// Builds the table of any sampler of a diffusion.

/** @import { Diffusion, Schedule } from "../format.js" */
/** @import { Table } from "./coefficients.js" */
import { refuse } from "../errors.js";
import { tableRow } from "./coefficients.js";
import { Course } from "./course.js";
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

/** @param {Diffusion} process @param {Schedule} schedule @param {string} sampler @param {number} count @param {number} skipped */
export function buildTable(process, schedule, sampler, count, skipped) {
  const build =
    SAMPLERS[sampler] ??
    refuse(`This diffc.js has no sampler "${sampler}". Upgrade it.`, { setting: "sampler" });
  const table = build(new Course(process, schedule, count, skipped));
  const broken = table.steps.find((_, index) => !tableRow(table, index, 1).every(Number.isFinite));
  if (broken)
    refuse(
      `${sampler} divides by zero at timestep ${broken.timestep} of this model's schedule. Take fewer steps.`,
      { setting: "steps" },
    );
  return table;
}

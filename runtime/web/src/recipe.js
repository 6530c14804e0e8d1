// A picture's settings, checked against the model before anything is loaded.

/** @import { Settings } from "../diffc.js" */
/** @import { Index } from "./format.js" */
import { refuse } from "./errors.js";
import { buildTable } from "./table/table.js";

/** diffusers' strength for image to image. With a mask it is 1. */
const DEFAULT_STRENGTH = 0.8;

/** @param {string} name */
const bareName = (name) =>
  String(name)
    .toLowerCase()
    .replace(/^k|[\s_-]/g, "")
    .replace("dpmpp", "dpm++")
    .replace("ancestral", "a")
    .replace("plms", "pndm");

/** @param {Index} index @param {Settings} settings */
export function checkRequest(index, { prompt, negative, image, mask, seed = 0, ...settings }) {
  const sampling =
    index.sampling ?? refuse(`This model cannot paint: ${index.cannot_paint ?? "it has no denoiser"}.`);
  const { text, latents, samplers } = sampling;
  if (!text && (prompt || negative || settings.guidance !== undefined))
    refuse("This model takes no prompt, negative prompt or guidance.");
  if (!latents && image) refuse("This model paints only from noise, and takes no image.");
  if (!image && (mask || settings.strength !== undefined))
    refuse("A mask and a strength edit a picture. Give that as the image.");
  if (latents?.inpaints && !mask) refuse("This is an inpainting model, which needs an image and a mask.");
  if (typeof seed === "bigint" ? seed < 0 : !Number.isSafeInteger(seed) || seed < 0)
    refuse(`The seed is ${seed}. It must be a whole number, from 0 up.`);
  const guidance = text ? (settings.guidance ?? text.default_guidance) : undefined;
  if (text && !Number.isFinite(guidance)) refuse(`The guidance is ${guidance}. It must be a finite number.`);

  const names = Object.keys(samplers);
  const sampler = names.find(
    (name) => bareName(name) === bareName(settings.sampler ?? sampling.default_sampler),
  );
  if (!sampler) refuse(`There is no sampler "${settings.sampler}". Choose one of: ${names.join(", ")}.`);
  const schedule = samplers[sampler];
  if (typeof schedule === "string") refuse(schedule);

  const steps = settings.steps ?? sampling.default_steps;
  const most = sampling.alphas_cumprod.length;
  if (!(Number.isInteger(steps) && steps >= 1 && steps <= most))
    refuse(`This model takes 1 to ${most} steps, not ${steps}.`);
  const strength = settings.strength ?? (image && !mask ? DEFAULT_STRENGTH : 1);
  if (!(strength > 0 && strength <= 1))
    refuse(`The strength is ${strength}. It must be above 0, and at most 1.`);
  const taken = Math.floor(steps * strength);
  if (!taken) refuse(`A strength of ${strength} leaves none of ${steps} steps. Raise either.`);
  return {
    sampling,
    seed,
    guidance,
    strength,
    table: buildTable(sampling, schedule, sampler, steps, steps - taken),
  };
}

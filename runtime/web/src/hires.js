// A second pass: the finished picture is enlarged, and then edited at its new size with the same seed.

/** @import { Settings } from "../diffc.js" */
/** @import { Request } from "./recipe.js" */
import { DiffcError, refuse } from "./errors.js";
import { resized } from "./resize.js";
import { warn, warnOfUnknown } from "./warnings.js";

const HIRES_STRENGTH = 0.5;
const HIRES_SETTINGS = ["size", "strength", "steps"];

/**
 * @param {Request} request @param {Settings} settings
 * @param {(settings: Settings) => Promise<() => Promise<ImageData>>} plan Checks a pass, and gives the function that paints it.
 */
export async function paintTwice({ given }, settings, plan) {
  const { size, strength = HIRES_STRENGTH, steps = settings.steps } = given.get("hires");
  if (!size) refuse("A second pass needs a size. Give hires as { size }.", { setting: "hires" });
  if (given.has("mask")) {
    refuse("A second pass would repaint what the mask keeps. Leave out one of them.", { setting: "hires" });
  }
  warnOfUnknown(settings, HIRES_SETTINGS, "hires", given.get("hires"));
  // Both passes would give most warnings.
  const said = new Set();
  /** @type {Settings["onWarning"]} */
  const onWarning = ({ setting, message }) => {
    if (!said.has(message)) warn(settings, setting, message);
    said.add(message);
  };
  const first = { ...settings, hires: undefined, onWarning };
  const second = { ...first, size, strength, steps, image: new ImageData(new Uint8ClampedArray(4), 1, 1) };
  const paintFirst = await plan(first);
  // The second pass is refused before the first is painted.
  await plan(second).catch((error) => {
    if (!(error instanceof DiffcError) || !HIRES_SETTINGS.includes(`${error.setting}`)) throw error;
    const { message, setting, limit, needed } = error;
    refuse(`The second pass is at fault. ${message}`, { setting: `hires.${setting}`, limit, needed });
  });
  const small = await paintFirst();
  second.image = new ImageData(resized(small.data, small, size), size.width, size.height);
  return (await plan(second))();
}

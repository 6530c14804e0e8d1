// A second pass: the finished picture is enlarged, and then edited at its new size with the same seed.

/** @import { Settings } from "../diffc.js" */
/** @import { Request } from "./recipe.js" */
import { refuse } from "./errors.js";
import { resized } from "./resize.js";

const HIRES_STRENGTH = 0.5;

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
  const first = { ...settings, hires: undefined };
  const second = { ...first, size, strength, steps, image: new ImageData(new Uint8ClampedArray(4), 1, 1) };
  // The second pass is refused before the first is painted.
  await plan(second);
  const small = await (await plan(first))();
  second.image = new ImageData(resized(small.data, small, size), size.width, size.height);
  return (await plan(second))();
}

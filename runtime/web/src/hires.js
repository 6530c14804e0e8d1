// A second pass: the finished picture is enlarged, and then edited at its new size with the same seed.

/** @import { Settings } from "../diffc.js" */
/** @import { Request } from "./recipe.js" */
import { refuse } from "./errors.js";
import { choosePictureSize } from "./recipe.js";
import { resized } from "./resize.js";
import { checkSteps } from "./sampling.js";

const HIRES_STRENGTH = 0.5;

/** @param {Request} request @param {Settings} settings @param {(settings: Settings) => Promise<ImageData>} paintPass */
export async function paintTwice({ recipe, given }, settings, paintPass) {
  const { size, strength = HIRES_STRENGTH, steps = settings.steps } = given.get("hires");
  if (!size) refuse("A second pass needs a size. Give hires as { size }.", { setting: "hires" });
  if (given.has("mask")) {
    refuse("A second pass would repaint what the mask keeps. Leave out one of them.", { setting: "hires" });
  }
  // The second pass is refused before the first is painted.
  const first = { ...settings, hires: undefined };
  const second = { ...first, size: choosePictureSize(recipe, size), strength, steps };
  if (recipe.sampling) checkSteps(recipe.sampling, second, strength);

  const small = await paintPass(first);
  return paintPass({
    ...second,
    image: new ImageData(resized(small.data, small, size), size.width, size.height),
  });
}

// The pictures that ControlNets steer by.

/** @import { Size } from "../diffc.js" */
/** @import { Artifact } from "./artifact.js" */
/** @import { Executor } from "./executor.js" */
/** @import { Sample } from "./format.js" */
/** @import { Request } from "./recipe.js" */
import { refuse } from "./errors.js";
import { sum } from "./numbers.js";
import { decodePicture, pictureTensor, toPixels } from "./picture-input.js";
import { resized } from "./resize.js";
import { zeros } from "./tensors.js";

/** @typedef {{ picture?: ImageData | ImageBitmap, scale: number, start: number, end: number }} Hint */

/** The bytes of the shards that only a picture with a hint needs. @param {Artifact} artifact */
export function hintBytes({ index, manifests }) {
  const shards = index.stages.flatMap(({ name, first_shards = Infinity }) =>
    manifests[name].shards.slice(first_shards),
  );
  return sum(shards.map(({ bytes }) => bytes));
}

/** A request's hints. One without a picture has a scale of 0. @param {Request} request @returns {Promise<Hint[]>} */
export async function readHints({ recipe, given }) {
  if (!given.has("control")) return [];
  const setting = { setting: "control" };
  const entries = [given.get("control")].flat();
  const { count } = recipe.controls.control;
  if (entries.length !== count) {
    const message = `The number of hints is ${entries.length}, but that of the model's ControlNets is ${count}. Give one for each, in order, or null for one that is to have no effect.`;
    refuse(message, { ...setting, limit: count, needed: entries.length });
  }
  const hints = [];
  for (const entry of entries) {
    const { image, scale = 1, start = 0, end = 1 } = "image" in Object(entry) ? entry : { image: entry };
    if (!Number.isFinite(scale)) refuse(`A hint's scale is ${scale}. It must be a finite number.`, setting);
    if (!(start >= 0 && start < end && end <= 1)) {
      refuse(
        `A hint's range is ${start} to ${end}. Its start must be below its end, and both from 0 to 1.`,
        setting,
      );
    }
    const picture = image && scale ? await decodePicture(image, "control") : undefined;
    hints.push({ picture, scale: picture ? scale : 0, start, end });
  }
  return hints;
}

/** Each hint's picture at a size, from −1 to 1. @param {Hint[]} hints @param {Size} size */
export async function hintTensors(hints, size) {
  const tensors = [];
  for (const { picture } of hints) {
    const rgba = picture && resized(await toPixels(picture, picture), picture, size);
    tensors.push(rgba ? pictureTensor(rgba, 3, size) : zeros([1, 3, size.height, size.width]));
  }
  return tensors;
}

/**
 * Writes each hint's scale for one of so many steps. Gives the step's commands, without those of the ControlNets that rest.
 * @param {Executor} executor @param {Sample} action @param {Hint[]} hints @param {number} step @param {number} steps
 */
export function steer(executor, { scales = [] }, hints, step, steps) {
  const { plan, programs } = executor;
  const closed = new Set();
  for (const [index, port] of scales.entries()) {
    const { scale = 0, start = 0, end = 1 } = hints[index] ?? {};
    const now = step / steps >= start && (step + 1) / steps <= end ? scale : 0;
    executor.write(plan.inputs[port], [now]);
    if (!now) closed.add(port);
  }
  // A command that streams weights does so for those after it too.
  return programs.step.filter(({ feed }, index) => feed || !closed.has(plan.step[index].gate));
}

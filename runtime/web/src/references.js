// The pictures that a model edits or draws on. Unlike an `image`, each has a size of its own.

/** @import { Size } from "../diffc.js" */
/** @import { Request } from "./recipe.js" */
/** @import { Tensor } from "./tensors.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { decodePicture, pictureTensor, toPixels } from "./picture-input.js";

/** diffusers refuses a reference with a shorter side, or one side more than so many times the other. */
const SHORTEST_REFERENCE = 64;
const MOST_ASPECT = 8;

/** A request's references, each with the size that it was fitted to. @param {Request} request @returns {Promise<(Size & Tensor)[]>} */
export async function readReferences({ recipe, given }) {
  const sources = given.get("reference") ?? [];
  const { most = 0, multiple = 0, sizes = [] } = recipe.controls.reference ?? {};
  const count = sources.length;
  if (count > most) {
    const message = `This model takes ${most} reference pictures, not ${count}. Compile it again for more.`;
    refuse(message, { setting: "reference", limit: most, needed: count });
  }
  const references = [];
  for (const source of sources) {
    const picture = await decodePicture(source, "reference");
    /** @param {number} side */
    const whole = (side) => side - (side % multiple);
    const exact = sizes.find(
      ([width, height]) => width === whole(picture.width) && height === whole(picture.height),
    );
    const [width, height] = exact ?? nearestShape(sizes, picture);
    const size = { width, height };
    const scale = exact ? 1 : Math.min(picture.width / width, picture.height / height);
    references.push({ ...size, ...pictureTensor(await middleOf(picture, size, scale), 3, size) });
  }
  return references;
}

/** The size whose shape is nearest to the picture's, and among those the largest. @param {number[][]} sizes @param {Size} picture */
function nearestShape(sizes, { width, height }) {
  const shorter = Math.min(width, height);
  if (shorter < SHORTEST_REFERENCE || Math.max(width, height) > MOST_ASPECT * shorter) {
    const rule = `Its sides must be at least ${SHORTEST_REFERENCE}, and at most ${MOST_ASPECT} times each other`;
    refuse(`A reference is ${width}x${height}. ${rule}.`, { setting: "reference" });
  }
  /** @param {number[]} size */
  const distance = ([across, down]) => Math.abs(Math.log((across * height) / (down * width)));
  const [nearest] = sizes.toSorted((a, b) => distance(a) - distance(b) || b[0] - a[0]);
  return nearest ?? damagedRecipe("takes references at no size");
}

/** RGBA bytes of the picture's middle, of which `scale` pixels make one. @param {ImageData | ImageBitmap} picture @param {Size} size @param {number} scale */
async function middleOf(picture, { width, height }, scale) {
  const across = Math.round(width * scale);
  const down = Math.round(height * scale);
  const left = Math.floor((picture.width - across) / 2);
  const top = Math.floor((picture.height - down) / 2);
  if ("data" in picture && scale === 1) {
    const rgba = new Uint8ClampedArray(4 * width * height);
    for (let row = 0; row < height; row++) {
      const start = 4 * ((top + row) * picture.width + left);
      rgba.set(picture.data.subarray(start, start + 4 * width), 4 * width * row);
    }
    return rgba;
  }
  const bitmap = await createImageBitmap(picture, left, top, across, down);
  return toPixels(bitmap, { width, height }).finally(() => bitmap.close());
}

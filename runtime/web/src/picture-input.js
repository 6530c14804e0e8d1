// From the pictures and masks of a request to tensors.

/** @import { Size } from "../diffc.js" */
/** @import { Tensor } from "./tensors.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { zeros } from "./tensors.js";

/** A picture whose own size is known. @param {ImageBitmapSource} source @param {string} setting */
export async function decodePicture(source, setting) {
  if ("data" in Object(source)) return /** @type {ImageData} */ (source);
  return createImageBitmap(source).catch(() =>
    refuse(`The ${setting} cannot be read as a picture.`, { setting }),
  );
}

/** RGBA bytes at a size. @param {ImageData | ImageBitmap} picture @param {Size} size */
export async function toPixels(picture, { width, height }) {
  if ("data" in picture && picture.width === width && picture.height === height) return picture.data;
  const bitmap = await createImageBitmap(picture, {
    resizeWidth: width,
    resizeHeight: height,
    resizeQuality: "high",
  });
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (
    new OffscreenCanvas(width, height).getContext("2d")
  );
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  return context.getImageData(0, 0, width, height).data;
}

/** A pixel's grey level from 0 to 255, by the weights of sRGB. @param {Uint8ClampedArray} rgba @param {number} pixel */
function luma(rgba, pixel) {
  return (2126 * rgba[4 * pixel] + 7152 * rgba[4 * pixel + 1] + 722 * rgba[4 * pixel + 2]) / 10_000;
}

/**
 * A mask that is white where it is to be repainted, whatever its transparency. One with transparent parts may be the
 * photograph itself with a hole erased, or white strokes on an empty canvas. It is the second if its opaque pixels are
 * nearly all black or white, and some are white.
 * @param {Uint8ClampedArray} rgba
 */
export function flattenMask(rgba) {
  let [opaque, white, black] = [0, 0, 0];
  for (let pixel = 0; 4 * pixel < rgba.length; pixel++) {
    if (rgba[4 * pixel + 3] < 128) continue;
    opaque++;
    if (luma(rgba, pixel) >= 240) white++;
    if (luma(rgba, pixel) < 16) black++;
  }
  if (4 * opaque === rgba.length) return rgba;
  const isDrawn = white && white + black >= 0.9 * opaque;
  return rgba.map((level, at) => (isDrawn ? Math.min(level, rgba[at | 3]) : 255 - rgba[at | 3]));
}

/** @param {Uint8ClampedArray} mask @param {number} pixel */
const isMasked = (mask, pixel) => luma(mask, pixel) >= 128;

/**
 * A picture from −1 to 1, as grey, grey and alpha, RGB or RGBA. It is 0 wherever the mask is set.
 * @param {Uint8ClampedArray} rgba @param {number} channels @param {Size} size @param {Uint8ClampedArray} [mask]
 * @returns {Tensor}
 */
export function pictureTensor(rgba, channels, { width, height }, mask) {
  if (![1, 2, 3, 4].includes(channels)) damagedRecipe(`takes a picture of ${channels} channels`);
  const area = width * height;
  const tensor = zeros([1, channels, height, width]);
  for (let pixel = 0; pixel < area; pixel++) {
    if (mask && isMasked(mask, pixel)) continue;
    for (let channel = 0; channel < channels; channel++) {
      let level = rgba[4 * pixel + channel];
      if (channels < 3) level = channel === 0 ? luma(rgba, pixel) : rgba[4 * pixel + 3];
      tensor.data[channel * area + pixel] = (2 * level) / 255 - 1;
    }
  }
  return tensor;
}

/**
 * A mask as 0 and 1, in the last two extents of a shape. Each element takes the first of the pixels that it
 * covers, as nearest-neighbour sampling does.
 * @param {Uint8ClampedArray} mask @param {Size} size @param {number[]} like @returns {Tensor}
 */
export function maskTensor(mask, { width, height }, like) {
  if (like.length < 2) damagedRecipe(`shapes a mask like [${like}]`);
  const [rows, columns] = like.slice(-2);
  const tensor = zeros([1, 1, rows, columns]);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const pixel = Math.floor((row * height) / rows) * width + Math.floor((column * width) / columns);
      tensor.data[row * columns + column] = Number(isMasked(mask, pixel));
    }
  }
  return tensor;
}

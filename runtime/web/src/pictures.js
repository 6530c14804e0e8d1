// Between planes of values and pictures.

/** @import { Size } from "../diffc.js" */
import { refuse } from "./errors.js";

/**
 * Planes of values in [−1, 1], rounded as diffusers rounds them: a clamped array takes ties to even.
 * @param {Float32Array} planes @param {Size} size
 */
export function toImageData(planes, { width, height }) {
  const area = width * height;
  const channels = planes.length / area;
  const pixels = new Uint8ClampedArray(4 * area).fill(255);
  // Grey, grey and alpha, RGB, or RGBA.
  const sources = channels < 3 ? [0, 0, 0, 1].slice(0, channels + 2) : [0, 1, 2, 3].slice(0, channels);
  for (const [byte, plane] of sources.entries()) {
    for (let at = 0; at < area; at++)
      pixels[4 * at + byte] = Math.fround(Math.fround(planes[plane * area + at] / 2 + 0.5) * 255);
  }
  return new ImageData(pixels, width, height);
}

/** A picture whose own size is known. @param {ImageBitmapSource} source @param {string} what */
export async function decodePicture(source, what) {
  if ("data" in Object(source)) return /** @type {ImageData} */ (source);
  return createImageBitmap(source).catch(() => refuse(`The ${what} cannot be read as a picture.`));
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

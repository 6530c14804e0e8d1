// Lanczos resampling as Pillow does it, which is how diffusers' pipelines resize a picture. A browser's own differs
// from one browser to the next.

/** @import { Size } from "../diffc.js" */
import { sum } from "./numbers.js";

/** The filter spans this many pixels to each side. */
const LOBES = 3;

/** @param {number} x */
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/** The first pixel that a new one is mixed from, and the shares of that and the next. @param {number} index @param {number} from @param {number} to */
function tapsOf(index, from, to) {
  const spread = Math.max(from / to, 1);
  const centre = ((index + 0.5) * from) / to;
  const first = Math.max(0, Math.floor(centre - LOBES * spread + 0.5));
  const end = Math.min(from, Math.floor(centre + LOBES * spread + 0.5));
  const shares = [];
  for (let pixel = first; pixel < end; pixel++) {
    const distance = (pixel + 0.5 - centre) / spread;
    shares.push(sinc(distance) * sinc(distance / LOBES));
  }
  const total = sum(shares);
  return { first, shares: shares.map((share) => share / total) };
}

/** Resamples one axis, whose neighbours are `stride` bytes apart. @param {ArrayLike<number>} bytes @param {number} from @param {number} to @param {number} stride */
function resampled(bytes, from, to, stride) {
  const result = new Uint8ClampedArray((bytes.length / from) * to);
  for (let index = 0; index < to; index++) {
    const { first, shares } = tapsOf(index, from, to);
    for (let line = 0; line * from * stride < bytes.length; line++) {
      for (let lane = 0; lane < stride; lane++) {
        let level = 0;
        for (let tap = 0; tap < shares.length; tap++) {
          level += shares[tap] * bytes[(line * from + first + tap) * stride + lane];
        }
        result[(line * to + index) * stride + lane] = level;
      }
    }
  }
  return result;
}

/** RGBA bytes of some size, at another. @param {Uint8ClampedArray} rgba @param {Size} from @param {Size} to */
export const resized = (rgba, from, to) =>
  resampled(resampled(rgba, from.width, to.width, 4), from.height, to.height, 4 * to.width);

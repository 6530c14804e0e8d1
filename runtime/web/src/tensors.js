// The arithmetic that a recipe does on the host. Each function fails on shapes that do not fit, since only a
// damaged recipe has those.

/** @import { Size } from "../diffc.js" */
import { damagedRecipe } from "./errors.js";
import { elements, joined, sum } from "./numbers.js";

/**
 * Row-major values. Those that are the ids of a weighted prompt can `weigh` their states, and those of a prompt that
 * was too long say that it `isCut`.
 * @typedef {{ shape: number[], data: Float32Array, weigh?: (states: Tensor, empty?: Tensor) => Tensor, isCut?: boolean }} Tensor
 */

/** No port has more elements. The bound keeps a damaged recipe from exhausting the host's memory. */
const MOST_ELEMENTS = 2 ** 29;

/** @param {number[]} shape */
function checkShape(shape) {
  const hasExtents = shape.every((extent) => Number.isInteger(extent) && extent >= 1);
  if (!hasExtents || elements(shape) > MOST_ELEMENTS) damagedRecipe(`makes a value of shape [${shape}]`);
  return shape;
}

/** @param {number[]} shape @returns {Tensor} */
export const zeros = (shape) => ({ shape, data: new Float32Array(elements(checkShape(shape))) });

/** @param {Tensor} tensor @param {number} axis */
function checkAxis({ shape }, axis) {
  if (shape[axis] === undefined) damagedRecipe(`uses axis ${axis} of [${shape}]`);
}

/** Tensors end to end along an axis. @param {Tensor[]} parts @param {number} axis @returns {Tensor} */
export function join(parts, axis) {
  const first = parts[0] ?? damagedRecipe("joins nothing");
  for (const part of parts) {
    checkAxis(part, axis);
    checkAxis(first, axis);
    if (`${part.shape.with(axis, 0)}` !== `${first.shape.with(axis, 0)}`) {
      damagedRecipe(`joins [${part.shape}] to [${first.shape}]`);
    }
  }
  const blocks = elements(first.shape.slice(0, axis));
  const pieces = [];
  for (let block = 0; block < blocks; block++) {
    for (const { data } of parts) {
      const length = data.length / blocks;
      pieces.push(data.subarray(block * length, (block + 1) * length));
    }
  }
  const extent = sum(parts.map(({ shape }) => shape[axis]));
  return { shape: checkShape(first.shape.with(axis, extent)), data: joined(pieces) };
}

/** A range of one axis. @param {Tensor} tensor @param {number} axis @param {number} start @param {number} length @returns {Tensor} */
export function slice(tensor, axis, start, length) {
  checkAxis(tensor, axis);
  const { shape, data } = tensor;
  if (!Number.isInteger(start) || start < 0 || start + length > shape[axis])
    damagedRecipe(`slices outside [${shape}]`);
  const stride = elements(shape.slice(axis + 1));
  const pieces = [];
  for (let block = 0; block < data.length; block += shape[axis] * stride) {
    pieces.push(data.subarray(block + start * stride, block + (start + length) * stride));
  }
  return { shape: checkShape(shape.with(axis, length)), data: joined(pieces) };
}

/** [rows, tokens, …] as [1, rows · tokens, …]. @param {Tensor} tensor @returns {Tensor} */
export function chain(tensor) {
  checkAxis(tensor, 1);
  const [rows, tokens, ...rest] = tensor.shape;
  return { shape: [1, rows * tokens, ...rest], data: tensor.data };
}

/**
 * `tensor / divisor + shift` in f32. Each has one number, or one for each index of axis 1.
 * @param {Tensor} tensor @param {number[]} divisor @param {number[]} shift @returns {Tensor}
 */
export function affine({ shape, data }, divisor, shift) {
  const channels = shape[1] ?? 1;
  for (const { length } of [divisor, shift]) {
    if (length !== 1 && length !== channels) damagedRecipe(`scales [${shape}] by ${length} numbers`);
  }
  if (divisor.includes(0)) damagedRecipe("divides by zero");
  const stride = elements(shape.slice(2));
  const result = data.map((value, at) => {
    const channel = Math.floor(at / stride);
    const quotient = Math.fround(value / Math.fround(divisor[channel % divisor.length]));
    return quotient + Math.fround(shift[channel % shift.length]);
  });
  return { shape, data: result };
}

/** The plane that gives each byte of a pixel, for grey, grey and alpha, RGB and RGBA. */
const PLANE_OF_BYTE = [
  [0, 0, 0],
  [0, 0, 0, 1],
  [0, 1, 2],
  [0, 1, 2, 3],
];

/**
 * Planes of values in [−1, 1], rounded as diffusers rounds them: a clamped array takes ties to even.
 * @param {Float32Array} planes @param {Size} size
 */
export function toImageData(planes, { width, height }) {
  const area = width * height;
  const sources = PLANE_OF_BYTE[planes.length / area - 1] ?? damagedRecipe("does not give a picture");
  const pixels = new Uint8ClampedArray(4 * area).fill(255);
  for (const [byte, plane] of sources.entries()) {
    for (let at = 0; at < area; at++) {
      pixels[4 * at + byte] = Math.fround(Math.fround(planes[plane * area + at] / 2 + 0.5) * 255);
    }
  }
  return new ImageData(pixels, width, height);
}

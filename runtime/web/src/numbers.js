/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {number[]} shape */
export const elements = (shape) => shape.reduce((count, extent) => count * extent, 1);

/** @template T @param {number} length @param {(index: number) => T} item */
export const list = (length, item) => Array.from({ length }, (_, index) => item(index));

/** Rounds as NumPy does. @param {number} value */
export const roundEven = (value) =>
  Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);

/** @param {ArrayLike<number>[]} parts */
export function joined(parts) {
  const whole = new Float32Array(sum(parts.map((part) => part.length)));
  let start = 0;
  for (const part of parts) {
    whole.set(part, start);
    start += part.length;
  }
  return whole;
}

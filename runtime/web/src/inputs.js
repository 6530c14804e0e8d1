// Checks a stage's inputs against its ports, and writes them to the device.

/** @import { Input, Values } from "../diffc.js" */
/** @import { Executor } from "./executor.js" */
/** @import { Port, Stage, StageSize } from "./format.js" */
import { spellSize } from "./artifact.js";
import { refuse } from "./errors.js";
import { elements } from "./numbers.js";

/** @typedef {Record<string, Float32Array>} Tensors */

/** The extent of axis 1 that so many values fill. @param {Port} port @param {number} count */
const extentOf = ({ shape }, count) => (count / elements(shape)) * shape[1];

/** @param {Port} port @param {number} count @param {number[]} [given] */
function fits(port, count, given) {
  const extent = Math.round(extentOf(port, count));
  const shape =
    port.length && extent >= 1 && extent <= port.shape[1] ? port.shape.with(1, extent) : port.shape;
  return count === elements(shape) && `${given ?? shape}` === `${shape}`;
}

/** The one size of a stage that takes these inputs, and their values. @param {Stage} stage @param {Record<string, Input>} inputs */
export function matchInputs(stage, inputs) {
  /** @type {Tensors} */
  const tensors = {};
  /** @type {Record<string, number[] | undefined>} */
  const shapes = {};
  for (const [name, input] of Object.entries(inputs ?? {})) {
    const { data, shape } =
      typeof input === "object" && input && "data" in input ? input : { data: input, shape: undefined };
    const values = /** @type {ArrayLike<number | bigint>} */ (
      typeof data === "object" && data ? data : [/** @type {Values} */ (data)]
    );
    tensors[name] = values instanceof Float32Array ? values.slice() : Float32Array.from(values, Number);
    shapes[name] = shape;
    if (!tensors[name].every(Number.isFinite))
      refuse(`The input "${name}" holds a value that is not a finite number.`);
  }
  /** @param {StageSize} size */
  const takes = ({ inputs: ports }) =>
    Object.keys(tensors).every((name) => ports.some((port) => port.name === name)) &&
    ports.every((port) =>
      tensors[port.name] ? fits(port, tensors[port.name].length, shapes[port.name]) : port.optional,
    );
  const [size, ...others] = stage.sizes.filter(takes);
  if (!size) {
    const offers = stage.sizes.map(({ inputs }) =>
      inputs.map(({ name, shape }) => `${name} [${shape}]`).join(", "),
    );
    refuse(`The inputs do not fit the stage "${stage.name}", which takes ${offers.join("; or ")}.`);
  }
  if (others.length)
    refuse(
      `The inputs fit both ${spellSize(size)} and ${spellSize(others[0])}. Give them as { data, shape }.`,
    );
  for (const { name, ids_below } of size.inputs) {
    if (ids_below && tensors[name]?.some((id) => !Number.isInteger(id) || id < 0 || id >= ids_below)) {
      refuse(`The input "${name}" must hold whole numbers below ${ids_below}.`);
    }
  }
  return { size, tensors };
}

/** Writes every port. One that is not given is zero. @param {Executor} executor @param {StageSize} size @param {Tensors} tensors */
export function writeInputs(executor, size, tensors) {
  const regions = executor.plan.inputs;
  for (const port of size.inputs) {
    let values = tensors[port.name];
    if (values && port.length) {
      const padded = new Float32Array(elements(port.shape));
      const [batch] = port.shape;
      const used = values.length / batch;
      for (let item = 0; item < batch; item++)
        padded.set(values.subarray(item * used, (item + 1) * used), (item * padded.length) / batch);
      executor.write(regions[port.length], [Math.round(extentOf(port, values.length))]);
      values = padded;
    }
    executor.write(regions[port.name], values);
  }
}

// Checks a stage's inputs against its ports, and writes them to the device.

/** @import { Input, Values } from "../diffc.js" */
/** @import { Executor } from "./executor.js" */
/** @import { Port, Stage, StageSize } from "./format.js" */
/** @import { Tensor } from "./tensors.js" */
import { refuse } from "./errors.js";
import { elements } from "./numbers.js";

/** By the names of their ports. @typedef {Map<string, Tensor>} Tensors */
/** A caller may give values without their shape. @typedef {Map<string, { data: Float32Array, shape?: number[] }>} Inputs */

/** The extent of axis 1 that so many values fill. @param {Port} port @param {number} count */
const extentOf = ({ shape }, count) => Math.round((count / elements(shape)) * shape[1]);

/** @param {Port} port @param {number} count @param {number[]} [givenShape] */
function fits(port, count, givenShape) {
  const extent = extentOf(port, count);
  const isShorter = port.length && extent >= 1 && extent <= port.shape[1];
  const shape = isShorter ? port.shape.with(1, extent) : port.shape;
  return count === elements(shape) && `${givenShape ?? shape}` === `${shape}`;
}

/** The name of an input that a size lacks, misses or takes in another shape. @param {StageSize} size @param {Inputs} inputs */
export function misfit(size, inputs) {
  for (const [name, { data, shape }] of inputs) {
    const port = size.inputs.find((port) => port.name === name);
    if (!port || !fits(port, data.length, shape)) return name;
  }
  return size.inputs.find((port) => !port.optional && !inputs.has(port.name))?.name;
}

/** A port that takes ids, and is given something else. @param {StageSize} size @param {Inputs} inputs */
export function inputWithBadIds(size, inputs) {
  return size.inputs.find(
    ({ name, ids_below }) =>
      ids_below && inputs.get(name)?.data.some((id) => !Number.isInteger(id) || id < 0 || id >= ids_below),
  );
}

/** A copy of a caller's input. @param {Input} input */
function copyInput(input) {
  const hasShape = typeof input === "object" && input && "data" in input;
  /** @type {Values} */
  const values = hasShape ? input.data : input;
  const list = /** @type {ArrayLike<number | bigint>} */ (
    typeof values === "object" && values ? values : [values]
  );
  const data = list instanceof Float32Array ? list.slice() : Float32Array.from(list, Number);
  return { data, shape: hasShape ? input.shape : undefined };
}

/** The one size of a stage that takes a caller's inputs, and their values. @param {Stage} stage @param {Record<string, Input>} given */
export function matchInputs(stage, given) {
  /** @type {Inputs} */
  const inputs = new Map();
  for (const [tensor, input] of Object.entries(given ?? {})) {
    const copy = copyInput(input);
    if (!copy.data.every(Number.isFinite)) {
      refuse(`The input "${tensor}" holds a value that is not a finite number.`, {
        stage: stage.name,
        tensor,
      });
    }
    inputs.set(tensor, copy);
  }

  const [size, other] = stage.sizes.filter((size) => misfit(size, inputs) === undefined);
  if (!size) {
    const offers = stage.sizes.map((size) =>
      size.inputs.map(({ name, shape }) => `${name} [${shape}]`).join(", "),
    );
    refuse(`The inputs do not fit the stage "${stage.name}", which takes ${offers.join("; or ")}.`, {
      stage: stage.name,
      tensor: misfit(stage.sizes[0], inputs),
    });
  }
  if (other) {
    const both = `${size.picture?.join("x")} and ${other.picture?.join("x")}`;
    refuse(`The inputs fit both ${both}. Give them as { data, shape }.`, { stage: stage.name });
  }
  const port = inputWithBadIds(size, inputs);
  if (port?.ids_below) {
    const fields = { stage: stage.name, tensor: port.name, limit: port.ids_below - 1 };
    refuse(`The input "${port.name}" must hold whole numbers below ${port.ids_below}.`, fields);
  }
  return { size, inputs };
}

/** Writes every port. One that is not given is zero. @param {Executor} executor @param {StageSize} size @param {Inputs} inputs */
export function writeInputs(executor, size, inputs) {
  const regions = executor.plan.inputs;
  for (const port of size.inputs) {
    let values = inputs.get(port.name)?.data;
    if (values && port.length) {
      const padded = new Float32Array(elements(port.shape));
      const [batch] = port.shape;
      const used = values.length / batch;
      for (let item = 0; item < batch; item++) {
        padded.set(values.subarray(item * used, (item + 1) * used), (item * padded.length) / batch);
      }
      executor.write(regions[port.length], [extentOf(port, values.length)]);
      values = padded;
    }
    executor.write(regions[port.name], values);
  }
}

// A plan on the device. Everything is created up front, so running it only records and submits.

/** @import { Dispatch, Plan, Region, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Command } from "./queue.js" */
/** @import { Resident } from "./residents.js" */
import { damaged } from "./errors.js";
import { sum } from "./numbers.js";
import { TALLY_BYTES } from "./queue.js";

/** Of a uniform's offset, in words. */
const UNIFORM_ALIGNMENT = 64;
/** What a GPU spends on moving a byte and on starting a dispatch, as the FLOP that it could do meanwhile. */
const BYTE_COST = 30;
const LAUNCH_COST = 3e7;

/** @param {Dispatch[]} dispatches */
export const weightsOf = (dispatches) =>
  new Set(dispatches.flatMap(({ bindings }) => bindings.flatMap(({ weight }) => weight ?? [])));

/** The derived weights that a stage lacks. @param {Plan} plan @param {Resident} resident */
export const lackingDerived = ({ derived = [] }, { weights }) =>
  derived.filter(({ weight }) => !weights.has(weight));

/** The weights that a plan keeps, and the sources of some that are derived. @param {Plan} plan @param {{ dispatch: Dispatch }[]} derived */
export const neededWeights = (plan, derived) =>
  weightsOf([...plan.setup, ...plan.step, ...derived.map(({ dispatch }) => dispatch)]);

/** One read takes any result, the sampler's state and the tally. @param {Plan} plan */
export function readbackBytes({ outputs, sampler }) {
  const stateBytes = sampler?.state.bytes ?? 0;
  return Math.max(stateBytes, ...Object.values(outputs).map(({ bytes }) => bytes)) + stateBytes + TALLY_BYTES;
}

export class Executor {
  /** The plan's buffers, then the uniforms, then the one for reading back. @type {GPUBuffer[]} */
  buffers = [];
  /** @type {Record<"setup" | "step" | "update", Command[]>} */
  programs = { setup: [], step: [], update: [] };
  #resident;

  /** @param {Gpu} gpu @param {Variant} variant @param {Plan} plan @param {Resident} resident Its weights and pipelines. */
  constructor(gpu, variant, plan, resident) {
    this.gpu = gpu;
    this.variant = variant;
    this.plan = plan;
    this.#resident = resident;
  }

  /** Makes the derived weights that are lacking, and then the buffers and the bind groups. @param {AbortSignal} signal */
  async prepare(signal) {
    const { gpu, plan } = this;
    await this.#derive(signal);
    await gpu.checked(this.variant.plan, signal, () => {
      for (const bytes of plan.buffers) {
        this.buffers.push(gpu.buffer("activations", bytes, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC));
      }
      const update = this.#bind([...plan.setup, ...plan.step, ...(plan.sampler?.update ?? [])]);
      const setup = update.splice(0, plan.setup.length);
      const step = update.splice(0, plan.step.length);
      this.programs = { setup, step, update };
      this.buffers.push(gpu.buffer("readback", readbackBytes(plan), GPUBufferUsage.MAP_READ));
    });
  }

  /** Each source is freed as soon as it has served. @param {AbortSignal} signal */
  async #derive(signal) {
    const { gpu, plan } = this;
    const resident = this.#resident;
    const lacking = lackingDerived(plan, resident);
    for (const [index, { weight, bytes, dispatch }] of lacking.entries()) {
      try {
        const commands = await gpu.checked(this.variant.plan, signal, () => {
          resident.weights.set(weight, gpu.buffer(weight, bytes, GPUBufferUsage.STORAGE));
          return this.#bind([dispatch]);
        });
        await gpu.queue.run(commands, signal);
      } catch (error) {
        // The weights outlast this executor, so one that was not filled must not stay among them.
        resident.dropWeights((name) => name === weight);
        throw error;
      }
      this.free();
      const sources = weightsOf([dispatch]);
      const needed = neededWeights(plan, lacking.slice(index + 1));
      resident.dropWeights((name) => sources.has(name) && !needed.has(name));
    }
  }

  /** @param {Dispatch[]} dispatches */
  #bind(dispatches) {
    const { gpu } = this;
    /** @type {number[]} */
    const words = [];
    // Equal lists of numbers share a place in one uniform buffer.
    const places = new Map();
    for (const { numbers } of dispatches) {
      if (!numbers || places.has(`${numbers}`)) continue;
      places.set(`${numbers}`, 4 * words.length);
      words.push(...numbers);
      while (words.length % UNIFORM_ALIGNMENT) words.push(0);
    }
    const uniforms = gpu.buffer("numbers", 4 * words.length, GPUBufferUsage.UNIFORM);
    this.buffers.push(uniforms);
    gpu.device.queue.writeBuffer(uniforms, 0, new Uint32Array(words));

    return dispatches.map(({ pipeline, bindings, numbers, workgroups, feed, flops = 0, effort = flops }) => {
      const compiled =
        this.#resident.pipelines.get(this.plan.pipelines[pipeline]) ??
        damaged(this.variant.plan, "names a pipeline that it lacks");
      const ranges = bindings.map((region) => this.#range(region));
      const cost = LAUNCH_COST + effort + BYTE_COST * sum(ranges.map(({ size }) => size));
      if (numbers) {
        ranges.push({
          buffer: uniforms,
          offset: places.get(`${numbers}`),
          size: 16 * Math.ceil(numbers.length / 4),
        });
      }
      return { ...gpu.command(compiled, ranges, workgroups, cost), feed };
    });
  }

  /** @param {Region} region */
  #range(region) {
    const buffer =
      region?.weight === undefined
        ? this.buffers[region?.buffer ?? -1]
        : this.#resident.weights.get(region.weight);
    return buffer && region.offset + region.bytes <= buffer.size
      ? { buffer, offset: region.offset, size: region.bytes }
      : damaged(this.variant.plan, "points outside its buffers");
  }

  /** Fills a region with values, or else zeros, before whatever is submitted next. @param {Region} region @param {ArrayLike<number>} [values] */
  write(region, values) {
    const { buffer, offset, size } = this.#range(region);
    const data = values ? new Float32Array(values) : new Float32Array(size / 4);
    if (data.byteLength !== size) damaged(this.variant.plan, "gives an input the wrong size");
    this.gpu.device.queue.writeBuffer(buffer, offset, data);
  }

  /**
   * Waits for everything submitted, and copies regions to the host, end to end.
   * @param {Region[]} regions Any one result, and the sampler's state. @param {AbortSignal} signal
   */
  read(regions, signal) {
    const ranges = regions.map((region) => this.#range(region));
    return this.gpu.queue.read(ranges, this.buffers[this.buffers.length - 1], signal);
  }

  /** Frees its buffers. The weights are the stage's, and stay. */
  free() {
    for (const buffer of this.buffers.splice(0)) buffer.destroy();
  }
}

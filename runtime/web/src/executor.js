// A plan on the device. Everything is created up front, so running it only records and submits.

/** @import { Dispatch, Plan, Region, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Weights } from "./weights.js" */
import { damaged } from "./errors.js";

/** Short submissions keep a GPU's watchdog quiet, and let the page draw between them. */
const DISPATCHES_PER_SUBMISSION = 64;
const FLOPS_PER_SUBMISSION = 2 ** 36;
/** Of a uniform's offset, in words. */
const UNIFORM_ALIGNMENT = 64;

/** @typedef {Dispatch & { compiled: GPUComputePipeline, group: GPUBindGroup }} Command */

/** @param {Dispatch[]} dispatches */
export const weightsOf = (dispatches) =>
  new Set(dispatches.flatMap(({ bindings }) => bindings.flatMap(({ weight }) => weight ?? [])));

export class Executor {
  /** The plan's buffers, then the executor's own. @type {GPUBuffer[]} */
  #buffers = [];
  /** @type {GPUBuffer | undefined} */
  #readback;
  /** @type {Record<"setup" | "step" | "update", Command[]>} */
  programs = { setup: [], step: [], update: [] };
  /** The end of the submission before the last. @type {Promise<unknown>} */
  #earlier = Promise.resolve();

  /** @param {Gpu} gpu @param {Variant} variant @param {Plan} plan @param {Weights} weights */
  constructor(gpu, variant, plan, weights) {
    this.gpu = gpu;
    this.variant = variant;
    this.plan = plan;
    this.weights = weights;
  }

  /** Makes the derived weights that are lacking, the buffers and the bind groups. @param {GPUComputePipeline[]} pipelines @param {AbortSignal} signal */
  async prepare(pipelines, signal) {
    const { gpu, plan, weights } = this;
    const kept = weightsOf([...plan.setup, ...plan.step]);
    const lacking = (plan.derived ?? []).filter(({ weight }) => !weights.has(weight));
    await gpu.checked(this.variant.plan, signal, () => {
      this.#buffers = plan.buffers.map((bytes) =>
        gpu.buffer("activations", bytes, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC),
      );
      const largest = Math.max(...Object.values(plan.outputs).map(({ bytes }) => bytes));
      this.#readback = gpu.buffer("readback", largest, GPUBufferUsage.MAP_READ);
    });
    for (const [index, { weight, bytes, dispatch }] of lacking.entries()) {
      const commands = await gpu.checked(this.variant.plan, signal, () => {
        weights.set(weight, gpu.buffer(weight, bytes, GPUBufferUsage.STORAGE));
        return this.#bind(pipelines, [dispatch]);
      });
      await this.submit(commands, signal);
      // Each source is freed as soon as it has served.
      this.keepWeights(
        new Set([...kept, ...weightsOf(lacking.slice(index + 1).map(({ dispatch }) => dispatch))]),
      );
    }
    await gpu.checked(this.variant.plan, signal, () => {
      const [setup, step, update] = [plan.setup, plan.step, plan.sampler?.update ?? []].map((dispatches) =>
        this.#bind(pipelines, dispatches),
      );
      this.programs = { setup, step, update };
    });
  }

  /** @param {GPUComputePipeline[]} pipelines @param {Dispatch[]} dispatches @returns {Command[]} */
  #bind(pipelines, dispatches) {
    const { device } = this.gpu;
    /** @type {number[]} */
    const words = [];
    const starts = dispatches.map(({ numbers = [] }) => {
      const start = words.length;
      words.push(...numbers);
      while (words.length % UNIFORM_ALIGNMENT) words.push(0);
      return 4 * start;
    });
    const uniforms = this.gpu.buffer("numbers", 4 * words.length, GPUBufferUsage.UNIFORM);
    this.#buffers.push(uniforms);
    device.queue.writeBuffer(uniforms, 0, new Uint32Array(words));

    return dispatches.map((dispatch, index) => {
      const { label, bindings, numbers } = dispatch;
      const compiled =
        pipelines[dispatch.pipeline] ?? damaged(this.variant.plan, "names a pipeline that it lacks");
      const ranges = bindings.map((region) => ({
        buffer: this.#buffer(region),
        offset: region.offset,
        size: region.bytes,
      }));
      if (numbers)
        ranges.push({ buffer: uniforms, offset: starts[index], size: 16 * Math.ceil(numbers.length / 4) });
      const entries = ranges.map((resource, binding) => ({ binding, resource }));
      return {
        ...dispatch,
        compiled,
        group: device.createBindGroup({ label, layout: compiled.getBindGroupLayout(0), entries }),
      };
    });
  }

  /** @param {Region} region */
  #buffer(region) {
    const buffer =
      region?.weight === undefined ? this.#buffers[region?.buffer ?? -1] : this.weights.get(region.weight);
    return buffer && region.offset + region.bytes <= buffer.size
      ? buffer
      : damaged(this.variant.plan, "points outside its buffers");
  }

  /** Fills a region with values, or else zeros, before whatever is submitted next. @param {Region} region @param {ArrayLike<number>} [values] */
  write(region, values) {
    const buffer = this.#buffer(region);
    const data = values ? new Float32Array(values) : new Float32Array(region.bytes / 4);
    if (data.byteLength !== region.bytes) damaged(this.variant.plan, "gives an input the wrong size");
    this.gpu.device.queue.writeBuffer(buffer, region.offset, data);
  }

  /**
   * One submission is always queued behind the one being waited for, so the device never idles, and a
   * cancel has little to outwait.
   * @param {Command[]} commands @param {AbortSignal} signal
   */
  async submit(commands, signal) {
    const { device } = this.gpu;
    for (let next = 0; next < commands.length; ) {
      signal.throwIfAborted();
      const batch = [];
      let work = 0;
      for (const command of commands.slice(next, next + DISPATCHES_PER_SUBMISSION)) {
        const { flops = 0 } = command;
        if (work > 0 && work + flops > FLOPS_PER_SUBMISSION) break;
        batch.push(command);
        work += flops;
      }
      this.enqueue(batch);
      next += batch.length;
      const earlier = this.#earlier;
      this.#earlier = device.queue.onSubmittedWorkDone().catch(() => {});
      await this.gpu.wait(earlier, signal);
    }
  }

  /** Makes one submission of some commands, and does not wait. @param {Command[]} commands */
  enqueue(commands) {
    const { device } = this.gpu;
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const { compiled, group, workgroups } of commands) {
      pass.setPipeline(compiled);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...workgroups);
    }
    pass.end();
    device.queue.submit([encoder.finish()]);
  }

  /** Waits for everything submitted, and copies a region to the host. @param {Region} region @param {AbortSignal} signal */
  async read(region, signal) {
    const { device } = this.gpu;
    const [buffer, readback] = [this.#buffer(region), /** @type {GPUBuffer} */ (this.#readback)];
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(buffer, region.offset, readback, 0, region.bytes);
    device.queue.submit([encoder.finish()]);
    try {
      const mapped = readback.mapAsync(GPUMapMode.READ, 0, region.bytes);
      return await this.gpu.wait(
        mapped.then(() => new Float32Array(readback.getMappedRange(0, region.bytes).slice(0))),
        signal,
      );
    } finally {
      readback.unmap();
    }
  }

  /** @param {Set<string>} names */
  keepWeights(names) {
    for (const [name, buffer] of this.weights) {
      if (names.has(name)) continue;
      buffer.destroy();
      this.weights.delete(name);
    }
  }

  /** Frees all but the weights. */
  freeBuffers() {
    for (const buffer of [...this.#buffers, this.#readback]) buffer?.destroy();
  }

  free() {
    this.freeBuffers();
    this.keepWeights(new Set());
  }
}

// Opens a device, says what it lacks, and turns WebGPU's failures into errors.

/** @import { Variant } from "./format.js" */
/** @import { LoadOptions } from "../diffc.js" */
/** @import { Command, Range } from "./queue.js" */
import { DiffcError, fail } from "./errors.js";
import { Queue } from "./queue.js";
import { sleep, until } from "./tasks.js";

/** @type {GPUFeatureName[]} */
const FEATURES = ["subgroups", "shader-f16"];
const LIMITS = /** @type {const} */ ([
  "maxBufferSize",
  "maxStorageBufferBindingSize",
  "maxStorageBuffersPerShaderStage",
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupStorageSize",
  "maxComputeWorkgroupsPerDimension",
]);

/** Fails where no model could run. */
export function checkPlatform() {
  if (globalThis.isSecureContext === false) {
    fail(
      "insecure-origin",
      "Browsers allow WebGPU only on secure pages. Open this one over https, or from localhost.",
    );
  }
  if (!globalThis.navigator?.gpu) {
    fail("no-webgpu", "This browser has no WebGPU. Use a current Chrome, Edge, Safari or Firefox.");
  }
}

/** @param {string} cause */
const lostError = (cause) =>
  new DiffcError("device-lost", `The connection to the GPU was lost (${cause}). Try again.`);

const outOfMemoryError = () =>
  new DiffcError(
    "out-of-memory",
    "The GPU ran out of memory. Close other tabs and programs, or choose a smaller size.",
  );

export class Gpu {
  #failure = new AbortController();
  /** Aborts once the device cannot be used. */
  signal = this.#failure.signal;

  #isOwn;

  /** @param {GPUDevice} device @param {GPUAdapterInfo} info @param {LoadOptions} options @param {number} submissionMs */
  constructor(device, info, options, submissionMs) {
    this.#isOwn = !options.device;
    this.device = device;
    this.info = info;
    this.variant = options.variant;
    this.description =
      info.description || [info.vendor, info.architecture].join(" ").trim() || "an unnamed adapter";
    this.kind =
      info.isFallbackAdapter || /swiftshader|llvmpipe/i.test(this.description) ? "software" : "hardware";
    this.queue = new Queue(this, submissionMs);
    device.lost.then(({ message }) => this.lose(message));
    // The errors of an app's device are mostly the app's. If one is from a submission, the tally shows it.
    if (!this.#isOwn) return;
    // Safari has no `onuncapturederror`.
    device.addEventListener("uncapturederror", ({ error }) =>
      this.#failure.abort(
        error instanceof GPUOutOfMemoryError
          ? outOfMemoryError()
          : new DiffcError("damaged", `The GPU rejected the model: ${error.message}`),
      ),
    );
  }

  /** Ends all work on the device, and gives the error that it ends with. @param {string} cause */
  lose(cause) {
    this.#failure.abort(lostError(cause));
    return this.signal.reason;
  }

  /** An app's device stays open. */
  close() {
    this.queue.free();
    if (this.#isOwn) this.device.destroy();
  }

  /** @param {LoadOptions} options @param {number} submissionMs */
  static async open(options, submissionMs) {
    if (options.device)
      return new Gpu(options.device, options.device.adapterInfo ?? {}, options, submissionMs);
    const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) {
      fail(
        "no-webgpu",
        "This browser has WebGPU, but no GPU that it may use. Turn on hardware acceleration, or update the graphics driver.",
      );
    }
    const requiredLimits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
    const device = await adapter
      .requestDevice({
        requiredFeatures: FEATURES.filter((name) => adapter.features.has(name)),
        requiredLimits,
      })
      .catch((error) => {
        throw lostError(error.message);
      });
    return new Gpu(device, adapter.info, options, submissionMs);
  }

  /** The first of a variant's needs that the device does not meet. @param {Variant} variant @returns {{ words: string, limit?: number, needed?: number } | undefined} */
  unmet({ needs: { features, subgroup_size, limits } }) {
    const { device, info } = this;
    const feature = features.find(
      (name) => !device.features.has(name) && !navigator.gpu.wgslLanguageFeatures?.has(name),
    );
    if (feature) return { words: `the feature "${feature}"` };
    if (subgroup_size && (info.subgroupMinSize !== subgroup_size || info.subgroupMaxSize !== subgroup_size)) {
      return { words: `subgroups of exactly ${subgroup_size}` };
    }
    for (const name of LIMITS) {
      const needed = limits[name];
      const limit = device.limits[name];
      if (needed > limit) return { words: `a ${name} of ${needed}, where it has ${limit}`, limit, needed };
    }
    return undefined;
  }

  /** @param {string} label @param {number} size @param {number} usage */
  buffer(label, size, usage) {
    return this.device.createBuffer({ label, size, usage: usage | GPUBufferUsage.COPY_DST });
  }

  /**
   * @param {GPUComputePipeline} compiled @param {Range[]} ranges @param {Command["workgroups"]} workgroups
   * @param {number} cost @returns {Command}
   */
  command(compiled, ranges, workgroups, cost) {
    const entries = ranges.map((resource, binding) => ({ binding, resource }));
    const group = this.device.createBindGroup({ layout: compiled.getBindGroupLayout(0), entries });
    return { compiled, group, workgroups, cost };
  }

  /**
   * Makes calls that a file's contents steer, and fails if the device rejects one.
   * @template T @param {string} file @param {AbortSignal} signal @param {() => T} calls
   */
  async checked(file, signal, calls) {
    const { device } = this;
    device.pushErrorScope("validation");
    device.pushErrorScope("out-of-memory");
    let errors;
    let result;
    try {
      result = calls();
    } finally {
      errors = Promise.all([device.popErrorScope(), device.popErrorScope()]);
    }
    const [memory, invalid] = await this.wait(errors, signal);
    if (memory) throw outOfMemoryError();
    if (invalid) {
      const error = new DiffcError("damaged", `The GPU rejected ${file}: ${invalid.message}`);
      // The cause tells this from damage to a file.
      throw Object.assign(error, { cause: invalid });
    }
    return result;
  }

  /**
   * Waits for the device. It may reject a promise shortly before it says that it is lost.
   * @template T @param {Promise<T>} promise @param {AbortSignal} signal
   */
  async wait(promise, signal) {
    try {
      return await until(promise, signal);
    } catch (error) {
      await until(sleep(100), signal);
      throw this.lose(error instanceof Error ? error.message : String(error));
    }
  }

  /** Waits for everything submitted. @param {AbortSignal} signal */
  idle(signal) {
    return this.wait(this.device.queue.onSubmittedWorkDone(), signal);
  }
}

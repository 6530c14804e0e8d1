// The stages that are on one device. One is loaded when it is needed, and others make room for it.

/** @import { Artifact } from "./artifact.js" */
/** @import { Progress } from "../diffc.js" */
/** @import { Stage, StageSize, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Loading } from "./weights.js" */
import { DiffcError, hasCode } from "./errors.js";
import { Executor, weightsOf } from "./executor.js";
import { writeInputs } from "./inputs.js";
import { sum } from "./numbers.js";
import { createPipelines } from "./pipelines.js";
import { together } from "./tasks.js";
import { uploadWeights } from "./weights.js";

/** @typedef {{ signal: AbortSignal, onProgress?: (progress: Progress) => void }} Call */

/** @param {Artifact} artifact @param {string} stage */
export const shardBytes = (artifact, stage) =>
  sum(artifact.manifests[stage].shards.map(({ bytes }) => bytes));

/** @param {string} stage @param {Float32Array} values */
export function finite(stage, values) {
  if (values.every(Number.isFinite)) return values;
  throw new DiffcError(
    "not-finite",
    `The model's ${stage} gave a value that is not finite, so there is no result. Check its weights, or compile it with --precision f32.`,
  );
}

export class Stages {
  /** For the size last used. @type {Map<string, Executor>} */
  #loaded = new Map();
  /** Set once the stages have not fitted together. */
  #isCramped = false;

  /** Fails unless the device can run every stage. @param {Gpu} gpu @param {Artifact} artifact @param {boolean} isCached */
  constructor(gpu, artifact, isCached) {
    this.gpu = gpu;
    this.artifact = artifact;
    this.isCached = isCached;
    for (const { sizes } of artifact.index.stages) gpu.runnable(sizes[0]);
  }

  /** @param {(name: string) => boolean} isDropped */
  unload(isDropped) {
    for (const [name, executor] of this.#loaded) {
      if (!isDropped(name)) continue;
      executor.free();
      this.#loaded.delete(name);
    }
  }

  /** @param {string} name @param {StageSize} size */
  #ready(name, size) {
    const executor = this.#loaded.get(name);
    return executor && size.variants.includes(executor.variant) ? executor : undefined;
  }

  /** Loads some stages, for as long as they fit together, under one total of bytes. @param {[string, StageSize][]} wanted @param {Call} call */
  async preload(wanted, call) {
    const lacking = wanted.filter(([name, size]) => this.gpu.runnable(size) && !this.#ready(name, size));
    const loading = this.#loading(
      lacking.map(([name]) => name),
      call,
    );
    for (const [name, size] of lacking) {
      if (!this.#isCramped) await this.#fit(name, size, loading);
    }
  }

  /** @param {string} name @param {StageSize} size @param {Call} call */
  async executor(name, size, call) {
    return this.#ready(name, size) ?? this.#fit(name, size, this.#loading([name], call));
  }

  /** Progress never goes back, though a shard may be fetched again. @param {string[]} names @param {Call} call @returns {Loading} */
  #loading(names, { signal, onProgress }) {
    const total = sum(names.map((name) => shardBytes(this.artifact, name)));
    /** @type {Map<string, number>} */
    const seen = new Map();
    let loaded = 0;
    if (total) onProgress?.({ loaded, total });
    /** @type {Loading["onBytes"]} */
    const onBytes = (shard, bytes) => {
      const more = bytes - (seen.get(shard) ?? 0);
      if (more <= 0) return;
      seen.set(shard, bytes);
      loaded += more;
      const progress = { loaded, total };
      // Apart from the download, so that what the callback throws is not taken for the server's fault.
      queueMicrotask(() => onProgress?.(progress));
    };
    return { signal, isCached: this.isCached, onBytes };
  }

  /**
   * When the device runs out of memory, the other stages go first, and then the derived weights.
   * @param {string} name @param {StageSize} size @param {Loading} loading @returns {Promise<Executor>}
   */
  async #fit(name, size, loading) {
    const variants = this.gpu.runnable(size);
    const lean = variants.find((variant) => variant.name.endsWith("-lean"));
    for (let variant = variants[0]; ; ) {
      if (this.#isCramped) this.unload((other) => other !== name);
      try {
        return await this.#load(this.artifact.stage(name), variant, loading);
      } catch (error) {
        if (!hasCode(error, "out-of-memory") || loading.signal.aborted) throw error;
        if (this.#loaded.size) this.#isCramped = true;
        else if (lean && variant !== lean) variant = lean;
        else throw error;
      }
    }
  }

  /** @param {Stage} stage @param {Variant} variant @param {Loading} loading */
  async #load(stage, variant, loading) {
    const { gpu, artifact } = this;
    const plan = await artifact.plan(variant, loading.signal);
    // Another size's buffers are freed before this one's are made, and its weights serve again.
    const earlier = this.#loaded.get(stage.name);
    earlier?.freeBuffers();
    this.#loaded.delete(stage.name);
    const executor = new Executor(gpu, variant, plan, earlier?.weights ?? new Map());
    try {
      const { weights } = executor;
      const sources = (plan.derived ?? [])
        .filter(({ weight }) => !weights.has(weight))
        .map(({ dispatch }) => dispatch);
      const needed = weightsOf([...plan.setup, ...plan.step, ...sources]);
      executor.keepWeights(needed);
      const wanted = new Set([...needed].filter((name) => !weights.has(name)));
      /** @type {GPUComputePipeline[]} */
      let pipelines = [];
      await together(loading.signal, [
        (signal) => uploadWeights(gpu, artifact, stage, wanted, weights, { ...loading, signal }),
        async (signal) => {
          pipelines = await createPipelines(gpu, artifact, plan, signal);
        },
      ]);
      await executor.prepare(pipelines, loading.signal);
    } catch (error) {
      executor.free();
      throw error;
    }
    this.#loaded.set(stage.name, executor);
    return executor;
  }

  /** Runs a stage once. @param {string} name @param {StageSize} size @param {Tensors} inputs @param {Call} call */
  async run(name, size, inputs, call) {
    const executor = await this.executor(name, size, call);
    writeInputs(executor, size, inputs);
    await executor.submit([...executor.programs.setup, ...executor.programs.step], call.signal);
    /** @type {Tensors} */
    const outputs = {};
    for (const port of size.outputs) {
      outputs[port.name] = finite(name, await executor.read(executor.plan.outputs[port.name], call.signal));
    }
    return outputs;
  }
}

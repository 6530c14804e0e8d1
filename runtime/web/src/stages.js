// The stages that are on one device. One is loaded when it is needed, and others make room for it.

/** @import { Artifact } from "./artifact.js" */
/** @import { Progress } from "../diffc.js" */
/** @import { Stage, StageSize, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Inputs, Tensors } from "./inputs.js" */
/** @import { Loading } from "./weights.js" */
import { stageField } from "./artifact.js";
import { DiffcError, damaged, fail, hasCode } from "./errors.js";
import { Executor, weightsOf } from "./executor.js";
import { writeInputs } from "./inputs.js";
import { elements, sum } from "./numbers.js";
import { createPipelines } from "./pipelines.js";
import { together } from "./tasks.js";
import { uploadWeights } from "./weights.js";

/** @typedef {{ signal: AbortSignal, onProgress?: (progress: Progress) => void }} Call */

/** @param {Stage} stage @param {string} tensor @param {Float32Array} values */
export function checkFinite(stage, tensor, values) {
  if (values.every(Number.isFinite)) return;
  const culprit = stage.internal ? "model" : `model's ${stage.name}`;
  const message = `The ${culprit} gave a value that is not finite, so there is no result. Check its weights, or compile it with f32 precision.`;
  fail("not-finite", message, stage.internal ? {} : { stage: stage.name, tensor });
}

export class Stages {
  /** For the size last used. @type {Map<Stage, Executor>} */
  #loaded = new Map();
  /** Set once the stages have not fitted together. */
  #isCramped = false;

  /** Fails unless the device can run every stage. @param {Gpu} gpu @param {Artifact} artifact @param {boolean} isCached */
  constructor(gpu, artifact, isCached) {
    this.gpu = gpu;
    this.artifact = artifact;
    this.isCached = isCached;
    for (const stage of artifact.index.stages) gpu.runnable(stage, stage.sizes[0]);
  }

  /** @param {(stage: Stage) => boolean} isDropped */
  unload(isDropped) {
    for (const [stage, executor] of this.#loaded) {
      if (!isDropped(stage)) continue;
      executor.free();
      this.#loaded.delete(stage);
    }
  }

  /** @param {Stage} stage @param {StageSize} size */
  #ready(stage, size) {
    const executor = this.#loaded.get(stage);
    return executor && size.variants.includes(executor.variant) ? executor : undefined;
  }

  /** Loads some stages, for as long as they fit together, under one total of bytes. @param {Map<Stage, StageSize>} wanted @param {Call} call */
  async preload(wanted, call) {
    /** @type {Map<Stage, StageSize>} */
    const lacking = new Map();
    for (const [stage, size] of wanted) {
      // A device that cannot run one of the stages is refused before any shard is fetched.
      this.gpu.runnable(stage, size);
      if (!this.#ready(stage, size)) lacking.set(stage, size);
    }
    const loading = this.#loading(lacking.keys(), call);
    for (const [stage, size] of lacking) {
      if (!this.#isCramped) await this.#fit(stage, size, loading);
    }
  }

  /** @param {Stage} stage @param {StageSize} size @param {Call} call */
  async executor(stage, size, call) {
    return this.#ready(stage, size) ?? this.#fit(stage, size, this.#loading([stage], call));
  }

  /** Progress never goes back, though a shard may be fetched again. @param {Iterable<Stage>} stages @param {Call} call @returns {Loading} */
  #loading(stages, { signal, onProgress }) {
    const total = this.artifact.shardBytes(stages);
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
   * @param {Stage} stage @param {StageSize} size @param {Loading} loading @returns {Promise<Executor>}
   */
  async #fit(stage, size, loading) {
    const variants = this.gpu.runnable(stage, size);
    const lean = variants.find((variant) => variant.name.endsWith("-lean"));
    for (let variant = variants[0]; ; ) {
      if (this.#isCramped) this.unload((other) => other !== stage);
      try {
        return await this.#load(stage, variant, loading);
      } catch (error) {
        // The reason of a signal is shared between calls, so it gets no stage.
        if (loading.signal.aborted) throw error;
        if (error instanceof DiffcError) Object.assign(error, stageField(stage));
        if (!hasCode(error, "out-of-memory")) throw error;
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
    const earlier = this.#loaded.get(stage);
    earlier?.freeBuffers();
    this.#loaded.delete(stage);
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
      if (hasCode(error, "out-of-memory")) {
        Object.assign(Object(error), { needed: sum(plan.buffers) + artifact.shardBytes([stage]) });
      }
      throw error;
    }
    this.#loaded.set(stage, executor);
    return executor;
  }

  /** Runs a stage once. @param {Stage} stage @param {StageSize} size @param {Inputs} inputs @param {Call} call */
  async run(stage, size, inputs, call) {
    const executor = await this.executor(stage, size, call);
    writeInputs(executor, size, inputs);
    await executor.submit([...executor.programs.setup, ...executor.programs.step], call.signal);
    /** @type {Tensors} */
    const outputs = new Map();
    for (const { name, shape } of size.outputs) {
      const data = await executor.read(executor.plan.outputs[name], call.signal);
      if (data.length !== elements(shape)) damaged(executor.variant.plan, "gives an output the wrong size");
      checkFinite(stage, name, data);
      outputs.set(name, { shape, data });
    }
    return outputs;
  }
}

// The stages that are on one device. One is loaded when it is needed, and others make room for it.

/** @import { Artifact } from "./artifact.js" */
/** @import { Progress } from "../diffc.js" */
/** @import { Plan, Stage, StageSize, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Inputs, Tensors } from "./inputs.js" */
/** @import { Trials } from "./trial.js" */
/** @import { Loading } from "./weights.js" */
import { stageField } from "./artifact.js";
import { DiffcError, damaged, fail, hasCode, Rejection } from "./errors.js";
import { Executor, weightsOf } from "./executor.js";
import { writeInputs } from "./inputs.js";
import { elements, sum } from "./numbers.js";
import { createPipelines } from "./pipelines.js";
import { together } from "./tasks.js";
import { runnableVariants, wideVariants } from "./variants.js";
import { uploadWeights } from "./weights.js";

/** @typedef {{ signal: AbortSignal, onProgress?: (progress: Progress) => void }} Call */

/** @param {Stage} stage @param {string} tensor @param {Float32Array} values */
export function checkFinite(stage, tensor, values) {
  if (values.every(Number.isFinite)) return;
  const culprit = stage.internal ? "model" : `model's ${stage.name}`;
  const message = `The ${culprit} gave a value that is not finite, so there is no result. Check its weights, or compile it with f32 precision.`;
  fail("not-finite", message, stage.internal ? {} : { stage: stage.name, tensor });
}

/** The bytes that differ most between the variants of a stage. @param {Plan} plan */
const bytesBesidePack = ({ buffers, derived = [] }) => sum(buffers) + sum(derived.map(({ bytes }) => bytes));

export class Stages {
  /** For the size last used. @type {Map<Stage, Executor>} */
  #loaded = new Map();
  /** Set once the stages have not fitted together. */
  #isCramped = false;
  #trials;
  /** The stages that have overflowed. */
  #wideStages;

  /**
   * Fails unless the device can run every stage.
   * @param {Gpu} gpu @param {Artifact} artifact @param {boolean} isCached
   * @param {{ trials: Trials, wideStages: Set<Stage> }} lessons
   */
  constructor(gpu, artifact, isCached, { trials, wideStages }) {
    this.gpu = gpu;
    this.artifact = artifact;
    this.isCached = isCached;
    this.#trials = trials;
    this.#wideStages = wideStages;
    for (const stage of artifact.index.stages) this.#runnable(stage, stage.sizes[0]);
  }

  /** @param {Stage} stage @param {StageSize} size */
  #runnable(stage, size) {
    const wide = this.#wideStages.has(stage) ? wideVariants(this.gpu, size) : [];
    return wide.length ? wide : runnableVariants(this.gpu, this.artifact.index, stage, size);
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
    return executor && this.#runnable(stage, size).includes(executor.variant) ? executor : undefined;
  }

  /** Loads some stages, for as long as they fit together, under one total of bytes. @param {Map<Stage, StageSize>} wanted @param {Call} call */
  async preload(wanted, call) {
    /** @type {Map<Stage, StageSize>} */
    const lacking = new Map();
    for (const [stage, size] of wanted) {
      // A device that cannot run one of the stages is refused before any shard is fetched.
      this.#runnable(stage, size);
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
   * When the device runs out of memory, the other stages go first, and then a leaner variant is tried. When its
   * driver rejects a variant with features, the next one is.
   * @param {Stage} stage @param {StageSize} size @param {Loading} loading @returns {Promise<Executor>}
   */
  async #fit(stage, size, loading) {
    const { signal } = loading;
    /** Those that are still to be tried. @type {Variant[] | undefined} */
    let variants;
    for (;;) {
      if (this.#isCramped) this.unload((other) => other !== stage);
      try {
        variants ??= await this.#trials.rank(this.gpu, this.#runnable(stage, size), signal);
        return await this.#load(stage, variants[0], loading);
      } catch (error) {
        // The reason of a signal is shared between calls, so it gets no stage.
        if (signal.aborted) throw error;
        if (error instanceof DiffcError) Object.assign(error, stageField(stage));
        if (error instanceof Rejection && variants?.[0].needs.features.length) variants = variants.slice(1);
        else if (!hasCode(error, "out-of-memory")) throw error;
        else if (this.#loaded.size > Number(this.#loaded.has(stage))) this.#isCramped = true;
        else variants = await this.#leanerThanFirst(variants ?? [], signal);
        if (variants?.length === 0) throw error;
      }
    }
  }

  /** @param {Variant[]} variants @param {AbortSignal} signal */
  async #leanerThanFirst(variants, signal) {
    const plans = await Promise.all(variants.map((variant) => this.artifact.plan(variant, signal)));
    const sizes = plans.map(bytesBesidePack);
    return variants.filter((_, index) => sizes[index] < sizes[0]);
  }

  /** @param {Stage} stage @param {Variant} variant @param {Loading} loading */
  async #load(stage, variant, loading) {
    const { gpu, artifact } = this;
    const plan = await artifact.plan(variant, loading.signal);
    // Another size's or variant's buffers are freed before this one's are made, and its weights serve again.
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

  /**
   * Does work that runs a stage. If that may have overflowed, it does it again in a variant that cannot.
   * @template T @param {Stage} stage @param {StageSize} size @param {Call} call @param {() => Promise<T>} work
   */
  async withoutOverflow(stage, size, call, work) {
    try {
      return await work();
    } catch (error) {
      const narrow = this.#loaded.get(stage)?.variant;
      const mayBeOverflow = hasCode(error, "not-finite") && narrow?.may_overflow;
      if (!mayBeOverflow || !wideVariants(this.gpu, size).length) throw error;
      this.#wideStages.add(stage);
      const { variant } = await this.executor(stage, size, call);
      console.warn(
        `diffc: The model's ${stage.name} gave a value that is not finite in the variant "${narrow.name}", which uses f16, so it runs again in "${variant.name}".`,
      );
      return work();
    }
  }

  /** Runs a stage once, or after an overflow twice. @param {Stage} stage @param {StageSize} size @param {Inputs} inputs @param {Call} call */
  run(stage, size, inputs, call) {
    return this.withoutOverflow(stage, size, call, () => this.#runOnce(stage, size, inputs, call));
  }

  /** @param {Stage} stage @param {StageSize} size @param {Inputs} inputs @param {Call} call */
  async #runOnce(stage, size, inputs, call) {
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

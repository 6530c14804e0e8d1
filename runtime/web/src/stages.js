// Loads a stage when it is needed: in the best variant that fits the budget of memory, once others have made room.

/** @import { Mix } from "./adapters.js" */
/** @import { Artifact } from "./artifact.js" */
/** @import { Budget, Choice } from "./budget.js" */
/** @import { Call } from "./call.js" */
/** @import { Stage, StageSize, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Inputs, Tensors } from "./inputs.js" */
/** @import { FindRoom } from "./trial.js" */
import { adaptWeights, chooseAdapters, hasMix } from "./adapters.js";
import { spellStage, stageField } from "./artifact.js";
import { admit, fittingVariant, memoryOf } from "./budget.js";
import { DiffcError, damaged, fail, hasCode, linked } from "./errors.js";
import { Executor, lackingDerived, neededWeights } from "./executor.js";
import { writeInputs } from "./inputs.js";
import { extrasIfAny, loadExtras } from "./lazy.js";
import { elements } from "./numbers.js";
import { completePipelines } from "./pipelines.js";
import { makeRoom, Resident } from "./residents.js";
import { writeTableRows } from "./tables.js";
import { together } from "./tasks.js";
import { runnableVariants, wideVariants } from "./variants.js";
import { uploadWeights } from "./weights.js";

/** What a model has learnt. It outlasts a device. @typedef {{ verdicts: Map<string, string[]>, wideStages: Set<Stage>, refused: Set<Variant> }} Lessons */

/** @param {Stage} stage @param {string} tensor @param {Float32Array} values */
export function checkFinite(stage, tensor, values) {
  if (values.every(Number.isFinite)) return;
  const message = `The ${spellStage(stage)} gave a value that is not finite, so there is no result. Check its weights, or compile it with f32 precision.`;
  fail("not-finite", message, stage.internal ? {} : { stage: stage.name, tensor });
}

export class Stages {
  /** @type {Map<Stage, Resident>} */
  #residents = new Map();
  /** Set once the device has run out of memory in spite of the budget. Each stage then runs alone. */
  #isCramped = false;
  /** The adapters of the call that is under way. @type {Mix} */
  mix = []; // For adapters.
  #budget;
  #lessons;

  /** Fails unless the device can run every stage. @param {Gpu} gpu @param {Artifact} artifact @param {Budget} budget @param {Lessons} lessons */
  constructor(gpu, artifact, budget, lessons) {
    this.gpu = gpu;
    this.artifact = artifact;
    this.#budget = budget;
    this.#lessons = lessons;
    for (const stage of artifact.index.stages) this.#runnable(stage, stage.sizes[0]);
  }

  /** @param {Stage} stage @param {StageSize} size */
  #runnable(stage, size) {
    const wide = this.#lessons.wideStages.has(stage) ? wideVariants(this.gpu, size) : [];
    const variants = wide.length ? wide : runnableVariants(this.gpu, this.artifact.index, stage, size);
    // Those that the driver has refused are tried again only if nothing else is left.
    const accepted = variants.filter((variant) => !this.#lessons.refused.has(variant));
    return accepted.length ? accepted : variants;
  }

  /** @param {Stage} stage */
  #resident(stage) {
    const resident = this.#residents.get(stage) ?? new Resident();
    this.#residents.set(stage, resident);
    return resident;
  }

  /** @param {Stage} stage */
  unload(stage) {
    this.#resident(stage).free();
    this.#residents.delete(stage);
  }

  /** Frees everything, and the device too unless it is an app's. */
  close() {
    for (const resident of this.#residents.values()) resident.free();
    this.gpu.close();
  }

  /** A stage at one size, if it is on the device already. @param {Stage} stage @param {StageSize} size */
  loaded(stage, size) {
    if (!hasMix(this.#resident(stage), stage, this.mix)) return undefined; // For adapters.
    const { executor } = this.#resident(stage);
    return executor && this.#runnable(stage, size).includes(executor.variant) ? executor : undefined;
  }

  /** The bytes that each stage is likely to take, and the least that it can. @param {Map<Stage, StageSize>} wanted @param {AbortSignal} signal */
  async survey(wanted, signal) {
    const needs = [];
    for (const [stage, size] of wanted) {
      const variants = this.#runnable(stage, size);
      const { bytes } = await fittingVariant(this.#budget, this.artifact, stage, variants, signal);
      const least = Math.min(
        ...variants.map(({ memory = bytes, streamed_memory = memory }) => streamed_memory),
      );
      needs.push({ stage, size, likely: bytes, least });
    }
    return needs;
  }

  /**
   * Loads some stages, for as long as they fit together. If one cannot run at all, no shard is fetched.
   * @param {Map<Stage, StageSize>} wanted @param {Call} call
   */
  async preload(wanted, call) {
    const needs = await this.survey(wanted, call.signal);
    for (const { stage, least } of needs.toSorted((a, b) => b.least - a.least))
      admit(this.#budget, stage, least);
    let room = this.#budget.bytes;
    const fitting = [];
    for (const need of needs) {
      room -= need.likely;
      if (room >= 0) fitting.push(need);
    }
    call.expect(fitting.map(({ stage }) => stage).filter((stage) => !this.#resident(stage).weights.size));
    for (const { stage, size } of fitting) {
      if (!this.#isCramped) await this.executor(stage, size, call);
    }
  }

  /** @param {Stage} stage @param {StageSize} size @param {Call} call */
  async executor(stage, size, call) {
    return this.loaded(stage, size) ?? this.#fit(stage, size, call);
  }

  /** Leaves this many bytes of the budget for a stage. @param {number} bytes @param {Stage} stage @param {Set<string>} needed Its weights that count towards those. */
  #makeRoom(bytes, stage, needed) {
    const own = this.#resident(stage);
    const room = this.#isCramped ? 0 : this.#budget.bytes - bytes;
    makeRoom([...this.#residents.values()], room, own, needed);
  }

  /**
   * If the device runs out of memory in spite of the budget, the other stages go first, and then a leaner variant is
   * tried. If its driver refuses a variant, the next one is.
   * @param {Stage} stage @param {StageSize} size @param {Call} call @returns {Promise<Executor>}
   */
  async #fit(stage, size, call) {
    const { signal } = call;
    const { artifact } = this;
    /** @param {number} bytes */
    const findRoom = (bytes) => {
      const fits = bytes <= this.#budget.bytes;
      if (fits) this.#makeRoom(bytes, stage, new Set());
      return fits;
    };
    /** Those that are still to be tried. @type {Variant[] | undefined} */
    let variants;
    for (;;) {
      /** @type {Choice | undefined} */
      let choice;
      try {
        variants ??= await this.#ranked(this.#runnable(stage, size), findRoom, signal);
        choice = await fittingVariant(this.#budget, artifact, stage, variants, signal);
        admit(this.#budget, stage, choice.bytes);
        return await this.#load(stage, choice, call);
      } catch (error) {
        // The reason of a signal is shared between calls, so it gets no stage.
        if (signal.aborted || !(error instanceof DiffcError)) throw error;
        Object.assign(error, stageField(stage));
        // An error that names a setting is the budget's own refusal.
        const isFull = hasCode(error, "out-of-memory") && !error.setting;
        if (isFull && this.#cramp(stage)) continue;
        if (!variants || !choice) throw error;

        const { variant: failed, bytes } = choice;
        // The driver may yet take another variant's shaders and calls.
        if (error.cause || hasCode(error, "unsupported-device")) {
          this.#lessons.refused.add(failed);
          variants = variants.filter((other) => other !== failed);
        } else if (isFull) {
          error.needed = bytes;
          const sizes = await Promise.all(variants.map((other) => memoryOf(artifact, stage, other, signal)));
          variants = variants.filter((_, index) => sizes[index] < bytes);
        } else {
          throw error;
        }
        if (!variants.length) throw error;
      }
    }
  }

  /** The variants to try, best first. @param {Variant[]} variants @param {FindRoom} findRoom @param {AbortSignal} signal */
  async #ranked(variants, findRoom, signal) {
    const { gpu, artifact } = this;
    if (!variants[0].trial || !variants[1]?.trial) return variants;
    const loaded = await extrasIfAny(artifact, signal);
    // Without the extras there is no trial, and only the plainest variant is known to work without one.
    if (!loaded) return variants.slice(variants.findLastIndex(({ trial }) => trial));
    return loaded.rankByTrials(artifact, gpu, variants, this.#lessons.verdicts, findRoom, signal);
  }

  /** Has each stage run alone from now on, and says whether that frees any memory for this one. @param {Stage} stage */
  #cramp(stage) {
    const wasCramped = this.#isCramped;
    this.#isCramped = true;
    return !wasCramped && [...this.#residents].some(([other, { bytes }]) => other !== stage && bytes);
  }

  /** Loads only what the stage lacks on the device. @param {Stage} stage @param {Choice} choice @param {Call} call */
  async #load(stage, { variant, bytes, spare }, call) {
    const { gpu, artifact } = this;
    let plan = await artifact.plan(variant, call.signal);
    const resident = this.#resident(stage);
    await chooseAdapters(gpu, artifact, stage, resident, this.mix, call); // For adapters.
    if (spare !== undefined) {
      plan = await (await loadExtras(artifact, call.signal)).streamedPlan(
        this,
        stage,
        resident,
        plan,
        spare,
        call,
      );
    }
    const { weights, pipelines } = resident;
    // The bound on its bytes holds only if a plan derives all its weights, in order, or none.
    if (lackingDerived(plan, resident).length) {
      resident.dropWeights((name) => plan.derived?.some(({ weight }) => weight === name));
    }
    const needed = neededWeights(plan, lackingDerived(plan, resident));
    this.#makeRoom(bytes, stage, needed);

    const wanted = new Set([...needed].filter((name) => !weights.has(name)));
    /** @param {AbortSignal} signal */
    const upload = async (signal) => {
      if (!wanted.size) return;
      call.expect([stage]);
      try {
        await uploadWeights(gpu, artifact, stage, wanted, weights, call, signal);
        await adaptWeights(resident, wanted, signal); // For adapters.
      } catch (error) {
        resident.dropWeights((name) => wanted.has(name));
        throw error;
      }
    };
    /** The weights serve the next variant too, so a refusal does not stop their upload. @type {unknown} */
    let refusal;
    /** @param {AbortSignal} signal */
    const compile = (signal) =>
      completePipelines(gpu, artifact, plan, pipelines, signal).catch((error) => {
        if (!hasCode(error, "unsupported-device")) throw error;
        refusal = error;
      });
    await together(call.signal, [upload, compile]);
    if (refusal) throw refusal;

    const executor = new Executor(gpu, variant, plan, resident);
    try {
      await executor.prepare(call.signal);
    } catch (error) {
      executor.free();
      throw error;
    }
    resident.executor = executor;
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
      const narrow = this.#resident(stage).executor?.variant;
      const mayBeOverflow = hasCode(error, "not-finite") && narrow?.may_overflow;
      if (!mayBeOverflow || !wideVariants(this.gpu, size).length) throw error;
      this.#lessons.wideStages.add(stage);
      const { variant } = await this.executor(stage, size, call);
      (await extrasIfAny(this.artifact, call.signal))?.warnOfOverflow(spellStage(stage), narrow, variant);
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
    const { artifact } = this;
    if (artifact.manifests[stage.name].tables) {
      await linked(writeTableRows, "tables")(artifact, stage, executor, inputs, call.signal);
    }
    writeInputs(executor, size, inputs);
    await this.gpu.queue.run([...executor.programs.setup, ...executor.programs.step], call.signal);
    /** @type {Tensors} */
    const outputs = new Map();
    for (const { name, shape } of size.outputs) {
      const data = await executor.read([executor.plan.outputs[name]], call.signal);
      if (data.length !== elements(shape)) damaged(executor.variant.plan, "gives an output the wrong size");
      checkFinite(stage, name, data);
      outputs.set(name, { shape, data });
    }
    return outputs;
  }
}

// An artifact on a device: the runtime's entry point.
//
// `load` opens the artifact's index and a device. A model then queues its calls, and hands each the stages that
// are on that device:
//
//     const model = await load("./");
//     const picture = await model.generate({ seed: 7 });

/** @import * as api from "../diffc.js" */
/** @import { Stage, StageSize } from "./format.js" */
/** @import { Call } from "./stages.js" */
import { Artifact } from "./artifact.js";
import { DiffcError } from "./errors.js";
import { checkPlatform, Gpu } from "./gpu.js";
import { matchInputs } from "./inputs.js";
import { checkLinked, paint } from "./paint.js";
import { defaultRequest, nearestSizes, pictureSizes, stagesToRun } from "./recipe.js";
import { Stages } from "./stages.js";
import { until } from "./tasks.js";
import { Trials } from "./trial.js";

/** @type {typeof api.load} */
export async function load(url, options = {}) {
  checkPlatform();
  const artifact = await Artifact.open(url, options.signal ?? new AbortController().signal);
  const wanted = stagesToLoad(artifact, options.stages);
  const model = new Model(artifact, options);
  try {
    await Model.preload(model, wanted, options);
  } catch (error) {
    model.dispose();
    throw error;
  }
  return model;
}

/** The named stages, or else those of the default request, or else all. @param {Artifact} artifact @param {string[]} [names] */
function stagesToLoad(artifact, names) {
  const { recipe, stages } = artifact.index;
  const request = recipe && defaultRequest(recipe);
  const [picture] = recipe ? pictureSizes(recipe) : [];
  if (request && recipe.sampling && !names) {
    checkLinked(request);
    return stagesToRun(artifact, request, picture);
  }
  /** @type {Map<Stage, StageSize>} */
  const wanted = new Map();
  for (const stage of names?.map((name) => artifact.stage(name)) ?? stages) {
    const sizes = request ? nearestSizes(stage, picture, request.isGuided) : stage.sizes;
    wanted.set(stage, sizes[0]);
  }
  return wanted;
}

/** What a model offers, apart from its adapter. @param {Artifact} artifact @returns {Omit<api.Info, "adapter">} */
function describe(artifact) {
  const { architecture, recipe } = artifact.index;
  const { controls = {}, sampling } = recipe ?? {};
  const sizes = recipe ? pictureSizes(recipe) : [];

  /** @type {Record<string, number>} */
  const stages = {};
  for (const stage of artifact.publicStages) stages[stage.name] = artifact.shardBytes([stage]);

  const download = { picture: 0, edit: 0 };
  if (recipe) {
    const plain = stagesToRun(artifact, defaultRequest(recipe), sizes[0]);
    const edit = stagesToRun(artifact, defaultRequest(recipe, "image"), sizes[0]);
    download.picture = artifact.shardBytes(plain.keys());
    download.edit = artifact.shardBytes([...edit.keys()].filter((stage) => !plain.has(stage)));
  }

  const samplers = [];
  if (sampling?.process.kind === "flow") {
    samplers.push("euler");
  } else if (sampling) {
    for (const [name, offer] of Object.entries(sampling.process.samplers)) {
      // An offer that is text is a refusal.
      if (typeof offer === "string") continue;
      if (name === sampling.default_sampler) samplers.unshift(name);
      else samplers.push(name);
    }
  }

  return {
    architecture,
    stages,
    download,
    sizes,
    samplers,
    steps: sampling?.default_steps ?? 0,
    guidance: controls.guidance?.default,
    edits: !!controls.image && !!controls.mask,
    needsImage: !!controls.image?.required,
    needsMask: !!controls.mask?.required,
  };
}

/** @implements {api.Model} */
class Model {
  #artifact;
  #options;
  /** What is learnt of the variants outlasts a device. */
  #lessons;
  /** @type {Stages | undefined} */
  #stages;
  #disposal = new AbortController();
  /** The end of the last call. @type {Promise<unknown>} */
  #queue = Promise.resolve();

  /** @param {Artifact} artifact @param {api.LoadOptions} options */
  constructor(artifact, options) {
    this.#artifact = artifact;
    this.#options = options;
    this.#lessons = { trials: new Trials(artifact, options.cache ?? true), wideStages: new Set() };
  }

  /** @param {Model} model @param {Map<Stage, StageSize>} wanted @param {api.Control} control */
  static preload(model, wanted, control) {
    return model.#call(control, (stages, call) => stages.preload(wanted, call));
  }

  get info() {
    return { ...describe(this.#artifact), adapter: this.#stages?.gpu.description ?? "" };
  }

  /**
   * Runs work after every earlier call, on a device that is alive.
   * @template T @param {api.Control} control @param {(stages: Stages, call: Call) => Promise<T>} work
   */
  #call({ signal, onProgress = this.#options.onProgress }, work) {
    const cancel = AbortSignal.any([this.#disposal.signal, ...(signal ? [signal] : [])]);
    const result = this.#queue.then(async () => {
      cancel.throwIfAborted();
      if (!this.#stages || this.#stages.gpu.signal.aborted) this.#stages = await this.#open();
      return work(this.#stages, { signal: AbortSignal.any([cancel, this.#stages.gpu.signal]), onProgress });
    });
    this.#queue = result.catch(() => {});
    return until(result, cancel);
  }

  async #open() {
    this.#stages?.gpu.device.destroy();
    const gpu = await Gpu.open(this.#options.variant);
    try {
      this.#disposal.signal.throwIfAborted();
      return new Stages(gpu, this.#artifact, this.#options.cache ?? true, this.#lessons);
    } catch (error) {
      gpu.device.destroy();
      throw error;
    }
  }

  /** @param {api.Settings} settings */
  generate(settings = {}) {
    const copy = { ...settings };
    return this.#call(copy, (stages, call) => paint(stages, copy, call));
  }

  /** @param {string} name @param {Record<string, api.Input>} given @param {api.Control} control */
  async run(name, given, control = {}) {
    const stage = this.#artifact.stage(name);
    const { size, inputs } = matchInputs(stage, given);
    const tensors = await this.#call(control, (stages, call) => stages.run(stage, size, inputs, call));
    /** @type {Record<string, Float32Array>} */
    const outputs = {};
    for (const [port, { data }] of tensors) outputs[port] = data;
    return outputs;
  }

  /** @param {string} name */
  async unload(name) {
    const stage = this.#artifact.stage(name);
    return this.#call({}, async (stages) => stages.unload((other) => other === stage));
  }

  dispose() {
    this.#disposal.abort(new DiffcError("disposed", "The model has been disposed of. Load it again."));
    this.#stages?.gpu.device.destroy();
  }
}

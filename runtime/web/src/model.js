// An artifact on a device: the runtime's entry point.
//
// `load` opens the artifact's index and a device. A model then queues its calls, and hands each the stages that
// are on that device:
//
//     const model = await load("./");
//     const picture = await model.generate({ seed: 7 });

/** @import * as api from "../diffc.js" */
/** @import { Stage, StageSize } from "./format.js" */
import { adapterBytes, copyOfMix } from "./adapters.js";
import { Artifact } from "./artifact.js";
import { chooseBudget } from "./budget.js";
import { Call } from "./call.js";
import { DiffcError } from "./errors.js";
import { checkPlatform, Gpu } from "./gpu.js";
import { hintBytes } from "./hints.js";
import { matchInputs } from "./inputs.js";
import { extrasIfAny, loadExtras } from "./lazy.js";
import { LOAD_OPTIONS, SETTINGS } from "./names.js";
import { sum } from "./numbers.js";
import { checkLinked, planPicture } from "./paint.js";
import { SUBMISSION_MS } from "./queue.js";
import { choosePictureSize, nearestSizes, pictureSizes, plannedRequest, stagesToRun } from "./recipe.js";
import { Stages } from "./stages.js";
import { until } from "./tasks.js";

/** Each loss of the device divides the time of a submission by this, in case a watchdog was the cause. */
const SHRINKING = 4;

/** @type {typeof api.load} */
export async function load(url, options = {}) {
  checkPlatform();
  const artifact = await Artifact.open(url, options, options.signal ?? new AbortController().signal);
  const { recipe } = artifact.index;
  if (recipe?.sampling && !options.stages) checkLinked(plannedRequest(recipe));
  const preparations = [options.prepare ?? {}].flat();
  const wanted = preparations.map((preparation) => stagesToLoad(artifact, preparation, options.stages));
  const model = new Model(artifact, options);
  try {
    await Model.preload(model, wanted, options);
  } catch (error) {
    model.dispose();
    throw error;
  }
  return model;
}

/** The named stages, or else those of a picture, or else all. @param {Artifact} artifact @param {api.Preparation} preparation @param {string[]} [names] */
function stagesToLoad(artifact, preparation, names) {
  const { recipe, stages } = artifact.index;
  const request = recipe && plannedRequest(recipe, preparation);
  const picture = recipe && choosePictureSize(recipe, preparation.size);
  if (request && picture && recipe.sampling && !names) return stagesToRun(artifact, request, picture);
  /** @type {Map<Stage, StageSize>} */
  const wanted = new Map();
  for (const stage of names?.map((name) => artifact.stage(name)) ?? stages) {
    const sizes = request && picture ? nearestSizes(stage, picture, request.isGuided) : stage.sizes;
    wanted.set(stage, sizes[0]);
  }
  return wanted;
}

/** What a model offers, whatever its device. @param {Artifact} artifact @returns {Omit<api.Info, "adapter" | "memory">} */
function describe(artifact) {
  const { architecture, recipe } = artifact.index;
  const { controls = {}, sampling } = recipe ?? {};
  const sizes = recipe ? pictureSizes(recipe) : [];

  /** @type {Record<string, number>} */
  const stages = {};
  for (const stage of artifact.publicStages) stages[stage.name] = artifact.shardBytes([stage]);

  const download = { picture: 0, edit: 0 };
  if (recipe) {
    const plain = stagesToRun(artifact, plannedRequest(recipe), sizes[0]);
    const edit = stagesToRun(artifact, plannedRequest(recipe, { image: true }), sizes[0]);
    download.picture = artifact.shardBytes(plain.keys());
    download.picture -= hintBytes(artifact); // For hints.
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

  /** @type {Partial<api.Info>} */
  const addOns = {};
  if (controls.adapters) addOns.adapters = adapterBytes(artifact); // For adapters.
  const count = controls.control?.count; // For hints.
  if (count) addOns.controlNets = { count, bytes: hintBytes(artifact) }; // For hints.
  if (controls.hires) addOns.hires = true; // For a second pass.
  if (recipe?.tiles) addOns.upscale = recipe.tiles.scale; // For tiles.

  return {
    ...addOns,
    architecture,
    stages,
    download,
    sizes,
    samplers,
    steps: sampling?.default_steps ?? 0,
    guidance: /** @type {number | undefined} */ (controls.guidance?.default),
    prompt: /** @type {string | undefined} */ (controls.prompt?.default),
    negative: /** @type {string | undefined} */ (controls.negative?.default),
    promptSyntax: recipe?.prompt_syntax,
    references: controls.reference?.most ?? 0,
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
  #submissionMs = SUBMISSION_MS;
  #budget;
  #memory = { picture: 0, least: 0, budget: 0 };
  /** @type {Stages | undefined} */
  #stages;
  #disposal = new AbortController();
  /** The end of the last call. @type {Promise<unknown>} */
  #queue = Promise.resolve();

  /** @param {Artifact} artifact @param {api.LoadOptions} options */
  constructor(artifact, options) {
    this.#artifact = artifact;
    this.#options = options;
    this.#budget = chooseBudget(options.maxMemory);
    this.#lessons = { verdicts: new Map(), wideStages: new Set(), refused: new Set() };
  }

  /** @param {Model} model @param {Map<Stage, StageSize>[]} wanted @param {api.Control} control */
  static preload(model, wanted, control) {
    return model.#call(control, LOAD_OPTIONS, async (stages, call) => {
      const needs = await stages.survey(stagesToLoad(model.#artifact, {}), call.signal);
      model.#memory = {
        picture: sum(needs.map(({ likely }) => likely)),
        least: Math.max(0, ...needs.map(({ least }) => least)),
        budget: model.#budget.bytes,
      };
      // A stage has buffers for one size at a time, so the first goes last.
      for (const sizes of wanted.toReversed()) await stages.preload(sizes, call);
      await stages.gpu.queue.timeWaits(call.signal);
    });
  }

  get info() {
    const adapter = this.#stages?.gpu.description ?? "";
    return { ...describe(this.#artifact), adapter, memory: { ...this.#memory } };
  }

  /**
   * Runs work after every earlier call, on a device that is alive.
   * @template T @param {api.Control} control @param {string[]} names What else the call's settings may hold.
   * @param {(stages: Stages, call: Call) => Promise<T>} work
   */
  #call(control, names, work) {
    const { signal, onProgress = this.#options.onProgress } = control;
    const known = [...names, "onProgress", "signal"];
    const cancel = AbortSignal.any([this.#disposal.signal, ...(signal ? [signal] : [])]);
    const result = this.#queue.then(async () => {
      cancel.throwIfAborted();
      if (!this.#stages || this.#stages.gpu.signal.aborted) this.#stages = await this.#open();
      this.#stages.mix = []; // For adapters.
      const ended = AbortSignal.any([cancel, this.#stages.gpu.signal]);
      if (Object.keys(control).some((name) => !known.includes(name))) {
        (await extrasIfAny(this.#artifact, ended))?.warnOfUnknown(control, known);
      }
      return work(this.#stages, new Call(this.#artifact, ended, onProgress));
    });
    this.#queue = result.catch(() => {});
    return until(result, cancel);
  }

  async #open() {
    if (this.#stages) this.#submissionMs /= SHRINKING;
    this.#stages?.close();
    const gpu = await Gpu.open(this.#options, this.#submissionMs);
    try {
      this.#disposal.signal.throwIfAborted();
      return new Stages(gpu, this.#artifact, this.#budget, this.#lessons);
    } catch (error) {
      gpu.close();
      throw error;
    }
  }

  /** @param {api.Settings} settings */
  generate(settings = {}) {
    const reference = [settings.references ?? settings.reference ?? []].flat();
    const copy = { ...settings, reference: reference.length ? reference : undefined };
    // The call may wait for its turn, and a caller may change one object of weights from call to call.
    copy.adapters = copyOfMix(copy.adapters); // For adapters.
    return this.#call(copy, SETTINGS, async (stages, call) => (await planPicture(stages, copy, call))());
  }

  /** @param {api.Settings} [settings] */
  async generateTexture(settings) {
    const { paintTexture } = await loadExtras(this.#artifact, this.#disposal.signal);
    return paintTexture(this.#options.device, () => this.generate(settings));
  }

  /** @param {string} name @param {Record<string, api.Input>} given @param {api.Control} control */
  async run(name, given, control = {}) {
    const stage = this.#artifact.stage(name);
    const { size, inputs } = matchInputs(stage, given);
    const tensors = await this.#call(control, [], (stages, call) => stages.run(stage, size, inputs, call));
    /** @type {Record<string, Float32Array>} */
    const outputs = {};
    for (const [port, { data }] of tensors) outputs[port] = data;
    return outputs;
  }

  /** @param {string} name */
  async unload(name) {
    const stage = this.#artifact.stage(name);
    return this.#call({}, [], async (stages) => stages.unload(stage));
  }

  dispose() {
    this.#disposal.abort(new DiffcError("disposed", "The model has been disposed of. Load it again."));
    this.#stages?.close();
  }
}

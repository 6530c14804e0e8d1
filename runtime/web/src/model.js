// An artifact on a device: the runtime's entry point.

/** @import * as api from "../diffc.js" */
/** @import { Call } from "./stages.js" */
import { Artifact, spellSize } from "./artifact.js";
import { DiffcError } from "./errors.js";
import { checkPlatform, Gpu } from "./gpu.js";
import { matchInputs } from "./inputs.js";
import { paint, paintingStages, sizeFor } from "./paint.js";
import { Stages, shardBytes } from "./stages.js";
import { until } from "./tasks.js";

/** @type {typeof api.load} */
export async function load(url, options = {}) {
  checkPlatform();
  const artifact = await Artifact.open(url, options.signal ?? new AbortController().signal);
  const { sampling, stages } = artifact.index;
  const names =
    options.stages ??
    (sampling ? paintingStages(artifact, !!sampling.latents?.inpaints) : stages.map(({ name }) => name));
  const model = new Model(artifact, options);
  try {
    await Model.preload(model, names, options);
  } catch (error) {
    model.dispose();
    throw error;
  }
  return model;
}

/** @implements {api.Model} */
class Model {
  #artifact;
  #options;
  /** @type {Stages | undefined} */
  #stages;
  #disposal = new AbortController();
  /** The end of the last call. @type {Promise<unknown>} */
  #queue = Promise.resolve();

  /** @param {Artifact} artifact @param {api.LoadOptions} options */
  constructor(artifact, options) {
    this.#artifact = artifact;
    this.#options = options;
  }

  /** @param {Model} model @param {string[]} names @param {api.Control} control */
  static preload(model, names, control) {
    const guidance = model.#artifact.index.sampling?.text?.default_guidance;
    return model.#call(control, (stages, call) =>
      stages.preload(
        names.map((name) => [name, sizeFor(stages.artifact, name, undefined, guidance)]),
        call,
      ),
    );
  }

  get info() {
    const { architecture, stages, sampling } = this.#artifact.index;
    const pictures = new Map(
      sampling
        ? this.#artifact.stage("unet").sizes.map((size) => [spellSize(size), size.picture ?? [0, 0]])
        : [],
    );
    const samplers = Object.entries(sampling?.samplers ?? {}).flatMap(([name, schedule]) =>
      typeof schedule === "string" ? [] : name,
    );
    return {
      architecture,
      adapter: this.#stages?.gpu.description ?? "",
      stages: Object.fromEntries(stages.map(({ name }) => [name, shardBytes(this.#artifact, name)])),
      sizes: [...pictures.values()].map(([width, height]) => ({ width, height })),
      samplers: samplers.sort(
        (a, b) => Number(b === sampling?.default_sampler) - Number(a === sampling?.default_sampler),
      ),
      steps: sampling?.default_steps ?? 0,
      guidance: sampling?.text?.default_guidance,
      edits: !!sampling?.latents && stages.some(({ name }) => name === "vae_encoder"),
      needsMask: !!sampling?.latents?.inpaints,
    };
  }

  /**
   * Runs work after every earlier call, on a device that is alive.
   * @template T @param {api.Control} control @param {(stages: Stages, call: Call) => Promise<T>} work
   */
  #call({ signal, onProgress = this.#options.onProgress }, work) {
    const own = AbortSignal.any([this.#disposal.signal, ...(signal ? [signal] : [])]);
    const result = this.#queue.then(async () => {
      own.throwIfAborted();
      if (!this.#stages || this.#stages.gpu.signal.aborted) this.#stages = await this.#open();
      return work(this.#stages, { signal: AbortSignal.any([own, this.#stages.gpu.signal]), onProgress });
    });
    this.#queue = result.catch(() => {});
    return until(result, own);
  }

  async #open() {
    this.#stages?.gpu.device.destroy();
    const gpu = await Gpu.open(this.#options.variant);
    try {
      this.#disposal.signal.throwIfAborted();
      return new Stages(gpu, this.#artifact, this.#options.cache ?? true);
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

  /** @param {string} stage @param {Record<string, api.Input>} inputs @param {api.Control} control */
  async run(stage, inputs, control = {}) {
    const { size, tensors } = matchInputs(this.#artifact.stage(stage), inputs);
    return this.#call(control, (stages, call) => stages.run(stage, size, tensors, call));
  }

  /** @param {string} stage */
  async unload(stage) {
    this.#artifact.stage(stage);
    return this.#call({}, async (stages) => stages.unload((name) => name === stage));
  }

  dispose() {
    this.#disposal.abort(new DiffcError("disposed", "The model has been disposed of. Load it again."));
    this.#stages?.gpu.device.destroy();
  }
}

// The interpreter of recipes: from settings to a picture.
//
// A recipe is a list of actions on named tensors, which are called values. `recipe.js` picks the actions that a
// request runs, and this module carries them out in order. For example, this action takes the value `a`, runs a
// stage on it, and stores one of the stage's outputs as `b`:
//
//     { "do": "run", "stage": "net", "inputs": { "x": "a" }, "outputs": { "y": "b" } }
//
// An artifact's diffc.js lacks the modules that its own recipe does not use. The names that they export are
// then undefined, which `checkLinked` looks for.

/** @import { Settings, Size } from "../diffc.js" */
/** @import { Action, PortOf, Run, Sample, Stage, StageSize, Tokenize } from "./format.js" */
/** @import { Artifact } from "./artifact.js" */
/** @import { Hint } from "./hints.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Request } from "./recipe.js" */
/** @import { Call } from "./call.js" */
/** @import { Stages } from "./stages.js" */
/** @import { Table } from "./table/coefficients.js" */
/** @import { Tensor } from "./tensors.js" */
import { readMix } from "./adapters.js";
import { damagedRecipe, linked, refuse } from "./errors.js";
import { hintTensors, readHints } from "./hints.js";
import { inputWithBadIds, misfit } from "./inputs.js";
import { extrasIfAny, loadExtras } from "./lazy.js";
import { Noise } from "./noise.js";
import { decodePicture, flattenMask, maskTensor, pictureTensor, toPixels } from "./picture-input.js";
import { tokenizeAll } from "./prompts.js";
import { choosePictureSize, nearestSizes, readRequest, stagesToRun } from "./recipe.js";
import { readReferences } from "./references.js";
import { checkSteps, denoise, firstState } from "./sampling.js";
import { buildFlowTable } from "./table/flow.js";
import { buildTable, USUAL_SAMPLERS } from "./table/table.js";
import { affine, chain, join, slice, toImageData, zeros } from "./tensors.js";
import { paintTiles } from "./tiles.js";

/** A run from pure noise that starts below this share of the training timesteps gets a warning. */
const LATE_START = 0.9;

/** Fails if a request needs a module that was left out of this diffc.js. @param {Request} request */
export function checkLinked({ recipe, actions, given }) {
  for (const action of actions) {
    if (action.do === "tokenize") linked(tokenizeAll, "a tokenizer");
    if (action.do === "noise") linked(Noise, "samplers");
  }
  if (given.has("image") || given.has("mask")) linked(decodePicture, "picture input");
  if (given.has("control")) linked(readHints, "ControlNets");
  if (given.has("adapters")) linked(readMix, "adapters");
  if (recipe.sampling?.process.kind === "flow") linked(buildFlowTable, "the sampler of flow models");
  else if (recipe.sampling) linked(buildTable, "the samplers of diffusion models");
}

/** The sampler's table, for a recipe that samples. @param {Artifact} artifact @param {Request} request @param {Settings} settings @param {Size} picture @param {AbortSignal} signal */
async function tableFor(artifact, { recipe: { sampling }, numbers, given }, settings, picture, signal) {
  if (!sampling) return undefined;
  const { process } = sampling;
  const { sampler, count, skipped } = checkSteps(sampling, settings, numbers.get("strength") ?? 1);
  if (process.kind === "flow") return buildFlowTable(process, count, skipped, picture); // For flows.
  const offer = process.samplers[sampler];
  if (typeof offer === "string") refuse(offer, { setting: "sampler" });
  const schedule =
    offer.inpaints_without_prk && given.has("mask") ? { ...offer, skip_prk_steps: true } : offer;
  const isUsual =
    USUAL_SAMPLERS[sampler] && schedule.sigmas !== "beta" && !settings.spacing && !settings.sigmas;
  const table = isUsual
    ? buildTable(process, schedule, sampler, count, skipped)
    : (await loadExtras(artifact, signal)).buildAnyTable(
        process,
        schedule,
        sampler,
        count,
        skipped,
        settings,
      );
  const [{ timestep }] = table.steps;
  if (!skipped && timestep < LATE_START * process.alphas_cumprod.length) {
    (await extrasIfAny(artifact, signal))?.warnOfLateStart(settings, timestep);
  }
  return table;
}

/**
 * Checks the settings, before any stage is loaded. It gives the function that paints with them.
 * @param {Stages} stages @param {Settings} settings @param {Call} call @returns {Promise<() => Promise<ImageData>>}
 */
export async function planPicture(stages, settings, call) {
  const { artifact } = stages;
  const { recipe, cannot_paint = "it has no recipe" } = artifact.index;
  if (!recipe) refuse(`This model cannot paint: ${cannot_paint}.`);

  const request = readRequest(recipe, settings);
  checkLinked(request);
  stages.mix = readMix(recipe, request.given.get("adapters")); // For adapters.
  if (settings.hires) {
    const { paintTwice } = await loadExtras(artifact, call.signal);
    return () => linked(paintTwice, "hires")(request, settings, (pass) => planPicture(stages, pass, call));
  }
  const { seed = 0 } = settings;
  if (typeof seed === "bigint" ? seed < 0 : !Number.isSafeInteger(seed) || seed < 0) {
    refuse(`The seed is ${seed}. It must be a whole number, from 0 up.`, { setting: "seed" });
  }
  const sources = new Map();
  for (const name of ["image", "mask"]) {
    if (request.given.has(name)) sources.set(name, await decodePicture(request.given.get(name), name));
  }
  let sized = sources.get("image");
  const { tiles } = recipe; // For tiles.
  if (tiles) return () => paintTiles(stages, tiles, sized, settings, call); // For tiles.
  const hints = await readHints(request); // For hints.
  sized ??= hints.find((hint) => hint.picture)?.picture; // For hints.
  const hasReferences = request.given.has("reference"); // For flows.
  const references = hasReferences ? await linked(readReferences, "picture input")(request) : []; // For flows.
  sized ??= references[0]; // For flows.
  const picture = choosePictureSize(recipe, settings.size, sized);
  const table = await tableFor(artifact, request, settings, picture, call.signal);
  const job = new Job(stages, call, request, picture, settings, table);
  job.references = references; // For flows.
  job.hints = hints; // For hints.
  return () => paintJob(job, sources);
}

/** It errs towards yes, since the extras make the exact tests. @param {Job} job */
function mayNeedWarning(job) {
  const { given, isGuided } = job.request;
  const { negative, guidance = 0 } = job.settings;
  if (job.hints.length) return true; // For hints.
  if ([...job.ids.values()].some(({ isCut }) => isCut)) return true; // For flows.
  return (
    (!isGuided && (negative || guidance > 1)) ||
    /[([<]|BREAK|AND/.test(`${given.get("prompt")}${given.get("negative")}`)
  );
}

/** @param {Job} job @param {Map<string, ImageData | ImageBitmap>} sources The request's picture and mask. */
async function paintJob(job, sources) {
  const { stages, call, request, picture } = job;
  const { artifact } = stages;
  for (const [name, source] of sources) {
    const pixels = await toPixels(source, picture);
    job.pixels.set(name, name === "mask" ? flattenMask(pixels) : pixels);
  }
  job.hinted = await hintTensors(job.hints, picture); // For hints.
  if (tokenizeAll) job.ids = await tokenizeAll(artifact, request, call.signal);
  if (mayNeedWarning(job)) (await extrasIfAny(artifact, call.signal))?.warnOfSettings(job);

  await stages.preload(stagesToRun(artifact, request, picture), call);
  await stages.gpu.queue.timeWaits(call.signal);
  for (const action of request.actions) {
    if (action.do === "run") await job.run(action);
    else if (action.do === "sample") job.values.set(action.into, await job.sample(action));
    else job.values.set(action.into, job.compute(action));
  }

  const { shape, data } = job.value(request.recipe.picture);
  if (shape.length !== 4 || shape[0] !== 1) damagedRecipe("does not give a picture");
  return toImageData(data, { width: shape[3], height: shape[2] });
}

/** One picture in the making. */
export class Job {
  /** @type {Tensor[]} */
  references = []; // For flows.
  /** @type {Hint[]} */
  hints = []; // For hints.
  /** Their pictures. @type {Tensor[]} */
  hinted = []; // For hints.
  /** @type {Map<string, Tensor>} */
  values = new Map();
  /** The RGBA bytes of each picture and mask, at the size being painted. @type {Map<string, Uint8ClampedArray>} */
  pixels = new Map();
  /** The result of each action that tokenizes. @type {Map<Tokenize, Tensor>} */
  ids = new Map();
  /** @type {Noise | undefined} */
  #noise;
  #table;

  /** @param {Stages} stages @param {Call} call @param {Request} request @param {Size} picture @param {Settings} settings @param {Table} [table] */
  constructor(stages, call, request, picture, settings, table) {
    this.stages = stages;
    this.call = call;
    this.request = request;
    this.picture = picture;
    this.settings = settings;
    this.#table = table;
  }

  get table() {
    return this.#table ?? damagedRecipe("samples, but does not say how");
  }

  /** The next standard normal values of the seed. @param {number} count */
  draw(count) {
    this.#noise ??= new Noise(this.settings.seed ?? 0);
    return this.#noise.draw(count);
  }

  /** @param {string} name */
  value(name) {
    return this.values.get(name) ?? damagedRecipe(`reads the unknown value "${name}"`);
  }

  /** @param {string} control */
  #pixelsOf(control) {
    return this.pixels.get(control) ?? damagedRecipe(`reads "${control}", which is not a given picture`);
  }

  /** The value of an action that the host computes. @param {Exclude<Action, Run | Sample>} action @returns {Tensor} */
  compute(action) {
    switch (action.do) {
      case "reference": // For flows.
        return this.references[action.index]; // For flows.
      case "hint": // For hints.
        return this.hinted[action.index] ?? damagedRecipe("reads a hint that is not given"); // For hints.
      case "tokenize":
        return /** @type {Tensor} */ (this.ids.get(action));
      case "weigh": {
        const states = this.value(action.of);
        return this.value(action.ids).weigh?.(states, this.values.get(action.empty)) ?? states;
      }
      case "number": {
        const number = this.request.numbers.get(action.control);
        if (number === undefined) damagedRecipe(`reads "${action.control}", which has no number`);
        return { shape: [1], data: Float32Array.of(number) };
      }
      case "pixels": {
        const rgba = this.#pixelsOf(action.control);
        const mask = action.hidden_by ? this.#pixelsOf(action.hidden_by) : undefined;
        const { channels = 0 } = this.request.recipe.controls[action.control];
        return pictureTensor(rgba, channels, this.picture, mask);
      }
      case "mask": {
        const mask = this.#pixelsOf(action.control);
        return maskTensor(mask, this.picture, this.#shapeOf(action.like));
      }
      case "noise": {
        const { shape, data } = zeros(this.#shapeOf(action.like));
        return { shape, data: this.draw(data.length) };
      }
      case "zeros":
        return zeros(this.value(action.like).shape);
      case "join": {
        const parts = action.parts.map((name) => this.value(name));
        return join(parts, action.axis);
      }
      case "slice":
        return slice(this.value(action.of), action.axis, action.start, action.length);
      case "chain":
        return chain(this.value(action.of));
      case "affine":
        return affine(this.value(action.of), action.divisor, action.shift);
      case "start": {
        const { table } = this;
        const original = action.original ? this.value(action.original) : undefined;
        return firstState(table, this.value(action.noise), original);
      }
      default:
        return damagedRecipe("has an unknown action");
    }
  }

  /** A stage at exactly the size being painted. @param {string} name @param {boolean} isGuided */
  #atPictureSize(name, isGuided) {
    const stage = this.stages.artifact.recipeStage(name);
    const spelled = `${this.picture.width},${this.picture.height}`;
    for (const size of stage.sizes) {
      if (!!size.guided === isGuided && `${size.picture ?? spelled}` === spelled) return { stage, size };
    }
    return damagedRecipe("needs a size that a stage lacks");
  }

  /** @param {PortOf} like */
  #shapeOf({ stage, port }) {
    const { size } = this.#atPictureSize(stage, false);
    const found = [...size.outputs, ...size.inputs].find(({ name }) => name === port);
    return found?.shape ?? damagedRecipe(`names the unknown port "${port}"`);
  }

  /** The value that each port is given. @param {Record<string, string>} names */
  #inputs(names) {
    /** @type {Tensors} */
    const inputs = new Map();
    for (const [port, name] of Object.entries(names)) inputs.set(port, this.value(name));
    return inputs;
  }

  /** The nearest size that takes some inputs, if any does. @param {Stage} stage @param {Tensors} given */
  #sizeFor(stage, given) {
    const sizes = nearestSizes(stage, this.picture, this.request.isGuided);
    return sizes.find((size) => !misfit(size, withPresets(size, given))) ?? sizes[0];
  }

  /** @param {Run} action */
  async run(action) {
    const stage = this.stages.artifact.recipeStage(action.stage);
    const whole = this.#inputs(action.inputs);
    const results = [];
    for (const given of action.each_row ? splitRows(whole) : [whole]) {
      const size = this.#sizeFor(stage, given);
      results.push(await this.stages.run(stage, size, checkedInputs(size, given), this.call));
    }
    for (const [port, name] of Object.entries(action.outputs)) {
      const rows = results.map(
        (outputs) => outputs.get(port) ?? damagedRecipe(`names the unknown port "${port}"`),
      );
      this.values.set(name, action.each_row ? join(rows, 0) : rows[0]);
    }
  }

  /** @param {Sample} action */
  sample(action) {
    const { table } = this;
    const { stage, size: first } = this.#atPictureSize(action.stage, this.request.isGuided);
    const given = this.#inputs(action.inputs);
    // The sampling loop fills these two ports.
    for (const { name, shape } of first.inputs) {
      if (name === action.ports.state || name === action.ports.time) given.set(name, zeros(shape));
    }
    const size = this.#sizeFor(stage, given);
    const inputs = checkedInputs(size, given);
    const firstNoise = this.#noise;
    return this.stages.withoutOverflow(stage, size, this.call, () => {
      this.#noise = firstNoise?.copy();
      return denoise(this, action, table, stage, size, inputs);
    });
  }
}

/** The inputs of one run for each index of their axis 0. @param {Tensors} inputs */
function splitRows(inputs) {
  const [first] = inputs.values();
  const count = first?.shape[0] ?? damagedRecipe("runs a stage on no rows");
  const runs = [];
  for (let row = 0; row < count; row++) {
    /** @type {Tensors} */
    const run = new Map();
    for (const [port, tensor] of inputs) {
      if (tensor.shape[0] !== count) damagedRecipe("runs a stage on uneven rows");
      run.set(port, slice(tensor, 0, row, 1));
    }
    runs.push(run);
  }
  return runs;
}

/** @param {StageSize} size @param {Tensors} given */
function withPresets(size, given) {
  const inputs = new Map(given);
  for (const { name, shape, preset } of size.inputs) {
    if (preset && !inputs.has(name)) inputs.set(name, { shape, data: Float32Array.from(preset) });
  }
  return inputs;
}

/** The given inputs and the presets, which must fit the size. @param {StageSize} size @param {Tensors} given */
function checkedInputs(size, given) {
  const inputs = withPresets(size, given);
  const tensor = misfit(size, inputs) ?? inputWithBadIds(size, inputs)?.name;
  if (tensor) damagedRecipe(`does not fit the input "${tensor}"`, { tensor });
  return inputs;
}

// Reads a recipe: whether it is whole, which requests it takes, and which of its actions and stages they run.
// Nothing here needs a device. docs/artifact.md specifies recipes.

/** @import { Artifact } from "./artifact.js" */
/** @import { Preparation, Settings, Size } from "../diffc.js" */
/** @import { Action, Recipe, Stage, StageSize } from "./format.js" */
import { damagedRecipe, refuse } from "./errors.js";

/**
 * A request that a recipe takes, before its texts and pictures are read.
 * @typedef {object} Request
 * @property {Recipe} recipe
 * @property {Map<string, any>} given The controls that the request gives.
 * @property {Map<string, number>} numbers The value of each number control that has one.
 * @property {string} syntax Of its prompts.
 * @property {boolean} isGuided
 * @property {Action[]} actions The actions that run.
 */

/** The kind of control that each setting can give. @type {Record<string, string>} */
export const KIND_OF_SETTING = {
  prompt: "text",
  negative: "text",
  guidance: "number",
  image: "picture",
  mask: "mask",
  strength: "number",
  reference: "references",
  control: "hints",
  adapters: "adapters",
  hires: "hires",
};

/** The fields that a recipe must have, as patterns for `hasFields`. */
const RECIPE_FIELDS = { sizes: [[0]], controls: {}, tokenizers: {}, actions: [{ do: "" }], picture: "" };
const SAMPLING_FIELDS = { default_sampler: "", default_steps: 0, guides: true, process: { kind: "" } };
/** @type {Record<string, object>} */
const FIELDS_BY_KIND = {
  diffusion: { prediction: "", alphas_cumprod: [0], samplers: {} },
  flow: { training_steps: 0, shift: 0 },
  tokenize: {
    tokenizer: "",
    frame: { before: [0], after: [0], pad: 0, length: 0, overflow: { kind: "" } },
  },
  number: { control: "" },
  pixels: { control: "" },
  mask: { control: "", like: {} },
  noise: { like: {} },
  zeros: {},
  weigh: {},
  reference: {},
  hint: {},
  join: { parts: [""], axis: 0 },
  slice: { axis: 0, start: 0, length: 0 },
  chain: {},
  affine: { divisor: [0], shift: [0] },
  run: { inputs: {}, outputs: {} },
  start: {},
  sample: { ports: {}, inputs: {}, preview: { pixels_per_element: 0 } },
};

/** Whether a value has a pattern's type, in every field and item. @param {any} value @param {any} pattern @returns {boolean} */
function hasFields(value, pattern) {
  if (Array.isArray(pattern))
    return Array.isArray(value) && value.every((item) => hasFields(item, pattern[0]));
  if (value === null || value === undefined || typeof value !== typeof pattern) return false;
  if (typeof pattern !== "object") return true;
  return Object.keys(pattern).every((field) => hasFields(value[field], pattern[field]));
}

/** Fails on a recipe that lacks a field. Wrong names and shapes are found as it runs. @param {Recipe} recipe */
export function checkRecipe(recipe) {
  /** @param {unknown} value @param {unknown} pattern */
  const check = (value, pattern) => hasFields(value, pattern) || damagedRecipe("is not whole");
  check(recipe, RECIPE_FIELDS);
  check(recipe.sizes[0], [0]);
  for (const [name, control] of Object.entries(recipe.controls)) {
    check(control, control?.kind === "number" ? { default: 0 } : {});
    if (control.kind !== (KIND_OF_SETTING[name] ?? control.kind))
      damagedRecipe(`mistakes the kind of "${name}"`);
  }
  for (const action of recipe.actions) {
    check(action, FIELDS_BY_KIND[action.do]);
    check([action.when ?? [], action.unless ?? []], [[""]]);
    if (action.do === "sample") check(action.preview.colours ?? [], [[0]]);
  }
  if (recipe.sampling) {
    check(recipe.sampling, SAMPLING_FIELDS);
    check(recipe.sampling.process, FIELDS_BY_KIND[recipe.sampling.process.kind]);
  }
}

/** @type {Record<string, string>} */
const SPELLINGS = { negative: "negative prompt", control: "hint, since it has no ControlNet" };

/** A control as messages name it. @param {string} control */
export const spellControl = (control) => SPELLINGS[control] ?? control;

/** Refuses settings whose controls do not fit the recipe. @param {Recipe} recipe @param {Settings} settings */
export function readRequest(recipe, settings) {
  const given = new Map();
  for (const [setting, value] of Object.entries(settings)) {
    if (!Object.hasOwn(KIND_OF_SETTING, setting)) continue;
    const kind = KIND_OF_SETTING[setting];
    const isPicture = kind === "picture" || kind === "mask";
    if (value === undefined || value === null || (isPicture && !value)) continue;

    const name = spellControl(setting);
    if (!recipe.controls[setting]) {
      if (kind === "text" ? !value : kind === "adapters" && !Object.keys(value)[0]) continue;
      refuse(`This model takes no ${name}. Leave it out.`, { setting });
    }
    if (kind === "text" && typeof value !== "string") refuse(`The ${name} must be a string.`, { setting });
    given.set(setting, value);
  }
  const hints = [given.get("control")].flat(); // For hints.
  if (hints.every((hint) => !hint || hint.scale === 0 || hint.image === null)) given.delete("control"); // For hints.

  for (const [name, { needs, required }] of Object.entries(recipe.controls)) {
    if (required && !given.has(name)) {
      refuse(`This model cannot paint without the ${spellControl(name)}. Give one.`, { setting: name });
    }
    if (needs && given.has(name) && !given.has(needs)) {
      refuse(`The ${name} has no meaning without the ${needs}. Give both.`, { setting: needs });
    }
  }
  const syntax = settings.promptSyntax ?? recipe.prompt_syntax ?? "plain";
  if (syntax !== "plain" && !recipe.prompt_syntax) {
    refuse("This model takes no promptSyntax. Leave it out.", { setting: "promptSyntax" });
  }
  return settle(recipe, given, syntax);
}

/** The request that gives the required controls and those that are wanted. It has no picture or text. @param {Recipe} recipe @param {Preparation} wanted */
export function plannedRequest(recipe, { guidance, image } = {}) {
  const given = new Map();
  for (const [name, control] of Object.entries(recipe.controls)) {
    if (name === "guidance" && guidance !== undefined) given.set(name, guidance);
    else if (control.required || (name === "image" && image)) given.set(name, undefined);
  }
  return settle(recipe, given);
}

/** Fills in the defaults, and picks the actions that run. @param {Recipe} recipe @param {Map<string, any>} given @returns {Request} */
function settle(recipe, given, syntax = "plain") {
  const numbers = new Map();
  for (const [name, control] of Object.entries(recipe.controls)) {
    if (control.kind === "text" && control.default && !given.has(name)) given.set(name, `${control.default}`);
    if (control.kind !== "number" || (control.needs && !given.has(control.needs))) continue;
    const otherDefault = Object.entries(control.default_with ?? {}).find(([other]) => given.has(other));
    const value = given.get(name) ?? otherDefault?.[1] ?? control.default;
    if (!Number.isFinite(value))
      refuse(`The ${name} is ${value}. It must be a finite number.`, { setting: name });
    numbers.set(name, value);
  }
  const offset = recipe.sampling?.guidance_offset; // For flows.
  if (offset) numbers.set("guidance", numbers.get("guidance") + offset); // For flows.
  const isGuided = !!recipe.sampling?.guides && numbers.get("guidance") > 1;

  /** @param {string} fact */
  const holds = (fact) => {
    if (fact === "guided") return isGuided;
    if (fact === "comfy") return syntax === fact;
    if (fact === "full_strength") return (numbers.get("strength") ?? 1) === 1;
    const [, references] = fact.split("reference."); // For flows.
    if (references) return given.get("reference")?.length >= Number(references); // For flows.
    if (!KIND_OF_SETTING[fact] && !recipe.controls[fact])
      damagedRecipe(`depends on the unknown fact "${fact}"`);
    return given.has(fact);
  };
  const actions = recipe.actions.filter(
    ({ when = [], unless = [] }) => when.every(holds) && !unless.some(holds),
  );
  return { recipe, given, numbers, syntax, isGuided, actions };
}

/** @param {Recipe} recipe @returns {Size[]} */
export const pictureSizes = (recipe) => recipe.sizes.map(([width, height]) => ({ width, height }));

/** The size that is wanted, or else the image's own if the recipe has that, or else the first. @param {Recipe} recipe @param {Size} [wanted] @param {Size} [image] */
export function choosePictureSize(recipe, wanted, image) {
  const sizes = pictureSizes(recipe);
  const preferred = wanted ?? image;
  /** @param {Size} size */
  const spell = ({ width, height }) => `${width}x${height}`;
  const found = preferred && sizes.find((size) => spell(size) === spell(preferred));
  if (wanted && !found) {
    refuse(`The model has no size ${spell(wanted)}. It has: ${sizes.map(spell).join(", ")}.`, {
      setting: "size",
    });
  }
  return found ?? sizes[0];
}

/** A stage's sizes, with those for this picture first, and among them those for this guidance. @param {Stage} stage @param {Size} picture @param {boolean} isGuided */
export function nearestSizes(stage, { width, height }, isGuided) {
  /** @param {StageSize} size */
  const distance = (size) =>
    2 * Number(`${size.picture}` !== `${width},${height}`) + Number(!!size.guided !== isGuided);
  return stage.sizes.toSorted((a, b) => distance(a) - distance(b));
}

/** Each stage that a request runs, in order, at its likeliest size. @param {Artifact} artifact @param {Request} request @param {Size} picture */
export function stagesToRun(artifact, { recipe, actions, isGuided }, picture) {
  /** @type {Map<Stage, StageSize>} */
  const sizes = new Map();
  for (const action of actions) {
    if (action.do !== "run" && action.do !== "sample") continue;
    const stage = artifact.recipeStage(action.stage);
    sizes.set(stage, nearestSizes(stage, picture, isGuided)[0]);
    const [port] = (action.do === "sample" && action.scales) || []; // For hints.
    const steered = stage.sizes.filter(({ inputs }) => inputs.some(({ name }) => name === port)); // For hints.
    if (steered.length) sizes.set(stage, nearestSizes({ ...stage, sizes: steered }, picture, isGuided)[0]); // For hints.
  }
  const tiled = recipe.tiles && artifact.recipeStage(recipe.tiles.stage); // For tiles.
  if (tiled) sizes.set(tiled, tiled.sizes[0]); // For tiles.
  return sizes;
}

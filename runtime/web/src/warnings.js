// Warnings. Most pictures have none, so their words are among the extras, and the runtime only tests whether one may be due.

/** @import { Settings } from "../diffc.js" */
/** @import { Job } from "./paint.js" */
import { describeUnknown } from "./misspelt.js";
import { spellControl } from "./recipe.js";
import { BREAK } from "./syntax.js";

const HINT_SETTINGS = ["image", "scale", "start", "end"];

/** @param {Pick<Settings, "onWarning">} settings @param {string} setting The one that it is about. @param {string} message */
export function warn({ onWarning }, setting, message) {
  if (onWarning) onWarning({ setting, message });
  else console.warn(`diffc: ${message}`);
}

/**
 * Unknown settings are no error, since released programs may pass some.
 * @param {object} settings @param {string[]} known
 * @param {string} [parent] The setting whose own settings are checked, which are then given as `own`. @param {object} [own]
 */
export function warnOfUnknown(settings, known, parent, own = settings) {
  for (const name of Object.keys(own)) {
    if (known.includes(name)) continue;
    const path = parent ? `${parent}.${name}` : name;
    warn(
      settings,
      path,
      `The setting "${path}" is unknown, and has no effect. ${describeUnknown(name, known)}`,
    );
  }
}

/** @param {Settings} settings @param {number} timestep */
export function warnOfLateStart(settings, timestep) {
  const message = `The steps start at timestep ${timestep}. A model for few steps needs the spacing "trailing".`;
  warn(settings, "spacing", message);
}

/** @param {string} stage @param {{ name: string }} narrow @param {{ name: string }} wide */
export function warnOfOverflow(stage, narrow, wide) {
  console.warn(
    `diffc: The ${stage} gave a value that is not finite in the variant "${narrow.name}", which uses f16, so it runs again in "${wide.name}".`,
  );
}

/** Says what a picture's settings seem to ask for and do not get. @param {Job} job */
export function warnOfSettings(job) {
  for (const control of ["prompt", "negative"]) warnOfPrompt(job, control);
  warnOfGuidance(job);
  warnOfHints(job); // For hints.
}

/** @param {Job} job @param {string} control */
function warnOfPrompt({ settings, request, ids }, control) {
  const { syntax, recipe, given } = request;
  const prompt = given.get(control) ?? "";
  /** @param {boolean} isSo @param {string} surprise */
  const warnIf = (isSo, surprise) =>
    isSo && warn(settings, control, `The ${spellControl(control)} ${surprise}.`);
  for (const [action, { isCut }] of ids) {
    // An encoder of words always reads one chunk beside a transformer's encoder of sentences, which is no surprise.
    const readsSentences = recipe.tokenizers[action.tokenizer].kind !== "word_bpe";
    warnIf(
      !!isCut && readsSentences && action.control === control,
      `is cut at ${action.frame.length} tokens`,
    );
  }
  const hasBreak = BREAK.test(prompt);
  // A transformer reads brackets as ordinary text under any syntax.
  const couldWeigh = recipe.sampling?.process.kind !== "flow";
  warnIf(
    couldWeigh && syntax === "plain" && (hasBreak || /:\s*[+-]?[.\d]+\s*\)|\(\(|\[\[/.test(prompt)),
    'looks weighted, but is read as plain text. Set promptSyntax to "a1111" or "comfy"',
  );
  warnIf(syntax === "comfy" && hasBreak, "has BREAK, which is a word like any other in ComfyUI's syntax");
  warnIf(
    syntax === "a1111" && /\[[^[\]:|]*[:|][^[\]]*\]| AND /.test(prompt),
    "has [from:to:when], [this|that] or AND, which are not implemented, and are read as text",
  );
  warnIf(/<(lora|lyco):/.test(prompt), "names a LoRA, which has no effect there. Compile the model with it");
}

/** @param {Job} job */
function warnOfGuidance({ settings, request: { recipe, actions, isGuided } }) {
  if (isGuided) return;
  /** @param {string} control */
  const isRead = (control) => actions.some((action) => "control" in action && action.control === control);
  if (settings.negative && !isRead("negative")) {
    const { guides, guidance_offset = 0 } = recipe.sampling ?? {};
    const cause = guides ? `at a guidance of ${1 - guidance_offset} or less` : "on this model";
    warn(settings, "negative", `The negative prompt has no effect ${cause}.`);
  }
  if (Number(settings.guidance) > 1 && !isRead("guidance")) {
    warn(settings, "guidance", "The guidance has no effect on a distilled model, as in diffusers.");
  }
}

/** @param {Job} job */
function warnOfHints({ settings, hints, table }) {
  for (const entry of [settings.control].flat()) {
    if ("image" in Object(entry)) warnOfUnknown(settings, HINT_SETTINGS, "control", Object(entry));
  }
  const count = table.steps.length;
  for (const [index, { scale, start, end }] of hints.entries()) {
    const hasStep = table.steps.some((_, step) => step / count >= start && (step + 1) / count <= end);
    const message = `The range of hint ${index + 1} holds no whole step of ${count}, so it has no effect.`;
    if (scale && !hasStep) warn(settings, "control", message);
  }
}

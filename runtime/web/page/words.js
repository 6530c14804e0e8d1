// Figures and failures in a visitor's words. The runtime's own messages are for programmers.

/** @import { Size } from "../diffc.js" */
/** @import { Values } from "./form.js" */
import { DiffcError } from "../diffc.js";

/** @param {number} bytes */
export function spellBytes(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.ceil(bytes / 1e3)} kB`;
}

/** @param {number} milliseconds */
export const spellTime = (milliseconds) => `${(milliseconds / 1e3).toFixed(milliseconds < 1e3 ? 2 : 1)} s`;

/** @param {Size} size */
export const spellSize = ({ width, height }) => `${width}x${height}`;

/**
 * The field that a refusal is about, and what to say beside it.
 * @param {unknown} error @param {Values} values @returns {[string, string] | undefined}
 */
export function explainRefusal(error, values) {
  if (!(error instanceof DiffcError) || error.code !== "request" || !error.setting) return undefined;
  const { setting, limit, needed, message } = error;
  if ((setting === "prompt" || setting === "negative") && limit) {
    const excess = needed ? ` by about ${Math.ceil(100 * (1 - limit / needed))}%` : "";
    return [setting, `This is more text than the model can read. Shorten it${excess}.`];
  }
  if (setting.endsWith("steps")) {
    const sampler = values.sampler ? `The sampler ${values.sampler}` : "This model";
    return [setting, `${sampler} cannot take so many steps here. Take fewer.`];
  }
  if (setting.endsWith("strength")) {
    return [setting, "At this strength no step would run. Raise the strength or the steps."];
  }
  const pickers = { control: "hint1", reference: "reference1" };
  return [pickers[/** @type {"control"} */ (setting)] ?? setting, message];
}

/**
 * What to tell a visitor of a warning, if they can mend its cause. Its first sentence has that, and the rest is for programmers.
 * @param {{ setting: string, message: string }} warning
 */
export function explainWarning({ setting, message }) {
  return ["prompt", "negative", "control"].includes(setting) ? message.split(/(?<=\.) (?=[A-Z])/)[0] : "";
}

/**
 * What to tell a visitor of a failure, where the error's own message would not help them.
 * @param {unknown} error @param {string} retry How they can try again.
 */
export function explainFailure(error, retry) {
  if (!(error instanceof DiffcError)) return undefined;
  if (error.code === "download" || error.code === "damaged") {
    return `The model could not be downloaded whole. Check the connection and ${retry}.`;
  }
  if (error.code === "device-lost") return `The browser took the GPU away. To try again, ${retry}.`;
  return undefined;
}

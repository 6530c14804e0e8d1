// Finds the setting that an unknown name was meant for.

import { LOAD_OPTIONS } from "./names.js";

/** The command's and other tools' names that do not resemble the runtime's. @type {Record<string, string>} */
const OTHER_NAMES = {
  num_inference_steps: "steps",
  cfg: "guidance",
  cfg_scale: "guidance",
  scheduler: "sampler",
  generator: "seed",
  width: "size",
  height: "size",
  lora: "adapters",
  loras: "adapters",
  with: "adapters",
  hint: "control",
  hints: "control",
  control_image: "control",
  denoise: "strength",
  text: "prompt",
  weight: "scale",
  callback: "onStep",
};

/** How many letters must be added, removed or changed to turn one word into another. @param {string} from @param {string} to */
function editDistance(from, to) {
  let row = Array.from({ length: to.length + 1 }, (_, index) => index);
  for (const letter of from) {
    const next = [row[0] + 1];
    for (let index = 0; index < to.length; index++) {
      next.push(Math.min(next[index] + 1, row[index + 1] + 1, row[index] + Number(letter !== to[index])));
    }
    row = next;
  }
  return row[to.length];
}

/** @param {string} name @param {string[]} known */
function nearestName(name, known) {
  const snake = name
    .replace(/(?<=[a-z])(?=[A-Z])/g, "_")
    .toLowerCase()
    .slice(0, 64);
  if (Object.hasOwn(OTHER_NAMES, snake) && known.includes(OTHER_NAMES[snake])) return OTHER_NAMES[snake];
  const bare = snake.replaceAll("_", "");
  /** A name such as `negative_prompt` is nearest to its first word that is a setting. @param {string} setting */
  const distance = (setting) => {
    const own = setting.toLowerCase();
    const place = snake.split("_").indexOf(own);
    return place < 0 || own === bare ? editDistance(bare, own) : 0.5 + place / 100;
  };
  return known.toSorted((a, b) => distance(a) - distance(b))[0];
}

/** A sentence on what to give in place of a name. @param {string} name @param {string[]} known */
export function describeUnknown(name, known) {
  return LOAD_OPTIONS.includes(name)
    ? "It is an option of load."
    : `The nearest is "${nearestName(name, known)}".`;
}

// The names that the calls know, beside `onProgress` and `signal`, which every call takes.

import { KIND_OF_SETTING } from "./recipe.js";

export const SETTINGS = [
  ...Object.keys(KIND_OF_SETTING),
  "promptSyntax",
  "seed",
  "steps",
  "sampler",
  "spacing",
  "sigmas",
  "size",
  "references",
  "onStep",
  "onWarning",
];

export const LOAD_OPTIONS = [
  "stages",
  "cache",
  "variant",
  "prepare",
  "maxMemory",
  "fetch",
  "weights",
  "device",
];

// The parts of the runtime that `lazy.js` loads when they are first needed.

import { paintTwice } from "./hires.js";
import { warnOfUnknown } from "./misspelt.js";
import { loadDecoder } from "./preview.js";
import { streamedPlan } from "./streaming.js";
import { warnOfPrompt, weightedChunks } from "./syntax.js";
import { buildAnyTable } from "./table/any.js";
import { toTexture } from "./texture.js";
import { rankByTrials } from "./trial.js";
import { warnOfLateStart, warnOfOverflow } from "./warnings.js";

export const extras = {
  rankByTrials,
  paintTwice,
  loadDecoder,
  toTexture,
  warnOfUnknown,
  warnOfLateStart,
  warnOfOverflow,
  buildAnyTable,
  weightedChunks,
  warnOfPrompt,
  streamedPlan,
};

// The parts of the runtime that `lazy.js` loads when they are first needed.

import { paintTwice } from "./hires.js";
import { loadDecoder } from "./preview.js";
import { streamedPlan } from "./streaming.js";
import { weightedChunks } from "./syntax.js";
import { buildAnyTable } from "./table/any.js";
import { paintTexture } from "./texture.js";
import { rankByTrials } from "./trial.js";
import { warnOfLateStart, warnOfOverflow, warnOfSettings, warnOfUnknown } from "./warnings.js";

export const extras = {
  rankByTrials,
  paintTwice,
  loadDecoder,
  paintTexture,
  warnOfUnknown,
  warnOfLateStart,
  warnOfOverflow,
  buildAnyTable,
  weightedChunks,
  warnOfSettings,
  streamedPlan,
};

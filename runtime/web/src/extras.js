// The parts of the runtime that `lazy.js` loads when they are first needed.

import { judge } from "./judge.js";
import { streamedPlan } from "./streaming.js";
import { warnOfPrompt, weightedChunks } from "./syntax.js";
import { buildAnyTable } from "./table/any.js";

export const extras = { judge, buildAnyTable, weightedChunks, warnOfPrompt, streamedPlan };

// The parts of the runtime that `lazy.js` loads when they are first needed.

import { race } from "./race.js";
import { warnOfPrompt, weightedChunks } from "./syntax.js";
import { buildAnyTable } from "./table/any.js";

export const extras = { race, buildAnyTable, weightedChunks, warnOfPrompt };

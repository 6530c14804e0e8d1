// Loads the model for the first request, and paints. A new request cancels the one before it.

/** @import { Model, Settings } from "diffc" */
import { load } from "diffc";

/** @typedef {{ model: string, settings: Settings } | "cancel"} Request */
/** @typedef {{ text: string, picture?: ImageData }} Answer */

/** @type {Model | undefined} */
let model;
/** @type {AbortController | undefined} */
let running;

/** @param {Answer} message */
const answer = (message) => postMessage(message);

/** @param {MessageEvent<Request>} event */
self.onmessage = async ({ data: request }) => {
  running?.abort();
  if (request === "cancel") return answer({ text: "Cancelled" });
  running = new AbortController();
  const { signal } = running;
  try {
    model ??= await load(request.model, {
      signal,
      onProgress: ({ loaded, total }) => answer({ text: `Loading: ${Math.floor((100 * loaded) / total)}%` }),
    });
    const picture = await model.generate({
      ...request.settings,
      signal,
      onStep: ({ step, steps, preview }) => answer({ text: `Step ${step} of ${steps}`, picture: preview }),
    });
    answer({ text: "Done", picture });
  } catch (error) {
    if (!signal.aborted) answer({ text: error instanceof Error ? error.message : `${error}` });
  }
};

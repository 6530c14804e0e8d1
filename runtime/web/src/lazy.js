// Loads the parts of the runtime that most pictures do without.
//
// In an artifact they are a second script beside diffc.js. Where an app has copied or bundled diffc.js alone, they
// come from the model's folder, and run only if they have the hash that the linker wrote here.

/** @import { Artifact } from "./artifact.js" */
import { until } from "./tasks.js";

const EXTRAS_SHA256 = "The linker replaces this.";

/** @type {typeof import("./extras.js") | undefined} */
let loadedExtras;

/** @param {Artifact} artifact @param {AbortSignal} signal */
export async function loadExtras(artifact, signal) {
  const fromArtifact = async () => {
    const code = await artifact.read(`diffc-${EXTRAS_SHA256}.js`, EXTRAS_SHA256, signal, encodeURIComponent);
    const address = `data:text/javascript,${code}`;
    return import(/* webpackIgnore: true */ /* @vite-ignore */ address);
  };
  loadedExtras ??= await until(import("./extras.js").catch(fromArtifact), signal);
  return /** @type {typeof import("./extras.js")} */ (loadedExtras).extras;
}

/** The extras, for work such as a warning, whose loss must not cost the picture. @param {Artifact} artifact @param {AbortSignal} signal */
export const extrasIfAny = (artifact, signal) => loadExtras(artifact, signal).catch(console.warn);

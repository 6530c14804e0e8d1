// Finds the verdicts on some trials: those that the browser has kept, or else those of a race.

/** @import { Artifact } from "./artifact.js" */
/** @import { Trial } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Entrant } from "./race.js" */
/** @import { FindRoom } from "./trial.js" */
import { cacheKey, hashOf, inCache } from "./download.js";
import { damaged, INDEX_FILE } from "./errors.js";
import { elements, sum } from "./numbers.js";
import { race } from "./race.js";
import { BROKEN, FAST, SLOW } from "./verdicts.js";

/** Far more than any trial takes. They keep a damaged one from filling or hanging the device. */
const MAX_TRIAL_BYTES = 64 << 20;
const MAX_TRIAL_WORKGROUPS = 65_535;

/** @param {unknown} value */
const isCount = (value) => Number.isInteger(value) && Number(value) > 0;

/** @param {Trial} trial */
function isPossible({ shader, workgroups, buffers }) {
  if (typeof shader !== "string" || !Array.isArray(workgroups) || !Array.isArray(buffers)) return false;
  const sizes = buffers.map((buffer) => buffer?.bytes);
  const isWhole = workgroups.length === 3 && sizes.length > 0;
  return (
    isWhole &&
    workgroups.every(isCount) &&
    elements(workgroups) <= MAX_TRIAL_WORKGROUPS &&
    sizes.every((bytes) => isCount(bytes / 4)) &&
    sum(sizes) <= MAX_TRIAL_BYTES
  );
}

/**
 * A verdict for each trial, unless there is no room to run them.
 * @param {Artifact} artifact @param {Gpu} gpu @param {Trial[]} trials @param {FindRoom} findRoom @param {AbortSignal} signal
 */
export async function judge(artifact, gpu, trials, findRoom, signal) {
  /** @type {Entrant[]} */
  const entrants = [];
  for (const trial of trials) {
    if (!isPossible(trial)) damaged(INDEX_FILE, "lists a trial of an impossible size");
    const readShader = await artifact.shaders(trial, signal);
    entrants.push({ ...trial, code: await readShader(trial.shader, signal) });
  }
  // A browser tells little of the driver, but has a shader compiler of its own. No file's name counts, so the
  // artifacts of an origin share their verdicts.
  const { vendor, architecture, device, description } = gpu.info;
  const nameless = entrants.map((entrant) => ({ ...entrant, shader: "", bundles: [] }));
  const facts = JSON.stringify([vendor, architecture, device, description, navigator.userAgent, nameless]);
  const key = cacheKey(`trial-${await hashOf(new TextEncoder().encode(facts))}`);

  const saved = await inCache(artifact.isCached, signal, (cache) =>
    savedVerdicts(cache, key, entrants.length),
  );
  if (saved) return saved;

  // A result's copy is at most as large as all of a trial's buffers.
  const bytes = 2 * sum(trials.flatMap(({ buffers }) => buffers.map(({ bytes }) => bytes)));
  if (!findRoom(bytes)) return undefined;
  const verdicts = await race(gpu, entrants, signal);
  // Where nothing works, the fault may be the device's, and may pass.
  const isWorthSaving = artifact.isCached && verdicts.includes(FAST);
  await inCache(isWorthSaving, signal, (cache) => cache.put(key, new Response(verdicts.join())));
  return verdicts;
}

/** @param {Cache} cache @param {string} key @param {number} count */
async function savedVerdicts(cache, key, count) {
  const response = await cache.match(key);
  const verdicts = (await response?.text())?.split(",");
  const isWhole = verdicts?.length === count && verdicts.every((word) => [FAST, SLOW, BROKEN].includes(word));
  return isWhole ? verdicts : undefined;
}

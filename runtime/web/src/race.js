// Checks and times trials on the device. It uses the wall clock, since not every device has timestamps.
// `runtime/src/trial/race.rs` follows the same rules.

/** @import { Trial, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { hasCode } from "./errors.js";
import { Executor } from "./executor.js";
import { createPipeline } from "./pipelines.js";
import { Resident } from "./residents.js";
import { BROKEN, FAST, SLOW } from "./verdicts.js";

/** How many times as fast as a plainer trial another must be. */
const MARGIN = 1.1;

/** A lap is one submission of equal dispatches. It counts if it lasts this many waits for an idle device. */
const WAITS_PER_LAP = 10;
/** Firefox takes 100 ms over any wait, so there a lap is fewer waits. */
const LONGEST_LAP_MS = 400;
/** Browsers round their clocks to as much as this, so no wait is known to be shorter. */
const CLOCK_TICK_MS = 1;
const MAX_DISPATCHES = 8192;

const LAPS = 3;
const MAX_ROUNDS = 12;
/** After this long, one lap of each trial is enough. */
const PATIENCE_MS = 500;

/** @typedef {Trial & { code: string }} Entrant */

/** A trial on the device, and its times so far. */
class Runner {
  verdict = BROKEN;
  /** The dispatches in one lap. */
  dispatches = 1;
  /** The milliseconds of each lap that counts. @type {number[]} */
  laps = [];
  #entrant;
  #regions;
  #resident = new Resident();

  /** @param {Gpu} gpu @param {Entrant} entrant */
  constructor(gpu, entrant) {
    const { shader, workgroups, buffers } = entrant;
    const bindings = buffers.map(({ bytes }, buffer) => ({ buffer, offset: 0, bytes }));
    const plan = {
      buffers: buffers.map(({ bytes }) => bytes),
      pipelines: [shader],
      inputs: {},
      outputs: { result: bindings[bindings.length - 1] },
      setup: [],
      step: [{ label: shader, pipeline: 0, workgroups, bindings }],
      sampler: null,
    };
    this.#entrant = entrant;
    this.#regions = bindings;
    // An executor reads only the name of the plan's file from its variant, for its messages.
    this.executor = new Executor(gpu, /** @type {Variant} */ ({ plan: shader }), plan, this.#resident);
  }

  /** Whether it gives what is expected. This first run also warms the driver up. @param {AbortSignal} signal */
  async works(signal) {
    const { executor } = this;
    const { shader, code, buffers, expected } = this.#entrant;
    try {
      this.#resident.pipelines.set(shader, await createPipeline(executor.gpu, shader, code, signal));
      await executor.prepare(signal);
    } catch (error) {
      const isRejected = hasCode(error, "unsupported-device") || hasCode(error, "damaged");
      if (isRejected && !signal.aborted) return false;
      throw error;
    }
    for (const [index, { bytes, fill }] of buffers.entries()) {
      executor.write(this.#regions[index], new Float32Array(new Uint32Array(bytes / 4).fill(fill).buffer));
    }
    await this.lap(1, signal);
    const values = await executor.read([executor.plan.outputs.result], signal);
    return values.every((value) => value === Math.fround(expected));
  }

  /** The milliseconds that the device takes over some dispatches. @param {number} dispatches @param {AbortSignal} signal */
  async lap(dispatches, signal) {
    const { executor } = this;
    const start = performance.now();
    executor.gpu.queue.submit(Array(dispatches).fill(executor.programs.step[0]));
    await executor.gpu.idle(signal);
    return performance.now() - start;
  }

  /** The time of one dispatch in the best lap, if some of that lap was not work. @param {number} waitMs */
  pace(waitMs) {
    return (Math.min(...this.laps) - waitMs) / this.dispatches;
  }
}

/** A verdict for each entrant. They are listed with the plainest last. @param {Gpu} gpu @param {Entrant[]} entrants @param {AbortSignal} signal */
export async function race(gpu, entrants, signal) {
  const runners = entrants.map((entrant) => new Runner(gpu, entrant));
  try {
    const working = [];
    for (const runner of runners.toReversed()) {
      if (await runner.works(signal)) working.push(runner);
    }
    const waitMs = working.length > 1 ? await runLaps(working, signal) : 0;
    let [leader] = working;
    for (const runner of working) {
      // Nobody knows how much of a lap was waiting, so the plainer trial has the benefit of the doubt.
      if (leader.laps.length && runner.pace(0) * MARGIN <= leader.pace(waitMs)) leader = runner;
      runner.verdict = runner === leader ? FAST : SLOW;
    }
    return runners.map((runner) => runner.verdict);
  } finally {
    for (const runner of runners) runner.executor.free();
  }
}

/**
 * Runs laps in turns, so that a change in the device's clock touches all alike. Gives the time of a bare wait.
 * @param {Runner[]} runners @param {AbortSignal} signal
 */
async function runLaps(runners, signal) {
  const start = performance.now();
  const waits = [];
  while (waits.length < LAPS) waits.push(await runners[0].lap(0, signal));
  const waitMs = Math.max(Math.min(...waits), CLOCK_TICK_MS);
  const leastMs = Math.min(WAITS_PER_LAP * waitMs, LONGEST_LAP_MS);

  for (let round = 0; round < MAX_ROUNDS; round++) {
    const wantedLaps = performance.now() - start < PATIENCE_MS ? LAPS : 1;
    for (const runner of runners.filter((runner) => runner.laps.length < wantedLaps)) {
      const lapMs = await runner.lap(runner.dispatches, signal);
      if (lapMs >= leastMs || runner.dispatches === MAX_DISPATCHES) {
        runner.laps.push(lapMs);
      } else {
        // It aims a little over, so that the next lap is likely to count.
        const growth = Math.min((1.25 * leastMs) / lapMs, 8);
        runner.dispatches = Math.min(Math.ceil(runner.dispatches * growth), MAX_DISPATCHES);
        runner.laps = [];
      }
    }
  }
  return waitMs;
}

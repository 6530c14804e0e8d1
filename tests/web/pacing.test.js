// The pace of submissions, on made-up GPUs with a made-up clock.

import assert from "node:assert/strict";
import test from "node:test";
import { globals } from "webgpu";
import { Queue, SUBMISSION_MS } from "../../runtime/web/src/queue.js";

Object.assign(globalThis, globals);

/** Each step has this many equal dispatches. */
const DISPATCHES = 400;
const STEPS = 20;

/**
 * Paints on a GPU that does a `rate` of cost in a millisecond, and whose waits are answered at the next `tickMs`.
 * Gives the time of the longest submission, the most work in flight, the waits, and the time of the whole.
 */
async function simulate(context, { rate, stepMs, tickMs }) {
  const seen = { longestMs: 0, inFlightMs: 0, waits: 0 };
  let now = 0;
  let busyUntil = 0;
  let recordedMs = 0;
  context.mock.method(performance, "now", () => now);
  /** The clock moves only when the queue has nothing else to do. */
  const answers = [];
  const ignore = () => {};
  const pass = {
    setPipeline: ignore,
    setBindGroup: ignore,
    dispatchWorkgroups: (cost) => {
      recordedMs += cost / rate;
    },
    end: ignore,
  };
  const queue = {
    writeBuffer: ignore,
    submit() {
      busyUntil = Math.max(busyUntil, now) + recordedMs;
      seen.longestMs = Math.max(seen.longestMs, recordedMs);
      seen.inFlightMs = Math.max(seen.inFlightMs, busyUntil - now);
      recordedMs = 0;
    },
    onSubmittedWorkDone() {
      seen.waits++;
      const at = (Math.floor(Math.max(busyUntil, now) / tickMs + 1e-6) + 1) * tickMs;
      return new Promise((answer) => answers.push({ at, answer }));
    },
  };
  const createCommandEncoder = () => ({ beginComputePass: () => pass, finish: ignore });
  const wait = async (promise) => {
    let isAnswered = false;
    promise.then(() => {
      isAnswered = true;
    });
    for (await new Promise(setImmediate); !isAnswered; await new Promise(setImmediate)) {
      const { at, answer } = answers.shift();
      now = Math.max(now, at);
      answer();
    }
  };
  const gpu = {
    device: { queue, createCommandEncoder, createShaderModule: ignore, createComputePipeline: ignore },
    buffer: ignore,
    command: () => ({ workgroups: [0] }),
    wait,
    idle: () => wait(queue.onSubmittedWorkDone()),
  };

  const paced = new Queue(gpu, SUBMISSION_MS);
  const { signal } = new AbortController();
  const cost = (stepMs * rate) / DISPATCHES;
  await paced.timeWaits(signal);
  seen.waits = 0;
  for (let step = 0; step < STEPS; step++)
    await paced.run(Array(DISPATCHES).fill({ cost, workgroups: [cost] }), signal);
  return { ...seen, totalMs: busyUntil };
}

const PHONE = { rate: 5e7, stepMs: 4000 };
const LAPTOP = { rate: 1e9, stepMs: 900 };
const DESKTOP = { rate: 2e10, stepMs: 100 };

test("on any GPU, submissions are short, a cancel has little to outwait, and the device stays busy", async (context) => {
  for (const device of [PHONE, LAPTOP, DESKTOP]) {
    const seen = await simulate(context, { ...device, tickMs: 1 });
    assert.ok(seen.longestMs <= 30 && seen.inFlightMs < 300, JSON.stringify(seen));
    assert.ok(seen.totalMs < 1.05 * STEPS * device.stepMs, JSON.stringify(seen));
  }
});

test("with Firefox's timer, a step of under a second costs at most one wait, and the device stays busy", async (context) => {
  for (const device of [LAPTOP, DESKTOP]) {
    const seen = await simulate(context, { ...device, tickMs: 100 });
    context.diagnostic(`steps of ${device.stepMs} ms: ${JSON.stringify(seen)}`);
    assert.ok(seen.waits <= STEPS && seen.longestMs <= 30, JSON.stringify(seen));
    assert.ok(seen.totalMs < STEPS * device.stepMs + 1000, JSON.stringify(seen));
  }
});

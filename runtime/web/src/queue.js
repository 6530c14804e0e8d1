// Submits work at a measured pace, and proves that it ran. `runtime/src/gpu/` follows the same rules.
//
// A long submission holds up the page's frames, and may wake the GPU's watchdog. GPUs differ a thousandfold in speed,
// so submissions are sized by the time that earlier ones took.
//
// Firefox answers each wait for the GPU from a timer of 100 ms. So the queue waits only once for a whole *window* of
// submissions, which lasts many times as long as a wait. The next window is in flight meanwhile.
//
// A browser may take work that failed for work that ran. So every submission gets a number, and its last dispatch
// raises a count if that number is the next. The two words are the *tally*. Every result is read together with the
// count, and a result whose count is not the host's is refused.

/** @import { Gpu } from "./gpu.js" */
import { breathe } from "./tasks.js";

export const TALLY_BYTES = 8;
const TALLY_SHADER =
  "@group(0) @binding(0) var<storage, read_write> tally: vec2u; @compute @workgroup_size(1) fn main() { if tally.x == tally.y + 1 { tally.y = tally.x; } }";

/** How long a submission should take, until a device is lost. */
export const SUBMISSION_MS = 25;
/** The cost that a slow phone gets through in a millisecond. It is assumed until a time has been measured. */
const FIRST_RATE = 2e7;
const WAITS_PER_WINDOW = 12;
const SHORTEST_WINDOW_MS = 100;
const LONGEST_WINDOW_MS = 1200;
/** The page is not held up for longer than this. */
const BUSY_MS = 10;

/**
 * A dispatch that is ready to record. Its cost is a rough measure of its time.
 * @typedef {{ compiled: GPUComputePipeline, group: GPUBindGroup, workgroups: [number, number, number], cost: number, feed?: (signal: AbortSignal) => Promise<void> }} Command
 */

/** @typedef {{ buffer: GPUBuffer, offset: number, size: number }} Range */

export class Queue {
  #gpu;
  #submissionMs;
  #tally;
  /** @type {Command} */
  #raise;
  /** The submissions so far. */
  #count = 0;
  /** The cost and the time of the work so far. Each measurement halves the weight of those before it. */
  #cost = FIRST_RATE;
  #ms = 1;
  /** How long a wait for the idle device takes. */
  #waitMs = 0;
  /** The cost of the window that is being filled, and when it was begun. */
  #windowCost = 0;
  #windowStart = 0;
  /** The end of the window before it, and when the last one was seen to end. @type {Promise<unknown>} */
  #earlier = Promise.resolve();
  #lastEnd = 0;
  #lastBreath = 0;

  /** @param {Gpu} gpu @param {number} submissionMs */
  constructor(gpu, submissionMs) {
    const { device } = gpu;
    this.#gpu = gpu;
    this.#submissionMs = submissionMs;
    this.#tally = gpu.buffer("tally", TALLY_BYTES, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC);
    const module = device.createShaderModule({ code: TALLY_SHADER });
    const pipeline = device.createComputePipeline({ layout: "auto", compute: { module } });
    this.#raise = gpu.command(
      pipeline,
      [{ buffer: this.#tally, offset: 0, size: TALLY_BYTES }],
      [1, 1, 1],
      0,
    );
  }

  free() {
    this.#tally.destroy();
  }

  /** Finds how long a wait takes. The first outlasts any work that a cancel has left. @param {AbortSignal} signal */
  async timeWaits(signal) {
    await this.#gpu.idle(signal);
    const start = performance.now();
    await this.#gpu.idle(signal);
    this.#waitMs = performance.now() - start;
    this.#windowCost = 0;
  }

  /** Submits commands, and returns while the last of them are in flight. @param {Command[]} commands @param {AbortSignal} signal */
  async run(commands, signal) {
    const windowMs = Math.min(
      Math.max(WAITS_PER_WINDOW * this.#waitMs, SHORTEST_WINDOW_MS),
      LONGEST_WINDOW_MS,
    );
    for (let next = 0; next < commands.length; ) {
      await commands[next].feed?.(signal);
      signal.throwIfAborted();
      const rate = this.#cost / this.#ms;
      const first = next;
      let cost = 0;
      do cost += commands[next++].cost;
      while (cost + commands[next]?.cost <= rate * this.#submissionMs && !commands[next].feed);
      if (!this.#windowCost) this.#windowStart = performance.now();
      this.#windowCost += cost;
      this.submit(commands.slice(first, next));

      if (this.#windowCost > rate * windowMs) {
        const earlier = this.#earlier;
        this.#earlier = this.#closeWindow(this.#gpu.device.queue.onSubmittedWorkDone()).catch(() => {});
        await this.#gpu.wait(earlier, signal);
      }
      if (performance.now() > this.#lastBreath + BUSY_MS) {
        await breathe();
        this.#lastBreath = performance.now();
      }
    }
  }

  /** Measures the work that has been submitted since the last window. @param {Promise<unknown>} ended */
  async #closeWindow(ended) {
    const cost = this.#windowCost;
    const start = this.#windowStart;
    this.#windowCost = 0;
    await ended;
    const now = performance.now();
    // Browsers round their clocks to as much as a millisecond.
    const ms = 1 + now - Math.max(start, this.#lastEnd);
    this.#lastEnd = now;
    // A time that is mostly the wait's own shows only that the device is at least so fast.
    if (cost && (ms > 2 * this.#waitMs || cost / ms > this.#cost / this.#ms)) {
      this.#cost = this.#cost / 2 + cost;
      this.#ms = this.#ms / 2 + ms;
    }
  }

  /** Makes one submission, and does not wait. @param {Command[]} commands @param {(encoder: GPUCommandEncoder) => void} [recordMore] */
  submit(commands, recordMore) {
    const { device } = this.#gpu;
    device.queue.writeBuffer(this.#tally, 0, Uint32Array.of(++this.#count));
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const { compiled, group, workgroups } of [...commands, this.#raise]) {
      pass.setPipeline(compiled);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...workgroups);
    }
    pass.end();
    recordMore?.(encoder);
    device.queue.submit([encoder.finish()]);
  }

  /**
   * Waits for everything submitted, and copies ranges to the host, end to end.
   * @param {Range[]} ranges @param {GPUBuffer} readback It has room for them and for the tally. @param {AbortSignal} signal
   */
  async read(ranges, readback, signal) {
    let filled = 0;
    this.submit([], (encoder) => {
      for (const { buffer, offset, size } of [
        ...ranges,
        { buffer: this.#tally, offset: 0, size: TALLY_BYTES },
      ]) {
        encoder.copyBufferToBuffer(buffer, offset, readback, filled, size);
        filled += size;
      }
    });
    try {
      await this.#gpu.wait(this.#closeWindow(readback.mapAsync(GPUMapMode.READ, 0, filled)), signal);
      const mapped = readback.getMappedRange(0, filled);
      const [count] = new Uint32Array(mapped.slice(-4));
      if (count !== this.#count) throw this.#gpu.lose("it did not run all its work");
      return new Float32Array(mapped.slice(0, -TALLY_BYTES));
    } finally {
      readback.unmap();
    }
  }
}

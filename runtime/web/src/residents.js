// What each stage has on the device, and what gives way when another needs the memory.
// `runtime/src/residents.rs` follows the same rules.

/** @import { Place } from "./adapters.js" */
/** @import { Executor } from "./executor.js" */
/** @import { Pipelines } from "./pipelines.js" */
import { sum } from "./numbers.js";

/** @param {Iterable<GPUBuffer>} buffers */
const bytesOf = (buffers) => sum([...buffers].map(({ size }) => size));

/** A stage's share of the device. Its weights and pipelines serve every size, so they outlast an executor. */
export class Resident {
  /** @type {Map<string, GPUBuffer>} */
  weights = new Map();
  /** @type {Pipelines} */
  pipelines = new Map();
  /** For the size last used. @type {Executor | undefined} */
  executor;
  /** Adds its adapters to some weights. @type {((places: Place[], signal: AbortSignal) => Promise<void>) | undefined} */
  adapt; // For adapters.

  get bytes() {
    return bytesOf(this.weights.values()) + bytesOf(this.executor?.buffers ?? []);
  }

  dropExecutor() {
    this.executor?.free();
    this.executor = undefined;
  }

  /** @param {(name: string) => boolean | undefined} isDropped */
  dropWeights(isDropped) {
    for (const [name, buffer] of this.weights) {
      if (!isDropped(name)) continue;
      buffer.destroy();
      this.weights.delete(name);
    }
  }

  /** Frees its memory. Pipelines take little of that, and long to make, so they stay. */
  free() {
    this.dropExecutor();
    this.dropWeights(() => true);
  }
}

/**
 * Frees memory until no more than `room` is held beside the `needed` weights of one stage. What is quickest to bring
 * back goes first.
 * @param {Resident[]} residents @param {number} room @param {Resident} own @param {Set<string>} needed
 */
export function makeRoom(residents, room, own, needed) {
  own.dropExecutor();
  const allowed = room + bytesOf([...needed].flatMap((name) => own.weights.get(name) ?? []));
  const isFull = () => sum(residents.map(({ bytes }) => bytes)) > allowed;

  // Buffers for activations hold nothing between two runs.
  if (isFull()) for (const resident of residents) resident.dropExecutor();
  // These weights are for the stage's other sizes.
  if (isFull()) own.dropWeights((name) => !needed.has(name));
  // A picture takes its stages in a cycle, so the one that was used longest ago is the next to be needed. It is better
  // to keep the largest.
  for (const other of residents.toSorted((a, b) => a.bytes - b.bytes)) {
    if (other !== own && isFull()) other.free();
  }
}

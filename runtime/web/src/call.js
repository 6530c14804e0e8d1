// One call of a model: what ends it, and how many of its shards' bytes have come.

/** @import { Progress } from "../diffc.js" */
/** @import { Artifact } from "./artifact.js" */
/** @import { Shard, Stage } from "./format.js" */

export class Call {
  #artifact;
  #onProgress;
  /** @type {Set<Stage>} */
  #stages = new Set();
  /** @type {Map<Shard, number>} */
  #seen = new Map();
  #loaded = 0;
  #total = 0;

  /** @param {Artifact} artifact @param {AbortSignal} signal @param {(progress: Progress) => void} [onProgress] */
  constructor(artifact, signal, onProgress) {
    this.#artifact = artifact;
    this.signal = signal;
    this.#onProgress = onProgress;
  }

  /** Counts the shards of some stages into the total. @param {Stage[]} stages */
  expect(stages) {
    for (const stage of stages) this.#stages.add(stage);
    const total = this.#artifact.shardBytes(this.#stages);
    if (total > this.#total) this.#onProgress?.({ loaded: this.#loaded, total });
    this.#total = total;
  }

  /** Progress never goes back, though a shard may be fetched again. @param {Shard} shard @param {number} bytes */
  arrive(shard, bytes) {
    const more = bytes - (this.#seen.get(shard) ?? 0);
    if (more <= 0) return;
    this.#seen.set(shard, bytes);
    this.#loaded += more;
    const progress = { loaded: this.#loaded, total: this.#total };
    // Apart from the download, so that what the callback throws is not taken for the server's fault.
    queueMicrotask(() => this.#onProgress?.(progress));
  }
}

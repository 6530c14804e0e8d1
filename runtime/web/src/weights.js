// Streams a stage's shards to the device.

/** @import { Artifact } from "./artifact.js" */
/** @import { Stage } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { fetchShard } from "./download.js";
import { damaged } from "./errors.js";
import { inPool } from "./tasks.js";

/** The shards in memory at once. */
const SHARDS_AT_ONCE = 3;
/** Longer copies would hold up the page. */
const UPLOAD_BYTES = 8 << 20;

/** @typedef {Map<string, GPUBuffer>} Weights */
/** @typedef {{ signal: AbortSignal, isCached: boolean, onBytes: (shard: string, bytes: number) => void }} Loading */

/**
 * Adds the `wanted` weights to `weights`, which the caller frees if this fails.
 * @param {Gpu} gpu @param {Artifact} artifact @param {Stage} stage @param {Set<string>} wanted
 * @param {Weights} weights @param {Loading} loading
 */
export async function uploadWeights(
  gpu,
  artifact,
  { name, pack },
  wanted,
  weights,
  { signal, isCached, onBytes },
) {
  const { shards, tensors } = artifact.manifests[name];
  const pieces = Object.entries(tensors)
    .map(([name, { data, part_of, encoding }]) => ({
      ...data,
      encoding,
      weight: part_of?.weight ?? name,
      start: part_of?.offset ?? 0,
    }))
    .filter(({ weight }) => wanted.has(weight));
  /** @type {Map<string, number>} */
  const sizes = new Map();
  for (const { weight, shard, offset, bytes, encoding } of pieces) {
    if (encoding !== "raw" || !(offset + bytes <= shards[shard]?.bytes))
      damaged(pack, `has no place for "${weight}"`, { tensor: weight });
    sizes.set(weight, (sizes.get(weight) ?? 0) + bytes);
  }
  await gpu.checked(pack, signal, () => {
    for (const [weight, bytes] of sizes)
      weights.set(weight, gpu.buffer(weight, bytes, GPUBufferUsage.STORAGE));
  });

  const hashes = Object.values(artifact.manifests).flatMap(({ shards }) =>
    shards.map(({ sha256 }) => sha256 ?? ""),
  );
  await inPool(shards, SHARDS_AT_ONCE, signal, async ({ file, bytes, sha256 }, index, signal) => {
    const inShard = pieces.filter(({ shard }) => shard === index);
    const path = pack.replace(/[^/]*$/, () => file ?? "");
    if (!inShard.length) return onBytes(path, bytes);
    const data = await fetchShard(
      artifact.url(path),
      { bytes, sha256: sha256 ?? "" },
      isCached ? hashes : undefined,
      signal,
      (filled) => onBytes(path, filled),
    );
    for (let first = 0; first < bytes; first += UPLOAD_BYTES) {
      await gpu.checked(pack, signal, () => {
        for (const { weight, offset, bytes, start } of inShard) {
          const [from, to] = [Math.max(offset, first), Math.min(offset + bytes, first + UPLOAD_BYTES)];
          const buffer = weights.get(weight);
          if (buffer && from < to)
            gpu.device.queue.writeBuffer(buffer, start + from - offset, data, from, to - from);
        }
      });
      // Waiting frees the browser's staging copy.
      await gpu.idle(signal);
    }
  });
}

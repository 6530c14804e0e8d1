// Streams a stage's shards to the device.

/** @import { Artifact } from "./artifact.js" */
/** @import { Call } from "./call.js" */
/** @import { Stage } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { damaged } from "./errors.js";
import { breathe, inPool } from "./tasks.js";

/** The shards in memory at once. */
const SHARDS_AT_ONCE = 3;
/** Longer copies would hold up the page. */
const UPLOAD_BYTES = 8 << 20;

/**
 * Adds the `wanted` weights to `weights`. If this fails, the caller frees them.
 * @param {Gpu} gpu @param {Artifact} artifact @param {Stage} stage @param {Set<string>} wanted
 * @param {Map<string, GPUBuffer>} weights @param {Call} call @param {AbortSignal} signal
 */
export async function uploadWeights(gpu, artifact, stage, wanted, weights, call, signal) {
  const { pack } = stage;
  const { shards, tensors } = artifact.manifests[stage.name];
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
  const blanks = Object.entries(artifact.manifests[stage.name].blanks ?? {}); // For adapters.
  for (const [weight, bytes] of blanks) if (wanted.has(weight)) sizes.set(weight, bytes); // For adapters.
  await gpu.checked(pack, signal, () => {
    for (const [weight, bytes] of sizes)
      weights.set(weight, gpu.buffer(weight, bytes, GPUBufferUsage.STORAGE));
  });

  await inPool(shards, SHARDS_AT_ONCE, signal, async (shard, index, signal) => {
    const { bytes } = shard;
    const inShard = pieces.filter(({ shard }) => shard === index);
    if (inShard.length) {
      const data = await artifact.shard(stage, shard, signal, (filled) => call.arrive(shard, filled));
      const checks = [];
      for (let first = 0; first < bytes; first += UPLOAD_BYTES) {
        const written = gpu.checked(pack, signal, () => {
          for (const { weight, offset, bytes, start } of inShard) {
            const [from, to] = [Math.max(offset, first), Math.min(offset + bytes, first + UPLOAD_BYTES)];
            const buffer = weights.get(weight);
            if (buffer && from < to)
              gpu.device.queue.writeBuffer(buffer, start + from - offset, data, from, to - from);
          }
        });
        checks.push(written);
        // Its failure is heard of below.
        written.catch(() => {});
        await breathe();
      }
      // Waiting frees the browser's staging copy. The submission lets the tally vouch for these writes.
      gpu.queue.submit([]);
      await Promise.all([...checks, gpu.idle(signal)]);
    }
    call.arrive(shard, bytes);
  });
}

// Runs a plan whose weights the device cannot hold, as `runtime/src/format/runs.rs` describes.
//
// The shards of the streamed weights are kept as blobs, which a browser may move to its disk.

/** @import { Call } from "./call.js" */
/** @import { Dispatch, Plan, Stage } from "./format.js" */
/** @import { Resident } from "./residents.js" */
/** @import { Stages } from "./stages.js" */
import { damaged } from "./errors.js";
import { sum } from "./numbers.js";
import { inPool } from "./tasks.js";

const BINDING_ALIGNMENT = 256;
const BLOBS_AT_ONCE = 3;

/** The shards that each stage has at hand, by their indices. @type {WeakMap<Resident, Blob[]>} */
const blobsOf = new WeakMap();

/**
 * A plan that binds slots in place of the weights that do not fit. The first dispatch of each such run has a `feed`.
 * @param {Stages} stages @param {Stage} stage @param {Resident} resident @param {Plan} plan
 * @param {number} spare The bytes that the budget has beyond the variant's `streamed_memory`. @param {Call} call
 * @returns {Promise<Plan>}
 */
export async function streamedPlan({ gpu, artifact }, stage, resident, plan, spare, call) {
  const { shards, tensors } = artifact.manifests[stage.name];
  /** @type {Map<string, { shard: number, offset: number, bytes: number, start: number }[]>} */
  const pieces = new Map();
  for (const [name, { data, part_of, encoding }] of Object.entries(tensors)) {
    if (encoding !== "raw" || !(data.offset + data.bytes <= shards[data.shard]?.bytes)) {
      damaged(stage.pack, `has no place for "${name}"`, { tensor: name });
    }
    const weight = part_of?.weight ?? name;
    pieces.set(weight, [...(pieces.get(weight) ?? []), { ...data, start: part_of?.offset ?? 0 }]);
  }
  /** @param {string} weight */
  const piecesOf = (weight) => pieces.get(weight) ?? damaged(stage.pack, `lacks "${weight}"`);
  /** @param {string} weight */
  const sizeOf = (weight) =>
    Math.ceil(sum(piecesOf(weight).map(({ bytes }) => bytes)) / BINDING_ALIGNMENT) * BINDING_ALIGNMENT;

  const runs = plan.runs ?? [];
  const slotBytes = Math.max(0, ...runs.map(({ weights }) => sum(weights.map(sizeOf))));
  const slots = spare >= slotBytes ? 2 : 1;
  let room = spare - (slots - 1) * slotBytes;
  const kept = new Set();
  for (const { weights } of runs) {
    const bytes = sum(weights.filter((weight) => !kept.has(weight)).map(sizeOf));
    if (bytes > room) continue;
    room -= bytes;
    for (const weight of weights) kept.add(weight);
  }

  const blobs = blobsOf.get(resident) ?? [];
  blobsOf.set(resident, blobs);
  const lacking = new Set();
  /** What had been submitted before the last feed. @type {Promise<unknown>} */
  let earlier = Promise.resolve();
  /** @param {number} slot @param {Map<string, number>} offsets @returns {Dispatch["feed"]} */
  const feeding = (slot, offsets) => async (signal) => {
    // The queue keeps the order by itself. This wait only bounds the bytes that are on their way to the device.
    const beforeLast = earlier;
    earlier = gpu.device.queue.onSubmittedWorkDone().catch(() => {});
    await gpu.wait(beforeLast, signal);
    const buffer = resident.executor?.buffers[slot];
    if (!buffer) return;
    for (const [weight, place] of offsets) {
      for (const { shard, offset, bytes, start } of piecesOf(weight)) {
        const data = await blobs[shard].slice(offset, offset + bytes).arrayBuffer();
        signal.throwIfAborted();
        gpu.device.queue.writeBuffer(buffer, place + start, data);
      }
    }
    await resident.adapt?.(
      Array.from(offsets, ([weight, place]) => [weight, buffer, place]),
      signal,
    );
  };

  const dispatches = [...plan.setup, ...plan.step];
  let turn = 0;
  for (const { start, end, weights } of runs.toSorted((a, b) => a.start - b.start)) {
    const offsets = new Map();
    let filled = 0;
    for (const weight of weights.filter((weight) => !kept.has(weight))) {
      offsets.set(weight, filled);
      filled += sizeOf(weight);
      for (const { shard } of piecesOf(weight)) if (!blobs[shard]) lacking.add(shard);
    }
    if (!filled) continue;
    if (!(dispatches[start] && dispatches[end - 1]))
      damaged(stage.pack, "has a plan whose runs are outside it");
    const slot = plan.buffers.length + (turn++ % slots);
    for (let index = start; index < end; index++) {
      const bindings = dispatches[index].bindings.map((region) =>
        offsets.has(region.weight)
          ? { buffer: slot, offset: offsets.get(region.weight) + region.offset, bytes: region.bytes }
          : region,
      );
      dispatches[index] = { ...dispatches[index], bindings };
    }
    dispatches[start].feed = feeding(slot, offsets);
  }

  call.expect([stage]);
  await inPool([...lacking], BLOBS_AT_ONCE, call.signal, async (index, _, signal) => {
    const shard = shards[index];
    blobs[index] = new Blob([
      await artifact.shard(stage, shard, signal, (filled) => call.arrive(shard, filled)),
    ]);
    call.arrive(shard, shard.bytes);
  });

  const setup = dispatches.splice(0, plan.setup.length);
  return { ...plan, buffers: [...plan.buffers, ...Array(slots).fill(slotBytes)], setup, step: dispatches };
}

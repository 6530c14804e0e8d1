// Fetches the rows of a table that some ids name. The rest of the table is never downloaded, and the host only copies
// bytes, which the stage's first kernel turns into floats.

/** @import { Artifact } from "./artifact.js" */
/** @import { Executor } from "./executor.js" */
/** @import { Stage } from "./format.js" */
/** @import { Inputs } from "./inputs.js" */
import { damaged, fail } from "./errors.js";
import { inPool } from "./tasks.js";

/** A table's shards are small, so more are fetched at once than of other weights. */
const TABLE_SHARDS_AT_ONCE = 6;

/** @param {Artifact} artifact @param {Stage} stage @param {Executor} executor @param {Inputs} inputs @param {AbortSignal} signal */
export async function writeTableRows(artifact, stage, executor, inputs, signal) {
  const { name, pack } = stage;
  const misfit = () => damaged(pack, "has a table that does not fit its stage");

  for (const [port, { row_bytes, shard_rows, shards }] of Object.entries(
    artifact.manifests[name].tables ?? {},
  )) {
    const ids = inputs.get(port)?.data ?? misfit();
    const region = executor.plan.inputs[`${port}.rows`];
    if (region?.bytes !== ids.length * row_bytes) misfit();
    const rows = new Uint8Array(region.bytes);
    const numbers = Array.from(ids, (id) => Math.floor(id / shard_rows));
    await inPool([...new Set(numbers)], TABLE_SHARDS_AT_ONCE, signal, async (number, _, signal) => {
      const shard = shards?.[number] ?? misfit();
      const { file, bytes, sha256 } = shard;
      if (!file || !sha256)
        fail("no-weights", "The model was compiled without weights. Compile it again with them.");
      if (!(bytes <= shard_rows * row_bytes)) misfit();
      const data = await artifact.shard(stage, shard, signal);
      for (const [place, id] of ids.entries()) {
        if (numbers[place] !== number) continue;
        const start = (id % shard_rows) * row_bytes;
        if (start + row_bytes > bytes) misfit();
        rows.set(data.subarray(start, start + row_bytes), place * row_bytes);
      }
    });
    // A copy between arrays of one type keeps every bit, even where those spell a NaN.
    executor.write(region, new Float32Array(rows.buffer));
  }
}

// Compiles a plan's shaders, each as soon as it has arrived.

/** @import { Artifact } from "./artifact.js" */
/** @import { Plan } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { Rejection } from "./errors.js";
import { inPool, until } from "./tasks.js";

/** Enough to keep a browser's compiler threads busy, without starving the shards of connections. */
const SHADERS_AT_ONCE = 8;

/** @param {Gpu} gpu @param {Artifact} artifact @param {Plan} plan @param {AbortSignal} signal */
export async function createPipelines(gpu, artifact, plan, signal) {
  const directives = (plan.enable ?? []).map((extension) => `enable ${extension};\n`).join("");
  /** @type {GPUComputePipeline[]} */
  const pipelines = [];
  await inPool(plan.pipelines, SHADERS_AT_ONCE, signal, async (label, index, signal) => {
    const code = directives + (await artifact.shader(label, signal));
    pipelines[index] = await createPipeline(gpu, label, code, signal);
  });
  return pipelines;
}

/** @param {Gpu} gpu @param {string} label @param {string} code @param {AbortSignal} signal */
export async function createPipeline(gpu, label, code, signal) {
  const module = await gpu.checked(label, signal, () => gpu.device.createShaderModule({ label, code }));
  const created = gpu.device.createComputePipelineAsync({ label, layout: "auto", compute: { module } });
  return until(created, signal).catch((error) => {
    signal.throwIfAborted();
    throw new Rejection(
      "unsupported-device",
      `This GPU's driver could not compile ${label}: ${error.message}`,
    );
  });
}

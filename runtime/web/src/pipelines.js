// Compiles a plan's shaders.

/** @import { Artifact } from "./artifact.js" */
/** @import { Plan } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { fail } from "./errors.js";
import { inPool, until } from "./tasks.js";

/** Enough to keep a browser's compiler threads busy. */
const SHADERS_AT_ONCE = 8;

/** By the names of their shaders' files. @typedef {Map<string, GPUComputePipeline>} Pipelines */

/** Adds those of a plan's pipelines that are lacking. @param {Gpu} gpu @param {Artifact} artifact @param {Plan} plan @param {Pipelines} pipelines @param {AbortSignal} signal */
export async function completePipelines(gpu, artifact, plan, pipelines, signal) {
  const lacking = plan.pipelines.filter((file) => !pipelines.has(file));
  if (!lacking.length) return;
  const directives = (plan.enable ?? []).map((extension) => `enable ${extension};\n`).join("");
  const readShader = await artifact.shaders(plan, signal);
  await inPool(lacking, SHADERS_AT_ONCE, signal, async (file, _, signal) => {
    pipelines.set(
      file,
      await createPipeline(gpu, file, directives + (await readShader(file, signal)), signal),
    );
  });
}

/** @param {Gpu} gpu @param {string} label @param {string} code @param {AbortSignal} signal */
export async function createPipeline({ device }, label, code, signal) {
  // A module that is refused fails its pipeline too, so its error is only needed for the message.
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ label, code });
  const moduleError = device.popErrorScope().catch(() => {});
  const created = device.createComputePipelineAsync({ label, layout: "auto", compute: { module } });
  return until(created, signal).catch(async (error) => {
    const { message } = (await until(moduleError, signal)) ?? error;
    fail("unsupported-device", `This GPU's driver could not compile ${label}: ${message}`);
  });
}

// Sharp previews, from a stage that decodes each step's guess.

/** @import { Sample } from "./format.js" */
/** @import { Job } from "./paint.js" */
import { damagedRecipe, hasCode } from "./errors.js";
import { nearestSizes } from "./recipe.js";
import { toImageData } from "./tensors.js";

/**
 * Loads the stage. That comes before the denoiser, which takes the memory back if both do
 * not fit. The function that it gives has no picture then, nor after an overflow: neither should cost the caller its own.
 * @param {Job} job @param {Sample} action
 */
export async function loadDecoder({ stages, call, picture }, { preview }) {
  if (!preview.stage) return undefined;
  const stage = stages.artifact.recipeStage(preview.stage);
  const [size] = nearestSizes(stage, picture, false);
  const [[input], [output]] = [size.inputs, size.outputs];
  if (!input || output?.shape.length !== 4) damagedRecipe("has a preview that does not fit its state");
  await stages
    .executor(stage, size, call)
    .catch((error) => hasCode(error, "out-of-memory") || Promise.reject(error));

  /** @param {Float32Array} guess */
  return async (guess) => {
    const executor = stages.loaded(stage, size);
    if (!executor) return undefined;
    const { plan, programs, gpu } = executor;
    executor.write(plan.inputs[input.name], guess);
    await gpu.queue.run([...programs.setup, ...programs.step], call.signal);
    const planes = await executor.read([plan.outputs[output.name]], call.signal);
    const [, , height, width] = output.shape;
    return planes.every(Number.isFinite) ? toImageData(planes, { width, height }) : undefined;
  };
}

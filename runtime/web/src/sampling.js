// The sampling loop. The sample stays on the device, and is read back only for a preview.

/** @import { Step } from "../diffc.js" */
/** @import { StageSize } from "./format.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Job } from "./paint.js" */
/** @import { Start } from "./start.js" */
import { damaged } from "./errors.js";
import { writeInputs } from "./inputs.js";
import { joined, list } from "./numbers.js";
import { preview } from "./preview.js";
import { finite } from "./stages.js";
import { tableRow } from "./table/table.js";

/**
 * Takes the start through every step. `inputs` are those of the denoiser that no step changes.
 * @param {Job} job @param {StageSize} size @param {Start} start @param {Tensors} inputs @param {(step: Step) => void} [onStep]
 */
export async function denoise({ stages, call, request, noise, latent, batch }, size, start, inputs, onStep) {
  const { table, sampling, guidance = 1 } = request;
  const executor = await stages.executor("unet", size, call);
  const { plan, programs } = executor;
  const sampler = plan.sampler ?? damaged(executor.variant.plan, "has no sampler");

  let { state } = start;
  const item = joined([state.map((value) => value * table.steps[0].inputScale), start.extraChannels ?? []]);
  writeInputs(executor, size, { ...inputs, sample: joined(list(batch, () => item)) });
  executor.write(sampler.state, state);
  executor.write(sampler.edit, start.edit);
  // Steps multiply what they do not use by zero, so none of it may hold a stale NaN.
  for (const region of [sampler.noise, sampler.history, sampler.fault]) executor.write(region);
  await executor.submit(programs.setup, call.signal);

  for (const [index, { timestep, drawsNoise, level }] of table.steps.entries()) {
    executor.write(plan.inputs.timestep, [timestep]);
    executor.write(sampler.coefficients, tableRow(table, index, guidance));
    if (drawsNoise) executor.write(sampler.noise, noise.draw(state.length));
    await executor.submit([...programs.step, ...programs.update], call.signal);
    if (onStep) {
      const guess = preview(
        sampling,
        level,
        state,
        await executor.read(plan.outputs.out_sample, call.signal),
        guidance,
        latent,
      );
      state = await executor.read(sampler.state, call.signal);
      onStep({ step: index + 1, steps: table.steps.length, preview: guess });
    }
  }
  const [fault] = await executor.read(sampler.fault, call.signal);
  return finite(
    "unet",
    fault ? Float32Array.of(Number.NaN) : await executor.read(sampler.state, call.signal),
  );
}

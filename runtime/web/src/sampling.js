// Sampling, whatever the process: the choice of steps, the first state, the loop and its previews. The state
// stays on the device, and is read back on the way only for a preview.

/** @import { Settings, Size } from "../diffc.js" */
/** @import { Preview, Sample, Sampling, Stage, StageSize } from "./format.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Job } from "./paint.js" */
/** @import { Level, Table } from "./table/coefficients.js" */
/** @import { Tensor } from "./tensors.js" */
import { damaged, damagedRecipe, refuse } from "./errors.js";
import { steer } from "./hints.js";
import { writeInputs } from "./inputs.js";
import { extrasIfAny } from "./lazy.js";
import { joined, list } from "./numbers.js";
import { checkFinite } from "./stages.js";
import { tableRow } from "./table/coefficients.js";
import { toImageData } from "./tensors.js";

/** A sampler's name without the differences between tools' spellings. @param {string} name */
const bareName = (name) =>
  String(name)
    .toLowerCase()
    .replace(/^k|[\s_-]/g, "")
    .replace("dpmpp", "dpm++")
    .replace("ancestral", "a")
    .replace("plms", "pndm");

/**
 * The sampler's name, the steps of the whole schedule, and how many of the first an edit leaves out.
 * @param {Sampling} sampling @param {Settings} settings @param {number} strength
 */
export function checkSteps({ process, default_sampler, default_steps }, settings, strength) {
  const isFlow = process.kind === "flow";
  const names = isFlow ? ["euler"] : Object.keys(process.samplers);
  const wanted = settings.sampler ?? default_sampler;
  const sampler = names.find((name) => bareName(name) === bareName(wanted));
  if (!sampler) {
    refuse(`There is no sampler "${wanted}". Choose one of: ${names.join(", ")}.`, { setting: "sampler" });
  }

  const count = settings.steps ?? default_steps;
  const limit = isFlow ? process.training_steps : process.alphas_cumprod.length;
  if (!(Number.isInteger(count) && count >= 1 && count <= limit)) {
    refuse(`This model takes 1 to ${limit} steps, not ${count}.`, { setting: "steps", limit, needed: count });
  }
  if (!(strength > 0 && strength <= 1)) {
    refuse(`The strength is ${strength}. It must be above 0, and at most 1.`, { setting: "strength" });
  }
  // The two processes round in opposite directions, as diffusers' pipelines do.
  const skipped = isFlow ? Math.floor(count - count * strength) : count - Math.floor(count * strength);
  if (skipped === count) {
    refuse(`A strength of ${strength} leaves none of ${count} steps. Raise either.`, { setting: "strength" });
  }
  return { sampler, count, skipped };
}

/**
 * The noise at the first deviation, or else the original with as much noise as the first step expects.
 * @param {Table} table @param {Tensor} noise @param {Tensor} [original] @returns {Tensor}
 */
export function firstState(table, { shape, data }, original) {
  if (!original) return { shape, data: data.map((value) => value * table.firstDeviation) };
  if (`${original.shape}` !== `${shape}`) damagedRecipe("mixes a picture with noise of another shape");
  const { level } = table.steps[0];
  return { shape, data: original.data.map((value, at) => level.signal * value + level.noise * data[at]) };
}

/**
 * Takes the first state through every step, and gives the last one.
 * @param {Job} job @param {Sample} action @param {Table} table @param {Stage} stage @param {StageSize} size
 * @param {Tensors} inputs They fit the size, and have zeros for the state and the time. @returns {Promise<Tensor>}
 */
export async function denoise(job, action, table, stage, size, inputs) {
  const { ports } = action;
  const { signal } = job.call;
  const { onStep } = job.settings;
  const guidance = job.request.numbers.get("guidance") ?? 1;
  const batch = job.request.isGuided ? 2 : 1;

  const first = job.value(action.state);
  const scaled = first.data.map((value) => value * table.steps[0].inputScale);
  const item = joined([scaled, action.extra ? job.value(action.extra).data : []]);
  const stateInput = inputs.get(ports.state);
  const timeInput = inputs.get(ports.time);
  const prediction = size.outputs.find(({ name }) => name === ports.prediction);
  const isPredicted = first.shape[0] === 1 && `${prediction?.shape}` === `${first.shape.with(0, batch)}`;
  if (!isPredicted || !timeInput || stateInput?.data.length !== batch * item.length) {
    damagedRecipe("has a state that does not fit its denoiser");
  }
  stateInput.data = joined(list(batch, () => item));

  const lazy = job.settings.onStep && (await extrasIfAny(job.stages.artifact, job.call.signal)); // For previews.
  const decode = await lazy?.loadDecoder?.(job, action); // For previews.
  const executor = await job.stages.executor(stage, size, job.call);
  const { plan, programs } = executor;
  const sampler = plan.sampler ?? damaged(executor.variant.plan, "has no sampler");
  writeInputs(executor, size, inputs);
  executor.write(sampler.state, first.data);
  executor.write(sampler.edit, action.edit ? job.value(action.edit).data : undefined);
  // Steps multiply what they do not use by zero, so none of it may hold a stale NaN.
  for (const region of [sampler.noise, sampler.history, sampler.fault]) executor.write(region);
  await executor.gpu.queue.run(programs.setup, signal);

  let state = first.data;
  for (const [index, step] of table.steps.entries()) {
    executor.write(plan.inputs[ports.time], timeInput.data.fill(step.timestep));
    executor.write(sampler.coefficients, tableRow(table, index, guidance));
    if (step.drawsNoise) executor.write(sampler.noise, job.draw(state.length));
    let commands = programs.step;
    commands = steer(executor, action, job.hints, index, table.steps.length); // For hints.
    await executor.gpu.queue.run([...commands, ...programs.update], signal);
    if (onStep) {
      const values = await executor.read([sampler.state, plan.outputs[ports.prediction]], signal);
      const predictions = values.subarray(state.length);
      checkFinite(stage, ports.prediction, predictions);
      const guess = guessFinalState(job.request.recipe.sampling, step.level, state, predictions, guidance);
      let preview = drawPreview(action.preview, { shape: first.shape, data: guess }, job.picture);
      preview = (await decode?.(guess)) ?? preview; // For previews.
      state = values.subarray(0, state.length);
      onStep({ step: index + 1, steps: table.steps.length, preview });
    }
  }

  const values = await executor.read([sampler.fault, sampler.state], signal);
  const data = values[0] ? Float32Array.of(Number.NaN) : values.subarray(-state.length);
  checkFinite(stage, ports.prediction, data);
  return { shape: first.shape, data };
}

/**
 * @param {Sampling | null} sampling @param {Level} level @param {Float32Array} state What the step started from.
 * @param {Float32Array} predictions Without and with the prompt, or only one. @param {number} guidance
 */
function guessFinalState(sampling, { signal, noise, slopeShare = 0 }, state, predictions, guidance) {
  const norm = Math.hypot(signal, noise);
  const [ofState, ofPrediction] = {
    epsilon: [1 / signal, -noise / signal],
    v_prediction: [signal / norm ** 2, -noise / norm],
    sample: [0, 1],
    slope: [1, slopeShare],
  }[sampling?.process.kind === "diffusion" ? sampling.process.prediction : "slope"];
  const prompted = predictions.subarray(-state.length);
  return state.map((value, at) => {
    const guided = predictions[at] + guidance * (prompted[at] - predictions[at]);
    return ofState * value + ofPrediction * guided;
  });
}

/** A rough picture, with one pixel for each element of the guess. @param {Preview} preview @param {Tensor} guess @param {Size} picture */
export function drawPreview({ pixels_per_element, channels_last, colours = [] }, { shape, data }, picture) {
  const width = Math.floor(picture.width / pixels_per_element);
  const height = Math.floor(picture.height / pixels_per_element);
  const area = width * height;
  const channels = shape.at(channels_last ? -1 : 1) ?? 1;
  if (channels * area !== data.length) damagedRecipe("has a preview that does not fit its state");

  const planes = new Float32Array((colours.length ? 3 : channels) * area);
  for (let channel = 0; channel < channels; channel++) {
    const colour = colours[channel] ?? [];
    for (let pixel = 0; pixel < area; pixel++) {
      const value = data[channels_last ? pixel * channels + channel : channel * area + pixel];
      if (!colours.length) planes[channel * area + pixel] = value;
      for (let plane = 0; plane < colour.length; plane++)
        planes[plane * area + pixel] += colour[plane] * value;
    }
  }
  return toImageData(planes, { width, height });
}

// The samplers that go from one trained timestep to another and keep no history.

/** @import { Course } from "./course.js" */
import { refuse } from "../errors.js";
import { list } from "../numbers.js";
import { f32, levelAt } from "./course.js";

/** The deviation of the data, in LCM's boundary condition. */
const DATA_DEVIATION = 0.5;

/** @param {Course} course */
export function ddpm(course) {
  const timesteps = course.timesteps();
  return course.table((index) => {
    const timestep = timesteps[index];
    const [alpha, next] = [course.alphas[timestep], course.alphas[timesteps[index + 1]] ?? 1];
    const beta = 1 - f32(alpha / next);
    const variance = course.schedule.variance === "fixed_large" ? beta : ((1 - next) / (1 - alpha)) * beta;
    const coefficients = {
      ...course.denoising(levelAt(alpha)),
      sample: (Math.sqrt(1 - beta) * (1 - next)) / (1 - alpha),
      clean: (Math.sqrt(next) * beta) / (1 - alpha),
      noise: timestep ? Math.sqrt(variance) : 0,
    };
    return course.step(timestep, coefficients, timestep > 0);
  });
}

/** @param {Course} course */
export function ddim(course) {
  const timesteps = course.timesteps();
  return course.table((index) =>
    ddimStep(course, timesteps[index], course.alphaOrFinal(timesteps[index] - course.stride)),
  );
}

/** @param {Course} course @param {number} timestep @param {number} nextAlpha */
export function ddimStep(course, timestep, nextAlpha) {
  const [now, next] = [course.alphas[timestep], nextAlpha].map(levelAt);
  const [fromSample, fromPrediction] = course.noiseShares(now);
  return course.step(timestep, {
    ...course.denoising(now),
    sample: next.noise * fromSample,
    clean: next.signal,
    prediction: next.noise * fromPrediction,
  });
}

/** Timesteps are chosen among those that the model was distilled on. @param {Course} course */
export function distilledTimesteps({ alphas, count, schedule }) {
  const distilled = Math.min(schedule.original_steps, alphas.length);
  if (count > distilled)
    refuse(`The sampler takes 1 to ${distilled} steps with this model, not ${count}.`, {
      setting: "steps",
      limit: distilled,
      needed: count,
    });
  return list(
    count,
    (index) =>
      (distilled - Math.floor(index * (distilled / count))) * Math.floor(alphas.length / distilled) - 1,
  );
}

/** @param {Course} course */
export function lcm(course) {
  const { alphas, count, schedule } = course;
  const timesteps = distilledTimesteps(course);
  return course.table((index) => {
    const timestep = timesteps[index];
    const scaled = timestep * schedule.timestep_scaling;
    const norm = Math.hypot(scaled, DATA_DEVIATION);
    const { signal, noise } = levelAt(alphas[timesteps[index + 1]] ?? 1);
    const coefficients = {
      ...course.denoising(levelAt(alphas[timestep])),
      sample: signal * (DATA_DEVIATION / norm) ** 2,
      clean: (signal * scaled) / norm,
      noise,
    };
    return course.step(timestep, coefficients, index + 1 < count);
  });
}

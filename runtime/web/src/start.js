// Where sampling starts: noise, or a picture with noise added, and what inpainting needs.
//
// Noise is drawn in the order of diffusers' pipelines: the picture's posterior sample, the first noise,
// then the masked picture's posterior sample.

/** @import { Job } from "./paint.js" */
import { elements, joined, list } from "./numbers.js";

/**
 * @typedef {object} Start
 * @property {Float32Array} state
 * @property {Float32Array} [extraChannels] What an inpainting denoiser takes after the sample.
 * @property {Float32Array} [edit] The plan's planes, where the original is blended back after each step.
 */

/** @param {Job} job @param {Uint8ClampedArray} [image] @param {Uint8ClampedArray} [mask] @returns {Promise<Start>} */
export async function prepareStart(job, image, mask) {
  const { table, strength, sampling } = job.request;
  const draw = () => job.noise.draw(elements(job.latent));
  /** @param {Float32Array} noise */
  const fromNoise = (noise) => noise.map((value) => value * table.firstDeviation);
  if (!image) return { state: fromNoise(draw()) };

  const { width, height } = job.picture;
  const area = width * height;
  /** @param {number} pixel */
  const isRepainted = (pixel) =>
    !!mask && 2126 * mask[4 * pixel] + 7152 * mask[4 * pixel + 1] + 722 * mask[4 * pixel + 2] >= 1_280_000;
  /** A sample of the posterior of a picture whose hidden pixels are grey. @param {(pixel: number) => boolean} isHidden */
  const encode = async (isHidden) => {
    const sample = new Float32Array(3 * area).map((_, at) =>
      isHidden(at % area) ? 0 : (2 * image[4 * (at % area) + Math.floor(at / area)]) / 255 - 1,
    );
    return (await job.run("vae_encoder", { sample, noise: draw() })).latents;
  };

  const inpaints = sampling.latents?.inpaints;
  const startsFromNoise = mask && strength === 1;
  const original = startsFromNoise && inpaints ? new Float32Array() : await encode(() => false);
  const noise = draw();
  const { level } = table.steps[0];
  const state = startsFromNoise
    ? fromNoise(noise)
    : original.map((value, at) => level.signal * value + level.noise * noise[at]);
  if (!mask) return { state };

  // Each latent takes the mask at its first pixel, as nearest-neighbour sampling does.
  const [, channels, rows, columns] = job.latent;
  const repainted = list(rows * columns, (at) =>
    Number(
      isRepainted(
        Math.floor((Math.floor(at / columns) * height) / rows) * width +
          Math.floor(((at % columns) * width) / columns),
      ),
    ),
  );
  if (inpaints) return { state, extraChannels: joined([repainted, await encode(isRepainted)]) };
  // diffusers encodes the masked picture for these models too. Only its draw has any effect.
  draw();
  return {
    state,
    edit: joined([...list(channels, () => repainted.map((value) => 1 - value)), original, noise]),
  };
}

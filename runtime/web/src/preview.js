// A step's guess at the finished picture, without the decoder.

/** @import { Sampling } from "./format.js" */
/** @import { Level } from "./table/course.js" */
import { toImageData } from "./pictures.js";

/**
 * The red, green and blue that each latent channel adds, for SD 1 and 2 and for SDXL. They are linear
 * fits to the published autoencoders, and the figures are ComfyUI's.
 */
const LATENT_COLOURS = [
  [0.3512, 0.2297, 0.3227, 0.325, 0.4974, 0.235, -0.2829, 0.1762, 0.2721, -0.212, -0.2616, -0.7177],
  [0.3651, 0.4232, 0.4341, -0.2533, -0.0042, 0.1068, 0.1076, 0.1111, -0.0362, -0.3165, -0.2492, -0.2188],
];

/**
 * @param {Sampling} sampling @param {Level} level @param {Float32Array} sample What the step started from.
 * @param {Float32Array} predictions Without and with the prompt, or only one.
 * @param {number} guidance @param {number[]} shape
 */
export function preview(sampling, { signal, noise }, sample, predictions, guidance, [, , height, width]) {
  const norm = Math.hypot(signal, noise);
  const [ofSample, ofPrediction] = {
    epsilon: [1 / signal, -noise / signal],
    v_prediction: [signal / norm ** 2, -noise / norm],
    sample: [0, 1],
  }[sampling.prediction];
  const prompted = predictions.subarray(-sample.length);
  const clean = sample.map(
    (value, at) =>
      ofSample * value + ofPrediction * (predictions[at] + guidance * (prompted[at] - predictions[at])),
  );
  if (!sampling.latents) return toImageData(clean, { width, height });

  const colours = LATENT_COLOURS[sampling.text?.encoders.length === 2 ? 1 : 0];
  const area = width * height;
  const planes = new Float32Array(3 * area);
  for (const [index, share] of colours.entries()) {
    const [from, to] = [Math.floor(index / 3) * area, (index % 3) * area];
    for (let at = 0; at < area; at++) planes[to + at] += share * (clean[from + at] ?? 0);
  }
  return toImageData(planes, { width, height });
}

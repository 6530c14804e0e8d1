// From settings to a picture: encode the prompts and any starting picture, denoise, and decode.

/** @import { Artifact } from "./artifact.js" */
/** @import { Settings, Size } from "../diffc.js" */
/** @import { StageSize } from "./format.js" */
/** @import { Tensors } from "./inputs.js" */
/** @import { Call, Stages } from "./stages.js" */
import { INDEX_FILE, spellSize } from "./artifact.js";
import { denoise } from "./denoise.js";
import { damaged } from "./errors.js";
import { Noise } from "./noise.js";
import { decodePicture, toImageData, toPixels } from "./pictures.js";
import { encodePrompts, tokenize } from "./prompt.js";
import { checkRequest } from "./request.js";
import { prepareStart } from "./start.js";

/**
 * One picture in the making.
 * @typedef {object} Job
 * @property {Stages} stages
 * @property {Call} call
 * @property {ReturnType<typeof checkRequest>} request
 * @property {Noise} noise
 * @property {Size} picture
 * @property {number[]} latent The shape of what is denoised, at batch 1.
 * @property {number} batch
 * @property {(stage: string, inputs: Tensors) => Promise<Tensors>} run
 */

/**
 * A stage at a picture's size. The denoiser is at batch 2 if there is guidance to compute.
 * @param {Artifact} artifact @param {string} name @param {Size | undefined} picture @param {number} [guidance]
 */
export function sizeFor(artifact, name, picture, guidance = 1) {
  const single = artifact.size(name, picture);
  if (name !== "unet" || guidance <= 1 || single.inputs.some((port) => port.name === "guidance_scale"))
    return single;
  /** @param {StageSize} size */
  const isDouble = (size) =>
    spellSize(size) === spellSize(single) &&
    size.inputs.some(({ name, shape }) => name === "sample" && shape[0] === 2);
  return artifact.stage(name).sizes.find(isDouble) ?? damaged(INDEX_FILE, "has no plan for guidance");
}

/** The stages that a picture goes through. @param {Artifact} artifact @param {boolean} isEdit */
export function paintingStages({ index: { sampling } }, isEdit) {
  const encoders = sampling?.text?.encoders.map(({ stage }) => stage) ?? [];
  return [
    ...encoders,
    ...(isEdit ? ["vae_encoder"] : []),
    "unet",
    ...(sampling?.latents ? ["vae_decoder"] : []),
  ];
}

/** @param {Stages} stages @param {Settings} settings @param {Call} call */
export async function paint(stages, settings, call) {
  const { artifact } = stages;
  const request = checkRequest(artifact.index, settings);
  const { sampling, guidance } = request;
  const own = settings.image && (await decodePicture(settings.image, "image"));
  const hasOwn = artifact
    .stage("unet")
    .sizes.some((size) => spellSize(size) === `${own?.width}x${own?.height}`);
  const size = sizeFor(artifact, "unet", settings.size ?? (hasOwn ? own : undefined), guidance);
  const shape = size.outputs.find(({ name }) => name === "out_sample")?.shape;
  if (!size.picture || shape?.length !== 4) damaged(INDEX_FILE, "samples something that is not a picture");
  const picture = { width: size.picture[0], height: size.picture[1] };
  const image = own && (await toPixels(own, picture));
  const mask = settings.mask && (await toPixels(await decodePicture(settings.mask, "mask"), picture));
  const ids = sampling.text && (await tokenize(artifact, sampling.text, settings, call.signal));
  await stages.preload(
    paintingStages(artifact, !!image).map((name) => [name, sizeFor(artifact, name, picture, guidance)]),
    call,
  );

  /** @type {Job} */
  const job = {
    stages,
    call,
    request,
    picture,
    noise: new Noise(request.seed),
    latent: shape.with(0, 1),
    batch: shape[0],
    run: (name, inputs) => stages.run(name, artifact.size(name, picture), inputs, call),
  };
  const inputs = sampling.text && ids ? await encodePrompts(job, sampling.text, ids, job.batch) : {};
  for (const { name, preset } of size.inputs) {
    const values = name === "guidance_scale" && guidance !== undefined ? [guidance] : preset;
    if (values) inputs[name] = Float32Array.from(values);
  }
  const values = await denoise(job, size, await prepareStart(job, image, mask), inputs, settings.onStep);
  if (!sampling.latents) return toImageData(values, picture);

  const { scale, shift } = sampling.latents;
  const latent_sample = values.map((value, at) => {
    const channel = Math.floor(at / (shape[2] * shape[3]));
    return value / scale[channel % scale.length] + shift[channel % shift.length];
  });
  return toImageData((await job.run("vae_decoder", { latent_sample })).sample, picture);
}

// Format 1, and its translation into format 2. runtime/src/legacy.rs does the same, and writes the same recipes.
//
// Format 1 had no recipe. Its runtime knew Stable Diffusion's stages and ports by name, and the index held only
// a few settings. `upgrade` writes down what that runtime did as a recipe, so that there is one way of painting.
// No other module names a stage, a port or a family.
//
// For example, `"latents": { "scale": [0.18215], "shift": [0], "inpaints": false }` becomes an `affine` action
// and a run of `vae_decoder` after sampling, and the actions of image to image before it.

/** @import { Action, Control, Frame, Index, Recipe, Sample, Schedule, Stage, Tokenizer } from "./format.js" */

/**
 * @typedef {object} OldSampling
 * @property {string} default_sampler
 * @property {number} default_steps
 * @property {"epsilon" | "v_prediction" | "sample"} prediction
 * @property {number[]} alphas_cumprod
 * @property {Record<string, Schedule | string>} samplers
 * @property {OldText | null} text It is null for a model that takes no prompt.
 * @property {{ scale: number[], shift: number[], inpaints: boolean } | null} latents It is null for a model of pixels.
 */

/**
 * @typedef {object} OldText
 * @property {{ stage: string, tokenizer: Tokenizer & { start: number, end: number, pad: number } }[]} encoders
 * @property {number} chunk The ids in one run of an encoder, the start and end tokens among them.
 * @property {number} max_tokens
 * @property {number} default_guidance
 * @property {boolean} zero_negative Whether an absent negative prompt is zeros, or the empty prompt.
 */

const DENOISER = "unet";
const ENCODER = "vae_encoder";
const DECODER = "vae_decoder";
/** SDXL and its refiner have this encoder, and no other model of format 1 does. */
const SDXL_ENCODER = "text_encoder_2";
/** Noise and masks take their shapes from the prediction. */
const STATE_PORT = { stage: DENOISER, port: "out_sample" };

/**
 * The red, green and blue that each latent channel adds to a preview. They are linear fits to the published
 * autoencoders, and the figures are ComfyUI's.
 */
const SD_COLOURS = [
  [0.3512, 0.2297, 0.3227],
  [0.325, 0.4974, 0.235],
  [-0.2829, 0.1762, 0.2721],
  [-0.212, -0.2616, -0.7177],
];
const SDXL_COLOURS = [
  [0.3651, 0.4232, 0.4341],
  [-0.2533, -0.0042, 0.1068],
  [0.1076, 0.1111, -0.0362],
  [-0.3165, -0.2492, -0.2188],
];

/** This is diffusers' strength for image to image. With a mask it is 1. */
const DEFAULT_STRENGTH = 0.8;
/** No latent has this many channels. The bound keeps a damaged shape from making a huge recipe. */
const MOST_CHANNELS = 4096;

/** The index of format 2 that paints what one of format 1 painted. @param {Index & { sampling?: OldSampling | null }} old @returns {Index} */
export function upgrade({ sampling, cannot_paint, ...index }) {
  const { stages } = index;
  markGuidedSizes(findStage(stages, DENOISER));

  /** The recipe, or why there is none. @type {Recipe | string} */
  let outcome = `that needs a \`${DENOISER}\` stage from a sample of 1 to 4 channels and a timestep to a prediction of the same shape`;
  if (sampling) outcome = sampled(stages, sampling);
  else if (stages.every(({ name }) => name === ENCODER || name === DECODER)) outcome = roundTrip(stages);
  else if (cannot_paint) outcome = withoutFlags(cannot_paint);

  if (typeof outcome === "string") return { ...index, version: 2, recipe: null, cannot_paint: outcome };
  return { ...index, version: 2, recipe: outcome };
}

/** Format 1 listed each size of a guided denoiser twice, and the second has a batch of 2. @param {Stage} [denoiser] */
function markGuidedSizes(denoiser) {
  const earlier = new Set();
  for (const size of denoiser?.sizes ?? []) {
    if (earlier.has(`${size.picture}`) && shapeOfPort(size.inputs, "sample")?.[0] === 2) size.guided = true;
    earlier.add(`${size.picture}`);
  }
}

/** Format 1 stored messages that name the command's flags. This spells them as format 2 does. @param {string} message */
function withoutFlags(message) {
  return message.replace(
    /(?<=^| )--([a-z][a-z\d-]*)/g,
    (_, flag) => `option \`${flag.replaceAll("-", "_")}\``,
  );
}

/** @param {Stage[]} stages @param {string} name */
const findStage = (stages, name) => stages.find((stage) => stage.name === name);

/** @param {{ name: string, shape: number[] }[] | undefined} ports @param {string} name */
const shapeOfPort = (ports, name) => ports?.find((port) => port.name === name)?.shape;

/** @param {string} picture @returns {Recipe} */
const emptyRecipe = (picture) => ({
  sizes: [],
  controls: {},
  tokenizers: {},
  sampling: null,
  actions: [],
  picture,
});

/** Adds actions that run where all of `when` hold, and none of `unless`. @param {Recipe} recipe @param {string[]} when @param {string[]} unless @param {Action[]} actions */
function addIf(recipe, when, unless, ...actions) {
  for (const action of actions) recipe.actions.push({ when, unless, ...action });
}

/** A picture through an autoencoder and back: the decoding of its posterior's mean. @param {Stage[]} stages */
function roundTrip(stages) {
  const encoder = findStage(stages, ENCODER);
  const decoder = findStage(stages, DECODER);
  if (!encoder || !decoder)
    return `it has no \`${encoder ? DECODER : ENCODER}\` stage, which a round trip needs`;

  const recipe = emptyRecipe("picture");
  let latentChannels = 0;
  for (const size of encoder.sizes) {
    const [, channels = 0, height, width] = shapeOfPort(size.inputs, "sample") ?? [];
    const [, parameterChannels, rows, columns] = shapeOfPort(size.outputs, "latent_parameters") ?? [];
    latentChannels = parameterChannels / 2;
    const mean = `${[1, latentChannels, rows, columns]}`;
    const decoding = decoder.sizes.find(({ inputs }) => `${shapeOfPort(inputs, "latent_sample")}` === mean);
    const decodedChannels = shapeOfPort(decoding?.outputs, "sample")?.[1] ?? 0;
    if (Math.min(channels, decodedChannels) < 1 || Math.max(channels, decodedChannels) > 4) {
      return "a round trip needs an autoencoder that takes and gives 1 to 4 channels";
    }
    recipe.sizes.push([width, height]);
    recipe.controls.image = { kind: "picture", channels, required: true };
  }
  recipe.actions.push(
    { do: "pixels", control: "image", into: "image" },
    { do: "run", stage: ENCODER, inputs: { sample: "image" }, outputs: { latent_parameters: "parameters" } },
    { do: "slice", of: "parameters", axis: 1, start: 0, length: latentChannels, into: "mean" },
    decodeAction("mean"),
  );
  return recipe;
}

/** Stable Diffusion, or a denoiser of pixels. @param {Stage[]} stages @param {OldSampling} sampling */
function sampled(stages, { text, latents, ...sampling }) {
  const denoiser = findStage(stages, DENOISER);
  if (!denoiser) return `it has no \`${DENOISER}\` stage`;
  const recipe = emptyRecipe(latents ? "picture" : "last");
  for (const { picture, guided } of denoiser.sizes) {
    if (picture && !guided) recipe.sizes.push(picture);
  }
  const { inputs, outputs } = denoiser.sizes[0];
  const hasLearntGuidance = !!shapeOfPort(inputs, "guidance_scale");

  /** @type {Sample} */
  const sample = {
    do: "sample",
    stage: DENOISER,
    ports: { state: "sample", time: "timestep", prediction: "out_sample" },
    inputs: {},
    state: "first",
    preview: { pixels_per_element: 1 },
    into: "last",
  };
  if (text) {
    const hasPooled = encodePrompts(recipe, stages, text, !!shapeOfPort(inputs, "text_embeds"));
    sample.inputs.encoder_hidden_states = "prompt.context";
    if (hasPooled) sample.inputs.text_embeds = "prompt.pooled";
    if (hasLearntGuidance) {
      recipe.actions.push({ do: "number", control: "guidance", into: "guidance" });
      sample.inputs.guidance_scale = "guidance";
    }
  }

  const [, channels, , columns] = shapeOfPort(outputs, "out_sample") ?? [];
  if (latents) {
    const isSdxl = text?.encoders.some(({ stage }) => stage === SDXL_ENCODER);
    const colours = isSdxl ? SDXL_COLOURS : SD_COLOURS;
    sample.preview = { pixels_per_element: Math.floor(recipe.sizes[0][0] / columns), colours };
  }
  const canEncode = latents && findStage(stages, ENCODER);
  if (latents?.inpaints) {
    if (!canEncode) return `it has no \`${ENCODER}\` stage, which inpainting needs`;
    sampleInpainting(recipe, sample);
  } else if (canEncode) {
    sampleWithEdits(recipe, sample, Math.min(channels, MOST_CHANNELS));
  } else {
    recipe.actions.push(noiseAction("noise"), startAction(), sample);
  }
  if (latents) {
    recipe.actions.push(
      { do: "affine", of: "last", divisor: latents.scale, shift: latents.shift, into: "latents" },
      decodeAction("latents"),
    );
  }

  const { default_sampler, default_steps, prediction, alphas_cumprod, samplers } = sampling;
  for (const [name, offer] of Object.entries(samplers)) {
    if (typeof offer === "string") samplers[name] = withoutFlags(offer);
  }
  recipe.sampling = {
    default_sampler,
    default_steps,
    guides: !!text && !hasLearntGuidance,
    process: { kind: "diffusion", prediction, alphas_cumprod, samplers },
  };
  return recipe;
}

/**
 * Makes `prompt.context` and, if it returns true, `prompt.pooled`. Under guidance, the negative prompt's come
 * first in their batch.
 *
 * A long prompt is encoded in chunks, each between its own start and end token, and their states are joined.
 * The first chunk of the last encoder that pools gives the pooled state.
 * @param {Recipe} recipe @param {Stage[]} stages @param {OldText} text @param {boolean} takesPooled
 */
function encodePrompts(recipe, stages, text, takesPooled) {
  recipe.controls.prompt = { kind: "text" };
  recipe.controls.negative = { kind: "text" };
  recipe.controls.guidance = { kind: "number", default: text.default_guidance };

  const factsOfControls = Object.entries({
    negative: text.zero_negative ? ["guided", "negative"] : ["guided"],
    prompt: [],
  });
  let hasPooled = false;
  for (const { stage, tokenizer } of text.encoders) {
    const { file, sha256, added, start, end, pad } = tokenizer;
    recipe.tokenizers[stage] = { kind: "word_bpe", file, sha256, added };
    /** @type {Frame} */
    const frame = {
      before: [start],
      after: [end],
      pad,
      length: text.chunk,
      overflow: { kind: "rows", max_tokens: text.max_tokens },
    };
    const pools = takesPooled && !!shapeOfPort(findStage(stages, stage)?.sizes[0].outputs, "text_embeds");
    hasPooled ||= pools;
    /** @type {Record<string, string>} */
    const outputs = { hidden_states: "states" };
    if (pools) outputs.text_embeds = "pooled";

    for (const [control, facts] of factsOfControls) {
      /** @type {Action[]} */
      const actions = [
        { do: "tokenize", control, tokenizer: stage, frame, into: "ids" },
        { do: "run", stage, inputs: { input_ids: "ids" }, outputs, each_row: true },
        { do: "chain", of: "states", into: `${control}.${stage}` },
      ];
      if (pools)
        actions.push({ do: "slice", of: "pooled", axis: 0, start: 0, length: 1, into: `${control}.pooled` });
      addIf(recipe, facts, [], ...actions);
    }
  }
  for (const [control, facts] of factsOfControls) {
    const parts = text.encoders.map(({ stage }) => `${control}.${stage}`);
    addIf(recipe, facts, [], joinAction(parts, 2, `${control}.context`));
  }

  for (const kind of hasPooled ? ["context", "pooled"] : ["context"]) {
    const positive = `prompt.${kind}`;
    const negative = `negative.${kind}`;
    if (text.zero_negative)
      addIf(recipe, ["guided"], ["negative"], { do: "zeros", like: positive, into: negative });
    addIf(recipe, ["guided"], [], joinAction([negative, positive], 0, positive));
  }
  return hasPooled;
}

/**
 * Text to image, image to image, and inpainting that blends the original back after each step.
 *
 * Noise is drawn in the order of diffusers' pipelines: the picture's posterior sample, the first noise, and then
 * the masked picture's posterior sample.
 * @param {Recipe} recipe @param {Sample} sample @param {number} channels
 */
function sampleWithEdits(recipe, sample, channels) {
  Object.assign(recipe.controls, editControls(false));
  addIf(recipe, ["image"], [], ...encodeImageActions("original"));
  recipe.actions.push(noiseAction("noise"));
  addIf(recipe, [], ["image"], startAction());
  addIf(recipe, ["image"], [], startAction("original"));
  addIf(recipe, ["mask", "full_strength"], [], startAction());
  addIf(recipe, [], ["mask"], sample);

  /** @type {Action[]} */
  const blending = [
    // diffusers encodes the masked picture for these models too. Only its draw has any effect.
    noiseAction("unused"),
    maskAction(),
    { do: "affine", of: "mask", divisor: [-1], shift: [1], into: "kept" },
    joinAction(Array(channels).fill("kept"), 1, "kept"),
    joinAction(["kept", "original", "noise"], 0, "edit"),
    { ...sample, edit: "edit" },
  ];
  addIf(recipe, ["mask"], [], ...blending);
}

/** Inpainting with a denoiser that also takes the mask and the latents of the masked picture. @param {Recipe} recipe @param {Sample} sample */
function sampleInpainting(recipe, sample) {
  Object.assign(recipe.controls, editControls(true));
  addIf(recipe, [], ["full_strength"], ...encodeImageActions("original"));
  recipe.actions.push(noiseAction("noise"));
  addIf(recipe, ["full_strength"], [], startAction());
  addIf(recipe, [], ["full_strength"], startAction("original"));
  recipe.actions.push(maskAction(), ...encodeImageActions("masked", "mask"));
  recipe.actions.push(joinAction(["mask", "masked"], 1, "extra"), { ...sample, extra: "extra" });
}

/** @param {boolean} required @returns {Record<string, Control>} */
const editControls = (required) => ({
  image: { kind: "picture", channels: 3, required },
  mask: { kind: "mask", required, needs: "image" },
  strength: { kind: "number", default: DEFAULT_STRENGTH, default_with: { mask: 1 }, needs: "image" },
});

/** The actions that draw a sample of the image's posterior. @param {string} into @param {string} [hidden_by] @returns {Action[]} */
const encodeImageActions = (into, hidden_by) => [
  { do: "pixels", control: "image", hidden_by, into: "image" },
  noiseAction("posterior_noise"),
  {
    do: "run",
    stage: ENCODER,
    inputs: { sample: "image", noise: "posterior_noise" },
    outputs: { latents: into },
  },
];

/** @param {string} latents @returns {Action} */
const decodeAction = (latents) => ({
  do: "run",
  stage: DECODER,
  inputs: { latent_sample: latents },
  outputs: { sample: "picture" },
});

/** @param {string} into @returns {Action} */
const noiseAction = (into) => ({ do: "noise", like: STATE_PORT, into });

/** @returns {Action} */
const maskAction = () => ({ do: "mask", control: "mask", like: STATE_PORT, into: "mask" });

/** @param {string} [original] @returns {Action} */
const startAction = (original) => ({ do: "start", noise: "noise", original, into: "first" });

/** @param {string[]} parts @param {number} axis @param {string} into @returns {Action} */
const joinAction = (parts, axis, into) => ({ do: "join", parts, axis, into });

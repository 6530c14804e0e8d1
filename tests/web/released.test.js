// The frozen artifacts of format 1, under the npm package on Dawn: their pictures, previews and errors.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { DiffcError } from "../../runtime/web/diffc.js";
import { Noise } from "../../runtime/web/src/noise.js";
import { ownRuntime, publish, server, withModel } from "./dawn.js";
import { assertClose, editIndex, frozen, frozenSettings, readJson, readPng, site } from "./support.js";

const pictures = readJson(frozen("pictures.json"));
const image = readPng(frozen("pictures/image.png"));

for (const artifact of new Set(pictures.map((picture) => picture.artifact))) {
  test(`the frozen ${artifact} paints diffusers' pictures`, () =>
    withModel(publish(frozen(artifact)), {}, async (model) => {
      for (const picture of pictures) {
        if (picture.artifact !== artifact) continue;
        const painted = await model.generate(frozenSettings(picture));
        assertClose(painted, readPng(frozen(picture.reference)), picture.least_psnr);
      }
    }));
}

test("a model tells and loads what it did under the released runtime", async () => {
  for (const artifact of ["sd1", "sdxl", "inpainting-refiner", "int8", "autoencoder"]) {
    const folder = publish(frozen(artifact));
    const open = async (runtime) => {
      server.requests.length = 0;
      const info = await withModel(folder, { runtime }, (model) => model.info);
      return { info, files: server.requests.toSorted() };
    };
    const released = await open(await ownRuntime(folder));
    const { info, files } = await open(undefined);
    assert.deepEqual(files, released.files);

    const { download, memory, needsImage, prompt, negative, promptSyntax, references, ...releasedFields } =
      info;
    assert.equal(references, 0);
    assert.deepEqual([prompt, negative, promptSyntax], [undefined, undefined, undefined]);
    const isAutoencoder = artifact === "autoencoder";
    // An autoencoder could not paint, and so had no sizes.
    if (isAutoencoder) released.info.sizes = [{ width: image.width, height: image.height }];
    assert.deepEqual(releasedFields, released.info);
    assert.equal(needsImage, isAutoencoder || info.needsMask);
    assert.ok(memory.least > Math.max(...Object.values(info.stages)) && memory.least <= memory.picture);
    const edit = needsImage ? 0 : (info.stages.vae_encoder ?? 0);
    const total = Object.values(info.stages).reduce((sum, bytes) => sum + bytes);
    assert.deepEqual(download, { picture: total - edit, edit });
  }
});

/** ComfyUI's `latent_rgb_factors`, with a row for each of red, green and blue. */
const SD_FACTORS = [
  [0.3512, 0.325, -0.2829, -0.212],
  [0.2297, 0.4974, 0.1762, -0.2616],
  [0.3227, 0.235, 0.2721, -0.7177],
];
const SDXL_FACTORS = [
  [0.3651, -0.2533, 0.1076, -0.3165],
  [0.4232, -0.0042, 0.1111, -0.2492],
  [0.4341, 0.1068, -0.0362, -0.2188],
];

/** DDIM's first guess at the latents, of two unguided steps with an empty prompt, from the stages alone. */
async function firstGuess(model, { stages, sampling }) {
  const { inputs, outputs } = stages.find(({ name }) => name === "unet").sizes[0];
  const [, channels, rows, columns] = outputs[0].shape;
  const random = new Noise(0);
  const noise = random.draw(channels * rows * columns);

  const [{ stage, tokenizer }] = sampling.text.encoders;
  const input_ids = Array(sampling.text.chunk).fill(tokenizer.pad);
  input_ids.splice(0, 2, tokenizer.start, tokenizer.end);
  const text = await model.run(stage, { input_ids });

  const timestep = sampling.alphas_cumprod.length / 2 + 1;
  const given = { sample: [...noise], timestep, encoder_hidden_states: text.hidden_states };
  if (sampling.latents.inpaints) {
    // The whole picture is masked, so the encoder sees grey.
    const grey = new Float32Array(3 * image.width * image.height);
    const { latents } = await model.run("vae_encoder", { sample: grey, noise: random.draw(noise.length) });
    given.sample.push(...Array(rows * columns).fill(1), ...latents);
    given.text_embeds = text.text_embeds;
    given.time_ids = inputs.find(({ name }) => name === "time_ids").preset;
  }
  const { out_sample } = await model.run("unet", given);
  const alpha = sampling.alphas_cumprod[timestep];
  assert.equal(sampling.prediction, "epsilon");
  const latents = noise.map(
    (value, at) => (value - Math.sqrt(1 - alpha) * out_sample[at]) / Math.sqrt(alpha),
  );
  return { latents, width: columns, height: rows };
}

for (const [artifact, factors] of Object.entries({ sd1: SD_FACTORS, "inpainting-refiner": SDXL_FACTORS })) {
  test(`a preview of ${artifact} has its family's colours`, () =>
    withModel(publish(frozen(artifact)), {}, async (model) => {
      const white = { ...image, data: Buffer.alloc(image.data.length, 255) };
      const edit = model.info.needsMask ? { image, mask: white } : {};
      const previews = [];
      const onStep = ({ preview }) => previews.push(preview);
      await model.generate({ ...edit, sampler: "ddim", steps: 2, guidance: 1, onStep });

      const { latents, width, height } = await firstGuess(
        model,
        readJson(frozen(`${artifact}/artifact.json`)),
      );
      const area = width * height;
      const data = new Uint8ClampedArray(4 * area).fill(255);
      for (let pixel = 0; pixel < area; pixel++) {
        for (const [byte, shares] of factors.entries()) {
          const value = shares.reduce(
            (sum, share, channel) => sum + share * latents[channel * area + pixel],
            0,
          );
          data[4 * pixel + byte] = 127.5 * (value + 1);
        }
      }
      assert.ok(data.filter((byte) => byte > 0 && byte < 255).length > area, "most colours are clipped");
      assertClose(previews[0], { width, height, data });
    }));
}

/** The code and the fields of the error that a call ends with. */
async function failure(call) {
  const error = await call.then(
    () => assert.fail("the call succeeded"),
    (error) => error,
  );
  assert.ok(error instanceof DiffcError, error.stack);
  assert.doesNotMatch(error.message, /--[a-z]/);
  return Object.fromEntries(
    Object.entries(error).filter(([key, value]) => key !== "name" && value !== undefined),
  );
}

test("a refusal names its setting, stage, tensor and limit", async () => {
  const { sampling, stages } = readJson(frozen("sd1/artifact.json"));
  const limit = sampling.text.max_tokens;
  await withModel(publish(frozen("sd1")), { stages: [] }, async (model) => {
    for (const [settings, fields] of [
      [{ prompt: "a ".repeat(limit + 1) }, { setting: "prompt", limit, needed: limit + 1 }],
      [
        { negative: "a ".repeat(limit + 2), guidance: 1 },
        { setting: "negative", limit, needed: limit + 2 },
      ],
      // The first is one word at the limit on bytes, and the second is past that limit.
      [{ prompt: "\u0001".repeat(2 ** 20) }, { setting: "prompt", limit, needed: 2 ** 20 }],
      [{ prompt: " ".repeat(2 ** 20 + 1) }, { setting: "prompt", limit }],
      [{ prompt: 7 }, { setting: "prompt" }],
      [{ steps: 1001 }, { setting: "steps", limit: sampling.alphas_cumprod.length, needed: 1001 }],
      [
        { steps: 51, sampler: "lcm" },
        { setting: "steps", limit: 50, needed: 51 },
      ],
      [{ sampler: "other" }, { setting: "sampler" }],
      [{ seed: -1 }, { setting: "seed" }],
      [{ guidance: Number.NaN }, { setting: "guidance" }],
      [{ size: { width: 1, height: 1 } }, { setting: "size" }],
      [{ mask: image }, { setting: "image" }],
      [{ image, strength: 2 }, { setting: "strength" }],
    ]) {
      assert.deepEqual(await failure(model.generate(settings)), { code: "request", ...fields });
    }

    const stage = "text_encoder";
    const { ids_below } = stages.find(({ name }) => name === stage).sizes[0].inputs[0];
    for (const [inputs, fields] of [
      [{}, { tensor: "input_ids" }],
      [{ other: 1 }, { tensor: "other" }],
      [
        { input_ids: Array(sampling.text.chunk).fill(ids_below) },
        { tensor: "input_ids", limit: ids_below - 1 },
      ],
    ]) {
      assert.deepEqual(await failure(model.run(stage, inputs)), { code: "request", stage, ...fields });
    }
    assert.deepEqual(await failure(model.unload("other")), { code: "request", stage: "other" });
  });

  await withModel(publish(frozen("autoencoder")), { stages: [] }, async (model) => {
    assert.deepEqual(await failure(model.generate()), { code: "request", setting: "image" });
    assert.deepEqual(await failure(model.generate({ image, prompt: "a" })), {
      code: "request",
      setting: "prompt",
    });
  });
});

test("a limit of the device is named with its stage", async () => {
  const folder = publish(frozen("autoencoder"));
  editIndex(folder, ({ stages }) => {
    const { sizes } = stages.find(({ name }) => name === "vae_decoder");
    for (const { needs } of sizes[0].variants) needs.limits.maxBufferSize = 2 ** 50;
  });
  const { limits } = await navigator.gpu.requestAdapter();
  assert.deepEqual(await failure(withModel(folder, {}, () => {})), {
    code: "unsupported-device",
    stage: "vae_decoder",
    limit: limits.maxBufferSize,
    needed: 2 ** 50,
  });
});

test("the refusals that format 1 stored lose their flags", async () => {
  const folder = publish(frozen("sd1"));
  const paint = () => withModel(folder, { stages: [] }, (model) => model.generate({ sampler: "lcm" }));
  editIndex(folder, ({ sampling }) => {
    sampling.samplers.lcm = "it clips. Choose another --sampler than lcm";
  });
  assert.deepEqual(await failure(paint()), { code: "request", setting: "sampler" });
  editIndex(folder, (index) => {
    index.sampling = null;
    index.cannot_paint = "it has no second text encoder; supply one with --text-encoder-2";
  });
  await assert.rejects(paint(), /supply one with option `text_encoder_2`/);
});

test("a shader that is empty or cut short is damaged", async () => {
  const folder = publish(frozen("autoencoder"));
  const stageFolder = join(site, folder, "vae_encoder");
  const files = readdirSync(stageFolder).filter((file) => file.endsWith(".wgsl"));
  const sources = files.map((file) => readFileSync(join(stageFolder, file), "utf8"));
  for (const end of [() => 0, (code) => code.indexOf("@compute"), (code) => code.lastIndexOf("}")]) {
    for (const [index, code] of sources.entries()) {
      writeFileSync(join(stageFolder, files[index]), code.slice(0, end(code)));
    }
    assert.deepEqual(await failure(withModel(folder, {}, () => {})), {
      code: "damaged",
      stage: "vae_encoder",
    });
  }
});

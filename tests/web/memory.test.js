// What a small Stable Diffusion holds on the device, and what it fetches and compiles. All on Dawn, with the
// artifact's own diffc.js.

import assert from "node:assert/strict";
import test, { beforeEach } from "node:test";
import { ownRuntime, publish, server, withModel } from "./dawn.js";
import { countCalls, poseAsBrowser, watchMemory } from "./stand-ins.js";
import {
  assertClose,
  compileSeeded,
  frozen,
  frozenSettings,
  isShard,
  pipelines,
  readJson,
  readPng,
} from "./support.js";

// Most of a test's time goes on compiling shaders, so this model has as few as it can.
const oneLevel = { block_out_channels: [4], norm_num_groups: 1, layers_per_block: 1 };
const parts = {
  text_encoder: { hidden_size: 4, intermediate_size: 8, num_attention_heads: 1, num_hidden_layers: 1 },
  unet: {
    ...oneLevel,
    down_block_types: ["CrossAttnDownBlock2D"],
    up_block_types: ["UpBlock2D"],
    mid_block_type: null,
    cross_attention_dim: 4,
    attention_head_dim: 1,
  },
  vae: { ...oneLevel, _class_name: "AutoencoderKL", mid_block_add_attention: false },
  scheduler: pipelines.scheduler,
};
await compileSeeded("sd", parts, "--precision=f32", "--size=16x16", "--size=16x24");
const runtime = await ownRuntime("sd");
const settings = { prompt: "a red kite", steps: 2 };
const tallUnguided = { ...settings, size: { width: 16, height: 24 }, guidance: 1 };
const sum = (values) => values.reduce((total, value) => total + value);

const { stages } = readJson("sd/artifact.json");
const PICTURE_STAGES = ["text_encoder", "unet", "vae_decoder"];

/** A variant of a stage, at the default settings. */
function variantOf(stageName, variantName) {
  const { sizes } = stages.find(({ name }) => name === stageName);
  const { variants } = sizes.find(({ guided }) => guided) ?? sizes[0];
  return variants.find(({ name }) => name === variantName);
}
const inHardware = PICTURE_STAGES.map((stage) => variantOf(stage, "hardware").memory);
const whenStreamed = PICTURE_STAGES.map(
  (stage, at) => variantOf(stage, "hardware").streamed_memory ?? inHardware[at],
);
const options = { runtime, variant: "hardware" };
const expected = await withModel("sd", { ...options, maxMemory: Infinity }, (model) =>
  model.generate(settings),
);
assert.ok(new Set(expected.data).size > 50, "the picture is nearly flat");

beforeEach(() => server.requests.splice(0));

test("info tells the download and the memory before any shard is fetched, and a picture takes just that", async (context) => {
  const memory = watchMemory(context);
  const shardBytes = (stage) => sum(readJson(`sd/${stage}/manifest.json`).shards.map(({ bytes }) => bytes));
  await withModel("sd", { ...options, stages: [], maxMemory: 1e9 }, async (model) => {
    const { info } = model;
    assert.ok(!server.requests.some(isShard));
    assert.deepEqual(info.download, {
      picture: sum(PICTURE_STAGES.map(shardBytes)),
      edit: shardBytes("vae_encoder"),
    });
    assert.deepEqual(info.memory, {
      picture: sum(inHardware),
      least: Math.max(...whenStreamed),
      budget: 1e9,
    });

    assertClose(await model.generate(settings), expected);
    assert.ok(
      memory.peak <= info.memory.picture && memory.peak > 0.99 * info.memory.picture,
      `${memory.peak}`,
    );
  });
  assert.equal(memory.live, 0);
});

test("with 1.2 times the largest stage, the buffers keep to it and the picture is the same", async (context) => {
  const memory = watchMemory(context);
  const maxMemory = 1.2 * Math.max(...inHardware);
  assert.ok(maxMemory < sum(inHardware), "the stages fit together");
  await withModel("sd", { ...options, maxMemory }, async (model) => {
    for (const _ of ["first", "again"]) assert.deepEqual(await model.generate(settings), expected);
  });
  assert.ok(memory.peak <= maxMemory, `${memory.peak} of ${maxMemory}`);
});

test("with the least memory, weights are streamed, the buffers keep to it, and the picture is the same", async (context) => {
  const memory = watchMemory(context);
  const maxMemory = Math.max(...whenStreamed);
  assert.ok(maxMemory < Math.max(...inHardware));
  await withModel("sd", { ...options, maxMemory }, async (model) => {
    for (const _ of ["first", "again"]) assert.deepEqual(await model.generate(settings), expected);
  });
  assert.ok(memory.peak <= maxMemory, `${memory.peak} of ${maxMemory}`);
});

test("a variant that derives weights keeps to its figure exactly, and with a byte less a leaner one runs", async (context) => {
  await compileSeeded(
    "vae",
    { vae: { ...parts.vae, block_out_channels: [32] } },
    "--precision=f32",
    "--size=32x32",
    "--stage=vae_decoder",
  );
  const { variants } = readJson("vae/artifact.json").stages[0].sizes[0];
  const [usual, lean] = ["software", "software-lean"].map((name) =>
    variants.find((variant) => variant.name === name),
  );
  assert.ok(readJson(`vae/${usual.plan}`).derived.length > 1);

  const memory = watchMemory(context);
  const latent_sample = Float32Array.from({ length: 4 * 32 * 32 }, (_, at) => Math.sin(at));
  const decode = async (maxMemory) => {
    memory.peak = 0;
    const { sample } = await withModel("vae", { runtime, maxMemory }, (model) =>
      model.run("vae_decoder", { latent_sample }),
    );
    return { sample, peak: memory.peak };
  };
  const [full, short] = [await decode(usual.memory), await decode(usual.memory - 1)];
  assert.deepEqual([full.peak, short.peak], [usual.memory, lean.memory]);
  const error = Math.hypot(...full.sample.map((value, at) => value - short.sample[at]));
  assert.ok(error < 1e-4 * Math.hypot(...full.sample), `${error}`);
});

test("an artifact of format 1, whose index has no figures, keeps to a budget too", async (context) => {
  const picture = readJson(frozen("pictures.json")).find(({ artifact }) => artifact === "autoencoder");
  const folder = publish(frozen("autoencoder"));
  const { least, picture: whole } = await withModel(
    folder,
    { runtime, stages: [] },
    (model) => model.info.memory,
  );
  assert.ok(least < whole);
  const memory = watchMemory(context);
  const painted = await withModel(folder, { runtime, maxMemory: least }, (model) =>
    model.generate(frozenSettings(picture)),
  );
  assertClose(painted, readPng(frozen(picture.reference)), picture.least_psnr);
  assert.ok(memory.peak <= least, `${memory.peak} of ${least}`);
});

test("a model that cannot fit is refused before any shard is fetched, with both figures", async () => {
  const needed = Math.max(...whenStreamed);
  const limit = needed - 1;
  const message = new RegExp(`needs ${Math.ceil(needed / 1e6)} MB .* limit is ${Math.floor(limit / 1e6)} MB`);
  const stage = PICTURE_STAGES[whenStreamed.indexOf(needed)];
  const refusal = { code: "out-of-memory", stage, setting: "maxMemory", needed, limit, message };
  await assert.rejects(withModel("sd", { ...options, maxMemory: limit }, assert.fail), refusal);
  await withModel("sd", { ...options, maxMemory: limit, stages: [] }, (model) =>
    assert.rejects(model.generate(settings), refusal),
  );
  assert.ok(!server.requests.some(isShard));

  for (const maxMemory of [0, -1, Number.NaN, "much"]) {
    await assert.rejects(withModel("sd", { runtime, maxMemory }, assert.fail), {
      code: "request",
      setting: "maxMemory",
    });
  }
});

test("the default budget is half the machine's memory, and a stage that passes it runs alone", async (context) => {
  const budget = () => withModel("sd", { runtime, stages: [] }, (model) => model.info.memory.budget);
  assert.equal(await budget(), 4 * 2 ** 30);
  poseAsBrowser(context, { deviceMemory: 64 });
  assert.equal(await budget(), 8 * 2 ** 30);

  navigator.deviceMemory = 2 ** -20;
  assert.equal(await budget(), 512);
  const memory = watchMemory(context);
  assertClose(await withModel("sd", options, (model) => model.generate(settings)), expected);
  assert.ok(memory.peak <= Math.max(...inHardware), `${memory.peak}`);
});

test("another size and guidance upload no weight, and going back fetches and compiles nothing", async (context) => {
  const compilations = countCalls(context, GPUDevice, "createShaderModule");
  await withModel("sd", options, async (model) => {
    await model.generate(settings);
    // Node has no Cache API, so every upload is a request.
    assert.ok(server.requests.splice(0).some(isShard));
    const other = await model.generate(tallUnguided);
    assert.deepEqual(server.requests.splice(0).filter(isShard), []);

    compilations.count = 0;
    assert.deepEqual(await model.generate(settings), expected);
    assert.deepEqual(await model.generate(tallUnguided), other);
    assert.deepEqual([server.requests, compilations.count], [[], 0]);
  });
});

test("the pictures that load has prepared fetch no file but the tokenizer's, and compile nothing", async (context) => {
  const compilations = countCalls(context, GPUDevice, "createShaderModule");
  const prepare = [{ size: tallUnguided.size, guidance: 1 }, { image: true }];
  await withModel("sd", { ...options, prepare }, async (model) => {
    server.requests.length = 0;
    compilations.count = 0;
    await model.generate(tallUnguided);
    await model.generate({ ...settings, image: expected, strength: 1 });
    const tables = Object.values(readJson("sd/artifact.json").recipe.tokenizers).map(
      ({ file }) => `/sd/${file}`,
    );
    assert.deepEqual([server.requests, compilations.count], [tables, 0]);
  });
  await assert.rejects(
    withModel("sd", { runtime, prepare: { size: { width: 1, height: 1 } } }, assert.fail),
    { code: "request", setting: "size" },
  );
});

// ControlNets, adapters, sharp previews, a second pass and upscalers on Dawn, each with the diffc.js that is linked for it.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { gzipSync } from "node:zlib";
import { ownRuntime, server, withModel } from "./dawn.js";
import { assertClose, cases, compileJob, diffc, readJson, readPng, reference, site } from "./support.js";

const stored = (file) => reference(`add-ons/${file}`);
const picture = (name) => readPng(stored(`${name}.png`));
for (const [name, config] of Object.entries(readJson(stored("cases.json")))) {
  writeFileSync(join(site, `${name}.json`), JSON.stringify(config));
}
const JOB = { prompt: "a red kite!", steps: 4, guidance: 5 };
const adapters = ["ink", "oil"].map((name) => `--adapter=${name}=${stored(`${name}.safetensors`)}`);
const nets = ["--controlnet=edges.json", "--controlnet=pose.json"];
await compileJob("sd1", "sd", "--precision=f32", "--size=24x20", "--preview=tiny.json", ...nets, ...adapters);

test("a diffc.js with every add-on keeps to its 24,000 bytes gzipped", (context) => {
  const bytes = gzipSync(readFileSync(join(site, "sd/diffc.js"))).length;
  context.diagnostic(`${bytes} bytes`);
  assert.ok(bytes <= 24_000);
});

/** The requests and the pipelines that some work makes. */
async function costOf(work) {
  const { prototype } = GPUDevice;
  const create = prototype.createComputePipelineAsync;
  const start = server.requests.length;
  let pipelines = 0;
  prototype.createComputePipelineAsync = function (...given) {
    pipelines++;
    return create.apply(this, given);
  };
  try {
    return { result: await work(), requests: server.requests.slice(start), pipelines };
  } finally {
    prototype.createComputePipelineAsync = create;
  }
}

test("one load paints diffusers' pictures with adapters, hints, previews and a second pass", async () => {
  await withModel("sd", { runtime: await ownRuntime("sd") }, async (model) => {
    const first = await model.generate(JOB);
    assertClose(first, picture("plain"));
    const files = readJson("sd/artifact.json").stages.flatMap(({ adapters }) => adapters?.oil?.file ?? []);
    const ink = await costOf(() => model.generate({ ...JOB, adapters: { ink: 1 } }));
    assert.ok(
      ink.requests.length && ink.requests.every((path) => path.includes("/adapter-")),
      `${ink.requests}`,
    );
    assert.ok(!files.some((file) => server.requests.includes(`/sd/${file}`)));
    await model.generate({ ...JOB, adapters: { oil: 1 } });
    const mix = await costOf(() => model.generate({ ...JOB, adapters: { oil: -0.75, ink: 1.5 } }));
    assertClose(mix.result, picture("mix"));
    assert.deepEqual([mix.requests, mix.pipelines], [[], 0]);
    assert.deepEqual((await model.generate({ ...JOB, adapters: {} })).data, first.data);

    let last;
    await model.generate({ ...JOB, onStep: ({ preview }) => (last = preview) });
    assertClose(last, picture("tiny"));

    const control = [
      { image: picture("edges"), scale: 0.8, end: 0.5 },
      { image: picture("pose"), start: 0.25, end: 0.8 },
    ];
    assertClose(await model.generate({ ...JOB, control }), picture("steered"));
    const hires = { size: { width: 24, height: 20 }, strength: 0.75 };
    assertClose(await model.generate({ ...JOB, control, hires }), picture("hires"));
    assert.deepEqual((await model.generate({ ...JOB, control: [null, null] })).data, first.data);

    const weights = { oil: -0.75, ink: 1.5 };
    const waiting = model.generate({ ...JOB, adapters: weights });
    weights.ink = 0;
    assertClose(await waiting, picture("mix"));

    const warnings = [];
    await model.generate({
      ...JOB,
      control: [{ ...control[0], start: 0.1, end: 0.4, weight: 0 }, null],
      hires: { ...hires, denoise: 1 },
      spacing: "trailing",
      onWarning: ({ setting, message }) => warnings.push(`${setting}: ${message}`),
    });
    assert.deepEqual(warnings, [
      'hires.denoise: The setting "hires.denoise" is unknown, and has no effect. The nearest is "strength".',
      'control.weight: The setting "control.weight" is unknown, and has no effect. The nearest is "scale".',
      "control: The range of hint 1 holds no whole step of 4, so it has no effect.",
      "control: The range of hint 1 holds no whole step of 3, so it has no effect.",
    ]);

    assert.deepEqual([Object.keys(model.info.adapters), model.info.controlNets.count], [["ink", "oil"], 2]);
    for (const [settings, setting, message] of [
      [{ adapters: { inc: 1 } }, "adapters", /no adapter "inc". It has: ink, oil/],
      [{ adapters: { ink: "1" } }, "adapters", /finite number/],
      [{ control: control[0] }, "control", /hints is 1/],
      [{ control: [null, { ...control[1], end: 2 }] }, "control", /range/],
      [{ hires: { size: { width: 8, height: 8 } } }, "hires.size", /second pass.*no size 8x8/],
      [{ hires: { ...hires, steps: 0 } }, "hires.steps", /second pass/],
      [{ hires, steps: 0 }, "steps", /^This model takes/],
    ]) {
      await assert.rejects(model.generate({ ...JOB, ...settings }), { code: "request", setting, message });
    }
  });
});

test("an upscaler's tiles show no seam, and it refuses a hint by its cause", async () => {
  for (const [name, tile] of [
    ["dense", "120x12"],
    ["compact", "16x12"],
  ]) {
    await diffc(
      "compile",
      `${name}.json`,
      "--random-weights",
      cases.seed,
      "--precision=f32",
      "--size",
      tile,
      "-o",
      name,
    );
    await withModel(name, { runtime: await ownRuntime(name) }, async (model) => {
      const image = picture("strip");
      assertClose(await model.generate({ image }), picture(name), 50);
      await assert.rejects(model.generate({ image, control: image }), {
        setting: "control",
        message: /no ControlNet/,
      });
    });
  }
});

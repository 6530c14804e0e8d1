// Small seeded models of FLUX.1, Z-Image and SD 3 on Dawn, each with the diffc.js that is linked for it.

import assert from "node:assert/strict";
import test from "node:test";
import { ownRuntime, withModel } from "./dawn.js";
import { assertClose, compileSeeded, readJson, readPng, reference } from "./support.js";

const stored = (file) => reference(`flows/${file}`);
const { models, jobs, size, max_tokens } = readJson(stored("cases.json"));

function compile(folder, family, description, ...flags) {
  const tokenizer = family === "z_image" ? reference("klein/tokenizer.json") : stored("spiece.model");
  return compileSeeded(
    folder,
    description,
    "--tokenizer",
    tokenizer,
    "--size",
    size,
    "--max-tokens",
    max_tokens,
    ...flags,
  );
}

function settingsOf(job) {
  const { image, mask } = jobs[job];
  return { ...jobs[job], image: image && readPng(stored(image)), mask: mask && readPng(stored(mask)) };
}

for (const [family, description] of Object.entries(models)) {
  test(`${family} paints diffusers' pictures`, async () => {
    await compile(family, family, description, "--precision=f32");
    await withModel(family, { runtime: await ownRuntime(family) }, async (model) => {
      for (const job of ["text", "mask"]) {
        let preview;
        const picture = await model.generate({ ...settingsOf(job), onStep: (step) => ({ preview } = step) });
        assertClose(picture, readPng(stored(`${family}-${job}.png`)));
        assert.equal(preview.width / preview.height, picture.width / picture.height);
      }
      const warnings = [];
      const onWarning = ({ message }) => warnings.push(message);
      for (const prompt of ["a kite", "a kite ".repeat(max_tokens)]) {
        await model.generate({ ...jobs.text, negative: undefined, prompt, steps: 1, onWarning });
      }
      assert.deepEqual(warnings, [`The prompt is cut at ${max_tokens} tokens.`]);
    });
  });

  test(`${family} paints nearly the same with its weights in f16`, async () => {
    await compile(`${family}-f16`, family, description);
    await withModel(`${family}-f16`, {}, async (model) => {
      assertClose(await model.generate(jobs.plain), readPng(stored(`${family}-plain.png`)), 35);
    });
  });
}

test("a third of a transformer's weights paints the same picture", async () => {
  const wide = {
    ...models.z_image,
    transformer: { ...models.z_image.transformer, dim: 256, n_heads: 16, n_layers: 5 },
  };
  await compile("wide", "z_image", wide, "--precision=f32", "--shard-size=2");
  const { pack, sizes } = readJson("wide/artifact.json").stages.find(({ name }) => name === "transformer");
  const weightBytes = readJson(`wide/${pack}`).shards.reduce((total, { bytes }) => total + bytes, 0);
  const least = Math.min(...sizes[0].variants.map(({ streamed_memory }) => streamed_memory));
  const paint = async (maxMemory) =>
    withModel("wide", { runtime: await ownRuntime("wide"), maxMemory }, (model) =>
      model.generate(jobs.plain),
    );

  assert.deepEqual((await paint(weightBytes / 3)).data, (await paint()).data);
  await assert.rejects(paint(least - 1), { code: "out-of-memory", setting: "maxMemory" });
});

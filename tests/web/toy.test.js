// The tests' made-up family on Dawn, with the diffc.js that is linked for it. No JavaScript was written for it.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { ownRuntime, withModel } from "./dawn.js";
import { assertClose, compileSeeded, readJson, readPng, reference, site } from "./support.js";

test("a family with a transformer, three encoders and a flow schedule paints PyTorch's pictures", async () => {
  const { model: description, pictures } = readJson(reference("toy/cases.json"));
  await compileSeeded("toy", description, "--precision", "f32");
  assert.ok(!readFileSync(join(site, "toy/diffc.js"), "utf8").includes("original_steps"));

  await withModel("toy", { runtime: await ownRuntime("toy") }, async (model) => {
    const stages = ["text_encoder", "text_encoder_2", "text_encoder_3", "transformer"];
    assert.deepEqual(Object.keys(model.info.stages), stages);
    assert.deepEqual(model.info.samplers, ["euler"]);

    await assert.rejects(model.generate({ prompt: "a ".repeat(1 << 20) }), {
      code: "request",
      setting: "prompt",
    });

    for (const [name, settings] of Object.entries(pictures)) {
      const previews = [];
      const onStep = ({ preview }) => previews.push([preview.width, preview.height]);
      assertClose(await model.generate({ ...settings, onStep }), readPng(reference(`toy/${name}.png`)));
      assert.deepEqual(previews, Array(settings.steps).fill([5, 3]));
    }
  });
});

// A site's defaults, warnings, masks with transparency, and the extras. All on Dawn, with the artifact's own diffc.js.

import assert from "node:assert/strict";
import test from "node:test";
import { ownRuntime, withModel } from "./dawn.js";
import { assertClose, compileJob, jobSettings, readPng, reference } from "./support.js";

const stored = (name) => readPng(reference(`stable-diffusion/${name}.png`));
const defaults = ["--prompt=a red kite!", "--steps=5", "--sampler=unipc"];
await compileJob("sd1", "sd", "--precision=f32", ...defaults);
const runtime = await ownRuntime("sd");

test("a site paints with its defaults, and its own diffc.js has every sampler and syntax", async () => {
  await withModel("sd", { runtime }, async (model) => {
    const { prompt, steps, samplers, promptSyntax } = model.info;
    assert.deepEqual([prompt, steps, samplers[0], promptSyntax], ["a red kite!", 5, "unipc", "plain"]);
    assertClose(await model.generate(), stored("unipc"));
    for (const job of ["heun", "lms", "tcd", "deis-exponential", "euler-beta", "a1111", "comfy-long"]) {
      assertClose(await model.generate({ sampler: "euler", ...jobSettings(job) }), stored(job));
    }
  });
});

test("an unknown option of load is a warning", async (context) => {
  const warn = context.mock.method(console, "warn", () => {});
  await withModel("sd", { runtime, stages: [], max_memory: 1 }, () => {});
  assert.deepEqual(
    warn.mock.calls.map((call) => call.arguments[0]),
    ['diffc: The setting "max_memory" is unknown, and has no effect. The nearest is "maxMemory".'],
  );
});

test("what a request asks for in vain is a warning, and what cannot be read is refused", async (context) => {
  const warn = context.mock.method(console, "warn", () => {});
  await withModel("sd", { runtime }, async (model) => {
    const warnings = async (settings) => {
      warn.mock.resetCalls();
      await model.generate({ steps: 1, spacing: "trailing", ...settings });
      return warn.mock.calls.map((call) => call.arguments[0]).join();
    };
    assert.equal(await warnings({ prompt: "a cat (small)" }), "");
    assert.match(await warnings({ prompt: "(a cat:1.4) <lora:b:1>" }), /looks weighted.*names a LoRA/);
    assert.match(await warnings({ spacing: "leading" }), /trailing/);
    const nearest = {
      negative_prompt: "negative",
      guidance_scale: "guidance",
      sed: "seed",
      hint: "control",
      "": "mask",
      num_inference_steps: "steps",
    };
    const unknown = await warnings(Object.fromEntries(Object.keys(nearest).map((name) => [name, 1])));
    for (const [name, known] of Object.entries(nearest)) {
      assert.ok(
        unknown.includes(`"${name}" is unknown, and has no effect. The nearest is "${known}".`),
        unknown,
      );
    }
    assert.match(await warnings({ maxMemory: 1 }), /"maxMemory" is unknown.*an option of load/);
    assert.equal(await warnings({ negative: "fog" }), "");
    assert.match(await warnings({ negative: "fog", guidance: 1 }), /no effect at a guidance of 1 or less/);
    assert.match(await warnings({ sampler: "ddim", sigmas: "karras" }), /no effect on ddim/);

    for (const [settings, setting] of [
      [{ spacing: "sideways" }, "spacing"],
      [{ sigmas: "gamma" }, "sigmas"],
      [{ promptSyntax: "compel" }, "promptSyntax"],
      [{ promptSyntax: "a1111", prompt: "(a:1.2.3)" }, "prompt"],
      [{ promptSyntax: "a1111", negative: "a BREAK b BREAK c BREAK d" }, "negative"],
    ]) {
      const error = await model.generate(settings).catch((error) => error);
      assert.deepEqual(
        [error instanceof runtime.DiffcError, error.code, error.setting],
        [true, "request", setting],
      );
    }
  });
});

test("a mask may be an erased photograph, or strokes on nothing", async () => {
  const image = stored("sd1");
  const plain = readPng(reference("mask.png"));
  const masked = (pixel) => ({
    ...plain,
    data: plain.data.map((_, at) => pixel(plain.data[at & ~3] > 127, image.data[at])[at % 4]),
  });
  await withModel("sd", { runtime }, async (model) => {
    const paint = (mask) => model.generate({ image, mask, steps: 2, spacing: "trailing" });
    const expected = await paint(plain);
    assert.deepEqual(await paint(masked((isSet, level) => [level, level, level, isSet ? 0 : 255])), expected);
    assert.deepEqual(await paint(masked((isSet) => [255, 255, 255, isSet ? 255 : 0])), expected);
  });
});

test("a diffc.js that is copied alone runs no extras but its own, and has the usual samplers without them", async (context) => {
  context.mock.method(console, "warn", () => {});
  const forged = (url, init) =>
    url.includes("/diffc-") ? new Response("export const extras = {};") : fetch(url, init);
  await withModel(
    "sd",
    { runtime: await ownRuntime("sd"), fetch: async (...request) => forged(...request) },
    async (model) => {
      assertClose(await model.generate({ sampler: "euler" }), stored("sd1"));
      await model.generate({ sampler: "euler", steps: 1, prompt: "((a cat))" });
      await assert.rejects(model.generate({ sampler: "unipc" }), {
        code: "damaged",
        message: /diffc-\w+\.js/,
      });
    },
  );
});

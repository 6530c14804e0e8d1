// Every sampler, edit and variant, on Dawn.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { PNG } from "pngjs";
import { withModel } from "./dawn.js";
import {
  assertClose,
  cases,
  compileJob,
  compileSeeded,
  diffc,
  jobSettings,
  pipelines,
  readJson,
  readPng,
  reference,
  site,
} from "./support.js";

const mask = new PNG({ width: 16, height: 16 });
mask.data.forEach((_, at) => {
  mask.data[at] = at % 4 === 3 || (at % 64 > 20 && at > 320) ? 255 : 0;
});
writeFileSync(join(site, "mask.png"), PNG.sync.write(mask));

/** The stored edits start from a picture of another size. These start from one of their own, beside the native runtime. */
async function expected(name, folder) {
  const { image, mask: masked, ...settings } = jobSettings(name);
  if (!image) return [settings, readPng(reference(`stable-diffusion/${name}.png`))];
  const files = { image: reference("stable-diffusion/sd1.png"), ...(masked && { mask: "mask.png" }) };
  await diffc(
    "generate",
    folder,
    "-o",
    "native.png",
    ...Object.entries({ ...settings, ...files }).map(([flag, value]) => `--${flag}=${value}`),
  );
  return [{ ...settings, image: readPng(files.image), mask: masked && mask }, readPng("native.png")];
}

const byModel = new Map();
for (const [name, { flags, ...model }] of Object.entries(pipelines.jobs)) {
  // An adapter is merged by the compiler, and a runtime sees nothing of it.
  if (model.compile?.lora) continue;
  byModel.set(JSON.stringify(model), [...(byModel.get(JSON.stringify(model)) ?? []), name]);
}
for (const names of byModel.values()) {
  test(`pictures: ${names.join(", ")}`, async () => {
    await compileJob(names[0], "job", "--precision=f32");
    await withModel("job", {}, async (model) => {
      for (const name of names) {
        const [settings, picture] = await expected(name, "job");
        assertClose(await model.generate(settings), picture);
      }
    });
  });
}

test("every schedule of a pixel-space model", async () => {
  for (const [name, scheduler] of Object.entries(cases.schedulers)) {
    await compileSeeded(
      "pixels",
      { unet: { ...cases.unets["one-level"], _class_name: "UNet2DModel" }, scheduler },
      "--precision=f32",
      "--size=7x5",
    );
    await withModel("pixels", {}, async (model) => {
      for (const sampler of ["ddpm", "ddim"]) {
        assertClose(
          await model.generate({ sampler, steps: cases.steps, seed: 3 }),
          readPng(reference(`${name}-${sampler}.png`)),
        );
      }
    });
  }
});

/** The names of the denoiser's variants, but for those on wgpu's matrices, which no browser has. */
function browserVariants(folder) {
  const { sizes } = readJson(`${folder}/artifact.json`).stages.find(({ name }) => name === "unet");
  return sizes[0].variants.map(({ name }) => name).filter((name) => !name.includes("matrices"));
}

test("every variant of an f16 pack paints what the native runtime does", async () => {
  const settings = await compileJob("sd1", "half");
  await diffc("generate", "half", "-o", "native.png", "--prompt", settings.prompt, "--steps", settings.steps);
  const variants = browserVariants("half");
  assert.deepEqual(variants.slice(0, 4), ["hardware-half", "hardware-subgroups", "hardware", "software"]);
  for (const variant of variants) {
    await withModel("half", { variant }, async (model) =>
      assertClose(await model.generate(settings), readPng("native.png")),
    );
  }
});

test("every variant of a quantised model paints what the native runtime does", async () => {
  await compileSeeded("float", {
    unet: { ...cases.unets["one-level"], _class_name: "UNet2DModel" },
    scheduler: {},
  });
  await diffc(
    "quantize",
    "model.json",
    "--random-weights",
    cases.seed,
    "--count=1",
    "--steps=3",
    "-o",
    "int8.safetensors",
  );
  await diffc("compile", "int8.safetensors", "-o", "int8");
  await diffc("generate", "int8", "--steps=2", "-o", "native.png");
  for (const name of browserVariants("int8")) {
    // Roundings may flip.
    await withModel("int8", { variant: name }, async (model) =>
      assertClose(await model.generate({ steps: 2 }), readPng("native.png"), 30),
    );
  }
});

test("the real DDPM paints diffusers' picture", async () => {
  await diffc("compile", "google/ddpm-cifar10-32", "--precision=f32", "-o", "real");
  await withModel("real", {}, async (model) => {
    assertClose(await model.generate({ seed: 1 }), readPng(reference("real-ddpm-ddim.png")));
  });
});

// Pictures and stages in Chromium, from a plain file server.

import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import {
  assertClose,
  blankPage,
  cases,
  compileJob,
  compileSeeded,
  compileTiny,
  diffc,
  launch,
  ROOT,
  readPng,
  reference,
  run,
  serve,
  site,
  slowTest,
} from "./support.js";

const [{ url }, browser] = await Promise.all([serve(), launch()]);

async function paint(folder, settings, options = {}) {
  const page = await blankPage(browser, `${url}/${folder}/diffc.js`);
  const painted = page.evaluate(
    async ([folder, settings, options]) => plain(await (await load(folder, options)).generate(settings)),
    [folder, settings, options],
  );
  return painted.finally(() => page.close());
}

// A step takes seconds on this adapter, so the whole picture is painted on Dawn.
slowTest("the real DDPM paints what the native runtime does", async () => {
  await diffc("compile", "google/ddpm-cifar10-32", "--precision=f32", "-o", "ddpm");
  await diffc("generate", "ddpm", "--steps=1", "--spacing=trailing", "-o", "native.png");
  assertClose(await paint("ddpm", { steps: 1, spacing: "trailing" }), readPng("native.png"));
});

for (const name of ["sd1", "accents"]) {
  slowTest(`the stored job ${name} paints diffusers' picture`, async () => {
    const settings = await compileJob(name, `models/${name}`, "--precision=f32");
    assertClose(await paint(`models/${name}`, settings), readPng(reference(`stable-diffusion/${name}.png`)));
  });
}

test("f16 and int8 packs paint what the native runtime does, with the GPU's schedules", async () => {
  for (const precision of ["f16", "int8"]) {
    await compileSeeded(
      precision,
      { unet: { ...cases.unets["one-level"], _class_name: "UNet2DModel" }, scheduler: {} },
      `--precision=${precision}`,
    );
    await diffc("generate", precision, "--steps=3", "-o", "native.png");
    assertClose(await paint(precision, { steps: 3 }, { variant: "hardware" }), readPng("native.png"));
  }
});

test("a stage gives diffusers' values, in a Worker", async () => {
  await compileSeeded(
    "vae",
    { vae: cases.autoencoders["vae-like-sd"] },
    "--precision=f32",
    "--stage=vae_encoder",
  );
  const file = readFileSync(reference("vae-like-sd.vae_encoder.safetensors"));
  const start = 8 + file.readUint32LE();
  const header = JSON.parse(file.subarray(8, start));
  const tensor = (name) => [
    ...new Float32Array(new Uint8Array(file.subarray(start).subarray(...header[name].data_offsets)).buffer),
  ];
  writeFileSync(
    join(site, "worker.js"),
    `import { load } from "./vae/diffc.js";
    onmessage = async ({ data }) => postMessage(await load("vae").then((model) => model.run("vae_encoder", data)).then(({ latents }) => [...latents], String));`,
  );
  const page = await blankPage(browser, `${url}/vae/diffc.js`);
  const actual = await page.evaluate(
    (inputs) =>
      new Promise((resolve) =>
        Object.assign(new Worker("worker.js", { type: "module" }), {
          onmessage: ({ data }) => resolve(data),
        }).postMessage(inputs),
      ),
    { sample: tensor("sample"), noise: tensor("noise") },
  );
  const expected = tensor("latents");
  assert.ok(
    Math.hypot(...expected.map((value, at) => value - actual[at])) < 1e-4 * Math.hypot(...expected),
    String(actual),
  );
});

test("an artifact of format 1 paints, under today's runtime", async () => {
  await compileTiny("released");
  cpSync(join(ROOT, "tests/released/format-1/artifact"), join(site, "released"), { recursive: true });
  await diffc("generate", "released", "-o", "native.png");
  assertClose(await paint("released", {}), readPng("native.png"));
});

test("the packed npm package paints in a fresh project", async () => {
  const { stdout } = await run("npm", "pack", "--silent", join(ROOT, "runtime/web"));
  cpSync(join(ROOT, "examples/page"), join(site, "project"), { recursive: true });
  await run("npm", "install", "--prefix=project", "--offline", "--no-audit", join(site, stdout.trim()));
  await compileTiny("project/model");
  await diffc("generate", "project/model", "--seed=7", "-o", "native.png");

  const page = await browser.newPage();
  await page.goto(`${url}/project/`);
  await page.getByText("Done").waitFor();
  const data = await page
    .locator("canvas")
    .evaluate((canvas) => [...canvas.getContext("2d").getImageData(0, 0, 6, 4).data]);
  assertClose({ width: 6, height: 4, data }, readPng("native.png"));

  // A client of the declared interface, which every later release must keep compiling.
  cpSync(join(ROOT, "tests/released/clients/client.ts"), join(site, "project/client.mts"));
  await run(
    join(ROOT, "node_modules/.bin/tsc"),
    "--noEmit",
    "--strict",
    "--module",
    "nodenext",
    "--target",
    "es2022",
    "project/client.mts",
  );
});

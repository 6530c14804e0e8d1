// What each family's diffc.js holds, how large it is, and which other artifacts it can run.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { gzipSync } from "node:zlib";
import { ownRuntime, paintFolder, publish, server, withModel } from "./dawn.js";
import {
  assertClose,
  cases,
  compileJob,
  compileSeeded,
  frozen,
  frozenSettings,
  ROOT,
  readJson,
  readPng,
  reference,
  site,
} from "./support.js";

const unet = { ...cases.unets["one-level"], _class_name: "UNet2DModel" };
await compileSeeded("ddpm", { unet, scheduler: {} });
await compileSeeded("autoencoder", { vae: cases.autoencoders["vae-like-sd"] });
const sdSettings = await compileJob("sd1", "sd", "--precision=f32");

/** Text that only one optional part of the runtime has. */
const MARKS = {
  tokenizer: "startoftext",
  "picture input": "createImageBitmap",
  noise: "1812433253",
  "sampling loop": "has no sampler",
  "diffusion samplers": "original_steps",
  "flow sampler": "impossible flow",
};
const PARTS = {
  ddpm: ["noise", "sampling loop", "diffusion samplers"],
  autoencoder: ["picture input"],
  sd: ["tokenizer", "picture input", "noise", "sampling loop", "diffusion samplers"],
};

for (const [family, parts] of Object.entries(PARTS)) {
  test(`the diffc.js of ${family} has only what it needs, in at most 24,000 bytes gzipped`, (context) => {
    const code = readFileSync(join(site, family, "diffc.js"), "utf8");
    assert.deepEqual(
      Object.keys(MARKS).filter((part) => code.includes(MARKS[part])),
      parts,
    );
    const bytes = gzipSync(code).length;
    context.diagnostic(`${family}: ${bytes} bytes`);
    assert.ok(bytes <= 24_000, `${bytes} bytes`);
  });
}

test("the page is at most 20,000 bytes gzipped", (context) => {
  const bytes = gzipSync(readFileSync(join(site, "sd/index.html"))).length;
  context.diagnostic(`page: ${bytes} bytes`);
  assert.ok(bytes <= 20_000);
});

test("an artifact's own diffc.js paints it", async () => {
  assertClose(
    await paintFolder(join(site, "sd"), sdSettings),
    readPng(reference("stable-diffusion/sd1.png")),
  );
});

test("a diffc.js paints any artifact whose needs it has, of format 1 too", async () => {
  const pictures = readJson(frozen("pictures.json"));
  for (const [family, artifact] of [
    ["sd", "inpainting-refiner"],
    ["sd", "autoencoder"],
    ["autoencoder", "autoencoder"],
  ]) {
    const picture = pictures.find((picture) => picture.artifact === artifact);
    const options = { runtime: await ownRuntime(family) };
    const painted = await withModel(publish(frozen(artifact)), options, (model) =>
      model.generate(frozenSettings(picture)),
    );
    assertClose(painted, readPng(frozen(picture.reference)), picture.least_psnr);
  }
});

test("a diffc.js says what it lacks before it fetches a shard, and still runs stages", async () => {
  const lacks = (what) => ({
    code: "newer-format",
    message: new RegExp(`lacks ${what}.*own diffc.js, or the npm package`),
  });
  const runtime = await ownRuntime("ddpm");
  server.requests.length = 0;
  await assert.rejects(
    withModel("sd", { runtime }, () => {}),
    lacks("a tokenizer"),
  );
  await assert.rejects(
    withModel("ddpm", { runtime: await ownRuntime("autoencoder") }, () => {}),
    lacks("samplers"),
  );
  await withModel("sd", { runtime, stages: [] }, async (model) => {
    await assert.rejects(model.generate(), lacks("a tokenizer"));
    assert.ok(!server.requests.some((path) => path.endsWith(".bin")));
    const { hidden_states } = await model.run("text_encoder", { input_ids: Array(77).fill(0) });
    assert.equal(hidden_states.length, 77 * 24);
  });
  await withModel("autoencoder", { runtime }, async (model) => {
    await assert.rejects(
      model.generate({ image: readPng(frozen("pictures/image.png")) }),
      lacks("picture input"),
    );
  });
});

test("no property that is shortened belongs to a file format, the public interface, a web API or a string", () => {
  const read = (path) => readFileSync(join(ROOT, path), "utf8");
  const withoutComments = (code) => code.replace(/\/\*[\s\S]*?\*\/|^\s*\/\/.*/gm, "");
  const filesIn = (folder, pattern) =>
    readdirSync(join(ROOT, folder), { recursive: true })
      .filter((file) => pattern.test(file))
      .map((file) => read(join(folder, file)));

  const webApis = [
    ...filesIn("node_modules/@typescript", /lib\.(es|dom).*\.d\.ts$/),
    read("node_modules/@webgpu/types/dist/index.d.ts"),
  ];
  const sources = filesIn("runtime/web/src", /\.js$/).join("\n");
  const foreign = new Set([
    ...withoutComments(webApis.join("\n")).match(/(?<=^\s*(readonly |get |set )?)\w+(?=\??[:(<])/gm),
    ...withoutComments(filesIn("runtime/web", /\.d\.ts$/).join("\n")).match(/(?<![\w-])\w+/g),
    ...withoutComments(sources).match(/(?<=")\w+(?=")/g),
    // Format 1's own fields are in no declaration file.
    ...JSON.stringify(readJson(frozen("sdxl/artifact.json"))).match(/(?<=")\w+(?=":)/g),
  ]);
  for (const known of [
    "toSorted",
    "userAgent",
    "mapAsync",
    "maxMemory",
    "bundles",
    "prompt",
    "zero_negative",
  ]) {
    assert.ok(foreign.has(known), known);
  }
  for (const name of read("runtime/web/internal-properties.txt").match(/^\w+/gm)) {
    assert.ok(!foreign.has(name), `${name} is not internal`);
    assert.match(sources, new RegExp(`\\b${name}\\b`), `${name} is not used`);
  }
});

test("only legacy.js names a stage, a port or a family, and no file names a flag", () => {
  const names =
    /unet|vae|\bCLIP|sdxl|\bSD\b|stable diffusion|text_encoder|out_sample|latent_sample|hidden_states|input_ids|text_embeds/i;
  const folder = join(ROOT, "runtime/web");
  for (const file of readdirSync(folder, { recursive: true })) {
    if (!/\.(js|ts|html)$/.test(file)) continue;
    // The samplers have a coefficient `clip`.
    const text = readFileSync(join(folder, file), "utf8").replace(/\bclip/g, "");
    assert.doesNotMatch(text, / --[a-z]/, file);
    if (!file.endsWith("legacy.js")) assert.doesNotMatch(text, names, file);
  }
});

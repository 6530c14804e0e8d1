// What recipes can say beyond today's families, on Dawn. Each test edits the recipe of a small artifact.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { PNG } from "pngjs";
import { upgrade } from "../../runtime/web/src/legacy.js";
import { Noise } from "../../runtime/web/src/noise.js";
import { drawPreview } from "../../runtime/web/src/sampling.js";
import { publish, withModel } from "./dawn.js";
import {
  assertClose,
  cases,
  compileJob,
  compileSeeded,
  compileTiny,
  diffc,
  editIndex,
  frozen,
  readJson,
  readPng,
  reference,
  site,
} from "./support.js";

/** A copy of a frozen artifact in format 2, with a change to its index. */
function upgraded(artifact, edit) {
  const folder = publish(frozen(artifact));
  const index = upgrade(readJson(`${folder}/artifact.json`));
  edit(index);
  writeFileSync(join(site, folder, "artifact.json"), JSON.stringify(index));
  return folder;
}

/** Three planes from −1 to 1 as a picture. */
function rgbPicture(planes, width, height) {
  const area = width * height;
  const data = new Uint8ClampedArray(4 * area).fill(255);
  for (const [at, value] of planes.entries())
    data[4 * (at % area) + Math.floor(at / area)] = 127.5 * (value + 1);
  return { width, height, data };
}

test("a flow takes Euler's steps, and previews its guess", async () => {
  await compileTiny("flow");
  editIndex("flow", ({ recipe: { sampling } }) => {
    sampling.default_sampler = "euler";
    sampling.process = { kind: "flow", training_steps: 1000, shift: 3 };
  });
  await withModel("flow", {}, async (model) => {
    assert.deepEqual(model.info.samplers, ["euler"]);
    const previews = [];
    const picture = await model.generate({
      steps: 4,
      seed: 2,
      onStep: ({ preview }) => previews.push(preview),
    });

    const sigmas = [1, 0.9, 0.75, 0.5, 0];
    let state = new Noise(2).draw(72);
    for (let step = 0; step < 4; step++) {
      const { out_sample: slope } = await model.run("unet", { sample: state, timestep: 1000 * sigmas[step] });
      const moved = (sigma) => state.map((value, at) => value + (sigma - sigmas[step]) * slope[at]);
      assertClose(previews[step], rgbPicture(moved(0), 6, 4));
      state = moved(sigmas[step + 1]);
    }
    assertClose(picture, rgbPicture(state, 6, 4));
  });
});

test("a preview may have its channels last, and fewer colours than channels", () => {
  const colours = [
    [1, 0, 0],
    [0, 1, -1],
  ];
  const guess = { shape: [1, 2, 3], data: Float32Array.of(1, -1, 9, -1, 1, 9) };
  const preview = { pixels_per_element: 8, channels_last: true, colours };
  const { data } = drawPreview(preview, guess, { width: 16, height: 8 });
  assert.deepEqual([...data], [255, 0, 255, 255, 0, 255, 0, 255]);
});

test("a frame that cuts drops the ids that do not fit in one row", async () => {
  const room = readJson(frozen("sd1/artifact.json")).sampling.text.chunk - 2;
  const prompt = "a ".repeat(room);
  const expected = await withModel(publish(frozen("sd1")), {}, (model) =>
    model.generate({ prompt, steps: 2 }),
  );
  const folder = upgraded("sd1", ({ recipe }) => {
    for (const { frame } of recipe.actions) if (frame) frame.overflow = { kind: "cut" };
  });
  const settings = { prompt: prompt + "red kite ".repeat(500), steps: 2 };
  assert.deepEqual(await withModel(folder, {}, (model) => model.generate(settings)), expected);
});

test("an internal stage runs, and callers never see it", async () => {
  const folder = upgraded("autoencoder", ({ stages }) => {
    stages.find(({ name }) => name === "vae_decoder").internal = true;
  });
  await withModel(folder, {}, async (model) => {
    assert.deepEqual(Object.keys(model.info.stages), ["vae_encoder"]);
    await assert.rejects(model.run("vae_decoder", {}), /It has: vae_encoder\.$/);
    await assert.rejects(model.unload("vae_decoder"), { code: "request" });
    const picture = await model.generate({ image: readPng(frozen("pictures/image.png")) });
    assertClose(picture, readPng(frozen("pictures/autoencoder-round-trip.png")), 40);
  });
});

test("a round trip gives diffusers' picture", async () => {
  const image = readPng(reference("real-ddpm-ddim.png"));
  await compileSeeded("vae", { vae: cases.autoencoders["vae-like-sd"] }, "--precision=f32", "--size=32x32");
  const picture = await withModel("vae", {}, (model) => model.generate({ image }));
  assertClose(picture, readPng(reference("vae-like-sd-round-trip.png")));
});

test("round trips of 1, 2 and 4 channels give what the native runtime does", async () => {
  const image = readPng(frozen("pictures/image.png"));
  for (let at = 0; at < image.data.length; at += 4) {
    // The two runtimes round the grey of a colour differently, so this picture is grey.
    image.data[at + 3] = image.data[at + 1];
    image.data.fill(image.data[at], at, at + 3);
  }
  writeFileSync(join(site, "input.png"), PNG.sync.write(image));
  for (const channels of [1, 2, 4]) {
    const vae = { ...cases.autoencoders["vae-like-sd"], in_channels: channels, out_channels: channels };
    await compileSeeded("vae", { vae }, "--precision=f32", `--size=${image.width}x${image.height}`);
    await diffc("generate", "vae", "--image=input.png", "-o", "native.png");
    assertClose(await withModel("vae", {}, (model) => model.generate({ image })), readPng("native.png"));
  }
});

test("an edit along a flow gives what the native runtime does", async () => {
  const { prompt } = await compileJob("sd1", "edit", "--precision=f32");
  editIndex("edit", ({ recipe: { sampling } }) => {
    sampling.process = { kind: "flow", training_steps: 1000, shift: 2 };
  });
  // This strength takes three of five steps of a flow, and would take two of a diffusion.
  const settings = { prompt, steps: 5, strength: 0.5, image: reference("stable-diffusion/sd1.png") };
  const flags = Object.entries(settings).map(([flag, value]) => `--${flag}=${value}`);
  await diffc("generate", "edit", "-o", "native.png", ...flags);
  let taken = 0;
  const onStep = () => taken++;
  const image = readPng(settings.image);
  assertClose(
    await withModel("edit", {}, (model) => model.generate({ ...settings, image, onStep })),
    readPng("native.png"),
  );
  assert.equal(taken, 3);
});

test("a damaged recipe is an error", async () => {
  const first = (recipe, kind) => recipe.actions.find((action) => action.do === kind);
  for (const edit of [
    (recipe) => delete recipe.controls,
    (recipe) => recipe.sizes.splice(0),
    (recipe) => Object.assign(recipe, { picture: "other" }),
    (recipe) => Object.assign(recipe, { picture: "prompt.context" }),
    (recipe) => Object.assign(recipe, { sampling: null }),
    (recipe) => Object.assign(recipe, { tokenizers: {} }),
    (recipe) => Object.assign(first(recipe, "chain"), { do: "other" }),
    (recipe) => Object.assign(first(recipe, "chain"), { when: ["other"] }),
    (recipe) => Object.assign(first(recipe, "join"), { axis: 9 }),
    (recipe) => Object.assign(first(recipe, "join"), { parts: undefined }),
    (recipe) => Object.assign(first(recipe, "run"), { stage: "other" }),
    (recipe) => Object.assign(first(recipe, "run"), { inputs: { other: "ids" } }),
    (recipe) => Object.assign(first(recipe, "tokenize").frame, { length: 2 ** 40 }),
    (recipe) => Object.assign(first(recipe, "tokenize").frame, { pad: 2 ** 20 }),
    (recipe) => Object.assign(first(recipe, "sample"), { state: "ids" }),
    (recipe) => Object.assign(first(recipe, "sample"), { inputs: {} }),
  ]) {
    const folder = upgraded("sd1", ({ recipe }) => edit(recipe));
    const painted = withModel(folder, { stages: [] }, (model) => model.generate({ steps: 1 }));
    await assert.rejects(painted, { code: "damaged" }, String(edit));
  }
});

// A small seeded FLUX.2-klein on Dawn, with the diffc.js that is linked for it.

import assert from "node:assert/strict";
import test from "node:test";
import { ownRuntime, server, withModel } from "./dawn.js";
import { assertClose, compileSeeded, diffc, readJson, readPng, reference } from "./support.js";

const stored = (file) => reference(`klein/${file}`);
const { model: description, jobs } = readJson(stored("cases.json"));
const EXACT = ["--tokenizer", stored("tokenizer.json"), "--precision", "f32"];

async function assertPaints(model, job, picture = job) {
  const { size, references, ...settings } = jobs[job];
  if (size) {
    const [width, height] = size.split("x").map(Number);
    settings.size = { width, height };
  }
  if (references) settings.reference = references.map((file) => readPng(stored(file)));
  assertClose(await model.generate(settings), readPng(stored(`${picture}.png`)));
}

test("the distilled model paints diffusers' pictures, with and without a reference", async () => {
  await compileSeeded("klein", description, ...EXACT, "--size=24x16", "--size=72x64", "--max-references=1");
  await withModel("klein", { runtime: await ownRuntime("klein") }, async (model) => {
    for (const job of ["distilled", "accents", "reference"]) await assertPaints(model, job);
    const reference = Array(2).fill(readPng(stored("wide.png")));
    await assert.rejects(model.generate({ reference }), { code: "request", setting: "reference", limit: 1 });
  });
});

test("the base model is guided, with two references of different sizes", async () => {
  const base = { ...description, pipeline: { ...description.pipeline, is_distilled: false } };
  const sizes = ["--size=24x16", "--size=72x64", "--size=64x68"];
  await compileSeeded("base", base, ...EXACT, ...sizes, "--max-references=2");
  await withModel("base", {}, (model) => assertPaints(model, "references"));
});

test("GGUFs paint their own unpacked values", async () => {
  const parts = ["--text-encoder", stored("qwen3.gguf"), "--vae", stored("decoder.safetensors")];
  await diffc(
    "compile",
    stored("transformer.gguf"),
    ...parts,
    "--precision=f32",
    "--size=24x16",
    "-o",
    "gguf",
  );
  await withModel("gguf", { runtime: await ownRuntime("gguf") }, (model) =>
    assertPaints(model, "distilled", "gguf"),
  );
});

test("a prompt fetches only the shards of the table that have its tokens", async () => {
  const large = { ...description, text_encoder: { ...description.text_encoder, vocab_size: 151_936 } };
  await compileSeeded("large", large, ...EXACT, "--size=24x16", "--max-tokens=32");
  const { pack } = readJson("large/artifact.json").stages[0];
  const [{ shards, shard_rows }] = Object.values(readJson(`large/${pack}`).tables);
  await withModel("large", {}, (model) => model.generate({ prompt: "a red kite", steps: 1 }));
  const fetched = shards.filter(({ file }) => server.requests.includes(`/large/text_encoder/${file}`));
  // The tests' vocabulary has 605 ids, and the padding is among the last.
  assert.equal(shards.length, Math.ceil(151_936 / shard_rows));
  assert.ok(fetched.includes(shards[Math.floor(600 / shard_rows)]));
  assert.ok(fetched.every((shard) => shards.indexOf(shard) * shard_rows < 605));
});

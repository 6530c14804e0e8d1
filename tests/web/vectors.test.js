// The vectors that the Rust runtime is held to.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { Noise } from "../../runtime/web/src/noise.js";
import { parsePrompt, weightedChunks } from "../../runtime/web/src/syntax.js";
import { Course } from "../../runtime/web/src/table/course.js";
import { buildTable } from "../../runtime/web/src/table/table.js";
import { createTokenizer } from "../../runtime/web/src/tokenizer.js";
import { compileJob, ROOT, readJson, site } from "./support.js";

const vectors = readJson(join(ROOT, "runtime/vectors/sampling.json"));
await compileJob("sdxl", "sdxl");

test("noise is PyTorch's", () => {
  for (const { seed, draws } of vectors.noise) {
    const noise = new Noise(seed);
    for (const expected of draws) {
      assert.ok(
        noise.draw(expected.length).every((value, at) => Math.abs(value - expected[at]) < 2e-6),
        `seed ${seed}`,
      );
    }
  }
});

test("a prompt's pieces are those of each tool's rules", () => {
  for (const vector of readJson(join(ROOT, "runtime/vectors/prompts.json"))) {
    for (const syntax of ["a1111", "comfy"]) {
      const pieces = parsePrompt(vector.text, syntax).map(({ text, weight }) => [text, weight]);
      assert.deepEqual(pieces, vector[syntax], `${syntax} ${vector.text}`);
    }
  }
});

test("each syntax cuts where its tool does", () => {
  // Each letter is a token, and `ti` is an inversion of four.
  const tokenizer = { kind: "word_bpe", added: [{ text: "ti", id: 600, normalized: true, vectors: 4 }] };
  const encode = createTokenizer(tokenizer, Uint32Array.from(Array(512).keys()));
  const letters = (count) => "a".repeat(count);
  for (const [text, syntax, expected] of [
    [`${letters(55)}, ${letters(30)}`, "a1111", [56, 30]],
    [`${letters(54)}, ${letters(30)}`, "a1111", [75, 10]],
    ["BREAK a BREAK BREAK bc BREAK", "a1111", [0, 1, 0, 2]],
    [`${letters(72)} ti tip`, "a1111", [72, 7]],
    [`${letters(70)} (${letters(7)})`, "comfy", [70, 7]],
    [`${letters(70)} (${letters(8)})`, "comfy", [75, 3]],
  ]) {
    const { rows } = weightedChunks(
      text,
      syntax,
      encode,
      tokenizer,
      { length: 77, before: [0], after: [0] },
      "prompt",
    );
    assert.deepEqual(
      rows.map((row) => row.length),
      expected,
      text,
    );
  }
});

test("timesteps are diffusers'", () => {
  for (const { spacing, timesteps } of vectors.timesteps) {
    const course = new Course(
      { alphas_cumprod: Array(1000).fill(0.5) },
      { spacing, steps_offset: 0 },
      timesteps.length,
      0,
    );
    assert.deepEqual(course.timesteps(), timesteps);
  }
});

test("an offset may put the first timestep past the trained ones", () => {
  const { timesteps, sigmas, last_alphas } = vectors.offset;
  const decaying = Array.from({ length: 998 }, (_, step) => 0.995 ** (step + 1));
  const sampling = { prediction: "epsilon", alphas_cumprod: [...decaying, ...last_alphas] };
  const schedule = { spacing: "leading", steps_offset: 1, sigmas: "trained", ends_at_zero: true };

  const { steps } = buildTable(sampling, schedule, "euler", 1000, 0);
  for (const [index, sigma] of sigmas.entries()) {
    assert.equal(steps[index].timestep, timesteps[index]);
    assert.ok(Math.abs(steps[index].level.noise / sigma - 1) < 1e-6);
  }
  // These look ᾱ up, so diffusers fails unless an edit skips that timestep.
  for (const sampler of ["ddpm", "ddim", "pndm"]) {
    const short = { ...schedule, skip_prk_steps: true };
    assert.throws(() => buildTable(sampling, short, sampler, 1000, 0), /last timestep/);
    buildTable(sampling, short, sampler, 1000, 998);
  }
  assert.throws(() => buildTable(sampling, schedule, "pndm", 1000, 998), /last timestep/);
});

test("token ids are transformers'", () => {
  const [first, second] = Object.values(readJson("sdxl/artifact.json").recipe.tokenizers).map((tokenizer) =>
    createTokenizer(
      tokenizer,
      new Uint32Array(new Uint8Array(readFileSync(join(site, "sdxl", tokenizer.file))).buffer),
    ),
  );
  for (const { pad, text, ids } of readJson(join(ROOT, "runtime/vectors/tokens.json"))) {
    assert.deepEqual((pad === "!" ? second : first)(text), ids, text);
  }
});

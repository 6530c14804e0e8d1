// Qwen's and T5's tokenizers. Conformance names a folder that has the real vocabulary, and thousands of texts.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { createTokenizer } from "../../runtime/web/src/tokenizer.js";
import { diffc, readJson, reference, site, writeDescription } from "./support.js";

const { models } = readJson(reference("flows/cases.json"));

for (const { name, model, encoder, stored, own } of [
  {
    name: "qwen",
    model: models.z_image,
    encoder: "text_encoder",
    stored: "klein/tokenizer.json",
    own: process.env.DIFFC_QWEN_TOKENS,
  },
  {
    name: "t5",
    model: models.flux1,
    encoder: "text_encoder_2",
    stored: "flows/spiece.model",
    own: process.env.DIFFC_T5_TOKENS,
  },
]) {
  test(`${name}s_ids are transformers'`, async () => {
    writeDescription({ ...model, [encoder]: { ...model[encoder], vocab_size: 151_936 } });
    const files = own ? join(own, "tokenizer") : reference(stored);
    await diffc(
      "compile",
      "model.json",
      "--tokenizer",
      files,
      "--size=16x16",
      "--target=native",
      "-o",
      "out",
    );

    const tokenizer = readJson("out/artifact.json").recipe.tokenizers[encoder];
    const table = new Uint32Array(new Uint8Array(readFileSync(join(site, "out", tokenizer.file))).buffer);
    const encode = createTokenizer(tokenizer, table);
    const vectors = readJson(own ? join(own, "tokens.json") : join(files, "../tokens.json"));
    assert.ok(vectors.length > 100);
    for (const { text, ids } of vectors) assert.deepEqual(encode(text), ids, JSON.stringify(text));
  });
}

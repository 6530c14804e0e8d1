// Qwen's tokenizer. Conformance names a folder that has Qwen's own vocabulary, and thousands of texts.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { createTokenizer } from "../../runtime/web/src/tokenizer.js";
import { diffc, readJson, reference, site, writeDescription } from "./support.js";

test("Qwen's ids are transformers'", async () => {
  const own = process.env.DIFFC_QWEN_TOKENS;
  const { model } = readJson(reference("klein/cases.json"));
  writeDescription({ ...model, text_encoder: { ...model.text_encoder, vocab_size: 151_936 } });
  const files = own ? join(own, "tokenizer") : reference("klein/tokenizer.json");
  await diffc(
    "compile",
    "model.json",
    "--tokenizer",
    files,
    "--size",
    "16x16",
    "--target",
    "native",
    "-o",
    "out",
  );

  const [tokenizer] = Object.values(readJson("out/artifact.json").recipe.tokenizers);
  const table = new Uint32Array(new Uint8Array(readFileSync(join(site, "out", tokenizer.file))).buffer);
  const encode = createTokenizer(tokenizer, table);
  const vectors = readJson(join(own ?? reference("klein"), "tokens.json"));
  assert.ok(vectors.length > 100);
  for (const { text, ids } of vectors) assert.deepEqual(encode(text), ids, text);
});

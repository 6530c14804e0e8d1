// An artifact's index.html, as a visitor uses it.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import {
  assertClose,
  cases,
  compileJob,
  compileSeeded,
  compileTiny,
  diffc,
  editVariants,
  isShard,
  launch,
  readJson,
  readPng,
  reference,
  serve,
  site,
} from "./support.js";

const [server, browser] = await Promise.all([serve(), launch()]);
const MARKUP = "<img src=x onerror=alert(1)>";

async function open(folder, options) {
  const page = await browser.newPage({ viewport: { width: 360, height: 740 }, ...options });
  page.setDefaultTimeout(20_000);
  await page.goto(`${server.url}/${folder}/`);
  await page.getByRole("button", { name: "Paint" }).waitFor();
  return page;
}

const controls = (page) =>
  page.locator(":is(input, select, textarea):visible").evaluateAll((all) => all.map(({ id }) => id));

async function saved(page) {
  await page.locator("#save:visible, #problem:visible").waitFor();
  assert.equal(await page.locator("#problem").textContent(), "");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    page.getByRole("button", { name: "Save" }).press("Enter"),
  ]);
  return readPng(await download.path());
}

test("a model without text has few controls, states its size, and paints by keyboard", async () => {
  await compileTiny("tiny");
  writeFileSync(
    join(site, "tiny/artifact.json"),
    JSON.stringify({ ...readJson("tiny/artifact.json"), architecture: MARKUP }),
  );
  await diffc("generate", "tiny", "--seed=5", "-o", "native.png");
  const page = await open("tiny");
  assert.deepEqual(await controls(page), ["seed", "steps", "sampler"]);
  const { memory } = readJson("tiny/artifact.json").stages[0].sizes[0].variants.find(
    ({ name }) => name === "software",
  );
  const [shard] = readJson("tiny/unet/manifest.json").shards;
  assert.equal(
    await page.locator("#download").textContent(),
    `The first picture downloads ${Math.ceil(shard.bytes / 1e3)} kB, which your browser keeps for next time. Painting takes up to ${Math.ceil(memory / 1e3)} kB of GPU memory.`,
  );
  assert.ok(!server.requests.some((path) => path.endsWith(".bin")));
  assert.ok((await page.locator("footer").textContent()).startsWith(MARKUP));

  for (const key of ["Tab", "5", "Enter"]) await page.keyboard.press(key);
  assertClose(await saved(page), readPng("native.png"));
});

test("a missing shard is shown in words", async () => {
  await compileTiny("broken", 2);
  server.intercept = (path, response) => path.endsWith(".bin") && response.writeHead(404).end();
  const page = await open("broken");
  await page.getByRole("button", { name: "Paint" }).click();
  await page.locator("[role=alert][data-code=download]").getByText("answered 404").waitFor();
  server.intercept = () => false;
});

test("an iPhone is warned of a model that is too large, and downloads none of it", async () => {
  await compileTiny("large");
  editVariants("large", (variants) => {
    for (const variant of variants) Object.assign(variant, { memory: 2e9, streamed_memory: 1.8e9 });
  });
  const page = await open("large", { userAgent: "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X)" });
  assert.match(
    await page.locator("#download").textContent(),
    /1\.8 GB of GPU memory\. That may be more than/,
  );
  await page.getByRole("button", { name: "Paint" }).click();
  await page
    .locator("[role=alert][data-code=out-of-memory]")
    .getByText(/1800 MB.*1200 MB/)
    .waitFor();
  assert.ok(!server.requests.some((path) => /^\/large\/.*\.bin$/.test(path)));
});

test("Stable Diffusion paints from a prompt, is cancelled, and repaints a mask, on a phone's width", async (context) => {
  const { prompt, steps } = await compileJob("sd1", "sd", "--precision=f32", "--size=16x24");
  server.requests.length = 0;
  const page = await open("sd");
  assert.deepEqual(await controls(page), [
    "prompt",
    "negative",
    "seed",
    "steps",
    "guidance",
    "sampler",
    "size",
  ]);
  for (const [label, value] of Object.entries({ Prompt: prompt, Seed: 0, Steps: steps }))
    await page.getByLabel(label).fill(`${value}`);
  for (const name of ["Paint", "Cancel"]) await page.getByRole("button", { name }).click();
  await page.getByText("Cancelled").waitFor();
  await page.getByRole("button", { name: "Paint" }).click();
  const plain = await saved(page);
  assertClose(plain, readPng(reference("stable-diffusion/sd1.png")));
  const requests = server.requests.filter((path) => !isShard(path));
  context.diagnostic(`${new Set(requests).size} files besides the shards`);
  assert.ok(requests.length <= 30, requests.join("\n"));

  await page.getByText("Start from a picture").click();
  await page.locator("#file").setInputFiles(reference("stable-diffusion/ddim.png"));
  await page.locator("#mask").waitFor();
  for (const key of [" ", "ArrowRight", " ", "ArrowDown", " "]) await page.locator("#mask").press(key);
  const mask = await page.locator("#mask").evaluate((canvas) => {
    const context = Object.assign(canvas.cloneNode(), { id: "" }).getContext("2d");
    context.fillRect(0, 0, 16, 16);
    context.drawImage(canvas, 0, 0);
    return context.canvas.toDataURL().split(",")[1];
  });
  writeFileSync(join(site, "mask.png"), mask, "base64");
  assert.ok(readPng("mask.png").data.some((byte, at) => at % 4 === 0 && byte >= 128));
  await diffc(
    "generate",
    "sd",
    "--prompt",
    prompt,
    "--steps",
    steps,
    "--image",
    reference("stable-diffusion/ddim.png"),
    "--mask=mask.png",
    "-o",
    "native.png",
  );
  await page.getByRole("button", { name: "Paint" }).click();
  assertClose(await saved(page), readPng("native.png"));
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
});

test("an autoencoder takes a picture and gives its round trip", async () => {
  await compileSeeded("vae", { vae: cases.autoencoders["vae-like-sd"] }, "--precision=f32", "--size=32x32");
  const page = await open("vae");
  await page.locator("#file").setInputFiles(reference("real-ddpm-ddim.png"));
  await page.locator("#source").waitFor();
  assert.deepEqual(await controls(page), ["file"]);
  assert.ok(await page.locator("#mask").isHidden());
  await page.getByRole("button", { name: "Paint" }).click();
  assertClose(await saved(page), readPng(reference("vae-like-sd-round-trip.png")));

  await page.getByRole("button", { name: "Remove the picture" }).click();
  await page.getByRole("button", { name: "Paint" }).click();
  await page.locator("[role=alert][data-code=request]").getByText("image").waitFor();
});

test("opened as a file, it says that it needs a server", async () => {
  const page = await browser.newPage();
  await page.goto(`file://${join(site, "tiny/index.html")}`);
  await page.getByText("diffc serve").waitFor();
});

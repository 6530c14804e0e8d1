// The packed npm package in a fresh project, which is the example with Vite and a Worker.
// `scripts/check-packages` runs this too, with each diffc that it installs.

import assert from "node:assert/strict";
import { cpSync, existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import {
  assertClose,
  compileJob,
  compileSeeded,
  diffc,
  jobSettings,
  launch,
  ROOT,
  readJson,
  readPng,
  reference,
  run,
  serve,
  site,
  slowTest,
} from "./support.js";

const [server, browser] = await Promise.all([serve(), launch()]);
const project = join(site, "app");
const isSource = (path) => !/(node_modules|public|dist)$/.test(path);
cpSync(join(ROOT, "examples/vite"), project, { recursive: true, filter: isSource });

// The example's Vite is the one that is installed for the tests, so that this needs no network.
const manifest = JSON.parse(readFileSync(join(project, "package.json")));
assert.equal(manifest.devDependencies.vite, `^${readJson(join(ROOT, "package.json")).devDependencies.vite}`);
writeFileSync(
  join(project, "package.json"),
  JSON.stringify({ ...manifest, dependencies: {}, devDependencies: {} }),
);
const { stdout: archive } = await run("npm", "pack", "--silent", join(ROOT, "runtime/web"));
await run("npm", "install", "--prefix=app", "--offline", "--no-audit", join(site, archive.trim()));

/** Paints with the artifact in the app's folder, by the command and then in the built app. */
async function assertPaints(prompt, expected) {
  await diffc("generate", "app/public/model", "--prompt", prompt, "-o", "native.png");
  assertClose(readPng("native.png"), expected);

  await run(join(ROOT, "node_modules/.bin/vite"), "build", "app");
  assert.ok(existsSync(join(project, "dist/model/artifact.json")));
  const page = await browser.newPage();
  await page.goto(`${server.url}/app/dist/`);
  await page.getByLabel("Prompt").fill(prompt);
  await page.getByRole("button", { name: "Paint" }).click();
  const status = page.getByRole("status").filter({ hasText: /^(?!Loading|Step)\w/ });
  assert.equal(await status.textContent({ timeout: 300_000 }), "Done");
  const picture = await page.locator("canvas").evaluate((canvas) => {
    const { width, height, data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return { width, height, data: [...data] };
  });
  assertClose(picture, expected);
}

test("a UNet paints diffusers' picture, with a sampler from the runtime's extras", async () => {
  const { prompt, steps } = jobSettings("unipc");
  await compileJob("sd1", "app/public/model", "--precision=f32", "--sampler=unipc", "--steps", steps);
  await assertPaints(prompt, readPng(reference("stable-diffusion/unipc.png")));
});

slowTest("a transformer paints diffusers' picture", async () => {
  const { model, jobs } = readJson(reference("klein/cases.json"));
  const flags = [
    "--tokenizer",
    reference("klein/tokenizer.json"),
    "--precision=f32",
    "--size",
    jobs.distilled.size,
  ];
  await compileSeeded("app/public/model", model, ...flags);
  await assertPaints(jobs.distilled.prompt, readPng(reference("klein/distilled.png")));
});

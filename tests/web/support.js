// A scratch site, a plain file server on loopback, Chromium, and the stored references.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { copyFileSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { extname, join, resolve } from "node:path";
import test, { after } from "node:test";
import { promisify } from "node:util";
import { chromium } from "playwright-core";
import { PNG } from "pngjs";

export const ROOT = resolve(import.meta.dirname, "../..");
const TARGET = resolve(ROOT, process.env.CARGO_TARGET_DIR ?? "target");
const DIFFC = process.env.DIFFC ?? join(TARGET, "debug/diffc");
const TYPES = { ".html": "text/html", ".js": "text/javascript" };

/** Declares a test that `scripts/test --quick` leaves out, since a quicker one has the same subject. */
export const slowTest = process.env.DIFFC_QUICK ? () => {} : test;

export const site = mkdtempSync(join(tmpdir(), "diffc-web-"));
process.on("exit", () => rmSync(site, { recursive: true, force: true }));

export const run = (program, ...flags) =>
  promisify(execFile)(program, flags.map(String), {
    cwd: site,
    env: { ...process.env, DIFFC_CACHE: join(site, "cache") },
  });
export const diffc = (...flags) => run(DIFFC, ...flags);
export const readJson = (path) => JSON.parse(readFileSync(resolve(site, path), "utf8"));
export const readPng = (path) => PNG.sync.read(readFileSync(resolve(site, path)));
export const reference = (file) => join(ROOT, "tests/references", file);
export const cases = readJson(reference("cases.json"));
export const pipelines = readJson(reference("stable-diffusion/cases.json"));

/** Whether a path or an address is a shard's. */
export const isShard = (path) => /\/stage-\d+-\w+\.bin/.test(path);

export const frozen = (path) => join(ROOT, "tests/released/format-1", path);

/** The settings of an entry of the frozen `pictures.json`, with its picture files read. */
export function frozenSettings({ settings }) {
  const { image, mask } = settings;
  return { ...settings, image: image && readPng(frozen(image)), mask: mask && readPng(frozen(mask)) };
}

/** Changes the index of an artifact in the site. */
export function editIndex(folder, edit) {
  const path = join(site, folder, "artifact.json");
  const index = readJson(path);
  edit(index);
  writeFileSync(path, JSON.stringify(index));
}

/** Changes the variants of an artifact's first stage and size. */
export const editVariants = (folder, edit) =>
  editIndex(folder, ({ stages }) => edit(stages[0].sizes[0].variants));

/** Takes the hashes of manifests and plans out of an index, so that a test may change those files. */
export function dropHashes({ stages }) {
  for (const stage of stages) {
    delete stage.pack_sha256;
    for (const variant of stage.sizes.flatMap(({ variants }) => variants)) delete variant.plan_sha256;
  }
}

const THREE_VARIANTS = ["fancy", "middle", "plain"];
const quickTrial = readFileSync(join(import.meta.dirname, "trial.wgsl"), "utf8");
export const TRIALS = {
  quick: quickTrial,
  slow: quickTrial.replace("TURNS = 1u", "TURNS = 60000u"),
  wrong: quickTrial.replace("LAST = 2.0", "LAST = 3.0"),
  // It lacks the bindings.
  rejected: "@compute @workgroup_size(1) fn main() {}",
};

/**
 * Replaces the variants by three copies of `hardware`. The first two need a feature that every adapter has.
 * The index has neither the hash nor the memory of their plans, so a test may change those.
 */
export function giveThreeVariants(folder) {
  editVariants(folder, (variants) => {
    const hardware = variants.splice(0).find(({ name }) => name === "hardware");
    for (const name of THREE_VARIANTS) {
      const plan = `unet/plan.${name}.json`;
      copyFileSync(join(site, folder, hardware.plan), join(site, folder, plan));
      const features = name === "plain" ? [] : ["packed_4x8_integer_dot_product"];
      const buffers = [0x3f80_0000, 0].map((fill) => ({ bytes: 4096, fill }));
      const trial = { shader: `${name}.wgsl`, workgroups: [16, 1, 1], buffers, expected: 2 };
      variants.push({ name, tuned_for: "hardware", needs: { ...hardware.needs, features }, plan, trial });
    }
  });
}

/** Writes the trial shader of each of those three. */
export function writeTrials(folder, shaders) {
  for (const [index, name] of THREE_VARIANTS.entries()) {
    writeFileSync(join(site, folder, `${name}.wgsl`), shaders[index]);
  }
}

export const compileTiny = (folder, seed = 1) =>
  diffc("compile", join(ROOT, "examples/tiny-denoiser.ir"), "--random-weights", seed, "-o", folder);

/** Writes `model.json`. */
export function writeDescription(parts) {
  writeFileSync(
    join(site, "model.json"),
    JSON.stringify({ format: "diffc-description", version: 1, ...parts }),
  );
}

/** Compiles a seeded model from the parts of its description. */
export function compileSeeded(folder, parts, ...flags) {
  writeDescription(parts);
  return diffc("compile", "model.json", "--random-weights", cases.seed, "-o", folder, ...flags);
}

/** Compiles a stored job's model, and gives the job's settings. */
export async function compileJob(name, folder, ...flags) {
  const job = pipelines.jobs[name];
  const model = pipelines.models[job.model];
  const parts = {
    ...model,
    unet: { ...model.unet, ...job.unet },
    scheduler: { ...pipelines.scheduler, ...job.scheduler },
    ...(job.pipeline && { pipeline: { _class_name: job.pipeline } }),
  };
  for (const [key, value] of Object.entries(parts.scheduler)) if (value === null) delete parts.scheduler[key];
  const options = Object.entries(job.compile ?? {}).map(
    ([flag, value]) => `--${flag}=${flag === "embedding" ? reference(`stable-diffusion/${value}`) : value}`,
  );
  await compileSeeded(folder, parts, "--size", job.flags.size, ...options, ...flags);
  return jobSettings(name);
}

export function jobSettings(name) {
  const { size, "prompt-syntax": promptSyntax, ...settings } = pipelines.jobs[name].flags;
  return promptSyntax ? { ...settings, promptSyntax } : settings;
}

export function assertClose(actual, expected, least = 45) {
  assert.deepEqual([actual.width, actual.height], [expected.width, expected.height]);
  const squares = expected.data.reduce((total, value, at) => total + (value - actual.data[at]) ** 2, 0);
  const decibels = 10 * Math.log10((255 ** 2 * 3 * expected.width * expected.height) / squares);
  assert.ok(decibels > least, `${decibels} dB`);
}

/** Serves the site, and tells the browser to cache nothing. `intercept` may answer a request by returning true. */
export async function serve() {
  const state = { requests: [], intercept: () => false };
  const server = createServer(async (request, response) => {
    const path = decodeURIComponent(new URL(request.url, "http://localhost").pathname).replace(
      /\/$/,
      "/index.html",
    );
    state.requests.push(path);
    response.setHeader("Cache-Control", "no-store");
    if (state.intercept(path, response)) return;
    const body = await readFile(join(site, path)).catch(() => undefined);
    response
      .writeHead(body ? 200 : 404, { "Content-Type": TYPES[extname(path)] ?? "application/octet-stream" })
      .end(body);
  });
  await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
  after(() => server.close().closeAllConnections());
  return Object.assign(state, { url: `http://127.0.0.1:${server.address().port}` });
}

export async function launch(...flags) {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
    args: ["--enable-unsafe-webgpu", ...flags],
  });
  after(() => browser.close());
  return browser;
}

/** An empty page in a fresh profile, with the runtime's exports and `plain`, which lets a picture leave the page. */
export async function blankPage(browser, runtime) {
  writeFileSync(join(site, "blank.html"), "<!doctype html><link rel=icon href=data:,>");
  const page = await browser.newPage();
  await page.goto(new URL("/blank.html", runtime).href);
  await page.evaluate(async (url) => {
    Object.assign(globalThis, await import(url), {
      plain: ({ width, height, data }) => ({ width, height, data: [...data] }),
    });
  }, runtime);
  return page;
}

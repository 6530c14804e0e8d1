// Which variant runs: by its name, by a trial, after a refusal, and after an overflow. All on Dawn, with the
// artifact's own diffc.js.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { ownRuntime, publish, server, withModel } from "./dawn.js";
import { poseAsGpu } from "./stand-ins.js";
import {
  assertClose,
  compileJob,
  compileTiny,
  diffc,
  editVariants,
  giveThreeVariants,
  readJson,
  readPng,
  reference,
  site,
  TRIALS,
  writeTrials,
} from "./support.js";

const { quick, slow, wrong, rejected } = TRIALS;
const OVERFLOWING = join(import.meta.dirname, "overflowing.ir");

await compileTiny("tiny");
const runtime = await ownRuntime("tiny");

function withThreeVariants() {
  const folder = publish(join(site, "tiny"));
  giveThreeVariants(folder);
  return folder;
}

/** The variant of each plan that has been fetched since the last call, as `stage/variant`. */
function fetchedPlans() {
  const matches = server.requests.splice(0).map((path) => /(\w+)\/plan[^/]*\.([\w-]+)\.json$/.exec(path));
  return matches.filter(Boolean).map(([, stage, variant]) => `${stage}/${variant}`);
}

/** The variant that a model of one stage ends up with. */
async function chosen(folder, options = {}) {
  await withModel(folder, { runtime, ...options }, (model) => model.generate({ steps: 1 }));
  return fetchedPlans().at(-1).split("/")[1];
}

test("a stage that lacks the named variant runs its best of that kind", async () => {
  const settings = await compileJob("sd1", "sd");
  fetchedPlans();
  const picture = await withModel("sd", { variant: "hardware-half" }, (model) => model.generate(settings));
  assertClose(picture, readPng(reference("stable-diffusion/sd1.png")));
  const plans = fetchedPlans();
  assert.ok(plans.includes("unet/hardware-half") && plans.includes("vae_decoder/hardware-subgroups"), plans);

  await withModel("sd", { variant: "hardware-subgroups-f16", stages: ["unet"] }, () => {});
  assert.deepEqual(fetchedPlans(), ["unet/hardware-subgroups"]);
  await assert.rejects(
    withModel("sd", { variant: "hardware-quarter" }, () => {}),
    { code: "request", setting: "variant", message: /hardware-half/ },
  );
});

test("a name comes before a former name, and needs no trial", async () => {
  const folder = withThreeVariants();
  editVariants(folder, ([fancy]) => Object.assign(fancy, { former_names: ["middle", "old"] }));
  assert.equal(await chosen(folder, { variant: "middle" }), "middle");
  assert.equal(await chosen(folder, { variant: "old" }), "fancy");
});

test("a trial takes the variant that is right and clearly fastest", async () => {
  const folder = withThreeVariants();
  for (const [shaders, expected] of [
    [[quick, slow, slow], "fancy"],
    [[slow, quick, slow], "middle"],
    [[slow, slow, quick], "plain"],
    [[wrong, quick, slow], "middle"],
    [[rejected, "@compute { }", slow], "plain"],
    [[wrong, slow, wrong], "middle"],
    [[wrong, wrong, wrong], "plain"],
  ]) {
    writeTrials(folder, shaders);
    assert.equal(await chosen(folder), expected);
  }

  writeTrials(folder, [slow, quick, quick]);
  editVariants(folder, ([, middle, plain]) => Object.assign(middle, { trial: plain.trial }));
  assert.equal(await chosen(folder), "middle");
});

test("on a GPU the compiler's own trials give what they expect, once in a model's life", async (context) => {
  poseAsGpu(context);
  const saved = [];
  const put = async (key, response) => key.includes("trial") && saved.push(await response.text());
  globalThis.caches = { open: async () => ({ match: async () => undefined, put }) };
  context.after(() => delete globalThis.caches);
  await withModel("tiny", { runtime }, async (model) => {
    await model.unload("unet");
    server.requests.length = 0;
    await model.generate({ steps: 1 });
  });
  const { variants } = readJson("tiny/artifact.json").stages[0].sizes[0];
  for (const { file } of variants.flatMap(({ trial }) => trial?.bundles ?? [])) {
    assert.ok(!server.requests.includes(`/tiny/${file}`), file);
  }
  assert.match(saved.join(" "), /^(fast|slow),fast$/);
});

test("a damaged trial is an error", async () => {
  for (const [code, change] of [
    ["damaged", { buffers: [{ bytes: 2 ** 40, fill: 0 }] }],
    ["damaged", { buffers: [{ bytes: 6, fill: 0 }] }],
    ["damaged", { buffers: [null] }],
    ["damaged", { workgroups: [65_535, 65_535, 65_535] }],
    ["damaged", { shader: 7 }],
    ["download", { shader: "missing.wgsl" }],
  ]) {
    const folder = withThreeVariants();
    writeTrials(folder, [quick, quick, quick]);
    editVariants(folder, ([fancy]) => Object.assign(fancy.trial, change));
    await assert.rejects(chosen(folder), { code, stage: "unet" });
  }
});

test("a variant that the driver rejects gives way to the next", async () => {
  const folder = withThreeVariants();
  editVariants(folder, (variants) => {
    for (const variant of variants) delete variant.trial;
  });
  writeFileSync(join(site, folder, "rejected.wgsl"), rejected);
  const reject = (name) => {
    const file = join(site, folder, `unet/plan.${name}.json`);
    const plan = readJson(file);
    plan.pipelines.fill("rejected.wgsl");
    writeFileSync(file, JSON.stringify(plan));
  };
  reject("fancy");
  assert.equal(await chosen(folder), "middle");
  reject("middle");
  assert.equal(await chosen(folder), "plain");
  reject("plain");
  await assert.rejects(chosen(folder), { code: "damaged" });
});

test("a GPU without the memory takes a leaner variant, but never a software one", async (context) => {
  poseAsGpu(context);
  const folder = withThreeVariants();
  editVariants(folder, (variants) => {
    for (const variant of variants) delete variant.trial;
  });
  const huge = 1 << 26;
  for (const name of ["fancy", "middle"]) {
    const file = join(site, folder, `unet/plan.${name}.json`);
    const plan = readJson(file);
    plan.buffers.push(huge);
    writeFileSync(file, JSON.stringify(plan));
  }

  let refusals = 0;
  let isFull = false;
  const { createBuffer, popErrorScope } = GPUDevice.prototype;
  context.after(() => Object.assign(GPUDevice.prototype, { createBuffer, popErrorScope }));
  GPUDevice.prototype.createBuffer = function (descriptor) {
    isFull ||= descriptor.size === huge;
    return createBuffer.call(this, descriptor);
  };
  GPUDevice.prototype.popErrorScope = function () {
    const popped = popErrorScope.call(this);
    if (!isFull) return popped;
    isFull = false;
    refusals++;
    return popped.then(() => ({ message: "full" }));
  };
  assert.deepEqual([await chosen(folder), refusals], ["plain", 1]);

  editVariants(folder, ([, , plain]) => Object.assign(plain, { tuned_for: "software" }));
  await assert.rejects(chosen(folder), { code: "out-of-memory", stage: "unet" });
});

test("after an overflow the stage runs wider, with a warning", async (context) => {
  const warn = context.mock.method(console, "warn", () => {});
  await diffc("compile", OVERFLOWING, "--random-weights=1", "-o", "half");
  await diffc("compile", OVERFLOWING, "--random-weights=1", "--precision=f32", "-o", "exact");
  // This sampler draws noise at every step.
  await diffc("generate", "exact", "--sampler=ddpm", "--steps=4", "--spacing=trailing", "-o", "exact.png");
  const settings = { sampler: "ddpm", steps: 4, spacing: "trailing" };
  const options = { runtime, variant: "hardware-half" };

  await withModel("half", options, async (model) => {
    const repeated = await model.generate(settings);
    assertClose(repeated, readPng("exact.png"));
    assert.equal(server.requests.splice(0).filter((path) => /^\/half\/.*\.bin$/.test(path)).length, 1);
    await model.unload("unet");
    assert.deepEqual(await model.generate(settings), repeated);
  });
  assert.equal(warn.mock.callCount(), 1);
  assert.match(warn.mock.calls[0].arguments[0], /unet.*"hardware-half".*f16.*again in "/);

  await withModel("half", options, async (model) => {
    const steps = [];
    const picture = await model.generate({ ...settings, onStep: ({ step }) => steps.push(step) });
    assertClose(picture, readPng("exact.png"));
    assert.deepEqual(steps, [1, 2, 3, 4]);
  });

  const inputs = { sample: Array.from({ length: 192 }, (_, at) => Math.sin(at)), timestep: 500 };
  const { out_sample: exact } = await withModel("exact", {}, (model) => model.run("unet", inputs));
  const { out_sample: actual } = await withModel("half", options, (model) => model.run("unet", inputs));
  assert.ok(Math.hypot(...exact.map((value, at) => value - actual[at])) < 3e-3 * Math.hypot(...exact));
  assert.equal(warn.mock.callCount(), 3);
});

test("a value that no variant holds is an error", async (context) => {
  const warn = context.mock.method(console, "warn", () => {});
  const graph = readFileSync(OVERFLOWING, "utf8").replace("silu(%timed)", "exp(%mixed)");
  writeFileSync(join(site, "infinite.ir"), graph);
  await diffc("compile", "infinite.ir", "--random-weights=1", "-o", "infinite");
  await assert.rejects(chosen("infinite", { variant: "hardware-half" }), {
    code: "not-finite",
    stage: "unet",
  });
  assert.equal(warn.mock.calls.filter((call) => call.arguments[0].includes("f16")).length, 1);
});

// Shards, the cache, cancelling, and each way to fail, in Chromium.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test, { beforeEach } from "node:test";
import {
  assertClose,
  blankPage,
  compileTiny,
  diffc,
  dropHashes,
  giveThreeVariants,
  isShard,
  launch,
  readJson,
  readPng,
  serve,
  site,
  TRIALS,
  writeTrials,
} from "./support.js";

const [server, other, browser] = await Promise.all([
  serve(),
  serve(),
  launch("--host-resolver-rules=MAP insecure.test 127.0.0.1"),
]);
await compileTiny("tiny");
await diffc("generate", "tiny", "--sampler=ddpm", "-o", "native.png");
const [expected, shard] = [readPng("native.png"), readJson("tiny/unet/manifest.json").shards[0]];
const shardRequests = () => server.requests.splice(0).filter(isShard).length;

let page;
beforeEach(async () => {
  await page?.close();
  Object.assign(server, { requests: [], intercept: () => false });
  page = await blankPage(browser, `${server.url}/tiny/diffc.js`);
});

const paints = async (folder = "tiny") =>
  assertClose(
    await page.evaluate(
      async (folder) => plain(await (await load(folder)).generate({ sampler: "DDPM" })),
      folder,
    ),
    expected,
  );
const loadError = (folder = "tiny") =>
  page.evaluate(
    (folder) =>
      load(folder).then(
        () => "loaded",
        (error) => error instanceof DiffcError && error.code,
      ),
    folder,
  );

/** Serves a JSON file with a change, and the index without the hashes that would refuse it. */
function editing(file, edit) {
  server.intercept = (path, response) => {
    const isIndex = path.endsWith("artifact.json");
    if (!isIndex && !path.includes(file)) return false;
    const document = readJson(`.${path}`);
    if (isIndex) dropHashes(document);
    if (path.includes(file)) edit(document);
    return response.end(JSON.stringify(document));
  };
}

test("a second visit fetches no shard, and a new artifact only those that changed", async () => {
  const reports = await page.evaluate(async () => {
    const reports = [];
    await load("tiny/", { onProgress: (progress) => reports.push(progress) });
    return reports;
  });
  assert.deepEqual(
    [reports[0], reports.at(-1), shardRequests()],
    [{ loaded: 0, total: shard.bytes }, { loaded: shard.bytes, total: shard.bytes }, 1],
  );
  await Promise.all([compileTiny("a copy"), compileTiny("changed", 2)]);
  await paints("a copy");
  assert.equal(shardRequests(), 0);
  assert.deepEqual([await loadError("changed"), shardRequests()], ["loaded", 1]);
});

test("a shard that is a web page, cut short or changed is fetched again, three times in all", async () => {
  const bytes = readFileSync(join(site, "tiny/unet", shard.file));
  const answers = [
    bytes.map((byte, at) => byte ^ (at === 7)),
    bytes.subarray(1),
    Buffer.concat([bytes, bytes]),
    "<!doctype html>Sign in",
  ];
  server.intercept = (path, response) => isShard(path) && answers.length && response.end(answers.shift());
  assert.deepEqual([await loadError(), shardRequests()], ["damaged", 3]);
  await paints();
  assert.equal(shardRequests(), 2);
});

test("a cache that is damaged, full or absent costs a download", async () => {
  await paints();
  for (const harm of [
    async () => {
      const cache = await caches.open("diffc-shards");
      for (const key of await cache.keys()) await cache.put(key, new Response("junk"));
      Cache.prototype.put = () => Promise.reject(new DOMException("full", "QuotaExceededError"));
    },
    () => {
      Object.defineProperty(globalThis, "caches", { value: undefined });
    },
  ]) {
    shardRequests();
    await page.evaluate(harm);
    await paints();
    assert.equal(shardRequests(), 1);
  }
});

test("a Worker's trial is remembered in the cache, unless that is damaged or not to be used", async () => {
  await compileTiny("three");
  giveThreeVariants("three");
  writeTrials("three", [TRIALS.wrong, TRIALS.quick, TRIALS.wrong]);
  writeFileSync(
    join(site, "loader.js"),
    `import { load } from "./three/diffc.js";
    onmessage = ({ data }) => load("three", data).then(() => "loaded", String).then(postMessage);`,
  );
  const chosen = async (options = {}) => {
    const inWorker = (options) =>
      new Promise((resolve) => {
        const worker = new Worker("loader.js", { type: "module" });
        worker.onmessage = ({ data }) => resolve(data);
        worker.postMessage(options);
      });
    assert.equal(await page.evaluate(inWorker, options), "loaded");
    return server.requests.findLast((path) => path.includes("/plan.")).split(".")[1];
  };
  const replaceRecords = (text) =>
    page.evaluate(async (text) => {
      const cache = await caches.open("diffc-shards");
      const keys = (await cache.keys()).filter(({ url }) => url.includes("trial"));
      for (const key of keys) await cache.put(key, new Response(text));
      return keys.length;
    }, text);

  assert.deepEqual([await chosen({ cache: false }), await replaceRecords("")], ["middle", 0]);
  assert.equal(await chosen(), "middle");
  // No trial would give these verdicts.
  assert.equal(await replaceRecords("slow,slow,fast"), 1);
  assert.deepEqual([await chosen(), await chosen({ cache: false })], ["plain", "middle"]);
  await replaceRecords("fast,fast,fa");
  assert.equal(await chosen(), "middle");
});

test("an artifact on another origin needs only to allow reading", async () => {
  other.intercept = (_, response) => void response.setHeader("Access-Control-Allow-Origin", "*");
  await paints(`${other.url}/tiny/artifact.json`);
});

test("an origin that does not allow reading is told to, and a missing file is not blamed on that", async () => {
  const failure = (url, options) =>
    page.evaluate(
      ([url, options]) => load(url, options).catch(({ code, message }) => `${code}: ${message}`),
      [url, options],
    );
  other.intercept = () => false;
  const messages = await Promise.all([
    failure(`${other.url}/tiny/`),
    failure("tiny", { weights: `${other.url}/tiny/` }),
    failure("missing"),
  ]);
  assert.match(messages[0], /^download: .*artifact\.json.*CORS.*Access-Control-Allow-Origin/);
  assert.match(messages[1], /^download: .*\.bin.*CORS.*Access-Control-Allow-Origin/);
  assert.match(messages[2], /^download: .*answered 404\.$/);
});

test("after a cancel or a lost device, the next picture is a fresh run's", async () => {
  const { errors, steps, pictures } = await page.evaluate(async () => {
    let device;
    const { requestDevice } = GPUAdapter.prototype;
    GPUAdapter.prototype.requestDevice = async function (options) {
      device = await requestDevice.call(this, options);
      return device;
    };
    const [model, errors, steps, pictures] = [await load("tiny", { stages: [] }), [], [], []];
    for (const harm of ["onProgress", "onStep", "device"]) {
      const cancel = new AbortController();
      const hooks = harm === "device" ? { onStep: () => device.destroy() } : { [harm]: () => cancel.abort() };
      await model
        .generate({ seed: 9, signal: cancel.signal, ...hooks })
        .catch((error) => errors.push(error instanceof DiffcError ? error.code : error.name));
      const onStep = ({ step, steps: total, preview }) => steps.push([step, total, preview.width]);
      pictures.push(plain(await model.generate({ sampler: "ddpm", onStep })));
    }
    const running = model.generate();
    model.dispose();
    for (const call of [running, model.generate()]) await call.catch((error) => errors.push(error.code));
    return { errors, steps, pictures };
  });
  assert.deepEqual(errors, ["AbortError", "AbortError", "device-lost", "disposed", "disposed"]);
  assert.deepEqual([steps.length, steps[0], steps[19]], [60, [1, 20, 6], [20, 20, 6]]);
  for (const picture of pictures) assertClose(picture, expected);
});

test("a load that the server never answers can be cancelled", async () => {
  server.intercept = isShard;
  assert.equal(
    await page.evaluate(() =>
      load("tiny", { signal: AbortSignal.timeout(1000) }).catch((error) => error.name),
    ),
    "TimeoutError",
  );
});

test("what is wrong with an artifact has a code of its own", async () => {
  const eachVariant = (edit) => (index) => index.stages[0].sizes[0].variants.forEach(edit);
  for (const [code, file, edit] of [
    ["newer-format", "artifact.json", (index) => index.version++],
    ["newer-format", "manifest.json", (manifest) => manifest.version++],
    ["not-an-artifact", "artifact.json", (index) => Object.assign(index, { format: "other" })],
    [
      "unsupported-device",
      "artifact.json",
      eachVariant(({ needs }) => Object.assign(needs.limits, { maxBufferSize: 2 ** 50 })),
    ],
    ["no-weights", "manifest.json", ({ shards }) => Object.assign(shards[0], { file: null })],
    ["damaged", "manifest.json", ({ shards }) => Object.assign(shards[0], { file: "../../a.bin" })],
  ]) {
    editing(file, edit);
    assert.deepEqual([await loadError(), shardRequests()], [code, 0]);
  }
  editing("manifest.json", ({ shards }) => Object.assign(shards[0], { file: "missing.bin" }));
  assert.equal(await loadError(), "download");
  for (const edit of [
    ({ step }) => Object.assign(step[0].bindings[0], { offset: 2 ** 30 }),
    ({ step }) => step[0].bindings.pop(),
  ]) {
    editing("/plan-", edit);
    assert.equal(await loadError(), "damaged");
  }
});

test("running out of memory is an error, after which loading works", async () => {
  await page.evaluate(() => {
    const { popErrorScope } = GPUDevice.prototype;
    GPUDevice.prototype.popErrorScope = function () {
      return popErrorScope
        .call(this)
        .then((error) => (globalThis.hasRoom ? error : new GPUOutOfMemoryError("full")));
    };
  });
  assert.equal(await loadError(), "out-of-memory");
  const { stage, needed } = await page.evaluate(() => load("tiny").catch((error) => ({ ...error })));
  assert.ok(stage === "unet" && needed > shard.bytes, `${stage} needs ${needed}`);
  await page.evaluate("hasRoom = true");
  await paints();
});

test("a browser without WebGPU, and an insecure origin, are told apart", async () => {
  await page.evaluate(() => {
    navigator.gpu.requestAdapter = async () => null;
  });
  assert.equal(await loadError(), "no-webgpu");
  await page.evaluate(() => delete Navigator.prototype.gpu);
  assert.equal(await loadError(), "no-webgpu");
  await page.goto(`${server.url.replace("127.0.0.1", "insecure.test")}/tiny/`);
  await page.locator("[role=alert][data-code=insecure-origin]").getByText("https").waitFor();
});

test("settings and inputs that do not fit are refused", async () => {
  const codes = await page.evaluate(async () => {
    const model = await load("tiny");
    const settings = [
      { prompt: "a" },
      { steps: 0 },
      { steps: 1.5 },
      { seed: -1 },
      { sampler: "constructor" },
      { size: { width: 1, height: 1 } },
      { strength: 1 },
    ];
    const inputs = [{}, { sample: [1], timestep: 1 }, { sample: new Float32Array(72), timestep: Number.NaN }];
    const calls = [
      ...settings.map((own) => model.generate(own)),
      ...inputs.map((own) => model.run("unet", own)),
      model.run("vae", {}),
    ];
    return Promise.all(calls.map((call) => call.catch((error) => error.code)));
  });
  assert.deepEqual(codes, Array(11).fill("request"));
});

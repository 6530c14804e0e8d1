// Hosts that serve stale files, cut downloads, want a token or keep the weights apart. All on Dawn, with the
// artifact's own diffc.js.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test, { beforeEach } from "node:test";
import { ownRuntime, server, withModel } from "./dawn.js";
import { assertClose, compileTiny, diffc, isShard, readJson, readPng, serve, site } from "./support.js";

const other = await serve();
await Promise.all([compileTiny("tiny"), compileTiny("earlier", 2)]);
await diffc("generate", "tiny", "--steps=3", "-o", "native.png");
const expected = readPng("native.png");
const runtime = await ownRuntime("tiny");

const read = (path) => readFileSync(join(site, path));
const shardOf = (folder) => `unet/${readJson(`${folder}/unet/manifest.json`).shards[0].file}`;
const shard = read(`tiny/${shardOf("tiny")}`);
const paint = (options) =>
  withModel("tiny", { runtime, variant: "hardware", ...options }, (model) => model.generate({ steps: 3 }));

beforeEach(() => Object.assign(server, { requests: [], intercept: () => false }));

/** For each kind of file, its path and another version. Each is valid, and would paint another picture. */
function staleFiles() {
  const { plan: planFile } = readJson("tiny/artifact.json").stages[0].sizes[0].variants.find(
    ({ name }) => name === "hardware",
  );
  const plan = readJson(`tiny/${planFile}`);
  const [{ file: bundleFile }] = plan.bundles;
  const bundle = read(`tiny/${bundleFile}`).toString();
  assert.ok(bundle.includes("exp("));
  return {
    plan: [planFile, JSON.stringify({ ...plan, step: plan.step.slice(1) })],
    bundle: [bundleFile, bundle.replaceAll("exp(", "cos(")],
    manifest: ["unet/manifest.json", read("earlier/unet/manifest.json")],
    shard: [shardOf("tiny"), read(`earlier/${shardOf("earlier")}`)],
  };
}

/** The `fetch` of a CDN that has a stale file at the addresses that `isStale` names, and the earlier shard too. */
const staleCdn = (contents, isStale) => async (url, init) =>
  isStale(url)
    ? new Response(contents)
    : fetch(url.replace(`tiny/${shardOf("earlier")}`, `earlier/${shardOf("earlier")}`), init);

test("a stale plan, bundle, manifest or shard is an error that names it", async () => {
  const refusals = Object.values(staleFiles()).map(([file, contents]) =>
    assert.rejects(paint({ fetch: staleCdn(contents, (url) => url.includes(file)) }), {
      code: "damaged",
      message: new RegExp(`${file}.*stale`),
    }),
  );
  const index = staleCdn(read("earlier/artifact.json"), (url) => url.includes("artifact.json"));
  await Promise.all([
    ...refusals,
    assert.rejects(paint({ fetch: index }), { code: "damaged", message: /stale/ }),
  ]);
});

test("a CDN that is stale only at a file's usual address gives the right picture", async () => {
  const pictures = Object.values(staleFiles()).map(([file, contents]) =>
    paint({ fetch: staleCdn(contents, (url) => url.endsWith(file)) }),
  );
  for (const picture of await Promise.all(pictures)) assertClose(picture, expected);
});

test("text files to which git has added carriage returns are not stale", async () => {
  server.intercept = (path, response) =>
    path.endsWith(".json") && response.end(read(path).toString().replaceAll("\n", "\r\n"));
  assertClose(await paint(), expected);
});

/** Paints from a server that cuts the shard after each of some bytes, and gives the range of each request. */
async function rangesAfterCuts(cuts, knowsRanges) {
  const ranges = [];
  let cut = () => {};
  server.intercept = (path, response) => {
    if (!isShard(path)) return false;
    const { range } = response.req.headers;
    ranges.push(range);
    const start = knowsRanges && range ? Number(range.match(/\d+/)) : 0;
    if (start) response.setHeader("Content-Range", `bytes ${start}-${shard.length - 1}/${shard.length}`);
    response.writeHead(start ? 206 : 200, { "Content-Length": shard.length - start });
    const end = cuts.shift();
    if (!end) return response.end(shard.subarray(start));
    // The cut waits until the bytes before it have arrived, since it would discard them.
    cut = (loaded) => loaded === end && response.destroy();
    response.write(shard.subarray(start, end));
    return true;
  };
  assertClose(await paint({ onProgress: ({ loaded }) => cut(loaded) }), expected);
  return ranges;
}

test("a cut download goes on from where it stopped, however often", async () => {
  assert.deepEqual(await rangesAfterCuts([100, 300, 301], true), [
    undefined,
    "bytes=100-",
    "bytes=300-",
    "bytes=301-",
  ]);
});

test("a server that ignores ranges may send the whole file again", async () => {
  assert.deepEqual(await rangesAfterCuts([100], false), [undefined, "bytes=100-"]);
});

test("the option fetch makes every request", async () => {
  server.intercept = (_, response) =>
    response.req.headers.authorization !== "Bearer test" && response.writeHead(401).end();
  let calls = 0;
  const withToken = (url, init) => {
    calls++;
    return fetch(url, { ...init, headers: { ...init.headers, Authorization: "Bearer test" } });
  };
  assertClose(await paint({ fetch: withToken }), expected);
  assert.equal(calls, server.requests.length);
});

test("the option weights is where the shards come from, and nothing else", async () => {
  assertClose(await paint({ weights: `${other.url}/tiny` }), expected);
  assert.deepEqual(other.requests, [`/tiny/${shardOf("tiny")}`]);
  assert.ok(!server.requests.some(isShard));
});

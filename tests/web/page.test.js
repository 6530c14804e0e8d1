// An artifact's index.html with a model that has no prompt: its pictures, its address, its costs and its failures.

import assert from "node:assert/strict";
import { join } from "node:path";
import test from "node:test";
import {
  assertClose,
  compileTiny,
  diffc,
  editIndex,
  editVariants,
  isShard,
  ROOT,
  readJson,
  readPng,
  site,
} from "./support.js";
import {
  browser,
  button,
  controls,
  ending,
  faultOf,
  fill,
  isInView,
  MARKUP,
  open,
  paint,
  recordOf,
  reload,
  saved,
  server,
} from "./visitor.js";

await compileTiny("tiny");
const thumbnails = (page) => page.locator("#gallery img").evaluateAll((all) => all.map(({ alt }) => alt));
const field = (page, label) => page.getByLabel(label).inputValue();

/** Answers the requests for some files in another way, until the test ends. */
function intercept(context, isMeant, answer) {
  server.intercept = (path, response) => isMeant(path) && (answer(response) ?? true);
  context.after(() => {
    server.intercept = () => false;
  });
}

test("the form has only the model's controls, and a picture by keyboard is the command's, with its metadata", async () => {
  await compileTiny("named");
  editIndex("named", (index) => Object.assign(index, { architecture: MARKUP }));
  await diffc("generate", "named", "--seed=5", "-o", "native.png");
  const page = await open("named");
  assert.deepEqual(await controls(page), ["seed", "steps", "sampler"]);
  assert.ok((await page.locator("footer").textContent()).startsWith(MARKUP));
  for (const key of ["Tab", "5", "Enter"]) await page.keyboard.press(key);
  assertClose(await saved(page), readPng("native.png"));
  assert.deepEqual(await recordOf("saved.png"), await recordOf("native.png"));
});

test("it says what the first picture costs before any of that is fetched, and later that it is cached", async () => {
  server.requests.length = 0;
  const page = await open("tiny");
  const { memory } = readJson("tiny/artifact.json").stages[0].sizes[0].variants.find(
    ({ name }) => name === "software",
  );
  const [shard] = readJson("tiny/unet/manifest.json").shards;
  assert.equal(
    await page.locator("#download").textContent(),
    `The first picture downloads ${Math.ceil(shard.bytes / 1e3)} kB, which your browser keeps for next time if it has room. Painting takes about ${Math.ceil(memory / 1e3)} kB of GPU memory.`,
  );
  assert.ok(!server.requests.some(isShard));
  await paint(page);
  await reload(page);
  assert.match(await page.locator("#download").textContent(), /^The model is cached/);
});

test("pictures stay across a reload with their settings, and can be reused, removed and brought back", async () => {
  const page = await open("tiny");
  await fill(page, { Steps: 3 });
  await paint(page);
  const first = await saved(page);
  const { Seed: seed } = (await recordOf("saved.png")).settings;
  await fill(page, { Seed: 8, Steps: 5 });
  await paint(page);
  await reload(page);
  assert.deepEqual(await thumbnails(page), ["A picture, seed 8", `A picture, seed ${seed}`]);

  await button(page, `A picture, seed ${seed}`).click();
  await page.getByText(`Seed ${seed} · Steps 3`).waitFor();
  assert.deepEqual((await saved(page)).data, first.data);
  await button(page, "Reuse").click();
  await page.getByText("The form has this picture's settings.").waitFor();
  await paint(page);
  assert.deepEqual((await saved(page)).data, first.data);

  for (const name of ["Remove", "Bring it back"]) await button(page, name).click();
  await page.getByText("The picture is back.").waitFor();
  assert.equal((await thumbnails(page)).length, 3);
  await button(page, "Remove").click();
  await button(page, "Bring it back").waitFor();
  await reload(page);
  assert.equal((await thumbnails(page)).length, 2);
  await page.goto(`${server.url}/named/`);
  await button(page, "Paint").waitFor();
  assert.deepEqual(await thumbnails(page), []);
});

test("the address paints the same picture in another browser, and Back returns to earlier settings", async () => {
  const page = await open("tiny", { permissions: ["clipboard-read", "clipboard-write"] });
  await fill(page, { Steps: 3 });
  await page.getByLabel("Sampler").selectOption("dpm++2m");
  await paint(page);
  await button(page, "Copy link").click();
  await page.getByText("The link is copied.").waitFor();
  const link = await page.evaluate(() => navigator.clipboard.readText());
  assert.equal(link, page.url());
  const other = await open(link);
  await paint(other);
  assert.deepEqual((await saved(other)).data, (await saved(page)).data);

  await fill(page, { Steps: 7 });
  await page.keyboard.press("Tab");
  await page.goto(`${server.url}/tiny/artifact.json`).catch(() => page.goto("about:blank"));
  await page.goBack();
  await button(page, "Paint").waitFor();
  assert.equal(await field(page, "Steps"), "7");
  await page.goBack();
  await page.waitForFunction(() => document.getElementById("steps").value === "3");
});

test("a link with settings that the model lacks says so, as text", async () => {
  const page = await open(
    `tiny/#${new URLSearchParams({ steps: "4.0", seed: "x", sampler: "new", [MARKUP]: "1" })}`,
  );
  assert.equal(
    await page.locator("#notice").textContent(),
    `These settings may paint another picture: this form cannot take their value of "seed", "sampler", "${MARKUP}".`,
  );
  assert.equal(await field(page, "Sampler"), readJson("tiny/artifact.json").recipe.sampling.default_sampler);
});

test("a link says so if the site has other weights by now", async () => {
  await compileTiny("changed");
  const page = await open("changed/#steps=2&sampler=Euler");
  assert.ok(await page.locator("#notice").isHidden());
  await paint(page);
  await reload(page);
  assert.ok(await page.locator("#notice").isHidden());
  await diffc("compile", join(ROOT, "examples/tiny-denoiser.ir"), "--random-weights=99", "-o", "changed");
  assert.match(
    await (await open(page.url())).locator("#notice").textContent(),
    /another version of this model/,
  );
});

test("a finished picture can still be saved after a refusal and after a cancel, which keeps the focus", async () => {
  const page = await open("tiny");
  await paint(page);
  const first = await saved(page);
  const shown = () => page.locator("#picture").evaluate((canvas) => canvas.toDataURL());
  const before = await shown();
  await fill(page, { Steps: 1001 });
  await button(page, "Paint").click();
  assert.equal(await faultOf(page, "Steps"), "Give a whole number from 1 to 1000.");
  assert.deepEqual((await saved(page)).data, first.data);

  await fill(page, { Steps: 900 });
  await button(page, "Paint").click();
  await page.getByText(/^Step \d+ of/).waitFor();
  assert.ok((await isInView(page, "#progress")) && (await isInView(page, "#picture")));
  await button(page, "Cancel").press("Enter");
  assert.equal(await ending(page), "Cancelled.");
  assert.equal(await page.evaluate(() => document.activeElement.id), "paint");
  assert.equal(await shown(), before);
  assert.deepEqual((await saved(page)).data, first.data);
});

test("a double click anywhere on Paint gives one picture", async () => {
  const page = await open("tiny");
  await fill(page, { Steps: 100 });
  const { width } = await button(page, "Paint").boundingBox();
  await button(page, "Paint").dblclick({ position: { x: width - 8, y: 20 }, delay: 100 });
  assert.match(await ending(page), /^Painted/);
  assert.equal((await thumbnails(page)).length, 1);
});

for (const [fault, answer] of Object.entries({
  "answers 500": (response) => response.writeHead(500).end(),
  "cuts a shard": (response) => response.end("cut"),
  hangs: () => {},
})) {
  test(`a host that ${fault} gets a visitor's words, and Paint then works`, async (context) => {
    const page = await open("tiny");
    await page.clock.install();
    intercept(context, isShard, answer);
    server.requests.length = 0;
    await button(page, "Paint").click();
    if (fault === "hangs") {
      while (!server.requests.some(isShard)) await page.waitForTimeout(20);
      await page.clock.runFor(4000);
      await page.getByText("Waiting for the server").waitFor();
      await page.clock.runFor(12_000);
    }
    assert.equal(await ending(page), "Nothing was painted.");
    const words = await page.locator("#problem").innerText();
    assert.match(words, /Check the connection and press Paint\./);
    assert.doesNotMatch(words, /[0-9a-f]{64}/);
    assert.ok(await isInView(page, "#problem"));
    server.intercept = () => false;
    await paint(page);
    assert.ok(await page.locator("#problem").isHidden());
  });
}

test("it says that it is opening the model, and what to do if that fails", async (context) => {
  const held = [];
  const isIndex = (path) => path.endsWith("artifact.json");
  intercept(context, isIndex, (response) => held.push(response));
  const page = await browser.newPage();
  await page.goto(`${server.url}/tiny/`);
  await page.getByText("Opening the model").waitFor();
  intercept(context, isIndex, (response) => response.writeHead(500).end());
  for (const response of held) response.destroy();
  await page.getByText("Check the connection and reload the page.").waitFor();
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
  await button(page, "Paint").click();
  await page
    .locator("[role=alert][data-code=out-of-memory]")
    .getByText(/1800 MB.*1200 MB/)
    .waitFor();
  assert.ok(!server.requests.some((path) => /^\/large\/.*\.bin$/.test(path)));
});

test("opened as a file, it says that it needs a server", async () => {
  const page = await browser.newPage();
  await page.goto(`file://${join(site, "tiny/index.html")}`);
  await page.getByText("diffc serve").waitFor();
});

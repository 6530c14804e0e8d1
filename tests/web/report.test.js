// The page that `diffc inspect --html` writes, opened as a file with no network.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import { compileTiny, diffc, editIndex, frozen, launch, readJson, site } from "./support.js";

const browser = await launch();
const MARKUP = "</script><!--<img src=x onerror=document.title='run'>";
await compileTiny("tiny");

async function openReport(folder, ...flags) {
  await diffc("inspect", folder, "--html=report.html", ...flags);
  const page = await browser.newPage({ offline: true });
  page.on("pageerror", assert.ifError);
  page.on("request", (request) => assert.match(request.url(), /report\.html$/));
  await page.goto(`file://${join(site, "report.html")}`);
  return page;
}

const cellsOf = (page, name) =>
  page
    .locator("tr", { has: page.getByText(name, { exact: true }) })
    .locator("td")
    .allTextContents();
const dataOf = (page) => page.evaluate(() => JSON.parse(document.getElementById("data").textContent));

test("a layer has its weights' bytes and its FLOPs, and its dispatch has what it fused and its WGSL", async () => {
  editIndex("tiny", (index) => Object.assign(index, { architecture: MARKUP }));
  const page = await openReport("tiny");
  assert.equal(await page.locator("h1").textContent(), MARKUP);
  // It has 3 inputs, which the device pads to 4, 8 outputs and 3×3 taps, on 4×6 pixels.
  const [, , arithmetic] = await cellsOf(page, "features");
  assert.match(arithmetic, new RegExp(`^${((2 * 4 * 8 * 9 * 24) / 1e3).toFixed(1)} kFLOP`));
  const [stage] = (await dataOf(page)).stages;
  const { tensors } = readJson("tiny/unet/manifest.json");
  const sum = (numbers) => numbers.reduce((total, number) => total + number);
  const own = Object.entries(tensors).filter(([name]) => name.startsWith("in."));
  assert.equal(
    stage.dispatches.find(({ layer }) => layer === "features").download,
    sum(own.map(([, { data }]) => data.bytes)),
  );

  await page.getByRole("button", { name: "features" }).click();
  assert.match(await page.locator("#facts").innerText(), /Fused into it\s+features.bias\s+timed\s/);
  const plan = readJson(`tiny/unet/plan-6x4.${stage.variant}.json`);
  const file = join(
    site,
    "tiny",
    plan.pipelines[plan.step.find(({ label }) => label === "features").pipeline],
  );
  assert.equal(await page.locator("#wgsl").textContent(), readFileSync(file, "utf8"));
  assert.equal(await page.locator("rect.chosen").count(), 1);
});

test("a profile adds time, even as PowerShell saves it, and one of anything else is refused", async () => {
  const { stdout } = await diffc("bench", "tiny", "--stage=unet", "--runs=1", "--profile", "--json");
  writeFileSync(join(site, "profile.json"), `\ufeff${stdout.replaceAll("\n", "\r\n")}`, "utf16le");
  const page = await openReport("tiny", "--profile=profile.json");
  const { ms } = JSON.parse(stdout).layers.find(({ name }) => name === "features");
  assert.equal(Number.parseFloat((await cellsOf(page, "features"))[3]), Number(ms.toPrecision(3)));

  await assert.rejects(openReport(frozen("sd1"), "--profile=profile.json"), /a profile of another artifact/);
  await assert.rejects(openReport("tiny", "--profile=tiny/artifact.json"), /--profile --json/);
  await assert.rejects(diffc("inspect", "tiny", "--html=tiny/index.html"), /index\.html/);
});

test("an artifact of format 1 has its stages, layers that unfold, and lifetimes that never share a byte", async () => {
  const page = await openReport(frozen("sd1"));
  await page.getByRole("button", { name: "unet" }).click();
  const rows = page.locator("#layers tbody tr");
  const folded = await rows.count();
  const group = page.locator("#layers button[aria-expanded]", { hasText: "up_blocks" }).first();
  await group.click();
  assert.ok((await rows.count()) > folded);
  await group.click();
  assert.equal(await rows.count(), folded);

  const { stages } = await dataOf(page);
  const summary = JSON.parse((await diffc("inspect", frozen("sd1"), "--json")).stdout);
  for (const [index, { download, dispatches, lifetimes }] of stages.entries()) {
    assert.equal(download, summary.stages[index].download_bytes);
    assert.equal(
      dispatches.reduce((total, { memory }) => total + memory, 0),
      summary.stages[index].weight_bytes,
    );
    assert.ok(lifetimes.length > dispatches.length / 2);
    for (const [place, a] of lifetimes.entries()) {
      const clashes = (b) =>
        a.buffer === b.buffer &&
        a.offset < b.offset + b.bytes &&
        b.offset < a.offset + a.bytes &&
        a.first <= b.last &&
        b.first <= a.last;
      assert.equal(lifetimes.slice(0, place).find(clashes), undefined, JSON.stringify(a));
    }
  }
});

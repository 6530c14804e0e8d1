// What a visitor does on an artifact's page.

import assert from "node:assert/strict";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { PNG } from "pngjs";
import { diffc, launch, readPng, serve, site } from "./support.js";

export const [server, browser] = await Promise.all([serve(), launch()]);
export const MARKUP = "<img src=x onerror=document.title='run'>";
const PHONE = { width: 390, height: 664 };

export const button = (page, name) => page.getByRole("button", { name, exact: true });

/** A page in a fresh profile. `place` is a folder, and perhaps a fragment. */
export async function open(place, options) {
  const page = await browser.newPage({ viewport: PHONE, ...options });
  page.setDefaultTimeout(120_000);
  page.on("pageerror", assert.ifError);
  await page.goto(new URL(place.replace(/^[\w-]+$/, "$&/"), server.url).href);
  await button(page, "Paint").waitFor();
  return page;
}

export async function reload(page) {
  await page.reload();
  await button(page, "Paint").waitFor();
}

export const controls = (page) =>
  page.locator(":is(input, select, textarea):visible").evaluateAll((all) => all.map(({ id }) => id));

export async function fill(page, values) {
  for (const [label, value] of Object.entries(values)) {
    await page.getByLabel(label, { exact: true }).fill(`${value}`);
  }
}

/** Waits for the picture that is being painted, or for its failure, and gives the status. */
export async function ending(page) {
  await page.locator("#paint:not([aria-disabled=true])").waitFor();
  return page.locator("#status").textContent();
}

export async function paint(page) {
  await button(page, "Paint").click();
  assert.match(await ending(page), /^Painted in/, await page.locator("body").innerText());
}

/** Saves the picture that is shown as a file of the site, and gives its pixels. */
export async function saved(page, file = "saved.png") {
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Save").press("Enter")]);
  copyFileSync(await download.path(), join(site, file));
  return readPng(file);
}

export const recordOf = async (file) => JSON.parse((await diffc("inspect", file, "--json")).stdout);

/** What is said to be wrong with a field. */
export async function faultOf(page, label) {
  const field = page.getByLabel(label, { exact: true }).and(page.locator("[aria-invalid=true]"));
  return field.locator("xpath=../*[@role='alert']").textContent();
}

export const isInView = (page, selector) =>
  page.locator(selector).evaluate((element) => {
    const { top, bottom, height } = element.getBoundingClientRect();
    return height > 0 && top >= 0 && bottom <= innerHeight + 1;
  });

/** Writes a picture whose pixels a function gives as RGBA, and gives its path. */
export function writePicture(file, width, height, pixel) {
  const png = new PNG({ width, height });
  for (let at = 0; at < width * height; at++) png.data.set(pixel(at % width, Math.floor(at / width)), 4 * at);
  writeFileSync(join(site, file), PNG.sync.write(png));
  return join(site, file);
}

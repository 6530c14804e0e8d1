// WebGPU in Node, through Dawn: Chromium's own implementation, on a faster adapter that has f16 and subgroups.

import { copyFileSync, cpSync, mkdtempSync } from "node:fs";
import { basename, join } from "node:path";
import { after } from "node:test";
import { pathToFileURL } from "node:url";
import { create, globals } from "webgpu";
import { load } from "../../runtime/web/diffc.js";
import { serve, site } from "./support.js";

if (process.env.DAWN_DRIVER) process.env.VK_DRIVER_FILES = process.env.DAWN_DRIVER;
Object.assign(globalThis, globals);
Object.defineProperty(globalThis, "navigator", { value: { gpu: create([]) } });
globalThis.ImageData = class {
  constructor(data, width, height) {
    Object.assign(this, { data, width, height });
  }
};
// Dawn keeps the process alive for as long as it can be reached.
after(() => delete navigator.gpu);

export const server = await serve();

/** Copies a folder into the site, and gives its new name there. */
export function publish(path) {
  const copy = mkdtempSync(join(site, "copy-"));
  cpSync(path, copy, { recursive: true });
  return basename(copy);
}

/** The exports of the diffc.js in a folder of the site. */
export function ownRuntime(folder) {
  // Node takes a file outside a package for a module only by its extension.
  const copy = join(mkdtempSync(join(site, "runtime-")), "diffc.mjs");
  copyFileSync(join(site, folder, "diffc.js"), copy);
  return import(pathToFileURL(copy));
}

/** Uses the model in a folder of the site. It is loaded by the npm package, unless the options give a `runtime`. */
export async function withModel(folder, { runtime = { load }, ...options }, use) {
  const model = await runtime.load(`${server.url}/${folder}`, options);
  try {
    return await use(model);
  } finally {
    model.dispose();
  }
}

/** Paints with the artifact at a path, and with its own diffc.js. */
export async function paintFolder(path, settings) {
  const folder = publish(path);
  return withModel(folder, { runtime: await ownRuntime(folder) }, (model) => model.generate(settings));
}

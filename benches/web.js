// Times a DDPM in Chromium, in diffc and in onnxruntime-web, in turns. Each turn has a new browser.
// The arguments are the address of the site that web.py has made, and the numbers of rounds and runs.

import { chromium } from "playwright-core";

/** Of the first picture. The peer has no sampler, so it only runs the network this often. */
const STEPS = 2;
const [url, rounds, runs] = process.argv.slice(2);

/**
 * Runs in the page. Gives the milliseconds to the first picture, and of each later step.
 * @param {{ url: string, isPeer: boolean, steps: number, runs: number }} turn
 */
async function measure({ url, isPeer, steps, runs }) {
  const [start, sample] = [performance.now(), new Float32Array(3 * 32 * 32).map((_, at) => Math.sin(at))];
  /** @type {() => Promise<unknown>} */
  let step;
  if (isPeer) {
    const ort = await import(`${url}ort/ort.webgpu.min.mjs`);
    const session = await ort.InferenceSession.create(`${url}model.onnx`, { executionProviders: ["webgpu"] });
    step = () =>
      session.run({
        sample: new ort.Tensor(sample, [1, 3, 32, 32]),
        timestep: new ort.Tensor(Float32Array.of(500), [1]),
      });
    for (let done = 0; done < steps; done++) await step();
  } else {
    const model = await (await import(`${url}diffc/diffc.js`)).load(`${url}diffc/`);
    step = () => model.run("unet", { sample, timestep: 500 });
    await model.generate({ steps });
  }
  const ends = [performance.now()];
  while (ends.length <= runs) ends.push(await step().then(() => performance.now()));
  const { vendor, architecture } = (await navigator.gpu.requestAdapter())?.info ?? {};
  return {
    adapter: `${vendor} ${architecture}`,
    first_ms: ends[0] - start,
    runs_ms: ends.slice(1).map((end, at) => end - ends[at]),
  };
}

for (let round = 0; round < Number(rounds); round++) {
  for (const isPeer of [true, false]) {
    const browser = await chromium.launch({
      executablePath: process.env.CHROMIUM,
      args: ["--enable-unsafe-webgpu"],
    });
    const page = await browser.newPage();
    await page.goto(url);
    const figures = await page.evaluate(measure, { url, isPeer, steps: STEPS, runs: Number(runs) });
    console.log(JSON.stringify({ ...figures, browser: browser.version() }));
    await browser.close();
  }
}

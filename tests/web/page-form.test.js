// The page's form for models that take prompts, pictures and add-ons.

import assert from "node:assert/strict";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";
import {
  assertClose,
  cases,
  compileJob,
  compileSeeded,
  diffc,
  isShard,
  readJson,
  readPng,
  reference,
  site,
} from "./support.js";
import {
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
  writePicture,
} from "./visitor.js";

const stored = (file) => reference(`add-ons/${file}`);
for (const [name, config] of Object.entries(readJson(stored("cases.json")))) {
  writeFileSync(join(site, `${name}.json`), JSON.stringify(config));
}
const adapters = [`--adapter=ink=${stored("ink.safetensors")}`, `--adapter=oil=${stored("oil.safetensors")}`];
await compileJob(
  "sd1",
  "sd",
  "--precision=f32",
  "--size=24x20",
  "--controlnet=edges.json",
  "--controlnet=pose.json",
  ...adapters,
);
const JOB = { Prompt: "a red kite!", Seed: 0, Steps: 4, Guidance: 5 };
const white = writePicture("white.png", 48, 40, () => [255, 255, 255, 255]);

async function choosePicture(page, file, label = "Picture") {
  const input = page.getByLabel(label, { exact: true });
  await input.evaluate((element) => element.closest("details").setAttribute("open", ""));
  await input.setInputFiles(file);
  await page
    .getByText(`${file.split("/").at(-1)}`)
    .first()
    .waitFor();
}

/** Whether each pixel of the mask is set, by rows. */
const maskOf = (page) =>
  page.locator("#mask").evaluate((canvas) => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Array.from({ length: height }, (_, y) =>
      Array.from({ length: width }, (_, x) => data[4 * (y * width + x) + 3] >= 128),
    );
  });
const maskedPixels = async (page) => (await maskOf(page)).flat().filter(Boolean).length;

async function dab(page, options) {
  await page.locator("#mask").click(options);
}

// Compiling the shaders takes most of the time, so these pictures share one page.
test("Stable Diffusion paints diffusers' pictures with every control", async (context) => {
  server.requests.length = 0;
  const page = await open("sd", { viewport: { width: 1280, height: 800 } });
  assert.deepEqual(await controls(page), [
    "prompt",
    "negative",
    "seed",
    "steps",
    "guidance",
    "sampler",
    "size",
  ]);
  await fill(page, JOB);
  await paint(page);
  assertClose(await saved(page), readPng(stored("plain.png")));
  const requests = server.requests.filter((path) => !isShard(path));
  context.diagnostic(`${new Set(requests).size} files besides the shards`);
  assert.ok(requests.length <= 30, requests.join("\n"));

  await context.test("styles, which say what they add to the download", async () => {
    await page.getByText("The model is cached").waitFor();
    await page.getByText("Styles").click();
    await fill(page, { ink: 1.5, oil: -0.75 });
    await page.getByText("The next picture downloads").waitFor();
    await paint(page);
    assertClose(await saved(page), readPng(stored("mix.png")));
    await fill(page, { ink: 0, oil: 0 });
  });

  await context.test("hints, whose record lets the command paint the picture again", async () => {
    for (const [index, name] of ["edges", "pose"].entries()) {
      copyFileSync(stored(`${name}.png`), join(site, `${name}.png`));
      await choosePicture(page, stored(`${name}.png`), `Hint ${index + 1}`);
    }
    const sliders = { "hint1.scale": 0.8, "hint1.end": 0.5, "hint2.start": 0.25, "hint2.end": 0.8 };
    for (const [id, value] of Object.entries(sliders)) await page.locator(`[id="${id}"]`).fill(`${value}`);
    await paint(page);
    assertClose(await saved(page), readPng(stored("steered.png")));
    await diffc("generate", "sd", "--like=saved.png", "-o", "again.png");
    assertClose(readPng("again.png"), readPng(stored("steered.png")));
    assert.deepEqual(await recordOf("saved.png"), await recordOf("again.png"));
    assert.match(
      await (await open(page.url())).locator("#notice").textContent(),
      /pictures, which a link cannot hold/,
    );
  });

  await context.test("a second pass", async () => {
    await page.getByText("Enlarge in a second pass").click();
    await page.getByLabel("Enlarge to").selectOption("24x20");
    await fill(page, { "How much it repaints": 0.75 });
    await paint(page);
    assertClose(await saved(page), readPng(stored("hires.png")));
    await page.getByLabel("Enlarge to").selectOption("");
    for (let count = 0; count < 2; count++) await button(page, "Remove the picture").first().click();
  });

  await context.test(
    "a hint outlasts its file, and one that was made opaque is not passed off as the file",
    async () => {
      const plainAddress = page.url();
      await paint(page);
      await choosePicture(
        page,
        writePicture("sketch.png", 16, 16, (x) => [255, 255, 255, 16 * x]),
        "Hint 1",
      );
      writePicture("sketch.png", 20, 20, () => [0, 0, 0, 255]);
      await fill(page, { Prompt: "(a kite:1.2)" });
      await paint(page);
      assert.match(await ending(page), /s a step\. The prompt looks weighted, but is read as plain text\.$/);
      await saved(page);
      await assert.rejects(diffc("generate", "sd", "--like=saved.png", "-o", "again.png"), /give --control/);

      // Back returns to the picture without the hint, and Forward brings the hint back.
      await page.goBack();
      await page.getByText("In use: sketch.png").waitFor({ state: "detached" });
      assert.ok(page.url().startsWith(plainAddress));
      assertClose(await saved(page), readPng(stored("plain.png")));
      await page.goForward();
      await page.getByText("In use: sketch.png").waitFor();
      await page.goBack();
      await page.getByText("In use: sketch.png").waitFor({ state: "detached" });
    },
  );

  await context.test("a transparent picture is painted as it is shown, with its result in view", async () => {
    const pixel = (x, y) => (x < 8 ? [200, 10 * y, 40, 255] : [0, 0, 0, 0]);
    await choosePicture(page, writePicture("holed.png", 16, 16, pixel));
    assert.equal(await maskedPixels(page), 8 * 16);
    await button(page, "Clear the mask").click();
    await paint(page);
    assert.ok((await isInView(page, "#picture")) && (await isInView(page, "#status")));
    writePicture("shown.png", 16, 16, (x, y) => (x < 8 ? pixel(x, y) : [255, 255, 255, 255]));
    const flags = ["--prompt", JOB.Prompt, "--steps=4", "--guidance=5", "--image=shown.png"];
    await diffc("generate", "sd", ...flags, "-o", "native.png");
    assertClose(await saved(page), readPng("native.png"));

    await button(page, "Undo").click();
    await paint(page);
    writePicture("mask.png", 16, 16, (x) => (x < 8 ? [0, 0, 0, 255] : [255, 255, 255, 255]));
    await diffc("generate", "sd", ...flags, "--mask=mask.png", "-o", "native.png");
    assertClose(await saved(page), readPng("native.png"));
    await assert.rejects(
      diffc("generate", "sd", "--like=saved.png", "-o", "again.png"),
      /give --image the file/,
    );
  });

  await context.test(
    "a prompt stays text, and Reuse brings back the picture and its mask after a reload",
    async () => {
      const prompt = `${MARKUP}\nNegative prompt: & #é`;
      await fill(page, { Prompt: prompt, "What to avoid": "fog" });
      await paint(page);
      await saved(page);
      const record = await recordOf("saved.png");
      assert.deepEqual([record.prompt, record.negative], [prompt, "fog"]);
      await reload(page);
      assert.equal(await page.getByLabel("Prompt").first().inputValue(), prompt);
      assert.equal(await page.locator("#caption strong").textContent(), prompt);
      await button(page, "Reuse").click();
      await page.getByText("holed.png, with a mask").waitFor();
      assert.equal(await page.title(), "Paint a picture");
    },
  );
});

test("the mask outlasts another size and a bad file, and has an eraser and an undo", async () => {
  const page = await open("sd");
  await choosePicture(page, white);
  await fill(page, { Brush: 0.3 });
  await dab(page);
  await page.getByLabel("Size").selectOption("24x20");
  const mask = await maskOf(page);
  assert.deepEqual([mask[10][12], mask[0][0], mask[0].length], [true, false, 24]);

  writeFileSync(join(site, "fake.png"), "text");
  await choosePicture(page, join(site, "fake.png"));
  assert.match(await faultOf(page, "Picture"), /^fake\.png cannot be read as a picture/);
  assert.deepEqual(await maskOf(page), mask);

  await button(page, "Eraser").click();
  await dab(page);
  assert.equal(await maskedPixels(page), 0);
  await button(page, "Undo").click();
  assert.deepEqual(await maskOf(page), mask);

  await choosePicture(page, stored("plain.png"));
  assert.equal(await page.locator("[role=alert]:visible").count(), 0);
  assert.doesNotMatch(await page.getByLabel("Picture", { exact: true }).getAttribute("accept"), /svg|\*/);
});

test("the memory that it foretells follows the size", async () => {
  await compileJob("sd1", "sizes", "--size=256x256");
  const page = await open("sizes");
  const megabytes = async () =>
    Number(/about (\d+) MB/.exec(await page.locator("#download").textContent())[1]);
  const small = await megabytes();
  await page.getByLabel("Size").selectOption("256x256");
  await page.getByText(`about ${small} MB`).waitFor({ state: "detached" });
  const { stages } = JSON.parse((await diffc("inspect", "sizes", "--size=256x256", "--json")).stdout);
  const painting = stages.filter(({ name }) => name !== "vae_encoder");
  const ratio = (1e6 * (await megabytes())) / painting.reduce((sum, stage) => sum + stage.memory_bytes, 0);
  assert.ok(ratio > 0.7 && ratio < 1.3, `${ratio}`);
});

test("a strength that was set stays, and shows as a number", async () => {
  const page = await open("sd");
  await choosePicture(page, white);
  const figure = () => page.locator(".field", { hasText: "Strength" }).locator("span").textContent();
  const figures = [];
  for (const act of [() => dab(page), () => button(page, "Clear the mask").click()])
    figures.push(await act().then(figure));
  await fill(page, { Strength: 0.3 });
  for (const act of [() => dab(page), () => button(page, "Clear the mask").click()])
    figures.push(await act().then(figure));
  assert.deepEqual(figures, ["1", "0.8", "0.3", "0.3"]);
});

test("a stroke shows on white, Space with the arrows draws one, and a right click does not", async () => {
  const page = await open("sd", { viewport: { width: 320, height: 568 } });
  await choosePicture(page, white);
  await dab(page, { button: "right" });
  assert.equal(await maskedPixels(page), 0);
  await page.locator("#mask").focus();
  await page.keyboard.down(" ");
  for (let count = 0; count < 10; count++) await page.keyboard.press("ArrowRight");
  await page.keyboard.up(" ");
  await page.keyboard.press("Tab");
  assert.ok((await maskOf(page))[8].slice(8, 14).every(Boolean));

  await page.mouse.move(0, 0);
  await page.locator(".stack").screenshot({ path: join(site, "stroke.png") });
  const { data, width, height } = readPng("stroke.png");
  assert.ok(data[4 * (Math.floor(height / 2) * width + Math.floor(0.7 * width)) + 1] < 160);
  await page.evaluate(() => {
    for (const group of document.querySelectorAll("details")) group.open = true;
  });
  const right = await page
    .locator("main *")
    .evaluateAll((all) => Math.max(...all.map((part) => part.getBoundingClientRect().right)));
  assert.ok(right <= 320 - 8, `${right}`);
});

test("the form shows what has an effect, and refuses nonsense in its own words", async () => {
  const page = await open("sd");
  await choosePicture(page, white);
  await page.getByText("Start from a picture").click();
  assert.ok(await page.getByText("In use: white.png").isVisible());
  await fill(page, { "What to avoid": "fog", Guidance: 1 });
  assert.ok(await page.getByLabel("What to avoid").isDisabled());
  assert.ok(await page.getByText("only at a guidance above 1").isVisible());

  const refusal = async (label, values) => {
    await fill(page, { ...JOB, "What to avoid": "" });
    await fill(page, values);
    await button(page, "Paint").click();
    await ending(page);
    assert.ok(await isInView(page, "[aria-invalid=true]"), label);
    return faultOf(page, label);
  };
  for (const Guidance of [-5, 1e30])
    assert.equal(await refusal("Guidance", { Guidance }), "Give a number from 0 to 50.");
  assert.match(await refusal("Strength", { Steps: 1 }), /^At this strength no step would run/);
  for (const label of ["Prompt", "What to avoid"]) {
    assert.match(
      await refusal(label, { [label]: "a ".repeat(450) }),
      /model can read\. Shorten it by about 50%\.$/,
    );
  }
  await button(page, "Remove the picture").click();
  await page.getByLabel("Sampler").selectOption("ddim");
  assert.match(await refusal("Steps", { Steps: 1000 }), /^The sampler ddim cannot take so many steps/);
});

test("a distilled transformer has a prompt, no guidance and a reference", async () => {
  const { model, jobs } = readJson(reference("klein/cases.json"));
  const flags = ["--tokenizer", reference("klein/tokenizer.json"), "--precision=f32", "--max-references=1"];
  await compileSeeded("klein", model, ...flags, "--size=24x16", "--size=72x64");
  const page = await open("klein");
  assert.deepEqual(await controls(page), ["prompt", "seed", "steps", "size"]);
  const { prompt, seed = 0, steps, size = "72x64", references } = jobs.reference;
  await fill(page, { Prompt: prompt, Seed: seed, Steps: steps });
  await page.getByLabel("Size").selectOption(size);
  await choosePicture(page, reference(`klein/${references[0]}`), "Reference 1");
  await paint(page);
  assertClose(await saved(page), readPng(reference("klein/reference.png")));
});

test("an autoencoder and an upscaler take only a picture", async () => {
  await compileSeeded("vae", { vae: cases.autoencoders["vae-like-sd"] }, "--precision=f32", "--size=32x32");
  await diffc(
    "compile",
    "compact.json",
    "--random-weights",
    cases.seed,
    "--precision=f32",
    "--size=16x12",
    "-o",
    "upscaler",
  );
  for (const [folder, given, expected] of [
    ["vae", reference("real-ddpm-ddim.png"), reference("vae-like-sd-round-trip.png")],
    ["upscaler", stored("strip.png"), stored("compact.png")],
  ]) {
    const page = await open(folder);
    await button(page, "Paint").click();
    assert.equal(await faultOf(page, "Picture"), "Choose a picture first.");
    await choosePicture(page, given);
    assert.deepEqual(await controls(page), ["image"]);
    await paint(page);
    assertClose(await saved(page), readPng(expected));
  }
});

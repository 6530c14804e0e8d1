// Devices that are slow to answer, that fail, or that are an app's. All on Dawn, with the artifact's own diffc.js.

import assert from "node:assert/strict";
import { join } from "node:path";
import test from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ownRuntime, publish, server, withModel } from "./dawn.js";
import { countCalls, poseAsGpu, replaceMethod, replaceWaits, watchMemory } from "./stand-ins.js";
import {
  assertClose,
  cases,
  compileSeeded,
  compileTiny,
  diffc,
  editVariants,
  isShard,
  readJson,
  readPng,
  reference,
  site,
} from "./support.js";

const unet = { ...cases.unets["one-level"], _class_name: "UNet2DModel" };
await compileSeeded("ddpm", { unet, scheduler: cases.schedulers.defaults }, "--precision=f32", "--size=7x5");
const settings = { sampler: "ddim", steps: cases.steps, seed: 3 };
const expected = readPng(reference("defaults-ddim.png"));

await compileTiny("tiny");
await diffc("generate", "tiny", "--steps=3", "-o", "tiny.png");
const tinySettings = { steps: 3 };
const tinyExpected = readPng("tiny.png");
const runtime = await ownRuntime("tiny");

/** The devices that are opened during a test. */
function watchDevices(context) {
  const devices = [];
  replaceMethod(context, GPUAdapter, "requestDevice", async (request, descriptor) => {
    devices.push(await request(descriptor));
    return devices.at(-1);
  });
  return devices;
}

async function openDevice(context) {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  context.after(() => device.destroy());
  return device;
}

test("where each wait takes 100 ms, as in Firefox, a step without a preview costs at most one", async (context) => {
  let waits = 0;
  replaceWaits(context, (ended) => {
    waits++;
    return Promise.all([ended, sleep(100)]);
  });
  await withModel("ddpm", { runtime, variant: "hardware" }, async (model) => {
    const waitsOf = async (steps) => {
      waits = 0;
      await model.generate({ steps });
      return waits;
    };
    // The longer picture comes first, while the runtime knows least of the device's speed.
    const [ofMany, ofOne] = [await waitsOf(21), await waitsOf(1)];
    context.diagnostic(`${ofMany} waits for 21 steps, and ${ofOne} for one`);
    assert.ok(ofMany - ofOne <= 20 && ofOne <= 4, `${ofMany} and ${ofOne}`);
    assertClose(await model.generate(settings), expected);
  });
});

test("a cancel ends a call while the GPU is silent, and little work has been queued", async (context) => {
  await withModel("ddpm", { runtime, variant: "hardware" }, async (model) => {
    const cancel = new AbortController();
    let endSilence;
    const silence = new Promise((resolve) => {
      endSilence = resolve;
    });
    const dispatches = countCalls(context, GPUComputePassEncoder, "dispatchWorkgroups");
    replaceWaits(context, (ended) => {
      if (!dispatches.count || cancel.signal.aborted) return ended;
      // The runtime gets as far as it can without an answer. Only then does the cancel come.
      const earlier = dispatches.count;
      sleep(200).then(() => dispatches.count === earlier && cancel.abort());
      return silence.then(() => ended);
    });
    await assert.rejects(model.generate({ steps: 1000, signal: cancel.signal }), { name: "AbortError" });
    const queued = dispatches.count;
    endSilence();

    assertClose(await model.generate(settings), expected);
    const stepsQueued = (queued / (dispatches.count - queued)) * settings.steps;
    context.diagnostic(`${Math.round(stepsQueued)} of 1000 steps were queued`);
    assert.ok(stepsQueued < 500, `${stepsQueued}`);
  });
});

test("whichever submission is dropped, the call fails and the next one paints", async (context) => {
  let submissions = 0;
  let dropped = 0;
  replaceMethod(
    context,
    GPUQueue,
    "submit",
    (submit, buffers) => ++submissions === dropped || submit(buffers),
  );
  await withModel("tiny", { runtime }, (model) => model.generate(tinySettings));
  // There is one for the upload, each step and the read, at the least.
  const total = submissions;
  assert.ok(total >= 5, `${total}`);

  for (dropped = 1; dropped <= total; dropped++) {
    submissions = 0;
    await withModel("tiny", { runtime }, async (model) => {
      await assert.rejects(model.generate(tinySettings), {
        code: "device-lost",
        message: /did not run all its work/,
      });
      assertClose(await model.generate(tinySettings), tinyExpected);
    });
  }
});

test("during whichever wait the device is lost, the next call paints in shorter submissions", async (context) => {
  const devices = watchDevices(context);
  const submissions = countCalls(context, GPUQueue, "submit");
  const counts = [];
  let untilLoss = 0;
  replaceWaits(context, (ended) => {
    if (--untilLoss === 0) devices.at(-1).destroy();
    return ended;
  });
  await withModel("tiny", { runtime, stages: [] }, async (model) => {
    // The upload waits once, two waits are timed, and the first preview is read.
    for (const wait of [1, 2, 3, 4]) {
      await model.unload("unet");
      untilLoss = wait;
      const onStep = () => assert.fail("a preview came from a lost device");
      await assert.rejects(model.generate({ ...tinySettings, onStep }), { code: "device-lost" });
      submissions.count = 0;
      assertClose(await model.generate(tinySettings), tinyExpected);
      assert.equal(devices.length, wait + 1);
      counts.push(submissions.count);
    }
  });
  assert.ok(counts[3] > counts[0], `${counts}`);
});

test("a driver that refuses a shader gets another variant's, with no second download", async (context) => {
  poseAsGpu(context);
  const folder = publish(join(site, "tiny"));
  let accepted;
  editVariants(folder, (variants) => {
    // A trial might choose the plain variant, and leave nothing to refuse.
    for (const variant of variants) delete variant.trial;
    accepted = readJson(`tiny/${variants.find(({ name }) => name === "hardware").plan}`).pipelines;
  });
  let refusals = 0;
  replaceMethod(context, GPUDevice, "createComputePipelineAsync", async (create, descriptor) => {
    if (accepted.includes(descriptor.label)) return create(descriptor);
    refusals++;
    throw new Error("the driver gave up");
  });
  server.requests.length = 0;
  assertClose(await withModel(folder, { runtime }, (model) => model.generate(tinySettings)), tinyExpected);
  assert.ok(refusals > 0);
  assert.equal(server.requests.filter(isShard).length, 1);

  accepted = [];
  await assert.rejects(withModel(folder, { runtime }, assert.fail), {
    code: "unsupported-device",
    stage: "unet",
    message: /could not compile .*the driver gave up/,
  });
});

test("a model paints into a texture of an app's device, and leaves that device open and empty", async (context) => {
  const device = await openDevice(context);
  const devices = watchDevices(context);
  const memory = watchMemory(context);
  const texture = await withModel("ddpm", { runtime, device }, (model) => model.generateTexture(settings));
  assert.deepEqual([devices.length, memory.live, texture.format], [0, 0, "rgba8unorm"]);

  const { width, height } = texture;
  const bytesPerRow = 256;
  const buffer = device.createBuffer({
    size: bytesPerRow * height,
    usage: GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ,
  });
  const encoder = device.createCommandEncoder();
  encoder.copyTextureToBuffer({ texture }, { buffer, bytesPerRow }, [width, height]);
  device.queue.submit([encoder.finish()]);
  await buffer.mapAsync(GPUMapMode.READ);
  const data = new Uint8Array(buffer.getMappedRange()).filter((_, at) => at % bytesPerRow < 4 * width);
  assertClose({ width, height, data }, expected);

  await withModel("tiny", { runtime, stages: [] }, (model) =>
    assert.rejects(model.generateTexture(), { code: "request", setting: "device" }),
  );
});

test("an app's own errors do not stop a model, and the loss of its device does", async (context) => {
  const device = await openDevice(context);
  device.addEventListener("uncapturederror", (event) => event.preventDefault());
  await withModel("tiny", { runtime, device }, async (model) => {
    const onStep = () => device.createBuffer({ size: 4, usage: 0 });
    assertClose(await model.generate({ ...tinySettings, onStep }), tinyExpected);
    device.destroy();
    for (const _ of ["first", "next"])
      await assert.rejects(model.generate(tinySettings), { code: "device-lost" });
  });
});

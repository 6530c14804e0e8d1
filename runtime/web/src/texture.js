// Hands a picture to an app that draws with WebGPU itself.

import { refuse } from "./errors.js";

/** @param {GPUDevice | undefined} device @param {() => Promise<ImageData>} paint */
export async function paintTexture(device, paint) {
  if (!device) refuse("A texture needs your own device. Give it to load.", { setting: "device" });
  const { data, width, height } = await paint();
  const { COPY_SRC, COPY_DST, TEXTURE_BINDING, RENDER_ATTACHMENT } = GPUTextureUsage;
  const usage = COPY_SRC | COPY_DST | TEXTURE_BINDING | RENDER_ATTACHMENT;
  const texture = device.createTexture({ size: [width, height], format: "rgba8unorm", usage });
  device.queue.writeTexture({ texture }, data, { bytesPerRow: 4 * width }, [width, height]);
  return texture;
}

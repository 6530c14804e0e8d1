// A program written against the first JavaScript interface. It is never changed.

import { DiffcError, type ErrorCode, type Model, load } from "diffc";

export async function paint(signal: AbortSignal, image: ImageBitmap): Promise<ImageData | ErrorCode> {
  try {
    const model: Model = await load(new URL("./model/", location.href), {
      signal,
      stages: ["unet"],
      cache: false,
      variant: "hardware",
      onProgress: ({ loaded, total }) => console.log(loaded / total),
    });
    const { architecture, adapter, stages, sizes, samplers, steps, guidance, edits, needsMask } = model.info;
    console.log(architecture, adapter, stages.unet, edits, needsMask);
    const outputs = await model.run("unet", { sample: { data: new Float32Array(4), shape: [1, 1, 2, 2] }, timestep: 1 });
    console.log(outputs.out_sample[0]);
    await model.unload("unet");
    const picture = await model.generate({
      prompt: "a kite",
      negative: "",
      seed: 7n,
      steps,
      guidance,
      sampler: samplers[0],
      size: sizes[0],
      image,
      mask: image,
      strength: 0.5,
      signal,
      onStep: ({ step, steps, preview }) => console.log(step / steps, preview.width),
    });
    model.dispose();
    return picture;
  } catch (error) {
    if (error instanceof DiffcError) return error.code;
    throw error;
  }
}

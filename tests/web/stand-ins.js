// Ways to watch Dawn, and to make it behave as other devices and browsers do. Each lasts until its test ends.

/** Replaces a method of a class. The stand-in is given the original, bound to its object, and then the arguments. */
export function replaceMethod(context, { prototype }, name, standIn) {
  const original = prototype[name];
  prototype[name] = function (...values) {
    return standIn.call(this, original.bind(this), ...values);
  };
  context.after(() => Object.assign(prototype, { [name]: original }));
}

/** Replaces both ways to wait for the GPU. The stand-in is given the real wait's promise. */
export function replaceWaits(context, standIn) {
  replaceMethod(context, GPUQueue, "onSubmittedWorkDone", (wait) => standIn(wait()));
  replaceMethod(context, GPUBuffer, "mapAsync", (map, ...range) => standIn(map(...range)));
}

/** Counts the calls of a method. */
export function countCalls(context, kind, name) {
  const calls = { count: 0 };
  replaceMethod(context, kind, name, (original, ...values) => {
    calls.count++;
    return original(...values);
  });
  return calls;
}

/** Follows the bytes of the buffers that have been made and not destroyed, and the most that there have been. */
export function watchMemory(context) {
  const memory = { live: 0, peak: 0 };
  const buffers = new Set();
  replaceMethod(context, GPUDevice, "createBuffer", (create, descriptor) => {
    const buffer = create(descriptor);
    buffers.add(buffer);
    memory.live += descriptor.size;
    memory.peak = Math.max(memory.peak, memory.live);
    return buffer;
  });
  replaceMethod(context, GPUBuffer, "destroy", function (destroy) {
    if (buffers.delete(this)) memory.live -= this.size;
    destroy();
  });
  return memory;
}

/** Gives the navigator some fields of a browser's. */
export function poseAsBrowser(context, fields) {
  Object.assign(navigator, fields);
  context.after(() => {
    for (const name of Object.keys(fields)) delete navigator[name];
  });
}

/** Makes the runtime take the adapter for a GPU. */
export function poseAsGpu(context) {
  const { gpu } = navigator;
  const requestAdapter = async () => {
    const adapter = await gpu.requestAdapter();
    const { limits, features } = adapter;
    const requestDevice = (options) => adapter.requestDevice(options);
    return { limits, features, requestDevice, info: { description: "a GPU" } };
  };
  navigator.gpu = { requestAdapter, wgslLanguageFeatures: gpu.wgslLanguageFeatures };
  context.after(() => Object.assign(navigator, { gpu }));
}

// Notices a server that has fallen silent. The runtime waits longer than a visitor would, and says nothing meanwhile.

/** @import { Fetch } from "../diffc.js" */

/**
 * A `fetch` for the runtime. While some request is open and no byte comes for any, it reports each second.
 * @param {(seconds: number) => void} onSilence @returns {Fetch}
 */
export function watchedFetch(onSilence) {
  let open = 0;
  /** @type {ReturnType<typeof setInterval> | undefined} */
  let timer;
  const restart = () => {
    clearInterval(timer);
    let seconds = 0;
    if (open) timer = setInterval(() => onSilence(++seconds), 1000);
  };
  return async (url, init) => {
    init.signal?.throwIfAborted();
    open++;
    restart();
    // The runtime aborts every request once it has no more use for it.
    init.signal?.addEventListener("abort", () => {
      open--;
      restart();
    });
    const response = await fetch(url, init);
    const watch = new TransformStream({
      transform(chunk, controller) {
        restart();
        controller.enqueue(chunk);
      },
    });
    return response.body ? new Response(response.body.pipeThrough(watch), response) : response;
  };
}

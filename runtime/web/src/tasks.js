// Waiting that can be cancelled.

/**
 * What a promise gives, unless the signal comes first.
 * @template T @param {Promise<T>} promise @param {AbortSignal} signal @returns {Promise<T>}
 */
export function until(promise, signal) {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    signal.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
    if (signal.aborted) abort();
  });
}

/** @param {number} milliseconds @returns {Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Runs tasks side by side. The first failure stops the others, and is thrown once all have ended.
 * @param {AbortSignal} outer @param {((signal: AbortSignal) => Promise<unknown>)[]} tasks
 */
export async function together(outer, tasks) {
  const failure = new AbortController();
  const signal = AbortSignal.any([outer, failure.signal]);
  await Promise.all(tasks.map((task) => task(signal).catch((error) => failure.abort(error))));
  signal.throwIfAborted();
}

/**
 * Works through items, a few at a time.
 * @template T @param {T[]} items @param {number} width @param {AbortSignal} signal
 * @param {(item: T, index: number, signal: AbortSignal) => Promise<unknown>} work
 */
export function inPool(items, width, signal, work) {
  const queue = items.entries();
  /** @param {AbortSignal} signal */
  const worker = async (signal) => {
    for (const [index, item] of queue) {
      signal.throwIfAborted();
      await work(item, index, signal);
    }
  };
  return together(signal, Array(width).fill(worker));
}

/** Lets the page draw and take input. A timer would do, but a tab in the background holds those for a second. */
export function breathe() {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(0);
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
  });
}

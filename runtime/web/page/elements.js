/**
 * One of the page's elements.
 * @template {HTMLElement} T @param {string} id @param {new () => T} kind
 */
export function element(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof kind) return found;
  throw new Error(`The page has no #${id}.`);
}

/** @param {HTMLCanvasElement | OffscreenCanvas} canvas */
export const drawing = (canvas) =>
  /** @type {CanvasRenderingContext2D} */ (/** @type {HTMLCanvasElement} */ (canvas).getContext("2d"));

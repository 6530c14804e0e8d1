// Where a picture is shown as it forms, with the progress and any problem beneath it.

/** @import { Size } from "../diffc.js" */
import { DiffcError } from "../diffc.js";
import { drawing, element, make } from "./elements.js";
import { explainFailure } from "./words.js";

const easel = element("picture", HTMLCanvasElement);
const statusLine = element("status", HTMLElement);
const progressBar = element("progress", HTMLProgressElement);
const problemBox = element("problem", HTMLElement);

/** A picture of fewer pixels than this on a side is shown without smoothing. */
const TINY_SIDE = 128;

/** A preview is stretched to the picture's size. @param {Size} size @param {ImageData | ImageBitmap} [pixels] @param {string} [label] */
export function showPicture({ width, height }, pixels, label = "No picture yet") {
  Object.assign(easel, { width, height, ariaLabel: label }).classList.toggle("tiny", width < TINY_SIDE);
  if (pixels instanceof ImageData) {
    const source = new OffscreenCanvas(pixels.width, pixels.height);
    drawing(source).putImageData(pixels, 0, 0);
    drawing(easel).drawImage(source, 0, 0, width, height);
  } else if (pixels) {
    drawing(easel).drawImage(pixels, 0, 0);
  }
}

/** Says how things stand, while nothing is being painted. @param {string} text */
export function report(text) {
  statusLine.textContent = text;
  progressBar.hidden = true;
}

/** @param {string} text @param {number} [share] Unknown if it is not given. */
export function reportProgress(text, share) {
  if (statusLine.textContent !== text) statusLine.textContent = text;
  progressBar.hidden = false;
  if (share === undefined) progressBar.removeAttribute("value");
  else progressBar.value = share;
}

/** @param {unknown} error @param {string} retry How the visitor can try again. */
export function showProblem(error, retry) {
  const message = error instanceof Error ? error.message : String(error);
  const words = explainFailure(error, retry);
  const details = make("details", {}, make("summary", {}, "Details"), message);
  problemBox.replaceChildren(...(words ? [words, details] : [message]));
  problemBox.dataset.code = error instanceof DiffcError ? error.code : "";
  problemBox.hidden = false;
  problemBox.scrollIntoView({ block: "nearest" });
}

export function hideProblem() {
  problemBox.replaceChildren();
  problemBox.hidden = true;
}

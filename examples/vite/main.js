// The page. The model lives in a Worker, so the page stays responsive while that hashes shards and compiles shaders.

/** @import { Answer, Request } from "./worker.js" */

const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
const form = document.forms[0];
const status = /** @type {HTMLElement} */ (document.querySelector("[role=status]"));
const canvas = /** @type {HTMLCanvasElement} */ (document.querySelector("canvas"));

/** @param {Request} request */
const send = (request) => worker.postMessage(request);

form.onsubmit = (event) => {
  event.preventDefault();
  const fields = new FormData(form);
  // A Worker takes a relative address from its own script, so the page resolves this one.
  const model = new URL("model/", location.href).href;
  send({ model, settings: { prompt: `${fields.get("prompt")}`, seed: Number(fields.get("seed")) } });
};
document.getElementById("cancel")?.addEventListener("click", () => send("cancel"));

/** @param {MessageEvent<Answer>} event */
worker.onmessage = ({ data: { text, picture } }) => {
  status.textContent = text;
  if (!picture) return;
  canvas.width = picture.width;
  canvas.height = picture.height;
  canvas.getContext("2d")?.putImageData(picture, 0, 0);
};

// The settings in the page's address. They follow a `#`, which browsers do not send to the server.

/** @import { Values } from "./form.js" */

/** It stands in an address for the pictures that the visitor gave, which cannot be put there. */
const HAD_PICTURES = "from";
/** The hash of the artifact that painted a picture. A site may be compiled again with other weights. */
const MODEL = "model";

/** @param {Values} values @param {boolean} hadPictures @param {string} [model] */
export function addressOf(values, hadPictures, model) {
  const fragment = new URLSearchParams(values);
  if (hadPictures) fragment.set(HAD_PICTURES, "pictures");
  if (model) fragment.set(MODEL, model);
  return Object.assign(new URL(location.href), { hash: `${fragment}` }).href;
}

export function readAddress() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  // A key without a value, as in `#about`, is an anchor and no setting.
  const entries = location.hash.includes("=") ? fragment : [];
  const { [HAD_PICTURES]: pictures, [MODEL]: model, ...values } = Object.fromEntries(entries);
  return { values, hadPictures: pictures !== undefined, model };
}

/** The address of a painted picture keeps its entry in the browser's history, so Back returns to it. @param {string} address @param {boolean} isPainted */
export function writeAddress(address, isPainted) {
  const wasPainted = history.state?.isPainted;
  if (address !== location.href && wasPainted) history.pushState({ isPainted }, "", address);
  else history.replaceState({ isPainted: isPainted || wasPainted }, "", address);
}

// The settings in the page's address. They follow a `#`, which browsers do not send to the server.

/** @import { Values } from "./form.js" */

/** It stands in an address for the pictures that the visitor gave, which cannot be put there. */
const HAD_PICTURES = "from";

/** @param {Values} values @param {boolean} hadPictures */
export function addressOf(values, hadPictures) {
  const fragment = new URLSearchParams(values);
  if (hadPictures) fragment.set(HAD_PICTURES, "pictures");
  return Object.assign(new URL(location.href), { hash: `${fragment}` }).href;
}

export function readAddress() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const hadPictures = fragment.has(HAD_PICTURES);
  fragment.delete(HAD_PICTURES);
  return { values: Object.fromEntries(fragment), hadPictures };
}

/** The address of a painted picture keeps its entry in the browser's history, so Back returns to it. @param {string} address @param {boolean} isPainted */
export function writeAddress(address, isPainted) {
  const wasPainted = history.state?.isPainted;
  if (address !== location.href && wasPainted) history.pushState({ isPainted }, "", address);
  else history.replaceState({ isPainted: isPainted || wasPainted }, "", address);
}

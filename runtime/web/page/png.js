// Encodes a picture as a PNG that holds some text, which a canvas cannot do by itself.

import { drawing } from "./elements.js";

/** The signature and the chunk IHDR, which must come first. */
const PNG_HEADER_BYTES = 33;

/** @param {Uint8Array} bytes */
function crc32(bytes) {
  let remainder = ~0;
  for (const byte of bytes) {
    remainder ^= byte;
    for (let bit = 0; bit < 8; bit++) remainder = (remainder >>> 1) ^ (remainder & 1 ? 0xedb88320 : 0);
  }
  return ~remainder;
}

/** A chunk iTXt, with no compression, language or translated keyword. @param {string} keyword @param {string} text */
function textChunk(keyword, text) {
  const named = new TextEncoder().encode(`iTXt${keyword}\0\0\0\0\0${text}`);
  const chunk = new Uint8Array(named.length + 8);
  chunk.set(named, 4);
  const numbers = new DataView(chunk.buffer);
  numbers.setUint32(0, named.length - 4);
  numbers.setInt32(named.length + 4, crc32(named));
  return chunk;
}

/** @param {ImageData} pixels @param {Record<string, string>} texts By their keywords. */
export async function encodePng(pixels, texts) {
  const canvas = new OffscreenCanvas(pixels.width, pixels.height);
  drawing(canvas).putImageData(pixels, 0, 0);
  const plain = await canvas.convertToBlob();
  const chunks = Object.entries(texts).map(([keyword, text]) => textChunk(keyword, text));
  const parts = [plain.slice(0, PNG_HEADER_BYTES), ...chunks, plain.slice(PNG_HEADER_BYTES)];
  return new Blob(parts, { type: "image/png" });
}

// Fetches files, and fetches again what comes back wrong.

import { DiffcError } from "./errors.js";
import { sleep, until } from "./tasks.js";

const ATTEMPTS = 3;
const RETRY_MS = 300;
/** A server that sends nothing for this long has failed. */
const STALL_MS = 30_000;
const CACHE_NAME = "diffc-shards";

/**
 * @template T @param {URL} url @param {RequestCache} cache @param {AbortSignal} signal
 * @param {(response: Response) => Promise<T>} read Throws if the file is wrong.
 */
export async function download(url, cache, signal, read) {
  for (let attempt = 1; ; attempt++) {
    const ended = new AbortController();
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let timer;
    const onActivity = () => {
      clearTimeout(timer);
      timer = setTimeout(() => ended.abort(new Error("the server stopped answering")), STALL_MS);
    };
    try {
      onActivity();
      const response = await fetch(url, {
        cache: attempt > 1 ? "reload" : cache,
        signal: AbortSignal.any([signal, ended.signal]),
      });
      if (!response.ok) throw new Error(`the server answered ${response.status}`);
      const watch = new TransformStream({
        transform(chunk, stream) {
          onActivity();
          stream.enqueue(chunk);
        },
      });
      return await read(new Response(response.body?.pipeThrough(watch)));
    } catch (error) {
      signal.throwIfAborted();
      if (attempt === ATTEMPTS) {
        const cause = error instanceof Error ? error.message : error;
        throw new DiffcError(
          error instanceof DiffcError ? error.code : error instanceof SyntaxError ? "damaged" : "download",
          `${url} could not be loaded: ${cause}.`,
        );
      }
    } finally {
      clearTimeout(timer);
      ended.abort();
    }
    await until(sleep(RETRY_MS * attempt), signal);
  }
}

/** The SHA-256 in hexadecimal. @param {Uint8Array<ArrayBuffer>} data */
export async function hashOf(data) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", data));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** It is never fetched. It names the contents, so every artifact of an origin shares them. @param {string} name */
export const cacheKey = (name) => `https://diffc.invalid/${encodeURIComponent(name)}`;

/**
 * What some work on the cache gives, or undefined if the cache is not to be used, is absent or fails.
 * @template T @param {boolean} isCached @param {AbortSignal} signal @param {(cache: Cache) => Promise<T>} use
 */
export function inCache(isCached, signal, use) {
  const attempt = async () => (isCached ? use(await caches.open(CACHE_NAME)) : undefined);
  const outcome = attempt().catch(() => undefined);
  return until(outcome, signal);
}

/**
 * A shard that has the right size and hash: from the cache, else from the server and into the cache.
 * A cache that is absent, full or damaged only costs a download.
 * @param {URL} url @param {{ bytes: number, sha256: string }} shard @param {string[] | undefined} hashes Of all the artifact's shards, unless none is to be cached.
 * @param {AbortSignal} signal @param {(bytes: number) => void} onBytes
 */
export async function fetchShard(url, { bytes, sha256 }, hashes, signal, onBytes) {
  /** @param {Response} response */
  const read = async (response) => {
    const data = new Uint8Array(bytes);
    const reader = response.body?.getReader();
    let filled = 0;
    for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
      if (filled + chunk.value.length > bytes)
        throw new DiffcError("damaged", `it has more than ${bytes} bytes`);
      data.set(chunk.value, filled);
      filled += chunk.value.length;
      onBytes(filled);
    }
    if (filled < bytes) throw new DiffcError("damaged", `it has ${filled} bytes instead of ${bytes}`);
    if ((await hashOf(data)) !== sha256) throw new DiffcError("damaged", "it does not match its SHA-256");
    return data;
  };
  const key = cacheKey(sha256);
  const kept = await inCache(!!hashes, signal, (cache) =>
    cache.match(key).then((response) => response && read(response)),
  );
  if (kept) return kept;
  const data = await download(url, "default", signal, read);
  await inCache(!!hashes, signal, (cache) =>
    cache.put(key, new Response(data)).catch(async () => {
      // Other artifacts' shards make room.
      for (const other of await cache.keys())
        if (!hashes?.includes(other.url.slice(-64))) await cache.delete(other);
      await cache.put(key, new Response(data));
    }),
  );
  return data;
}

// Fetches files. It goes on where a download was cut, and fetches again what comes back wrong.

/** @import { Fetch } from "../diffc.js" */
import { DiffcError, fail } from "./errors.js";
import { sleep, until } from "./tasks.js";

const ATTEMPTS = 3;
const RETRY_MS = 300;
/** A server that sends nothing for this long has failed. */
const STALL_MS = 30_000;
const CACHE_NAME = "diffc-shards";

/** @typedef {Uint8Array<ArrayBuffer>} Bytes */

/**
 * A file to fetch. Only one whose size is known can be resumed.
 * @typedef {{ url: string, bytes?: number, sha256?: string, onBytes?: (bytes: number) => void }} Wanted
 */

/** The bytes of one file, which may come in several responses. */
class Transfer {
  filled = 0;
  #wanted;
  #data;

  /** @param {Wanted} wanted */
  constructor(wanted) {
    this.#wanted = wanted;
    this.#data = new Uint8Array(wanted.bytes ?? 0);
  }

  /** Asks for the rest of the file, and gives all of it. @param {Fetch} send @param {string} url @param {RequestCache} cache @param {AbortSignal} outer */
  async complete(send, url, cache, outer) {
    const ended = new AbortController();
    const signal = AbortSignal.any([outer, ended.signal]);
    /** @template T @param {Promise<T>} promise */
    const unlessStalled = (promise) => {
      const timer = setTimeout(() => ended.abort(new Error("the server stopped answering")), STALL_MS);
      return until(promise, signal).finally(() => clearTimeout(timer));
    };
    try {
      /** @type {Record<string, string>} */
      const headers = this.filled ? { Range: `bytes=${this.filled}-` } : {};
      const response = await unlessStalled(send(url, { cache, headers, signal }));
      if (!response.ok) throw new Error(`the server answered ${response.status}`);
      // A server that does not know ranges sends the whole file.
      if (response.status !== 206) this.filled = 0;
      const reader = response.body?.getReader();
      while (reader) {
        const { value } = await unlessStalled(reader.read());
        if (!value) break;
        this.#append(value);
      }
    } finally {
      ended.abort();
    }
    const { bytes = this.filled } = this.#wanted;
    if (this.filled !== bytes) fail("damaged", `it has ${this.filled} bytes instead of ${bytes}`);
    return this.#data.subarray(0, bytes);
  }

  /** @param {Uint8Array} chunk */
  #append(chunk) {
    const { bytes, onBytes } = this.#wanted;
    const end = this.filled + chunk.length;
    if (end > this.#data.length) {
      if (bytes) fail("damaged", `it has more than ${bytes} bytes`);
      const earlier = this.#data;
      this.#data = new Uint8Array(2 * end);
      this.#data.set(earlier);
    }
    this.#data.set(chunk, this.filled);
    this.filled = end;
    onBytes?.(end);
  }
}

/**
 * @template T @param {Fetch} send @param {Wanted} wanted @param {AbortSignal} signal
 * @param {(data: Bytes) => Promise<T>} accept Throws a `DiffcError` or a `SyntaxError` if the file is wrong.
 */
export async function download(send, wanted, signal, accept) {
  const { url, bytes, sha256 } = wanted;
  const transfer = new Transfer(wanted);
  // A file that no hash covers is never taken from the browser's cache on trust.
  /** @type {RequestCache} */
  let cache = sha256 ? "default" : "no-cache";
  let query = "";
  let furthest = 0;
  for (let attempt = 1; ; attempt++) {
    try {
      return await accept(await transfer.complete(send, url + query, cache, signal));
    } catch (error) {
      signal.throwIfAborted();
      const isWrong = error instanceof DiffcError || error instanceof SyntaxError;
      if (isWrong || !bytes) transfer.filled = 0;
      // A connection that brings more each time is worth keeping on with.
      if (transfer.filled > furthest) {
        furthest = transfer.filled;
        attempt = 1;
      }
      if (attempt === ATTEMPTS) throw failure(url, error, isWrong);
      // The range itself may be what the server refuses, so the last attempt does without.
      if (attempt === ATTEMPTS - 1) transfer.filled = 0;
      cache = "reload";
      // Most CDNs ignore a request to reload, but have no stale copy under a new address.
      query = isWrong && sha256 && attempt === 1 ? `?sha256=${sha256}` : "";
    }
    await until(sleep(RETRY_MS * attempt), signal);
  }
}

/** @param {string} url @param {any} error @param {boolean} isWrong */
function failure(url, error, isWrong) {
  // A browser tells a script nothing more about a refusal by CORS than about a server that is down.
  const mayBeCors = error instanceof TypeError && new URL(url).origin !== globalThis.origin;
  const hint = mayBeCors
    ? " If the server is up, CORS may be the cause: it must send Access-Control-Allow-Origin."
    : "";
  const code = error instanceof DiffcError ? error.code : isWrong ? "damaged" : "download";
  return new DiffcError(code, `${url} could not be loaded: ${error?.message}.${hint}`);
}

/** Gives the data back if it has this hash. @param {Bytes} data @param {string} [sha256] */
export async function checkHash(data, sha256) {
  if ((await hashOf(data)) !== sha256)
    fail("damaged", "it does not match its SHA-256, so it is stale or damaged");
  return data;
}

/** The SHA-256 in hexadecimal. @param {Bytes} data */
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
 * @param {Fetch} send @param {Wanted & { sha256: string }} shard
 * @param {(string | null)[] | undefined} hashes Of all the artifact's shards, unless none is to be cached.
 * @param {AbortSignal} signal
 */
export async function fetchShard(send, shard, hashes, signal) {
  /** @param {Bytes} data */
  const accept = (data) => checkHash(data, shard.sha256);
  const key = cacheKey(shard.sha256);
  const kept = await inCache(!!hashes, signal, async (cache) => {
    const response = await cache.match(key);
    return response && accept(new Uint8Array(await response.arrayBuffer()));
  });
  if (kept) return kept;
  const data = await download(send, shard, signal, accept);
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

// Keeps finished pictures in IndexedDB. Each page of an origin has its own, by the path of its folder.

/** @import { Sources, Values } from "./form.js" */

/** The `model` is the hash of the artifact that painted it. @typedef {{ time: number, png: Blob, values: Values, sources: Sources, model: string }} Painted */

const PICTURES = "pictures";

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
const answerTo = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** Its promise waits for the transaction, since only that finds the storage full. @template T @param {IDBTransactionMode} mode @param {(store: IDBObjectStore) => IDBRequest<T>} work @returns {Promise<T>} */
async function inStore(mode, work) {
  const opening = indexedDB.open(`diffc ${new URL("./", location.href).pathname}`, 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(PICTURES, { keyPath: "time" });
  const database = await answerTo(opening);
  const transaction = database.transaction(PICTURES, mode);
  const request = work(transaction.objectStore(PICTURES));
  // The connection stays open until its transaction has ended.
  database.close();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** The oldest is first. @returns {Promise<Painted[]>} */
export const storedPictures = () => inStore("readonly", (store) => store.getAll());

/** @param {Painted} painted */
export const storePicture = (painted) => inStore("readwrite", (store) => store.put(painted));

/** @param {Painted} painted */
export const forgetPicture = ({ time }) => inStore("readwrite", (store) => store.delete(time));

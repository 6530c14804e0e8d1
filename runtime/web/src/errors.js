/** @import { ErrorCode } from "../diffc.js" */

/** @typedef {Partial<Pick<DiffcError, "setting" | "stage" | "tensor" | "limit" | "needed">>} Fields */

export class DiffcError extends Error {
  /** @type {string | undefined} */
  setting;
  /** @type {string | undefined} */
  stage;
  /** @type {string | undefined} */
  tensor;
  /** @type {number | undefined} */
  limit;
  /** @type {number | undefined} */
  needed;

  /** @param {ErrorCode} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.name = "DiffcError";
    this.code = code;
  }
}

// An artifact's extras are linked apart, and so have a copy of the class.
Object.defineProperty(DiffcError, Symbol.hasInstance, {
  value: (/** @type {any} */ error) => error?.name === "DiffcError",
});

/** @param {ErrorCode} code @param {string} message @param {Fields} [fields] @returns {never} */
export function fail(code, message, fields) {
  throw Object.assign(new DiffcError(code, message), fields);
}

/** @param {string} message @param {Fields} [fields] @returns {never} */
export function refuse(message, fields) {
  fail("request", message, fields);
}

/** @param {string} file @param {string} problem @param {Fields} [fields] @returns {never} */
export function damaged(file, problem, fields) {
  fail("damaged", `The model is damaged: ${file} ${problem}. Copy or compile it again.`, fields);
}

export const INDEX_FILE = "artifact.json";

/** @param {string} problem @param {Fields} [fields] @returns {never} */
export function damagedRecipe(problem, fields) {
  damaged(INDEX_FILE, `has a recipe that ${problem}`, fields);
}

/** @param {unknown} error @param {ErrorCode} code */
export const hasCode = (error, code) => error instanceof DiffcError && error.code === code;

/** The export of an optional module. It fails if this diffc.js was linked without that. @template T @param {T} exported @param {string} what */
export const linked = (exported, what) =>
  exported ??
  fail(
    "newer-format",
    `This diffc.js came with another model, and lacks ${what}. Use this model's own diffc.js, or the npm package diffc.`,
  );

/** @import { ErrorCode } from "../diffc.js" */

export class DiffcError extends Error {
  /** @param {ErrorCode} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.name = "DiffcError";
    this.code = code;
  }
}

/** @param {string} message @returns {never} */
export function refuse(message) {
  throw new DiffcError("request", message);
}

/** @param {string} file @param {string} problem @returns {never} */
export function damaged(file, problem) {
  throw new DiffcError("damaged", `The model is damaged: ${file} ${problem}. Copy or compile it again.`);
}

/** @param {unknown} error @param {ErrorCode} code */
export const hasCode = (error, code) => error instanceof DiffcError && error.code === code;

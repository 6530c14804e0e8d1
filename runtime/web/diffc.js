export { DiffcError } from "./src/errors.js";
export { load } from "./src/model.js";

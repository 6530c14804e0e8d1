// What a trial can show of a variant.

/** It is the plainest that works, or clearly faster than those that are plainer. */
export const FAST = "fast";
/** It works, but a plainer one is about as fast. */
export const SLOW = "slow";
/** The driver rejects it, or its result is wrong. */
export const BROKEN = "broken";

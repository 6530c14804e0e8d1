// What the tokenizer of kind `byte_bpe` does before it merges: it composes accents, and cuts the text into words.

/** `ſ` is an `s` to a pattern that ignores case. JavaScript's own `\s` is not Unicode's. */
const BYTE_WORDS =
  /'(?:[stmdSTMDſ]|[rvRV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\p{White_Space}\p{L}\p{N}]+[\r\n]*|\p{White_Space}*[\r\n]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

/** The function that normalises a text, and the pattern of its words. @type {[(text: string) => string, RegExp]} */
export const BYTE_RULES = [(text) => text.normalize("NFC"), BYTE_WORDS];

//! The source of the browser runtime and its page, for the compiler to link into an artifact.

macro_rules! modules {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../web/", $path)))),*] };
}

/// The path and the text of every JavaScript module. The linker takes their order from their imports.
pub const MODULES: &[(&str, &str)] = modules![
    "page/editor.js",
    "page/elements.js",
    "page/page.js",
    "src/adapters.js",
    "src/artifact.js",
    "src/budget.js",
    "src/byte-words.js",
    "src/call.js",
    "src/download.js",
    "src/errors.js",
    "src/executor.js",
    "src/extras.js",
    "src/gpu.js",
    "src/hints.js",
    "src/hires.js",
    "src/inputs.js",
    "src/judge.js",
    "src/lazy.js",
    "src/legacy.js",
    "src/misspelt.js",
    "src/model.js",
    "src/noise.js",
    "src/numbers.js",
    "src/paint.js",
    "src/picture-input.js",
    "src/pipelines.js",
    "src/preview.js",
    "src/prompts.js",
    "src/queue.js",
    "src/race.js",
    "src/recipe.js",
    "src/references.js",
    "src/residents.js",
    "src/resize.js",
    "src/sampling.js",
    "src/stages.js",
    "src/streaming.js",
    "src/syntax.js",
    "src/table/any.js",
    "src/table/coefficients.js",
    "src/table/course.js",
    "src/table/discrete.js",
    "src/table/flow.js",
    "src/table/multistep.js",
    "src/table/pndm.js",
    "src/table/sigmas.js",
    "src/table/table.js",
    "src/tables.js",
    "src/tasks.js",
    "src/tensors.js",
    "src/texture.js",
    "src/tiles.js",
    "src/tokenizer.js",
    "src/trial.js",
    "src/unigram.js",
    "src/variants.js",
    "src/verdicts.js",
    "src/warnings.js",
    "src/weights.js",
];
/// The names of the properties that the minifier may shorten, with white space between them. `#` starts a comment.
pub const INTERNAL_PROPERTIES: &str = include_str!("../web/internal-properties.txt");
/// The page, which names `page.css` and `page.js`.
pub const PAGE: &str = include_str!("../web/page/index.html");
/// The page's style.
pub const STYLE: &str = include_str!("../web/page/page.css");

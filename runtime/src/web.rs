//! The source of the browser runtime and its page, for the compiler to link into an artifact.

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(include_str!(concat!("../web/", $path))),*] };
}

/// Each module comes after those whose constants and classes it uses as it loads.
pub const MODULES: &[&str] = files![
    "src/errors.js",
    "src/tasks.js",
    "src/numbers.js",
    "src/download.js",
    "src/artifact.js",
    "src/gpu.js",
    "src/weights.js",
    "src/pipelines.js",
    "src/executor.js",
    "src/inputs.js",
    "src/stages.js",
    "src/noise.js",
    "src/tokenizer.js",
    "src/prompt.js",
    "src/pictures.js",
    "src/preview.js",
    "src/table/course.js",
    "src/table/discrete.js",
    "src/table/pndm.js",
    "src/table/sigmas.js",
    "src/table/table.js",
    "src/request.js",
    "src/start.js",
    "src/denoise.js",
    "src/paint.js",
    "src/model.js",
];
/// Likewise, of the page's script.
pub const PAGE_MODULES: &[&str] = files!["page/elements.js", "page/editor.js", "page/page.js"];
/// It names `page.css` and `page.js`.
pub const PAGE: &str = include_str!("../web/page/index.html");
/// The page's style.
pub const STYLE: &str = include_str!("../web/page/page.css");

//! Links an artifact's `diffc.js` and `index.html` from the modules in `runtime/web/`.
//!
//! The linker follows imports from an entry module, and writes the modules into one scope, each after those
//! that it imports. It leaves out the optional modules that the artifact's recipe does not need, and with them
//! whatever only they import. Their exports are still declared, so that the runtime can tell what it lacks.
//! For a model without a prompt, `import { tokenizeAll } from "./prompts.js";` thus becomes `let tokenizeAll;`.
//! Elsewhere, a line that ends with a mark, such as `// For flows.`, goes with the optional module that the mark is for.
//!
//! The runtime is then minified, so that it fits its budget of bytes. The page stays readable, since users edit
//! it. The runtime's *extras*, which most pictures do without, are linked into a second file. That is named by its
//! hash, so a stale one is never loaded.
//!
//! Nothing here parses JavaScript, and the tests below check what is assumed of the source.
//! No file holds any text from the model or its user.

use std::path::Path;

use diffc_runtime::internal::recipe::{Action, ControlKind, Process, Recipe, TokenizerKind};
use diffc_runtime::internal::web::{INTERNAL_PROPERTIES, MODULES, PAGE, STYLE};
use diffc_runtime::internal::{Index, text_sha256};

use super::minify::minify;
use crate::{Folder, Result};

/// The browser runtime's file in an artifact.
pub const RUNTIME_FILE: &str = "diffc.js";
/// The page's file in an artifact.
pub const PAGE_FILE: &str = "index.html";
const PAGE_MARK: &str = r#"<meta name="generator" content="diffc">"#;
const RUNTIME_MARK: &str = "// diffc ";
const EXPORTS: [&str; 2] = ["DiffcError", "load"];

const RUNTIME_ENTRY: &str = "src/model.js";
const EXTRAS_ENTRY: &str = "src/extras.js";
const EXTRAS_EXPORT: &str = "extras";
/// How `lazy.js` loads them, and what it has in place of their hash.
const EXTRAS_IMPORT: &str = r#"import("./extras.js")"#;
const EXTRAS_HASH: &str = "The linker replaces this.";
const PAGE_ENTRY: &str = "page/page.js";

const PROMPTS: &str = "src/prompts.js";
const PICTURE_INPUT: &str = "src/picture-input.js";
const REFERENCES: &str = "src/references.js";
const BYTE_WORDS: &str = "src/byte-words.js";
const UNIGRAM: &str = "src/unigram.js";
const TABLES: &str = "src/tables.js";
const NOISE: &str = "src/noise.js";
const SAMPLING: &str = "src/sampling.js";
const DIFFUSION_SAMPLERS: &str = "src/table/table.js";
const SYNTAX: &str = "src/syntax.js";
const OTHER_SAMPLERS: &str = "src/table/any.js";
const FLOW_SAMPLER: &str = "src/table/flow.js";
const ADAPTERS: &str = "src/adapters.js";
const HINTS: &str = "src/hints.js";
const HIRES: &str = "src/hires.js";
const LEGACY: &str = "src/legacy.js";
const PREVIEW: &str = "src/preview.js";
const TILES: &str = "src/tiles.js";
/// Each mark, and its module.
const MARKS: [(&str, &str); 6] = [
    ("// For flows.", FLOW_SAMPLER),
    ("// For adapters.", ADAPTERS),
    ("// For hints.", HINTS),
    ("// For a second pass.", HIRES),
    ("// For previews.", PREVIEW),
    ("// For tiles.", TILES),
];
/// The runtime refuses a request that needs one of these where it was left out.
const OPTIONAL_MODULES: [&str; 18] = [
    PROMPTS,
    SYNTAX,
    BYTE_WORDS,
    UNIGRAM,
    TABLES,
    PICTURE_INPUT,
    REFERENCES,
    NOISE,
    SAMPLING,
    DIFFUSION_SAMPLERS,
    OTHER_SAMPLERS,
    FLOW_SAMPLER,
    ADAPTERS,
    HINTS,
    HIRES,
    LEGACY,
    PREVIEW,
    TILES,
];

/// Writes the runtime that the index needs, and the page.
pub(super) fn write(folder: &dyn Folder, index: &Index, has_tables: bool) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let heading = format!("{RUNTIME_MARK}{version}, MIT licence");
    let mut needed = index.recipe.as_ref().map(needed_modules).unwrap_or_default();
    needed.extend(has_tables.then_some(TABLES));
    // A stage that does not paint has the blanks of its adapters too.
    needed.extend((!index.adapter_names().is_empty()).then_some(ADAPTERS));
    // No program that opens format 1 can have been written for these, so they take its place within the budget.
    if ![ADAPTERS, HINTS, PREVIEW].iter().any(|module| needed.contains(module)) {
        needed.push(LEGACY);
    }
    let [runtime, extras] = [RUNTIME_ENTRY, EXTRAS_ENTRY].map(|entry| link(entry, &needed));
    let kept = [&EXPORTS[..], &[EXTRAS_EXPORT]].concat();
    let [runtime, extras] = minify([&runtime, &extras], &kept, &internal_properties());
    let extras = format!("{heading}\n{extras}\nexport {{ {EXTRAS_EXPORT} }};\n");
    let extras_file = extras_file(extras.as_bytes());
    let runtime = runtime.replace(EXTRAS_HASH, &text_sha256(extras.as_bytes()));
    folder.write_file(&extras_file, extras.as_bytes())?;
    // A bundler leaves this form alone, so an app that has copied only diffc.js still builds.
    let runtime =
        runtime.replace(EXTRAS_IMPORT, &format!(r#"import(import.meta.resolve("./{extras_file}"))"#));
    let exports = EXPORTS.join(", ");
    folder.write_file(RUNTIME_FILE, format!("{heading}\n{runtime}\nexport {{ {exports} }};\n").as_bytes())?;

    let script = format!("import {{ {exports} }} from \"./{RUNTIME_FILE}\";\n{}", link(PAGE_ENTRY, &[]));
    let page = PAGE
        .replace(r#"<link rel="stylesheet" href="page.css">"#, &format!("<style>\n{STYLE}</style>"))
        .replace(r#" src="page.js">"#, &format!(">\n{script}"));
    folder.write_file(PAGE_FILE, page.as_bytes())
}

/// Whether a page is diffc's, and not one that a user has made their own. An empty one is what damage leaves.
pub fn is_own_page(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.is_empty() || text.contains(PAGE_MARK))
}

/// Whether a script is diffc's browser runtime.
pub fn is_own_runtime(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.starts_with(RUNTIME_MARK))
}

fn extras_file(code: &[u8]) -> String {
    format!("diffc-{}.js", text_sha256(code))
}

/// Whether a file is the runtime's extras, under the name that diffc gave it.
pub fn is_own_extras(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let may_be = name.starts_with("diffc-") && name.ends_with(".js") && path.is_file();
    may_be && std::fs::read(path).is_ok_and(|code| extras_file(&code) == name)
}

fn internal_properties() -> Vec<&'static str> {
    INTERNAL_PROPERTIES
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect()
}

/// The optional modules that some request to a recipe may use.
fn needed_modules(recipe: &Recipe) -> Vec<&'static str> {
    let mut needed = Vec::new();
    if let Some(sampling) = &recipe.sampling {
        match sampling.process {
            Process::Diffusion { .. } => needed.extend([DIFFUSION_SAMPLERS, OTHER_SAMPLERS]),
            Process::Flow { .. } => needed.push(FLOW_SAMPLER),
        }
        needed.extend([SAMPLING, NOISE]);
    }
    for control in recipe.controls.values() {
        match control.kind {
            ControlKind::References { .. } => needed.extend([REFERENCES, PICTURE_INPUT]),
            ControlKind::Hints { .. } => needed.extend([HINTS, PICTURE_INPUT]),
            ControlKind::Adapters { .. } => needed.push(ADAPTERS),
            ControlKind::Hires => needed.push(HIRES),
            _ => {}
        }
    }
    if recipe.tiles.is_some() {
        needed.extend([TILES, PICTURE_INPUT]);
    }
    for tokenizer in recipe.tokenizers.values() {
        match tokenizer.kind {
            TokenizerKind::WordBpe => {}
            TokenizerKind::ByteBpe => needed.push(BYTE_WORDS),
            TokenizerKind::Unigram => needed.push(UNIGRAM),
        }
    }
    for conditional in &recipe.actions {
        match &conditional.action {
            Action::Tokenize { .. } => needed.extend([PROMPTS, SYNTAX]),
            Action::Pixels { .. } | Action::Mask { .. } => needed.push(PICTURE_INPUT),
            Action::Noise { .. } => needed.push(NOISE),
            Action::Sample(sample) if sample.preview.stage.is_some() => needed.push(PREVIEW),
            _ => {}
        }
    }
    needed
}

/// The code of an entry module and of all that it imports, but for the optional modules that are not `needed`.
fn link(entry: &str, needed: &[&str]) -> String {
    let mut linker = Linker { needed, visited: Vec::new(), code: String::new() };
    linker.add(entry);
    linker.code
}

struct Linker<'a> {
    needed: &'a [&'a str],
    visited: Vec<String>,
    code: String,
}

impl Linker<'_> {
    /// Appends a module after its imports, which is the order in which a browser would run them.
    fn add(&mut self, path: &str) {
        // The page imports the runtime as a file of its own.
        if path == RUNTIME_FILE || self.visited.iter().any(|visited| visited == path) {
            return;
        }
        self.visited.push(path.into());
        let module = Module::read(path);

        if OPTIONAL_MODULES.contains(&path) && !self.needed.contains(&path) {
            for line in &module.lines {
                if let Some(name) = line.strip_prefix("export ").and_then(declared_name) {
                    self.code += &format!("let {name};\n");
                }
            }
            return;
        }
        for import in &module.imports {
            self.add(import);
        }
        let is_kept = |line: &str| {
            MARKS.iter().all(|(mark, module)| !line.ends_with(mark) || self.needed.contains(module))
        };
        for line in module.lines.iter().filter(|line| is_kept(line)) {
            self.code += line.strip_prefix("export ").unwrap_or(line);
            self.code.push('\n');
        }
    }
}

struct Module {
    /// The path of each module that it imports.
    imports: Vec<String>,
    /// Its lines, but for imports, blank lines and comments on lines of their own.
    lines: Vec<&'static str>,
}

impl Module {
    fn read(path: &str) -> Self {
        let mut module = Self { imports: Vec::new(), lines: Vec::new() };
        let mut is_in_import = false;
        let mut is_in_comment = false;
        for line in source(path).lines() {
            let text = line.trim_start();
            if is_in_comment {
                is_in_comment = !text.contains("*/");
            } else if is_in_import || line.starts_with("import ") {
                // Only the last line of an import has quotes, which hold the path.
                let relative_path = line.split('"').nth(1);
                is_in_import = relative_path.is_none();
                if let Some(relative_path) = relative_path {
                    module.imports.push(resolve(path, relative_path));
                }
            } else if text.starts_with("/*") && !text.contains("*/") {
                is_in_comment = true;
            } else if !is_blank_or_comment(text) {
                module.lines.push(line);
            }
        }
        module
    }
}

fn source(path: &str) -> &'static str {
    match MODULES.iter().find(|(listed, _)| *listed == path) {
        Some((_, text)) => text,
        // The modules are compiled in, so no input can cause this, and the tests link them all.
        None => panic!("{path} is imported, but runtime/src/web.rs does not list it"),
    }
}

/// The path of the module that `importer` calls `relative_path`.
fn resolve(importer: &str, relative_path: &str) -> String {
    let mut segments: Vec<&str> = importer.split('/').collect();
    segments.pop();
    for segment in relative_path.split('/') {
        if segment == ".." {
            segments.pop();
        } else if segment != "." {
            segments.push(segment);
        }
    }
    segments.join("/")
}

/// The name that a line declares, if it starts with a declaration.
fn declared_name(line: &str) -> Option<&str> {
    for keyword in ["const ", "let ", "class ", "function ", "async function "] {
        if let Some(rest) = line.strip_prefix(keyword) {
            return rest.split([' ', '(', ';']).next();
        }
    }
    None
}

fn is_blank_or_comment(text: &str) -> bool {
    let is_one_block =
        text.starts_with("/*") && text.split_once("*/").is_some_and(|(_, rest)| rest.is_empty());
    text.is_empty() || text.starts_with("//") || is_one_block
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The modules that an entry reaches when none is left out.
    fn reached_from(entry: &str) -> Vec<String> {
        let mut linker = Linker { needed: &OPTIONAL_MODULES, visited: Vec::new(), code: String::new() };
        linker.add(entry);
        linker.visited
    }

    #[test]
    fn the_listed_modules_are_those_that_are_imported() {
        let mut reached = [RUNTIME_ENTRY, EXTRAS_ENTRY, PAGE_ENTRY].map(reached_from).concat();
        reached.sort();
        reached.dedup();
        let listed: Vec<&str> = MODULES.iter().map(|(path, _)| *path).collect();
        assert_eq!(reached, listed);
        for path in OPTIONAL_MODULES {
            assert!(listed.contains(&path), "{path}");
        }
    }

    #[test]
    fn a_module_follows_its_imports() {
        let code = link(RUNTIME_ENTRY, &OPTIONAL_MODULES);
        let place = |text: &str| code.find(text).unwrap();
        assert!(place("class DiffcError") < place("class Artifact"));
        assert!(place("class Artifact") < place("class Model"));
    }

    #[test]
    fn a_module_that_is_left_out_takes_its_imports_with_it() {
        let code = link(RUNTIME_ENTRY, &[]);
        assert!(code.contains("let tokenizeAll;\n"));
        assert!(!code.contains("createTokenizer"));
    }

    #[test]
    fn a_line_for_flows_goes_with_their_sampler() {
        assert!(link(RUNTIME_ENTRY, &[FLOW_SAMPLER]).contains("guidance_offset"));
        assert!(!link(RUNTIME_ENTRY, &[]).contains("guidance_offset"));
    }

    #[test]
    fn a_marked_line_does_not_continue_another() {
        let is_marked = |line: &str| MARKS.iter().any(|(mark, _)| line.ends_with(mark));
        for (path, _) in MODULES {
            for pair in Module::read(path).lines.windows(2).filter(|pair| is_marked(pair[1])) {
                assert!(pair[0].ends_with([';', '{', '}']) || is_marked(pair[0]), "{path}: {pair:?}");
            }
        }
    }

    #[test]
    fn modules_that_share_a_scope_have_distinct_top_level_names() {
        for entry in [RUNTIME_ENTRY, EXTRAS_ENTRY, PAGE_ENTRY] {
            let mut owners = BTreeMap::new();
            for path in reached_from(entry) {
                for line in Module::read(&path).lines {
                    let Some(name) = declared_name(line.strip_prefix("export ").unwrap_or(line)) else {
                        assert!(!line.starts_with("export "), "{path} must export by declaration: {line}");
                        continue;
                    };
                    assert!(!name.starts_with(['[', '{']), "{path} must declare one name at a time: {line}");
                    if let Some(other) = owners.insert(name, path.clone()) {
                        panic!("{path} and {other} both declare {name}");
                    }
                }
            }
        }
    }

    #[test]
    fn no_import_is_renamed() {
        for (path, text) in MODULES {
            for after_keyword in text.split("\nimport ").skip(1) {
                let statement = after_keyword.split(';').next().unwrap();
                let is_plain = statement.starts_with('{') && !statement.contains(" as ");
                assert!(is_plain, "{path} must import names as they are: {statement}");
            }
        }
    }

    #[test]
    fn no_code_follows_a_comment_of_several_lines() {
        for (path, text) in MODULES {
            for line in text.lines() {
                if line.contains("*/") && !line.contains("/*") {
                    assert!(line.trim_start().starts_with("*/") && line.ends_with("*/"), "{path}: {line}");
                }
            }
        }
    }
}

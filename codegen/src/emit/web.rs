//! `diffc.js` and `index.html`. They are the same in every artifact, so no user's text is in them.

use std::path::Path;

use diffc_runtime::internal::Index;
use diffc_runtime::internal::web::{MODULES, PAGE, PAGE_MODULES, STYLE};

use crate::{Folder, Result};

/// The browser runtime's file in an artifact.
pub const RUNTIME_FILE: &str = "diffc.js";
/// The page's file in an artifact.
pub const PAGE_FILE: &str = "index.html";
const PAGE_MARK: &str = r#"<meta name="generator" content="diffc">"#;
const RUNTIME_MARK: &str = "// diffc ";
const INTERFACE: &str = "{ DiffcError, load }";

pub(super) fn write(folder: &dyn Folder, _index: &Index) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let heading = format!("{RUNTIME_MARK}{version}: the browser runtime, under the MIT licence.");
    folder.write_file(
        RUNTIME_FILE,
        format!("{heading}\n{}export {INTERFACE};\n", linked(MODULES)).as_bytes(),
    )?;
    let script = format!("import {INTERFACE} from \"./{RUNTIME_FILE}\";\n{}", linked(PAGE_MODULES));
    let page = PAGE
        .replace(r#"<link rel="stylesheet" href="page.css">"#, &format!("<style>\n{STYLE}</style>"))
        .replace(r#" src="page.js">"#, &format!(">\n{script}"));
    folder.write_file(PAGE_FILE, page.as_bytes())
}

/// Whether a page is diffc's, and not one that a user has made their own.
pub fn is_own_page(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.contains(PAGE_MARK))
}

/// Whether a script is diffc's browser runtime.
pub fn is_own_runtime(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.starts_with(RUNTIME_MARK))
}

/// Modules as one scope, without their imports, comments and layout. Their formatter starts imports and
/// comments on lines of their own, no string spans lines, and their top-level names are distinct.
fn linked(modules: &[&str]) -> String {
    let (mut code, mut closing) = (String::new(), None);
    for line in modules.iter().flat_map(|module| module.lines()) {
        let start = line.trim_start();
        let is_comment = start.starts_with("/*") && (start.ends_with("*/") || !start.contains("*/"));
        closing = closing.or(line.starts_with("import ").then_some(";")).or(is_comment.then_some("*/"));
        match closing {
            Some(end) => closing = Some(end).filter(|end| !line.ends_with(end)),
            None if start.is_empty() || start.starts_with("//") => {}
            None => code += &squeezed(line.strip_prefix("export ").unwrap_or(start)),
        }
    }
    code
}

/// A line without the spaces that part nothing. It is left alone from its first quote or slash to its last,
/// since any string or regular expression lies there.
fn squeezed(line: &str) -> String {
    const DELIMITERS: [char; 4] = ['"', '\'', '`', '/'];
    let text = line.find(DELIMITERS).unwrap_or(0)..line.rfind(DELIMITERS).unwrap_or(0);
    let is_word = |c: char| c.is_alphanumeric() || "_$#/".contains(c);
    let is_sign = |c: char| "+-".contains(c);
    let parts = |at: usize| {
        let (before, after) = (&line[..at], &line[at + 1..]);
        before.ends_with(is_word) && after.starts_with(is_word)
            || before.ends_with(is_sign) && after.starts_with(is_sign)
    };
    let kept = line.char_indices().filter(|&(at, c)| c != ' ' || text.contains(&at) || parts(at));
    kept.map(|(_, c)| c).chain(['\n']).collect()
}

#[cfg(test)]
mod tests {
    use super::squeezed;

    #[test]
    fn only_spaces_that_part_nothing_are_dropped() {
        assert_eq!(squeezed("const a = b - -c + d;"), "const a=b- -c+d;\n");
        assert_eq!(squeezed(r#"return f("a , b", / +/ , c) ;"#), "return f(\"a , b\", / +/,c);\n");
        assert_eq!(squeezed("x = `${a} of ${b}` + y;"), "x=`${a} of ${b}`+y;\n");
    }
}

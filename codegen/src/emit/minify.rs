//! Makes linked JavaScript small. `const area = width * height; // pixels` becomes `let a=width*height;`.
//!
//! It works on tokens, and parses nothing. So it is only for diffc's own modules, and the tests below check
//! what it assumes of them.

use std::collections::{BTreeMap, BTreeSet};

/// The name that a line declares, if it starts with a declaration.
pub(super) fn declared_name(line: &str) -> Option<&str> {
    for keyword in ["const ", "let ", "class ", "function ", "async function "] {
        if let Some(rest) = line.strip_prefix(keyword) {
            return rest.split([' ', '(', ';']).next();
        }
    }
    None
}

/// Linked code without comments and layout, and with short top-level names, except for those that are `kept`.
/// The formatter ends every statement with a semicolon, so no line break has a meaning.
pub(super) fn minify(code: &str, kept: &[&str]) -> String {
    let tokens = tokenize(code);
    let short_names = short_names(code, &tokens, kept);
    let mut minified = String::new();
    for (index, token) in tokens.iter().enumerate() {
        let next = tokens.get(index + 1).map_or("", |next| next.text);
        let text = match (token.text, next) {
            (",", ")" | "]" | "}") | (";", "}") => continue,
            ("const", _) => "let",
            (text, _) => short_names.get(text).map_or(text, String::as_str),
        };
        let would_join_words = minified.ends_with(is_word) && text.starts_with(is_word);
        let would_join_signs = minified.ends_with(['+', '-']) && text.starts_with(['+', '-']);
        if would_join_words || would_join_signs {
            minified.push(' ');
        }
        minified += text;
    }
    minified
}

/// A word, a sign, a string, a regular expression, or a piece of a template's text with its delimiters.
struct Token<'a> {
    text: &'a str,
    /// The opening of each bracket that encloses it, where `$` stands for a template's `${`.
    brackets: String,
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || "_$#".contains(character)
}

/// The tokens of some code, without its comments.
fn tokenize(code: &str) -> Vec<Token<'_>> {
    let mut tokens: Vec<Token<'_>> = Vec::new();
    let mut brackets = String::new();
    let mut rest = code.trim_start();
    while let Some(first) = rest.chars().next() {
        if rest.starts_with("//") || rest.starts_with("/*") {
            let end = if rest.starts_with("//") { "\n" } else { "*/" };
            rest = rest.split_once(end).map_or("", |(_, after)| after.trim_start());
            continue;
        }

        let is_template_text = first == '`' || first == '}' && brackets.ends_with('$');
        let previous = tokens.last().map_or("", |token| token.text);
        let length = if is_template_text {
            literal_length(rest, &["`", "${"])
        } else if first == '"' || first == '\'' {
            literal_length(rest, &[&rest[..1]])
        } else if first == '/' && !ends_an_operand(previous) {
            literal_length(rest, &["/"])
        } else if is_word(first) {
            rest.find(|character| !is_word(character)).unwrap_or(rest.len())
        } else {
            let long_sign = ["...", "++", "--"].into_iter().find(|sign| rest.starts_with(sign));
            long_sign.map_or(first.len_utf8(), str::len)
        };

        let text = &rest[..length];
        if ")]}".contains(first) {
            brackets.pop();
        }
        tokens.push(Token { text, brackets: brackets.clone() });
        if "([{".contains(first) {
            brackets.push(first);
        } else if is_template_text && text.ends_with("${") {
            brackets.push('$');
        }
        rest = rest[length..].trim_start();
    }
    tokens
}

/// Whether a slash after this token divides. Otherwise it starts a regular expression.
fn ends_an_operand(token: &str) -> bool {
    let is_value = token.ends_with(is_word) && !["return", "case", "typeof"].contains(&token);
    is_value || token.ends_with([')', ']', '"', '\'', '`']) || token == "++" || token == "--"
}

/// The length of the literal that starts the text, up to and with the first of `ends` that is not escaped.
fn literal_length(text: &str, ends: &[&str]) -> usize {
    let is_regular_expression = text.starts_with('/');
    let mut is_in_class = false;
    let mut characters = text.char_indices().skip(1);
    while let Some((at, character)) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if is_regular_expression && (character == '[' || character == ']') {
            is_in_class = character == '[';
        } else if !is_in_class && let Some(end) = ends.iter().find(|end| text[at..].starts_with(**end)) {
            return at + end.len();
        }
    }
    text.len()
}

/// A short name for each top-level name that is never a property's too. A local variable of the same name is
/// renamed with it, which changes nothing, since the code has no word that is one of the short names.
fn short_names<'a>(code: &'a str, tokens: &[Token<'a>], kept: &[&str]) -> BTreeMap<&'a str, String> {
    let mut taken = BTreeSet::from(["do", "if", "in"]);
    let mut properties = BTreeSet::new();
    for (index, token) in tokens.iter().enumerate() {
        taken.insert(token.text);
        if token.text.starts_with(is_word) && may_be_property(tokens, index) {
            properties.insert(token.text);
        }
    }

    let mut candidates = (0..).map(short_name).filter(|name| !taken.contains(name.as_str()));
    let mut names = BTreeMap::new();
    for name in code.lines().filter_map(declared_name) {
        if !properties.contains(name) && !kept.contains(&name) {
            names.extend(candidates.next().map(|short| (name, short)));
        }
    }
    names
}

/// The names in order are `a` to `Z`, `aa` to `Za`, `ab`, and so on.
fn short_name(index: usize) -> String {
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let mut name = char::from(LETTERS[index % LETTERS.len()]).to_string();
    if index >= LETTERS.len() {
        name += &short_name(index / LETTERS.len() - 1);
    }
    name
}

/// Whether a word may be a member, a key, a field or a method. In doubt, it may.
fn may_be_property(tokens: &[Token<'_>], index: usize) -> bool {
    let text_at = |at: usize| tokens.get(at).map_or("", |token| token.text);
    let previous = text_at(index.wrapping_sub(1));
    let next = text_at(index + 1);
    let brackets = &tokens[index].brackets;
    if previous == "." {
        return true;
    }
    if !brackets.ends_with('{') {
        return false;
    }
    if next == "(" {
        // A method's parameters are followed by its body, and a call's arguments never are.
        let closing = (index + 2..tokens.len()).find(|&at| tokens[at].brackets == *brackets);
        return closing.is_some_and(|at| text_at(at + 1) == "{");
    }
    ["{", "}", ",", ";", "static"].contains(&previous) && [":", ",", "}", "=", ";"].contains(&next)
}

#[cfg(test)]
mod tests {
    use diffc_runtime::internal::web::MODULES;

    use super::*;

    #[test]
    fn minifying_drops_layout_and_leaves_literals_alone() {
        for (code, expected) in [
            ("x = b - -c + d++ / 2; // gone\n", "x=b- -c+d++/2;"),
            (r#"return f("a , \" b", /[/"] +/g , /* gone */ c,) ;"#, r#"return f("a , \" b",/[/"] +/g,c);"#),
            ("x = `${a + `} ${b}`} of ${{ c: 1 }.c}` + y;", "x=`${a+`} ${b}`} of ${{c:1}.c}`+y;"),
            ("if (x) {\n  const y = [1, 2,];\n}", "if(x){let y=[1,2]}"),
        ] {
            assert_eq!(minify(code, &[]), expected);
        }
    }

    #[test]
    fn a_top_level_name_is_shortened_unless_it_is_kept_or_a_property() {
        let code = "const long = a;\nif (a) { long(...long, `long ${long}`); }";
        assert_eq!(minify(code, &[]), "let b=a;if(a){b(...b,`long ${b}`)}");
        assert!(minify(code, &["long"]).starts_with("let long="));
        for usage in [
            "x?.long",
            "x = { long }",
            "x = { a, long: 1 }",
            "({ long = 1 } = x)",
            "x = class { a; long; }",
            "x = class { a() {} long = 1; }",
            "x = class { async long({ a } = {}) {} }",
        ] {
            assert!(minify(&format!("const long = 1;\n{usage};"), &[]).starts_with("let long="), "{usage}");
        }
    }

    /// A regular expression that is taken for a division, or the reverse, would upset these.
    #[test]
    fn every_module_has_balanced_brackets_and_tokens_within_lines() {
        for (path, text) in MODULES {
            let tokens = tokenize(text);
            assert_eq!(tokens.last().unwrap().brackets, "", "{path}");
            for token in tokens {
                assert!(!token.text.contains('\n'), "{path} has a literal that spans lines: {}", token.text);
            }
        }
    }
}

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

/// Linked code without comments and layout, and with short names, except for the top-level ones that are `kept`.
/// The formatter ends every statement with a semicolon, so no line break has a meaning.
pub(super) fn minify(code: &str, kept: &[&str]) -> String {
    let tokens = tokenize(code);
    let top_names = short_top_names(code, &tokens, kept);
    let mut renamed = Vec::new();
    for declaration in declarations(&tokens) {
        renamed.extend(rename(declaration, &top_names));
    }

    let mut minified = String::new();
    for (index, text) in renamed.iter().enumerate() {
        let next = renamed.get(index + 1).map_or("", String::as_str);
        let text = match (text.as_str(), next) {
            (",", ")" | "]" | "}") | (";", "}") => continue,
            ("const", _) => "let",
            (text, _) => text,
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

fn word_length(text: &str) -> usize {
    text.find(|character| !is_word(character)).unwrap_or(text.len())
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
            let pattern = literal_length(rest, &["/"]);
            pattern + word_length(&rest[pattern..])
        } else if is_word(first) {
            word_length(rest)
        } else {
            let long_sign = ["...", "++", "--", "=>"].into_iter().find(|sign| rest.starts_with(sign));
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

/// A short name for each top-level name that is never a key too. A local variable of the same name is renamed
/// with it, which changes nothing, since the code has no word that is one of the short names.
fn short_top_names<'a>(code: &'a str, tokens: &[Token<'a>], kept: &[&str]) -> BTreeMap<&'a str, String> {
    let keys = possible_keys(tokens);
    let mut candidates = unused_names(tokens.iter().map(|token| token.text).collect());
    let mut names = BTreeMap::new();
    for name in code.lines().filter_map(declared_name) {
        let may_change = !keys.contains(name) && !kept.contains(&name);
        let short = if may_change { candidates.next() } else { None };
        names.insert(name, short.unwrap_or_else(|| name.to_owned()));
    }
    names
}

/// The tokens of each top-level declaration, with any other statements that follow it.
fn declarations<'a, 'b>(tokens: &'a [Token<'b>]) -> impl Iterator<Item = &'a [Token<'b>]> {
    tokens.chunk_by(|previous, token| {
        let is_keyword = ["const", "let", "class", "function", "async"].contains(&token.text);
        !(is_keyword && token.brackets.is_empty() && [";", "}"].contains(&previous.text))
    })
}

/// The texts of one declaration's tokens, with short names. Every declaration starts its own from `a`, which
/// compresses well. A word has one short name throughout, so the scopes within need not be known. But a
/// declaration must not use a global and also have a variable of that name.
fn rename(tokens: &[Token<'_>], top_names: &BTreeMap<&str, String>) -> Vec<String> {
    let mut taken = BTreeSet::new();
    for token in tokens {
        taken.insert(top_names.get(token.text).map_or(token.text, String::as_str));
    }
    let mut variables = unused_names(taken);
    let mut private_members = (0..).map(|index| format!("#{}", short_name(index)));
    let keys = possible_keys(tokens);

    let mut own_names = BTreeMap::new();
    for (index, token) in tokens.iter().enumerate() {
        let word = token.text;
        if own_names.contains_key(word) || top_names.contains_key(word) {
            continue;
        }
        if word.starts_with('#') {
            own_names.extend(private_members.next().map(|short| (word, short)));
        } else if declares_a_variable(tokens, index) && !keys.contains(word) {
            own_names.extend(variables.next().map(|short| (word, short)));
        }
    }

    let mut texts = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let is_public_member = text_before(tokens, index) == "." && !token.text.starts_with('#');
        let short = own_names.get(token.text).or(top_names.get(token.text)).filter(|_| !is_public_member);
        texts.push(short.map_or(token.text, String::as_str).to_owned());
    }
    texts
}

/// Whether a token is a variable that is declared here, or a parameter. In doubt, it is not.
fn declares_a_variable(tokens: &[Token<'_>], index: usize) -> bool {
    let Token { text, brackets } = &tokens[index];
    let is_also_keyword = ["async", "get", "of", "set", "static"].contains(text);
    if !text.starts_with(char::is_alphabetic) || is_also_keyword || brackets.is_empty() {
        return false;
    }
    let previous = text_before(tokens, index);
    if previous == "const" || previous == "let" {
        return true;
    }
    if !["(", "[", ",", "..."].contains(&previous) {
        return false;
    }

    let is_outside = |at: &usize| tokens[*at].brackets.len() < brackets.len();
    let (Some(opening), Some(closing)) =
        ((0..index).rfind(is_outside), (index..tokens.len()).find(is_outside))
    else {
        return false;
    };
    let before = text_before(tokens, opening);
    match (tokens[opening].text, text_at(tokens, closing + 1)) {
        ("[", _) => before == "const" || before == "let",
        ("(", "=>") => true,
        ("(", "{") => !["await", "for", "if", "switch", "while"].contains(&before),
        _ => false,
    }
}

fn text_at<'a>(tokens: &[Token<'a>], index: usize) -> &'a str {
    tokens.get(index).map_or("", |token| token.text)
}

fn text_before<'a>(tokens: &[Token<'a>], index: usize) -> &'a str {
    text_at(tokens, index.wrapping_sub(1))
}

/// The short names that are neither taken nor keywords.
fn unused_names(taken: BTreeSet<&str>) -> impl Iterator<Item = String> {
    let is_free =
        move |name: &String| !taken.contains(name.as_str()) && !["do", "if", "in", "of"].contains(&&**name);
    (0..).map(short_name).filter(is_free)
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

/// The words that may be a key, a field or a method somewhere.
fn possible_keys<'a>(tokens: &[Token<'a>]) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::new();
    for (index, token) in tokens.iter().enumerate() {
        if token.text.starts_with(is_word) && may_be_key(tokens, index) {
            keys.insert(token.text);
        }
    }
    keys
}

/// In doubt, it may.
fn may_be_key(tokens: &[Token<'_>], index: usize) -> bool {
    let previous = text_before(tokens, index);
    let next = text_at(tokens, index + 1);
    let brackets = &tokens[index].brackets;
    if !brackets.ends_with('{') {
        return false;
    }
    if next == "(" {
        // A method's parameters are followed by its body, and a call's arguments never are.
        let closing = (index + 2..tokens.len()).find(|&at| tokens[at].brackets == *brackets);
        return closing.is_some_and(|at| text_at(tokens, at + 1) == "{");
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
            ("if (x) {\n  const y = [1, 2,];\n}", "if(x){let a=[1,2]}"),
        ] {
            assert_eq!(minify(code, &[]), expected);
        }
    }

    #[test]
    fn a_top_level_name_is_shortened_unless_it_is_kept_or_a_key() {
        let code = "const long = a;\nif (a) { long(...long, `long ${long}`); }";
        assert_eq!(minify(code, &[]), "let b=a;if(a){b(...b,`long ${b}`)}");
        assert!(minify(code, &["long"]).starts_with("let long="));
        for usage in [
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

    #[test]
    fn each_declaration_shortens_its_own_variables_and_private_members() {
        for (code, expected) in [
            (
                "function one(first, ...rest) { return first.rest + rest; }\nconst two = (other) => one(other);",
                "function a(b,...c){return b.rest+c}let b=(c)=>a(c);",
            ),
            (
                "class Long { #count = 0; add(more) { for (const [at, step] of more) this.#count += step; } }",
                "class a{#a=0;add(b){for(let[c,d]of b)this.#a+=d}}",
            ),
            ("f((key, value) => ({ key, other: value }));", "f((key,a)=>({key,other:a}));"),
            ("f((gu) => /x/gu.test(gu));", "f((a)=>/x/gu.test(a));"),
            ("if (fetch) { g(caches, [crypto]); }", "if(fetch){g(caches,[crypto])}"),
            ("f((one = [crypto, fetch]) => one);", "f((a=[crypto,fetch])=>a);"),
        ] {
            assert_eq!(minify(code, &[]), expected);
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

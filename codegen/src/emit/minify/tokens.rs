//! Cuts JavaScript into tokens, pairs their brackets, and tells variables from properties.

/// A word, a sign, a string, a regular expression, or a piece of a template's text with its delimiters.
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// The index of the bracket that encloses it. A template's `${` is a bracket too.
    pub(super) parent: Option<usize>,
    /// The index of the token that closes it, or its own if it opens nothing.
    pub(super) end: usize,
}

/// What a pair of braces holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Braces {
    Block,
    Class,
    /// An object, or a pattern that takes one apart.
    Object,
}

/// What a word names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Keywords count as variables that nothing declares.
    Variable,
    Property,
    /// Both at once, as in `{ width }`.
    Shorthand,
}

/// The tokens of some code, without its comments.
pub(super) struct Tokens<'a>(pub(super) Vec<Token<'a>>);

impl<'a> Tokens<'a> {
    pub(super) fn read(code: &'a str) -> Self {
        let mut tokens: Vec<Token<'a>> = Vec::new();
        let mut open: Vec<usize> = Vec::new();
        let mut rest = code.trim_start();
        while let Some(first) = rest.chars().next() {
            if rest.starts_with("//") || rest.starts_with("/*") {
                let end = if rest.starts_with("//") { "\n" } else { "*/" };
                rest = rest.split_once(end).map_or("", |(_, after)| after.trim_start());
                continue;
            }

            let is_in_template = open.last().is_some_and(|&opening| tokens[opening].text.ends_with("${"));
            let is_template_text = first == '`' || first == '}' && is_in_template;
            let length = if is_template_text {
                literal_length(rest, &["`", "${"])
            } else {
                token_length(rest, first, tokens.last().map_or("", |token| token.text))
            };

            let text = &rest[..length];
            let index = tokens.len();
            if ")]}".contains(first)
                && let Some(opening) = open.pop()
            {
                tokens[opening].end = index;
            }
            tokens.push(Token { text, parent: open.last().copied(), end: index });
            if "([{".contains(first) || is_template_text && text.ends_with("${") {
                open.push(index);
            }
            rest = rest[length..].trim_start();
        }
        Self(tokens)
    }

    /// It is empty outside the code.
    pub(super) fn text(&self, index: usize) -> &'a str {
        self.0.get(index).map_or("", |token| token.text)
    }

    /// The text that is some places before a token.
    pub(super) fn before(&self, index: usize, places: usize) -> &'a str {
        self.text(index.wrapping_sub(places))
    }

    /// The index of each token from this one on, for as long as they are in the same brackets. Those in deeper
    /// brackets are left out.
    pub(super) fn siblings_from(&self, first: usize) -> impl Iterator<Item = usize> {
        let parent = self.0.get(first).and_then(|token| token.parent);
        (first..self.end_of(parent)).filter(move |&index| self.0[index].parent == parent)
    }

    /// Where a bracket closes, or else where the code ends.
    pub(super) fn end_of(&self, opening: Option<usize>) -> usize {
        opening.map_or(self.0.len(), |opening| self.0[opening].end)
    }

    /// What a token opens, if it is a brace.
    pub(super) fn braces(&self, index: usize) -> Option<Braces> {
        if self.text(index) != "{" {
            return None;
        }
        // These places are those of `class {`, `class A {` and `class A extends B {`.
        let has_name = self.before(index, 1).starts_with(is_word);
        if has_name && [1, 2, 4].into_iter().any(|places| self.before(index, places) == "class") {
            return Some(Braces::Class);
        }
        let is_block = match self.before(index, 1) {
            ":" => {
                let is_in_block = self.braces_around(index) == Some(Braces::Block);
                is_in_block && (self.before(index, 3) == "case" || self.before(index, 2) == "default")
            }
            "" | ")" | "=>" | ";" | "{" | "}" | "catch" | "do" | "else" | "finally" | "try" => true,
            _ => false,
        };
        Some(if is_block { Braces::Block } else { Braces::Object })
    }

    fn braces_around(&self, index: usize) -> Option<Braces> {
        self.braces(self.0[index].parent?)
    }

    /// It is none for a sign, a literal or a private member.
    pub(super) fn role(&self, index: usize) -> Option<Role> {
        if !self.text(index).starts_with(|first: char| first.is_alphabetic() || "_$".contains(first)) {
            return None;
        }
        if self.before(index, 1) == "." {
            return Some(Role::Property);
        }
        if !self.names_a_member(index) {
            return Some(Role::Variable);
        }
        let is_in_object = self.braces_around(index) == Some(Braces::Object);
        let stands_alone = [",", "}", "="].contains(&self.text(index + 1));
        Some(if is_in_object && stands_alone { Role::Shorthand } else { Role::Property })
    }

    /// Whether a word is the key of a member of an object or a class, or a modifier before that key.
    fn names_a_member(&self, index: usize) -> bool {
        match (self.braces_around(index), self.before(index, 1)) {
            (Some(Braces::Object), "{" | ",") | (Some(Braces::Class), "{" | "}" | ";") => true,
            (Some(_), "async" | "get" | "set" | "static") => self.names_a_member(index - 1),
            _ => false,
        }
    }
}

pub(super) fn is_word(character: char) -> bool {
    character.is_alphanumeric() || "_$#".contains(character)
}

fn word_length(text: &str) -> usize {
    text.find(|character| !is_word(character)).unwrap_or(text.len())
}

/// The length of the token that starts the text, if that is not a template's.
fn token_length(text: &str, first: char, previous: &str) -> usize {
    if first == '"' || first == '\'' {
        literal_length(text, &[&text[..1]])
    } else if first == '/' && !ends_an_operand(previous) {
        let pattern = literal_length(text, &["/"]);
        pattern + word_length(&text[pattern..])
    } else if first.is_ascii_digit() {
        text.find(|character| !is_word(character) && character != '.').unwrap_or(text.len())
    } else if is_word(first) {
        word_length(text)
    } else {
        let long_sign = ["...", "++", "--", "=>"].into_iter().find(|sign| text.starts_with(sign));
        long_sign.map_or(first.len_utf8(), str::len)
    }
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

#[cfg(test)]
mod tests {
    use diffc_runtime::internal::web::MODULES;

    use super::*;

    /// A regular expression that is taken for a division, or the reverse, would upset these.
    #[test]
    fn every_module_has_balanced_brackets_and_tokens_within_lines() {
        for (path, text) in MODULES {
            let tokens = Tokens::read(text);
            assert_eq!(tokens.0.last().unwrap().parent, None, "{path}");
            for Token { text, end, .. } in &tokens.0 {
                assert!(!text.contains('\n'), "{path} has a literal that spans lines: {text}");
                if let Some(kind) = ["(", "[", "{"].iter().position(|opening| opening == text) {
                    assert_eq!(tokens.text(*end), [")", "]", "}"][kind], "{path}");
                }
            }
        }
    }

    /// `braces` would take the body of any other class, or the block of any other case, for an object.
    #[test]
    fn every_class_and_every_case_has_a_plain_heading() {
        for (path, text) in MODULES {
            let tokens = Tokens::read(text);
            for index in (0..tokens.0.len()).filter(|&index| tokens.role(index) == Some(Role::Variable)) {
                let is_plain = match tokens.text(index) {
                    "case" => tokens.text(index + 2) == ":",
                    "class" => (1..=4).any(|places| tokens.braces(index + places) == Some(Braces::Class)),
                    _ => true,
                };
                assert!(is_plain, "{path}: {} {}", tokens.text(index), tokens.text(index + 1));
            }
        }
    }
}

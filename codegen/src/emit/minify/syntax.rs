//! Spells some statements and expressions in fewer tokens. Each function gives the texts of the new code, among
//! which a token that goes is empty.

use super::scopes::find_scopes;
use super::tokens::{Braces, Role, Tokens};

fn texts_of(tokens: &Tokens<'_>) -> Vec<String> {
    tokens.0.iter().map(|token| token.text.to_owned()).collect()
}

/// Puts each top-level constant that is a string, or is made of numbers alone, in the place of its name.
pub(super) fn inline_constants(tokens: &Tokens<'_>, kept: &[&str]) -> Vec<String> {
    let declared: Vec<&str> = find_scopes(tokens).into_iter().flat_map(|scope| scope.variables).collect();
    let mut texts = texts_of(tokens);
    for keyword in tokens.siblings_from(0).filter(|&index| tokens.text(index) == "const") {
        let name = tokens.text(keyword + 1);
        let Some((value, semicolon)) = literal_after(tokens, keyword + 2) else { continue };
        let uses: Vec<usize> = (0..texts.len())
            .filter(|&index| tokens.text(index) == name && tokens.role(index) != Some(Role::Property))
            .collect();
        let is_only_an_operand =
            |&index: &usize| tokens.role(index) == Some(Role::Variable) && tokens.text(index + 1) != ".";
        let is_declared_once = declared.iter().filter(|other| **other == name).count() == 1;
        if is_declared_once && !kept.contains(&name) && uses.iter().all(is_only_an_operand) {
            for index in uses {
                texts[index] = value.clone();
            }
            texts[keyword..=semicolon].fill(String::new());
        }
    }
    texts
}

/// The literal that an equals sign assigns, as one operand, and the index of the semicolon after it.
fn literal_after(tokens: &Tokens<'_>, equals: usize) -> Option<(String, usize)> {
    let semicolon = tokens.siblings_from(equals).find(|&index| tokens.text(index) == ";")?;
    let is_number = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
    let parts: Vec<&str> = (equals + 1..semicolon).map(|index| tokens.text(index)).collect();
    let is_arithmetic = parts.iter().all(|part| is_number(part) || ["*", "/", "<"].contains(part));
    match parts[..] {
        _ if tokens.text(equals) != "=" => None,
        [part] if is_number(part) || part.starts_with('"') => Some((part.to_owned(), semicolon)),
        _ => is_arithmetic.then(|| (format!("({})", parts.concat()), semicolon)),
    }
}

/// Puts the top-level functions first, where JavaScript takes them to be anyway. One that an arrow function can
/// stand for becomes that, so nearly all declarations can be joined.
pub(super) fn hoist_functions(tokens: &Tokens<'_>) -> Vec<String> {
    let mut others = texts_of(tokens);
    let mut functions = Vec::new();
    for keyword in tokens.siblings_from(0).filter(|&index| tokens.text(index) == "function") {
        let start = keyword - usize::from(tokens.before(keyword, 1) == "async");
        let starts_a_statement = ["", ";", "}"].contains(&tokens.before(start, 1));
        if starts_a_statement
            && let Some(end) = tokens.siblings_from(keyword).find(|&at| tokens.text(at) == "}")
        {
            let is_plain = tokens.text(keyword + 1) != "*"
                && (keyword..end).all(|at| !["this", "arguments"].contains(&tokens.text(at)));
            if is_plain {
                let modifier = if start < keyword { "async" } else { "" };
                others[start..=keyword].fill(String::new());
                others[keyword + 1] = format!("const {}={modifier}", tokens.text(keyword + 1));
                others[tokens.0[keyword + 2].end] = ")=>".into();
                others[end] = "};".into();
            }
            functions.extend(others[start..=end].iter_mut().map(std::mem::take));
        }
    }
    [functions, others].concat()
}

/// Spells strings as templates, since one kind of quote compresses better than two. A key cannot be a template, and
/// bundlers look for an import's path in double quotes.
pub(super) fn unify_quotes(tokens: &Tokens<'_>) -> Vec<String> {
    let mut texts = texts_of(tokens);
    for (index, token) in tokens.0.iter().enumerate() {
        let Some(inner) = token.text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
            continue;
        };
        let is_key = ["{", ","].contains(&tokens.before(index, 1)) && tokens.text(index + 1) == ":";
        if !is_key && tokens.before(index, 2) != "import" && !inner.contains(['`', '$']) {
            texts[index] = format!("`{inner}`");
        }
    }
    texts
}

/// Drops the braces round the one statement of a branch or a loop, and makes an arrow function that only returns an
/// expression.
pub(super) fn unwrap_blocks(tokens: &Tokens<'_>) -> Vec<String> {
    let mut texts = texts_of(tokens);
    for opening in (0..texts.len()).filter(|&index| tokens.braces(index) == Some(Braces::Block)) {
        let closing = tokens.0[opening].end;
        let ends_a_statement =
            |&at: &usize| tokens.text(at) == ";" || tokens.braces(at) == Some(Braces::Block);
        let first_end = tokens.siblings_from(opening + 1).find(ends_a_statement);
        if closing == opening + 1 || first_end != Some(closing - 1) {
            continue;
        }
        let first = tokens.text(opening + 1);
        if tokens.before(opening, 1) == "=>" {
            if first == "return" && opening + 3 < closing {
                let (before, after) = if tokens.text(opening + 2) == "{" { ("(", ")") } else { ("", "") };
                texts[opening..opening + 2].clone_from_slice(&[String::new(), before.into()]);
                texts[closing - 1..=closing].clone_from_slice(&[after.into(), String::new()]);
            }
            continue;
        }
        // A declaration needs its block, and an `else` would join an `if` that came out of one.
        let needs_block = ["const", "let"].contains(&first)
            || ["if", "for", "while"].contains(&first) && tokens.text(closing + 1) == "else";
        if is_branch_or_loop(tokens, opening) && !needs_block {
            texts[opening].clear();
            texts[closing].clear();
        }
    }
    texts
}

fn is_branch_or_loop(tokens: &Tokens<'_>, block: usize) -> bool {
    let Some(last) = block.checked_sub(1) else { return false };
    let condition = tokens.0[..last].iter().rposition(|token| token.end == last);
    let keyword = condition.map_or(tokens.text(last), |opening| tokens.before(opening, 1));
    ["if", "else", "for", "while"].contains(&keyword)
}

/// Joins declarations that follow each other, and drops the signs that change nothing.
pub(super) fn tighten(tokens: &Tokens<'_>) -> Vec<String> {
    let is_keyword =
        |index| ["const", "let"].contains(&tokens.text(index)) && tokens.role(index) == Some(Role::Variable);
    let mut texts = texts_of(tokens);
    for index in 0..texts.len() {
        if is_keyword(index) {
            if !texts[index].is_empty() {
                texts[index] = "let".into();
            }
            let semicolon = tokens.siblings_from(index).find(|&at| tokens.text(at) == ";");
            if let Some(semicolon) = semicolon.filter(|semicolon| is_keyword(semicolon + 1)) {
                texts[semicolon] = ",".into();
                texts[semicolon + 1].clear();
            }
        }
        match (tokens.text(index), tokens.text(index + 1)) {
            // In `[a, ,]` the last comma makes a hole.
            (",", ")" | "]" | "}") if ![",", "["].contains(&tokens.before(index, 1)) => texts[index].clear(),
            (truth @ ("true" | "false"), "," | ";" | ")" | "}" | "]") if tokens.before(index, 1) != "." => {
                texts[index] = if truth == "true" { "!0" } else { "!1" }.into();
            }
            ("undefined", "," | ";" | ")" | "}" | "]" | "?" | ":" | "&" | "|")
                if tokens.role(index) == Some(Role::Variable) =>
            {
                texts[index] = "void 0".into();
            }
            ("(", ")")
                if tokens.before(index, 2) == "new"
                    && [",", ";", ")", "}"].contains(&tokens.text(index + 2)) =>
            {
                texts[index..index + 2].fill(String::new());
            }
            (";", "}") => texts[index].clear(),
            (number, _) if number.starts_with("0.") => texts[index] = number[1..].into(),
            (")", "=>") if index >= 2 && tokens.0[index - 2].end == index => {
                texts[index - 2].clear();
                texts[index].clear();
            }
            _ => {}
        }
    }
    texts
}

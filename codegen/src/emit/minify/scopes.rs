//! Finds which variables JavaScript declares, and how far each can be seen.
//!
//! It may miss a declaration, whose variable then keeps its name. It may also end a scope late, but never early.

use std::collections::BTreeMap;
use std::ops::Range;

use super::tokens::{Braces, Role, Tokens};

/// These can name a variable, but are keywords in some places.
const SOFT_KEYWORDS: [&str; 5] = ["async", "get", "of", "set", "static"];

pub(super) struct Scope<'a> {
    /// The indices of its tokens.
    pub(super) range: Range<usize>,
    pub(super) variables: Vec<&'a str>,
}

/// Each scope comes before those within it. The first is the whole code's.
pub(super) fn find_scopes<'a>(tokens: &Tokens<'a>) -> Vec<Scope<'a>> {
    let mut scopes = vec![Scope { range: 0..tokens.0.len(), variables: Vec::new() }];
    // The scope that takes the declarations within each bracket.
    let mut owners = BTreeMap::from([(None, 0)]);
    for (index, token) in tokens.0.iter().enumerate() {
        let mut open_scope = |end: usize, variables| {
            scopes.push(Scope { range: index..end, variables });
            scopes.len() - 1
        };
        if is_parameter_list(tokens, index) {
            // A function's body cannot declare a parameter's name again, so the two are one scope.
            let body = token.end + if tokens.text(token.end + 1) == "=>" { 2 } else { 1 };
            let scope = open_scope(end_of_function(tokens, body), bound_in_list(tokens, index));
            if tokens.text(body) == "{" {
                owners.insert(Some(body), scope);
            }
        } else if token.text == "(" && ["for", "await"].contains(&tokens.before(index, 1)) {
            owners.insert(Some(index), open_scope(end_of_loop(tokens, token.end + 1), Vec::new()));
        } else if tokens.braces(index) == Some(Braces::Block) {
            owners.entry(Some(index)).or_insert_with(|| open_scope(token.end, Vec::new()));
        } else if ["class", "const", "function", "let"].contains(&token.text)
            && tokens.role(index) == Some(Role::Variable)
            && let Some(&owner) = owners.get(&token.parent)
        {
            scopes[owner].variables.extend(bound_by(tokens, index + 1));
        }
    }
    scopes
}

fn is_parameter_list(tokens: &Tokens<'_>, index: usize) -> bool {
    let is_condition = ["await", "for", "if", "switch", "while"].contains(&tokens.before(index, 1));
    let next = tokens.text(tokens.0[index].end + 1);
    tokens.text(index) == "(" && (next == "=>" || next == "{" && !is_condition)
}

/// The end of a block, or of an arrow function's expression.
fn end_of_function(tokens: &Tokens<'_>, body: usize) -> usize {
    if tokens.text(body) == "{" {
        return tokens.0[body].end;
    }
    let separator = tokens.siblings_from(body).find(|&index| [",", ";"].contains(&tokens.text(index)));
    separator.unwrap_or(tokens.end_of(tokens.0[body].parent))
}

/// A body without braces is taken to last as long as the block around it.
fn end_of_loop(tokens: &Tokens<'_>, body: usize) -> usize {
    tokens.end_of(if tokens.text(body) == "{" { Some(body) } else { tokens.0[body - 1].parent })
}

/// The variables of the name or the pattern that starts at a token.
fn bound_by<'a>(tokens: &Tokens<'a>, index: usize) -> Vec<&'a str> {
    match tokens.text(index) {
        "[" | "{" => bound_in_list(tokens, index),
        "..." => bound_by(tokens, index + 1),
        name if tokens.role(index).is_some() && name != "extends" && !SOFT_KEYWORDS.contains(&name) => {
            vec![name]
        }
        _ => Vec::new(),
    }
}

/// The variables of the parameters, or of the pattern, that a bracket opens.
fn bound_in_list<'a>(tokens: &Tokens<'a>, opening: usize) -> Vec<&'a str> {
    let mut variables = Vec::new();
    for index in opening + 1..tokens.0[opening].end {
        let starts_an_item = index == opening + 1 || tokens.before(index, 1) == ",";
        if starts_an_item && tokens.0[index].parent == Some(opening) {
            let after = tokens.0[index].end + 1;
            variables.extend(bound_by(tokens, if tokens.text(after) == ":" { after + 1 } else { index }));
        }
    }
    variables
}

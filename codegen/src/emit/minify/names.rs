//! Gives short names to variables, private members and internal properties.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::scopes::{Scope, find_scopes};
use super::tokens::{Braces, Role, Tokens};

/// The letters that are commonest in the rest of the code come first, since those compress best.
const LETTERS: &[u8] = b"etsnriaolcudhpfmgybwvkxzjqETSNRIAOLCUDHPFMGYBWVKXZJQ";
/// No top-level variable takes one of the first letters, so that every function has them free.
const LOCAL_LETTERS: usize = 8;

/// The text of each token, with short names. The top-level variables that are `kept` stay as they are, and so does
/// every property that has no name among `properties`.
pub(super) fn shorten(
    tokens: &Tokens<'_>,
    kept: &[&str],
    properties: &BTreeMap<&str, String>,
) -> Vec<String> {
    let roles: Vec<_> = (0..tokens.0.len()).map(|index| tokens.role(index)).collect();
    let variables = name_variables(tokens, &roles, kept);
    let private_members = name_private_members(tokens);

    let mut texts = Vec::new();
    for (index, token) in tokens.0.iter().enumerate() {
        let variable = variables.get(&index).map_or(token.text, String::as_str);
        let property = properties.get(token.text).map_or(token.text, String::as_str);
        texts.push(match roles[index] {
            Some(Role::Shorthand) if property != variable => format!("{property}:{variable}"),
            Some(Role::Shorthand | Role::Variable) => variable.to_owned(),
            Some(Role::Property) => property.to_owned(),
            None => private_members.get(&index).map_or(token.text, String::as_str).to_owned(),
        });
    }
    texts
}

/// The new name of each token that has one, by its index.
type NewNames = BTreeMap<usize, String>;

/// A scope renames a word throughout its range, to a name that no other variable has there. A variable that hides
/// another thus takes that one's name, and hides it still. Every scope starts from the same letters, which
/// compresses well.
fn name_variables(tokens: &Tokens<'_>, roles: &[Option<Role>], kept: &[&str]) -> NewNames {
    let mut names = NewNames::new();
    for (place, Scope { range, mut variables }) in find_scopes(tokens).into_iter().enumerate() {
        let uses =
            uses_in(tokens, range, |index| matches!(roles[index], Some(Role::Variable | Role::Shorthand)));
        let mut taken = BTreeSet::new();
        for (word, indices) in &uses {
            taken.insert(names.get(&indices[0]).map_or(*word, String::as_str).to_owned());
        }
        let mut skipped = 0;
        if place == 0 {
            skipped = LOCAL_LETTERS;
            // There are more of these than letters, so the commonest get those.
            variables.sort_by_key(|variable| std::cmp::Reverse(uses[variable].len()));
        }
        let mut free_names = short_names().skip(skipped).filter(|name| !taken.contains(name));
        for variable in variables {
            let indices = &uses[variable];
            if !kept.contains(&variable) && !names.contains_key(&indices[0]) {
                rename(&mut names, indices, free_names.next());
            }
        }
    }
    names
}

fn name_private_members(tokens: &Tokens<'_>) -> NewNames {
    let mut names = NewNames::new();
    for opening in (0..tokens.0.len()).filter(|&index| tokens.braces(index) == Some(Braces::Class)) {
        // A class within another has been named with that one.
        let is_unnamed_member = |index| tokens.text(index).starts_with('#') && !names.contains_key(&index);
        let mut members: Vec<_> =
            uses_in(tokens, opening..tokens.0[opening].end, is_unnamed_member).into_values().collect();
        members.sort();
        let mut free_names = short_names().map(|name| format!("#{name}"));
        for indices in &members {
            rename(&mut names, indices, free_names.next());
        }
    }
    names
}

/// The commonest get the shortest names.
pub(super) fn name_properties<'a>(tokens: &Tokens<'a>, internal: &[&str]) -> BTreeMap<&'a str, String> {
    let is_property = |index| matches!(tokens.role(index), Some(Role::Property | Role::Shorthand));
    let uses = uses_in(tokens, 0..tokens.0.len(), is_property);
    let mut properties: Vec<&str> = uses.keys().copied().filter(|word| internal.contains(word)).collect();
    properties.sort_by_key(|word| std::cmp::Reverse(uses[word].len()));
    properties.into_iter().zip(short_names().filter(|name| !uses.contains_key(name.as_str()))).collect()
}

/// The indices of some of the tokens in a range, by their text.
fn uses_in<'a>(
    tokens: &Tokens<'a>,
    range: Range<usize>,
    is_wanted: impl Fn(usize) -> bool,
) -> BTreeMap<&'a str, Vec<usize>> {
    let mut uses: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for index in range.filter(|&index| is_wanted(index)) {
        uses.entry(tokens.text(index)).or_default().push(index);
    }
    uses
}

fn rename(names: &mut NewNames, indices: &[usize], name: Option<String>) {
    names.extend(indices.iter().filter_map(|&index| Some((index, name.clone()?))));
}

fn short_names() -> impl Iterator<Item = String> {
    (0..).map(short_name).filter(|name| !["do", "if", "in", "of"].contains(&name.as_str()))
}

/// Each letter alone, and then each pair.
fn short_name(index: usize) -> String {
    let mut name = char::from(LETTERS[index % LETTERS.len()]).to_string();
    if index >= LETTERS.len() {
        name += &short_name(index / LETTERS.len() - 1);
    }
    name
}

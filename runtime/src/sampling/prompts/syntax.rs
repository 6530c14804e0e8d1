//! Cuts a prompt into weighted pieces, as AUTOMATIC1111's web UI or ComfyUI does. Neither tool refuses brackets that
//! do not match, and each has its own reading of them. `runtime/web/src/syntax.js` follows the same rules.

use crate::format::PromptSyntax;

/// The weight of round brackets without a number.
const EMPHASIS: f64 = 1.1;
const BREAK: &str = "BREAK";

/// A run of text with one weight.
#[derive(Debug, PartialEq)]
pub struct Piece {
    pub text: String,
    /// It is NaN where the prompt's number is not one.
    pub weight: f64,
}

impl Piece {
    fn new(text: &str, weight: f64) -> Self {
        Self { text: text.into(), weight }
    }

    /// A1111 marks a break by this weight. So inside brackets it is a word again, with a negative weight.
    pub(super) fn is_break(&self) -> bool {
        self.text == BREAK && self.weight == -1.0
    }
}

/// The pieces of a prompt, in order.
pub fn parse(text: &str, syntax: PromptSyntax) -> Vec<Piece> {
    match syntax {
        PromptSyntax::Plain => vec![Piece::new(text, 1.0)],
        PromptSyntax::A1111 => a1111(&without_tags(text)),
        PromptSyntax::Comfy => comfy(text),
    }
}

/// Weights multiply. A bracket that is never closed lasts to the end, and one that closes nothing is text.
fn a1111(mut text: &str) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    // Where each open bracket's pieces start.
    let (mut round, mut square) = (Vec::new(), Vec::new());
    let scale =
        |pieces: &mut [Piece], factor: f64| pieces.iter_mut().for_each(|piece| piece.weight *= factor);
    while !text.is_empty() {
        let (token, weight) = next_token(text);
        text = &text[token.len()..];
        if let Some(escaped) = token.strip_prefix('\\') {
            pieces.push(Piece::new(escaped, 1.0));
        } else if token == "(" {
            round.push(pieces.len());
        } else if token == "[" {
            square.push(pieces.len());
        } else if token.ends_with(')')
            && let Some(start) = round.pop()
        {
            scale(&mut pieces[start..], weight.unwrap_or(EMPHASIS));
        } else if token == "]"
            && let Some(start) = square.pop()
        {
            scale(&mut pieces[start..], 1.0 / EMPHASIS);
        } else {
            push_around_breaks(token, &mut pieces);
        }
    }
    for (starts, factor) in [(round, EMPHASIS), (square, 1.0 / EMPHASIS)] {
        starts.into_iter().for_each(|start| scale(&mut pieces[start..], factor));
    }

    let mut merged: Vec<Piece> = Vec::new();
    for piece in pieces {
        match merged.last_mut() {
            Some(last) if last.weight == piece.weight => last.text += &piece.text,
            _ => merged.push(piece),
        }
    }
    merged
}

/// What a text that is not empty starts with: an escape, a bracket, a weight with its closing bracket, or other text.
fn next_token(text: &str) -> (&str, Option<f64>) {
    const MARKS: [char; 6] = ['\\', '(', ')', '[', ']', ':'];
    if let Some((length, weight)) = leading_weight(text) {
        return (&text[..length], Some(weight));
    }
    let is_escape = text.strip_prefix('\\').is_some_and(|rest| rest.starts_with(&MARKS[..5]));
    let length = if is_escape { 2 } else { text.find(MARKS).unwrap_or(text.len()).max(1) };
    (&text[..length], None)
}

/// The length and the value of a `:1.4)` that a text starts with.
fn leading_weight(text: &str) -> Option<(usize, f64)> {
    let signed = text.strip_prefix(':')?.trim_start();
    let digits = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let after = digits.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let rest = after.trim_start().strip_prefix(')').filter(|_| after.len() < digits.len())?;
    Some((text.len() - rest.len(), signed[..signed.len() - after.len()].parse().unwrap_or(f64::NAN)))
}

/// Where the word `BREAK` stands alone in a text.
fn breaks(text: &str) -> impl Iterator<Item = usize> {
    let places = text.match_indices(BREAK).map(|(at, _)| at);
    places
        .filter(|&at| !text[..at].ends_with(is_in_word) && !text[at + BREAK.len()..].starts_with(is_in_word))
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn push_around_breaks(text: &str, pieces: &mut Vec<Piece>) {
    let mut start = 0;
    for at in breaks(text) {
        pieces.extend([Piece::new(&text[start..at], 1.0), Piece::new(BREAK, -1.0)]);
        start = at + BREAK.len();
    }
    pieces.push(Piece::new(&text[start..], 1.0));
}

/// A1111 takes tags such as `<lora:name:0.8>` out of a prompt before it reads the rest.
fn without_tags(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, after)) = text.split_once('<') {
        kept += before;
        let after_kind = after.trim_start_matches(is_in_word);
        let arguments = after_kind.strip_prefix(':').filter(|_| after_kind.len() < after.len());
        text = match arguments.and_then(|arguments| arguments.split_once('>')) {
            Some((arguments, rest)) if !arguments.is_empty() => rest,
            _ => {
                kept.push('<');
                after
            }
        };
    }
    kept + text
}

/// A number replaces the weights around it. A part is a group only if it starts and ends with a bracket, so one that
/// is never closed is text.
fn comfy(text: &str) -> Vec<Piece> {
    const ESCAPES: [(&str, &str); 2] = [(")", "\0\u{1}"), ("(", "\0\u{2}")];
    let mut hidden = text.to_owned();
    for (bracket, mark) in ESCAPES {
        hidden = hidden.replace(&format!("\\{bracket}"), mark);
    }

    let mut pieces = Vec::new();
    // The parts that are still to be read, last first. Brackets may nest too deeply for recursion.
    let mut pending: Vec<(&str, f64)> =
        outer_parts(&hidden).into_iter().rev().map(|part| (part, 1.0)).collect();
    while let Some((part, weight)) = pending.pop() {
        let Some(inside) = part.strip_prefix('(').and_then(|part| part.strip_suffix(')')) else {
            let text =
                ESCAPES.iter().fold(part.to_owned(), |text, (bracket, mark)| text.replace(mark, bracket));
            pieces.push(Piece { text, weight });
            continue;
        };
        let numbered = inside.rsplit_once(':').filter(|(words, _)| !words.is_empty());
        let numbered = numbered.and_then(|(words, number)| Some((words, number.trim().parse().ok()?)));
        let (inside, weight) = numbered.unwrap_or((inside, weight * EMPHASIS));
        pending.extend(outer_parts(inside).into_iter().rev().map(|part| (part, weight)));
    }
    pieces
}

/// A text's outermost groups in round brackets, and the text between them.
fn outer_parts(text: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let (mut start, mut depth) = (0, 0);
    for (at, bracket) in text.match_indices(['(', ')']) {
        let (change, end) = if bracket == "(" { (1, at) } else { (-1, at + 1) };
        if depth == if bracket == "(" { 0 } else { 1 } {
            parts.push(&text[start..end]);
            start = end;
        }
        depth += change;
    }
    parts.push(&text[start..]);
    parts.retain(|part| !part.is_empty());
    parts
}

/// What a prompt seems to ask for and does not get. Each continues "the prompt".
pub(super) fn surprises(text: &str, syntax: Option<PromptSyntax>) -> Vec<&'static str> {
    let mut surprises = Vec::new();
    let has_break = breaks(text).next().is_some();
    let has_weight = text.match_indices(':').any(|(at, _)| leading_weight(&text[at..]).is_some());
    if syntax == Some(PromptSyntax::Plain)
        && (has_weight || has_break || text.contains("((") || text.contains("[["))
    {
        surprises.push(
            "looks weighted, but is read as plain text; give the option `prompt_syntax` a1111 or comfy",
        );
    }
    if syntax == Some(PromptSyntax::Comfy) && has_break {
        surprises.push("has BREAK, which is a word like any other in ComfyUI's syntax");
    }
    let is_scheduled =
        |after: &str| after.split_once(']').is_some_and(|(inside, _)| inside.contains([':', '|']));
    if syntax == Some(PromptSyntax::A1111)
        && (text.split('[').skip(1).any(is_scheduled) || text.contains(" AND "))
    {
        surprises
            .push("has [from:to:when], [this|that] or AND, which are not implemented, and are read as text");
    }
    if text.contains("<lora:") || text.contains("<lyco:") {
        surprises.push("names a LoRA, which has no effect there; compile with the option `lora`");
    }
    surprises
}

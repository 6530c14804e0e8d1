//! From the texts of a request to rows of ids, with a weight for each.
//!
//! A syntax cuts a text into weighted pieces. Those are tokenized one by one, and their tokens are dealt into chunks
//! that each fit a row. A row is the frame's `before`, a chunk, the frame's `after`, and padding.

mod chunks;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::chunks::{Chunk, chunks};
pub use self::syntax::parse as parse_prompt;
use super::{Settings, inconsistent};
use crate::format::PromptSyntax;
use crate::format::recipe::{
    Action, ControlKind, Frame, NEGATIVE, Overflow, PROMPT, Process, Recipe, Tokenizer, TokenizerKind,
};
use crate::tokenizer::Encoder;
use crate::{Error, Failure};

/// Longer text is refused without being tokenized.
const MAX_PLAIN_BYTES: usize = 1 << 20;
/// The other tools' rules for brackets take quadratic time.
const MAX_WEIGHTED_BYTES: usize = 1 << 14;

/// A function that reads a tokenizer's table.
pub(super) type Tables<'a> = &'a dyn Fn(&Tokenizer) -> Result<Vec<u8>, Error>;

pub(super) struct Prompts<'a> {
    pub(super) syntax: PromptSyntax,
    /// Of each text, by the names of its control and its tokenizer.
    chunks: BTreeMap<(&'a str, &'a str), Vec<Chunk>>,
    /// How many rows the longest text needs, among those that overflow into further rows.
    rows: usize,
    /// Each control whose text does not fit the frame of an encoder of sentences, with the length that it is cut to.
    cut: BTreeMap<&'a str, usize>,
}

impl<'a> Prompts<'a> {
    /// Actions that do not run count too, so that a text which is too long is refused at any guidance.
    pub(super) fn new(recipe: &'a Recipe, settings: &Settings, tables: Tables<'_>) -> Result<Self, Failure> {
        let syntax = settings.prompt_syntax.or(recipe.prompt_syntax).unwrap_or_default();
        if syntax != PromptSyntax::Plain && recipe.prompt_syntax.is_none() {
            let problem = if reads_sentences(recipe) {
                "this model reads a prompt as sentences, and has no weights for words; leave out the option `prompt_syntax`"
            } else if recipe.controls.contains_key(PROMPT) {
                "this artifact cannot weigh a prompt's words; compile it again, or leave out the option `prompt_syntax`"
            } else {
                "this model takes no text; leave out the option `prompt_syntax`"
            };
            return Err(Failure::of_setting("prompt_syntax", problem.into()));
        }

        let mut encoders = BTreeMap::new();
        let mut prompts = Self { syntax, chunks: BTreeMap::new(), rows: 1, cut: BTreeMap::new() };
        for entry in &recipe.actions {
            let Action::Tokenize { control, tokenizer: name, frame, .. } = &entry.action else { continue };
            if room(frame) == 0 {
                return Err(inconsistent("has no room for a prompt"));
            }
            let Some(control) = control else { continue };
            if !recipe.controls.get(control).is_some_and(|own| matches!(own.kind, ControlKind::Text { .. })) {
                return Err(inconsistent(format!("tokenizes {control:?}, which is not a text control")));
            }
            if !encoders.contains_key(name) {
                let Some(tokenizer) = recipe.tokenizers.get(name) else {
                    return Err(inconsistent(format!("names the unknown tokenizer {name:?}")));
                };
                encoders.insert(name, Encoder::new(tokenizer, &tables(tokenizer)?)?);
            }
            let chunks = read(control, text_of(recipe, settings, control), syntax, &encoders[name], frame)?;
            if recipe.tokenizers[name].kind != TokenizerKind::WordBpe && chunks.len() > 1 {
                prompts.cut.insert(control, frame.length);
            }
            if let Some(earlier) = prompts.chunks.insert((control, name), chunks)
                && earlier.iter().any(|chunk| chunk.len() > room(frame))
            {
                return Err(inconsistent(format!("gives {control:?} frames of different lengths")));
            }
        }
        Ok(prompts)
    }

    /// Finds how many rows the actions that run need.
    pub(super) fn count_rows(&mut self, actions: &[&Action]) {
        for action in actions {
            if let Action::Tokenize { control: Some(control), tokenizer, frame, .. } = action
                && matches!(frame.overflow, Overflow::Rows { .. })
            {
                self.rows = self.rows.max(self.chunks[&(control.as_str(), tokenizer.as_str())].len());
            }
        }
    }

    /// How many rows of ids a frame gives.
    pub(super) fn rows(&self, frame: &Frame) -> usize {
        match frame.overflow {
            Overflow::Cut => 1,
            Overflow::Rows { .. } => self.rows,
        }
    }

    /// The rows of a `tokenize` action of the recipe, end to end: their ids, and the weight of each.
    pub(super) fn framed(
        &self,
        control: Option<&str>,
        tokenizer: &str,
        frame: &Frame,
    ) -> (Vec<f32>, Vec<f32>) {
        let chunks = control.map_or(&[][..], |control| &self.chunks[&(control, tokenizer)]);
        let unweighted = |&id: &u32| (id, 1.0);
        let mut tokens = Vec::new();
        for row in 0..self.rows(frame) {
            tokens.extend(frame.before.iter().map(unweighted));
            tokens.extend(chunks.get(row).into_iter().flatten());
            tokens.extend(frame.after.iter().map(unweighted));
            tokens.resize((row + 1) * frame.length, (frame.pad, 1.0));
        }
        tokens.into_iter().map(|(id, weight): (u32, f64)| (id as f32, weight as f32)).unzip()
    }

    /// Says what a prompt seems to ask for and does not get.
    pub(super) fn notes(&self, recipe: &Recipe, settings: &Settings) -> Vec<String> {
        let mut notes = Vec::new();
        for control in [PROMPT, NEGATIVE] {
            let syntax = Some(self.syntax).filter(|_| !reads_sentences(recipe));
            let surprises = syntax::surprises(text_of(recipe, settings, control), syntax);
            if let Some(length) = self.cut.get(control) {
                notes.push(format!("the {} is cut at {length} tokens, as in diffusers", spell(control)));
            }
            for surprise in surprises {
                notes.push(format!("the {} {surprise}", spell(control)));
            }
        }
        notes
    }
}

/// The request's text for a control, or else the recipe's default.
pub(super) fn text_of<'a>(recipe: &'a Recipe, settings: &'a Settings, control: &str) -> &'a str {
    match (settings.text(control), recipe.controls.get(control).map(|control| &control.kind)) {
        (Some(text), _) => text,
        (None, Some(ControlKind::Text { default })) => default,
        (None, _) => "",
    }
}

/// Whether the recipe is a transformer's, to whose encoders brackets are ordinary text under any syntax.
fn reads_sentences(recipe: &Recipe) -> bool {
    recipe.sampling.as_ref().is_some_and(|sampling| matches!(sampling.process, Process::Flow { .. }))
}

fn spell(control: &str) -> &str {
    if control == NEGATIVE { "negative prompt" } else { control }
}

/// How many of a text's ids fit in one row.
fn room(frame: &Frame) -> usize {
    frame.length.saturating_sub(frame.before.len() + frame.after.len())
}

/// A text's chunks. It fails if the frame cannot take them all.
fn read(
    control: &str,
    text: &str,
    syntax: PromptSyntax,
    encoder: &Encoder<'_>,
    frame: &Frame,
) -> Result<Vec<Chunk>, Failure> {
    let max_tokens = match frame.overflow {
        Overflow::Rows { max_tokens } => max_tokens,
        Overflow::Cut => room(frame),
    };
    let refusal = |problem: String| Failure::of_setting(control, format!("the {} {problem}", spell(control)));
    let too_long = |length: String, needed: Option<usize>| Failure {
        limit: Some(max_tokens as u64),
        needed: needed.map(|needed| needed as u64),
        ..refusal(format!(
            "is {length} long, but the model is compiled for {max_tokens} tokens; shorten it, or compile with a \
             larger option `max_tokens`"
        ))
    };
    if text.len() > if syntax == PromptSyntax::Plain { MAX_PLAIN_BYTES } else { MAX_WEIGHTED_BYTES } {
        return Err(too_long(format!("{} bytes", text.len()), None));
    }

    let templated = frame.template.as_ref().map(|[before, after]| format!("{before}{text}{after}"));
    let pieces = syntax::parse(templated.as_deref().unwrap_or(text), syntax);
    if pieces.iter().any(|piece| !(piece.weight as f32).is_finite()) {
        return Err(refusal("has a weight that is not a finite number; write one as in (a cat:1.4)".into()));
    }
    let chunks = chunks(&pieces, syntax, encoder, room(frame));
    if matches!(frame.overflow, Overflow::Rows { .. }) {
        let count = chunks.iter().map(Vec::len).sum();
        if count > max_tokens {
            return Err(too_long(format!("{count} tokens"), Some(count)));
        }
        if chunks.len() > max_tokens.div_ceil(room(frame)) {
            let length = format!("{} chunks of {} tokens", chunks.len(), room(frame));
            return Err(too_long(length, Some(chunks.len() * room(frame))));
        }
    }
    Ok(chunks)
}

/// Gives each token's states its weight, as the syntax's own tool does. `states` is rows of `tokens` tokens. `empty` is
/// one such row for the empty text, which only ComfyUI's syntax has.
pub(super) fn weigh(states: &mut [f32], weights: &[f32], tokens: usize, empty: Option<&[f32]>) {
    let width = states.len() / weights.len();
    let sum = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
    for (row, weights) in states.chunks_mut(tokens * width).zip(weights.chunks(tokens)) {
        if weights.iter().all(|&weight| weight == 1.0) {
            continue;
        }
        let first_sum = sum(row);
        for (index, value) in row.iter_mut().enumerate() {
            let origin = empty.map_or(0.0, |empty| empty[index]);
            *value = origin + weights[index / width] * (*value - origin);
        }
        if empty.is_none() {
            // A1111 brings the whole chunk back to the mean that it had.
            let scale = (first_sum / sum(row)) as f32;
            row.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

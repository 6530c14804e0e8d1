//! A picture's settings, checked against a recipe before anything is loaded.
//!
//! A request settles everything that depends on the settings alone: each control's value, the actions that
//! run, the sampler's table, and the ids of the prompts.

use std::collections::BTreeMap;

use super::table::{self, Table};
use super::{Sampler, Settings, inconsistent};
use crate::format::Offer;
use crate::format::recipe::{
    Action, Conditional, ControlKind, FULL_STRENGTH, Frame, GUIDANCE, GUIDED, IMAGE, MASK, NEGATIVE,
    Overflow, PROMPT, Process, Recipe, STRENGTH, Sampling, Tokenizer,
};
use crate::tokenizer::Encoder;
use crate::{Error, Failure};

/// Longer text is refused without being tokenized.
const MAX_PROMPT_BYTES: usize = 1 << 20;

/// The controls that [`Settings`] can give, in the order in which they are checked.
const SETTINGS: [&str; 6] = [PROMPT, NEGATIVE, GUIDANCE, IMAGE, MASK, STRENGTH];

/// A function that reads a tokenizer's table.
type Tables<'a> = &'a dyn Fn(&Tokenizer) -> Result<Vec<u8>, Error>;

pub(super) struct Request<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) settings: &'a Settings,
    /// The actions whose conditions the request meets, in order.
    pub(super) actions: Vec<&'a Action>,
    pub(super) is_guided: bool,
    /// It is absent where the recipe does not sample.
    pub(super) stepping: Option<Stepping<'a>>,
    /// The value of each number control that has one.
    numbers: BTreeMap<&'a str, f64>,
    /// The ids of each text, by the names of its control and its tokenizer.
    ids: BTreeMap<(&'a str, &'a str), Vec<u32>>,
    /// How many rows the longest text needs, among those that overflow into further rows.
    rows: usize,
}

/// How one picture is sampled.
pub(super) struct Stepping<'a> {
    pub(super) process: &'a Process,
    pub(super) sampler: Sampler,
    /// The steps of the whole schedule. The table of an edit has only the last of them.
    pub(super) steps: u32,
    pub(super) table: Table,
}

/// Fails if a model with this recipe would refuse the settings at every size.
pub fn check_settings(recipe: &Recipe, settings: &Settings, tables: Tables<'_>) -> Result<(), Error> {
    Request::new(recipe, settings, tables)?;
    Ok(())
}

impl<'a> Request<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        settings: &'a Settings,
        tables: Tables<'_>,
    ) -> Result<Self, Failure> {
        check_controls(recipe, settings)?;
        let numbers = numbers(recipe, settings);
        let strength = numbers.get(STRENGTH).copied().unwrap_or(1.0);
        let guidance = numbers.get(GUIDANCE).copied().unwrap_or(1.0);
        let mut stepping = None;
        let mut is_guided = false;
        if let Some(sampling) = &recipe.sampling {
            stepping = Some(Stepping::new(sampling, settings, strength)?);
            is_guided = sampling.guides && guidance > 1.0;
        }
        if !guidance.is_finite() {
            let problem = format!("the guidance is {guidance}; give the option `guidance` a finite number");
            return Err(Failure::of_setting(GUIDANCE, problem));
        }

        let holds = |fact: &str| match fact {
            GUIDED => Ok(is_guided),
            FULL_STRENGTH => Ok(strength == 1.0),
            _ if SETTINGS.contains(&fact) || recipe.controls.contains_key(fact) => Ok(settings.gives(fact)),
            _ => Err(inconsistent(format!("depends on the unknown fact {fact:?}"))),
        };
        let mut actions = Vec::new();
        for Conditional { when, unless, action } in &recipe.actions {
            let mut runs = true;
            for fact in when {
                runs &= holds(fact)?;
            }
            for fact in unless {
                runs &= !holds(fact)?;
            }
            if runs {
                actions.push(action);
            }
        }

        let ids = tokenize(recipe, settings, tables)?;
        let mut rows = 1;
        for action in &actions {
            if let Action::Tokenize { control, tokenizer, frame, .. } = action
                && matches!(frame.overflow, Overflow::Rows { .. })
            {
                rows = rows.max(ids[&(control.as_str(), tokenizer.as_str())].len().div_ceil(room(frame)));
            }
        }
        Ok(Self { recipe, settings, actions, is_guided, stepping, numbers, ids, rows })
    }

    pub(super) fn number(&self, control: &str) -> Option<f64> {
        self.numbers.get(control).copied()
    }

    pub(super) fn stepping(&self) -> Result<&Stepping<'a>, Failure> {
        self.stepping.as_ref().ok_or_else(|| inconsistent("samples, but does not say how"))
    }

    /// The bytes of a picture control, and how many of them a pixel has.
    pub(super) fn picture(&self, control: &str) -> Result<(&'a [u8], usize), Failure> {
        match (self.recipe.controls.get(control).map(|control| &control.kind), self.settings.pixels(control))
        {
            (Some(&ControlKind::Picture { channels }), Some(bytes)) => Ok((bytes, channels)),
            _ => Err(inconsistent(format!("reads {control:?}, which is not a given picture"))),
        }
    }

    /// The bytes of a mask control.
    pub(super) fn mask(&self, control: &str) -> Result<&'a [u8], Failure> {
        match (self.recipe.controls.get(control).map(|control| &control.kind), self.settings.pixels(control))
        {
            (Some(ControlKind::Mask), Some(bytes)) => Ok(bytes),
            _ => Err(inconsistent(format!("reads {control:?}, which is not a given mask"))),
        }
    }

    /// The width and height to paint. Fails unless the picture and the mask have that size.
    pub(super) fn size(&self) -> Result<(u32, u32), Failure> {
        let size = size_in(self.recipe, self.settings)?;
        for (name, control) in &self.recipe.controls {
            let Some(bytes) = self.settings.pixels(name) else { continue };
            let channels = if let ControlKind::Picture { channels } = control.kind { channels } else { 1 };
            let needed = u64::from(size.0) * u64::from(size.1) * channels as u64;
            if bytes.len() as u64 != needed {
                let problem = format!(
                    "the {name} has {} bytes, but at {} it needs {needed}; resize it, or set its size",
                    bytes.len(),
                    crate::format::spell_size(size)
                );
                return Err(Failure { needed: Some(needed), ..Failure::of_setting(name, problem) });
            }
        }
        Ok(size)
    }

    /// How many rows of ids a frame gives.
    pub(super) fn rows(&self, frame: &Frame) -> usize {
        match frame.overflow {
            Overflow::Cut => 1,
            Overflow::Rows { .. } => self.rows,
        }
    }

    /// The rows of ids of a `tokenize` action of the recipe, end to end.
    pub(super) fn framed_ids(&self, control: &str, tokenizer: &str, frame: &Frame) -> Vec<f32> {
        let mut pieces = self.ids[&(control, tokenizer)].chunks(room(frame));
        let mut framed = Vec::new();
        for row in 1..=self.rows(frame) {
            framed.extend(&frame.before);
            framed.extend(pieces.next().unwrap_or_default());
            framed.extend(&frame.after);
            framed.resize(row * frame.length, frame.pad);
        }
        framed.into_iter().map(|id| id as f32).collect()
    }
}

/// The width and height that the settings ask for, or else the recipe's default.
pub(super) fn size_in(recipe: &Recipe, settings: &Settings) -> Result<(u32, u32), Failure> {
    recipe.size(settings.size).map_err(|error| match error {
        Error::Request(problem) => Failure::of_setting("size", problem),
        other => other.into(),
    })
}

/// Refuses a control that the recipe lacks, and a request that lacks a control.
fn check_controls(recipe: &Recipe, settings: &Settings) -> Result<(), Failure> {
    for name in SETTINGS {
        let Some(control) = recipe.controls.get(name) else {
            if settings.gives(name) && settings.text(name) != Some("") {
                return Err(Failure::of_setting(name, not_taken(recipe, name)));
            }
            continue;
        };
        let is_right_kind = match control.kind {
            ControlKind::Text => name == PROMPT || name == NEGATIVE,
            ControlKind::Number { .. } => name == GUIDANCE || name == STRENGTH,
            ControlKind::Picture { channels } => name == IMAGE && (1..=4).contains(&channels),
            ControlKind::Mask => name == MASK,
        };
        if !is_right_kind {
            return Err(inconsistent(format!("gives the control {name:?} the wrong kind")));
        }
    }

    for (name, control) in &recipe.controls {
        if let Some(needed) = &control.needs
            && settings.gives(name)
            && !settings.gives(needed)
        {
            let problem = match (name.as_str(), needed.as_str()) {
                (MASK | STRENGTH, IMAGE) => {
                    "option `mask` and option `strength` edit a picture; give that with the option `image`"
                        .into()
                }
                _ => format!("the option `{name}` has no meaning without the option `{needed}`; give both"),
            };
            return Err(Failure::of_setting(needed, problem));
        }
    }

    let inpaints = recipe.controls.get(MASK).is_some_and(|mask| mask.required);
    for (name, control) in &recipe.controls {
        if control.required && !settings.gives(name) {
            let problem = match name.as_str() {
                IMAGE | MASK if inpaints => "this is an inpainting model, which needs a picture and a mask; \
                                             give the option `image` and the option `mask`"
                    .into(),
                IMAGE => "this model does not paint from noise; give the option `image` a picture".into(),
                _ => format!("this model needs the option `{name}`; give it"),
            };
            return Err(Failure::of_setting(name, problem));
        }
    }
    Ok(())
}

/// Why a setting for which the recipe has no control is refused.
fn not_taken(recipe: &Recipe, name: &str) -> String {
    let runs_a_stage = recipe.actions.iter().any(|entry| matches!(entry.action, Action::Run { .. }));
    match name {
        PROMPT | NEGATIVE | GUIDANCE if !recipe.controls.contains_key(PROMPT) => {
            "this model takes no text; leave out option `prompt`, option `negative` and option `guidance`"
                .into()
        }
        NEGATIVE => "this model takes no negative prompt; leave out the option `negative`".into(),
        IMAGE if runs_a_stage => {
            "this model cannot encode a picture, and paints only from noise; leave out the option `image`"
                .into()
        }
        IMAGE => {
            "this model has no autoencoder, and paints only from noise; leave out the option `image`".into()
        }
        _ => format!("this model takes no {name}; leave out the option `{name}`"),
    }
}

/// The value of each number control: the request's, or else the default where the control has one.
fn numbers<'a>(recipe: &'a Recipe, settings: &Settings) -> BTreeMap<&'a str, f64> {
    let mut numbers = BTreeMap::new();
    for (name, control) in &recipe.controls {
        let ControlKind::Number { default, default_with } = &control.kind else { continue };
        if control.needs.as_ref().is_some_and(|needed| !settings.gives(needed)) {
            continue;
        }
        let other_default = default_with.iter().find(|(other, _)| settings.gives(other));
        let default = other_default.map_or(*default, |(_, &value)| value);
        numbers.insert(name.as_str(), settings.number(name).unwrap_or(default));
    }
    numbers
}

impl<'a> Stepping<'a> {
    fn new(sampling: &'a Sampling, settings: &Settings, strength: f64) -> Result<Self, Failure> {
        let name = match settings.sampler {
            Some(sampler) => sampler.to_string(),
            None => sampling.default_sampler.clone(),
        };
        let refuse_sampler = |problem: String| Failure::of_setting("sampler", problem);
        let steps = settings.steps.unwrap_or(sampling.default_steps);
        let count = f64::from(steps);

        let process = &sampling.process;
        match process {
            Process::Diffusion { prediction, alphas_cumprod, samplers } => {
                let schedule = match samplers.get(&name) {
                    Some(Offer::Schedule(schedule)) => schedule,
                    Some(Offer::Refusal(why)) => return Err(refuse_sampler(why.clone())),
                    None => {
                        let problem = format!("the artifact has no sampler {name:?}; compile it again");
                        return Err(refuse_sampler(problem));
                    }
                };
                let sampler = name.parse()?;
                let skipped = steps.saturating_sub((count * strength) as u32);
                check_strength(strength, steps, skipped)?;
                let table = table::diffusion(
                    alphas_cumprod,
                    *prediction,
                    schedule,
                    sampler,
                    steps as usize,
                    skipped as usize,
                )?;
                Ok(Self { process, sampler, steps, table })
            }
            &Process::Flow { training_steps, shift } => {
                let sampler = Sampler::Euler;
                if name != sampler.to_string() {
                    return Err(refuse_sampler(format!(
                        "this model follows a flow, which {name} cannot sample; give the option `sampler` {sampler}"
                    )));
                }
                let skipped = (count - count * strength) as u32;
                check_strength(strength, steps, skipped)?;
                let table = table::flow(training_steps, shift, steps as usize, skipped as usize)?;
                Ok(Self { process, sampler, steps, table })
            }
        }
    }
}

fn check_strength(strength: f64, steps: u32, skipped: u32) -> Result<(), Failure> {
    if !(strength > 0.0 && strength <= 1.0) {
        let problem =
            format!("the strength is {strength}; give the option `strength` above 0, and at most 1");
        return Err(Failure::of_setting(STRENGTH, problem));
    }
    if steps > 0 && skipped >= steps {
        let problem = format!(
            "a strength of {strength} leaves none of {steps} steps; raise the option `strength` or the option `steps`"
        );
        return Err(Failure::of_setting(STRENGTH, problem));
    }
    Ok(())
}

/// How many of a text's ids fit in one row.
fn room(frame: &Frame) -> usize {
    frame.length.saturating_sub(frame.before.len() + frame.after.len())
}

/// The ids for every `tokenize` action, by the names of its control and its tokenizer. Actions that do not run
/// count too, so that a text which is too long is refused at any guidance.
fn tokenize<'a>(
    recipe: &'a Recipe,
    settings: &Settings,
    tables: Tables<'_>,
) -> Result<BTreeMap<(&'a str, &'a str), Vec<u32>>, Failure> {
    let mut encoders = BTreeMap::new();
    let mut all_ids = BTreeMap::new();
    for entry in &recipe.actions {
        let Action::Tokenize { control, tokenizer: name, frame, .. } = &entry.action else { continue };
        if !recipe.controls.get(control).is_some_and(|control| matches!(control.kind, ControlKind::Text)) {
            return Err(inconsistent(format!("tokenizes {control:?}, which is not a text control")));
        }
        if room(frame) == 0 {
            return Err(inconsistent("has no room for a prompt"));
        }
        if !encoders.contains_key(name) {
            let Some(tokenizer) = recipe.tokenizers.get(name) else {
                return Err(inconsistent(format!("names the unknown tokenizer {name:?}")));
            };
            encoders.insert(name, Encoder::new(tokenizer, &tables(tokenizer)?)?);
        }

        let text = settings.text(control).unwrap_or_default();
        if text.len() > MAX_PROMPT_BYTES {
            let max_tokens = match frame.overflow {
                Overflow::Rows { max_tokens } => max_tokens,
                Overflow::Cut => room(frame),
            };
            return Err(too_long(control, format!("{} bytes", text.len()), max_tokens));
        }
        let key = (control.as_str(), name.as_str());
        let count = all_ids.entry(key).or_insert_with(|| encoders[name].encode(text)).len();
        if let Overflow::Rows { max_tokens } = frame.overflow
            && count > max_tokens
        {
            let failure = too_long(control, format!("{count} tokens"), max_tokens);
            return Err(Failure { needed: Some(count as u64), ..failure });
        }
    }
    Ok(all_ids)
}

fn too_long(control: &str, length: String, max_tokens: usize) -> Failure {
    let which = if control == NEGATIVE { "negative prompt" } else { control };
    let problem = format!(
        "the {which} is {length} long, but the model is compiled for {max_tokens} tokens; shorten it, or compile \
         with a larger option `max_tokens`"
    );
    Failure { limit: Some(max_tokens as u64), ..Failure::of_setting(control, problem) }
}

//! A picture's settings, checked against a recipe before anything is loaded.
//!
//! A request settles everything that depends on the settings alone: each control's value, the actions that
//! run, the sampler's table, and the ids of the prompts.

use std::collections::BTreeMap;

use super::hires::Hires;
use super::prompts::{Prompts, Tables, text_of};
use super::references::{self, Reference};
use super::stepping::Stepping;
use super::{Hint, Settings, hints, inconsistent};
use crate::adapters::Mix;
use crate::format::PromptSyntax;
use crate::format::recipe::{
    ADAPTERS, Action, COMFY, Conditional, ControlKind, FULL_STRENGTH, GUIDANCE, GUIDED, IMAGE, MASK,
    NEGATIVE, PROMPT, REFERENCE, Recipe, STRENGTH,
};
use crate::{Error, Failure};

/// The controls that [`Settings`] can give, in the order in which they are checked.
const SETTINGS: [&str; 7] = [PROMPT, NEGATIVE, GUIDANCE, IMAGE, MASK, STRENGTH, REFERENCE];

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
    pub(super) prompts: Prompts<'a>,
    pub(super) mix: Mix,
}

/// Fails if a model with this recipe would refuse the settings at every size. Otherwise it gives the notes that the
/// picture would have.
pub fn check_settings(
    recipe: &Recipe,
    settings: &Settings,
    tables: Tables<'_>,
) -> Result<Vec<String>, Error> {
    let request = Request::new(recipe, settings, tables)?;
    if let Some(hires) = settings.hires {
        Request::new(recipe, &hires.settings(recipe, settings)?, tables).map_err(Hires::blame)?;
    }
    Ok(request.notes())
}

/// The adapters that the settings choose. Fails unless each is among the `names`.
pub(crate) fn mix<'a>(
    names: impl IntoIterator<Item = &'a String>,
    settings: &Settings,
) -> Result<Mix, Failure> {
    let names = Vec::from_iter(names);
    for (name, weight) in &settings.adapters {
        let problem = if names.is_empty() {
            format!("the model has no adapter {name:?}, nor any other; compile it with the option `adapter`")
        } else if !names.contains(&name) {
            format!("the model has no adapter {name:?}; choose among {names:?}")
        } else if !weight.is_finite() {
            format!("the adapter {name:?} has the weight {weight}; give it a finite one")
        } else {
            continue;
        };
        return Err(Failure::of_setting(ADAPTERS, problem));
    }
    Ok(settings.adapters.clone())
}

impl<'a> Request<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        settings: &'a Settings,
        tables: Tables<'_>,
    ) -> Result<Self, Failure> {
        check_controls(recipe, settings)?;
        references::check_count(recipe, settings)?;
        hints::check(recipe, settings)?;
        let mix = match recipe.controls.get(ADAPTERS).map(|control| &control.kind) {
            Some(ControlKind::Adapters { names }) => mix(names, settings)?,
            _ => mix([], settings)?,
        };
        let numbers = numbers(recipe, settings);
        let strength = numbers.get(STRENGTH).copied().unwrap_or(1.0);
        let guidance = numbers.get(GUIDANCE).copied().unwrap_or(1.0);
        let mut stepping = None;
        let mut is_guided = false;
        if let Some(sampling) = &recipe.sampling {
            stepping = Some(Stepping::new(sampling, settings, strength, size_in(recipe, settings).ok())?);
            is_guided = sampling.guides && guidance + sampling.guidance_offset > 1.0;
        }
        if !guidance.is_finite() {
            let problem = format!("the guidance is {guidance}; give the option `guidance` a finite number");
            return Err(Failure::of_setting(GUIDANCE, problem));
        }

        let mut prompts = Prompts::new(recipe, settings, tables)?;
        let holds = |fact: &str| match fact {
            COMFY => Ok(prompts.syntax == PromptSyntax::Comfy),
            _ if !text_of(recipe, settings, fact).is_empty() => Ok(true),
            GUIDED => Ok(is_guided),
            FULL_STRENGTH => Ok(strength == 1.0),
            _ if SETTINGS.contains(&fact) || recipe.controls.contains_key(fact) => Ok(settings.gives(fact)),
            _ => match fact.split_once('.').map(|(control, count)| (control, count.parse())) {
                Some((REFERENCE, Ok(count))) => Ok(settings.references.len() >= count),
                _ => Err(inconsistent(format!("depends on the unknown fact {fact:?}"))),
            },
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

        prompts.count_rows(&actions);
        Ok(Self { recipe, settings, actions, is_guided, stepping, numbers, prompts, mix })
    }

    /// What the caller should know about how the settings were taken.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = self.prompts.notes(self.recipe, self.settings);
        if let Some(stepping) = &self.stepping {
            notes.extend(stepping.notes(self.settings, self.number(STRENGTH).unwrap_or(1.0)));
            let steps = stepping.table.steps.len();
            for (number, hint) in (1..).zip(&self.settings.hints) {
                if hint.has_effect() && (0..steps).all(|step| hint.scale_at(step, steps) == 0.0) {
                    notes.push(format!(
                        "the range of hint {number} holds no whole step of {steps}, so it has no effect"
                    ));
                }
            }
        }
        let is_read =
            |action: &&Action| matches!(action, Action::Number { control, .. } if control == GUIDANCE);
        if self.number(GUIDANCE) > Some(1.0) && !self.is_guided && !self.actions.iter().any(is_read) {
            notes.push("the option `guidance` has no effect on a distilled model, as in diffusers".into());
        }
        notes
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

    pub(super) fn reference(&self, index: usize) -> Result<&'a Reference, Failure> {
        self.settings.references.get(index).ok_or_else(|| inconsistent("reads a reference that is not given"))
    }

    pub(super) fn hint(&self, index: usize) -> Result<&'a Hint, Failure> {
        self.settings.hints.get(index).ok_or_else(|| inconsistent("reads a hint that is not given"))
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
}

/// The width and height that the settings ask for, or else those of their first reference or hint, or else the recipe's default.
pub(super) fn size_in(recipe: &Recipe, settings: &Settings) -> Result<(u32, u32), Failure> {
    if let Some(tiles) = &recipe.tiles {
        return tiles.given_size(settings);
    }
    let of_reference = settings.references.first().and_then(|first| first.size(recipe).ok());
    let of_hint = settings.hints.iter().find(|hint| hint.has_effect()).map(|first| first.size);
    recipe
        .size(settings.size.or(of_reference.or(of_hint).filter(|size| recipe.sizes.contains(size))))
        .map_err(|error| match error {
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
            ControlKind::Text { .. } => name == PROMPT || name == NEGATIVE,
            ControlKind::Number { .. } => name == GUIDANCE || name == STRENGTH,
            ControlKind::Picture { channels } => name == IMAGE && (1..=4).contains(&channels),
            ControlKind::Mask => name == MASK,
            ControlKind::References { .. } => name == REFERENCE,
            ControlKind::Hints { .. } | ControlKind::Adapters { .. } | ControlKind::Hires => false,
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
        IMAGE | MASK | STRENGTH if recipe.controls.contains_key(REFERENCE) => format!(
            "this model takes no option `{name}`, since it edits by references; give the picture as the option `reference`"
        ),
        IMAGE if runs_a_stage => {
            "this model cannot encode a picture, and paints only from noise; leave out the option `image`, or compile it with an \
             autoencoder that has its encoder"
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

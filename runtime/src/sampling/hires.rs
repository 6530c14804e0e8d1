//! A second pass: the finished picture is enlarged, and then edited at its new size with the same seed.

use super::request::size_in;
use super::resize::resized;
use super::{Picture, Settings};
use crate::Failure;
use crate::format::recipe::{HIRES, MASK, Recipe, STRENGTH};

const DEFAULT_STRENGTH: f64 = 0.5;

/// The settings of a second pass, which people call a hires fix.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Hires {
    pub(super) size: (u32, u32),
    strength: f64,
    steps: Option<u32>,
}

impl Hires {
    /// The size of the finished picture, which must be one that the artifact was compiled for.
    pub fn new(width: u32, height: u32) -> Self {
        Self { size: (width, height), strength: DEFAULT_STRENGTH, steps: None }
    }

    /// The share of its steps that the pass takes, up to 1. The default is 0.5.
    pub fn strength(self, strength: f64) -> Self {
        Self { strength, ..self }
    }

    /// The steps of its whole schedule. The default is those of the first pass.
    pub fn steps(self, steps: u32) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// The settings of the pass, with an empty picture to start from.
    pub(super) fn settings(self, recipe: &Recipe, first: &Settings) -> Result<Settings, Failure> {
        let problem = if recipe.sampling.is_none() {
            "this model takes no steps, so it has no second pass; leave out the option `hires`"
        } else if !recipe.controls.contains_key(STRENGTH) {
            "this model cannot start from a picture, which a second pass does; leave out the option `hires`"
        } else if first.gives(MASK) {
            "a second pass would repaint what the mask keeps; leave out the option `hires` or the option `mask`"
        } else if !recipe.controls.contains_key(HIRES) {
            "this model has one size, and a second pass needs another; compile it with the option `size` for each"
        } else {
            let second = Settings { hires: None, steps: self.steps.or(first.steps), ..first.clone() };
            let second = second.size(self.size.0, self.size.1).strength(self.strength).image(Vec::new());
            return size_in(recipe, &second).map(|_| second);
        };
        Err(Failure::of_setting(HIRES, problem.into()))
    }

    /// Makes a refusal of the pass's steps or strength name the pass's own options.
    pub(super) fn blame(failure: Failure) -> Failure {
        if !matches!(failure.setting.as_deref(), Some(STRENGTH | "steps")) {
            return failure;
        }
        let problem = failure.to_string().replace("option `st", "option `hires_st");
        Failure {
            limit: failure.limit,
            needed: failure.needed,
            ..Failure::of_setting(HIRES, format!("in the second pass, {problem}"))
        }
    }

    /// The picture that the pass starts from.
    pub(super) fn enlarged(self, first: &Picture) -> Vec<u8> {
        resized(&first.pixels, (first.width, first.height), self.size).into_owned()
    }
}

//! The pictures that ControlNets steer by.

use std::borrow::Cow;

use super::Settings;
use super::resize::resized;
use crate::Failure;
use crate::format::recipe::{CONTROL, ControlKind, Recipe};

/// A picture that a ControlNet steers by, such as edges, a depth map or a pose.
#[derive(Clone, Debug)]
#[must_use]
pub struct Hint {
    pub(super) size: (u32, u32),
    pixels: Vec<u8>,
    scale: f32,
    range: (f64, f64),
}

impl Hint {
    /// RGB bytes in rows from the top. A hint of another size than the picture's is resized, as in diffusers.
    pub fn new(width: u32, height: u32, pixels: Vec<u8>) -> Self {
        Self { size: (width, height), pixels, scale: 1.0, range: (0.0, 1.0) }
    }

    /// The hint of a ControlNet that is to have no effect.
    pub fn none() -> Self {
        Self::new(1, 1, vec![0; 3]).scale(0.0)
    }

    /// How hard it steers. The default is 1.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The share of the steps after which it starts, and that at which it ends. The default is 0 and 1.
    pub fn range(self, start: f64, end: f64) -> Self {
        Self { range: (start, end), ..self }
    }

    pub(super) fn has_effect(&self) -> bool {
        self.scale != 0.0
    }

    /// Its scale in one of so many steps.
    pub(super) fn scale_at(&self, step: usize, steps: usize) -> f32 {
        let share = |step: usize| step as f64 / steps as f64;
        if share(step) >= self.range.0 && share(step + 1) <= self.range.1 { self.scale } else { 0.0 }
    }

    pub(super) fn pixels_at(&self, size: (u32, u32)) -> Cow<'_, [u8]> {
        resized(&self.pixels, self.size, size)
    }

    fn problem(&self) -> Option<String> {
        let Self { size: (width, height), scale, range: (start, end), .. } = *self;
        let bytes = self.pixels.len();
        if bytes == 0 || bytes as u128 != 3 * u128::from(width) * u128::from(height) {
            Some(format!("a hint of {width}x{height} has {bytes} bytes; give three for each pixel"))
        } else if !scale.is_finite() {
            Some(format!("a hint's scale is {scale}; give the option `control` a finite one"))
        } else if !(0.0 <= start && start < end && end <= 1.0) {
            Some(format!(
                "a hint's range is {start} to {end}; give the option `control_range` a start below its end, both from 0 to 1"
            ))
        } else {
            None
        }
    }
}

/// Fails unless the settings have no hint, or a valid one for each ControlNet.
pub(super) fn check(recipe: &Recipe, settings: &Settings) -> Result<(), Failure> {
    let refusal = |problem: String| Err(Failure::of_setting(CONTROL, problem));
    let given = settings.hints.len();
    match recipe.controls.get(CONTROL).map(|control| &control.kind) {
        _ if given == 0 => Ok(()),
        Some(&ControlKind::Hints { count }) if count == given => {
            settings.hints.iter().find_map(Hint::problem).map_or(Ok(()), refusal)
        }
        Some(ControlKind::Hints { count }) => refusal(format!(
            "the number of hints is {given}, but that of the model's ControlNets is {count}; give the option `control` \
             once for each, in order. A scale of 0 turns one off"
        )),
        _ => refusal(
            "this model has no ControlNet to take a hint; compile it with the option `controlnet`, or leave out the \
             option `control`"
                .into(),
        ),
    }
}

//! A picture's settings, checked against the model before anything is loaded.

use super::prompt::Prompts;
use super::table::{self, Table};
use super::{Sampler, Settings};
use crate::Error;
use crate::format::{Offer, Sampling, Tokenizer};

/// diffusers' strength for image to image. With a mask it is 1.
const DEFAULT_STRENGTH: f64 = 0.8;

/// Reads a tokenizer's table.
type Tables<'a> = &'a dyn Fn(&Tokenizer) -> Result<Vec<u8>, Error>;

pub(super) struct Request<'a> {
    pub(super) sampler: Sampler,
    pub(super) steps: u32,
    pub(super) table: Table,
    /// For an edit.
    pub(super) strength: Option<f64>,
    /// For a model that takes text.
    pub(super) prompts: Option<Prompts<'a>>,
}

/// Fails if a model that samples so would refuse the settings at every size.
pub fn check_settings(sampling: &Sampling, settings: &Settings, tables: Tables<'_>) -> Result<(), Error> {
    Request::new(sampling, settings, tables).map(drop)
}

impl<'a> Request<'a> {
    pub(super) fn new(
        sampling: &'a Sampling,
        settings: &Settings,
        tables: Tables<'_>,
    ) -> Result<Self, Error> {
        let refuse = |problem: &str| Err(Error::Request(problem.into()));
        let (has_image, has_mask) = (settings.image.is_some(), settings.mask.is_some());
        let has_text = settings.prompt.iter().chain(&settings.negative).any(|text| !text.is_empty());
        if sampling.text.is_none() && (has_text || settings.guidance.is_some()) {
            return refuse("this model takes no text; leave out --prompt, --negative and --guidance");
        }
        if sampling.latents.is_none() && has_image {
            return refuse("this model has no autoencoder, and paints only from noise; leave out --image");
        }
        if !has_image && (has_mask || settings.strength.is_some()) {
            return refuse("--mask and --strength edit a picture; give that with --image");
        }
        if sampling.latents.as_ref().is_some_and(|latents| latents.inpaints) && !has_mask {
            return refuse(
                "this is an inpainting model, which needs a picture and a mask; give --image and --mask",
            );
        }

        let name =
            settings.sampler.map_or_else(|| sampling.default_sampler.clone(), |sampler| sampler.to_string());
        let schedule = match sampling.samplers.get(&name) {
            Some(Offer::Schedule(schedule)) => schedule,
            Some(Offer::Refusal(why)) => return refuse(why),
            None => return refuse(&format!("the artifact has no sampler {name:?}; compile it again")),
        };
        let (sampler, steps) = (name.parse()?, settings.steps.unwrap_or(sampling.default_steps));
        let strength =
            has_image.then(|| settings.strength.unwrap_or(if has_mask { 1.0 } else { DEFAULT_STRENGTH }));
        let share = strength.unwrap_or(1.0);
        if !(share > 0.0 && share <= 1.0) {
            return refuse(&format!("the strength is {share}; give --strength above 0, and at most 1"));
        }
        let taken = (f64::from(steps) * share) as u32;
        if taken == 0 && steps > 0 {
            return refuse(&format!(
                "a strength of {share} leaves none of {steps} steps; raise --strength or --steps"
            ));
        }
        let table = table::build(sampling, schedule, sampler, steps as usize, (steps - taken) as usize)?;
        let prompts = sampling.text.as_ref().map(|text| Prompts::new(text, settings, tables)).transpose()?;
        Ok(Self { sampler, steps, table, strength, prompts })
    }
}

//! The sampler and the steps that a request's settings come to.

use std::collections::BTreeMap;

use super::table::{self, Table};
use super::{Sampler, Settings};
use crate::Failure;
use crate::format::recipe::{MASK, Process, STRENGTH, Sampling};
use crate::format::{Offer, Schedule, Sigmas, Spacing};

/// A run from pure noise that starts below this share of the training timesteps gets a note.
const LATE_START: f32 = 0.9;

/// How one picture is sampled.
pub(super) struct Stepping<'a> {
    pub(super) process: &'a Process,
    pub(super) sampler: Sampler,
    /// The steps of the whole schedule. The table of an edit has only the last of them.
    pub(super) steps: u32,
    pub(super) table: Table,
}

impl<'a> Stepping<'a> {
    /// `size` is that of the picture, unless the request will be refused for it.
    pub(super) fn new(
        sampling: &'a Sampling,
        settings: &Settings,
        strength: f64,
        size: Option<(u32, u32)>,
    ) -> Result<Self, Failure> {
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
                let mut schedule =
                    respaced(samplers, sampler, schedule.clone(), settings.spacing, settings.sigmas);
                schedule.skip_prk_steps |= schedule.inpaints_without_prk && settings.gives(MASK);
                let skipped = steps.saturating_sub((count * strength) as u32);
                check_strength(strength, steps, skipped)?;
                let table = table::diffusion(
                    alphas_cumprod,
                    *prediction,
                    &schedule,
                    sampler,
                    steps as usize,
                    skipped as usize,
                )?;
                Ok(Self { process, sampler, steps, table })
            }
            &Process::Flow { training_steps, shift, ref shifts, last, takes_sigma, is_reversed } => {
                let sampler = Sampler::Euler;
                if name != sampler.to_string() {
                    return Err(refuse_sampler(format!(
                        "this model follows a flow, which {name} cannot sample; give the option `sampler` {sampler}"
                    )));
                }
                let skipped = (count - count * strength) as u32;
                check_strength(strength, steps, skipped)?;
                let own = shifts.iter().find(|own| Some(own.size) == size);
                let shift = own.map_or(shift, |own| (own.base + own.per_step * count).exp());
                let time_scale = if takes_sigma { 1.0 } else { training_steps as f32 };
                let flow = table::Flow { training_steps, time_scale, shift, last, is_reversed };
                let table = table::flow(flow, steps as usize, skipped as usize)?;
                Ok(Self { process, sampler, steps, table })
            }
        }
    }

    /// Says where the steps follow diffusers, and yet are unlikely to be what was meant.
    pub(super) fn notes(&self, settings: &Settings, strength: f64) -> Vec<String> {
        let mut notes = Vec::new();
        let sampler = self.sampler;
        let is_diffusion = matches!(self.process, Process::Diffusion { .. });
        for (option, is_ignored) in [
            ("spacing", settings.spacing.is_some() && !(is_diffusion && sampler.has_spacing())),
            ("sigmas", settings.sigmas.is_some() && !(is_diffusion && sampler.has_sigmas())),
        ] {
            if is_ignored {
                notes.push(format!("the option `{option}` has no effect on {sampler}, as in diffusers"));
            }
        }
        let first = self.table.steps[0].timestep;
        if let Process::Diffusion { alphas_cumprod, .. } = self.process
            && strength == 1.0
            && first < LATE_START * alphas_cumprod.len() as f32
        {
            notes.push(format!(
                "the run starts at timestep {first:.0}, far from the last, {}; a model for few steps, such as a Turbo or \
                 a Lightning, needs the option `spacing` trailing",
                alphas_cumprod.len() - 1
            ));
        }
        notes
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

/// A sampler's schedule with another spacing of its timesteps or of σ, as far as the sampler has those.
pub fn respaced(
    samplers: &BTreeMap<String, Offer>,
    sampler: Sampler,
    mut schedule: Schedule,
    spacing: Option<Spacing>,
    sigmas: Option<Sigmas>,
) -> Schedule {
    schedule.spacing = spacing.unwrap_or(schedule.spacing);
    if let Some(sigmas) = sigmas.filter(|_| sampler.has_sigmas()) {
        // Whether DPM-Solver++ rounds Karras's timesteps depends on the betas, which only this offer still tells.
        let karras = samplers.get(&Sampler::DpmPlusPlus2mKarras.to_string());
        let rounds = matches!(karras, Some(Offer::Schedule(karras)) if karras.solver.rounds_timesteps);
        schedule.solver.rounds_timesteps = sigmas == Sigmas::Karras && rounds;
        schedule.sigmas = sigmas;
    }
    schedule
}

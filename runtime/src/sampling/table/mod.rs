//! Each sampler as a table: a timestep and a row of coefficients for every step.

mod curve;
mod discrete;
mod multistep;
mod pndm;
mod sigmas;
mod spacing;
#[cfg(test)]
mod tests;

use super::{Sampler, inconsistent};
use crate::Failure;
use crate::format::{Prediction, Schedule};

/// No flow is trained on more timesteps. The bound keeps a damaged recipe from making a huge table.
const MOST_TRAINING_STEPS: u32 = 1 << 20;

/// One step of any sampler. `docs/artifact.md` has the formula.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coefficients {
    clean_from_sample: f32,
    clean_from_prediction: f32,
    clip: f32,
    sample: f32,
    clean: f32,
    prediction: f32,
    noise: f32,
    history: [Slot; Self::SLOTS],
}

/// A plane that a sampler keeps between steps. The default leaves it alone.
#[derive(Clone, Copy, Debug)]
struct Slot {
    /// Its share of the next sample, before it is updated.
    weight: f32,
    keep: f32,
    from_sample: f32,
    from_prediction: f32,
}

impl Default for Slot {
    fn default() -> Self {
        Self { weight: 0.0, keep: 1.0, from_sample: 0.0, from_prediction: 0.0 }
    }
}

impl Slot {
    fn store(&mut self, from_sample: f32, from_prediction: f32) {
        *self = Self { keep: 0.0, from_sample, from_prediction, ..*self };
    }
}

impl Coefficients {
    /// What a row starts with, as the sampler's kernel receives it.
    pub const NAMES: [&str; 11] = [
        "guidance",
        "clean_from_sample",
        "clean_from_prediction",
        "clip",
        "sample",
        "clean",
        "prediction",
        "noise",
        "original",
        "first_noise",
        "input",
    ];
    /// What follows for each plane of history.
    pub const SLOT_NAMES: [&str; 4] = ["weight", "keep", "from_sample", "from_prediction"];
    /// The planes of history. PNDM's Runge-Kutta start needs the most.
    pub const SLOTS: usize = 5;
    /// The numbers in a row.
    pub const LENGTH: usize = Self::NAMES.len() + Self::SLOTS * Self::SLOT_NAMES.len();
}

/// A noisy sample is `signal · clean + noise · ε`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) signal: f32,
    pub(super) noise: f32,
}

impl Level {
    fn at(alpha: f32) -> Self {
        Self { signal: alpha.sqrt(), noise: (1.0 - alpha).sqrt() }
    }
}

pub(super) struct Step {
    pub(super) timestep: f32,
    /// Of the sample that the step starts from.
    pub(super) level: Level,
    /// What that sample is multiplied by for the denoiser.
    pub(super) input_scale: f32,
    pub(super) draws_noise: bool,
    coefficients: Coefficients,
}

pub(super) struct Table {
    /// At least one.
    pub(super) steps: Vec<Step>,
    /// Of the first sample, where that is pure noise.
    first_deviation: f32,
}

impl Table {
    /// The noise at the first deviation, or else the original with as much noise as the first step expects.
    pub(super) fn first_state(&self, noise: &[f32], original: Option<&[f32]>) -> Vec<f32> {
        let Some(original) = original else {
            return noise.iter().map(|value| value * self.first_deviation).collect();
        };
        let level = self.steps[0].level;
        original.iter().zip(noise).map(|(clean, noise)| level.signal * clean + level.noise * noise).collect()
    }

    /// A step's coefficients, in the order of [`Coefficients::NAMES`].
    pub(super) fn row(&self, index: usize, guidance: f32) -> Vec<f32> {
        let (c, next) = (self.steps[index].coefficients, self.steps.get(index + 1));
        let (level, input) = next.map_or((Level::at(1.0), 1.0), |next| (next.level, next.input_scale));
        let mut row = vec![guidance, c.clean_from_sample, c.clean_from_prediction, c.clip];
        row.extend([c.sample, c.clean, c.prediction, c.noise, level.signal, level.noise, input]);
        row.extend(
            c.history
                .iter()
                .flat_map(|slot| [slot.weight, slot.keep, slot.from_sample, slot.from_prediction]),
        );
        row
    }
}

/// What each sampler's table is made from.
struct Course<'a> {
    schedule: &'a Schedule,
    prediction: Prediction,
    /// ᾱ for each training timestep.
    alphas: Vec<f32>,
    count: usize,
    /// The steps that an edit leaves out at the start: fewer than `count`.
    skipped: usize,
}

impl Course<'_> {
    /// The coefficients that recover the clean sample, which every sampler starts from.
    fn denoise(&self, Level { signal, noise }: Level) -> Coefficients {
        let (clean_from_sample, clean_from_prediction) = match self.prediction {
            Prediction::Epsilon => (1.0 / signal, -noise / signal),
            Prediction::VPrediction => (signal, -noise),
            Prediction::Sample => (0.0, 1.0),
        };
        let clip = self.schedule.clip.unwrap_or(f32::MAX);
        Coefficients { clean_from_sample, clean_from_prediction, clip, ..Default::default() }
    }

    /// The shares of the sample and of the prediction in the predicted noise, which clipping does not affect.
    fn noise_shares(&self, Level { signal, noise }: Level) -> (f32, f32) {
        match self.prediction {
            Prediction::Epsilon => (0.0, 1.0),
            Prediction::VPrediction => (noise, signal),
            Prediction::Sample => (1.0 / noise, -signal / noise),
        }
    }

    /// A step at a training timestep, of a sampler whose samples the denoiser takes as they are.
    fn step(&self, timestep: usize, coefficients: Coefficients, draws_noise: bool) -> Step {
        let level = Level::at(self.alphas[timestep]);
        Step { timestep: timestep as f32, level, input_scale: 1.0, draws_noise, coefficients }
    }
}

/// The refusal of a count of steps that is not from 1 to `most`.
fn wrong_count(problem: String, count: usize, most: usize) -> Failure {
    Failure { limit: Some(most as u64), needed: Some(count as u64), ..Failure::of_setting("steps", problem) }
}

/// A recipe's flow, at one size.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub(super) training_steps: u32,
    /// What σ is multiplied by to give a step's time.
    pub(super) time_scale: f32,
    pub(super) shift: f64,
    pub(super) last: Option<f64>,
    pub(super) is_reversed: bool,
}

/// Euler's steps along a flow, from σ = 1 to 0, without the first `skipped`.
pub(super) fn flow(flow: Flow, count: usize, skipped: usize) -> Result<Table, Failure> {
    let Flow { training_steps, time_scale, shift, last, is_reversed } = flow;
    let impossible = || inconsistent("has an impossible flow");
    if !(1..=MOST_TRAINING_STEPS).contains(&training_steps) || shift <= 0.0 {
        return Err(impossible());
    }
    let most = training_steps as usize;
    if !(1..=most).contains(&count) {
        return Err(wrong_count(format!("this model takes 1 to {most} steps, not {count}"), count, most));
    }
    let sigma_at = |index: usize| {
        let time = match last {
            Some(last) if index < count => 1.0 - (1.0 - last) * index as f64 / (count - 1).max(1) as f64,
            _ => 1.0 - index as f64 / count as f64,
        };
        (shift * time / (1.0 + (shift - 1.0) * time)) as f32
    };
    let mut steps = Vec::new();
    for index in skipped..count {
        let sigma = sigma_at(index);
        if !sigma.is_finite() {
            return Err(impossible());
        }
        let fall = sigma - sigma_at(index + 1);
        let (time, slope_share) = if is_reversed { (1.0 - sigma, fall) } else { (sigma, -fall) };
        steps.push(Step {
            timestep: time_scale * time,
            level: Level { signal: 1.0 - sigma, noise: sigma },
            input_scale: 1.0,
            draws_noise: false,
            coefficients: Coefficients { sample: 1.0, prediction: slope_share, ..Default::default() },
        });
    }
    Ok(Table { steps, first_deviation: 1.0 })
}

/// A sampler's steps through a diffusion, without the first `skipped`.
pub(super) fn diffusion(
    alphas_cumprod: &[f32],
    prediction: Prediction,
    schedule: &Schedule,
    sampler: Sampler,
    count: usize,
    skipped: usize,
) -> Result<Table, Failure> {
    let mut alphas = alphas_cumprod.to_vec();
    let most = alphas.len();
    if !(1..=most).contains(&count) || most < 2 {
        return Err(wrong_count(format!("this model takes 1 to {most} steps, not {count}"), count, most));
    }
    if schedule.zero_snr {
        let (first, last) = (alphas[0].sqrt(), alphas[alphas.len() - 1].sqrt());
        alphas
            .iter_mut()
            .for_each(|alpha| *alpha = ((alpha.sqrt() - last) * (first / (first - last))).powi(2));
    }

    let course = Course { schedule, prediction, alphas, count, skipped };
    let plain = |steps| Table { steps, first_deviation: 1.0 };
    let table = match sampler {
        Sampler::Ddpm => plain(discrete::ddpm(&course)?),
        Sampler::Ddim => plain(discrete::ddim(&course)?),
        Sampler::Lcm => plain(discrete::lcm(&course)?),
        Sampler::Pndm => plain(pndm::pndm(&course)?),
        Sampler::Euler | Sampler::EulerAncestral => {
            sigmas::euler(&course, sampler == Sampler::EulerAncestral)
        }
        Sampler::DpmPlusPlus2m | Sampler::DpmPlusPlus2mKarras | Sampler::DpmPlusPlus2mSde => {
            plain(sigmas::dpm_solver(&course))
        }
        Sampler::Heun => sigmas::heun(&course),
        Sampler::Lms => multistep::lms(&course),
        Sampler::Deis => plain(multistep::deis(&course)),
        Sampler::UniPc => plain(multistep::unipc(&course)),
        Sampler::Tcd => plain(discrete::tcd(&course)?),
    };
    match (0..table.steps.len()).find(|&index| !table.row(index, 1.0).iter().all(|value| value.is_finite())) {
        Some(index) => Err(Failure::of_setting(
            "steps",
            format!(
                "{sampler} divides by zero at timestep {} of this model's schedule; take fewer steps, and note that \
             a schedule that ends in pure noise needs v-prediction",
                table.steps[index].timestep
            ),
        )),
        None => Ok(table),
    }
}

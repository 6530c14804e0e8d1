//! The samplers that work in σ, the ratio of noise to signal: Euler's and DPM-Solver++.

use super::{Coefficients, Course, Level, Step, Table};
use crate::format::{Sigmas, Spacing};

const KARRAS_RHO: f64 = 7.0;
/// With `lower_order_final`, runs of fewer steps end with a first-order one.
const SHORT_RUN: usize = 15;

/// σ at each training timestep.
struct Curve(Vec<f64>);

impl Curve {
    fn new(course: &Course<'_>) -> Self {
        // Zero terminal SNR would be an infinite σ.
        let least = if course.schedule.zero_snr { 2f32.powi(-24) } else { 0.0 };
        let sigma = |&alpha: &f32| {
            let alpha = if alpha == 0.0 { least } else { alpha };
            f64::from(((1.0 - alpha) / alpha).sqrt())
        };
        Self(course.alphas.iter().map(sigma).collect())
    }

    /// Past the last timestep σ stays level, as in NumPy's `interp`.
    fn sigma(&self, timestep: f64) -> f64 {
        let timestep = timestep.min((self.0.len() - 1) as f64);
        let (low, high) = (self.0[timestep.floor() as usize], self.0[timestep.ceil() as usize]);
        low + (high - low) * timestep.fract()
    }

    /// Interpolates in log σ.
    fn timestep(&self, sigma: f64) -> f64 {
        let low = self.0.iter().rposition(|&own| own <= sigma).unwrap_or(0).min(self.0.len() - 2);
        low as f64 + ((sigma / self.0[low]).ln() / (self.0[low + 1] / self.0[low]).ln()).clamp(0.0, 1.0)
    }

    /// The timesteps and σ of a run, and after them the σ that it ends at. A spacing of σ replaces
    /// the timesteps, and spans `ends` unless the schedule has its own.
    fn points(&self, course: &Course<'_>, timesteps: Vec<f64>, ends: [f64; 2]) -> (Vec<f64>, Vec<f64>) {
        let (schedule, count) = (course.schedule, course.count);
        let (first, last) = (schedule.sigma_max.unwrap_or(ends[0]), schedule.sigma_min.unwrap_or(ends[1]));
        let sigma = |index: usize| {
            let between =
                |first: f64, last: f64| first + (last - first) * index as f64 / (count - 1).max(1) as f64;
            match schedule.sigmas {
                Sigmas::Trained => self.sigma(timesteps[index]),
                Sigmas::Karras => {
                    between(first.powf(KARRAS_RHO.recip()), last.powf(KARRAS_RHO.recip())).powf(KARRAS_RHO)
                }
                Sigmas::Exponential => between(first.ln(), last.ln()).exp(),
            }
        };
        let sigmas: Vec<f64> =
            (0..count).map(sigma).chain([if schedule.ends_at_zero { 0.0 } else { self.0[0] }]).collect();
        match schedule.sigmas {
            Sigmas::Trained => (timesteps, sigmas),
            _ => (sigmas[..count].iter().map(|&sigma| self.timestep(sigma)).collect(), sigmas),
        }
    }
}

/// The signal in a sample of unit variance.
fn signal(sigma: f64) -> f64 {
    sigma.hypot(1.0).recip()
}

fn level(sigma: f64) -> Level {
    Level { signal: signal(sigma) as f32, noise: (sigma * signal(sigma)) as f32 }
}

/// The sample is `clean + σ · ε`, and is scaled to unit variance for the denoiser.
pub(super) fn euler(course: &Course<'_>, is_ancestral: bool) -> Table {
    let (curve, spaced) = (Curve::new(course), course.spaced(course.count));
    let ends = [spaced[0], spaced[course.count - 1]].map(|timestep| curve.sigma(timestep));
    let (timesteps, sigmas) = curve.points(course, spaced, ends);
    let step = |index: usize| {
        let (sigma, next) = (sigmas[index], sigmas[index + 1]);
        // An ancestral step goes below the next level, and makes up the rest with fresh noise.
        let down = if is_ancestral { next * next / sigma } else { next };
        let (unit, input_scale) = (course.denoise(level(sigma)), signal(sigma) as f32);
        let coefficients = Coefficients {
            clean_from_sample: unit.clean_from_sample * input_scale,
            sample: (down / sigma) as f32,
            clean: (1.0 - down / sigma) as f32,
            noise: (next * next - down * down).sqrt() as f32,
            ..unit
        };
        let level = Level { signal: 1.0, noise: sigma as f32 };
        Step {
            timestep: timesteps[index] as f32,
            level,
            input_scale,
            draws_noise: is_ancestral,
            coefficients,
        }
    };
    let largest = sigmas.iter().copied().fold(0.0, f64::max);
    let first_deviation =
        if course.schedule.spacing == Spacing::Leading { largest.hypot(1.0) } else { largest };
    Table {
        steps: (course.skipped..course.count).map(step).collect(),
        first_deviation: first_deviation as f32,
    }
}

/// History's first plane is the last step's clean sample.
pub(super) fn dpm_solver(course: &Course<'_>) -> Vec<Step> {
    let (curve, schedule, count) = (Curve::new(course), course.schedule, course.count);
    let spaced = course.spaced(count + 1).into_iter().map(f64::round_ties_even).collect();
    let (timesteps, sigmas) = curve.points(course, spaced, [curve.0[curve.0.len() - 1], curve.0[0]]);
    let solver = &schedule.solver;
    let ends_plainly =
        solver.euler_at_final || solver.lower_order_final && count < SHORT_RUN || schedule.ends_at_zero;

    let step = |index: usize| {
        let (sigma, next) = (sigmas[index], sigmas[index + 1]);
        // The step's length in log SNR, which the stochastic solver decays over twice.
        let length = (sigma / next).ln();
        let decay = if solver.stochastic { 2.0 * length } else { length };
        let gain = -(-decay).exp_m1();
        // The share of the change in the clean sample since the last step.
        let mut slope = 0.0;
        if solver.second_order
            && index > course.skipped
            && !(ends_plainly && index + 1 == count)
            && length != 0.0
            && sigmas[index - 1] != sigma
        {
            let correction = if solver.heun { 1.0 - gain / decay } else { gain / 2.0 };
            slope = signal(next) * correction * length / (sigmas[index - 1] / sigma).ln();
        }
        let mut coefficients = Coefficients {
            sample: (signal(next) / signal(sigma) * (-decay).exp()) as f32,
            clean: (signal(next) * gain + slope) as f32,
            noise: if solver.stochastic { (next * signal(next) * gain.sqrt()) as f32 } else { 0.0 },
            ..course.denoise(level(sigma))
        };
        coefficients.history[0].weight = -slope as f32;
        coefficients.history[0].store(coefficients.clean_from_sample, coefficients.clean_from_prediction);
        let timestep = if solver.rounds_timesteps {
            timesteps[index].round_ties_even()
        } else {
            timesteps[index].trunc()
        };
        Step {
            timestep: timestep as f32,
            level: level(sigma),
            input_scale: 1.0,
            draws_noise: solver.stochastic,
            coefficients,
        }
    };
    (course.skipped..count).map(step).collect()
}

//! The timesteps and levels of noise that a run visits, for the samplers that work in σ. That is the ratio of
//! noise to signal.

use super::{Coefficients, Course, Level, Step, Table};
use crate::format::{Sigmas, Spacing};

const KARRAS_RHO: f64 = 7.0;
/// Both parameters of the beta distribution.
const BETA_SHAPE: f64 = 0.6;

/// A timestep and a σ for each step, the skipped ones included. One more σ follows, at which the run ends.
pub(super) struct Points {
    pub(super) timesteps: Vec<f64>,
    pub(super) sigmas: Vec<f64>,
}

impl Points {
    /// As Euler's scheduler has them. A spacing of σ spans the timesteps' own range.
    pub(super) fn of_euler(course: &Course<'_>) -> Self {
        let (curve, spaced) = (Curve::new(course), course.spaced(course.count));
        let ends = [spaced[0], spaced[course.count - 1]].map(|timestep| curve.sigma(timestep));
        curve.points(course, spaced, ends)
    }

    /// As DPM-Solver's has them. Timesteps are whole, and a spacing of σ spans the model's whole range.
    pub(super) fn of_solver(course: &Course<'_>, rounds_timesteps: bool) -> Self {
        let curve = Curve::new(course);
        let spaced = course.spaced(course.count + 1).into_iter().map(f64::round_ties_even).collect();
        let mut points = curve.points(course, spaced, [curve.0[curve.0.len() - 1], curve.0[0]]);
        for timestep in &mut points.timesteps {
            *timestep = if rounds_timesteps { timestep.round_ties_even() } else { timestep.trunc() };
        }
        points
    }

    /// A step whose sample has unit variance.
    pub(super) fn unit_step(&self, index: usize, coefficients: Coefficients) -> Step {
        let (timestep, level) = (self.timesteps[index] as f32, level(self.sigmas[index]));
        Step { timestep, level, input_scale: 1.0, draws_noise: false, coefficients }
    }

    /// A step whose sample is `clean + σ · ε`, and is scaled to unit variance for the denoiser. Its coefficients
    /// only recover the clean sample.
    pub(super) fn scaled_step(&self, course: &Course<'_>, index: usize) -> Step {
        let sigma = self.sigmas[index];
        let input_scale = signal(sigma) as f32;
        let mut coefficients = course.denoise(level(sigma));
        coefficients.clean_from_sample *= input_scale;
        let level = Level { signal: 1.0, noise: sigma as f32 };
        Step { level, input_scale, ..self.unit_step(index, coefficients) }
    }

    /// The table of such steps.
    pub(super) fn scaled_table(&self, course: &Course<'_>, steps: Vec<Step>) -> Table {
        let largest = self.sigmas.iter().copied().fold(0.0, f64::max);
        let first_deviation =
            if course.schedule.spacing == Spacing::Leading { largest.hypot(1.0) } else { largest };
        Table { steps, first_deviation: first_deviation as f32 }
    }
}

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

    /// Interpolates in log σ. diffusers has the trained logarithms in f32, which can put the largest σ just short of the
    /// last timestep.
    fn timestep(&self, sigma: f64) -> f64 {
        let low = self.0.iter().rposition(|&own| own <= sigma).unwrap_or(0).min(self.0.len() - 2);
        let [below, above] = [low, low + 1].map(|index| f64::from(self.0[index].ln() as f32));
        low as f64 + ((sigma.ln() - below) / (above - below)).clamp(0.0, 1.0)
    }

    /// A spacing of σ replaces the timesteps, and spans `ends` unless the schedule has its own.
    fn points(&self, course: &Course<'_>, timesteps: Vec<f64>, ends: [f64; 2]) -> Points {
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
                Sigmas::Beta => last + (first - last) * beta_quantile(between(1.0, 0.0)),
            }
        };
        let sigmas: Vec<f64> =
            (0..count).map(sigma).chain([if schedule.ends_at_zero { 0.0 } else { self.0[0] }]).collect();
        match schedule.sigmas {
            Sigmas::Trained => Points { timesteps, sigmas },
            _ => Points {
                timesteps: sigmas[..count].iter().map(|&sigma| self.timestep(sigma)).collect(),
                sigmas,
            },
        }
    }
}

/// The signal in a sample of unit variance.
pub(super) fn signal(sigma: f64) -> f64 {
    sigma.hypot(1.0).recip()
}

pub(super) fn level(sigma: f64) -> Level {
    Level { signal: signal(sigma) as f32, noise: (sigma * signal(sigma)) as f32 }
}

/// The value below which this share of the beta distribution lies. The distribution is symmetric, so only its lower
/// half is searched, where the series of its area converges quickly.
fn beta_quantile(share: f64) -> f64 {
    if share > 0.5 {
        return 1.0 - beta_quantile(1.0 - share);
    }
    let area = |x: f64| {
        let (mut term, mut total) = (x.powf(BETA_SHAPE), 0.0);
        for power in (0..50).map(f64::from) {
            total += term / (power + BETA_SHAPE);
            term *= x * (power + 1.0 - BETA_SHAPE) / (power + 1.0);
        }
        total
    };
    let wanted = 2.0 * share * area(0.5);
    let mut below = 0.0;
    for halvings in 2..50 {
        let next = below + 0.5f64.powi(halvings);
        if area(next) <= wanted {
            below = next;
        }
    }
    below
}

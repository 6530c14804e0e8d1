//! The noising process that a model was trained on.

use serde::Deserialize;

use crate::Result;
use crate::source::{CLASS_KEY, Config, Problem};

const MAX_TRAINING_STEPS: usize = 100_000;
pub(super) const ZERO_SNR: &str = "rescale_betas_zero_snr";

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum BetaSchedule {
    Linear,
    ScaledLinear,
    SquaredcosCapV2,
    Sigmoid,
}

impl BetaSchedule {
    /// The beta of step `index` out of `count`. `start` and `end` are the config's first and last betas.
    fn beta(self, index: usize, count: usize, start: f64, end: f64) -> f32 {
        // This is `torch.linspace` to the bit. The last bit of σ decides whether a run starts at timestep 999 or 998.
        let between = |first: f64, last: f64| {
            let (first, last) = (first as f32, last as f32);
            let step = (last - first) / (count - 1) as f32;
            if index < count / 2 {
                step.mul_add(index as f32, first)
            } else {
                step.mul_add(-((count - 1 - index) as f32), last)
            }
        };
        let cosine = |index: usize| {
            ((index as f64 / count as f64 + 0.008) / 1.008 * std::f64::consts::FRAC_PI_2).cos().powi(2)
        };
        match self {
            Self::Linear => between(start, end),
            Self::ScaledLinear => between(start.sqrt(), end.sqrt()).powi(2),
            Self::SquaredcosCapV2 => (1.0 - cosine(index + 1) / cosine(index)).min(0.999) as f32,
            Self::Sigmoid => (start + (end - start) / (1.0 + f64::from(-between(-6.0, 6.0)).exp())) as f32,
        }
    }
}

/// The running product of `1 − beta` over the training steps.
pub(super) fn alphas_cumprod(config: &mut Config) -> Result<Vec<f32>> {
    // PyTorch rounds each factor to f32, and keeps the running product in f64.
    let mut product = 1.0;
    let mut alphas = Vec::new();
    for beta in betas(config)? {
        product *= f64::from(1.0 - beta);
        alphas.push(product as f32);
    }
    if config.peek(ZERO_SNR, false)? && alphas[0].sqrt() == alphas[alphas.len() - 1].sqrt() {
        let words = "needs betas that are not zero".into();
        return Err(config.refuse(Problem { key: ZERO_SNR, words, limit: None }));
    }
    Ok(alphas)
}

/// The beta of each training step. There are at least two.
fn betas(config: &mut Config) -> Result<Vec<f32>> {
    let count: usize = config.take("num_train_timesteps", 1000)?;
    if !(2..=MAX_TRAINING_STEPS).contains(&count) {
        let words = format!("must be 2 to {MAX_TRAINING_STEPS}");
        let limit = if count > MAX_TRAINING_STEPS { Some(MAX_TRAINING_STEPS) } else { None };
        return Err(config.refuse(Problem { key: "num_train_timesteps", words, limit }));
    }
    let (start, end, schedule) = match config.peek(CLASS_KEY, String::new())?.as_str() {
        "HeunDiscreteScheduler" => (0.00085, 0.012, BetaSchedule::Linear),
        "LCMScheduler" | "TCDScheduler" => (0.00085, 0.012, BetaSchedule::ScaledLinear),
        _ => (0.0001, 0.02, BetaSchedule::Linear),
    };
    let start: f64 = config.take("beta_start", start)?;
    let end: f64 = config.take("beta_end", end)?;
    let schedule = config.take("beta_schedule", schedule)?;
    let betas: Vec<f32> = match config.take("trained_betas", None)? {
        Some(trained) => trained,
        None => (0..count).map(|index| schedule.beta(index, count, start, end)).collect(),
    };
    if betas.len() != count || !betas.iter().all(|beta| (0.0..=1.0).contains(beta)) {
        return Err(config.invalid(&format!(
            "\"trained_betas\", or \"beta_start\" and \"beta_end\", must give {count} betas from 0 to 1"
        )));
    }
    Ok(betas)
}

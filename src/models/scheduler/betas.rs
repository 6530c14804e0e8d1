//! The noising process that a model was trained on.

use serde::Deserialize;

use crate::Result;
use crate::source::Config;

const MAX_TRAINING_STEPS: usize = 100_000;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum BetaSchedule {
    Linear,
    ScaledLinear,
    SquaredcosCapV2,
    Sigmoid,
}

pub(super) fn alphas_cumprod(config: &mut Config) -> Result<Vec<f32>> {
    let count: usize = config.take("num_train_timesteps", 1000)?;
    if !(2..=MAX_TRAINING_STEPS).contains(&count) {
        return Err(config.invalid(&format!("\"num_train_timesteps\" must be 2 to {MAX_TRAINING_STEPS}")));
    }
    let (start, end): (f64, f64) = (config.take("beta_start", 0.0001)?, config.take("beta_end", 0.02)?);
    let schedule = config.take("beta_schedule", BetaSchedule::Linear)?;
    let beta = |index: usize| {
        let between = |first: f64, last: f64| first + (last - first) * index as f64 / (count - 1) as f64;
        let cosine = |index: usize| {
            ((index as f64 / count as f64 + 0.008) / 1.008 * std::f64::consts::FRAC_PI_2).cos().powi(2)
        };
        (match schedule {
            BetaSchedule::Linear => between(start, end),
            BetaSchedule::ScaledLinear => between(start.sqrt(), end.sqrt()).powi(2),
            BetaSchedule::SquaredcosCapV2 => (1.0 - cosine(index + 1) / cosine(index)).min(0.999),
            BetaSchedule::Sigmoid => start + (end - start) / (1.0 + (-between(-6.0, 6.0)).exp()),
        }) as f32
    };
    let betas: Vec<f32> =
        config.take("trained_betas", None)?.unwrap_or_else(|| (0..count).map(beta).collect());
    if betas.len() != count || !betas.iter().all(|beta| (0.0..=1.0).contains(beta)) {
        return Err(config.invalid(&format!(
            "\"trained_betas\", or \"beta_start\" and \"beta_end\", must give {count} betas from 0 to 1"
        )));
    }

    // PyTorch rounds each factor to f32, and keeps the running product in f64.
    let products = betas.iter().scan(1.0, |product, beta| {
        *product *= f64::from(1.0 - beta);
        Some(*product as f32)
    });
    let alphas: Vec<f32> = products.collect();
    if config.peek("rescale_betas_zero_snr", false)? && alphas[0].sqrt() == alphas[count - 1].sqrt() {
        return Err(config.invalid("\"rescale_betas_zero_snr\" needs betas that are not zero"));
    }
    Ok(alphas)
}

//! Each sampler as a table: a timestep and a row of coefficients for every step.
//!
//! The arithmetic is f32, in diffusers' order, because 1 − ᾱ/ᾱ′ loses digits that then show.

use super::Sampler;
use crate::Error;
use crate::format::{Prediction, Sampling, Spacing, Variance};

/// One step of any sampler:
///
/// ```text
/// clean = clamp(clean_from_sample·sample + clean_from_prediction·prediction, ±clip)
/// next  = sample·sample + clean·clean + prediction·prediction + noise·noise
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Coefficients {
    clean_from_sample: f32,
    clean_from_prediction: f32,
    clip: f32,
    sample: f32,
    clean: f32,
    prediction: f32,
    noise: f32,
}

impl Coefficients {
    /// The fields, in the order that the sampler's kernel receives them.
    pub const NAMES: [&str; 7] =
        ["clean_from_sample", "clean_from_prediction", "clip", "sample", "clean", "prediction", "noise"];

    pub(super) fn to_array(self) -> [f32; 7] {
        let Self { clean_from_sample, clean_from_prediction, clip, sample, clean, prediction, noise } = self;
        [clean_from_sample, clean_from_prediction, clip, sample, clean, prediction, noise]
    }
}

pub(super) struct Step {
    pub(super) timestep: usize,
    pub(super) coefficients: Coefficients,
    pub(super) draws_noise: bool,
}

pub(super) fn steps(sampling: &Sampling, sampler: Sampler, count: u32) -> Result<Vec<Step>, Error> {
    let timesteps = timesteps(sampling, count as usize)?;
    let step = |(index, &timestep): (usize, &usize)| {
        let step = match sampler {
            Sampler::Ddpm => ddpm(sampling, timestep, timesteps.get(index + 1).copied()),
            // DDIM steps back by a fixed distance, wherever the next timestep is.
            Sampler::Ddim => ddim(
                sampling,
                timestep,
                timestep.checked_sub(sampling.alphas_cumprod.len() / timesteps.len()),
            ),
        };
        if !step.coefficients.to_array().iter().all(|coefficient| coefficient.is_finite()) {
            return Err(Error::Request(format!(
                "{sampler} divides by zero at timestep {timestep} of this model's schedule; \
                 a schedule that ends in pure noise needs v-prediction"
            )));
        }
        Ok(step)
    };
    timesteps.iter().enumerate().map(step).collect()
}

/// Descending timesteps, rounded as NumPy rounds them.
fn timesteps(sampling: &Sampling, count: usize) -> Result<Vec<usize>, Error> {
    let trained = sampling.alphas_cumprod.len();
    if !(1..=trained).contains(&count) {
        return Err(Error::Request(format!("this model takes 1 to {trained} steps, not {count}")));
    }
    let timestep = |index: usize| match sampling.spacing {
        Spacing::Leading => (count - 1 - index) * (trained / count) + sampling.steps_offset as usize,
        Spacing::Linspace => {
            let gap = (trained - 1) as f64 / (count - 1).max(1) as f64;
            ((count - 1 - index) as f64 * gap).round_ties_even() as usize
        }
        Spacing::Trailing => {
            // `arange` takes its increment from the difference of its first two values.
            let first = trained as f64;
            let increment = (first - first / count as f64) - first;
            (first + index as f64 * increment).round_ties_even() as usize - 1
        }
    };
    if timestep(0) >= trained {
        return Err(Error::Request(format!(
            "with steps_offset {}, {count} steps start past the model's last timestep; take fewer",
            sampling.steps_offset
        )));
    }
    Ok((0..count).map(timestep).collect())
}

/// The coefficients that recover the clean sample, which every sampler starts from.
fn denoise(sampling: &Sampling, alpha: f32) -> Coefficients {
    let (signal, noise) = (alpha.sqrt(), (1.0 - alpha).sqrt());
    let (clean_from_sample, clean_from_prediction) = match sampling.prediction {
        Prediction::Epsilon => (1.0 / signal, -noise / signal),
        Prediction::VPrediction => (signal, -noise),
        Prediction::Sample => (0.0, 1.0),
    };
    Coefficients {
        clean_from_sample,
        clean_from_prediction,
        clip: sampling.clip.unwrap_or(f32::MAX),
        ..Default::default()
    }
}

fn ddpm(sampling: &Sampling, timestep: usize, next: Option<usize>) -> Step {
    let alpha = sampling.alphas_cumprod[timestep];
    let next_alpha = next.map_or(1.0, |next| sampling.alphas_cumprod[next]);
    let beta = 1.0 - alpha / next_alpha;
    let variance = match sampling.variance {
        Variance::FixedSmall => (1.0 - next_alpha) / (1.0 - alpha) * beta,
        Variance::FixedLarge => beta,
    };
    let draws_noise = timestep > 0;
    let coefficients = Coefficients {
        sample: (alpha / next_alpha).sqrt() * (1.0 - next_alpha) / (1.0 - alpha),
        clean: next_alpha.sqrt() * beta / (1.0 - alpha),
        noise: if draws_noise { variance.sqrt() } else { 0.0 },
        ..denoise(sampling, alpha)
    };
    Step { timestep, coefficients, draws_noise }
}

fn ddim(sampling: &Sampling, timestep: usize, next: Option<usize>) -> Step {
    let alpha = sampling.alphas_cumprod[timestep];
    let last_alpha = if sampling.set_alpha_to_one { 1.0 } else { sampling.alphas_cumprod[0] };
    let next_alpha = next.map_or(last_alpha, |next| sampling.alphas_cumprod[next]);
    // The predicted noise, which is not affected by clipping the clean sample.
    let (signal, noise) = (alpha.sqrt(), (1.0 - alpha).sqrt());
    let (noise_from_sample, noise_from_prediction) = match sampling.prediction {
        Prediction::Epsilon => (0.0, 1.0),
        Prediction::VPrediction => (noise, signal),
        Prediction::Sample => (1.0 / noise, -signal / noise),
    };
    let next_noise = (1.0 - next_alpha).sqrt();
    let coefficients = Coefficients {
        sample: next_noise * noise_from_sample,
        clean: next_alpha.sqrt(),
        prediction: next_noise * noise_from_prediction,
        ..denoise(sampling, alpha)
    };
    Step { timestep, coefficients, draws_noise: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampling(spacing: Spacing) -> Sampling {
        Sampling {
            default_sampler: "ddim".into(),
            default_steps: 20,
            prediction: Prediction::Epsilon,
            spacing,
            steps_offset: 0,
            clip: None,
            variance: Variance::FixedSmall,
            set_alpha_to_one: true,
            alphas_cumprod: vec![0.5; 1000],
        }
    }

    #[test]
    fn timesteps_are_diffusers() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../../vectors/sampling.json")).unwrap();
        for case in vectors["timesteps"].as_array().unwrap() {
            let spacing = serde_json::from_value(case["spacing"].clone()).unwrap();
            let expected: Vec<usize> = serde_json::from_value(case["timesteps"].clone()).unwrap();
            assert_eq!(timesteps(&sampling(spacing), expected.len()).unwrap(), expected, "{spacing:?}");
        }
    }

    #[test]
    fn every_count_gives_descending_timesteps_of_the_model() {
        for spacing in [Spacing::Leading, Spacing::Trailing, Spacing::Linspace] {
            for count in 1..=1000 {
                let timesteps = timesteps(&sampling(spacing), count).unwrap();
                assert!(timesteps[0] < 1000 && timesteps.is_sorted_by(|a, b| a > b), "{spacing:?} {count}");
            }
        }
    }

    #[test]
    fn schedules_that_cannot_be_followed_are_refused() {
        let refusal =
            |sampling: &Sampling, count| steps(sampling, Sampler::Ddim, count).err().unwrap().to_string();
        assert!(refusal(&sampling(Spacing::Leading), 1001).contains("1 to 1000 steps"));
        assert!(
            refusal(&Sampling { steps_offset: 1, ..sampling(Spacing::Leading) }, 1000)
                .contains("steps_offset")
        );
        let mut ends_in_noise = sampling(Spacing::Trailing);
        ends_in_noise.alphas_cumprod[999] = 0.0;
        assert!(refusal(&ends_in_noise, 4).contains("v-prediction"));
    }
}

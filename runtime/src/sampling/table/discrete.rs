//! The samplers that go from one trained timestep to another and keep no history.
//!
//! The arithmetic is f32, in diffusers' order, because 1 − ᾱ/ᾱ′ loses digits that then show.

use super::{Coefficients, Course, Level, Step};
use crate::format::Variance;
use crate::{Failure, Sampler};

/// Makes a step of each timestep that is not skipped, and the one after it.
fn each(course: &Course<'_>, timesteps: &[usize], step: impl Fn(usize, Option<usize>) -> Step) -> Vec<Step> {
    (course.skipped..course.count)
        .map(|index| step(timesteps[index], timesteps.get(index + 1).copied()))
        .collect()
}

pub(super) fn ddpm(course: &Course<'_>) -> Result<Vec<Step>, Failure> {
    Ok(each(course, &course.timesteps()?, |timestep, next| {
        let (alpha, next_alpha) = (course.alphas[timestep], next.map_or(1.0, |next| course.alphas[next]));
        let beta = 1.0 - alpha / next_alpha;
        let variance = match course.schedule.variance {
            Variance::FixedSmall => (1.0 - next_alpha) / (1.0 - alpha) * beta,
            Variance::FixedLarge => beta,
        };
        let coefficients = Coefficients {
            sample: (alpha / next_alpha).sqrt() * (1.0 - next_alpha) / (1.0 - alpha),
            clean: next_alpha.sqrt() * beta / (1.0 - alpha),
            noise: if timestep > 0 { variance.sqrt() } else { 0.0 },
            ..course.denoise(Level::at(alpha))
        };
        course.step(timestep, coefficients, timestep > 0)
    }))
}

pub(super) fn ddim(course: &Course<'_>) -> Result<Vec<Step>, Failure> {
    Ok(each(course, &course.timesteps()?, |timestep, _| {
        ddim_step(course, timestep, course.alpha_or_final(timestep.checked_sub(course.stride())))
    }))
}

/// Without fresh noise, TCD takes DDIM's steps between LCM's timesteps, and ends at timestep 0.
pub(super) fn tcd(course: &Course<'_>) -> Result<Vec<Step>, Failure> {
    Ok(each(course, &distilled_timesteps(course, Sampler::Tcd)?, |timestep, next| {
        ddim_step(course, timestep, course.alphas[next.unwrap_or(0)])
    }))
}

fn ddim_step(course: &Course<'_>, timestep: usize, next_alpha: f32) -> Step {
    let (now, next) = (Level::at(course.alphas[timestep]), Level::at(next_alpha));
    let (noise_from_sample, noise_from_prediction) = course.noise_shares(now);
    let coefficients = Coefficients {
        sample: next.noise * noise_from_sample,
        clean: next.signal,
        prediction: next.noise * noise_from_prediction,
        ..course.denoise(now)
    };
    course.step(timestep, coefficients, false)
}

/// Timesteps are chosen among those that the model was distilled on.
fn distilled_timesteps(course: &Course<'_>, sampler: Sampler) -> Result<Vec<usize>, Failure> {
    let (distilled, count) =
        ((course.schedule.original_steps as usize).min(course.alphas.len()), course.count);
    if count > distilled {
        let problem = format!("{sampler} takes 1 to {distilled} steps with this model, not {count}");
        return Err(super::wrong_count(problem, count, distilled));
    }
    let timestep = |index: usize| {
        (distilled - (index as f64 * (distilled as f64 / count as f64)) as usize)
            * (course.alphas.len() / distilled)
            - 1
    };
    Ok((0..count).map(timestep).collect())
}

pub(super) fn lcm(course: &Course<'_>) -> Result<Vec<Step>, Failure> {
    /// The deviation of the data, in the boundary condition.
    const DATA: f64 = 0.5;
    Ok(each(course, &distilled_timesteps(course, Sampler::Lcm)?, |timestep, next| {
        let scaled = timestep as f64 * course.schedule.timestep_scaling;
        let (skip, out) = ((DATA / scaled.hypot(DATA)).powi(2), scaled / scaled.hypot(DATA));
        let Level { signal, noise } = Level::at(next.map_or(1.0, |next| course.alphas[next]));
        let coefficients = Coefficients {
            sample: signal * skip as f32,
            clean: signal * out as f32,
            noise,
            ..course.denoise(Level::at(course.alphas[timestep]))
        };
        course.step(timestep, coefficients, next.is_some())
    }))
}

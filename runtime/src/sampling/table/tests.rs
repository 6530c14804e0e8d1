//! Timesteps and refusals. The root package compares whole pictures with diffusers'.

use serde_json::{Value, json};

use super::*;
use crate::format::{Sigmas, Solver, Spacing, Variance};

fn decaying() -> Vec<f32> {
    (1..=1000).map(|step| 0.995f32.powi(step)).collect()
}

fn build(
    alphas: &[f32],
    schedule: &Schedule,
    sampler: Sampler,
    count: usize,
    skipped: usize,
) -> Result<Table, Failure> {
    diffusion(alphas, Prediction::Epsilon, schedule, sampler, count, skipped)
}

fn schedule(spacing: Spacing) -> Schedule {
    Schedule {
        spacing,
        steps_offset: 0,
        zero_snr: false,
        clip: None,
        variance: Variance::FixedSmall,
        set_alpha_to_one: true,
        skip_prk_steps: false,
        inpaints_without_prk: false,
        sigmas: Sigmas::Trained,
        sigma_min: None,
        sigma_max: None,
        ends_at_zero: true,
        solver: Solver { second_order: true, ..Solver::default() },
        original_steps: 50,
        timestep_scaling: 10.0,
    }
}

#[test]
fn timesteps_are_diffusers() {
    let vectors: Value = serde_json::from_str(include_str!("../../../vectors/sampling.json")).unwrap();
    for case in vectors["timesteps"].as_array().unwrap() {
        let schedule = schedule(serde_json::from_value(case["spacing"].clone()).unwrap());
        let table =
            build(&decaying(), &schedule, Sampler::Ddpm, case["timesteps"].as_array().unwrap().len(), 0)
                .unwrap();
        assert_eq!(
            json!(table.steps.iter().map(|step| step.timestep as u32).collect::<Vec<_>>()),
            case["timesteps"]
        );
    }
}

#[test]
fn an_offset_may_put_the_first_timestep_past_the_trained_ones() {
    let vectors: Value = serde_json::from_str(include_str!("../../../vectors/sampling.json")).unwrap();
    let numbers = |key: &str| serde_json::from_value::<Vec<f32>>(vectors["offset"][key].clone()).unwrap();
    let mut alphas = decaying();
    alphas.splice(998.., numbers("last_alphas"));
    let schedule = Schedule { steps_offset: 1, ..schedule(Spacing::Leading) };

    let steps = build(&alphas, &schedule, Sampler::Euler, 1000, 0).unwrap().steps;
    for (index, sigma) in numbers("sigmas").into_iter().enumerate() {
        assert_eq!(steps[index].timestep, numbers("timesteps")[index]);
        assert!((steps[index].level.noise / sigma - 1.0).abs() < 1e-6);
    }
    // These look ᾱ up, so diffusers fails unless an edit skips that timestep.
    for sampler in [Sampler::Ddpm, Sampler::Ddim, Sampler::Pndm] {
        let schedule = Schedule { skip_prk_steps: true, ..schedule.clone() };
        assert!(build(&alphas, &schedule, sampler, 1000, 0).is_err());
        assert!(build(&alphas, &schedule, sampler, 1000, 998).is_ok());
    }
    assert!(build(&alphas, &schedule, Sampler::Pndm, 1000, 998).is_err());
}

#[test]
fn every_sampler_takes_any_count_and_any_edit() {
    let alphas = decaying();
    for (sampler, spacing) in crate::sampling::SAMPLERS.into_iter().flat_map(|sampler| {
        [Spacing::Leading, Spacing::Trailing, Spacing::Linspace].map(|spacing| (sampler, spacing))
    }) {
        for count in (1..=50).chain([333, 999, 1000].into_iter().filter(|_| sampler.has_spacing())) {
            for skipped in [0, count / 2, count - 1] {
                let schedule = Schedule { ends_at_zero: sampler != Sampler::Deis, ..schedule(spacing) };
                let steps = build(&alphas, &schedule, sampler, count, skipped).unwrap().steps;
                let descends = steps.is_sorted_by(|a, b| a.timestep >= b.timestep);
                assert!(
                    steps.len() >= count - skipped && steps[0].timestep < 1000.0 && descends,
                    "{sampler} {spacing:?} {count}"
                );
            }
        }
    }
}

#[test]
fn a_stochastic_step_of_no_length_adds_no_noise() {
    let solver = Solver { stochastic: true, ..Solver::default() };
    let schedule =
        Schedule { sigmas: Sigmas::Karras, ends_at_zero: false, solver, ..schedule(Spacing::Leading) };
    for first in 0..40 {
        let table = build(&decaying()[first..], &schedule, Sampler::DpmPlusPlus2mSde, 2, 0).unwrap();
        assert!(table.steps[1].coefficients.noise < 1e-6);
    }
}

/// The figures are those of diffusers' `FlowMatchEulerDiscreteScheduler` at four steps, in a published
/// pipeline whose shift is e^μ, with μ fitted to the picture's count of tokens.
#[test]
fn a_flows_sigmas_are_diffusers() {
    for (tokens, sigmas) in
        [(1024.0, [1.0, 0.958085, 0.883982, 0.717497, 0.0]), (4096.0, [1.0, 0.967384, 0.908144, 0.7672, 0.0])]
    {
        let at_200_steps: f64 = 0.00016927 * tokens + 0.45666666;
        let at_10_steps = 8.73809524e-5 * tokens + 1.89833333;
        let mu = at_10_steps + (at_200_steps - at_10_steps) * (4.0 - 10.0) / 190.0;
        for skipped in [0, 3] {
            let table = flow(
                Flow {
                    training_steps: 1000,
                    time_scale: 1000.0,
                    shift: mu.exp(),
                    last: None,
                    is_reversed: false,
                },
                4,
                skipped,
            )
            .unwrap();
            assert_eq!(table.steps.len(), 4 - skipped);
            for (step, pair) in table.steps.iter().zip(sigmas[skipped..].windows(2)) {
                assert!((step.level.noise - pair[0]).abs() < 1e-6);
                assert!((step.level.signal - (1.0 - pair[0])).abs() < 1e-6);
                assert!((step.timestep - 1000.0 * pair[0]).abs() < 1e-3);
                assert!((step.coefficients.prediction - (pair[1] - pair[0])).abs() < 2e-6);
                assert_eq!((step.coefficients.sample, step.coefficients.clean), (1.0, 0.0));
            }
        }
    }
}

#[test]
fn schedules_that_cannot_be_followed_are_refused() {
    let refusal = |schedule: Schedule, sampler, count| {
        build(&decaying(), &schedule, sampler, count, 0).err().unwrap().to_string()
    };
    let leading = || schedule(Spacing::Leading);
    assert!(refusal(leading(), Sampler::Ddim, 1001).contains("1 to 1000 steps"));
    assert!(refusal(leading(), Sampler::Lcm, 51).contains("1 to 50 steps"));
    assert!(refusal(Schedule { steps_offset: 1, ..leading() }, Sampler::Ddim, 1000).contains("steps_offset"));
    assert!(
        refusal(Schedule { zero_snr: true, ..schedule(Spacing::Trailing) }, Sampler::Ddim, 4)
            .contains("v-prediction")
    );
}

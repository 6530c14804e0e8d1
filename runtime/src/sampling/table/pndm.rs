//! PNDM: Adams-Bashforth steps over the last four predictions. It starts with three Runge-Kutta
//! steps of four runs each or, with `skip_prk_steps`, with one step of two runs.

use super::{Coefficients, Course, Level, Step};
use crate::Failure;
use crate::format::Prediction;

/// History's first planes are a ring of past predictions.
const PAST: usize = 3;
const SAVED_SAMPLE: usize = 3;
const RUNNING_SUM: usize = 4;

/// The weights of the newest prediction and those before it, by how many there are.
const ADAMS_BASHFORTH: [&[f32]; 4] = [
    &[1.0],
    &[3.0 / 2.0, -1.0 / 2.0],
    &[23.0 / 12.0, -16.0 / 12.0, 5.0 / 12.0],
    &[55.0 / 24.0, -59.0 / 24.0, 37.0 / 24.0, -9.0 / 24.0],
];

pub(super) fn pndm(course: &Course<'_>) -> Result<Vec<Step>, Failure> {
    let (mut timesteps, half) = (course.timesteps()?, course.stride() / 2);
    let mut runge_kutta = Vec::new();
    // Fewer than four steps have no room for the longer start.
    if course.schedule.skip_prk_steps || course.count <= PAST {
        timesteps.splice(1..1, timesteps.get(1).copied());
    } else {
        let runs = |pair: &[usize]| [pair[0], pair[1] + half, pair[1] + half, pair[1]];
        runge_kutta = timesteps[..=PAST].windows(2).flat_map(runs).collect();
        timesteps.splice(..PAST, runge_kutta.clone());
    }

    // The Runge-Kutta start takes its ᾱ from the first timesteps, whatever an edit skips.
    course.check_start(*runge_kutta.first().unwrap_or(&timesteps[course.skipped]))?;

    let mut stored = 0;
    // An edit drops runs from the front and counts from there, as diffusers does.
    let step = |(run, &timestep): (usize, &usize)| {
        let mut c = Coefficients { clip: f32::MAX, sample: 1.0, prediction: 1.0, ..Default::default() };
        // At first the coefficients only select the sample, and mix the predictions.
        let (mut from, mut to) = (timestep, timestep.checked_sub(course.stride()));
        if run < runge_kutta.len() {
            (from, to) =
                (runge_kutta[run / 4 * 4], timestep.checked_sub(if run % 2 == 0 { half } else { 0 }));
            match run % 4 {
                0 => {
                    c.history[stored % PAST].store(0.0, 1.0);
                    c.history[SAVED_SAMPLE].store(1.0, 0.0);
                    c.history[RUNNING_SUM].store(0.0, 1.0 / 6.0);
                    stored += 1;
                }
                3 => (c.sample, c.prediction, c.history[RUNNING_SUM].weight) = (0.0, 1.0 / 6.0, 1.0),
                _ => (c.sample, c.history[RUNNING_SUM].from_prediction) = (0.0, 1.0 / 3.0),
            }
        } else if run == 1 {
            (from, to) = ((timestep + course.stride()).min(course.alphas.len() - 1), Some(timestep));
            (c.sample, c.prediction, c.history[0].weight) = (0.0, 0.5, 0.5);
        } else {
            let weights = ADAMS_BASHFORTH[stored.min(PAST)];
            c.prediction = weights[0];
            (1..weights.len()).for_each(|age| c.history[(stored - age) % PAST].weight = weights[age]);
            c.history[stored % PAST].store(0.0, 1.0);
            c.history[SAVED_SAMPLE].store(1.0, 0.0);
            stored += 1;
        }

        let (of_sample, of_mix) = transfer(course, course.alphas[from], course.alpha_or_final(to));
        c.prediction *= of_mix;
        c.history.iter_mut().for_each(|slot| slot.weight *= of_mix);
        c.history[SAVED_SAMPLE].weight = (1.0 - c.sample) * of_sample;
        c.sample *= of_sample;
        course.step(timestep, c, false)
    };
    Ok(timesteps[course.skipped..].iter().enumerate().map(step).collect())
}

/// The next sample's shares of a sample and of a mix of predictions.
fn transfer(course: &Course<'_>, alpha: f32, next_alpha: f32) -> (f32, f32) {
    let denominator = alpha * (1.0 - next_alpha).sqrt() + (alpha * (1.0 - alpha) * next_alpha).sqrt();
    let (of_sample, of_noise) = ((next_alpha / alpha).sqrt(), (alpha - next_alpha) / denominator);
    let Level { signal, noise } = Level::at(alpha);
    match course.prediction {
        Prediction::Epsilon => (of_sample, of_noise),
        Prediction::VPrediction => (of_sample + of_noise * noise, of_noise * signal),
        Prediction::Sample => (of_sample + of_noise / noise, -of_noise * signal / noise),
    }
}

//! The samplers that work in σ and look back one run at most: Euler's, Heun's and DPM-Solver++.

use super::curve::{Points, level, signal};
use super::{Coefficients, Course, Step, Table};

/// With `lower_order_final`, runs of fewer steps end with steps of a lower order.
pub(super) const SHORT_RUN: usize = 15;

pub(super) fn euler(course: &Course<'_>, is_ancestral: bool) -> Table {
    let points = Points::of_euler(course);
    let steps = (course.skipped..course.count).map(|index| euler_step(course, &points, index, is_ancestral));
    points.scaled_table(course, steps.collect())
}

fn euler_step(course: &Course<'_>, points: &Points, index: usize, is_ancestral: bool) -> Step {
    let (sigma, next) = (points.sigmas[index], points.sigmas[index + 1]);
    // An ancestral step goes below the next level, and makes up the rest with fresh noise.
    let down = if is_ancestral { next * next / sigma } else { next };
    let mut step = points.scaled_step(course, index);
    step.coefficients.sample = (down / sigma) as f32;
    step.coefficients.clean = (1.0 - down / sigma) as f32;
    step.coefficients.noise = (next * next - down * down).sqrt() as f32;
    Step { draws_noise: is_ancestral, ..step }
}

/// Each of Euler's steps but the last is followed by a run at its end. That goes half a step on, from midway between
/// the two samples, and so takes the mean of both slopes. History's first plane is the earlier sample.
pub(super) fn heun(course: &Course<'_>) -> Table {
    let points = Points::of_euler(course);
    let mut steps = Vec::new();
    for index in course.skipped..course.count {
        let mut first = euler_step(course, &points, index, false);
        first.coefficients.history[0].store(1.0, 0.0);
        steps.push(first);
        if index + 1 < course.count {
            let half_stride = (1.0 - points.sigmas[index] / points.sigmas[index + 1]) / 2.0;
            let mut second = points.scaled_step(course, index + 1);
            second.coefficients.history[0].weight = 0.5;
            second.coefficients.sample = (0.5 + half_stride) as f32;
            second.coefficients.clean = -half_stride as f32;
            steps.push(second);
        }
    }
    points.scaled_table(course, steps)
}

/// History's first plane is the last step's clean sample.
pub(super) fn dpm_solver(course: &Course<'_>) -> Vec<Step> {
    let (schedule, count) = (course.schedule, course.count);
    let solver = &schedule.solver;
    let points = Points::of_solver(course, solver.rounds_timesteps);
    let sigmas = &points.sigmas;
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
        // The gain is just below zero where Karras's last σ is a rounding error below the one that follows it.
        let mut coefficients = Coefficients {
            sample: (signal(next) / signal(sigma) * (-decay).exp()) as f32,
            clean: (signal(next) * gain + slope) as f32,
            noise: if solver.stochastic { (next * signal(next) * gain.max(0.0).sqrt()) as f32 } else { 0.0 },
            ..course.denoise(level(sigma))
        };
        coefficients.history[0].weight = -slope as f32;
        coefficients.history[0].store(coefficients.clean_from_sample, coefficients.clean_from_prediction);
        Step { draws_noise: solver.stochastic, ..points.unit_step(index, coefficients) }
    };
    (course.skipped..count).map(step).collect()
}

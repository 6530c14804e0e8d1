//! The samplers that fit a polynomial through the last few predictions: LMS, DEIS and UniPC.
//!
//! Each keeps one *estimate* from every run, which is the predicted noise or the predicted clean sample. A step adds
//! up the newest estimate and those before it, which lie in a ring of history's planes. The samplers differ in the
//! variable of the polynomial, and in the integral that is taken of it.

use super::curve::{Points, level, signal};
use super::sigmas::SHORT_RUN;
use super::{Coefficients, Course, Step, Table};
use crate::format::Sigmas;

const PAST: usize = 3;
const LMS_ORDER: usize = PAST + 1;

/// The weight of the value at each node, in an integral of the polynomial through those values. `moments[n]` is that
/// integral of xⁿ.
fn quadrature(nodes: &[f64], moments: &[f64]) -> Vec<f64> {
    let mut weights = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        // Lagrange's polynomial has a factor for each other node, and each factor uses up one moment.
        let mut integrals = moments.to_vec();
        for (_, other) in nodes.iter().enumerate().filter(|&(at, _)| at != index) {
            integrals =
                integrals.windows(2).map(|pair| (pair[1] - other * pair[0]) / (node - other)).collect();
        }
        weights.push(integrals[0]);
    }
    weights
}

/// The σ of a step and of those before it, newest first, up to `order` of them. No polynomial goes through equal ones.
fn recent(sigmas: &[f64], index: usize, order: usize) -> Vec<f64> {
    let mut recent = vec![sigmas[index]];
    for &earlier in sigmas[..index].iter().rev().take(order - 1) {
        if recent.contains(&earlier) {
            break;
        }
        recent.push(earlier);
    }
    recent
}

/// The coefficients of `of_sample` · sample + Σ `weights[age]` · estimate. This run's estimate has the `shares` of the
/// sample and of the prediction, and takes the place of the oldest.
fn combine(index: usize, of_sample: f64, weights: &[f64], shares: (f32, f32)) -> Coefficients {
    let mut coefficients = Coefficients {
        sample: (of_sample + weights[0] * f64::from(shares.0)) as f32,
        prediction: (weights[0] * f64::from(shares.1)) as f32,
        ..Default::default()
    };
    for (age, &weight) in weights.iter().enumerate().skip(1) {
        coefficients.history[(index - age) % PAST].weight = weight as f32;
    }
    coefficients.history[index % PAST].store(shares.0, shares.1);
    coefficients
}

/// The noise is a polynomial in σ. As in diffusers, the steps that an edit skips count towards the order, and their
/// estimates are zero.
pub(super) fn lms(course: &Course<'_>) -> Table {
    let points = Points::of_euler(course);
    let mut steps = Vec::new();
    for index in course.skipped..course.count {
        let sigma = points.sigmas[index];
        let stride = points.sigmas[index + 1] - sigma;
        let nodes: Vec<f64> =
            recent(&points.sigmas, index, LMS_ORDER).iter().map(|own| own - sigma).collect();
        let moments = [1, 2, 3, 4].map(|power| stride.powi(power) / f64::from(power));
        let step = points.scaled_step(course, index);
        let (from_sample, from_prediction) = course.noise_shares(level(sigma));
        let shares = (from_sample * step.input_scale, from_prediction);
        steps.push(Step { coefficients: combine(index, 1.0, &quadrature(&nodes, &moments), shares), ..step });
    }
    points.scaled_table(course, steps)
}

/// These two schedulers end a spacing of σ at its own last value, unless they end at zero.
fn solver_points(course: &Course<'_>) -> Points {
    let schedule = course.schedule;
    let mut points = Points::of_solver(course, schedule.sigmas == Sigmas::Karras);
    if schedule.sigmas != Sigmas::Trained && !schedule.ends_at_zero {
        points.sigmas[course.count] = points.sigmas[course.count - 1];
    }
    points
}

/// The order rises as estimates are gathered, and may fall again towards the end.
fn order(course: &Course<'_>, index: usize, falls: bool) -> usize {
    let solver = &course.schedule.solver;
    let highest = 1 + usize::from(solver.second_order) + usize::from(solver.third_order);
    let order = highest.min(index - course.skipped + 1);
    if falls && solver.lower_order_final { order.min(course.count - index) } else { order }
}

/// The noise is a polynomial in log σ, and is integrated over σ.
pub(super) fn deis(course: &Course<'_>) -> Vec<Step> {
    let points = solver_points(course);
    let mut steps = Vec::new();
    for index in course.skipped..course.count {
        let (sigma, next) = (points.sigmas[index], points.sigmas[index + 1]);
        let recent = recent(&points.sigmas, index, order(course, index, course.count < SHORT_RUN));
        let nodes: Vec<f64> = recent.iter().map(|own| (own / sigma).ln()).collect();
        let length = (next / sigma).ln();
        let mut moments = vec![signal(next) * (next - sigma)];
        for power in 1..PAST {
            moments.push(signal(next) * next * length.powi(power as i32) - power as f64 * moments[power - 1]);
        }
        let weights = quadrature(&nodes, &moments);
        let shares = course.noise_shares(level(sigma));
        steps.push(points.unit_step(index, combine(index, signal(next) / signal(sigma), &weights, shares)));
    }
    steps
}

/// The clean sample is a polynomial in log σ. Each run first corrects the last step with its own estimate, and then
/// predicts the next sample.
///
/// The correction and the last prediction start from the same sample. So the corrected sample is the current one,
/// plus the difference of their sums of estimates, and no sample has to be kept.
pub(super) fn unipc(course: &Course<'_>) -> Vec<Step> {
    let points = solver_points(course);
    let solver = &course.schedule.solver;
    let mut steps = Vec::new();
    let mut last: Option<Stride> = None;
    for index in course.skipped..course.count {
        let (sigma, next) = (points.sigmas[index], points.sigmas[index + 1]);
        let of_sample = next * signal(next) / (sigma * signal(sigma));
        let mut weights = [0.0; PAST + 1];
        let order = if next == 0.0 || next == sigma { 1 } else { order(course, index, true) };
        let stride = Stride { sigmas: recent(&points.sigmas, index, order), next, bh1: solver.bh1 };
        weights[0] = signal(next) * (1.0 - next / sigma);
        stride.add_differences(&mut weights, 0, 1.0, false);
        if let Some(last) = last.filter(|last| last.sigmas[0] != sigma)
            && !solver.uncorrected.contains(&(index - 1))
        {
            last.add_differences(&mut weights, 1, of_sample, true);
            last.add_differences(&mut weights, 1, -of_sample, false);
        }
        last = Some(stride);

        let clean = course.denoise(level(sigma));
        let shares = (clean.clean_from_sample, clean.clean_from_prediction);
        let coefficients = combine(index, of_sample, &weights[..=PAST.min(index)], shares);
        steps.push(points.unit_step(index, coefficients));
    }
    steps
}

/// One of UniPC's steps.
struct Stride {
    /// Where it starts, and where the earlier estimates that it uses were made.
    sigmas: Vec<f64>,
    next: f64,
    bh1: bool,
}

impl Stride {
    /// Adds `share` of its terms above the first order to the estimates' weights. Each is the difference of an estimate
    /// from that at its start, which has this `age`. A correction also has the estimate at its end.
    fn add_differences(&self, weights: &mut [f64], age: usize, share: f64, corrects: bool) {
        let start = self.sigmas[0];
        let length = (self.next / start).ln();
        let mut ages: Vec<usize> = (age + 1..age + self.sigmas.len()).collect();
        let mut nodes: Vec<f64> = self.sigmas[1..].iter().map(|own| (own / start).ln() / length).collect();
        if corrects {
            ages.push(age - 1);
            nodes.push(1.0);
        }

        let mut moments = vec![length.exp_m1() / length - 1.0];
        for power in 1..PAST {
            moments.push((power + 1) as f64 * moments[power - 1] / length - 1.0);
        }
        // The paper's B(h) cancels out, except where a lone difference simply gets half of it.
        if nodes.len() == 1 {
            moments[0] = if self.bh1 { length } else { length.exp_m1() } / 2.0;
        }
        for (index, weight) in quadrature(&nodes, &moments).into_iter().enumerate() {
            let weight = share * signal(self.next) * weight / nodes[index];
            weights[ages[index]] -= weight;
            weights[age] += weight;
        }
    }
}

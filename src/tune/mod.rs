//! The autotuner: times the candidates for each distinct contraction of a model, on the adapter at hand.

mod file;
mod trial;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use diffc_codegen::{Choice, Platform, Program, Settings, Shape, Tuning, Winners};
use diffc_runtime::internal::Gpu;
use indicatif::ProgressBar;

pub(crate) use self::file::TuningFile;
use self::trial::Trial;
use crate::{Result, progress};

/// Of the candidates that the estimates rank best, this many are timed, and so many for one algorithm.
const CANDIDATES: usize = 10;
const PER_ALGORITHM: usize = 4;
/// A smaller gain over the default is taken for noise.
const LEAST_GAIN: f64 = 1.03;
/// How much more a layer of the step counts than one that runs once.
const STEPS: f64 = 20.0;

/// A distinct contraction, and its estimated time in a picture.
struct Job {
    trial: Trial,
    tuning: Tuning,
    weight: f64,
}

/// What a search did.
#[derive(Default)]
pub(crate) struct Outcome {
    shapes: usize,
    known: usize,
    timed: usize,
    improved: usize,
    /// Candidates that gave a wrong result.
    wrong: usize,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shapes, known, timed, improved, wrong } = self;
        write!(f, "tuned {timed} of {shapes} shapes, and found faster schedules for {improved}")?;
        let rest = [
            (*known, "were tuned before"),
            (shapes - known - timed, "are left for another run"),
            (*wrong, "candidates failed or gave wrong results"),
        ];
        rest.iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, what)| write!(f, "; {count} {what}"))
    }
}

/// Adds to `winners` until every shape has one, or the time is up. The platform must have admitted the program.
pub(crate) fn search(
    program: &Program,
    platform: &Platform,
    settings: Settings<'_>,
    gpu: &Gpu,
    budget: Duration,
    winners: &mut Winners,
) -> Result<Outcome> {
    let deadline = Instant::now() + budget;
    let mut jobs = Vec::from_iter(jobs(program, platform, settings, gpu)?);
    let mut outcome = Outcome { shapes: jobs.len(), ..Outcome::default() };
    jobs.retain(|(name, _)| !winners.contains_key(name));
    jobs.sort_by(|(_, a), (_, b)| b.weight.total_cmp(&a.weight));
    outcome.known = outcome.shapes - jobs.len();

    let bar = ProgressBar::new(jobs.len() as u64)
        .with_style(progress::bar_style("{pos}/{len} shapes"))
        .with_message("tuning");
    for (name, Job { trial, tuning, .. }) in bar.wrap_iter(jobs.into_iter()) {
        let candidates = shortlist(trial.shape.candidates(&tuning));
        let Some(times) = trial.time(&candidates, &tuning, platform, deadline)? else { break };
        outcome.timed += 1;
        outcome.wrong += times.iter().filter(|time| time.is_none()).count();
        let handicap = |index: usize| if index == 0 { 1.0 } else { LEAST_GAIN };
        let right =
            times.iter().enumerate().filter_map(|(index, time)| Some((index, (*time)? * handicap(index))));
        if let Some((index, _)) = right.min_by(|a, b| a.1.total_cmp(&b.1)) {
            outcome.improved += usize::from(index > 0);
            winners.insert(name, candidates[index]);
        }
    }
    bar.finish_and_clear();
    Ok(outcome)
}

/// The program's distinct contractions, by the names of their shapes.
fn jobs(
    program: &Program,
    platform: &Platform,
    settings: Settings<'_>,
    gpu: &Gpu,
) -> Result<BTreeMap<String, Job>> {
    let mut jobs = BTreeMap::new();
    for stage in &program.stages {
        for instance in &stage.instances {
            let graph = diffc_passes::optimize(instance.graph.clone(), settings.passes(platform), |_, _| {})?;
            let traits = stage.traits.at(settings.storage);
            let Some(tuning) = richest_runnable(platform.variants(&graph, traits), gpu) else {
                continue;
            };
            for value in graph.values() {
                let Some(shape) = Shape::of(&graph, value) else { continue };
                let repeats = if stage.traits.runs_every_step && !graph[value].hoisted { STEPS } else { 1.0 };
                let weight = repeats * shape.cost(tuning.choose(&shape), &tuning);
                let job = jobs.entry(shape.to_string()).or_insert_with(|| Job {
                    trial: Trial::new(&graph, value, shape, traits),
                    tuning: tuning.clone(),
                    weight: 0.0,
                });
                job.weight += weight;
            }
        }
    }
    Ok(jobs)
}

/// The variant to tune under: the first that the adapter can run. It has the most schedules.
fn richest_runnable(variants: Vec<Tuning>, gpu: &Gpu) -> Option<Tuning> {
    variants.into_iter().find(|tuning| {
        let features = tuning.uses.names();
        tuning.kind == gpu.kind && features.iter().all(|name| gpu.capabilities.features.contains(name))
    })
}

/// The candidates that are worth timing. The first, which is the default, stays first.
fn shortlist(candidates: Vec<Choice>) -> Vec<Choice> {
    let mut kept: Vec<Choice> = Vec::new();
    for choice in candidates {
        let alike = kept.iter().filter(|earlier| earlier.has_same_algorithm(&choice)).count();
        if kept.len() < CANDIDATES && alike < PER_ALGORITHM {
            kept.push(choice);
        }
    }
    kept
}

//! Which variants of a stage may run, and in what order they are tried.

use std::collections::BTreeSet;

use crate::artifact::Artifact;
use crate::format::{AdapterKind, Index, Stage, StageSize, Variant};
use crate::gpu::{Gpu, variable};
use crate::trial::{MakeRoom, Trials};
use crate::{Error, Failure};

/// Names a variant to run in place of the one that suits the adapter.
const VARIANT_VARIABLE: &str = "DIFFC_VARIANT";

/// What a model has been told and has learnt about its variants.
pub(crate) struct Chooser {
    /// The name of the variant that the caller asks for.
    pub(crate) asked: Option<String>,
    /// The stages that must not run in a variant that may overflow.
    pub(crate) wide_stages: BTreeSet<String>,
    /// The plans that the driver has refused. They are tried again only if nothing else is left.
    pub(crate) refused_plans: BTreeSet<String>,
    pub(crate) trials: Trials,
}

impl Chooser {
    pub(crate) fn new() -> Self {
        Self {
            asked: variable(VARIANT_VARIABLE),
            wide_stages: BTreeSet::new(),
            refused_plans: BTreeSet::new(),
            trials: Trials::default(),
        }
    }

    /// The variants to try, best first: at least one. It may run their trials.
    pub(crate) fn ranked<'a>(
        &mut self,
        gpu: &Gpu,
        artifact: &Artifact,
        stage: &Stage,
        size: &'a StageSize,
        make_room: MakeRoom<'_>,
    ) -> Result<Vec<&'a Variant>, Failure> {
        let mut runnable = self.runnable(gpu, &artifact.index, stage, size)?;
        runnable.retain(|variant| !self.refused_plans.contains(&variant.plan));
        if runnable.is_empty() {
            runnable = self.runnable(gpu, &artifact.index, stage, size)?;
        }
        Ok(self.trials.rank(gpu, artifact, runnable, make_room)?)
    }

    /// The variants that the adapter can run, before any trial: at least one.
    pub(crate) fn runnable<'a>(
        &self,
        gpu: &Gpu,
        index: &Index,
        stage: &Stage,
        size: &'a StageSize,
    ) -> Result<Vec<&'a Variant>, Failure> {
        let mut variants = match &self.asked {
            Some(name) => for_name(index, size, name)?,
            None => for_kind(size, gpu.kind),
        };
        let last_resort = variants.last().copied();
        variants.retain(|variant| can_run(gpu, variant));
        if variants.is_empty() {
            return Err(unsupported(gpu, last_resort));
        }
        if self.wide_stages.contains(&stage.name) && variants.iter().any(|variant| variant.may_overflow) {
            let wide = wide_variants(gpu, size);
            if !wide.is_empty() {
                return Ok(wide);
            }
        }
        Ok(variants)
    }
}

/// The variants that the adapter can run and that cannot overflow, whichever one was asked for.
pub(crate) fn wide_variants<'a>(gpu: &Gpu, size: &'a StageSize) -> Vec<&'a Variant> {
    let mut variants = for_kind(size, gpu.kind);
    variants.retain(|variant| !variant.may_overflow && can_run(gpu, variant));
    variants
}

fn can_run(gpu: &Gpu, variant: &Variant) -> bool {
    variant.needs.unmet_by(&gpu.capabilities).is_none()
}

/// The variants for a kind of adapter, with those that are tuned for it first.
fn for_kind(size: &StageSize, kind: AdapterKind) -> Vec<&Variant> {
    let mut variants: Vec<&Variant> = size.variants.iter().collect();
    if kind == AdapterKind::Hardware {
        // A CPU's schedules would leave a GPU idle, however little memory they take.
        variants.retain(|variant| variant.tuned_for == kind);
    }
    variants.sort_by_key(|variant| variant.tuned_for != kind);
    variants
}

/// The variant of this name. A size that lacks it has the variants that stand in for another stage's.
fn for_name<'a>(index: &Index, size: &'a StageSize, name: &str) -> Result<Vec<&'a Variant>, Error> {
    if let Some(variant) = named(size, name) {
        return Ok(vec![variant]);
    }
    let mut names: Vec<&str> = Vec::new();
    for other in index.stages.iter().flat_map(|stage| &stage.sizes) {
        if let Some(asked) = named(other, name) {
            let mut variants = for_kind(size, asked.tuned_for);
            // A caller who asks for a variant that cannot overflow does not want one that can.
            if !asked.may_overflow && variants.iter().any(|variant| !variant.may_overflow) {
                variants.retain(|variant| !variant.may_overflow);
            }
            return Ok(variants);
        }
        for variant in &other.variants {
            if !names.contains(&variant.name.as_str()) {
                names.push(&variant.name);
            }
        }
    }
    let names = names.join(", ");
    Err(Error::Request(format!("{VARIANT_VARIABLE} is {name:?}, but the artifact has: {names}")))
}

fn named<'a>(size: &'a StageSize, name: &str) -> Option<&'a Variant> {
    let had_name = |variant: &&Variant| variant.former_names.iter().any(|former| former == name);
    let current = size.variants.iter().find(|variant| variant.name == name);
    current.or_else(|| size.variants.iter().find(had_name))
}

/// The failure of an adapter that cannot run even the last of the variants.
fn unsupported(gpu: &Gpu, last_resort: Option<&Variant>) -> Failure {
    let needs = last_resort.map(|variant| &variant.needs);
    let lacking = needs.and_then(|needs| needs.unmet_by(&gpu.capabilities));
    let mut failure = Failure::from(Error::Unsupported(format!(
        "{} cannot run this artifact, which needs {}. Compile it on this machine, or with the option \
         `target` portable",
        gpu.description,
        lacking.as_deref().unwrap_or("a software adapter"),
    )));
    if let Some((name, needed)) = needs.and_then(|needs| needs.limit_unmet_by(&gpu.capabilities)) {
        failure.limit = Some(gpu.capabilities.limit(name));
        failure.needed = Some(needed);
    }
    failure
}

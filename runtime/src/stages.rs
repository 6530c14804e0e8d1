//! Loads a stage when it is needed: in the best variant that fits the budget of memory, once others have made room.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::adapters::Mix;
use crate::artifact::Artifact;
use crate::executor::{Executor, Program};
use crate::format::{Feeds, MAX_BUFFER_SIZE, Manifest, Plan, ROWS_SUFFIX, Stage, StageSize, Variant};
use crate::gpu::Gpu;
use crate::inputs::{self, Tensors};
use crate::progress::Observer;
use crate::residents::{Resident, Residents};
use crate::streaming::Feeder;
use crate::variants::{Chooser, wide_variants};
use crate::{Error, Failure, Progress, Tensor, pipelines, tables, weights};

const MIB: u64 = 1 << 20;

pub(crate) struct Stages {
    pub(crate) gpu: Gpu,
    pub(crate) chooser: Chooser,
    pub(crate) residents: Residents,
    /// The manifests and the plans that have been read, by their files.
    manifests: HashMap<String, Arc<Manifest>>,
    plans: HashMap<String, Arc<Plan>>,
    /// The most bytes that the caller allows the stages together. Without it, the device's capacity is the budget.
    pub(crate) limit: Option<u64>,
    /// Whether a stage stays when another is needed and both fit.
    pub(crate) keep: bool,
    /// The adapters of the call that is under way.
    pub(crate) mix: Mix,
    /// Hears, in words, of each stage that has overflowed and is run again.
    pub(crate) on_overflow: fn(&str),
}

/// What loading a stage at one size takes.
struct Parts<'a> {
    stage: &'a Stage,
    variant: &'a Variant,
    manifest: Arc<Manifest>,
    plan: Arc<Plan>,
    /// What is streamed, where the plan is one that binds slots.
    feeds: Feeds,
    /// The most device memory that it holds.
    bytes: u64,
}

impl Parts<'_> {
    fn too_large(&self, problem: &str) -> Failure {
        let weights = match self.feeds.is_empty() {
            true => format!("{} MiB of it for weights", self.plan.weight_bytes(&self.manifest).div_ceil(MIB)),
            false => "even with its weights streamed".into(),
        };
        let error = Error::out_of_memory(format!(
            "stage `{}` needs {} MiB of device memory at this size, {weights}, but {problem}. \
             Use a smaller size or smaller weights, or allow more memory",
            self.stage.name,
            self.bytes.div_ceil(MIB),
        ));
        Failure { needed: Some(self.bytes), ..error.into() }
    }

    /// The same with as many weights streamed as a budget asks for, or with all if even that is too much.
    fn streamed(&self, budget: u64) -> Option<Self> {
        let least = self.plan.streamed_bytes(&self.manifest)?;
        let (plan, feeds) = self.plan.streamed(&self.manifest, budget.max(least))?;
        let bytes = plan.peak_bytes(&self.manifest);
        Some(Self { manifest: Arc::clone(&self.manifest), plan: Arc::new(plan), feeds, bytes, ..*self })
    }
}

impl Stages {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self {
            gpu,
            chooser: Chooser::new(),
            residents: Residents::default(),
            manifests: HashMap::new(),
            plans: HashMap::new(),
            limit: None,
            keep: true,
            mix: Mix::new(),
            on_overflow: |_| {},
        }
    }

    /// The bytes that the stages keep within, as far as unloading and leaner variants can make them.
    pub(crate) fn budget(&self) -> u64 {
        self.limit.or(self.gpu.capacity).unwrap_or(u64::MAX)
    }

    /// Starts afresh if the device has been lost. Every call of a model begins with this.
    pub(crate) fn recover(&mut self) -> Result<(), Error> {
        if self.gpu.is_lost() {
            self.residents = Residents::default();
            self.gpu = self.gpu.successor()?;
        }
        Ok(())
    }

    /// Frees the stages that `is_kept` does not name.
    pub(crate) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) -> Result<(), Error> {
        self.recover()?;
        self.residents.retain(is_kept);
        // wgpu frees a buffer only once it knows that no submission uses it.
        self.gpu.finish()
    }

    /// Fails if the stage could not be loaded even alone.
    pub(crate) fn admit(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
    ) -> Result<(), Failure> {
        let outcome = match self.ready(stage, size) {
            Some(executor) => self.check_ports(size, &executor.variant, &executor.plan),
            None => {
                let runnable = self.chooser.runnable(&self.gpu, &artifact.index, stage, size);
                runnable.and_then(|variants| self.choose(artifact, stage, size, &variants).map(drop))
            }
        };
        outcome.map_err(|failure| failure.in_stage(&stage.name))
    }

    /// A stage at one size, if it is on the device already.
    pub(crate) fn ready(&self, stage: &Stage, size: &StageSize) -> Option<&Executor> {
        let resident = self.residents.get(&stage.name).filter(|own| own.adapters.are(&self.mix, stage))?;
        let executor = resident.executor.as_ref()?;
        let running = &executor.variant;
        let is_too_narrow = running.may_overflow
            && self.chooser.wide_stages.contains(&stage.name)
            && !wide_variants(&self.gpu, size).is_empty();
        let is_for_size = size.variants.iter().any(|variant| variant.plan == running.plan);
        (is_for_size && !is_too_narrow).then_some(executor)
    }

    /// The first of some variants that fits the budget, or else the first that does with its weights streamed. If none
    /// does, the caller's limit refuses them all. A mere guess at the device's memory refuses nothing, and the smallest
    /// is tried.
    fn choose<'a>(
        &mut self,
        artifact: &Artifact,
        stage: &'a Stage,
        size: &StageSize,
        variants: &[&'a Variant],
    ) -> Result<Parts<'a>, Failure> {
        let budget = self.budget();
        let mut parts = self.within(budget, artifact, stage, size, variants)?;
        for &variant in variants {
            if parts.bytes <= budget {
                break;
            }
            let streamed = self.within(budget, artifact, stage, size, &[variant])?.streamed(budget);
            parts = streamed.filter(|streamed| streamed.bytes < parts.bytes).unwrap_or(parts);
        }
        match self.limit {
            Some(limit) if parts.bytes > limit => {
                let problem = format!("the limit is {} MiB", limit / MIB);
                Err(Failure { limit: Some(limit), ..parts.too_large(&problem) })
            }
            _ => Ok(parts),
        }
    }

    /// The first of some variants that fits in this much memory, or else the smallest.
    fn within<'a>(
        &mut self,
        bytes: u64,
        artifact: &Artifact,
        stage: &'a Stage,
        size: &StageSize,
        variants: &[&'a Variant],
    ) -> Result<Parts<'a>, Failure> {
        let manifest = read_once(&mut self.manifests, &stage.pack, || artifact.manifest(stage))?;
        let mut smallest: Option<Parts<'_>> = None;
        for &variant in variants {
            let plan = read_once(&mut self.plans, &variant.plan, || artifact.plan(variant))?;
            self.check_ports(size, variant, &plan)?;
            let parts = Parts {
                stage,
                variant,
                bytes: plan.peak_bytes(&manifest),
                manifest: Arc::clone(&manifest),
                plan,
                feeds: Feeds::new(),
            };
            if parts.bytes <= bytes {
                return Ok(parts);
            }
            if smallest.as_ref().is_none_or(|smallest| parts.bytes < smallest.bytes) {
                smallest = Some(parts);
            }
        }
        smallest.ok_or_else(|| Error::Device("no variant is left to try".into()).into())
    }

    /// The host fills tensors of the ports' shapes before the stage is loaded, so those must be the plan's.
    fn check_ports(&self, size: &StageSize, variant: &Variant, plan: &Plan) -> Result<(), Failure> {
        for (ports, regions) in [(&size.inputs, &plan.inputs), (&size.outputs, &plan.outputs)] {
            for port in ports {
                let has_place = regions.get(&port.name).is_some_and(|region| region.bytes == port.bytes());
                if !has_place || port.bytes() > self.gpu.capabilities.limit(MAX_BUFFER_SIZE) {
                    let error = Error::damaged(&variant.plan, format!("has no place for {:?}", port.name));
                    return Err(Failure { tensor: Some(port.name.clone()), ..error.into() });
                }
            }
        }
        Ok(())
    }

    /// A stage at one size, which is loaded unless it is on the device already.
    pub(crate) fn executor(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<(&Gpu, &Executor), Failure> {
        if self.ready(stage, size).is_none() {
            self.make_ready(artifact, stage, size, observer)
                .map_err(|failure| failure.in_stage(&stage.name))?;
        }
        match self.residents.executor(&stage.name) {
            Some(executor) => Ok((&self.gpu, executor)),
            None => unreachable!("a stage that has been loaded has an executor"),
        }
    }

    /// Loads stages in turn, for as long as they fit the budget together.
    pub(crate) fn preload(
        &mut self,
        artifact: &Artifact,
        wanted: &[(&Stage, &StageSize)],
        observer: &mut Observer<'_>,
    ) -> Result<(), Failure> {
        let mut room = self.budget();
        for &(stage, size) in wanted {
            let variants = self.chooser.runnable(&self.gpu, &artifact.index, stage, size)?;
            let likely_bytes = self.choose(artifact, stage, size, &variants)?.bytes;
            let Some(left) = room.checked_sub(likely_bytes) else { break };
            room = left;
            self.executor(artifact, stage, size, observer)?;
        }
        Ok(())
    }

    /// If the device runs out of memory in spite of the budget, the other stages go first, and then a leaner
    /// variant is tried. If its driver refuses a variant, the next one is.
    fn make_ready(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<(), Failure> {
        if !self.keep {
            self.residents.retain(|name| name == stage.name);
        }
        let mut variants = match self.ranked(artifact, stage, size) {
            Err(Failure { error: Error::OutOfMemory { .. }, .. }) => {
                self.retain(|_| false)?;
                self.ranked(artifact, stage, size)?
            }
            ranked => ranked?,
        };
        let mut parts = self.choose(artifact, stage, size, &variants)?;
        let mut budget = self.budget();
        loop {
            let outcome = self.load(artifact, &parts, budget, observer);
            if outcome.is_err() {
                // Other calls may have failed along with it. The next attempt is not to blame for those.
                let _ = self.gpu.check();
            }
            match outcome {
                Err(Error::OutOfMemory { .. }) if budget > 0 => budget = 0,
                Err(Error::OutOfMemory { problem }) => {
                    let leaner = self.within(parts.bytes - 1, artifact, stage, size, &variants)?;
                    if leaner.bytes >= parts.bytes {
                        return Err(parts.too_large(&problem));
                    }
                    parts = leaner;
                }
                Err(error @ Error::Device(_)) if !self.gpu.is_lost() => {
                    artifact.check_shaders(&parts.plan)?;
                    self.chooser.refused_plans.insert(parts.variant.plan.clone());
                    variants.retain(|variant| variant.plan != parts.variant.plan);
                    parts = self.choose(artifact, stage, size, &variants).map_err(|_| error)?;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// The variants to try, best first. Their trials keep to the budget too.
    fn ranked<'a>(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &'a StageSize,
    ) -> Result<Vec<&'a Variant>, Failure> {
        let budget = self.budget();
        let Self { gpu, chooser, residents, .. } = self;
        let mut make_room = |bytes: u64| {
            let Some(room) = budget.checked_sub(bytes) else { return Ok(false) };
            residents.make_room(room, &stage.name, &BTreeSet::new());
            gpu.finish().map(|()| true)
        };
        chooser.ranked(gpu, artifact, stage, size, &mut make_room)
    }

    /// Loads only what the stage lacks on the device. What has been uploaded whole stays, even after a failure.
    fn load(
        &mut self,
        artifact: &Artifact,
        parts: &Parts<'_>,
        budget: u64,
        observer: &mut Observer<'_>,
    ) -> Result<(), Error> {
        let Parts { stage, variant, manifest, plan, feeds, bytes } = parts;
        let gpu = &self.gpu;
        let Resident { weights: present, adapters, executor, .. } = self.residents.of(&stage.name);
        *executor = None;
        adapters.choose(gpu, artifact, stage, &self.mix, present)?;
        let mut needed = plan.kept_weights();
        for derived in plan.derived.iter().filter(|derived| !present.contains_key(&derived.weight)) {
            needed.extend(derived.dispatch.weights());
        }
        self.residents.make_room(budget.saturating_sub(*bytes), &stage.name, &needed);
        // wgpu frees a buffer only once it knows that no submission uses it.
        gpu.finish()?;

        let Resident { weights, pipelines, shards, adapters, executor } = self.residents.of(&stage.name);
        needed.retain(|name| !weights.contains_key(*name));
        pipelines::complete(gpu, artifact, plan, pipelines, || {
            if weights.is_empty() || !needed.is_empty() {
                let uploaded = weights::load(gpu, artifact, stage, manifest, &needed, observer)?;
                adapters.chosen.apply_to_all(gpu, &uploaded)?;
                weights.extend(uploaded);
            }
            Ok(())
        })?;
        let feeder = Feeder::new(artifact, stage, manifest, feeds, &adapters.chosen, shards, observer)?;
        *executor = Some(Executor::new(gpu, variant, plan, pipelines, weights, feeder)?);
        Ok(())
    }

    /// Answers a run's failure. If it may be an overflow, the stage is loaded in a variant that has none, and
    /// the caller runs it again. Any other failure is given back.
    pub(crate) fn widen_after(
        &mut self,
        failure: Failure,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<(), Failure> {
        let Some(executor) = self.residents.executor(&stage.name) else { return Err(failure) };
        let narrow = executor.variant.clone();
        let may_be_overflow = matches!(failure.error, Error::NotFinite { .. }) && narrow.may_overflow;
        if !may_be_overflow || self.gpu.finds_fault || wide_variants(&self.gpu, size).is_empty() {
            return Err(failure);
        }
        self.chooser.wide_stages.insert(stage.name.clone());
        let (_, executor) = self.executor(artifact, stage, size, observer)?;
        let note = format!(
            "stage `{}` gave a value that is not finite in the variant {:?}, which uses f16, so it runs again in {:?}",
            stage.name, narrow.name, executor.variant.name
        );
        observer.report(Progress::Repeating {})?;
        (self.on_overflow)(&note);
        Ok(())
    }

    /// Runs a stage once, at a size that takes the inputs. After an overflow, it runs it again.
    pub(crate) fn run_at(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        inputs: &Tensors,
        observer: &mut Observer<'_>,
    ) -> Result<Tensors, Failure> {
        let run = |stages: &mut Self, observer: &mut Observer<'_>| {
            let (gpu, executor) = stages.submit(artifact, stage, size, inputs, observer)?;
            read_outputs(gpu, executor, &stage.name, size)
        };
        let outcome = run(self, observer).or_else(|failure| {
            self.widen_after(failure, artifact, stage, size, observer)?;
            run(self, observer)
        });
        outcome.map_err(|failure| failure.in_stage(&stage.name))
    }

    /// Starts one run of a stage, whose outputs can then be read.
    pub(crate) fn submit(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        inputs: &Tensors,
        observer: &mut Observer<'_>,
    ) -> Result<(&Gpu, &Executor), Failure> {
        let manifest = read_once(&mut self.manifests, &stage.pack, || artifact.manifest(stage))?;
        let (gpu, executor) = self.executor(artifact, stage, size, observer)?;
        inputs::write(gpu, executor, size, inputs)?;
        for (port, table) in &manifest.tables {
            let region = executor.input(&format!("{port}{ROWS_SUFFIX}"))?;
            let ids = inputs.get(port).map_or(&[][..], Tensor::data);
            let room = region.bytes.min(gpu.capabilities.limit(MAX_BUFFER_SIZE));
            executor.write_bytes(gpu, region, &tables::rows(artifact, stage, table, ids, room)?)?;
        }
        executor.submit(gpu, Program::Setup)?;
        executor.submit(gpu, Program::Step)?;
        Ok((gpu, executor))
    }
}

fn read_once<T>(
    known: &mut HashMap<String, Arc<T>>,
    file: &str,
    read: impl FnOnce() -> Result<T, Error>,
) -> Result<Arc<T>, Error> {
    if !known.contains_key(file) {
        known.insert(file.into(), Arc::new(read()?));
    }
    Ok(Arc::clone(&known[file]))
}

pub(crate) fn read_outputs(
    gpu: &Gpu,
    executor: &Executor,
    stage: &str,
    size: &StageSize,
) -> Result<Tensors, Failure> {
    let mut outputs = Tensors::new();
    for port in &size.outputs {
        let data = executor.read(gpu, &[executor.output(&port.name)?])?;
        if !data.iter().all(|value| value.is_finite()) {
            let error = Error::NotFinite { stage: stage.into() };
            return Err(Failure { tensor: Some(port.name.clone()), ..error.into() });
        }
        outputs.insert(port.name.clone(), Tensor { shape: port.shape.clone(), data });
    }
    Ok(outputs)
}

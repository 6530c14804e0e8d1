//! The stages that are on the device. One is loaded when it is needed, and others make room for it.

use std::collections::HashMap;

use crate::artifact::Artifact;
use crate::executor::{Executor, Program};
use crate::format::{MAX_BUFFER_SIZE, Manifest, Plan, Stage, StageSize, Variant};
use crate::gpu::Gpu;
use crate::inputs::{self, Tensors};
use crate::progress::Observer;
use crate::variants::{Chooser, wide_variants};
use crate::{Error, Failure, Progress, Tensor, pipelines, weights};

const MIB: u64 = 1 << 20;

pub(crate) struct Stages {
    pub(crate) gpu: Gpu,
    pub(crate) chooser: Chooser,
    loaded: HashMap<String, Loaded>,
    /// The most bytes that loaded stages may take together.
    pub(crate) limit: u64,
    /// Whether a stage stays when another is needed and both fit.
    pub(crate) keep: bool,
    /// Hears, in words, of each stage that has overflowed and is run again.
    pub(crate) on_overflow: fn(&str),
}

struct Loaded {
    /// For the size last used.
    executor: Executor,
    bytes: u64,
}

/// What loading a stage at one size takes.
struct Parts<'a> {
    stage: &'a Stage,
    variant: &'a Variant,
    manifest: Manifest,
    plan: Plan,
}

impl Parts<'_> {
    fn bytes(&self) -> u64 {
        self.plan.weight_bytes(&self.manifest).saturating_add(self.plan.activation_bytes())
    }

    fn too_large(&self, problem: &str) -> Failure {
        let error = Error::out_of_memory(format!(
            "stage `{}` needs {} MiB of device memory at this size, {} MiB of it for weights, but {problem}. \
             Use a smaller size or f16 weights, or a device with more memory free",
            self.stage.name,
            self.bytes().div_ceil(MIB),
            self.plan.weight_bytes(&self.manifest).div_ceil(MIB),
        ));
        Failure { needed: Some(self.bytes()), ..error.into() }
    }
}

impl Stages {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self {
            gpu,
            chooser: Chooser::new(),
            loaded: HashMap::new(),
            limit: u64::MAX,
            keep: true,
            on_overflow: |_| {},
        }
    }

    /// Frees the stages that `is_kept` does not name.
    pub(crate) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) -> Result<(), Error> {
        self.loaded.retain(|name, _| is_kept(name));
        // wgpu frees a buffer only once it knows that no submission uses it.
        self.gpu.finish()
    }

    /// Fails if the stage could not be loaded even alone.
    pub(crate) fn admit(&self, artifact: &Artifact, stage: &Stage, size: &StageSize) -> Result<(), Failure> {
        let outcome = if self.is_ready(stage, size) {
            let executor = &self.loaded[&stage.name].executor;
            self.check_ports(size, &executor.variant, &executor.plan)
        } else {
            let runnable = self.chooser.runnable(&self.gpu, &artifact.index, stage, size);
            runnable.and_then(|variants| self.within(self.limit, artifact, stage, size, &variants).map(drop))
        };
        outcome.map_err(|failure| failure.in_stage(&stage.name))
    }

    fn is_ready(&self, stage: &Stage, size: &StageSize) -> bool {
        let Some(loaded) = self.loaded.get(&stage.name) else { return false };
        let running = &loaded.executor.variant;
        let is_too_narrow = running.may_overflow
            && self.chooser.wide_stages.contains(&stage.name)
            && !wide_variants(&self.gpu, size).is_empty();
        !is_too_narrow && size.variants.iter().any(|variant| variant.plan == running.plan)
    }

    /// The first of some variants that fits in this much memory.
    fn within<'a>(
        &self,
        limit: u64,
        artifact: &Artifact,
        stage: &'a Stage,
        size: &StageSize,
        variants: &[&'a Variant],
    ) -> Result<Parts<'a>, Failure> {
        let manifest = artifact.manifest(stage)?;
        let mut smallest: Option<Parts<'_>> = None;
        for &variant in variants {
            let parts = Parts { stage, variant, manifest: manifest.clone(), plan: artifact.plan(variant)? };
            self.check_ports(size, variant, &parts.plan)?;
            if parts.bytes() <= limit {
                return Ok(parts);
            }
            if smallest.as_ref().is_none_or(|smallest| parts.bytes() < smallest.bytes()) {
                smallest = Some(parts);
            }
        }
        let problem = format!("the limit is {} MiB", limit / MIB);
        let failure = match smallest {
            Some(parts) => parts.too_large(&problem),
            None => Error::out_of_memory(problem).into(),
        };
        Err(Failure { limit: Some(limit), ..failure })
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
        if !self.is_ready(stage, size) {
            self.make_ready(artifact, stage, size, observer)
                .map_err(|failure| failure.in_stage(&stage.name))?;
        }
        Ok((&self.gpu, &self.loaded[&stage.name].executor))
    }

    /// When the device runs out of memory, the other stages go first, and then a leaner variant is tried.
    /// When its driver rejects a variant with features, the next one is.
    fn make_ready(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<(), Failure> {
        let mut variants = match self.chooser.ranked(&self.gpu, artifact, stage, size) {
            // A trial takes a little memory of its own.
            Err(Failure { error: Error::OutOfMemory { .. }, .. }) => {
                self.retain(|_| false)?;
                self.chooser.ranked(&self.gpu, artifact, stage, size)?
            }
            ranked => ranked?,
        };
        let mut parts = self.within(self.limit, artifact, stage, size, &variants)?;
        let mut others_bytes = 0u64;
        for (name, loaded) in &self.loaded {
            if *name != stage.name {
                others_bytes = others_bytes.saturating_add(loaded.bytes);
            }
        }
        let mut is_alone = !self.keep;
        loop {
            is_alone |= others_bytes.saturating_add(parts.bytes()) > self.limit;
            self.retain(|name| !is_alone || name == stage.name)?;
            let outcome = self.load(artifact, &parts, observer);
            if outcome.is_err() {
                // Pipelines that were still being made may have failed too. The next variant is not to blame.
                let _ = self.gpu.check();
            }
            match outcome {
                Err(Error::OutOfMemory { problem }) if is_alone => {
                    let leaner = self.within(parts.bytes() - 1, artifact, stage, size, &variants);
                    parts = leaner.map_err(|_| parts.too_large(&problem))?;
                }
                Err(Error::OutOfMemory { .. }) => is_alone = true,
                Err(error @ Error::Device(_)) => {
                    artifact.check_shaders(&parts.plan)?;
                    if parts.variant.needs.features.is_empty() {
                        return Err(error.into());
                    }
                    variants.retain(|variant| variant.plan != parts.variant.plan);
                    parts = self.within(self.limit, artifact, stage, size, &variants).map_err(|_| error)?;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    fn load(
        &mut self,
        artifact: &Artifact,
        parts: &Parts<'_>,
        observer: &mut Observer<'_>,
    ) -> Result<(), Error> {
        let Parts { stage, variant, manifest, plan } = parts;
        // Another size's buffers are freed before this one's are made, and its weights serve again.
        let (mut wanted, earlier) = (plan.kept_weights(), self.loaded.remove(&stage.name));
        let mut weights = earlier.map(|loaded| loaded.executor.weights).unwrap_or_default();
        let lacking = plan.derived.iter().filter(|derived| !weights.contains_key(&derived.weight));
        wanted.extend(lacking.flat_map(|derived| derived.dispatch.weights()));
        weights.retain(|name, _| wanted.contains(name.as_str()));
        wanted.retain(|name| !weights.contains_key(*name));

        let upload = || match wanted.is_empty() && !weights.is_empty() {
            true => Ok(Default::default()),
            false => weights::load(&self.gpu, artifact, stage, manifest, &wanted, observer),
        };
        let (pipelines, uploaded) = pipelines::create(&self.gpu, artifact, &plan.pipelines, upload)?;
        weights.extend(uploaded);
        let executor = Executor::new(&self.gpu, variant, plan, &pipelines, weights)?;
        self.loaded.insert(stage.name.clone(), Loaded { executor, bytes: parts.bytes() });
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
        let Some(loaded) = self.loaded.get(&stage.name) else { return Err(failure) };
        let narrow = loaded.executor.variant.clone();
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
            let (gpu, executor) = stages.executor(artifact, stage, size, observer)?;
            inputs::write(gpu, executor, size, inputs)?;
            executor.submit(gpu, Program::Setup)?;
            executor.submit(gpu, Program::Step)?;
            read_outputs(gpu, executor, &stage.name, size)
        };
        let outcome = run(self, observer).or_else(|failure| {
            self.widen_after(failure, artifact, stage, size, observer)?;
            run(self, observer)
        });
        outcome.map_err(|failure| failure.in_stage(&stage.name))
    }
}

pub(crate) fn read_outputs(
    gpu: &Gpu,
    executor: &Executor,
    stage: &str,
    size: &StageSize,
) -> Result<Tensors, Failure> {
    let mut outputs = Tensors::new();
    for port in &size.outputs {
        let data = executor.read(gpu, executor.output(&port.name)?)?;
        if !data.iter().all(|value| value.is_finite()) {
            let error = Error::NotFinite { stage: stage.into() };
            return Err(Failure { tensor: Some(port.name.clone()), ..error.into() });
        }
        outputs.insert(port.name.clone(), Tensor { shape: port.shape.clone(), data });
    }
    Ok(outputs)
}

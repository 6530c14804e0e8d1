//! The stages that are on the device. One is loaded when it is needed, and others make room for it.

use std::collections::HashMap;

use crate::artifact::Artifact;
use crate::executor::{Executor, Program};
use crate::format::{MAX_BUFFER_SIZE, Manifest, Plan, Stage, StageSize, Variant};
use crate::gpu::Gpu;
use crate::inputs::{self, Tensors};
use crate::progress::Observer;
use crate::{Error, Failure, Tensor, pipelines, weights};

const MIB: u64 = 1 << 20;

pub(crate) struct Stages {
    pub(crate) gpu: Gpu,
    loaded: HashMap<String, Loaded>,
    /// The most bytes that loaded stages may take together.
    pub(crate) limit: u64,
    /// Whether a stage stays when another is needed and both fit.
    pub(crate) keep: bool,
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
        Self { gpu, loaded: HashMap::new(), limit: u64::MAX, keep: true }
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
            self.within(self.limit, artifact, stage, size).map(drop)
        };
        outcome.map_err(|failure| failure.in_stage(&stage.name))
    }

    fn is_ready(&self, stage: &Stage, size: &StageSize) -> bool {
        let loaded = self.loaded.get(&stage.name);
        loaded.is_some_and(|loaded| {
            size.variants.iter().any(|variant| variant.plan == loaded.executor.variant.plan)
        })
    }

    /// The first variant that the adapter can run in this much memory.
    fn within<'a>(
        &self,
        limit: u64,
        artifact: &Artifact,
        stage: &'a Stage,
        size: &'a StageSize,
    ) -> Result<Parts<'a>, Failure> {
        let manifest = artifact.manifest(stage)?;
        let mut smallest: Option<Parts<'_>> = None;
        for variant in self.gpu.runnable(stage, size)? {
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
    /// When its driver rejects a variant with features, one without any is.
    fn make_ready(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<(), Failure> {
        let mut parts = self.within(self.limit, artifact, stage, size)?;
        let mut total = parts.bytes();
        for (name, loaded) in &self.loaded {
            if *name != stage.name {
                total = total.saturating_add(loaded.bytes);
            }
        }
        let mut is_alone = !self.keep || total > self.limit;
        loop {
            self.retain(|name| !is_alone || name == stage.name)?;
            match self.load(artifact, &parts, observer) {
                Err(Error::OutOfMemory { problem }) if is_alone => {
                    let leaner = self.within(parts.bytes() - 1, artifact, stage, size);
                    parts = leaner.map_err(|_| parts.too_large(&problem))?;
                }
                Err(Error::OutOfMemory { .. }) => is_alone = true,
                Err(error @ Error::Device(_)) => {
                    artifact.check_shaders(&parts.plan)?;
                    if parts.variant.needs.features.is_empty() {
                        return Err(error.into());
                    }
                    let runnable = self.gpu.runnable(stage, size)?;
                    let plain = runnable.into_iter().find(|variant| variant.needs.features.is_empty());
                    let variant = plain.ok_or(error)?;
                    parts = Parts { variant, plan: artifact.plan(variant)?, ..parts };
                    self.check_ports(size, variant, &parts.plan)?;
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

    /// Runs a stage once, at a size that takes the inputs.
    pub(crate) fn run_at(
        &mut self,
        artifact: &Artifact,
        stage: &Stage,
        size: &StageSize,
        inputs: &Tensors,
        observer: &mut Observer<'_>,
    ) -> Result<Tensors, Failure> {
        let (gpu, executor) = self.executor(artifact, stage, size, observer)?;
        let run = || {
            inputs::write(gpu, executor, size, inputs)?;
            executor.submit(gpu, Program::Setup)?;
            executor.submit(gpu, Program::Step)?;
            read_outputs(gpu, executor, &stage.name, size)
        };
        run().map_err(|failure| failure.in_stage(&stage.name))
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

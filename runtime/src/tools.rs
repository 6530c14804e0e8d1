//! What the compiler's commands do with a model, beyond the stable API.

use std::ops::ControlFlow;
use std::path::Path;

use crate::executor::Executor;
use crate::format::Variant;
use crate::gpu::Gpu;
use crate::inputs::{self, Tensors};
use crate::pipelines::Cache;
use crate::progress::Observer;
use crate::sampling::{self, Listeners};
use crate::{Error, Model, Picture, Settings, Tensor};

/// A model, with the calls that measure and steer it.
pub struct Tools<'a>(pub &'a mut Model);

impl<'a> Tools<'a> {
    /// Paints a picture, and shows `probe` all of the denoiser's outputs at every step.
    pub fn generate_probed(self, settings: &Settings, probe: sampling::Probe<'_>) -> Result<Picture, Error> {
        // A run that is repeated would show its first steps twice.
        for stage in &self.0.artifact.index.stages {
            self.0.stages.chooser.wide_stages.insert(stage.name.clone());
        }
        let observer = Observer(&mut |_| ControlFlow::Continue(()));
        let listeners = Listeners { observer, on_preview: None, probe: Some(probe) };
        Ok(sampling::paint(&self.0.artifact, &mut self.0.stages, settings, listeners)?)
    }

    /// Unloads each stage as the next is loaded, which costs nothing if no picture follows.
    pub fn keep_one_stage(self) {
        self.0.stages.keep = false;
    }

    /// Keeps what the driver compiles in a folder, where the backend can.
    ///
    /// # Safety
    ///
    /// The driver trusts what it is given back, so only diffc may write to the folder.
    pub unsafe fn cache_pipelines(self, folder: &Path) {
        // SAFETY: the caller vouches for the folder.
        self.0.stages.gpu.cache = unsafe { Cache::open(&self.0.stages.gpu, folder) };
    }

    /// Keeps the verdicts of trials in a folder, and takes those that are there.
    pub fn remember_trials(self, folder: &Path) {
        self.0.stages.chooser.trials.folder = Some(folder.into());
    }

    /// Tells a function, in words, of each stage that overflows and is run again.
    pub fn on_overflow(self, listener: fn(&str)) {
        self.0.stages.on_overflow = listener;
    }

    /// Unloads every stage, and runs this variant of each from now on.
    pub fn choose_variant(self, name: &str) -> Result<(), Error> {
        self.0.stages.chooser.asked = Some(name.into());
        self.0.stages.chooser.wide_stages.clear();
        self.0.stages.retain(|_| false)
    }

    /// Puts a stage on the device with the adapters of some settings, and returns the chosen variant. `size` is an
    /// index into the stage's sizes.
    pub fn prepare(self, stage: &str, size: usize, settings: &Settings) -> Result<&'a Variant, Error> {
        self.0.stages.mix = sampling::mix(self.0.artifact.index.adapter_names(), settings)?;
        Ok(&self.executor(stage, size)?.1.variant)
    }

    /// Runs that stage once.
    pub fn run(self, stage: &str, size: usize, inputs: &Tensors) -> Result<Tensors, Error> {
        let Model { artifact, stages } = self.0;
        let (stage, observer) = (artifact.stage(stage)?, &mut Observer(&mut |_| ControlFlow::Continue(())));
        Ok(stages.run_at(artifact, stage, &stage.sizes[size], inputs, observer)?)
    }

    /// Runs a stage once with the adapters of some settings, at the size that takes these inputs.
    pub fn run_with(self, stage: &str, inputs: &Tensors, settings: &Settings) -> Result<Tensors, Error> {
        let Model { artifact, stages } = self.0;
        stages.recover()?;
        stages.mix = sampling::mix(artifact.index.adapter_names(), settings)?;
        let (stage, observer) = (artifact.stage(stage)?, &mut Observer(&mut |_| ControlFlow::Continue(())));
        Ok(stages.run_at(artifact, stage, inputs::size_for(stage, inputs)?, inputs, observer)?)
    }

    /// Runs a stage once, at the size that takes these inputs, and gives that size's index and the outputs. Values
    /// that are not finite are neither refused nor computed again in a wider variant.
    pub fn run_unchecked(self, stage: &str, inputs: &Tensors) -> Result<(usize, Tensors), Error> {
        let Model { artifact, stages } = self.0;
        let (stage, observer) = (artifact.stage(stage)?, &mut Observer(&mut |_| ControlFlow::Continue(())));
        let size = inputs::size_for(stage, inputs)?;
        let (gpu, executor) = stages.submit(artifact, stage, size, inputs, observer)?;
        let mut outputs = Tensors::new();
        for port in &size.outputs {
            let data = executor.read(gpu, &[executor.output(&port.name)?])?;
            outputs.insert(port.name.clone(), Tensor { shape: port.shape.clone(), data });
        }
        Ok((stage.sizes.iter().position(|own| std::ptr::eq(own, size)).unwrap_or(0), outputs))
    }

    /// Runs that stage on the inputs that it last had. Gives when each of its dispatches started and
    /// ended, in nanoseconds.
    pub fn time_dispatches(self, stage: &str, size: usize) -> Result<Vec<[f64; 2]>, Error> {
        let (gpu, executor) = self.executor(stage, size)?;
        executor.time(gpu)
    }

    /// The device that the model is on.
    pub fn gpu(self) -> &'a Gpu {
        &self.0.stages.gpu
    }

    fn executor(self, stage: &str, size: usize) -> Result<(&'a Gpu, &'a Executor), Error> {
        let Model { artifact, stages } = self.0;
        stages.recover()?;
        let (stage, observer) = (artifact.stage(stage)?, &mut Observer(&mut |_| ControlFlow::Continue(())));
        Ok(stages.executor(artifact, stage, &stage.sizes[size], observer)?)
    }
}

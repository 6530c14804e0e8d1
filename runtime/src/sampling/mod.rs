//! The sampling loop. The sample stays on the device from the first noise to the last step.

mod noise;
mod picture;
mod settings;
mod table;

pub use picture::{Picture, interleave};
pub use settings::{Sampler, Settings};
pub use table::Coefficients;

use self::noise::Noise;
use self::table::Step;
use crate::artifact::Artifact;
use crate::executor::{Executor, Program};
use crate::format::{DENOISER, Port, SAMPLE, StageSize, TIMESTEP};
use crate::gpu::Gpu;
use crate::progress::Observer;
use crate::{Error, Progress};

/// A picture's settings, checked against the artifact before anything is loaded.
pub(crate) struct Job<'a> {
    pub(crate) size: &'a StageSize,
    sampler: Sampler,
    seed: u64,
    steps: Vec<Step>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(artifact: &'a Artifact, settings: &Settings) -> Result<Self, Error> {
        let Some(sampling) = &artifact.index.sampling else {
            return Err(Error::Request(format!(
                "this model cannot paint: that needs a `{DENOISER}` stage from a sample of 1 to 4 channels and a \
                 timestep to a prediction of the same shape. `diffc run` can still run its stages"
            )));
        };
        let size = artifact.stage(DENOISER)?.size(settings.size)?;
        let sampler = settings.sampler.map_or_else(|| sampling.default_sampler.parse(), Ok)?;
        let steps = table::steps(sampling, sampler, settings.steps.unwrap_or(sampling.default_steps))?;
        Ok(Self { size, sampler, seed: settings.seed, steps })
    }

    pub(crate) fn paint(
        &self,
        gpu: &Gpu,
        executor: &Executor,
        observer: &mut Observer<'_>,
    ) -> Result<Picture, Error> {
        let port = |name: &str| self.size.inputs.iter().find(|port: &&Port| port.name == name);
        let (Some(plan), Some(sample_port), Some(timestep_port)) =
            (&executor.plan.sampler, port(SAMPLE), port(TIMESTEP))
        else {
            return Err(executor.damaged("has no sampler"));
        };
        let &[1, channels @ 1..=4, height, width] = &sample_port.shape[..] else {
            return Err(executor.damaged("samples something that is not a picture"));
        };
        let (sample, timestep) = (executor.input(sample_port)?, executor.input(timestep_port)?);

        let (mut noise, count) = (Noise::new(self.seed), channels * height * width);
        let first = noise.draw(count);
        executor.write(gpu, sample, &first)?;
        // Steps without noise multiply this region by zero, so it must not hold a stale NaN.
        executor.write(gpu, &plan.noise, &first)?;
        executor.write(gpu, &plan.fault, &[0.0])?;
        executor.submit(gpu, Program::Setup);

        // One step is always queued behind the one being waited for, so the device never idles.
        let total = self.steps.len() as u64;
        let mut previous = gpu.queue.submit([]);
        for (done, step) in (0..).zip(&self.steps) {
            executor.write(gpu, timestep, &[step.timestep as f32])?;
            executor.write(gpu, &plan.coefficients, &step.coefficients.to_array())?;
            if step.draws_noise {
                executor.write(gpu, &plan.noise, &noise.draw(count))?;
            }
            executor.submit(gpu, Program::Step);
            executor.submit(gpu, Program::SamplerUpdate);
            gpu.wait(std::mem::replace(&mut previous, gpu.queue.submit([])))?;
            observer.report(Progress::Sampling { done, total })?;
        }

        let values = executor.read(gpu, sample)?;
        let faulted = executor.read(gpu, &plan.fault)?.iter().any(|word| word.to_bits() != 0);
        if faulted || !values.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite(DENOISER.into()));
        }
        observer.report(Progress::Sampling { done: total, total })?;
        let pixels = interleave(&values, channels);
        let (seed, sampler, steps) = (self.seed, self.sampler, self.steps.len() as u32);
        Ok(Picture { width: width as u32, height: height as u32, channels, pixels, seed, sampler, steps })
    }
}

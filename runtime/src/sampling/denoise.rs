//! The sampling loop. The sample stays on the device from the first noise to the last step.

use super::Job;
use super::start::Start;
use super::table::Table;
use crate::executor::Program;
use crate::format::{DENOISER, SAMPLE, StageSize, TIMESTEP};
use crate::inputs::{self, Tensors};
use crate::stages::read_outputs;
use crate::{Error, Progress, Tensor};

/// Takes the start through every step. `inputs` are those of the denoiser that no step changes.
pub(super) fn denoise(
    job: &mut Job<'_, '_>,
    size: &StageSize,
    table: &Table,
    guidance: f32,
    start: Start,
    mut inputs: Tensors,
) -> Result<Vec<f32>, Error> {
    let Job { artifact, stages, observer, probe, noise, .. } = job;
    let (gpu, executor) = stages.executor(artifact, artifact.stage(DENOISER)?, size, observer)?;
    let (Some(plan), Some(sample)) = (&executor.plan.sampler, size.input(SAMPLE)) else {
        return Err(executor.damaged("has no sampler"));
    };
    let timestep = executor.input(TIMESTEP)?;

    let scaled = start.state.iter().map(|value| value * table.steps[0].input_scale);
    let item: Vec<f32> = scaled.chain(start.extra_channels).collect();
    inputs.insert(SAMPLE.into(), Tensor::new(sample.shape.clone(), item.repeat(sample.shape[0]))?);
    inputs::write(gpu, executor, size, &inputs)?;
    executor.write(gpu, &plan.state, &start.state)?;
    // Steps multiply what they do not use by zero, so none of it may hold a stale NaN.
    for region in [&plan.noise, &plan.history, &plan.edit, &plan.fault] {
        executor.clear(gpu, region)?;
    }
    start.edit.map_or(Ok(()), |planes| executor.write(gpu, &plan.edit, &planes))?;
    executor.submit(gpu, Program::Setup)?;

    // One step is always queued behind the one being waited for, so the device never idles.
    let total = table.steps.len() as u64;
    let mut previous = gpu.submit(|_| {});
    for (index, step) in table.steps.iter().enumerate() {
        executor.write(gpu, timestep, &[step.timestep])?;
        executor.write(gpu, &plan.coefficients, &table.row(index, guidance))?;
        if step.draws_noise {
            executor.write(gpu, &plan.noise, &noise.draw(start.state.len()))?;
        }
        executor.submit(gpu, Program::Step)?;
        if let Some(probe) = probe {
            probe(read_outputs(gpu, executor, DENOISER, size)?);
        }
        executor.submit(gpu, Program::SamplerUpdate)?;
        gpu.wait(std::mem::replace(&mut previous, gpu.submit(|_| {})))?;
        observer.report(Progress::Sampling { done: index as u64, total })?;
    }

    let values = executor.read(gpu, &plan.state)?;
    let faulted = executor.read(gpu, &plan.fault)?.iter().any(|word| word.to_bits() != 0);
    if faulted || !values.iter().all(|value| value.is_finite()) {
        return Err(Error::NotFinite { stage: DENOISER.into() });
    }
    observer.report(Progress::Sampling { done: total, total })?;
    Ok(values)
}

//! The sampling loop. The state stays on the device from the first step to the last, and is read back on the
//! way only for previews.

use super::preview::{Decoder, Previewer};
use super::{Job, Listeners, gather};
use crate::executor::Program;
use crate::format::recipe::{GUIDANCE, Sample};
use crate::format::{Stage, StageSize};
use crate::stages::read_outputs;
use crate::{Error, Failure, Progress, Tensor, inputs};

impl Job<'_, '_> {
    /// Takes the first state through every step, and gives the last one. After an overflow, it starts again.
    pub(super) fn denoise(
        &mut self,
        sample: &Sample,
        stage: &Stage,
        size: &StageSize,
    ) -> Result<Tensor, Failure> {
        let first_noise = self.noise.clone();
        self.take_steps(sample, stage, size).or_else(|failure| {
            self.stages.widen_after(failure, self.artifact, stage, size, &mut self.listeners.observer)?;
            self.noise = first_noise;
            self.take_steps(sample, stage, size)
        })
    }

    fn take_steps(&mut self, sample: &Sample, stage: &Stage, size: &StageSize) -> Result<Tensor, Failure> {
        let Listeners { observer, on_preview, probe } = &mut *self.listeners;
        let stepping = self.request.stepping()?;
        let table = &stepping.table;
        let offset = self.request.recipe.sampling.as_ref().map_or(0.0, |sampling| sampling.guidance_offset);
        let guidance = (self.request.number(GUIDANCE).unwrap_or(1.0) + offset) as f32;
        let first = &self.values[&sample.state];
        let mut previewing = None;
        let mut decoder = None;
        if let Some(on_preview) = on_preview {
            let previewer = Previewer::new(&sample.preview, stepping, guidance, first, self.picture)?;
            previewing = Some((previewer, on_preview));
            if let Some(name) = &sample.preview.stage {
                decoder =
                    Some(Decoder::load(self.artifact, self.stages, name, first, self.picture, observer)?);
            }
        }

        self.stages.executor(self.artifact, stage, size, observer)?;
        let stages = &*self.stages;
        let gpu = &stages.gpu;
        let Some(executor) = stages.residents.executor(&stage.name) else {
            unreachable!("a stage that has been loaded has an executor")
        };
        let (Some(plan), Some(state_port)) = (&executor.plan.sampler, size.input(&sample.ports.state)) else {
            return Err(executor.damaged("has no sampler").into());
        };
        let time = executor.input(&sample.ports.time)?;
        let prediction = executor.output(&sample.ports.prediction)?;

        let mut item: Vec<f32> = first.data.iter().map(|value| value * table.steps[0].input_scale).collect();
        if let Some(extra) = &sample.extra {
            item.extend(&self.values[extra].data);
        }
        let mut inputs = gather(&self.values, &sample.inputs, size, None);
        let batch = Tensor { shape: state_port.shape.clone(), data: item.repeat(state_port.shape[0]) };
        inputs.insert(state_port.name.clone(), batch);
        inputs::write(gpu, executor, size, &inputs)?;
        executor.write(gpu, &plan.state, &first.data)?;
        // Steps multiply what they do not use by zero, so none of it may hold a stale NaN.
        for region in [&plan.noise, &plan.history, &plan.edit, &plan.fault] {
            executor.clear(gpu, region)?;
        }
        if let Some(edit) = &sample.edit {
            executor.write(gpu, &plan.edit, &self.values[edit].data)?;
        }
        executor.submit(gpu, Program::Setup)?;

        // One step is always queued behind the one being waited for, so the device never idles.
        let total = table.steps.len() as u64;
        let mut previous = gpu.queue.submit(|_| {});
        for (index, step) in table.steps.iter().enumerate() {
            executor.write(gpu, time, &vec![step.timestep; time.bytes as usize / 4])?;
            executor.write(gpu, &plan.coefficients, &table.row(index, guidance))?;
            if step.draws_noise {
                executor.write(gpu, &plan.noise, &self.noise.draw(first.data.len()))?;
            }
            let mut closed = Vec::new();
            for (port, hint) in sample.scales.iter().zip(&self.request.settings.hints) {
                let scale = hint.scale_at(index, table.steps.len());
                executor.write(gpu, executor.input(port)?, &[scale])?;
                closed.extend((scale == 0.0).then_some(port.as_str()));
            }
            executor.submit_without(gpu, Program::Step, &closed)?;
            if let Some(probe) = probe {
                probe(read_outputs(gpu, executor, &stage.name, size)?);
            }
            // The update has not run yet, so the state is the one that the prediction was made from.
            if let Some((previewer, on_preview)) = &mut previewing {
                let values = executor.read(gpu, &[&plan.state, prediction])?;
                let (state, predicted) = values.split_at(first.data.len());
                if !is_finite(&values) {
                    return Err(Error::NotFinite { stage: stage.name.clone() }.into());
                }
                let guess = previewer.guess(index, state, predicted);
                let decoded = decoder.as_ref().map(|decoder| decoder.decode(stages, &guess)).transpose()?;
                on_preview(
                    gpu,
                    previewer.preview(index, decoded.flatten().unwrap_or_else(|| previewer.rough(&guess))),
                )?;
            }
            executor.submit(gpu, Program::SamplerUpdate)?;
            gpu.queue.outwait(&std::mem::replace(&mut previous, gpu.queue.submit(|_| {})))?;
            observer.report(Progress::Sampling { done: index as u64, total })?;
        }

        let mut data = executor.read(gpu, &[&plan.state, &plan.fault])?;
        let has_faulted = data.split_off(first.data.len()).iter().any(|word| word.to_bits() != 0);
        if has_faulted || !is_finite(&data) {
            return Err(Error::NotFinite { stage: stage.name.clone() }.into());
        }
        observer.report(Progress::Sampling { done: total, total })?;
        Ok(Tensor { shape: first.shape.clone(), data })
    }
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

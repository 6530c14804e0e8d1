//! A plan on the device. Everything is created up front, so running it only records and submits.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use wgpu::BufferUsages;

use crate::format::{ALIGNMENT, Dispatch, FLOP_BUDGET, Plan, Region, Storage, Variant};
use crate::gpu::Gpu;
use crate::weights::Weights;
use crate::{Error, timing};

/// Short submissions keep a GPU's watchdog quiet, and start it while the rest is recorded.
pub(crate) const DISPATCHES_PER_SUBMISSION: usize = 64;

/// One of a plan's lists of dispatches.
#[derive(Clone, Copy)]
pub(crate) enum Program {
    Setup,
    Step,
    SamplerUpdate,
}

#[derive(Clone)]
pub(crate) struct Command {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    workgroups: [u32; 3],
    flops: u64,
}

impl Command {
    pub(crate) fn new<'a>(
        gpu: &Gpu,
        label: &str,
        pipeline: &wgpu::ComputePipeline,
        ranges: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
        workgroups: [u32; 3],
        flops: u64,
    ) -> Self {
        let entry = |(binding, range)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range),
        };
        let bindings = gpu.guarded(|device| {
            device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: Some(label),
                layout: &pipeline.get_bind_group_layout(0),
                entries: &(0..).zip(ranges).map(entry).collect::<Vec<_>>(),
            })
        });
        Self { pipeline: pipeline.clone(), bindings, workgroups, flops }
    }

    pub(crate) fn record(&self, pass: &mut wgpu::ComputePass<'_>) {
        let [x, y, z] = self.workgroups;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}

pub(crate) struct Executor {
    pub(crate) variant: Variant,
    pub(crate) plan: Plan,
    pub(crate) weights: Weights,
    buffers: Vec<wgpu::Buffer>,
    readback: wgpu::Buffer,
    /// Indexed by [`Program`].
    programs: [Vec<Command>; 3],
}

impl Executor {
    /// `weights` has each that the plan keeps, or the source that it is derived from.
    pub(crate) fn new(
        gpu: &Gpu,
        variant: &Variant,
        plan: &Plan,
        pipelines: &[wgpu::ComputePipeline],
        weights: Weights,
    ) -> Result<Self, Error> {
        let mut executor = Self {
            variant: variant.clone(),
            plan: plan.clone(),
            weights,
            buffers: Vec::new(),
            readback: gpu.buffer("readback", plan.readback_bytes(), BufferUsages::MAP_READ),
            programs: Default::default(),
        };
        executor.derive(gpu, plan, pipelines)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        executor.buffers =
            plan.buffers.iter().map(|&bytes| gpu.buffer("activations", bytes, usage)).collect();
        gpu.check()?;

        let update = plan.sampler.as_ref().map_or(&[][..], |sampler| &sampler.update);
        let bind = |dispatches| executor.commands(gpu, pipelines, dispatches);
        executor.programs = [bind(&plan.setup)?, bind(&plan.step)?, bind(update)?];
        gpu.check()?;
        Ok(executor)
    }

    /// Makes the derived weights that are lacking. Each source is freed as soon as it has served.
    fn derive(&mut self, gpu: &Gpu, plan: &Plan, pipelines: &[wgpu::ComputePipeline]) -> Result<(), Error> {
        let kept = plan.kept_weights();
        for (index, derived) in plan.derived.iter().enumerate() {
            if !self.weights.contains_key(&derived.weight) {
                self.weights.insert(
                    derived.weight.clone(),
                    gpu.buffer(&derived.weight, derived.bytes, BufferUsages::STORAGE),
                );
                gpu.check()?;
                submit(gpu, &self.commands(gpu, pipelines, std::slice::from_ref(&derived.dispatch))?);
            }
            for source in derived.dispatch.weights().filter(|source| !kept.contains(source)) {
                if plan.derived[index + 1..]
                    .iter()
                    .all(|later| later.dispatch.weights().all(|name| name != source))
                {
                    self.weights.remove(source);
                }
            }
            gpu.finish()?;
        }
        self.weights.retain(|name, _| kept.contains(name.as_str()));
        Ok(())
    }

    fn commands(
        &self,
        gpu: &Gpu,
        pipelines: &[wgpu::ComputePipeline],
        dispatches: &[Dispatch],
    ) -> Result<Vec<Command>, Error> {
        // Equal lists of numbers share a place in one uniform buffer.
        let (mut words, mut places) = (Vec::new(), BTreeMap::new());
        for Dispatch { numbers, .. } in dispatches.iter().filter(|dispatch| !dispatch.numbers.is_empty()) {
            places.entry(numbers).or_insert_with(|| {
                let start = words.len();
                words.extend(numbers);
                words.resize(words.len().next_multiple_of(ALIGNMENT as usize / 4), 0u32);
                4 * start as u64
            });
        }
        let uniforms = gpu.buffer("numbers", 4 * words.len() as u64, BufferUsages::UNIFORM);
        gpu.write(&uniforms, 0, bytemuck::cast_slice(&words));

        let command = |dispatch: &Dispatch| {
            let pipeline = pipelines
                .get(dispatch.pipeline)
                .ok_or_else(|| self.damaged("names a pipeline that it lacks"))?;
            let range =
                |buffer, offset, bytes| wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes) };
            let ranges = dispatch
                .bindings
                .iter()
                .map(|region| Ok(range(self.buffer(region)?, region.offset, region.bytes)));
            let numbers = places.get(&dispatch.numbers).map(|&offset| {
                Ok(range(&uniforms, offset, 4 * dispatch.numbers.len().next_multiple_of(4) as u64))
            });
            let ranges = ranges.chain(numbers).collect::<Result<Vec<_>, Error>>()?;
            Ok(Command::new(gpu, &dispatch.label, pipeline, ranges, dispatch.workgroups, dispatch.flops))
        };
        dispatches.iter().map(command).collect()
    }

    /// The buffer that holds a region, if it holds all of it.
    fn buffer(&self, region: &Region) -> Result<&wgpu::Buffer, Error> {
        let buffer = match &region.storage {
            Storage::Buffer(index) => self.buffers.get(*index),
            Storage::Weight(name) => self.weights.get(name),
        };
        let is_whole_words = region.bytes > 0 && region.bytes.is_multiple_of(4);
        let holds = |buffer: &&wgpu::Buffer| {
            is_whole_words && region.offset.saturating_add(region.bytes) <= buffer.size()
        };
        buffer.filter(holds).ok_or_else(|| self.damaged("points outside its buffers"))
    }

    pub(crate) fn damaged(&self, problem: &str) -> Error {
        Error::damaged(&self.variant.plan, problem)
    }

    /// Where one of the plan's inputs goes.
    pub(crate) fn input(&self, name: &str) -> Result<&Region, Error> {
        self.place(&self.plan.inputs, name)
    }

    /// Where one of the plan's outputs is.
    pub(crate) fn output(&self, name: &str) -> Result<&Region, Error> {
        self.place(&self.plan.outputs, name)
    }

    fn place<'a>(&self, regions: &'a BTreeMap<String, Region>, name: &str) -> Result<&'a Region, Error> {
        let region = regions.get(name).ok_or_else(|| self.damaged(&format!("has no place for {name:?}")))?;
        self.buffer(region).map(|_| region)
    }

    /// Fills a region, before whatever is submitted next.
    pub(crate) fn write(&self, gpu: &Gpu, region: &Region, values: &[f32]) -> Result<(), Error> {
        if size_of_val(values) as u64 != region.bytes {
            return Err(self.damaged("gives an input the wrong size"));
        }
        gpu.write(self.buffer(region)?, region.offset, bytemuck::cast_slice(values));
        Ok(())
    }

    /// Fills a region with zeros, likewise.
    pub(crate) fn clear(&self, gpu: &Gpu, region: &Region) -> Result<(), Error> {
        self.buffer(region)?;
        self.write(gpu, region, &vec![0.0; region.bytes as usize / 4])
    }

    /// Queues a program without waiting for it.
    pub(crate) fn submit(&self, gpu: &Gpu, program: Program) -> Result<(), Error> {
        let commands = &self.programs[program as usize];
        match program {
            Program::Setup if gpu.finds_fault => self.check_each(gpu, commands, &self.plan.setup),
            Program::Step if gpu.finds_fault => self.check_each(gpu, commands, &self.plan.step),
            _ => {
                submit(gpu, commands);
                Ok(())
            }
        }
    }

    /// Runs commands one at a time, up to the first that writes a value which is not finite. What was in
    /// its range before may be anything.
    fn check_each(&self, gpu: &Gpu, commands: &[Command], dispatches: &[Dispatch]) -> Result<(), Error> {
        /// Two f16 NaNs, as a kernel stores what overflows that type.
        const OVERFLOWED: u32 = 0x7e00_7e00;
        for (command, dispatch) in commands.iter().zip(dispatches) {
            let read = || match dispatch.result.and_then(|index| dispatch.bindings.get(index)) {
                Some(region) => {
                    let readback = gpu.buffer("readback", region.bytes, BufferUsages::MAP_READ);
                    gpu.read::<u32>(self.buffer(region)?, region.offset, region.bytes, &readback)
                }
                None => Ok(Vec::new()),
            };
            let before = read()?;
            submit(gpu, std::slice::from_ref(command));
            if read()?
                .iter()
                .zip(before)
                .any(|(&word, old)| word != old && (word == OVERFLOWED || !f32::from_bits(word).is_finite()))
            {
                return Err(Error::Fault(format!(
                    "the first value that is not finite comes from {:?}, in the shader {:?}",
                    dispatch.label, self.plan.pipelines[dispatch.pipeline]
                )));
            }
        }
        Ok(())
    }

    /// Runs the setup and the step, and gives when each dispatch started and ended, in nanoseconds.
    pub(crate) fn time(&self, gpu: &Gpu) -> Result<Vec<[f64; 2]>, Error> {
        timing::time(gpu, &self.programs[..=Program::Step as usize].concat())
    }

    /// Waits for everything submitted, and copies a region to the host.
    pub(crate) fn read(&self, gpu: &Gpu, region: &Region) -> Result<Vec<f32>, Error> {
        gpu.read(self.buffer(region)?, region.offset, region.bytes, &self.readback)
    }
}

/// The commands of each submission.
pub(crate) fn batches(mut rest: &[Command]) -> impl Iterator<Item = &[Command]> {
    std::iter::from_fn(move || {
        let mut flops = 0u64;
        let fitting = rest.iter().take(DISPATCHES_PER_SUBMISSION).take_while(|command| {
            flops = flops.saturating_add(command.flops);
            flops <= FLOP_BUDGET
        });
        rest.split_off(..fitting.count().max(1))
    })
}

fn submit(gpu: &Gpu, commands: &[Command]) {
    for batch in batches(commands) {
        gpu.submit(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            batch.iter().for_each(|command| command.record(&mut pass));
        });
    }
}

//! A plan on the device. Everything is created up front, so running it only records and submits.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use wgpu::BufferUsages;

use crate::format::{ALIGNMENT, Dispatch, Plan, Region, Storage, TALLY_BYTES, Variant};
use crate::gpu::Gpu;
use crate::pipelines::Pipelines;
use crate::streaming::Feeder;
use crate::weights::Weights;
use crate::{Error, timing};

/// What a GPU spends on moving a byte and on starting a dispatch, as the FLOP that it could do meanwhile.
const BYTE_COST: f64 = 30.0;
const LAUNCH_COST: f64 = 3e7;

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
    /// A rough measure of its time, by which submissions are sized.
    pub(crate) cost: f64,
}

impl Command {
    /// The caller must guard this call on the device.
    pub(crate) fn new<'a>(
        device: &wgpu::Device,
        label: &str,
        pipeline: &wgpu::ComputePipeline,
        ranges: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
        workgroups: [u32; 3],
    ) -> Self {
        let entry = |(binding, range)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range),
        };
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(label),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &(0..).zip(ranges).map(entry).collect::<Vec<_>>(),
        });
        Self { pipeline: pipeline.clone(), bindings, workgroups, cost: LAUNCH_COST }
    }

    pub(crate) fn record_all(commands: &[Self], encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for command in commands {
            command.record(&mut pass);
        }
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
    pub(crate) plan: Arc<Plan>,
    /// The weights that its commands bind. They are shared with the stage, which may have others too.
    weights: Weights,
    buffers: Vec<wgpu::Buffer>,
    /// It is made last, so it is absent only while weights are derived.
    readback: Option<wgpu::Buffer>,
    /// Indexed by [`Program`].
    programs: [Vec<Command>; 3],
    feeder: Feeder,
}

impl Executor {
    /// `weights` has each that the plan keeps, or the source that it is derived from. Derived weights are added
    /// to it, and sources that the plan does not keep are taken out.
    pub(crate) fn new(
        gpu: &Gpu,
        variant: &Variant,
        plan: &Arc<Plan>,
        pipelines: &Pipelines,
        weights: &mut Weights,
        feeder: Feeder,
    ) -> Result<Self, Error> {
        let mut executor = Self {
            variant: variant.clone(),
            plan: Arc::clone(plan),
            weights: std::mem::take(weights),
            buffers: Vec::new(),
            readback: None,
            programs: Default::default(),
            feeder,
        };
        let derived = executor.derive(gpu, plan, pipelines);
        weights.clone_from(&executor.weights);
        derived?;
        let kept = plan.kept_weights();
        executor.weights.retain(|name, _| kept.contains(name.as_str()));

        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        executor.buffers =
            plan.buffers.iter().map(|&bytes| gpu.buffer("activations", bytes, usage)).collect();
        executor.readback = Some(gpu.buffer("readback", plan.readback_bytes(), BufferUsages::MAP_READ));
        gpu.check()?;

        let mut setup = executor.commands(gpu, pipelines, &Vec::from_iter(plan.kept_dispatches()))?;
        let mut step = setup.split_off(plan.setup.len());
        let update = step.split_off(plan.step.len());
        executor.programs = [setup, step, update];
        gpu.check()?;
        Ok(executor)
    }

    /// Makes the derived weights that are lacking. Each source is freed as soon as it has served.
    fn derive(&mut self, gpu: &Gpu, plan: &Plan, pipelines: &Pipelines) -> Result<(), Error> {
        let kept = plan.kept_weights();
        let last_uses = plan.last_uses();
        for (index, derived) in plan.derived.iter().enumerate() {
            let is_lacking = !self.weights.contains_key(&derived.weight);
            if is_lacking {
                let buffer = gpu.buffer(&derived.weight, derived.bytes, BufferUsages::STORAGE);
                self.weights.insert(derived.weight.clone(), buffer);
                let made = gpu.check().and_then(|()| {
                    let commands = self.commands(gpu, pipelines, &[&derived.dispatch])?;
                    gpu.check()?;
                    gpu.queue.run(&commands)?;
                    gpu.finish()
                });
                // The weights outlast this executor, so one that was not filled must not stay among them.
                made.inspect_err(|_| drop(self.weights.remove(&derived.weight)))?;
            }
            for source in derived.dispatch.weights() {
                if last_uses[source] == index && !kept.contains(source) {
                    self.weights.remove(source);
                }
            }
        }
        Ok(())
    }

    fn commands(
        &self,
        gpu: &Gpu,
        pipelines: &Pipelines,
        dispatches: &[&Dispatch],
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
        // Even an empty buffer takes a few bytes, which the plan's figure does not count.
        let uniforms = (!words.is_empty()).then(|| {
            let buffer = gpu.buffer("numbers", 4 * words.len() as u64, BufferUsages::UNIFORM);
            gpu.write(&buffer, 0, bytemuck::cast_slice(&words));
            buffer
        });

        let command = |&dispatch: &&Dispatch| {
            let file = self.plan.pipelines.get(dispatch.pipeline);
            let pipeline = file
                .and_then(|file| pipelines.get(file))
                .ok_or_else(|| self.damaged("names a pipeline that it lacks"))?;
            let range =
                |buffer, offset, bytes| wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes) };
            let ranges = dispatch
                .bindings
                .iter()
                .map(|region| Ok(range(self.buffer(region)?, region.offset, region.bytes)));
            let numbers = places.get(&dispatch.numbers).zip(uniforms.as_ref()).map(|(&offset, buffer)| {
                Ok(range(buffer, offset, 4 * dispatch.numbers.len().next_multiple_of(4) as u64))
            });
            let ranges = ranges.chain(numbers).collect::<Result<Vec<_>, Error>>()?;
            let command = gpu.guarded(|device| {
                Command::new(device, &dispatch.label, pipeline, ranges, dispatch.workgroups)
            });
            let work = dispatch.effort.unwrap_or(dispatch.flops) as f64 + BYTE_COST * dispatch.bytes() as f64;
            Ok(Command { cost: command.cost + work, ..command })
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
        self.write_bytes(gpu, region, bytemuck::cast_slice(values))
    }

    pub(crate) fn write_bytes(&self, gpu: &Gpu, region: &Region, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() as u64 != region.bytes {
            return Err(self.damaged("gives an input the wrong size"));
        }
        gpu.write(self.buffer(region)?, region.offset, bytes);
        Ok(())
    }

    /// Fills a region with zeros, likewise.
    pub(crate) fn clear(&self, gpu: &Gpu, region: &Region) -> Result<(), Error> {
        self.buffer(region)?;
        self.write(gpu, region, &vec![0.0; region.bytes as usize / 4])
    }

    /// Submits a program, and returns while its end is still in flight.
    pub(crate) fn submit(&self, gpu: &Gpu, program: Program) -> Result<(), Error> {
        self.submit_without(gpu, program, &[])
    }

    /// The same, without the dispatches that lie behind some `closed` gates.
    pub(crate) fn submit_without(&self, gpu: &Gpu, program: Program, closed: &[&str]) -> Result<(), Error> {
        let (first, dispatches) = match program {
            Program::Setup => (0, &self.plan.setup),
            Program::Step => (self.plan.setup.len(), &self.plan.step),
            Program::SamplerUpdate => return gpu.queue.run(&self.programs[program as usize]),
        };
        let commands = &self.programs[program as usize];
        self.in_runs(gpu, first..first + commands.len(), |run| {
            let run = run.start - first..run.end - first;
            let is_open =
                |&index: &usize| dispatches[index].gate.as_deref().is_none_or(|gate| !closed.contains(&gate));
            if gpu.finds_fault {
                run.filter(is_open)
                    .try_for_each(|index| self.check(gpu, &commands[index], &dispatches[index]))
            } else if closed.is_empty() {
                gpu.queue.run(&commands[run])
            } else {
                gpu.queue.run(&Vec::from_iter(run.filter(is_open).map(|index| commands[index].clone())))
            }
        })
    }

    /// Has `submit` take a range of the setup and the step in parts, each once its streamed weights have been written.
    fn in_runs(
        &self,
        gpu: &Gpu,
        Range { mut start, end }: Range<usize>,
        mut submit: impl FnMut(Range<usize>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while start < end {
            self.feeder.feed(gpu, start, &self.buffers)?;
            let next = self.feeder.next_after(start).map_or(end, |next| next.min(end));
            submit(start..next)?;
            start = next;
        }
        Ok(())
    }

    /// Runs one command, and fails if it writes a value which is not finite. What was in its range before may be
    /// anything.
    fn check(&self, gpu: &Gpu, command: &Command, dispatch: &Dispatch) -> Result<(), Error> {
        /// Two f16 NaNs, as a kernel stores what overflows that type.
        const OVERFLOWED: u32 = 0x7e00_7e00;
        let read = || match dispatch.result.and_then(|index| dispatch.bindings.get(index)) {
            Some(region) => {
                let readback = gpu.buffer("readback", region.bytes + TALLY_BYTES, BufferUsages::MAP_READ);
                gpu.queue.read::<u32>(&[(self.buffer(region)?, region.offset, region.bytes)], &readback)
            }
            None => Ok(Vec::new()),
        };
        let before = read()?;
        gpu.queue.run(std::slice::from_ref(command))?;
        if read()?
            .iter()
            .zip(before)
            .any(|(&word, old)| word != old && (word == OVERFLOWED || !f32::from_bits(word).is_finite()))
        {
            let others: String = dispatch.fused.iter().map(|label| format!(" or {label:?}")).collect();
            return Err(Error::Fault(format!(
                "the first value that is not finite comes from {:?}{others}, in the shader {:?}",
                dispatch.label, self.plan.pipelines[dispatch.pipeline]
            )));
        }
        Ok(())
    }

    /// Runs the setup and the step, and gives when each dispatch started and ended, in nanoseconds.
    pub(crate) fn time(&self, gpu: &Gpu) -> Result<Vec<[f64; 2]>, Error> {
        let commands = self.programs[..=Program::Step as usize].concat();
        let mut spans: Vec<[f64; 2]> = Vec::new();
        self.in_runs(gpu, 0..commands.len(), |run| {
            let own = timing::time(gpu, &commands[run])?;
            // The runs are laid end to end, without the time of the uploads between them.
            let delay = spans.last().zip(own.first()).map_or(0.0, |(last, first)| last[1] - first[0]);
            spans.extend(own.into_iter().map(|span| span.map(|time| time + delay)));
            Ok(())
        })?;
        Ok(spans)
    }

    /// Waits for everything submitted, and copies regions to the host, end to end. They may be any one result,
    /// and the sampler's state.
    pub(crate) fn read(&self, gpu: &Gpu, regions: &[&Region]) -> Result<Vec<f32>, Error> {
        let mut ranges = Vec::new();
        let mut bytes = TALLY_BYTES;
        for region in regions {
            ranges.push((self.buffer(region)?, region.offset, region.bytes));
            bytes += region.bytes;
        }
        match &self.readback {
            Some(readback) if bytes <= readback.size() => gpu.queue.read(&ranges, readback),
            _ => Err(self.damaged("has a result that is too large")),
        }
    }
}

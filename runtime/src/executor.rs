//! A plan on the device. Everything is created up front, so running it only records and submits.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::mpsc;
use std::thread;

use wgpu::BufferUsages;

use crate::Error;
use crate::artifact::Artifact;
use crate::format::{Dispatch, Plan, Region, Storage, Variant};
use crate::gpu::Gpu;
use crate::weights::Weights;

/// Short submissions keep a GPU's watchdog quiet, and start it while the rest is recorded.
const DISPATCHES_PER_SUBMISSION: usize = 64;
const FLOPS_PER_SUBMISSION: u64 = 1 << 36;

/// One of a plan's lists of dispatches.
#[derive(Clone, Copy)]
pub(crate) enum Program {
    Setup,
    Step,
    SamplerUpdate,
}

struct Command {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    workgroups: [u32; 3],
    flops: u64,
}

pub(crate) struct Executor {
    pub(crate) variant: Variant,
    pub(crate) plan: Plan,
    buffers: Vec<wgpu::Buffer>,
    weights: Weights,
    readback: wgpu::Buffer,
    /// Indexed by [`Program`].
    programs: [Vec<Command>; 3],
}

impl Executor {
    pub(crate) fn new(
        gpu: &Gpu,
        artifact: &Artifact,
        variant: &Variant,
        plan: Plan,
        weights: &Weights,
    ) -> Result<Self, Error> {
        let pipelines = create_pipelines(gpu, artifact, &plan.pipelines)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let mut executor = Self {
            variant: variant.clone(),
            buffers: plan.buffers.iter().map(|&bytes| gpu.buffer("activations", bytes, usage)).collect(),
            weights: weights.clone(),
            readback: gpu.buffer("readback", plan.readback_bytes(), BufferUsages::MAP_READ),
            programs: Default::default(),
            plan,
        };
        gpu.check()?;

        let plan = &executor.plan;
        let bind = |dispatches: &[Dispatch]| -> Result<Vec<Command>, Error> {
            dispatches.iter().map(|dispatch| executor.command(gpu, &pipelines, dispatch)).collect()
        };
        let update = plan.sampler.as_ref().map_or(&[][..], |sampler| &sampler.update);
        executor.programs = [bind(&plan.setup)?, bind(&plan.step)?, bind(update)?];
        gpu.check()?;
        Ok(executor)
    }

    fn command(
        &self,
        gpu: &Gpu,
        pipelines: &[wgpu::ComputePipeline],
        dispatch: &Dispatch,
    ) -> Result<Command, Error> {
        let pipeline =
            pipelines.get(dispatch.pipeline).ok_or_else(|| self.damaged("names a pipeline that it lacks"))?;
        let mut entries = Vec::new();
        for (binding, region) in (0..).zip(&dispatch.bindings) {
            let buffer = self.buffer(region)?;
            let range =
                wgpu::BufferBinding { buffer, offset: region.offset, size: NonZeroU64::new(region.bytes) };
            entries.push(wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) });
        }
        let bindings = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(&dispatch.label),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        Ok(Command {
            pipeline: pipeline.clone(),
            bindings,
            workgroups: dispatch.workgroups,
            flops: dispatch.flops,
        })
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
        gpu.queue.write_buffer(self.buffer(region)?, region.offset, bytemuck::cast_slice(values));
        Ok(())
    }

    /// Fills a region with zeros, likewise.
    pub(crate) fn clear(&self, gpu: &Gpu, region: &Region) -> Result<(), Error> {
        self.buffer(region)?;
        self.write(gpu, region, &vec![0.0; region.bytes as usize / 4])
    }

    /// Queues a program without waiting for it.
    pub(crate) fn submit(&self, gpu: &Gpu, program: Program) {
        let mut rest = &self.programs[program as usize][..];
        while !rest.is_empty() {
            let mut flops = 0u64;
            let fitting = rest.iter().take(DISPATCHES_PER_SUBMISSION).take_while(|command| {
                flops = flops.saturating_add(command.flops);
                flops <= FLOPS_PER_SUBMISSION
            });
            let commands;
            (commands, rest) = rest.split_at(fitting.count().max(1));
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for Command { pipeline, bindings, workgroups: [x, y, z], .. } in commands {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups(*x, *y, *z);
            }
            drop(pass);
            gpu.queue.submit([encoder.finish()]);
        }
    }

    /// Waits for everything submitted, and copies a region to the host.
    pub(crate) fn read(&self, gpu: &Gpu, region: &Region) -> Result<Vec<f32>, Error> {
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(self.buffer(region)?, region.offset, &self.readback, 0, region.bytes);
        let submission = gpu.queue.submit([encoder.finish()]);
        gpu.check()?;

        let (sender, mapped) = mpsc::channel();
        self.readback.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        let values = gpu.wait(submission).and_then(|()| {
            let view = mapped.try_recv().ok().and_then(|_| self.readback.get_mapped_range(..).ok());
            let view = view.ok_or_else(|| Error::Device("a result could not be read back".into()))?;
            Ok(bytemuck::pod_collect_to_vec(&view[..region.bytes as usize]))
        });
        self.readback.unmap();
        values
    }
}

/// Drivers take long over each shader, so they get one per core at a time.
fn create_pipelines(
    gpu: &Gpu,
    artifact: &Artifact,
    files: &[String],
) -> Result<Vec<wgpu::ComputePipeline>, Error> {
    let create = |file: &String| {
        let source = wgpu::ShaderSource::Wgsl(artifact.shader(file)?.into());
        let module =
            gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: Some(file), source });
        Ok(gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(file),
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        }))
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let spawn = |files: &[String]| -> Vec<Result<_, Error>> { files.iter().map(create).collect() };
        let shares = files.chunks(files.len().div_ceil(cores).max(1));
        let workers: Vec<_> = shares.map(|share| scope.spawn(move || spawn(share))).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

//! An open device, whose failures are errors and never panics.

mod adapter;
mod capacity;
mod faults;
mod pace;
mod queue;

use std::sync::Arc;

use wgpu::{CooperativeScalarType, DeviceType, Features};

use self::adapter::{best_adapter, open_device};
use self::faults::{Faults, caught};
pub(crate) use self::queue::Mark;
use self::queue::Queue;
use crate::Error;
use crate::format::{AdapterKind, Capabilities, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature};
use crate::pipelines::Cache;

/// Set to anything but 0, it has every dispatch's result checked.
const FAULT_VARIABLE: &str = "DIFFC_FIND_FAULT";

/// An open device.
pub struct Gpu {
    /// wgpu's own.
    pub device: wgpu::Device,
    pub(crate) queue: Queue,
    /// The adapter's name, backend and driver.
    pub description: String,
    /// Whether it is a GPU or a CPU.
    pub kind: AdapterKind,
    /// What it offers.
    pub capabilities: Capabilities,
    pub(crate) finds_fault: bool,
    /// Set only by [`crate::Model::trust_shaders`].
    pub(crate) trusts_shaders: bool,
    pub(crate) cache: Option<Cache>,
    /// A careful guess at the bytes that a model may hold, where the device gives grounds for one.
    pub(crate) capacity: Option<u64>,
    origin: Origin,
    faults: Arc<Faults>,
}

#[derive(Clone, Copy)]
enum Origin {
    Opened {
        with_matrices: bool,
    },
    /// The device is an app's, so diffc cannot open another in its place.
    Given,
}

impl Gpu {
    /// Opens the best adapter that `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` allow.
    /// Cooperative matrices are experimental in wgpu, so they are there only `with_matrices`.
    pub fn open(with_matrices: bool) -> Result<Self, Error> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapter = best_adapter(&instance)?;
        let has_matrices = adapter.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
        let mut opened = open_device(&adapter, with_matrices && has_matrices);
        if opened.is_err() && with_matrices && has_matrices {
            // Every artifact has variants that do without them.
            opened = open_device(&adapter, false);
        }
        let (device, queue) = opened?;

        let mut gpu = Self::on(device, queue);
        gpu.origin = Origin::Opened { with_matrices };
        gpu.capacity = gpu.capacity.or_else(|| capacity::of_adapter(&adapter));
        let faults = Arc::clone(&gpu.faults);
        gpu.device.set_device_lost_callback(move |_, cause| faults.lose(format!("it was lost ({cause})")));
        if gpu.device.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
            let is_usable = |own: &wgpu::CooperativeMatrixProperties| {
                (own.ab_type, own.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                    && [own.n_size, own.k_size] == [own.m_size; 2]
            };
            let shapes = adapter.cooperative_matrix_properties().into_iter().filter(is_usable);
            gpu.capabilities.features.extend(shapes.map(|own| matrices_feature(own.m_size as usize)));
        }
        Ok(gpu)
    }

    /// On any device. Its callbacks are left to its owner.
    pub(crate) fn on(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let info = device.adapter_info();
        let mut capabilities = Capabilities::from_limits(&device.limits());
        if device.features().contains(Features::SUBGROUP) {
            capabilities.features.push(SUBGROUPS.into());
            capabilities.subgroup_size =
                Some(info.subgroup_min_size).filter(|&min| min == info.subgroup_max_size);
        }
        if device.features().contains(Features::SHADER_F16) {
            capabilities.features.push(SHADER_F16.into());
        }
        // naga has it on every backend.
        capabilities.features.push(PACKED_DOT.into());
        let details = [info.backend.to_str(), &info.driver_info];
        let details: Vec<&str> = details.into_iter().filter(|detail| !detail.is_empty()).collect();
        let description = format!("{} ({})", info.name, details.join(", "));
        let kind =
            if info.device_type == DeviceType::Cpu { AdapterKind::Software } else { AdapterKind::Hardware };
        let faults = Arc::<Faults>::default();
        Self {
            queue: Queue::new(&device, queue, &faults),
            capacity: capacity::of_device(&device),
            device,
            description,
            kind,
            capabilities,
            finds_fault: variable(FAULT_VARIABLE).is_some_and(|value| value != "0"),
            trusts_shaders: false,
            cache: None,
            origin: Origin::Given,
            faults,
        }
    }

    /// Whether nothing on the device can be trusted any more.
    pub(crate) fn is_lost(&self) -> bool {
        self.faults.is_lost()
    }

    /// A fresh start after a loss, with the same settings and shorter submissions. An app's device is used again,
    /// since it may only have dropped some work.
    pub(crate) fn successor(&self) -> Result<Self, Error> {
        let mut gpu = match self.origin {
            Origin::Opened { with_matrices } => Self::open(with_matrices)?,
            Origin::Given => Self::on(self.device.clone(), self.queue.inner.clone()),
        };
        gpu.trusts_shaders = self.trusts_shaders;
        gpu.cache = self.cache.as_ref().and_then(|cache| cache.reopen(&gpu));
        gpu.queue.succeed(&self.queue);
        Ok(gpu)
    }

    /// Whether a software adapter loads a value only once when all lanes of a subgroup ask for it.
    ///
    /// Mesa 26 does, which makes plain loads of weights 10% faster than broadcasts. Mesa 22 does not, and
    /// there they take several times as long. wgpu gives a driver's version only as text.
    pub fn merges_equal_loads(&self) -> bool {
        let driver = self.device.adapter_info().driver_info;
        let Some((_, version)) = driver.split_once("Mesa ") else { return false };
        let major = version.split('.').next().unwrap_or_default();
        major.parse::<u32>().is_ok_and(|major| major >= 26)
    }

    /// Makes calls on the device, and keeps their failure for [`Self::check`]. Every call goes through
    /// here, since wgpu would otherwise hand it to the device's owner, or panic.
    pub(crate) fn guarded<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> T {
        self.faults.guard(&self.device, calls)
    }

    pub(crate) fn buffer(&self, label: &str, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let usage = usage | wgpu::BufferUsages::COPY_DST;
        self.guarded(|device| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: Some(label),
                size,
                usage,
                mapped_at_creation: false,
            })
        })
    }

    /// A shader's pipeline. A refusal is this call's alone, so work on other threads goes on.
    pub(crate) fn pipeline(&self, label: &str, source: &str) -> Result<wgpu::ComputePipeline, Error> {
        let (label, source) = (Some(label), wgpu::ShaderSource::Wgsl(source.into()));
        let (pipeline, refusal) = caught(&self.device, |device| {
            let shader = wgpu::ShaderModuleDescriptor { label, source };
            let module = &match self.trusts_shaders {
                // SAFETY: the caller of `trust_shaders` has vouched for every shader of the artifact.
                true => unsafe {
                    device.create_shader_module_trusted(shader, wgpu::ShaderRuntimeChecks::unchecked())
                },
                false => device.create_shader_module(shader),
            };
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: !self.trusts_shaders,
                    ..Default::default()
                },
                cache: self.cache.as_ref().map(Cache::inner),
            })
        });
        refusal.map_or(Ok(pipeline), Err)
    }

    /// Writes to a buffer, before whatever is submitted next.
    pub(crate) fn write(&self, buffer: &wgpu::Buffer, offset: u64, data: &[u8]) {
        self.guarded(|_| self.queue.inner.write_buffer(buffer, offset, data));
    }

    /// Submits the writes so far, and waits for everything.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        self.queue.wait(&self.queue.submit(|_| {}))
    }

    /// Fails if wgpu has reported anything, or the device is lost.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.faults.check()
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

//! Chooses an adapter, opens its device, and turns wgpu's failures into errors.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use wgpu::{CooperativeScalarType, DeviceType, ErrorFilter, Features, PowerPreference};

use crate::Error;
use crate::format::{AdapterKind, Capabilities, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature};
use crate::pipelines::Cache;

/// Set to anything but 0, it has every dispatch's result checked.
const FAULT_VARIABLE: &str = "DIFFC_FIND_FAULT";

/// An open device.
pub struct Gpu {
    /// wgpu's own.
    pub device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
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
    /// The first failure since the last [`Self::check`].
    failure: Arc<Mutex<Option<Error>>>,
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
        let failure = Arc::clone(&gpu.failure);
        gpu.device.set_device_lost_callback(move |_, cause| {
            record(&failure, Error::Device(format!("it was lost ({cause})")))
        });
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
        Self {
            device,
            queue,
            description,
            kind,
            capabilities,
            finds_fault: variable(FAULT_VARIABLE).is_some_and(|value| value != "0"),
            trusts_shaders: false,
            cache: None,
            failure: Arc::default(),
        }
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
        let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let result = calls(&self.device);
        for error in scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())) {
            record(
                &self.failure,
                match error {
                    wgpu::Error::OutOfMemory { .. } => Error::out_of_memory("the device ran out of memory"),
                    other => Error::Device(other.to_string().trim_end().to_owned()),
                },
            );
        }
        result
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

    pub(crate) fn pipeline(&self, label: &str, source: &str) -> wgpu::ComputePipeline {
        let (label, source) = (Some(label), wgpu::ShaderSource::Wgsl(source.into()));
        self.guarded(|device| {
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
        })
    }

    /// Writes to a buffer, before whatever is submitted next.
    pub(crate) fn write(&self, buffer: &wgpu::Buffer, offset: u64, data: &[u8]) {
        self.guarded(|_| self.queue.write_buffer(buffer, offset, data));
    }

    pub(crate) fn submit(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Option<wgpu::SubmissionIndex> {
        self.guarded(|device| {
            let mut encoder = device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()])
        })
    }

    /// Submits the writes so far, and waits for everything.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        self.wait(self.submit(|_| {}))
    }

    /// Waits for everything submitted, and copies a range of a buffer to the host by way of `readback`.
    pub(crate) fn read<T: bytemuck::Pod>(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: u64,
        readback: &wgpu::Buffer,
    ) -> Result<Vec<T>, Error> {
        let submission =
            self.submit(|encoder| encoder.copy_buffer_to_buffer(buffer, offset, readback, 0, bytes));
        self.check()?;

        let (sender, mapped) = mpsc::channel();
        self.guarded(|_| {
            readback.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)))
        });
        let values = self.wait(submission).and_then(|()| {
            let view = mapped.recv().ok().and_then(|_| readback.get_mapped_range(..).ok());
            let view = view.ok_or_else(|| Error::Device("a result could not be read back".into()))?;
            Ok(bytemuck::pod_collect_to_vec(&view[..bytes as usize]))
        });
        self.guarded(|_| readback.unmap());
        values
    }

    /// Waits for a submission and everything before it. A submission that failed has no index.
    pub(crate) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<(), Error> {
        self.check()?;
        let waited = self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        self.check()?;
        waited.map(drop).map_err(|error| Error::Device(error.to_string()))
    }

    /// Fails if wgpu has reported anything.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

fn record(failure: &Mutex<Option<Error>>, error: Error) {
    failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn open_device(adapter: &wgpu::Adapter, with_matrices: bool) -> Result<(wgpu::Device, wgpu::Queue), Error> {
    let mut wanted =
        Features::SUBGROUP | Features::SHADER_F16 | Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE;
    let mut experimental_features = wgpu::ExperimentalFeatures::disabled();
    if with_matrices {
        wanted |= Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
        // SAFETY: the token accepts that wgpu's experimental features may have faults. diffc uses this one
        // only in shapes that the adapter lists, and only on workgroup memory within its bounds.
        experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    let request = adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: adapter.features() & wanted,
        experimental_features,
        required_limits: adapter.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    });
    pollster::block_on(request)
        .map_err(|error| Error::Device(format!("{} could not be opened: {error}", adapter.get_info().name)))
}

/// wgpu's own helper for these variables panics when no name matches.
fn best_adapter(instance: &wgpu::Instance) -> Result<wgpu::Adapter, Error> {
    let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    if adapters.is_empty() {
        let restriction =
            variable("WGPU_BACKEND").map(|backends| format!("WGPU_BACKEND is {backends:?}: unset it, or "));
        return Err(Error::NoAdapter(format!(
            "no Vulkan, Metal or DirectX 12 adapter was found; {}install your GPU's driver. Without a GPU, \
             install Mesa's software driver (`mesa-vulkan-drivers` on Debian, Ubuntu and Fedora)",
            restriction.unwrap_or_default()
        )));
    }

    let save_power = PowerPreference::from_env() == Some(PowerPreference::LowPower);
    let rank = |adapter: &&wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::IntegratedGpu if save_power => 0,
        DeviceType::DiscreteGpu => 1,
        DeviceType::IntegratedGpu => 2,
        DeviceType::Other | DeviceType::VirtualGpu => 3,
        DeviceType::Cpu => 4,
    };
    let wanted = variable("WGPU_ADAPTER_NAME").unwrap_or_default();
    let matches =
        |adapter: &&wgpu::Adapter| adapter.get_info().name.to_lowercase().contains(&wanted.to_lowercase());
    adapters.iter().filter(matches).min_by_key(rank).cloned().ok_or_else(|| {
        let names: Vec<String> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
        Error::NoAdapter(format!(
            "no adapter matches WGPU_ADAPTER_NAME={wanted:?}; there are: {}",
            names.join(", ")
        ))
    })
}

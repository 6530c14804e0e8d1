//! Chooses an adapter, opens its device, and turns wgpu's failures into errors.

use std::sync::{Arc, Mutex, PoisonError};

use wgpu::{DeviceType, PowerPreference};

use crate::Error;
use crate::format::{AdapterKind, Capabilities, PACKED_DOT, SUBGROUPS, StageSize, Variant};

/// Names a variant to run in place of the one that suits the adapter.
const VARIANT_VARIABLE: &str = "DIFFC_VARIANT";

/// An open device.
pub struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// The adapter's name, backend and driver.
    pub description: String,
    /// Whether it is a GPU or a CPU.
    pub kind: AdapterKind,
    /// What it offers.
    pub capabilities: Capabilities,
    /// The first failure since the last [`Self::check`]. wgpu reports them through callbacks.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Gpu {
    /// Opens the best adapter that `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` allow.
    pub fn open() -> Result<Self, Error> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapter = best_adapter(&instance)?;
        let info = adapter.get_info();
        let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::SUBGROUP,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|error| Error::Device(format!("{} could not be opened: {error}", info.name)))?;

        let failure = Arc::<Mutex<Option<Error>>>::default();
        let record = {
            let failure = Arc::clone(&failure);
            move |error: Error| {
                failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            }
        };
        let record_loss = record.clone();
        device.set_device_lost_callback(move |_, cause| {
            record_loss(Error::Device(format!("it was lost ({cause})")))
        });
        device.on_uncaptured_error(Arc::new(move |error| match error {
            wgpu::Error::OutOfMemory { .. } => {
                record(Error::OutOfMemory("the device ran out of memory".into()))
            }
            other => record(Error::Device(other.to_string().trim_end().to_owned())),
        }));

        let mut capabilities = Capabilities::from_limits(&device.limits());
        if device.features().contains(wgpu::Features::SUBGROUP) {
            capabilities.features.push(SUBGROUPS.into());
            capabilities.subgroup_size =
                Some(info.subgroup_min_size).filter(|&min| min == info.subgroup_max_size);
        }
        if instance.wgsl_language_features().contains(wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct)
        {
            capabilities.features.push(PACKED_DOT.into());
        }
        let details = [info.backend.to_str(), &info.driver_info];
        let details: Vec<&str> = details.into_iter().filter(|detail| !detail.is_empty()).collect();
        let description = format!("{} ({})", info.name, details.join(", "));
        let kind =
            if info.device_type == DeviceType::Cpu { AdapterKind::Software } else { AdapterKind::Hardware };
        Ok(Self { device, queue, description, kind, capabilities, failure })
    }

    /// The first variant that the adapter can run, preferring those tuned for its kind.
    pub(crate) fn choose<'a>(&self, size: &'a StageSize) -> Result<&'a Variant, Error> {
        let mut variants: Vec<&Variant> = size.variants.iter().collect();
        if let Some(name) = variable(VARIANT_VARIABLE) {
            let names: Vec<&str> = variants.iter().map(|variant| variant.name.as_str()).collect();
            if !names.contains(&name.as_str()) {
                let names = names.join(", ");
                return Err(Error::Request(format!(
                    "{VARIANT_VARIABLE} is {name:?}, but the artifact has: {names}"
                )));
            }
            variants.retain(|variant| variant.name == name);
        }
        variants.sort_by_key(|variant| variant.tuned_for != self.kind);
        let mut lacking = String::new();
        for variant in variants {
            match variant.needs.unmet_by(&self.capabilities) {
                None => return Ok(variant),
                Some(need) => lacking = need,
            }
        }
        Err(Error::Unsupported(format!(
            "{} cannot run this artifact, which needs {lacking}. Compile it on this machine, or with --target portable",
            self.description
        )))
    }

    pub(crate) fn buffer(&self, label: &str, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let usage = usage | wgpu::BufferUsages::COPY_DST;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some(label),
            size,
            usage,
            mapped_at_creation: false,
        })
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

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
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

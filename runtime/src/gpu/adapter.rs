//! Chooses an adapter, and opens its device.

use wgpu::{DeviceType, Features, PowerPreference};

use super::variable;
use crate::Error;

pub(super) fn open_device(
    adapter: &wgpu::Adapter,
    with_matrices: bool,
) -> Result<(wgpu::Device, wgpu::Queue), Error> {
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
pub(super) fn best_adapter(instance: &wgpu::Instance) -> Result<wgpu::Adapter, Error> {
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

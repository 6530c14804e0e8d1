//! Guesses how much memory a model may hold on a device.
//!
//! Windows and macOS lend more memory than a GPU has, and then page it. So no error tells a loader that it has
//! taken too much. wgpu does not say how much there is either, so each backend is asked.

/// The share that a model may take of a GPU's own memory, and of memory that the whole system uses.
const OWN_SHARE: f64 = 0.8;
#[cfg(any(windows, target_os = "linux"))]
const SHARED_SHARE: f64 = 0.5;

#[cfg(any(windows, target_os = "linux", target_vendor = "apple"))]
fn share(part: f64, bytes: u64) -> Option<u64> {
    Some((part * bytes as f64) as u64).filter(|&bytes| bytes > 0)
}

/// The guess on Vulkan.
#[cfg(any(windows, target_os = "linux"))]
pub(super) fn of_device(device: &wgpu::Device) -> Option<u64> {
    /// `VK_MEMORY_HEAP_DEVICE_LOCAL_BIT`
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are live for as long as the guard is, and the call only reads from them.
    let memory = unsafe {
        let vulkan = device.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan
            .shared_instance()
            .raw_instance()
            .get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    if device.adapter_info().device_type == wgpu::DeviceType::DiscreteGpu {
        let own = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
        share(OWN_SHARE, own.map(|heap| heap.size).max()?)
    } else {
        share(SHARED_SHARE, heaps.map(|heap| heap.size).sum())
    }
}

/// The guess on Metal, which says how much it can hold without slowing down.
#[cfg(target_vendor = "apple")]
pub(super) fn of_device(device: &wgpu::Device) -> Option<u64> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only read from, while the guard keeps it live.
    let metal = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
    share(OWN_SHARE, metal.raw_device().recommendedMaxWorkingSetSize())
}

#[cfg(not(any(windows, target_os = "linux", target_vendor = "apple")))]
pub(super) fn of_device(_: &wgpu::Device) -> Option<u64> {
    None
}

/// The guess on DirectX 12, where only the adapter knows.
#[cfg(windows)]
pub(super) fn of_adapter(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handle is live for as long as the guard is, and the call only reads from it.
    let description = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>()?.raw_adapter().GetDesc1() }.ok()?;
    if adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu {
        share(OWN_SHARE, description.DedicatedVideoMemory as u64)
    } else {
        share(SHARED_SHARE, (description.DedicatedVideoMemory + description.SharedSystemMemory) as u64)
    }
}

#[cfg(not(windows))]
pub(super) fn of_adapter(_: &wgpu::Adapter) -> Option<u64> {
    None
}

//! A Vulkan layer that makes a sound driver fail as real ones do, and counts the bytes of its live buffers.
//!
//! It sits below wgpu, so the tests meet wgpu's own handling of each fault. These variables steer it:
//!
//! - `DRIVER_FAULT=drop` skips one submission's commands but says that it ended, as Metal does with one that fails.
//! - `DRIVER_FAULT=lose` reports a lost device to the wait that follows one submission, as a driver's reset does.
//! - `DRIVER_FAULT_AT` numbers that submission from 0. Only those with a dispatch count.
//! - `DRIVER_REPORT` names a file, which gets the count of those submissions and the most bytes that were live.
//!
//! Every function here is sound only when Vulkan's loader calls it, with arguments that the specification allows.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard};

use ash::vk::{self, BufferUsageFlags as Usage};

struct State {
    /// The next layer's or the driver's function of each name. Every device is of one driver, and has the same.
    next: BTreeMap<String, unsafe extern "system" fn()>,
    submissions: u64,
    has_dispatch: bool,
    is_loss_due: bool,
    buffers: BTreeMap<vk::Buffer, u64>,
    peak_bytes: u64,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        next: BTreeMap::new(),
        submissions: 0,
        has_dispatch: false,
        is_loss_due: false,
        buffers: BTreeMap::new(),
        peak_bytes: 0,
    });
    STATE.lock().unwrap()
}

impl State {
    fn report(&self) {
        if let Some(file) = std::env::var_os("DRIVER_REPORT") {
            std::fs::write(file, format!("{} {}", self.submissions, self.peak_bytes)).unwrap();
        }
    }
}

/// `F` must be the type of the function of this name.
unsafe fn next<F>(name: &str) -> F {
    let function = state().next[name];
    // SAFETY: both types are pointers to the same function.
    unsafe { std::mem::transmute_copy(&function) }
}

/// `F` must be a pointer to a function.
unsafe fn erased<F>(function: F) -> unsafe extern "system" fn() {
    // SAFETY: both types are pointers to a function, and it is called only by its own type.
    unsafe { std::mem::transmute_copy(&function) }
}

/// The loader's `VkLayerInstanceCreateInfo` and `VkLayerDeviceCreateInfo` both start like this.
#[repr(C)]
struct LayerInfo {
    kind: vk::StructureType,
    next: *mut LayerInfo,
    /// It is 0 for the one that holds the link.
    purpose: u32,
    link: *const Link,
}

#[repr(C)]
struct Link {
    next: *const Link,
    instance_function: vk::PFN_vkGetInstanceProcAddr,
    /// Only a device's link has a function of this type here.
    device_function: Option<vk::PFN_vkGetDeviceProcAddr>,
}

/// Finds this layer's link among the extensions of a call's information, and leaves the next layer's in its place.
unsafe fn take_link<'a>(extensions: *const c_void, kind: vk::StructureType) -> &'a Link {
    let mut info = extensions as *mut LayerInfo;
    // SAFETY: the loader puts such a structure in the chain, for layers to change. Others are read no further than
    // the two fields that all have.
    unsafe {
        while (*info).kind != kind || (*info).purpose != 0 {
            info = (*info).next;
        }
        let link = &*(*info).link;
        (*info).link = link.next;
        link
    }
}

/// This layer's function of a name if it has one, or else the next layer's.
unsafe fn intercept(name: *const c_char, next: vk::PFN_vkVoidFunction) -> vk::PFN_vkVoidFunction {
    // SAFETY: the name is a C string, and each function is given under its own name.
    let (name, own) = unsafe {
        let name = CStr::from_ptr(name).to_str().ok()?;
        let own = match name {
            "vkGetInstanceProcAddr" => {
                return Some(erased(vkGetInstanceProcAddr as vk::PFN_vkGetInstanceProcAddr));
            }
            "vkGetDeviceProcAddr" => return Some(erased(vkGetDeviceProcAddr as vk::PFN_vkGetDeviceProcAddr)),
            "vkCreateInstance" => return Some(erased(create_instance as vk::PFN_vkCreateInstance)),
            "vkCreateDevice" => erased(create_device as vk::PFN_vkCreateDevice),
            "vkCreateBuffer" => erased(create_buffer as vk::PFN_vkCreateBuffer),
            "vkDestroyBuffer" => erased(destroy_buffer as vk::PFN_vkDestroyBuffer),
            "vkCmdDispatch" => erased(dispatch as vk::PFN_vkCmdDispatch),
            "vkQueueSubmit" => erased(submit as vk::PFN_vkQueueSubmit),
            "vkGetSemaphoreCounterValue" => erased(counter_value as vk::PFN_vkGetSemaphoreCounterValue),
            _ => return next,
        };
        (name, own)
    };
    state().next.insert(name.into(), next?);
    Some(own)
}

#[unsafe(no_mangle)]
unsafe extern "system" fn vkGetInstanceProcAddr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let is_created = state().next.contains_key("vkCreateInstance");
    // SAFETY: the arguments are the loader's, and the next layer is known once there is an instance.
    unsafe {
        let find = is_created.then(|| next::<vk::PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr"));
        intercept(name, find.and_then(|find| find(instance, name)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "system" fn vkGetDeviceProcAddr(
    device: vk::Device,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    // SAFETY: the arguments are the loader's.
    unsafe { intercept(name, next::<vk::PFN_vkGetDeviceProcAddr>("vkGetDeviceProcAddr")(device, name)) }
}

unsafe extern "system" fn create_instance(
    info: *const vk::InstanceCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    instance: *mut vk::Instance,
) -> vk::Result {
    // SAFETY: the arguments are the loader's, and the function is called by its own type.
    unsafe {
        let find =
            take_link((*info).p_next, vk::StructureType::LOADER_INSTANCE_CREATE_INFO).instance_function;
        let create = find(vk::Instance::null(), c"vkCreateInstance".as_ptr()).unwrap();
        state().next.insert("vkGetInstanceProcAddr".into(), erased(find));
        state().next.insert("vkCreateInstance".into(), create);
        next::<vk::PFN_vkCreateInstance>("vkCreateInstance")(info, allocator, instance)
    }
}

unsafe extern "system" fn create_device(
    adapter: vk::PhysicalDevice,
    info: *const vk::DeviceCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    device: *mut vk::Device,
) -> vk::Result {
    // SAFETY: the arguments are the loader's, and go on as they are.
    unsafe {
        let link = take_link((*info).p_next, vk::StructureType::LOADER_DEVICE_CREATE_INFO);
        state().next.insert("vkGetDeviceProcAddr".into(), erased(link.device_function.unwrap()));
        next::<vk::PFN_vkCreateDevice>("vkCreateDevice")(adapter, info, allocator, device)
    }
}

unsafe extern "system" fn create_buffer(
    device: vk::Device,
    info: *const vk::BufferCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    buffer: *mut vk::Buffer,
) -> vk::Result {
    // SAFETY: the arguments are the loader's, and go on as they are.
    let (result, info, buffer) = unsafe {
        (next::<vk::PFN_vkCreateBuffer>("vkCreateBuffer")(device, info, allocator, buffer), &*info, *buffer)
    };
    let mut state = state();
    // wgpu has buffers of its own: staging copies in the host's memory, and three that it makes as it opens a device.
    // Those are one of zeros, one for indirect dispatches, and a uniform one, which comes before any of diffc's.
    let is_counted = if info.usage.contains(Usage::UNIFORM_BUFFER) {
        !state.buffers.is_empty()
    } else if info.usage.contains(Usage::STORAGE_BUFFER) {
        !info.usage.contains(Usage::INDIRECT_BUFFER)
    } else {
        info.usage == Usage::TRANSFER_DST
    };
    if result == vk::Result::SUCCESS && is_counted {
        state.buffers.insert(buffer, info.size);
        state.peak_bytes = state.peak_bytes.max(state.buffers.values().sum());
    }
    result
}

unsafe extern "system" fn destroy_buffer(
    device: vk::Device,
    buffer: vk::Buffer,
    allocator: *const vk::AllocationCallbacks<'_>,
) {
    state().buffers.remove(&buffer);
    // SAFETY: the arguments are the loader's, and go on as they are.
    unsafe { next::<vk::PFN_vkDestroyBuffer>("vkDestroyBuffer")(device, buffer, allocator) }
}

unsafe extern "system" fn dispatch(commands: vk::CommandBuffer, x: u32, y: u32, z: u32) {
    state().has_dispatch = true;
    // SAFETY: the arguments are the loader's, and go on as they are.
    unsafe { next::<vk::PFN_vkCmdDispatch>("vkCmdDispatch")(commands, x, y, z) }
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    batches: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: wgpu always gives at least one batch.
    let mut batches = unsafe { std::slice::from_raw_parts(batches, count as usize) }.to_vec();
    let mut state = state();
    if std::mem::take(&mut state.has_dispatch) {
        let is_due = std::env::var("DRIVER_FAULT_AT") == Ok(state.submissions.to_string());
        match std::env::var("DRIVER_FAULT").as_deref() {
            Ok("drop") if is_due => batches.iter_mut().for_each(|batch| batch.command_buffer_count = 0),
            Ok("lose") if is_due => state.is_loss_due = true,
            _ => {}
        }
        state.submissions += 1;
        state.report();
    }
    drop(state);
    // SAFETY: the batches are the loader's, with no more commands than they had.
    unsafe { next::<vk::PFN_vkQueueSubmit>("vkQueueSubmit")(queue, count, batches.as_ptr(), fence) }
}

/// wgpu learns from this function how far the device has come.
unsafe extern "system" fn counter_value(
    device: vk::Device,
    semaphore: vk::Semaphore,
    value: *mut u64,
) -> vk::Result {
    if std::mem::take(&mut state().is_loss_due) {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    // SAFETY: the arguments are the loader's, and go on as they are.
    unsafe {
        next::<vk::PFN_vkGetSemaphoreCounterValue>("vkGetSemaphoreCounterValue")(device, semaphore, value)
    }
}

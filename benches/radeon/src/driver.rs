//! Asks the Vulkan driver to compile a kernel, and to show what it made.
//!
//! No Vulkan object is destroyed, since the process compiles one kernel and ends.

use std::collections::BTreeMap;
use std::ffi::CStr;

use ash::{ext, khr, vk};

use crate::Result;
use crate::spirv::Kernel;

pub(crate) struct Executable {
    pub(crate) wave_size: u32,
    /// The driver's figures, under its names for them.
    pub(crate) statistics: BTreeMap<String, u64>,
    pub(crate) assembly: String,
}

type Inspector = khr::pipeline_executable_properties::Device;

pub(crate) fn compile(kernel: &Kernel) -> Result<Executable> {
    // SAFETY: this is the system's Vulkan loader, and it stays loaded until the last call below is over.
    let entry = unsafe { ash::Entry::load() }?;
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
    let instance_info = vk::InstanceCreateInfo::default().application_info(&application);
    // SAFETY: the request names no layer or extension, and what it points to outlives the call.
    let instance = unsafe { entry.create_instance(&instance_info, None) }?;
    let device = open_device(&instance, kernel.uses_matrices)?;
    let pipeline = create_pipeline(&device, kernel)?;

    let inspector = Inspector::new(&instance, &device);
    let pipeline_info = vk::PipelineInfoKHR::default().pipeline(pipeline);
    // SAFETY: the pipeline is this device's, and the device has `pipelineExecutableInfo`.
    let executables = unsafe { inspector.get_pipeline_executable_properties(&pipeline_info) }?;
    let wave_size = executables.first().ok_or("the pipeline has no executable")?.subgroup_size;
    let first = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline).executable_index(0);
    Ok(Executable {
        wave_size,
        statistics: statistics(&inspector, &first)?,
        assembly: assembly(&inspector, &first)?,
    })
}

/// Opens a device with those of wgpu's features that change how a kernel is compiled.
fn open_device(instance: &ash::Instance, with_matrices: bool) -> Result<ash::Device> {
    // SAFETY: the instance is alive.
    let adapters = unsafe { instance.enumerate_physical_devices() }?;
    let adapter = *adapters.first().ok_or("the driver offers no device")?;

    let mut extensions =
        vec![khr::pipeline_executable_properties::NAME.as_ptr(), ext::robustness2::NAME.as_ptr()];
    if with_matrices {
        extensions.push(khr::cooperative_matrix::NAME.as_ptr());
    }
    let core = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
    let mut of_1_1 = vk::PhysicalDeviceVulkan11Features::default()
        .storage_buffer16_bit_access(true)
        .uniform_and_storage_buffer16_bit_access(true);
    let mut of_1_2 = vk::PhysicalDeviceVulkan12Features::default()
        .shader_float16(true)
        .shader_int8(true)
        .shader_subgroup_extended_types(true)
        .vulkan_memory_model(with_matrices)
        .vulkan_memory_model_device_scope(with_matrices);
    let mut of_1_3 = vk::PhysicalDeviceVulkan13Features::default()
        .shader_integer_dot_product(true)
        .shader_zero_initialize_workgroup_memory(true)
        .subgroup_size_control(true);
    let mut robustness = vk::PhysicalDeviceRobustness2FeaturesEXT::default().robust_buffer_access2(true);
    let mut inspection =
        vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);

    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions)
        .enabled_features(&core)
        .push_next(&mut of_1_1)
        .push_next(&mut of_1_2)
        .push_next(&mut of_1_3)
        .push_next(&mut robustness)
        .push_next(&mut inspection);
    if with_matrices {
        info = info.push_next(&mut matrices);
    }
    // SAFETY: what the request points to outlives the call, and every device has a queue family 0. A
    // missing extension or feature is an error that the call returns.
    match unsafe { instance.create_device(adapter, &info, None) } {
        Err(vk::Result::ERROR_EXTENSION_NOT_PRESENT) if with_matrices => {
            Err("the kernel uses cooperative matrices, which this family of GPUs lacks".into())
        }
        device => Ok(device?),
    }
}

fn create_pipeline(device: &ash::Device, kernel: &Kernel) -> Result<vk::Pipeline> {
    let mut bindings = Vec::new();
    for &(number, kind) in &kernel.bindings {
        let binding = vk::DescriptorSetLayoutBinding::default().binding(number).descriptor_type(kind);
        bindings.push(binding.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE));
    }
    let set_info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
    // SAFETY: the bindings are plain buffers, and outlive the call.
    let sets = [unsafe { device.create_descriptor_set_layout(&set_info, None) }?];
    let layout_info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
    // SAFETY: the set's layout was just made on this device.
    let layout = unsafe { device.create_pipeline_layout(&layout_info, None) }?;
    let module_info = vk::ShaderModuleCreateInfo::default().code(&kernel.words);
    // SAFETY: naga wrote these words from a module that it had validated.
    let module = unsafe { device.create_shader_module(&module_info, None) }?;

    let stage = vk::PipelineShaderStageCreateInfo::default()
        .flags(vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE)
        .stage(vk::ShaderStageFlags::COMPUTE)
        .module(module)
        .name(&kernel.entry_point);
    let capture = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
        | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
    let info = vk::ComputePipelineCreateInfo::default().flags(capture).stage(stage).layout(layout);
    // SAFETY: the module has this entry point, and the layout has each of the module's bindings.
    let pipelines = unsafe { device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None) };
    Ok(pipelines.map_err(|(_, error)| error)?[0])
}

fn statistics(
    inspector: &Inspector,
    executable: &vk::PipelineExecutableInfoKHR,
) -> Result<BTreeMap<String, u64>> {
    let mut figures = BTreeMap::new();
    // SAFETY: the executable exists, and its pipeline was made to capture statistics.
    for statistic in unsafe { inspector.get_pipeline_executable_statistics(executable) }? {
        if statistic.format == vk::PipelineExecutableStatisticFormatKHR::UINT64 {
            // SAFETY: the format says that this is the field of the union that was written.
            let value = unsafe { statistic.value.u64 };
            figures.insert(statistic.name_as_c_str()?.to_str()?.to_owned(), value);
        }
    }
    Ok(figures)
}

fn assembly(inspector: &Inspector, executable: &vk::PipelineExecutableInfoKHR) -> Result<String> {
    // SAFETY: the executable exists, and its pipeline was made to capture its representations.
    let mut forms = unsafe { inspector.get_pipeline_executable_internal_representations(executable) }?;
    let is_assembly =
        |form: &vk::PipelineExecutableInternalRepresentationKHR| form.name_as_c_str() == Ok(c"Assembly");
    let index = forms.iter().position(is_assembly).ok_or("the driver gives no assembly")?;

    // That call gave only sizes. A second one fills in each form that has room for its text.
    let mut text = vec![0u8; forms[index].data_size];
    forms[index].p_data = text.as_mut_ptr().cast();
    let mut count = u32::try_from(forms.len())?;
    let fill = inspector.fp().get_pipeline_executable_internal_representations_khr;
    // SAFETY: there are `count` forms. One points to `data_size` bytes of `text`, and the rest to null.
    unsafe { fill(inspector.device(), executable, &mut count, forms.as_mut_ptr()) }.result()?;
    Ok(CStr::from_bytes_until_nul(&text)?.to_str()?.to_owned())
}

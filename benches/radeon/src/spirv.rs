//! Turns WGSL into the SPIR-V that wgpu's Vulkan backend would give a Radeon.

use std::ffi::CString;

use ash::vk;
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::Result;

/// A compute shader that naga has validated.
pub(crate) struct Kernel {
    pub(crate) words: Vec<u32>,
    pub(crate) entry_point: CString,
    pub(crate) workgroup_size: [u32; 3],
    /// The number and kind of each binding, all of which are in group 0.
    pub(crate) bindings: Vec<(u32, vk::DescriptorType)>,
    pub(crate) uses_matrices: bool,
}

pub(crate) fn translate(source: &str) -> Result<Kernel> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
    let info = validator.validate(&module).map_err(|error| error.emit_to_string(source))?;
    let entry = match module.entry_points.as_slice() {
        [entry] if entry.stage == naga::ShaderStage::Compute => entry,
        _ => return Err("a kernel must have one compute entry point".into()),
    };

    let mut options = options_of_wgpu();
    let mut bindings = Vec::new();
    for (_, variable) in module.global_variables.iter() {
        let Some(resource) = variable.binding else { continue };
        let kind = match (resource.group, variable.space) {
            (0, naga::AddressSpace::Uniform) => vk::DescriptorType::UNIFORM_BUFFER,
            (0, naga::AddressSpace::Storage { .. }) => vk::DescriptorType::STORAGE_BUFFER,
            _ => return Err("a kernel may bind only buffers, in group 0".into()),
        };
        bindings.push((resource.binding, kind));
        let place = spv::BindingInfo {
            descriptor_set: 0,
            binding: resource.binding,
            binding_array_size: None,
            external_texture: false,
        };
        options.binding_map.insert(resource, place);
    }

    let is_matrix = |ty: &naga::Type| matches!(ty.inner, naga::TypeInner::CooperativeMatrix { .. });
    Ok(Kernel {
        words: spv::write_vec(&module, &info, &options, None)?,
        entry_point: CString::new(entry.name.as_str())?,
        workgroup_size: entry.workgroup_size,
        bindings,
        uses_matrices: module.types.iter().any(|(_, ty)| is_matrix(ty)),
    })
}

/// What `wgpu-hal/src/vulkan/adapter.rs` chooses for a Vulkan 1.3 device with robust buffer access.
fn options_of_wgpu() -> spv::Options<'static> {
    spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        bounds_check_policies: BoundsCheckPolicies {
            index: BoundsCheckPolicy::Restrict,
            // The device checks these itself.
            buffer: BoundsCheckPolicy::Unchecked,
            ..Default::default()
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::Native,
        force_loop_bounding: true,
        emit_int_div_checks: true,
        fake_missing_bindings: false,
        use_storage_input_output_16: false,
        ..Default::default()
    }
}

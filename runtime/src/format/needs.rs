//! What an adapter offers, and what a variant needs of it, in WebGPU's names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const SUBGROUPS: &str = "subgroups";
pub const SHADER_F16: &str = "shader-f16";
/// A feature of the WGSL language, and not of an adapter.
pub const PACKED_DOT: &str = "packed_4x8_integer_dot_product";

const MATRICES: &str = "wgpu-cooperative-matrix";

/// wgpu's cooperative matrices of one side, with f16 operands and f32 sums.
pub fn matrices_feature(side: usize) -> String {
    format!("{MATRICES}-{side}")
}

pub const MAX_BUFFER_SIZE: &str = "maxBufferSize";
pub const MAX_BINDING_SIZE: &str = "maxStorageBufferBindingSize";
pub const MAX_BINDINGS: &str = "maxStorageBuffersPerShaderStage";
pub const MAX_INVOCATIONS: &str = "maxComputeInvocationsPerWorkgroup";
pub const MAX_WORKGROUP_BYTES: &str = "maxComputeWorkgroupStorageSize";
pub const MAX_WORKGROUPS: &str = "maxComputeWorkgroupsPerDimension";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdapterKind {
    Hardware,
    /// Shaders run on the CPU.
    Software,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub features: Vec<String>,
    /// Set where every subgroup has this size.
    pub subgroup_size: Option<u32>,
    pub limits: BTreeMap<String, u64>,
}

impl Capabilities {
    /// What every WebGPU device offers.
    pub fn webgpu_default() -> Self {
        Self::from_limits(&wgpu::Limits::defaults())
    }

    pub(crate) fn from_limits(limits: &wgpu::Limits) -> Self {
        let limits = [
            (MAX_BUFFER_SIZE, limits.max_buffer_size),
            (MAX_BINDING_SIZE, limits.max_storage_buffer_binding_size),
            (MAX_BINDINGS, limits.max_storage_buffers_per_shader_stage.into()),
            (MAX_INVOCATIONS, limits.max_compute_invocations_per_workgroup.into()),
            (MAX_WORKGROUP_BYTES, limits.max_compute_workgroup_storage_size.into()),
            (MAX_WORKGROUPS, limits.max_compute_workgroups_per_dimension.into()),
        ];
        Self { limits: limits.map(|(name, value)| (name.to_owned(), value)).into(), ..Self::default() }
    }

    /// Whether the features include cooperative matrices of any side.
    pub fn has_matrices(&self) -> bool {
        self.features.iter().any(|feature| feature.starts_with(MATRICES))
    }

    /// A limit's value. One that is not listed is zero.
    pub fn limit(&self, name: &str) -> u64 {
        self.limits.get(name).copied().unwrap_or(0)
    }

    /// The first of these needs that `offered` does not meet, in words.
    pub fn unmet_by(&self, offered: &Self) -> Option<String> {
        if let Some(feature) = self.features.iter().find(|feature| !offered.features.contains(feature)) {
            return Some(format!("the feature {feature:?}"));
        }
        if let Some(size) = self.subgroup_size.filter(|&size| offered.subgroup_size != Some(size)) {
            return Some(format!("subgroups of exactly {size}"));
        }
        let (name, needed) = self.limit_unmet_by(offered)?;
        Some(format!("{name} of {needed}, but the limit is {}", offered.limit(name)))
    }

    /// The name and the value of the first of these limits that `offered` does not reach.
    pub(crate) fn limit_unmet_by(&self, offered: &Self) -> Option<(&str, u64)> {
        let (name, &needed) = self.limits.iter().find(|&(name, &needed)| needed > offered.limit(name))?;
        Some((name, needed))
    }
}

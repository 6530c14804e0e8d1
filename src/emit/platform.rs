//! What a target means for this compile: the variants to make, and the limits that they must keep.

use diffc_runtime::internal::{AdapterKind, Capabilities, Gpu};

use crate::kernels::Tuning;
use crate::{Result, Target};

#[derive(Debug)]
pub(crate) struct Platform {
    pub(crate) target: Target,
    /// One variant each, in order of preference.
    pub(crate) tunings: Vec<Tuning>,
    pub(crate) offered: Capabilities,
}

impl Platform {
    /// Every platform has the hardware variant, which needs no feature, for the loader to fall back on.
    pub(crate) fn new(target: Target) -> Result<Self> {
        if target == Target::Portable {
            let tunings = vec![Tuning::hardware(), Tuning::software()];
            return Ok(Self { target, tunings, offered: Capabilities::webgpu_default() });
        }
        let gpu = Gpu::open()?;
        let tunings = match (gpu.kind, gpu.capabilities.subgroup_size) {
            (AdapterKind::Software, Some(lanes)) => {
                vec![Tuning::software_subgroups(lanes), Tuning::hardware()]
            }
            (AdapterKind::Software, None) => vec![Tuning::software(), Tuning::hardware()],
            (AdapterKind::Hardware, _) => vec![Tuning::hardware()],
        };
        Ok(Self { target, tunings, offered: gpu.capabilities })
    }
}

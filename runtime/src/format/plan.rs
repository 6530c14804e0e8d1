//! A plan: everything that the device does for one stage at one size.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Manifest;

/// The most arithmetic in a dispatch, and in a submission. It keeps a GPU's watchdog quiet.
pub const FLOP_BUDGET: u64 = 1 << 36;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The size of each buffer that is not a weight.
    pub buffers: Vec<u64>,
    /// WGSL files, each with one compute entry point and one bind group.
    pub pipelines: Vec<String>,
    /// Extensions that standard WGSL must `enable` and naga must not, for a browser to prepend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub enable: Vec<String>,
    pub inputs: BTreeMap<String, Region>,
    pub outputs: BTreeMap<String, Region>,
    /// Weights in other layouts than the pack's, which are made when the stage is loaded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub derived: Vec<Derived>,
    /// Runs once, after the fixed inputs are written.
    pub setup: Vec<Dispatch>,
    /// Runs at every sampling step, and computes the outputs.
    pub step: Vec<Dispatch>,
    pub sampler: Option<SamplerPlan>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Derived {
    pub weight: String,
    pub bytes: u64,
    pub dispatch: Dispatch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplerPlan {
    pub coefficients: Region,
    /// The sample as the sampler has it, before it is scaled for the denoiser.
    pub state: Region,
    pub noise: Region,
    /// Values that the sampler keeps between steps: several planes in the sample's shape.
    pub history: Region,
    /// Three such planes: 1 where inpainting keeps the original, the original, and the first noise.
    pub edit: Region,
    /// A word that becomes nonzero once a step's values are not finite.
    pub fault: Region,
    /// Runs after each step, and moves the state and its input port on to the next timestep.
    pub update: Vec<Dispatch>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub label: String,
    pub pipeline: usize,
    pub workgroups: [u32; 3],
    /// Its arithmetic, where that is large, by which submissions are kept short.
    #[serde(default)]
    pub flops: u64,
    /// The f32 FLOP that a GPU could do at its peak in the time that this takes, by the compiler's estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effort: Option<u64>,
    /// In the order of the shader's `@binding` numbers.
    pub bindings: Vec<Region>,
    /// Which of them it writes floats to, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<usize>,
    /// The contents of a uniform buffer that follows them, in a shader that several shapes share.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub numbers: Vec<u32>,
}

impl Dispatch {
    pub fn weights(&self) -> impl Iterator<Item = &str> {
        self.bindings.iter().filter_map(|region| match &region.storage {
            Storage::Weight(name) => Some(name.as_str()),
            Storage::Buffer(_) => None,
        })
    }

    /// The bytes that it binds, which is about what it moves.
    pub fn bytes(&self) -> u64 {
        self.bindings.iter().fold(0, |total, region| total.saturating_add(region.bytes))
    }
}

/// A range of bytes on the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    #[serde(flatten)]
    pub storage: Storage,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// An index into the plan's `buffers`.
    Buffer(usize),
    /// A weight of the stage's pack, or a derived one.
    Weight(String),
}

impl Plan {
    /// What one run of the stage dispatches.
    pub fn run(&self) -> impl Iterator<Item = &Dispatch> {
        self.setup.iter().chain(&self.step)
    }

    /// The weights that stay on the device.
    pub fn kept_weights(&self) -> BTreeSet<&str> {
        self.run().flat_map(Dispatch::weights).collect()
    }

    /// Their size.
    pub fn weight_bytes(&self, manifest: &Manifest) -> u64 {
        let kept = self.kept_weights();
        let packed = manifest.tensors.iter().map(|(name, tensor)| (tensor.weight(name), tensor.data.bytes));
        let all = packed.chain(self.derived.iter().map(|derived| (derived.weight.as_str(), derived.bytes)));
        all.filter(|(name, _)| kept.contains(name)).fold(0, |total, (_, bytes)| total.saturating_add(bytes))
    }

    /// The size of the buffer that results are read back through.
    pub fn readback_bytes(&self) -> u64 {
        let state = self.sampler.as_ref().map(|sampler| &sampler.state);
        self.outputs.values().chain(state).map(|region| region.bytes).max().unwrap_or(0)
    }

    /// All device memory that is not weights.
    pub fn activation_bytes(&self) -> u64 {
        self.buffers.iter().fold(self.readback_bytes(), |total, &bytes| total.saturating_add(bytes))
    }
}

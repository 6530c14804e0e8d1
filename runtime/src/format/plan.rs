//! A plan: everything that the device does for one stage at one size.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{ALIGNMENT, Manifest, Run};

/// The most arithmetic in a dispatch. It keeps a GPU's watchdog quiet.
pub const FLOP_BUDGET: u64 = 1 << 36;

/// The size of the buffer in which a runtime counts its submissions.
pub const TALLY_BYTES: u64 = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The size of each buffer that is not a weight.
    pub buffers: Vec<u64>,
    /// WGSL files, each with one compute entry point and one bind group.
    pub pipelines: Vec<String>,
    /// Where a runtime finds the text of those files. With none, it reads the files themselves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bundles: Vec<Bundle>,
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
    /// Which weights each run of dispatches needs, for a device that cannot hold them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<Run>,
}

/// A JSON object with the text of some shaders, by the names of their files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundle {
    pub file: String,
    pub sha256: String,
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
    /// The layer that it computes, or computes a part of.
    pub label: String,
    /// The other layers whose work that one has taken over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fused: Vec<String>,
    /// An input of one element. While that is 0, the dispatch has no effect on any output, and may be skipped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<String>,
    pub pipeline: usize,
    pub workgroups: [u32; 3],
    /// Its arithmetic, where that is large.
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
        let packed = manifest.weight_sizes().into_iter();
        let all = packed.chain(self.derived.iter().map(|derived| (derived.weight.as_str(), derived.bytes)));
        all.filter(|(name, _)| kept.contains(name)).fold(0, |total, (_, bytes)| total.saturating_add(bytes))
    }

    /// The size of the plan's buffers, and of a copy of its largest result.
    pub fn activation_bytes(&self) -> u64 {
        total(self.buffers.iter().copied()).saturating_add(self.largest_result())
    }

    fn largest_result(&self) -> u64 {
        let state = self.sampler.as_ref().map(|sampler| &sampler.state);
        self.outputs.values().chain(state).map(|region| region.bytes).max().unwrap_or(0)
    }

    /// The size of the buffer that results are read back through. One read takes any result, the sampler's state
    /// and the tally.
    pub fn readback_bytes(&self) -> u64 {
        let state_bytes = self.sampler.as_ref().map_or(0, |sampler| sampler.state.bytes);
        total([self.largest_result(), state_bytes, TALLY_BYTES])
    }

    /// The dispatches that a loaded stage keeps ready.
    pub(crate) fn kept_dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.run().chain(self.sampler.iter().flat_map(|sampler| &sampler.update))
    }

    /// All device memory that is not weights.
    pub fn working_bytes(&self) -> u64 {
        let buffer_bytes = total(self.buffers.iter().copied());
        total([buffer_bytes, self.readback_bytes(), uniform_bytes(self.kept_dispatches()), TALLY_BYTES])
    }

    /// The most device memory that the stage holds at any moment, as it loads or runs.
    pub fn peak_bytes(&self, manifest: &Manifest) -> u64 {
        let kept = self.kept_weights();
        let last_uses = self.last_uses();
        let packed = manifest.weight_sizes();
        let is_uploaded = |name: &str| kept.contains(name) || last_uses.contains_key(name);
        let mut held = total(packed.iter().filter(|(name, _)| is_uploaded(name)).map(|(_, &bytes)| bytes));

        // The buffers are made only once the weights have been derived, and their sources have been freed.
        let mut peak = self.weight_bytes(manifest).saturating_add(self.working_bytes());
        for (index, derived) in self.derived.iter().enumerate() {
            held = held.saturating_add(derived.bytes);
            peak = peak.max(total([held, uniform_bytes([&derived.dispatch]), TALLY_BYTES]));
            for source in derived.dispatch.weights() {
                if last_uses[source] == index && !kept.contains(source) {
                    held = held.saturating_sub(packed.get(source).copied().unwrap_or(0));
                }
            }
        }
        peak
    }

    /// For each weight that a derivation binds, the index of the last one that does.
    pub(crate) fn last_uses(&self) -> BTreeMap<&str, usize> {
        let mut last_uses = BTreeMap::new();
        for (index, derived) in self.derived.iter().enumerate() {
            last_uses.extend(derived.dispatch.weights().map(|name| (name, index)));
        }
        last_uses
    }
}

/// The size of the uniform buffer of some dispatches. Equal lists of numbers share a place in it.
fn uniform_bytes<'a>(dispatches: impl IntoIterator<Item = &'a Dispatch>) -> u64 {
    let lists: BTreeSet<&Vec<u32>> = dispatches.into_iter().map(|dispatch| &dispatch.numbers).collect();
    total(lists.iter().map(|numbers| (4 * numbers.len() as u64).next_multiple_of(ALIGNMENT)))
}

/// A sum that saturates, since a damaged file may give any size.
pub(crate) fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

//! What each stage has on the device, and what gives way when another needs the memory.
//! `runtime/web/src/residents.js` follows the same rules.

use std::collections::{BTreeMap, BTreeSet};

use crate::adapters::Adapters;
use crate::executor::Executor;
use crate::format::total;
use crate::pipelines::Pipelines;
use crate::streaming::OpenShards;
use crate::weights::Weights;

/// A stage's share of the device. Its weights and pipelines serve every size, so they outlast an executor.
#[derive(Default)]
pub(crate) struct Resident {
    pub(crate) weights: Weights,
    pub(crate) pipelines: Pipelines,
    /// Those of the weights that are streamed.
    pub(crate) shards: OpenShards,
    pub(crate) adapters: Adapters,
    /// For the size last used.
    pub(crate) executor: Option<Executor>,
}

impl Resident {
    fn weight_bytes(&self) -> u64 {
        total(self.weights.values().map(wgpu::Buffer::size))
    }

    fn bytes(&self) -> u64 {
        let working_bytes = self.executor.as_ref().map_or(0, |executor| executor.plan.working_bytes());
        self.weight_bytes().saturating_add(working_bytes)
    }

    /// Frees its memory. Pipelines take little of that, and long to make, so they stay.
    fn free(&mut self) {
        self.executor = None;
        self.weights.clear();
    }
}

#[derive(Default)]
pub(crate) struct Residents(BTreeMap<String, Resident>);

impl Residents {
    pub(crate) fn of(&mut self, stage: &str) -> &mut Resident {
        self.0.entry(stage.into()).or_default()
    }

    pub(crate) fn executor(&self, stage: &str) -> Option<&Executor> {
        self.0.get(stage)?.executor.as_ref()
    }

    pub(crate) fn get(&self, stage: &str) -> Option<&Resident> {
        self.0.get(stage)
    }

    /// The device memory that they hold together.
    pub(crate) fn bytes(&self) -> u64 {
        total(self.0.values().map(Resident::bytes))
    }

    /// Removes every trace of the stages that `is_kept` does not name.
    pub(crate) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| is_kept(name));
    }

    /// Has pipelines made anew for the sizes that are loaded from now on.
    pub(crate) fn forget_pipelines(&mut self) {
        for resident in self.0.values_mut() {
            resident.pipelines.clear();
        }
    }

    /// Frees memory until no more than `room` is held beside the `needed` weights of one stage. What is quickest
    /// to bring back goes first.
    pub(crate) fn make_room(&mut self, room: u64, stage: &str, needed: &BTreeSet<&str>) {
        let own = self.of(stage);
        own.executor = None;
        let is_needed = |name: &String| needed.contains(name.as_str());
        let needed_weights = own.weights.iter().filter(|(name, _)| is_needed(name));
        let allowed = room.saturating_add(total(needed_weights.map(|(_, buffer)| buffer.size())));

        // Buffers for activations hold nothing between two runs.
        if self.bytes() > allowed {
            for resident in self.0.values_mut() {
                resident.executor = None;
            }
        }
        // These weights are for the stage's other sizes.
        if self.bytes() > allowed {
            self.of(stage).weights.retain(|name, _| is_needed(name));
        }
        // A picture takes its stages in a cycle, so the one that was used longest ago is the next to be needed.
        // It is better to keep the largest.
        while self.bytes() > allowed {
            let others =
                self.0.iter_mut().filter(|(name, other)| *name != stage && !other.weights.is_empty());
            let Some((_, smallest)) = others.min_by_key(|(_, other)| other.weight_bytes()) else { return };
            smallest.free();
        }
    }
}

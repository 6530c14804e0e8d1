//! Drivers do not all check a device's limits, so the compiler checks each plan against them. It also records
//! how much of each limit the plan needs, which lets a loader pick a variant that its device can run.

use std::collections::BTreeMap;

use diffc_ir::Graph;
use diffc_runtime::internal::{
    Capabilities, MAX_BINDING_SIZE, MAX_BINDINGS, MAX_BUFFER_SIZE, MAX_WORKGROUPS,
};

use super::pack::Pack;
use super::platform::Platform;
use crate::kernels::{LOOP_BUDGET, Launch, Memory, Tuning};
use crate::{Limit, Result};

pub(super) struct Rules<'a> {
    graph: &'a Graph,
    platform: &'a Platform,
    pub(super) needs: Capabilities,
    /// Whether any dispatch so far keeps values in f16 that may not fit.
    pub(super) may_overflow: bool,
}

impl<'a> Rules<'a> {
    pub(super) fn new(graph: &'a Graph, tuning: &Tuning, platform: &'a Platform) -> Self {
        let needs = Capabilities {
            features: tuning.uses.names(),
            subgroup_size: tuning.uses.subgroup_size,
            limits: BTreeMap::new(),
        };
        Self { graph, platform, needs, may_overflow: false }
    }

    /// Records that the work named `label` needs this amount of a limit. Fails if the target offers less.
    pub(super) fn require(&mut self, label: &str, limit: &'static str, amount: u64) -> Result<()> {
        let offered = self.platform.offered.limit(limit);
        let device_limit = Limit::Device { name: limit, work: label.into() };
        self.platform.check(self.graph, device_limit, amount, offered)?;
        let needed = self.needs.limits.entry(limit.into()).or_default();
        *needed = amount.max(*needed);
        Ok(())
    }

    /// Checks one dispatch's bindings, workgroups and loops, and records what it needs.
    pub(super) fn admit(&mut self, label: &str, launch: &Launch, pack: &Pack) -> Result<()> {
        self.may_overflow |= launch.may_overflow;
        for binding in &launch.bindings {
            self.require(label, MAX_BINDING_SIZE, binding.bytes)?;
            if let Memory::Weight(index) = binding.memory {
                self.require(label, MAX_BUFFER_SIZE, pack.bytes(index))?;
            }
        }
        self.require(label, MAX_BINDINGS, launch.bindings.len() as u64)?;
        let [x, y, z] = launch.workgroups;
        self.require(label, MAX_WORKGROUPS, x.max(y).max(z).into())?;
        let turns = launch.loop_turns as u64;
        self.platform.check(self.graph, Limit::LoopTurns(label.into()), turns, LOOP_BUDGET as u64)
    }
}

//! How a plan runs on a device that cannot hold its weights.
//!
//! The compiler cuts the dispatches into *runs*, and lists the weights that each needs. A loader keeps the weights of as
//! many runs as fit. The others' are *streamed*: written into a spare buffer, a *slot*, just before their run. Two slots
//! take turns, so one is filled while the other is read. `runtime/web/src/streaming.js` follows the same rules.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{ALIGNMENT, Dispatch, Manifest, Plan, Storage, total};

/// A run takes at most this share of the stage's weights, unless one dispatch takes more.
const LEAST_RUNS: u64 = 24;
/// A slot is one buffer, and WebGPU's default limit on those is 256 MiB.
const MOST_RUN_BYTES: u64 = 240 << 20;

/// A range of a plan's `setup` and `step`, which are counted as one list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub start: usize,
    pub end: usize,
    pub weights: Vec<String>,
}

/// What to write into a slot before a dispatch.
#[derive(Clone, Debug)]
pub(crate) struct Feed {
    /// The index of the slot among the plan's buffers.
    pub(crate) slot: usize,
    /// Where each weight goes in it.
    pub(crate) offsets: BTreeMap<String, u64>,
}

/// By the indices of the dispatches that they come before.
pub(crate) type Feeds = BTreeMap<usize, Feed>;

/// The bytes of weights, each rounded up so that the next can be bound.
struct Sizes<'a>(BTreeMap<&'a str, u64>);

impl<'a> Sizes<'a> {
    fn new(manifest: &'a Manifest) -> Self {
        let aligned = |bytes: u64| bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        Self(manifest.weight_sizes().into_iter().map(|(name, bytes)| (name, aligned(bytes))).collect())
    }

    fn of(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> u64 {
        total(names.into_iter().map(|name| self.0.get(name.as_ref()).copied().unwrap_or(u64::MAX)))
    }
}

impl Plan {
    /// The runs of a plan, in the order in which their weights are best kept. A plan that derives weights has none.
    pub fn cut_into_runs(&self, manifest: &Manifest) -> Vec<Run> {
        if !self.derived.is_empty() {
            return Vec::new();
        }
        let sizes = Sizes::new(manifest);
        let largest = self.run().map(|dispatch| sizes.of(BTreeSet::from_iter(dispatch.weights()))).max();
        let most = (sizes.of(self.kept_weights()) / LEAST_RUNS).min(MOST_RUN_BYTES).max(largest.unwrap_or(0));
        let mut runs: Vec<(usize, Run)> =
            cut(&self.step, self.setup.len(), most, manifest).into_iter().enumerate().collect();
        // However many are kept, the streamed runs are then spread evenly, so each upload has work to hide behind.
        runs.sort_by_key(|(index, _)| index.reverse_bits());
        // The setup runs once for each picture, and not at every step.
        runs.into_iter().map(|(_, run)| run).chain(cut(&self.setup, 0, most, manifest)).collect()
    }

    /// The device memory with one slot and no weight kept, if that is less than with every weight.
    pub fn streamed_bytes(&self, manifest: &Manifest) -> Option<u64> {
        let least = self.unstreamed_bytes(manifest).saturating_add(self.slot_bytes(&Sizes::new(manifest))?);
        (least < self.peak_bytes(manifest)).then_some(least)
    }

    /// No shard has a blank, so it is in no run and is always kept.
    fn unstreamed_bytes(&self, manifest: &Manifest) -> u64 {
        total(manifest.blanks.values().copied().chain([self.working_bytes()]))
    }

    fn slot_bytes(&self, sizes: &Sizes<'_>) -> Option<u64> {
        self.runs.iter().map(|run| sizes.of(&run.weights)).max()
    }

    /// A plan that keeps within a budget, by binding slots in place of some weights. There is none if the budget is too
    /// small for that.
    pub(crate) fn streamed(&self, manifest: &Manifest, budget: u64) -> Option<(Self, Feeds)> {
        let sizes = Sizes::new(manifest);
        let slot_bytes = self.slot_bytes(&sizes)?;
        let mut room = budget.checked_sub(self.unstreamed_bytes(manifest))?;
        let slots = if room / 2 >= slot_bytes { 2 } else { 1 };
        room = room.checked_sub(slots as u64 * slot_bytes)?;

        let mut kept = BTreeSet::new();
        for run in &self.runs {
            if let Some(left) =
                room.checked_sub(sizes.of(run.weights.iter().filter(|name| !kept.contains(name))))
            {
                room = left;
                kept.extend(&run.weights);
            }
        }

        let mut plan = self.clone();
        plan.buffers.extend(vec![slot_bytes; slots]);
        let mut dispatches: Vec<&mut Dispatch> = plan.setup.iter_mut().chain(&mut plan.step).collect();
        let mut runs: Vec<&Run> = self.runs.iter().collect();
        runs.sort_by_key(|run| run.start);
        let mut feeds = Feeds::new();
        for run in runs {
            let mut feed = Feed { slot: self.buffers.len() + feeds.len() % slots, offsets: BTreeMap::new() };
            let mut end = 0;
            for name in run.weights.iter().filter(|name| !kept.contains(name)) {
                feed.offsets.insert(name.clone(), end);
                end += sizes.of([name]);
            }
            for region in dispatches.get_mut(run.start..run.end)?.iter_mut().flat_map(|own| &mut own.bindings)
            {
                if let Storage::Weight(name) = &region.storage
                    && let Some(&offset) = feed.offsets.get(name)
                {
                    region.storage = Storage::Buffer(feed.slot);
                    region.offset = region.offset.saturating_add(offset);
                }
            }
            if end > 0 {
                feeds.insert(run.start, feed);
            }
        }
        Some((plan, feeds))
    }
}

/// Cuts dispatches, the first of which is number `first`, into runs whose weights take at most so many bytes.
fn cut(dispatches: &[Dispatch], first: usize, most: u64, manifest: &Manifest) -> Vec<Run> {
    let sizes = Sizes::new(manifest);
    let mut runs: Vec<Run> = Vec::new();
    let mut held: BTreeSet<&str> = BTreeSet::new();
    let mut bytes = 0;
    for (index, dispatch) in (first..).zip(dispatches) {
        let own: BTreeSet<&str> =
            dispatch.weights().filter(|&name| !manifest.blanks.contains_key(name)).collect();
        if own.is_empty() {
            continue;
        }
        if runs.is_empty() || bytes + sizes.of(own.difference(&held)) > most {
            runs.push(Run { start: index, end: index, weights: Vec::new() });
            held.clear();
            bytes = 0;
        }
        let last = runs.len() - 1;
        runs[last].end = index + 1;
        for name in own {
            if held.insert(name) {
                bytes += sizes.of([name]);
                runs[last].weights.push(name.into());
            }
        }
    }
    runs
}

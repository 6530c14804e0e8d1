//! Adds the chosen adapters to a stage's weights. `runtime/web/src/adapters.js` follows the same rules.
//!
//! Every weight that a stage has on the device has its current adapters in it. A sum cannot be undone exactly, so
//! another choice uploads the weights that the last one changed again.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::Error;
use crate::artifact::Artifact;
use crate::executor::Command;
use crate::format::{AdapterFile, AdapterUpdates, Stage};
use crate::gpu::Gpu;
use crate::weights::Weights;

/// The weight of each adapter that is chosen, by its name.
pub(crate) type Mix = BTreeMap<String, f32>;

/// An adapter's files for one stage, on the host.
struct Loaded {
    list: AdapterUpdates,
    bytes: Vec<u8>,
    pipeline: wgpu::ComputePipeline,
}

impl Loaded {
    fn read(gpu: &Gpu, artifact: &Artifact, stage: &Stage, file: &AdapterFile) -> Result<Self, Error> {
        let list: AdapterUpdates = artifact.checked_json(&file.file, Some(&file.sha256))?;
        let mut bytes = Vec::new();
        for shard in &list.shards {
            bytes.extend(artifact.shard(stage, shard)?);
        }
        for update in &list.updates {
            let is_whole_words = update.bytes > 0 && update.bytes.is_multiple_of(4);
            if !is_whole_words || update.offset.saturating_add(update.bytes) > bytes.len() as u64 {
                return Err(Error::damaged(&file.file, "points outside its shards"));
            }
        }
        let pipeline = gpu.pipeline(&file.file, &list.shader)?;
        Ok(Self { list, bytes, pipeline })
    }
}

/// Some adapters with their weights, in the order of their names.
#[derive(Clone, Default)]
pub(crate) struct Chosen(Vec<(Arc<Loaded>, f32)>);

impl Chosen {
    fn changes(&self, weight: &str) -> bool {
        self.0.iter().any(|(adapter, _)| adapter.list.updates.iter().any(|update| update.weight == weight))
    }

    /// Changes the named weight, which starts at `offset` in a buffer.
    pub(crate) fn apply(
        &self,
        gpu: &Gpu,
        name: &str,
        buffer: &wgpu::Buffer,
        offset: u64,
    ) -> Result<(), Error> {
        for (adapter, weight) in &self.0 {
            for update in adapter.list.updates.iter().filter(|update| update.weight == name) {
                let factors = gpu.buffer("adapter", update.bytes, wgpu::BufferUsages::STORAGE);
                gpu.write(&factors, 0, &adapter.bytes[update.offset as usize..][..update.bytes as usize]);
                gpu.write(&factors, 0, &weight.to_le_bytes());
                let matrix =
                    wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(update.weight_bytes) };
                let ranges = [matrix, factors.as_entire_buffer_binding()];
                let command = gpu.guarded(|device| {
                    Command::new(device, name, &adapter.pipeline, ranges, update.workgroups)
                });
                gpu.check()?;
                gpu.queue.run(&[command])?;
            }
        }
        Ok(())
    }

    pub(crate) fn apply_to_all(&self, gpu: &Gpu, weights: &Weights) -> Result<(), Error> {
        weights.iter().try_for_each(|(name, buffer)| self.apply(gpu, name, buffer, 0))
    }
}

/// A stage's adapters.
#[derive(Default)]
pub(crate) struct Adapters {
    loaded: HashMap<String, Arc<Loaded>>,
    /// What its weights have in them.
    mix: Mix,
    pub(crate) chosen: Chosen,
}

/// Those of a mix that change a stage.
fn share_of(mix: &Mix, stage: &Stage) -> Mix {
    let mut share = mix.clone();
    share.retain(|name, weight| *weight != 0.0 && stage.adapters.contains_key(name));
    share
}

impl Adapters {
    pub(crate) fn are(&self, mix: &Mix, stage: &Stage) -> bool {
        self.mix == share_of(mix, stage)
    }

    /// Gives the stage's `weights` a mix. Those that had another in them are removed, to be uploaded again.
    pub(crate) fn choose(
        &mut self,
        gpu: &Gpu,
        artifact: &Artifact,
        stage: &Stage,
        mix: &Mix,
        weights: &mut Weights,
    ) -> Result<(), Error> {
        let mix = share_of(mix, stage);
        if mix == self.mix {
            return Ok(());
        }
        let mut chosen = Chosen::default();
        for (name, &weight) in &mix {
            if !self.loaded.contains_key(name) {
                let loaded = Loaded::read(gpu, artifact, stage, &stage.adapters[name])?;
                self.loaded.insert(name.clone(), Arc::new(loaded));
            }
            chosen.0.push((Arc::clone(&self.loaded[name]), weight));
        }
        // A derived weight is named after its source, with a `#` and more.
        weights.retain(|name, _| match name.split_once('#') {
            Some((source, _)) => !self.chosen.changes(source) && !chosen.changes(source),
            None => !self.chosen.changes(name),
        });
        (self.mix, self.chosen) = (mix, chosen);
        let outcome = self.chosen.apply_to_all(gpu, weights);
        outcome.inspect_err(|_| weights.retain(|name, _| !self.chosen.changes(name)))
    }
}

//! Writes the weights that the device cannot keep into a plan's slots, as `format/runs.rs` describes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest, Sha256};

use crate::adapters::Chosen;
use crate::artifact::Artifact;
use crate::format::{Feeds, Manifest, Shard, ShardRange, Stage, hex, total};
use crate::gpu::{Gpu, Mark};
use crate::progress::Observer;
use crate::weights::{CHUNK_BYTES, pieces};
use crate::{Error, Progress};

/// A shard that has matched its hash, and that is read again at every step.
pub(crate) enum OpenShard {
    /// The system caches the file for as long as it has memory to spare.
    File(Mutex<File>, PathBuf),
    /// An app's reader can only be read from its start.
    Bytes(Vec<u8>),
}

/// By their indices in a stage's manifest.
pub(crate) type OpenShards = HashMap<usize, Arc<OpenShard>>;

impl OpenShard {
    fn open(artifact: &Artifact, stage: &Stage, shard: &Shard) -> Result<Self, Error> {
        let (Some(file), Some(sha256)) = (&shard.file, &shard.sha256) else { return Err(Error::NoWeights) };
        let name = stage.beside_pack(file);
        let path = artifact.files.path(&name);
        let unreadable = |error| Error::unreadable(&path, error);
        let mut on_disk = artifact.files.open_on_disk(&name)?;
        let mut bytes = Vec::new();
        // One byte more than is expected shows a file that is too long.
        let most = shard.bytes.saturating_add(1);
        match &mut on_disk {
            Some(file) => file.take(most).read_to_end(&mut bytes),
            None => artifact.files.open(&name)?.take(most).read_to_end(&mut bytes),
        }
        .map_err(unreadable)?;
        if bytes.len() as u64 != shard.bytes || hex(&Sha256::digest(&bytes)) != *sha256 {
            return Err(Error::damaged(path, "does not match its SHA-256"));
        }
        Ok(on_disk.map_or(Self::Bytes(bytes), |file| Self::File(Mutex::new(file), path)))
    }

    /// Gives `write` a range of the shard, a chunk at a time, with each chunk's offset in the range.
    fn read(&self, range: ShardRange, mut write: impl FnMut(u64, &[u8])) -> Result<(), Error> {
        let (file, path) = match self {
            Self::Bytes(bytes) => {
                write(0, &bytes[range.offset as usize..][..range.bytes as usize]);
                return Ok(());
            }
            Self::File(file, path) => (file, path),
        };
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        let mut chunk = Vec::new();
        let mut read = || -> io::Result<()> {
            file.seek(SeekFrom::Start(range.offset))?;
            for start in (0..range.bytes).step_by(CHUNK_BYTES as usize) {
                chunk.resize(CHUNK_BYTES.min(range.bytes - start) as usize, 0);
                file.read_exact(&mut chunk)?;
                write(start, &chunk);
            }
            Ok(())
        };
        read().map_err(|error| Error::unreadable(path, error))
    }
}

/// A range of a shard, and the place in a slot that it fills.
struct Copy {
    shard: Arc<OpenShard>,
    source: ShardRange,
    slot: usize,
    offset: u64,
}

#[derive(Default)]
pub(crate) struct Feeder {
    /// By the indices of the dispatches that they come before.
    copies: BTreeMap<usize, Vec<Copy>>,
    /// Each weight that is fed gets the stage's adapters.
    feeds: Feeds,
    adapters: Chosen,
    /// What had been submitted before the last feed.
    earlier: Mutex<Option<Mark>>,
}

impl Feeder {
    /// Adds the shards that it needs to `open`.
    pub(crate) fn new(
        artifact: &Artifact,
        stage: &Stage,
        manifest: &Manifest,
        feeds: &Feeds,
        adapters: &Chosen,
        open: &mut OpenShards,
        observer: &mut Observer<'_>,
    ) -> Result<Self, Error> {
        if feeds.is_empty() {
            return Ok(Self::default());
        }
        let by_shard = pieces(manifest).map_err(|problem| Error::damaged(&stage.pack, problem))?;
        let mut places: HashMap<&str, Vec<(usize, usize, u64)>> = HashMap::new();
        for (&dispatch, feed) in feeds {
            for (weight, &offset) in &feed.offsets {
                places.entry(weight).or_default().push((dispatch, feed.slot, offset));
            }
        }
        let is_lacking = |index: &usize| {
            !open.contains_key(index)
                && by_shard[*index].iter().any(|piece| places.contains_key(piece.weight))
        };
        let lacking: Vec<usize> = (0..by_shard.len()).filter(is_lacking).collect();
        let total = total(lacking.iter().map(|&index| manifest.shards[index].bytes));
        let mut done = 0;
        for index in lacking {
            observer.report(Progress::Loading { done, total })?;
            open.insert(index, Arc::new(OpenShard::open(artifact, stage, &manifest.shards[index])?));
            done += manifest.shards[index].bytes;
        }

        let mut feeder = Self { feeds: feeds.clone(), adapters: adapters.clone(), ..Self::default() };
        for piece in by_shard.iter().flatten() {
            for &(dispatch, slot, offset) in places.get(piece.weight).into_iter().flatten() {
                let shard = Arc::clone(&open[&piece.source.shard]);
                let copy =
                    Copy { shard, source: piece.source, slot, offset: offset.saturating_add(piece.offset) };
                feeder.copies.entry(dispatch).or_default().push(copy);
            }
        }
        Ok(feeder)
    }

    /// The first dispatch after this one that must be fed.
    pub(crate) fn next_after(&self, dispatch: usize) -> Option<usize> {
        self.copies.range(dispatch + 1..).next().map(|(&next, _)| next)
    }

    /// Writes what a dispatch needs into the plan's `buffers`, while the device works on the run before it.
    pub(crate) fn feed(&self, gpu: &Gpu, dispatch: usize, buffers: &[wgpu::Buffer]) -> Result<(), Error> {
        let Some(copies) = self.copies.get(&dispatch) else { return Ok(()) };
        // The queue keeps the order by itself. This wait only bounds the bytes that are on their way to the device.
        let mark = gpu.queue.submit(|_| {});
        let earlier = self.earlier.lock().unwrap_or_else(PoisonError::into_inner).replace(mark);
        if let Some(earlier) = earlier {
            gpu.queue.outwait(&earlier)?;
        }
        for Copy { shard, source, slot, offset } in copies {
            shard.read(*source, |start, bytes| {
                gpu.write(&buffers[*slot], offset.saturating_add(start), bytes)
            })?;
        }
        let feed = &self.feeds[&dispatch];
        feed.offsets
            .iter()
            .try_for_each(|(name, &offset)| self.adapters.apply(gpu, name, &buffers[feed.slot], offset))
    }
}

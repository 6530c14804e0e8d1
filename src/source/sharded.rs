//! A checkpoint in several files, with an index that says which holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable};
use super::reading::InputFile;
use super::{Config, open_weights_file};
use crate::{Failure, Result};

pub(super) const MAP_KEY: &str = "weight_map";

struct Shards {
    stores: Vec<Box<dyn Store>>,
    /// Each tensor's store, and its place there.
    places: Vec<(usize, Stored)>,
}

/// Opens the checkpoint whose index is at `path`. `beside` finds a file in the index's folder.
pub(super) fn open(path: &Path, beside: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<Checkpoint> {
    let mut index = Config::read(path)?;
    let shard_by_tensor: BTreeMap<String, String> = index.take(MAP_KEY, BTreeMap::new())?;

    // Each shard has a number, which is its place in the order of their names.
    let mut shards = BTreeMap::new();
    let shard_names: BTreeSet<&String> = shard_by_tensor.values().collect();
    for (number, name) in shard_names.into_iter().enumerate() {
        if name.contains(['/', '\\', ':']) || name.starts_with("..") {
            let problem = format!("the shard {name:?} is outside the index's folder");
            return Err(index.invalid(&problem).with_setting(MAP_KEY));
        }
        let Some(shard_path) = beside(name)? else {
            return Err(Failure::weights(format!(
                "the shard {name:?} that {path:?} lists is missing; download it into that folder"
            )));
        };
        shards.insert(name, (number, open_weights_file(&shard_path)?));
    }

    let mut tensors = BTreeMap::new();
    let mut places = Vec::new();
    for (name, shard_name) in &shard_by_tensor {
        if let Some((number, shard)) = shards.get_mut(shard_name)
            && let Some(Entry { shape, stored: Some(in_shard) }) = shard.tensors.remove(name)
        {
            let in_whole = Stored { part: places.len(), ..in_shard.clone() };
            tensors.insert(name.clone(), Entry { shape, stored: Some(in_whole) });
            places.push((*number, in_shard));
        } else {
            let problem = format!("{name:?} is not in the shard {shard_name:?}; download both again");
            return Err(index.invalid(&problem).with_tensor(name));
        }
    }

    let mut metadata = BTreeMap::new();
    let mut stores = Vec::new();
    let mut blocks = BTreeMap::new();
    for (_, shard) in shards.into_values() {
        blocks.extend(shard.blocks);
        metadata.extend(shard.metadata);
        if let Some(store) = shard.store {
            stores.push(store);
        }
    }
    let mut checkpoint = Checkpoint::new(path, tensors, Some(Box::new(Shards { stores, places })));
    checkpoint.metadata = metadata;
    checkpoint.blocks = blocks;
    checkpoint.within_limits()
}

impl Store for Shards {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        let (store, stored) = &self.places[tensor.part];
        self.stores[*store].read(stored)
    }

    fn read_part(&self, tensor: &Stored, part: Range<usize>) -> Result<Vec<u8>, Unreadable> {
        let (store, stored) = &self.places[tensor.part];
        self.stores[*store].read_part(stored, part)
    }

    fn files(&self) -> Vec<&InputFile> {
        self.stores.iter().flat_map(|store| store.files()).collect()
    }
}

//! A checkpoint in several files, with an index that says which holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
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

/// `beside` finds a file in the index's folder.
pub(super) fn open(path: &Path, beside: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<Checkpoint> {
    let mut index = Config::read(path)?;
    let map: BTreeMap<String, String> = index.take(MAP_KEY, BTreeMap::new())?;
    let mut files = BTreeMap::new();
    for name in BTreeSet::from_iter(map.values()) {
        if name.contains(['/', '\\', ':']) || name.starts_with("..") {
            return Err(index.invalid(&format!("the shard {name:?} is outside the index's folder")));
        }
        let missing = || {
            Failure::weights(format!(
                "the shard {name:?} that {path:?} lists is missing; download it into that folder"
            ))
        };
        files.insert(name, (files.len(), open_weights_file(&beside(name)?.ok_or_else(missing)?)?));
    }

    let (mut tensors, mut places) = (BTreeMap::new(), Vec::new());
    for (name, shard) in &map {
        let found =
            files.get_mut(shard).and_then(|(number, file)| Some((*number, file.tensors.remove(name)?)));
        let Some((number, Entry { shape, stored: Some(stored) })) = found else {
            return Err(
                index.invalid(&format!("{name:?} is not in the shard {shard:?}; download both again"))
            );
        };
        tensors.insert(
            name.clone(),
            Entry {
                shape,
                stored: Some(Stored { part: places.len(), bytes: stored.bytes.clone(), ..stored }),
            },
        );
        places.push((number, stored));
    }
    let metadata = files.values().flat_map(|(_, file)| file.metadata.clone()).collect();
    let stores = files.into_values().filter_map(|(_, file)| file.store).collect();
    Checkpoint { metadata, ..Checkpoint::new(path, tensors, Some(Box::new(Shards { stores, places }))) }
        .within_limits()
}

impl Store for Shards {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        let (store, stored) = &self.places[tensor.part];
        self.stores[*store].read(stored)
    }

    fn files(&self) -> Vec<&InputFile> {
        self.stores.iter().flat_map(|store| store.files()).collect()
    }
}

//! A stage's `manifest.json`: its weights, and the shards that hold them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const PACK_SCHEMA: &str = "diffc-pack";
pub const PACK_VERSION: u32 = 1;
pub const MAX_SHARD_BYTES: u64 = 64 << 20;
/// Tensors in a shard, and bindings in a buffer, start at multiples of this.
pub const ALIGNMENT: u64 = 256;
/// The only encoding: little-endian elements in row-major order.
pub const RAW_ENCODING: &str = "raw";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub schema: String,
    pub version: u32,
    pub stage: String,
    pub shards: Vec<Shard>,
    pub tensors: BTreeMap<String, PackedTensor>,
    /// The sizes of the weights that are in no shard. They are zeros, until adapters fill them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub blanks: BTreeMap<String, u64>,
    /// By the names of the inputs whose ids name their rows.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, Table>,
}

/// Ends the name of the plan's input that takes a table's rows: one for each id, in order.
pub const ROWS_SUFFIX: &str = ".rows";

/// A weight that stays off the device. Its shards are small, and a run reads only those that have its ids' rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    pub dtype: String,
    pub row_bytes: u64,
    /// The rows in every shard but the last.
    pub shard_rows: u64,
    pub shards: Vec<Shard>,
}

/// A pack compiled without weights gives only each shard's size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    pub file: Option<String>,
    pub bytes: u64,
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackedTensor {
    pub shape: Vec<usize>,
    pub encoding: String,
    pub dtype: String,
    pub data: ShardRange,
    /// Set on each range of rows of a weight that is larger than a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_of: Option<Part>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ShardRange {
    pub shard: usize,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub weight: String,
    /// Where the part starts in the weight, in bytes.
    pub offset: u64,
}

impl Manifest {
    /// Its own shards, and those of its tables.
    pub fn all_shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().chain(self.tables.values().flat_map(|table| &table.shards))
    }

    /// The bytes of all those.
    pub fn shard_bytes(&self) -> u64 {
        super::total(self.all_shards().map(|shard| shard.bytes))
    }

    /// The bytes of each weight, which is all its parts together.
    pub fn weight_sizes(&self) -> BTreeMap<&str, u64> {
        let mut sizes: BTreeMap<&str, u64> =
            self.blanks.iter().map(|(name, &bytes)| (name.as_str(), bytes)).collect();
        for (name, tensor) in &self.tensors {
            let size = sizes.entry(tensor.weight(name)).or_default();
            *size = size.saturating_add(tensor.data.bytes);
        }
        sizes
    }
}

impl PackedTensor {
    /// The weight that the tensor of this name is, or is a part of.
    pub fn weight<'a>(&'a self, name: &'a str) -> &'a str {
        self.part_of.as_ref().map_or(name, |part| &part.weight)
    }
}

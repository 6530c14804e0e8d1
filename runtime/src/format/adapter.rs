//! An adapter is a LoRA that is chosen when painting. Each stage that it changes has a list of updates for it.

use serde::{Deserialize, Serialize};

use super::Shard;

/// Where the index says that a stage's list is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterFile {
    pub file: String,
    pub sha256: String,
    /// The size of its shards together.
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterUpdates {
    /// The WGSL of every update. It binds the weight, and then the update's bytes.
    pub shader: String,
    /// They lie beside the stage's manifest. End to end, they have every update's bytes.
    pub shards: Vec<Shard>,
    pub updates: Vec<AdapterUpdate>,
}

/// One dispatch that adds to a weight, once that has been uploaded. The first word of its bytes is replaced with the
/// adapter's weight in the request, as an f32.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterUpdate {
    pub weight: String,
    pub weight_bytes: u64,
    pub offset: u64,
    pub bytes: u64,
    pub workgroups: [u32; 3],
}

//! `trellis-webgpu-pack`: a manifest of tensors, and hashed shards beside it.
//!
//! With none of its shards, a manifest is a listing.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Component, Path};

use diffc_runtime::internal::{PackedTensor, RAW_ENCODING};
use safetensors::Dtype;
use serde::Deserialize;

use super::Config;
use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable, byte_size};
use super::listing::Page;
use super::reading::{InputFile, note_input};
use crate::error::{Failure, Result};

pub(crate) const SCHEMA: &str = "trellis-webgpu-pack";
pub(crate) const VERSION: u32 = 1;
pub(crate) const MANIFEST_FILE: &str = "manifest.json";
/// The manifest's own fields, which a checkpoint keeps as metadata.
pub(crate) const STAGE_KEY: &str = "stage";
pub(crate) const REVISION_KEY: &str = "upstreamRevision";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    stage: Option<String>,
    upstream_revision: Option<String>,
    shards: Vec<ListedShard>,
    tensors: BTreeMap<String, PackedTensor>,
}

#[derive(Deserialize)]
struct ListedShard {
    file: String,
    bytes: u64,
    sha256: String,
}

struct Shard {
    listed: ListedShard,
    file: InputFile,
    /// Hashing waits until a value is read, so that `inspect` is quick.
    is_checked: Cell<bool>,
}

/// Whether a folder holds such a pack.
pub(crate) fn is_at(folder: &Path) -> bool {
    shards_at(folder).is_some()
}

/// The shards that a folder's manifest lists, if it is such a pack's.
pub(crate) fn shards_at(folder: &Path) -> Option<Vec<String>> {
    let manifest = Config::read(&folder.join(MANIFEST_FILE)).ok()?;
    if manifest.peek("schema", String::new()).ok()? != SCHEMA {
        return None;
    }
    let shards: Vec<ListedShard> = manifest.peek("shards", Vec::new()).unwrap_or_default();
    Some(shards.into_iter().map(|shard| shard.file).collect())
}

/// `json` is the page's object. Shards are not looked for unless values are needed.
pub(super) fn open(page: &Page<'_>, json: &str, needs_values: bool) -> Result<Checkpoint> {
    let refuse = |problem: String| Failure::model(format!("{:?}: {problem}", page.path));
    let mut header = Config::parse(page.path, json)?;
    header.require("schema", &[SCHEMA.into()])?;
    header.require("version", &[VERSION.into()])?;
    // Another encoding may have other fields, so it is named before they are missed.
    let listed: BTreeMap<String, serde_json::Value> = header.take("tensors", BTreeMap::new())?;
    if let Some((name, tensor)) =
        listed.iter().find(|(_, tensor)| tensor.get("encoding").is_some_and(|own| own != RAW_ENCODING))
    {
        return Err(refuse(format!(
            "tensor {name:?} has the unknown encoding {}; diffc reads only \"{RAW_ENCODING}\"",
            tensor["encoding"]
        )));
    }
    let manifest: Manifest = page.parse_json(json)?;

    let mut tensors = BTreeMap::new();
    for (name, tensor) in manifest.tensors {
        let stored = locate(&tensor, &manifest.shards)
            .map_err(|problem| refuse(format!("tensor {name:?} {problem}")))?;
        tensors.insert(name, Entry { shape: tensor.shape, stored: Some(stored) });
    }
    let stays_inside = |file: &str| {
        Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) && !file.contains('\\')
    };
    if let Some(shard) = manifest.shards.iter().find(|shard| !stays_inside(&shard.file)) {
        return Err(refuse(format!("the shard {:?} is outside the manifest's folder", shard.file)));
    }

    for shard in &manifest.shards {
        note_input(&page.path.with_file_name(&shard.file));
    }

    let mut checkpoint = Checkpoint::new(page.path, tensors, None);
    let fields = [(STAGE_KEY, manifest.stage), (REVISION_KEY, manifest.upstream_revision)];
    checkpoint.metadata = fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
    let is_present = |shard: &ListedShard| page.path.with_file_name(&shard.file).exists();
    match manifest.shards.first() {
        _ if !needs_values => {}
        Some(first) if !manifest.shards.iter().any(is_present) => {
            checkpoint.absent =
                Some(format!("its shards, from {:?} on, are missing from its folder", first.file));
        }
        _ => {
            let shards = manifest
                .shards
                .into_iter()
                .map(|shard| open_shard(page.path, shard))
                .collect::<Result<Vec<_>>>()?;
            checkpoint.store = Some(Box::new(shards));
        }
    }
    Ok(checkpoint)
}

fn locate(tensor: &PackedTensor, shards: &[ListedShard]) -> Result<Stored, String> {
    let dtype: Dtype = serde_json::from_value(tensor.dtype.to_uppercase().into())
        .map_err(|_| format!("has the unknown dtype {:?}", tensor.dtype))?;
    let (data, end) = (tensor.data, tensor.data.offset.saturating_add(tensor.data.bytes));
    if byte_size(&tensor.shape, dtype).map(|bytes| bytes as u64) != Some(data.bytes) {
        return Err(format!("has {} bytes, which is not {} {:?}", data.bytes, tensor.dtype, tensor.shape));
    }
    if data.bytes > 0 && shards.get(data.shard).is_none_or(|shard| end > shard.bytes) {
        return Err("lies outside its shard".into());
    }
    Ok(Stored { dtype, part: data.shard, bytes: data.offset as usize..end as usize })
}

fn open_shard(manifest: &Path, listed: ListedShard) -> Result<Shard> {
    let path = manifest.with_file_name(&listed.file);
    let refuse = |problem: &str| Failure::weights(format!("the shard {path:?} {problem}; download it again"));
    if !path.exists() {
        return Err(refuse("is missing"));
    }
    let file = InputFile::open(&path)?;
    if file.len() as u64 != listed.bytes {
        return Err(refuse(&format!("has {} bytes instead of {}", file.len(), listed.bytes)));
    }
    Ok(Shard { listed, file, is_checked: Cell::new(false) })
}

impl Store for Vec<Shard> {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        let Some(shard) = self.get(tensor.part).filter(|_| !tensor.bytes.is_empty()) else {
            return Ok(Vec::new());
        };
        if !shard.is_checked.get() {
            if !shard.file.digest()?.eq_ignore_ascii_case(&shard.listed.sha256) {
                return Err(Unreadable::Tensor(format!(
                    "is in the shard {:?}, which does not match its SHA-256; download it again",
                    shard.listed.file
                )));
            }
            shard.is_checked.set(true);
        }
        Ok(shard.file.read(tensor.bytes.clone())?)
    }

    fn files(&self) -> Vec<&InputFile> {
        self.iter().map(|shard| &shard.file).collect()
    }
}

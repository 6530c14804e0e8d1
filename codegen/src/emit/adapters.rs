//! Writes each of a stage's adapters as a list of updates, and shards of its own.

use std::collections::BTreeMap;

use diffc_ir::DType;
use diffc_runtime::internal::{AdapterFile, AdapterUpdate, AdapterUpdates, Shard, hex, text_sha256};
use sha2::{Digest, Sha256};

use super::encoding::Layout;
use super::pack::Pack;
use super::to_json_text;
use crate::adapters::{self, Adapting, Update};
use crate::{Folder, Result};

/// Files are named by their hashes, since an adapter's name is a user's text.
pub(super) fn write(
    folder: &dyn Folder,
    stage: &str,
    adapting: &Adapting<'_>,
    pack: &Pack,
    shard_bytes: u64,
) -> Result<BTreeMap<String, AdapterFile>> {
    let mut files = BTreeMap::new();
    for name in adapting.adapters.keys() {
        let mut bytes = Vec::new();
        let mut updates = Vec::new();
        for entry in pack.entries() {
            if entry.layout == Layout::Dense || !matches!(entry.ty.dtype, DType::F32 | DType::F16) {
                continue;
            }
            for factors in adapting.changes(name, &entry.weight)? {
                let Some(update) = Update::new(&factors, entry.ty.dtype, adapting.dtype) else { continue };
                updates.push(AdapterUpdate {
                    weight: entry.name.clone(),
                    weight_bytes: entry.bytes(),
                    offset: bytes.len() as u64,
                    bytes: update.bytes.len() as u64,
                    workgroups: update.workgroups,
                });
                bytes.extend(update.bytes);
            }
        }

        let mut shards = Vec::new();
        for part in bytes.chunks(shard_bytes as usize) {
            let sha256 = hex(&Sha256::digest(part));
            let file = format!("adapter-{sha256}.bin");
            folder.write_file(&format!("{stage}/{file}"), part)?;
            shards.push(Shard { file: Some(file), bytes: part.len() as u64, sha256: Some(sha256) });
        }
        let text = to_json_text(&AdapterUpdates { shader: adapters::shader(), shards, updates })?;
        let sha256 = text_sha256(text.as_bytes());
        let file = format!("{stage}/adapter-{sha256}.json");
        folder.write_file(&file, text.as_bytes())?;
        files.insert(name.clone(), AdapterFile { file, sha256, bytes: bytes.len() as u64 });
    }
    Ok(files)
}

//! Lets the cache's artifacts share their packs. A model's weights are the same at every size, and they are nearly
//! all of an artifact's bytes and most of its compile's time.
//!
//! Beside each pack lies a key, which is a hash of all that its bytes come from. A new artifact gives the shards
//! under an equal key second names, which are called hard links. So each artifact is whole by itself, and any of
//! them can be deleted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Manifest, Shard, hex, text_sha256};
use sha2::{Digest, Sha256};

use crate::source::trellis::MANIFEST_FILE;

pub(super) const KEY_FILE: &str = "pack.key";

pub(crate) struct SharedPacks {
    /// The artifacts to take from.
    pub(crate) artifacts: Vec<PathBuf>,
    /// A hash of the source's values, and of the compiler.
    pub(crate) values: String,
}

impl SharedPacks {
    pub(super) fn key(&self, layout: &str) -> String {
        text_sha256(format!("{} {layout}", self.values).as_bytes())
    }

    /// Links the shards of a stage's pack with this key into a folder, and gives their manifest. Where that fails,
    /// as on a file system without links, the folder is as it was.
    pub(super) fn link(&self, stage: &str, key: &str, into: &Path) -> Option<Manifest> {
        for artifact in &self.artifacts {
            let from = artifact.join(stage);
            let has_key = fs::read_to_string(from.join(KEY_FILE)).is_ok_and(|own| own == key);
            let is_whole = has_key && super::written::first_damaged(artifact).is_none();
            let Some(manifest) = is_whole.then(|| read_manifest(&from)).flatten() else { continue };
            if manifest.all_shards().all(|shard| link_shard(shard, &from, into).is_ok()) {
                return Some(manifest);
            }
            for file in manifest.all_shards().filter_map(|shard| shard.file.as_ref()) {
                let _ = fs::remove_file(into.join(file));
            }
        }
        None
    }
}

fn read_manifest(folder: &Path) -> Option<Manifest> {
    let manifest: Manifest = serde_json::from_slice(&fs::read(folder.join(MANIFEST_FILE)).ok()?).ok()?;
    let is_plain = |file: &String| Path::new(file).file_name().is_some_and(|name| name == file.as_str());
    let are_plain = manifest.all_shards().all(|shard| shard.file.as_ref().is_some_and(is_plain));
    are_plain.then_some(manifest)
}

/// A damaged entry is mended by compiling it again, so a damaged shard must not be handed on.
fn link_shard(shard: &Shard, from: &Path, into: &Path) -> io::Result<()> {
    let name = shard.file.as_deref().unwrap_or_default();
    fs::hard_link(from.join(name), into.join(name))?;
    let mut file = File::open(into.join(name))?;
    let mut hasher = Sha256::new();
    let mut chunk = vec![0; 1 << 20];
    loop {
        match file.read(&mut chunk)? {
            0 => break,
            length => hasher.update(&chunk[..length]),
        }
    }
    if Some(hex(&hasher.finalize())) == shard.sha256 {
        Ok(())
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

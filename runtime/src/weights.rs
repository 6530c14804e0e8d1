//! Streams a stage's shards to the device, and checks their sizes and hashes.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;

use sha2::{Digest, Sha256};

use crate::artifact::Artifact;
use crate::format::{self, Manifest, RAW_ENCODING, ShardRange, Stage, hex};
use crate::gpu::Gpu;
use crate::progress::Observer;
use crate::{Error, Progress};

/// How much of a shard is in host memory at once.
pub(crate) const CHUNK_BYTES: u64 = 4 << 20;

/// A buffer for each weight, by name.
pub(crate) type Weights = HashMap<String, wgpu::Buffer>;

/// A range of a shard, and the place in a weight that it fills.
pub(crate) struct Piece<'a> {
    pub(crate) source: ShardRange,
    pub(crate) weight: &'a str,
    pub(crate) offset: u64,
}

/// Uploads those of a stage's weights that are `wanted`, from the shards that hold any of them. They are returned
/// only if each of those matches its hash.
pub(crate) fn load(
    gpu: &Gpu,
    artifact: &Artifact,
    stage: &Stage,
    manifest: &Manifest,
    wanted: &BTreeSet<&str>,
    observer: &mut Observer<'_>,
) -> Result<Weights, Error> {
    let mut by_shard = pieces(manifest).map_err(|problem| Error::damaged(&stage.pack, problem))?;
    by_shard.iter_mut().for_each(|pieces| pieces.retain(|piece| wanted.contains(piece.weight)));
    let mut shards = Vec::new();
    for (shard, pieces) in manifest.shards.iter().zip(&by_shard) {
        let (Some(file), Some(sha256)) = (&shard.file, &shard.sha256) else { return Err(Error::NoWeights) };
        if pieces.is_empty() {
            continue;
        }
        let name = stage.beside_pack(file);
        if let Some(actual) = artifact.files.size(&name)?.filter(|&actual| actual != shard.bytes) {
            let problem = format!("has {actual} bytes instead of {}", shard.bytes);
            return Err(Error::damaged(artifact.files.path(&name), problem));
        }
        shards.push((name, shard.bytes, sha256, pieces));
    }

    let mut sizes = manifest.weight_sizes();
    sizes.retain(|name, _| wanted.contains(name));
    let buffer =
        |(name, bytes): (&str, u64)| (name.to_owned(), gpu.buffer(name, bytes, wgpu::BufferUsages::STORAGE));
    let weights: Weights = sizes.into_iter().map(buffer).collect();
    gpu.check()?;

    let mut done = 0;
    let total = format::total(shards.iter().map(|shard| shard.1));
    let mut chunk = Vec::new();
    for (name, bytes, sha256, pieces) in shards {
        let path = artifact.files.path(&name);
        let mut file = artifact.files.open(&name)?;
        let mut hasher = Sha256::new();
        for start in (0..bytes).step_by(CHUNK_BYTES as usize) {
            observer.report(Progress::Loading { done, total })?;
            chunk.resize(CHUNK_BYTES.min(bytes - start) as usize, 0);
            file.read_exact(&mut chunk).map_err(|error| Error::unreadable(&path, error))?;
            hasher.update(&chunk);
            for piece in pieces {
                let first = piece.source.offset.max(start);
                let end = (piece.source.offset + piece.source.bytes).min(start + chunk.len() as u64);
                if first < end {
                    let data = &chunk[(first - start) as usize..(end - start) as usize];
                    let offset = piece.offset.saturating_add(first - piece.source.offset);
                    gpu.write(&weights[piece.weight], offset, data);
                }
            }
            // Waiting frees wgpu's staging copy of the chunk.
            gpu.finish()?;
            done += chunk.len() as u64;
        }
        if hex(&hasher.finalize()) != *sha256 {
            return Err(Error::damaged(path, "does not match its SHA-256"));
        }
    }
    observer.report(Progress::Loading { done, total })?;
    Ok(weights)
}

/// The pieces of each shard, checked to lie inside it.
pub(crate) fn pieces(manifest: &Manifest) -> Result<Vec<Vec<Piece<'_>>>, String> {
    let mut by_shard: Vec<Vec<Piece<'_>>> = manifest.shards.iter().map(|_| Vec::new()).collect();
    for (name, tensor) in &manifest.tensors {
        let source = tensor.data;
        if tensor.encoding != RAW_ENCODING {
            return Err(format!("gives {name:?} the unknown encoding {:?}", tensor.encoding));
        }
        if manifest
            .shards
            .get(source.shard)
            .is_none_or(|shard| source.offset.saturating_add(source.bytes) > shard.bytes)
        {
            return Err(format!("places {name:?} outside its shard"));
        }
        let (weight, offset) = (tensor.weight(name), tensor.part_of.as_ref().map_or(0, |part| part.offset));
        by_shard[source.shard].push(Piece { source, weight, offset });
    }
    Ok(by_shard)
}

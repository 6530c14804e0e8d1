//! Writes a checkpoint in another format, a tensor at a time, with its names, types and bytes unchanged.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use diffc_codegen::shards::{ShardWriter, append};
use diffc_codegen::{Folder, to_json_text};
use diffc_runtime::internal::{MAX_SHARD_BYTES, PackedTensor, RAW_ENCODING, ShardRange};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::error::{Failure, IoContext, Result};
use crate::files::Staging;
use crate::source::Checkpoint;
use crate::source::trellis::{self, MANIFEST_FILE, REVISION_KEY, STAGE_KEY};

/// Neither format has a type for a GGUF's blocks.
fn refuse_blocks(checkpoint: &Checkpoint) -> Result<()> {
    let Some((name, format)) =
        checkpoint.names().find_map(|name| Some((name, checkpoint.block_format(name)?)))
    else {
        return Ok(());
    };
    let path = &checkpoint.path;
    let message = format!(
        "{name:?} of {path:?} is in blocks of {format}, which only a GGUF can hold; compile the file as it is"
    );
    Err(Failure::options(message).with_tensor(name))
}

/// Tensors go in the order of their names, which is the order of the published packs.
pub(crate) fn to_trellis_pack(checkpoint: &Checkpoint, folder: Staging) -> Result<()> {
    refuse_blocks(checkpoint)?;
    let mut shards = Vec::new();
    let mut ranges = Vec::new();
    let mut tensors = BTreeMap::new();
    for (name, shape, dtype, bytes) in checkpoint.stored() {
        let mut data = ShardRange { shard: 0, offset: 0, bytes: 0 };
        if bytes > 0 {
            data = append(&mut shards, bytes, MAX_SHARD_BYTES);
            ranges.push(data);
        }
        let dtype = dtype.to_string().to_lowercase();
        let tensor =
            PackedTensor { shape: shape.to_vec(), encoding: RAW_ENCODING.into(), dtype, data, part_of: None };
        tensors.insert(name, tensor);
    }

    let mut writer = ShardWriter::new(folder.path().into(), &mut shards, ranges);
    for name in tensors.keys() {
        checkpoint.with_bytes(name, |bytes| writer.write(bytes))??;
    }

    let stem = checkpoint.path.file_stem().unwrap_or_default().to_string_lossy();
    let stage = match checkpoint.metadata.get(STAGE_KEY) {
        Some(stage) => stage.as_str(),
        None => &*stem,
    };
    let mut manifest = json!({ "schema": trellis::SCHEMA, "version": trellis::VERSION, STAGE_KEY: stage });
    if let Some(revision) = checkpoint.metadata.get(REVISION_KEY) {
        manifest[REVISION_KEY] = revision.as_str().into();
    }
    manifest["shards"] = json!(shards);
    manifest["tensors"] = json!(tensors);
    folder.write(MANIFEST_FILE, to_json_text(&manifest)?)?;
    folder.publish()
}

pub(crate) fn to_safetensors(checkpoint: &Checkpoint, file: &mut dyn Write, path: &Path) -> Result<()> {
    refuse_blocks(checkpoint)?;
    // Putting the wider types first keeps every tensor aligned.
    let mut tensors: Vec<_> = checkpoint.stored().collect();
    tensors.sort_by_key(|&(_, _, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
    file.write_all(&safetensors_header(&checkpoint.metadata, tensors.iter().copied())).writing(path)?;
    for (name, ..) in tensors {
        checkpoint.with_bytes(name, |bytes| file.write_all(bytes))?.writing(path)?;
    }
    Ok(())
}

/// The header of a safetensors file whose tensors have these names, shapes, types and sizes, in this order.
/// diffc writes the format itself, since the `safetensors` crate's writer cannot report a tensor that
/// fails to read.
pub(crate) fn safetensors_header<'a>(
    metadata: &BTreeMap<String, String>,
    tensors: impl Iterator<Item = (&'a str, &'a [usize], Dtype, u64)>,
) -> Vec<u8> {
    let mut header = Map::new();
    if !metadata.is_empty() {
        header.insert("__metadata__".into(), json!(metadata));
    }
    let mut end = 0;
    for (name, shape, dtype, bytes) in tensors {
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes] });
        header.insert(name.into(), entry);
        end += bytes;
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let length = (header.len() as u64).to_le_bytes();
    [&length[..], &header].concat()
}

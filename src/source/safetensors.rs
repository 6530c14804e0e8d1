//! The safetensors format: a little-endian length, a JSON header of that length, then the data.

use std::ops::Range;
use std::path::Path;

use safetensors::tensor::Metadata;

use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable};
use super::limits::{MAX_HEADER_BYTES, MAX_TENSORS, too_large, too_many_tensors};
use super::reading::InputFile;
use crate::error::{Failure, Result};

const LENGTH_BYTES: usize = 8;

/// Whether a file starts as safetensors does. No text has a length's zero byte, or its 0xff.
pub(super) fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, _, _, _, 0, b'{', ..]) && bytes.get(9) != Some(&0)
        || bytes.get(LENGTH_BYTES..).is_some_and(|rest| rest.starts_with(b"{\""))
            && bytes[4..LENGTH_BYTES].iter().any(|byte| [0, 0xff].contains(byte))
}

/// The header's length and its contents. The library's own errors give no sizes, so its checks are made
/// here one at a time.
fn read_header(path: &Path, file: &InputFile) -> Result<(usize, Metadata)> {
    let damaged = |problem: String| {
        Failure::model(format!(
            "{path:?} cannot be read as a safetensors file: {problem}. Download or save it again"
        ))
    };
    let start = file.read(0..file.len().min(2 * LENGTH_BYTES))?;
    let Some(&length) = start.first_chunk().filter(|_| is_start(&start)) else {
        return Err(damaged("it does not start as one".into()));
    };
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(damaged(format!(
            "its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let cut = |least: &str, expected: usize| {
        let actual = file.len();
        damaged(format!(
            "it has {actual} bytes, where its header describes {least}{expected}, so it is truncated"
        ))
    };
    let header_end = LENGTH_BYTES + length as usize;
    if header_end > file.len() {
        return Err(cut("at least ", header_end));
    }

    let text = file.read(LENGTH_BYTES..header_end)?;
    if String::from_utf8_lossy(&text).matches("\"data_offsets\"").count() > MAX_TENSORS {
        return Err(too_large(path, &too_many_tensors()).with_limit(MAX_TENSORS as u64));
    }
    let header: Metadata = serde_json::from_slice(&text).map_err(|error| match error.to_string() {
        problem if problem.contains("invalid offset") => {
            damaged(format!("its tensors overlap or leave a gap ({problem})"))
        }
        problem => damaged(format!("its header is malformed ({problem})")),
    })?;
    let expected = header_end.saturating_add(header.data_len());
    if expected > file.len() {
        return Err(cut("", expected));
    }
    if expected < file.len() {
        return Err(damaged(format!(
            "it has {} bytes, but its header describes only {expected}",
            file.len()
        )));
    }
    Ok((text.len(), header))
}

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let file = InputFile::open(path)?;
    let (header_bytes, header) = read_header(path, &file)?;

    let data = LENGTH_BYTES + header_bytes;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let stored = Stored { dtype: info.dtype, part: 0, bytes: data + start..data + end };
        (name, Entry { shape: info.shape.clone(), stored: Some(stored) })
    });
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Checkpoint { metadata, ..Checkpoint::new(path, tensors.collect(), Some(Box::new(file))) })
}

impl Store for InputFile {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        Ok(self.read(tensor.bytes.clone())?)
    }

    fn read_part(&self, tensor: &Stored, part: Range<usize>) -> Result<Vec<u8>, Unreadable> {
        Ok(self.read(tensor.bytes.start + part.start..tensor.bytes.start + part.end)?)
    }

    fn files(&self) -> Vec<&InputFile> {
        vec![self]
    }
}

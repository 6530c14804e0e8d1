//! The safetensors format: a little-endian length, a JSON header of that length, then the data.

use std::borrow::Cow;
use std::path::Path;

use safetensors::tensor::Metadata;

use super::checkpoint::{Checkpoint, Entry, Store, Stored};
use super::limits::{MAX_HEADER_BYTES, MAX_TENSORS, too_many_tensors};
use super::mapped::Mapped;
use crate::error::{Error, Result};

const LENGTH_BYTES: usize = 8;

/// Whether a file starts as safetensors does. No text has a length's zero byte, or its 0xff.
pub(super) fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, _, _, _, 0, b'{', ..]) && bytes.get(9) != Some(&0)
        || bytes.get(LENGTH_BYTES..).is_some_and(|rest| rest.starts_with(b"{\""))
            && bytes[4..LENGTH_BYTES].iter().any(|byte| [0, 0xff].contains(byte))
}

/// The library's own errors give no sizes, so its checks are made here one at a time.
fn read_header(file: &[u8]) -> Result<(usize, Metadata), String> {
    let (length, rest) =
        file.split_first_chunk().filter(|_| is_start(file)).ok_or("it does not start as one")?;
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        return Err(format!("its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}"));
    }
    let cut = |least: &str, expected: usize| {
        format!(
            "it has {} bytes, where its header describes {least}{}, so it is truncated",
            file.len(),
            expected.saturating_add(LENGTH_BYTES)
        )
    };
    let text = rest.get(..length as usize).ok_or_else(|| cut("at least ", length as usize))?;
    if String::from_utf8_lossy(text).matches("\"data_offsets\"").count() > MAX_TENSORS {
        return Err(too_many_tensors());
    }
    let header: Metadata = serde_json::from_slice(text).map_err(|error| match error.to_string() {
        problem if problem.contains("invalid offset") => {
            format!("its tensors overlap or leave a gap ({problem})")
        }
        problem => format!("its header is malformed ({problem})"),
    })?;
    match text.len().saturating_add(header.data_len()) {
        expected if expected > rest.len() => Err(cut("", expected)),
        expected if expected < rest.len() => Err(format!(
            "it has {} bytes, but its header describes only {}",
            file.len(),
            LENGTH_BYTES + expected
        )),
        _ => Ok((text.len(), header)),
    }
}

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let file = Mapped::open(path)?;
    let (header_bytes, header) = read_header(file.bytes()).map_err(|problem| {
        Error::Model(format!(
            "{path:?} cannot be read as a safetensors file: {problem}. Download or save it again"
        ))
    })?;

    let data = LENGTH_BYTES + header_bytes;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let stored = Stored { dtype: info.dtype, part: 0, bytes: data + start..data + end };
        (name, Entry { shape: info.shape.clone(), stored: Some(stored) })
    });
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Checkpoint { metadata, ..Checkpoint::new(path, tensors.collect(), Some(Box::new(file))) })
}

impl Store for Mapped {
    fn read(&self, tensor: &Stored) -> Result<Cow<'_, [u8]>, String> {
        Ok(Cow::Borrowed(&self.bytes()[tensor.bytes.clone()]))
    }

    fn release(&self, tensor: &Stored) {
        self.release(tensor.bytes.clone());
    }

    fn files(&self) -> Vec<&Mapped> {
        vec![self]
    }
}

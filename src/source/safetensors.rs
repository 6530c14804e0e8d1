//! The safetensors format: a little-endian length, a JSON header of that length, then the data.

use std::borrow::Cow;
use std::path::Path;

use safetensors::{SafeTensorError, SafeTensors};

use super::checkpoint::{Checkpoint, Entry, Store, Stored};
use super::mapped::Mapped;
use crate::error::{Error, Result};

const LENGTH_BYTES: usize = 8;

/// Whether a file starts as safetensors does. No text has the length's zero top byte.
pub(super) fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, _, _, _, 0, b'{', ..])
}

/// What a file that is not safetensors seems to be, from its first bytes.
pub(super) fn diagnose(start: &[u8]) -> &'static str {
    match start {
        [] => "is empty; download it again",
        [0x80, 2..=5, ..] => "is a pickled PyTorch file; save it as safetensors",
        _ if start.starts_with(b"version h") => "is a Git LFS pointer; fetch the file with `git lfs pull`",
        _ => "is not in a form that diffc knows",
    }
}

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let file = Mapped::open(path)?;
    if !is_start(file.bytes()) {
        return Err(Error::Model(format!(
            "{path:?} {}. Expected a safetensors file",
            diagnose(file.bytes())
        )));
    }
    let (header_bytes, header) = SafeTensors::read_metadata(file.bytes()).map_err(|error| {
        let problem = match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                format!(
                    "its {} bytes are not what its header describes, so it may be truncated",
                    file.bytes().len()
                )
            }
            other => other.to_string(),
        };
        Error::Model(format!("{path:?} is a damaged safetensors file: {problem}. Download or save it again"))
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

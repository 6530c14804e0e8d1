//! The safetensors format: a little-endian length, a JSON header of that length, then the data.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors};

use super::checkpoint::{Checkpoint, Entry};
use crate::error::{Error, IoContext, Result};

const LENGTH_BYTES: usize = 8;

/// Whether a file starts as safetensors does. No text has the length's zero top byte.
pub(super) fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, _, _, _, 0, b'{', ..])
}

/// What a file that is not safetensors seems to be, from its first bytes.
pub(super) fn diagnose(start: &[u8]) -> &'static str {
    match start {
        [] => "is empty; download it again",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => "is a pickled PyTorch file; save it as safetensors",
        _ if start.starts_with(b"version h") => "is a Git LFS pointer; fetch the file with `git lfs pull`",
        _ => "is not in a form that diffc knows",
    }
}

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let file = File::open(path).reading(path)?;
    if !file.metadata().reading(path)?.is_file() {
        return Err(Error::Model(format!("{path:?} is not a file; expected a safetensors file")));
    }
    // SAFETY: the map is only read. As with any mapped file, another program must not change or
    // shorten it meanwhile; `docs/models.md` says so.
    let file = unsafe { Mmap::map(&file) }.reading(path)?;
    if !is_start(&file) {
        return Err(Error::Model(format!("{path:?} {}. Expected a safetensors file", diagnose(&file))));
    }
    let (header_bytes, header) = SafeTensors::read_metadata(&file).map_err(|error| {
        let problem = match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                format!("its {} bytes are not what its header describes, so it may be truncated", file.len())
            }
            other => other.to_string(),
        };
        Error::Model(format!("{path:?} is a damaged safetensors file: {problem}. Download or save it again"))
    })?;

    let data = LENGTH_BYTES + header_bytes;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        (name, Entry { shape: info.shape.clone(), dtype: info.dtype, bytes: data + start..data + end })
    });
    Ok(Checkpoint { path: path.into(), tensors: tensors.collect(), file })
}

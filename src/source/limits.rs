//! How much a file may hold. Each is far above what models have, and `docs/limits.md` lists them.

use std::path::Path;

use super::Checkpoint;
use crate::{Error, Result};

pub(super) const MAX_TEXT_BYTES: u64 = 256 << 20;
pub(super) const MAX_HEADER_BYTES: u64 = 64 << 20;
pub(super) const MAX_TENSORS: usize = 100_000;
pub(super) const MAX_RANK: usize = 16;
pub(super) const MAX_NAME_BYTES: usize = 1024;
/// Of one tensor, once it is unpacked.
const MAX_TENSOR_BYTES: usize = u32::MAX as usize;

pub(super) fn too_many_tensors() -> String {
    format!("it has more than the limit of {MAX_TENSORS} tensors")
}

pub(super) fn too_large(path: &Path, problem: &str) -> Error {
    Error::Model(format!("{path:?} is too large to be a model: {problem}"))
}

/// The error for a file that a reader of some `form` gave up on. Getting the file again cannot help where
/// it is past a limit, which every such `problem` calls "the limit".
pub(super) fn unreadable(path: &Path, form: &str, problem: &str) -> Error {
    if problem.contains("more than the limit") {
        return too_large(path, problem);
    }
    Error::Model(format!("{path:?} cannot be read as {form}: {problem}. Download or save it again"))
}

impl Checkpoint {
    pub(super) fn within_limits(self) -> Result<Self> {
        let problem = self.tensors.iter().find_map(|(name, entry)| {
            match entry.stored.as_ref().map_or(0, |stored| stored.bytes.len()) {
                _ if self.tensors.len() > MAX_TENSORS => Some(too_many_tensors()),
                _ if name.len() > MAX_NAME_BYTES => {
                    Some(format!("a name has {} bytes, and the limit is {MAX_NAME_BYTES}", name.len()))
                }
                _ if entry.shape.len() > MAX_RANK => {
                    Some(format!("{name:?} has {} axes, and the limit is {MAX_RANK}", entry.shape.len()))
                }
                bytes => (bytes > MAX_TENSOR_BYTES)
                    .then(|| format!("{name:?} has {bytes} bytes, and the limit is {MAX_TENSOR_BYTES}")),
            }
        });
        match problem {
            Some(problem) => Err(too_large(&self.path, &problem)),
            None => Ok(self),
        }
    }
}

//! How much a file may hold. Each is far above what models have, and `docs/limits.md` lists them.

use std::path::Path;

use super::Checkpoint;
use crate::{Failure, Result};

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

pub(super) fn too_large(path: &Path, problem: &str) -> Failure {
    Failure::model(format!("{path:?} is too large to be a model: {problem}"))
}

/// The error for a file that a reader of some `form` gave up on. Getting the file again cannot help where
/// it is past a limit, which every such `problem` calls "the limit".
pub(super) fn unreadable(path: &Path, form: &str, problem: &str) -> Failure {
    if problem.contains("more than the limit") {
        return too_large(path, problem);
    }
    Failure::model(format!("{path:?} cannot be read as {form}: {problem}. Download or save it again"))
}

impl Checkpoint {
    pub(super) fn within_limits(self) -> Result<Self> {
        if self.tensors.len() > MAX_TENSORS {
            return Err(too_large(&self.path, &too_many_tensors()).with_limit(MAX_TENSORS as u64));
        }
        for (name, entry) in &self.tensors {
            let bytes = entry.stored.as_ref().map_or(0, |stored| stored.bytes.len());
            let (excess, limit) = if name.len() > MAX_NAME_BYTES {
                (format!("a name has {} bytes", name.len()), MAX_NAME_BYTES)
            } else if entry.shape.len() > MAX_RANK {
                (format!("{name:?} has {} axes", entry.shape.len()), MAX_RANK)
            } else if bytes > MAX_TENSOR_BYTES {
                (format!("{name:?} has {bytes} bytes"), MAX_TENSOR_BYTES)
            } else {
                continue;
            };
            let failure = too_large(&self.path, &format!("{excess}, and the limit is {limit}"));
            return Err(failure.with_tensor(name).with_limit(limit as u64));
        }
        Ok(self)
    }
}

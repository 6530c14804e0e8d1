//! How much a file may hold. Each is far above what models have, and `docs/limits.md` lists them.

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
            Some(problem) => {
                Err(Error::Model(format!("{:?} is too large to be a model: {problem}", self.path)))
            }
            None => Ok(self),
        }
    }
}

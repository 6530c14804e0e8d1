//! What can go wrong in the back end.

use std::io;
use std::path::{Path, PathBuf};

use diffc_ir::{DType, WeightError};
use diffc_passes::PassError;
use diffc_runtime::internal::Coefficients;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program could not be written as an artifact.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A stage does not fit the target, however it is split.
    #[error(
        "stage `{stage}` is too large for the {target} target at this size: {}",
        limit.explain(*needed, *allowed)
    )]
    TooLarge {
        /// The stage's name.
        stage: String,
        /// The target's name.
        target: &'static str,
        /// What there is too much of.
        limit: Limit,
        /// How much the stage needs, in the limit's unit.
        needed: u64,
        /// How much the target allows.
        allowed: u64,
    },
    /// A file that cannot be cut is larger than the caller allows.
    #[error(
        "the artifact cannot keep to {} MiB in a file, since {file} takes {needed} bytes; give the option \
         `shard_size` at least {}, or compile fewer or smaller sizes",
        allowed >> 20,
        needed.div_ceil(1 << 20)
    )]
    FileTooLarge {
        /// Its path in the artifact.
        file: String,
        /// Its bytes.
        needed: u64,
        /// The most bytes in a file.
        allowed: u64,
    },
    /// A weight has a value that its stored type cannot hold.
    #[error("weight {weight:?} overflows {dtype}; check its scale and cast")]
    Overflow {
        /// The weight's name in the pack.
        weight: String,
        /// The type that it is stored as.
        dtype: DType,
    },
    /// A weight could not be read.
    #[error(transparent)]
    Weight(#[from] WeightError),
    /// A file could not be written.
    #[error("cannot write {path:?}: {cause}")]
    Write {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// diffc broke one of its own rules.
    #[error("{0}")]
    Internal(String),
}

/// A limit of a target, with the part of the stage that is past it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The bytes of the named input or output, which must be one binding.
    PortBytes(String),
    /// The bytes of the earlier states that samplers keep, which must be one binding.
    HistoryBytes,
    /// The attention scores of the whole stage.
    AttentionScores,
    /// The turns of all loops in one thread of the named work.
    LoopTurns(String),
    /// One of WebGPU's limits.
    Device {
        /// The limit, as WebGPU spells it.
        name: &'static str,
        /// The node or kernel that is past it.
        work: String,
    },
}

impl Limit {
    fn explain(&self, needed: u64, allowed: u64) -> String {
        match self {
            Self::PortBytes(port) => {
                format!("`{port}` takes {needed} bytes, but one binding holds {allowed}")
            }
            Self::HistoryBytes => format!(
                "the {} samples that samplers keep take {needed} bytes, but one binding holds {allowed}",
                Coefficients::SLOTS
            ),
            Self::AttentionScores => format!("its attention has {needed} scores, and the limit is {allowed}"),
            Self::LoopTurns(work) => {
                format!("{work} would loop {needed} times in one thread, and some drivers stop at {allowed}")
            }
            Self::Device { name, work } => {
                format!("{work} needs a {name} of {needed}, but the limit is {allowed}")
            }
        }
    }
}

impl From<PassError> for Error {
    fn from(error: PassError) -> Self {
        match error {
            PassError::Weight(error) => Self::Weight(error),
            PassError::Broken { .. } => Self::Internal(error.to_string()),
        }
    }
}

/// Gives an I/O error its path.
pub(crate) trait IoContext<T> {
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Write { path: path.into(), cause })
    }
}

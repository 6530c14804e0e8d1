//! What can go wrong in loading and running an artifact.

use std::path::PathBuf;

/// Why a model could not be loaded or run. Each message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder holds no artifact.
    #[error(
        "{0:?} is not a diffc artifact: it has no artifact.json of diffc's. Make one with `diffc compile MODEL -o DIR`"
    )]
    NotAnArtifact(PathBuf),

    /// The artifact is from a later release.
    #[error("the artifact has format version {version}, which is newer than this runtime; upgrade diffc")]
    #[non_exhaustive]
    NewerFormat {
        /// The artifact's.
        version: u32,
    },

    /// A file of the artifact is missing, unreadable or not what the artifact says it is.
    #[error("the artifact is damaged: {file:?} {problem}. Copy or compile it again")]
    #[non_exhaustive]
    Damaged {
        /// The file at fault.
        file: PathBuf,
        /// What is wrong with it.
        problem: String,
    },

    /// The artifact has shaders and plans, but no shards.
    #[error("the artifact was compiled without weights; compile it again with --weights or --random-weights")]
    NoWeights,

    /// There is nothing to run on.
    #[error("{0}")]
    NoAdapter(String),

    /// The adapter lacks something that every variant of a stage needs.
    #[error("{0}")]
    Unsupported(String),

    /// The stage, inputs or settings asked for do not fit the artifact.
    #[error("{0}")]
    Request(String),

    /// A stage does not fit the device's memory, or the limit set on it.
    #[error("{problem}")]
    #[non_exhaustive]
    OutOfMemory {
        /// What did not fit, and how much it needs.
        problem: String,
    },

    /// The device was lost, or wgpu rejected a call.
    #[error("the device failed: {0}")]
    Device(String),

    /// A stage gave a NaN or an infinity.
    #[error(
        "stage `{stage}` gave a value that is not finite, so there is no result; check the weights and the inputs' range, or compile with --precision f32. \
         With DIFFC_FIND_FAULT=1, a run names the first operation that gives one"
    )]
    #[non_exhaustive]
    NotFinite {
        /// Its name.
        stage: String,
    },

    /// Under `DIFFC_FIND_FAULT`: the first operation that gave a NaN or an infinity.
    #[error("{0}")]
    Fault(String),

    /// The progress callback asked to stop.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    pub(crate) fn damaged(file: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::Damaged { file: file.into(), problem: problem.into() }
    }

    pub(crate) fn out_of_memory(problem: impl Into<String>) -> Self {
        Self::OutOfMemory { problem: problem.into() }
    }

    pub(crate) fn unreadable(file: impl Into<PathBuf>, cause: impl std::fmt::Display) -> Self {
        Self::damaged(file, format!("cannot be read ({cause})"))
    }
}

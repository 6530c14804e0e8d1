//! What can go wrong in a compile.

use std::io;
use std::path::{Path, PathBuf};

use diffc_ir::{TypeError, WeightError};
use diffc_passes::PassError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be compiled. Each message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder could not be read or written.
    #[error("cannot {action} {path:?}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: &'static str,
        /// What it was being done to.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The model could not be downloaded.
    #[error("{0}")]
    Download(String),
    /// The model is not there, is malformed, or uses something that diffc does not implement.
    #[error("{0}")]
    Model(String),
    /// The weights do not fit the model.
    #[error("{0}")]
    Weights(String),
    /// An option does not fit the model.
    #[error("{0}")]
    Options(String),
    /// The model does not fit the target's limits at this size.
    #[error("{0}")]
    TooLarge(String),
    /// The output's place is taken by something that diffc will not replace.
    #[error("{0}")]
    Output(String),
    /// The adapter or an artifact could not be used.
    #[error(transparent)]
    Runtime(#[from] diffc_runtime::Error),
    /// diffc broke one of its own rules.
    #[error("{0}. This is a fault in diffc; please report it, with the files from --dump-ir")]
    Internal(String),
}

/// Conversions from the internal crates' errors, which are not part of the stable API.
#[doc(hidden)]
impl From<PassError> for Error {
    fn from(error: PassError) -> Self {
        match error {
            PassError::Weight(error) => error.into(),
            PassError::Broken { .. } => Self::Internal(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<diffc_codegen::Error> for Error {
    fn from(error: diffc_codegen::Error) -> Self {
        use diffc_codegen::Error as Codegen;
        match error {
            Codegen::TooLarge { .. } => Self::TooLarge(format!("{error}. Use a smaller option `size`")),
            Codegen::Overflow { .. } => Self::Weights(error.to_string()),
            Codegen::Weight(error) => error.into(),
            Codegen::Write { path, cause } => Self::Io { action: "write", path, cause },
            Codegen::Internal(problem) => Self::Internal(problem),
        }
    }
}

#[doc(hidden)]
impl From<WeightError> for Error {
    fn from(error: WeightError) -> Self {
        Self::Weights(error.0)
    }
}

#[doc(hidden)]
impl From<TypeError> for Error {
    fn from(error: TypeError) -> Self {
        if error.is_too_large() {
            return Self::TooLarge(format!(
                "the model is too large for any target at this size: {error}, the limit for one activation. Use a smaller --size"
            ));
        }
        Self::Model(format!("the model cannot be built from its settings at this size: {error}"))
    }
}

/// Gives an I/O error its path.
pub(crate) trait IoContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action: "read", path: path.into(), cause })
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action: "write", path: path.into(), cause })
    }
}

/// The first few items, and how many more there are.
pub(crate) fn first_few(items: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 4;
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).collect::<Vec<_>>().join("; ");
    if more == 0 { shown } else { format!("{shown}; and {more} more") }
}

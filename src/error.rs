//! What can go wrong in a compile.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use diffc_ir::{MAX_ELEMENTS, TypeError, WeightError};
use diffc_passes::PassError;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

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
    #[error("{0}. This is a fault in diffc; please report it, with the files from the option `dump_ir`")]
    Internal(String),
}

/// An [`Error`], with what it is about in a form that an application can act on.
///
/// ```no_run
/// let options = diffc::Options::default();
/// if let Err(failure) = diffc::compile_with_details("model.safetensors", "site", &options) {
///     match &failure.tensor {
///         Some(tensor) => eprintln!("the download is damaged at {tensor}"),
///         None => eprintln!("{failure}"),
///     }
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The kind of fault, and its message.
    pub error: Error,
    /// The tensor at fault, as its file names it. Of several, this is the first.
    pub tensor: Option<String>,
    /// The setting at fault: a key of one of the model's configs, or an option such as `size`.
    pub setting: Option<String>,
    /// The part of the model or the stage that is at fault, such as `vae`.
    pub part: Option<String>,
    /// The limit that was passed, in the unit that the message gives.
    pub limit: Option<u64>,
}

impl Failure {
    pub(crate) fn download(message: impl Into<String>) -> Self {
        Error::Download(message.into()).into()
    }

    pub(crate) fn model(message: impl Into<String>) -> Self {
        Error::Model(message.into()).into()
    }

    pub(crate) fn weights(message: impl Into<String>) -> Self {
        Error::Weights(message.into()).into()
    }

    pub(crate) fn options(message: impl Into<String>) -> Self {
        Error::Options(message.into()).into()
    }

    pub(crate) fn output(message: impl Into<String>) -> Self {
        Error::Output(message.into()).into()
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Error::Internal(message.into()).into()
    }

    fn too_large(problem: &str, limit: u64) -> Self {
        let error = Error::TooLarge(format!("{problem}. Use a smaller option `size`"));
        Self::from(error).with_setting("size").with_limit(limit)
    }

    pub(crate) fn with_tensor(mut self, tensor: impl Into<String>) -> Self {
        self.tensor = Some(tensor.into());
        self
    }

    pub(crate) fn with_setting(mut self, setting: impl Into<String>) -> Self {
        self.setting = Some(setting.into());
        self
    }

    pub(crate) fn with_part(mut self, part: impl Into<String>) -> Self {
        self.part = Some(part.into());
        self
    }

    pub(crate) fn with_limit(mut self, limit: u64) -> Self {
        self.limit = Some(limit);
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, tensor: None, setting: None, part: None, limit: None }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

#[doc(hidden)]
impl From<diffc_runtime::Error> for Failure {
    fn from(error: diffc_runtime::Error) -> Self {
        Error::Runtime(error).into()
    }
}

#[doc(hidden)]
impl From<diffc_runtime::Failure> for Failure {
    fn from(failure: diffc_runtime::Failure) -> Self {
        let diffc_runtime::Failure { error, setting, stage, tensor, limit, .. } = failure;
        Self { error: Error::Runtime(error), tensor, setting, part: stage, limit }
    }
}

#[doc(hidden)]
impl From<diffc_codegen::Error> for Failure {
    fn from(error: diffc_codegen::Error) -> Self {
        use diffc_codegen::Error as Codegen;
        let message = error.to_string();
        match error {
            Codegen::TooLarge { stage, allowed, .. } => Self::too_large(&message, allowed).with_part(stage),
            Codegen::FileTooLarge { allowed, .. } => Self { limit: Some(allowed), ..Self::options(message) },
            Codegen::Overflow { weight, .. } => Self::weights(message).with_tensor(weight),
            Codegen::Weight(error) => error.into(),
            Codegen::Write { path, cause } => Error::Io { action: "write", path, cause }.into(),
            Codegen::Internal(_) => Self::internal(message),
        }
    }
}

#[doc(hidden)]
impl From<PassError> for Failure {
    fn from(error: PassError) -> Self {
        match error {
            PassError::Weight(error) => error.into(),
            PassError::Broken { .. } => Self::internal(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<WeightError> for Failure {
    fn from(WeightError { message, tensor }: WeightError) -> Self {
        Self { tensor, ..Self::weights(message) }
    }
}

#[doc(hidden)]
impl From<TypeError> for Failure {
    fn from(error: TypeError) -> Self {
        if !error.is_too_large() {
            return Self::model(format!("the model cannot be built from its settings at this size: {error}"));
        }
        let problem = format!(
            "the model is too large for any target at this size: {error}, the limit for one activation"
        );
        Self::too_large(&problem, MAX_ELEMENTS as u64)
    }
}

/// Gives an I/O error its path.
pub(crate) trait IoContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action: "read", path: path.into(), cause }.into())
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action: "write", path: path.into(), cause }.into())
    }
}

/// The first few items, and how many more there are.
pub(crate) fn first_few(items: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 4;
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).collect::<Vec<_>>().join("; ");
    if more == 0 { shown } else { format!("{shown}; and {more} more") }
}

//! What can go wrong in loading and running an artifact.

use std::fmt;
use std::path::PathBuf;

/// Why a model could not be loaded or run. Each message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder holds no artifact.
    #[error("{0:?} is not a diffc artifact: it has no artifact.json of diffc's. Compile a model to make one")]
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
    #[error(
        "the artifact was compiled without weights; compile it again with the option `weights` or the option `random_weights`"
    )]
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

    /// The device was lost, it did not run all its work, or wgpu rejected a call.
    #[error("the device failed: {0}")]
    Device(String),

    /// A stage gave a NaN or an infinity.
    #[error(
        "stage `{stage}` gave a value that is not finite, so there is no result; check the weights and the inputs' range, or compile with the option `precision` f32. \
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

/// An [`Error`], with the facts about it that an app can act on. A field is set only where it applies.
///
/// ```no_run
/// # use std::ops::ControlFlow;
/// # let mut model = diffc_runtime::Model::load("site")?;
/// let settings = diffc_runtime::Settings::default().prompt("a very long prompt");
/// if let Err(failure) = model.paint(&settings, |_| ControlFlow::Continue(()), None)
///     && let (Some("prompt"), Some(limit)) = (failure.setting.as_deref(), failure.limit)
/// {
///     println!("Please keep the prompt to {limit} tokens.");
/// }
/// # Ok::<(), diffc_runtime::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The kind of fault, and its message.
    pub error: Error,
    /// The setting to change or to give, by the name of its method in [`Settings`](crate::Settings).
    pub setting: Option<String>,
    /// The stage that could not be found, loaded or run.
    pub stage: Option<String>,
    /// The input or output of that stage that is at fault.
    pub tensor: Option<String>,
    /// The most that is allowed: tokens, steps, an id, bytes of memory, or the value of a device's limit.
    pub limit: Option<u64>,
    /// How much the call needed, in the same unit. For an image or a mask, it is the bytes that it must have.
    pub needed: Option<u64>,
}

impl Failure {
    /// The refusal of a request because of one setting.
    pub(crate) fn of_setting(setting: &str, problem: String) -> Self {
        Self { setting: Some(setting.into()), ..Error::Request(problem).into() }
    }

    /// Records the stage that the failure arose in. A cancel is the caller's doing, so it has no stage.
    pub(crate) fn in_stage(mut self, stage: &str) -> Self {
        if !matches!(self.error, Error::Cancelled) {
            self.stage = Some(stage.into());
        }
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
        let stage = match &error {
            Error::NotFinite { stage } => Some(stage.clone()),
            _ => None,
        };
        Self { error, setting: None, stage, tensor: None, limit: None, needed: None }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Error {
    pub(crate) fn damaged(file: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::Damaged { file: file.into(), problem: problem.into() }
    }

    pub(crate) fn out_of_memory(problem: impl Into<String>) -> Self {
        Self::OutOfMemory { problem: problem.into() }
    }

    pub(crate) fn unreadable(file: impl Into<PathBuf>, cause: impl fmt::Display) -> Self {
        Self::damaged(file, format!("cannot be read ({cause})"))
    }
}

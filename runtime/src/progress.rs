//! Reports on long work, which are also the points at which it can be cancelled.

use std::ops::ControlFlow;

use crate::Error;

/// How far a call has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Progress {
    /// `done` of a stage's `total` bytes of weights have been read.
    #[non_exhaustive]
    Loading { done: u64, total: u64 },
    /// A prompt or a starting picture is about to be encoded.
    #[non_exhaustive]
    Encoding {},
    /// `done` of a picture's `total` steps have finished.
    #[non_exhaustive]
    Sampling { done: u64, total: u64 },
    /// The finished latents are about to be decoded.
    #[non_exhaustive]
    Decoding {},
    /// A value was too large for f16, so the stage's work starts again in a wider variant. If that work is
    /// sampling, the steps and their previews start again from the first.
    #[non_exhaustive]
    Repeating {},
}

pub(crate) struct Observer<'a>(pub(crate) &'a mut dyn FnMut(Progress) -> ControlFlow<()>);

impl Observer<'_> {
    pub(crate) fn report(&mut self, progress: Progress) -> Result<(), Error> {
        self.0(progress).continue_value().ok_or(Error::Cancelled)
    }
}

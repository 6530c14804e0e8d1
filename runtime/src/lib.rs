//! Runs a diffusion model that diffc has compiled.
//!
//! ```no_run
//! use diffc_runtime::{Model, Settings};
//!
//! let mut model = Model::load("site")?;
//! let picture = model.generate(&Settings::default().seed(7))?;
//! println!("{}×{} on {}", picture.width, picture.height, model.adapter());
//! # Ok::<(), diffc_runtime::Error>(())
//! ```
//!
//! The runtime knows no architecture. An artifact's plans list buffers, shaders and dispatches, and
//! its recipe says how the stages join into a picture. The host computes only tokens, noise, pixels and
//! the sampler's coefficients.

#![allow(
    clippy::result_large_err,
    reason = "a failure is rare, and its fields are plain so that apps can match them"
)]

mod adapters;
mod artifact;
mod error;
mod executor;
mod files;
mod format;
mod gpu;
mod inputs;
mod legacy;
mod model;
mod painting;
mod peaks;
mod pipelines;
mod progress;
mod residents;
mod sampling;
mod stages;
mod streaming;
mod surface;
mod tables;
mod tensor;
mod timing;
mod tokenizer;
mod tools;
mod trial;
mod variants;
mod web;
mod weights;

pub use error::{Error, Failure};
pub use files::Files;
pub use format::{PromptSyntax, Sigmas, Spacing};
pub use model::Model;
pub use painting::{Delivery, Event, Painting};
pub use progress::Progress;
pub use sampling::{Hint, Hires, Picture, Preview, Sampler, Settings};
pub use tensor::Tensor;
/// The version of wgpu that [`Model::with_device`] takes.
pub use wgpu;

/// What the compiler shares with the runtime. It is not part of the stable API: the files that
/// it describes are.
#[doc(hidden)]
pub mod internal {
    pub use crate::artifact::Artifact;
    pub use crate::format::*;
    pub use crate::gpu::Gpu;
    pub use crate::legacy::TOKENIZER_FILE;
    pub use crate::peaks::Peaks;
    pub use crate::pipelines::is_pipeline_cache;
    pub use crate::sampling::{Coefficients, SAMPLERS, check_settings, parse_prompt, respaced};
    pub use crate::tokenizer::{Encoder, unigram_table};
    pub use crate::tools::Tools;
    pub use crate::trial::is_trial_record;
    /// The browser runtime's source.
    pub mod web {
        pub use crate::web::*;
    }
}

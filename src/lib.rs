//! An ahead-of-time compiler from diffusion models to WGSL.
//!
//! ```no_run
//! let mut options = diffc::Options::default();
//! options.precision = diffc::Precision::F32;
//! diffc::compile("google/ddpm-cifar10-32", "site", &options)?;
//! # Ok::<(), diffc::Error>(())
//! ```
//!
//! The `diffc-runtime` crate runs the result.

#![allow(clippy::result_large_err, reason = "a failure ends a compile, so its size costs nothing")]

mod build;
#[doc(hidden)]
pub mod cli;
mod convert;
mod dump;
mod error;
mod files;
#[doc(hidden)]
pub mod internal;
mod models;
mod options;
mod progress;
mod quantize;
mod source;
mod taps;
mod tune;

use std::path::Path;

use diffc_codegen::{Platform, Program};
pub use diffc_runtime::{PromptSyntax, Sampler, Sigmas, Spacing};

use self::build::Build;
use self::error::Result;
pub use self::error::{Error, Failure};
use self::files::{Contents, Destination};
use self::models::Model;
pub use self::options::{Adapter, Defaults, Lora, Options, Precision, Prediction, Size, Target, Weights};

/// What a user should know about a finished compile. The artifact records the first two lists too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Settings that the model's files did not give, and the values taken for them.
    pub assumptions: Vec<String>,
    /// Tensors of the checkpoint that nothing reads.
    pub unused: Vec<String>,
    /// What was done to the model, such as how many layers each LoRA changed.
    pub notes: Vec<String>,
}

/// Compiles a model into the folder `output`, which appears whole or not at all.
///
/// `model` is a checkpoint, a diffusers folder, a Hugging Face name, a listing, a pack manifest, a
/// description, or a graph in the IR's text form.
pub fn compile(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &Options,
) -> Result<Report, Error> {
    Ok(compile_with_details(model, output, options)?)
}

/// Does what [`compile`] does. Its error also tells which tensor, setting, part or limit is at fault.
pub fn compile_with_details(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &Options,
) -> Result<Report, Failure> {
    Ok(compile_model(model.as_ref(), output.as_ref(), options, |_, _, _| Ok(()))?.report)
}

/// `tune` may change the platform, once the model is known.
fn compile_model(
    model: &Path,
    output: &Path,
    options: &Options,
    tune: impl FnOnce(&Model, &Program, &mut Platform) -> Result<()>,
) -> Result<Model> {
    let destination = Destination::new(output, Contents::Artifact)?;
    let mut platform = build::platform(options.target)?;
    let model = Model::load(model, options.request())?;
    let program = model.program();
    platform.admit(&program)?;
    let build = Build::start(&program, &model.inputs, destination, options.dump_ir.as_deref())?;
    tune(&model, &program, &mut platform)?;
    build.finish(&platform, options.codegen())?;
    Ok(model)
}

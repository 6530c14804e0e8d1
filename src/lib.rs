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

mod build;
#[doc(hidden)]
pub mod cli;
mod dump;
mod emit;
mod error;
mod files;
#[doc(hidden)]
pub mod internal;
mod kernels;
mod models;
mod options;
mod progress;
mod quantize;
mod source;
mod tune;

use std::path::Path;

use self::build::{Build, admit};
use self::emit::Platform;
use self::error::Result;
pub use self::error::{Error, Failure};
use self::files::{Contents, Destination};
use self::models::Model;
pub use self::options::{Lora, Options, Precision, Prediction, Size, Target, Weights};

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
    Ok(compile_model(model.as_ref(), output.as_ref(), options, |_, _| Ok(()))?.report)
}

/// `tune` may change the platform, once the model is known.
fn compile_model(
    model: &Path,
    output: &Path,
    options: &Options,
    tune: impl FnOnce(&Model, &mut Platform) -> Result<()>,
) -> Result<Model> {
    let destination = Destination::new(output, Contents::Artifact)?;
    let mut platform = Platform::new(options.target)?;
    let model = Model::load(model, options)?;
    admit(&model, &platform)?;
    let build = Build::start(&model, destination, options)?;
    tune(&model, &mut platform)?;
    build.finish(&platform)?;
    Ok(model)
}

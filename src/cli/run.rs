//! `diffc run`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use diffc_runtime::Tensor;
use diffc_runtime::internal::Artifact;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::output;
use crate::files::{Inputs, Place};
use crate::{Failure, Result, source};

/// Run one stage of an artifact on tensors from a file
///
/// Stages take and give diffusers' tensors. The inputs' shapes choose among the artifact's sizes.
///
///   text_encoder    input_ids                -> hidden_states
///   text_encoder_2  input_ids                -> hidden_states, text_embeds
///   unet            sample, timestep, and    -> out_sample
///                   where it has them encoder_hidden_states, text_embeds, time_ids
///   transformer     its class's arguments,   -> out_sample
///                   without the position ids
///   vae_encoder     sample, optionally noise -> latent_parameters, latents
///   vae_decoder     latent_sample            -> sample
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub(super) struct Arguments {
    /// A folder from `diffc compile`
    #[arg(value_name = "DIR")]
    artifact: PathBuf,

    /// The stage to run, such as unet
    #[arg(long, value_name = "NAME")]
    stage: String,

    /// The stage's inputs, by name, of any number type
    #[arg(long, value_name = "IN.safetensors")]
    inputs: PathBuf,

    /// Where to write the outputs, as f32
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: PathBuf,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let read = Inputs::of_files([&arguments.inputs]).and_artifact(&arguments.artifact);
    let file = Place::new(&arguments.output)?.apart_from(&read)?;
    Artifact::open(&arguments.artifact)?.stage(&arguments.stage)?;
    let inputs = read_tensors(&arguments.inputs)?;
    let outputs = super::artifact::open_and_announce(&arguments.artifact)?.run(&arguments.stage, &inputs)?;

    let view = |(name, tensor): (&'_ String, _)| Ok((name.clone(), as_view(tensor)?));
    let views: Result<Vec<_>, _> = outputs.iter().map(view).collect();
    let bytes = views.and_then(|views| safetensors::serialize(views, None));
    file.write(
        bytes.map_err(|error| Failure::internal(format!("the outputs could not be encoded: {error}")))?,
    )?;
    output::print_saved("", &file)
}

fn as_view(tensor: &Tensor) -> Result<TensorView<'_>, safetensors::SafeTensorError> {
    TensorView::new(Dtype::F32, tensor.shape().to_vec(), bytemuck::cast_slice(tensor.data()))
}

fn read_tensors(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let file = source::open_safetensors(path)?;
    let tensor = |name: &str| {
        // PyTorch saves a lone timestep without axes.
        let shape = file.shape(name).filter(|shape| !shape.is_empty()).unwrap_or(&[1]);
        Ok((name.to_owned(), Tensor::new(shape, file.values(name)?)?))
    };
    file.names().map(tensor).collect()
}

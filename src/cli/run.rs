//! `diffc run`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, Tools};
use diffc_runtime::{Settings, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::add_ons::AdapterFlags;
use super::flags::CompileFlags;
use super::output;
use super::values::{self, ValueFlags};
use crate::files::{Inputs, OutputFile, Place};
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
///   upscaler        sample                   -> out_sample
///
/// A unet with ControlNets may also take controlnet_cond and controlnet_scale.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(mut_arg("stages", |stage| stage.required(true).help("The stage to run, such as unet")))]
#[command(mut_args(|flag| super::flags::arrange(flag, &["stage", "inputs", "output"])))]
pub(super) struct Arguments {
    /// A folder from `diffc compile`. With --value or --compare, the model itself
    #[arg(value_name = "DIR|MODEL")]
    artifact: PathBuf,

    /// The stage's inputs, by name, of any number type
    #[arg(long, value_name = "IN.safetensors")]
    inputs: PathBuf,

    /// Where to write the outputs, as f32
    #[arg(short, long, value_name = "OUT.safetensors", required_unless_present = "compare")]
    output: Option<PathBuf>,

    #[command(flatten)]
    adapters: AdapterFlags,

    #[command(flatten)]
    values: ValueFlags,

    #[command(flatten)]
    flags: CompileFlags,
}

pub(super) fn run(mut arguments: Arguments) -> Result<()> {
    let [stage] = &std::mem::take(&mut arguments.flags.stages)[..] else {
        return Err(Failure::options("a run is of one stage; give --stage once"));
    };
    let place = arguments.output.as_deref().map(Place::new).transpose()?;
    if arguments.values.is_given() {
        let model = values::load(&arguments.artifact, stage, &arguments.flags)?;
        let read = Inputs::of_files(model.inputs.iter().chain([&arguments.inputs]));
        let file = place.map(|place| place.apart_from(&read)).transpose()?;
        let inputs = read_tensors(&arguments.inputs)?;
        let tapped = values::run(&model, stage, &inputs, &arguments.values, &arguments.flags)?;
        if let Some(file) = &file {
            write_tensors(file, &tapped.tensors(arguments.values.names())?)?;
        }
        return values::compare(&tapped, &inputs, &arguments.values, &arguments.flags, file.as_ref());
    }
    if arguments.artifact.is_file() && !super::artifact::is_meant(&arguments.artifact) {
        return Err(Failure::options(format!(
            "{:?} is not a folder from `diffc compile`; compile it first, or give --value or --compare",
            arguments.artifact
        )));
    }
    arguments.flags.refuse_for_artifact()?;
    if !arguments.flags.sizes.is_empty() {
        return Err(Failure::options(
            "the inputs' shapes choose among an artifact's sizes; leave out --size",
        ));
    }
    let read = Inputs::of_files([&arguments.inputs]).and_artifact(&arguments.artifact);
    let file = place.ok_or_else(|| Failure::options("give -o a file for the outputs"))?.apart_from(&read)?;
    Artifact::open(&arguments.artifact)?.stage(stage)?;
    let inputs = read_tensors(&arguments.inputs)?;
    let settings = arguments.adapters.apply(Settings::default())?;
    let mut model = super::artifact::open_and_announce(&arguments.artifact)?;
    write_tensors(&file, &Tools(&mut model).run_with(stage, &inputs, &settings)?)?;
    output::print_saved("", &file)
}

fn write_tensors(file: &OutputFile, outputs: &BTreeMap<String, Tensor>) -> Result<()> {
    let view = |(name, tensor): (&'_ String, _)| Ok((name.clone(), as_view(tensor)?));
    let views: Result<Vec<_>, _> = outputs.iter().map(view).collect();
    let bytes = views.and_then(|views| safetensors::serialize(views, None));
    file.write(
        bytes.map_err(|error| Failure::internal(format!("the outputs could not be encoded: {error}")))?,
    )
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

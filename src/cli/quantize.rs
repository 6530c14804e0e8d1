//! `diffc quantize`

use std::path::PathBuf;

use diffc_runtime::internal::recipe::{MASK, PROMPT, Recipe};
use diffc_runtime::{Sampler, Settings};

use super::flags::{CompileFlags, MODEL_HELP};
use super::{artifact, output};
use crate::files::{Inputs, Place};
use crate::models::{Layer, Model, Request};
use crate::quantize::{self, Decision};
use crate::{Failure, Precision, Result, Size, Target};

/// Far from the seeds that people paint with, so that a comparison is on pictures that calibration did not see.
const FIRST_SEED: u64 = 1 << 31;
/// Of a model that takes no text.
const PICTURES: usize = 4;

/// These compile options are not for the result to store, so the help leaves them out.
const REFUSED_FLAGS: [&str; 5] = ["stage", "embedding", "adapter", "controlnet", "preview"];

const PROMPTS: [&str; 8] = [
    "a close-up portrait of an old fisherman, soft window light, photograph",
    "a snowy mountain range at sunrise, wide angle",
    "a crowded night market in the rain, neon signs, reflections",
    "a watercolour of a fox asleep among ferns",
    "a plain white mug on a white table, product shot",
    "anime illustration of a girl with a red scarf on a rooftop",
    "a black and white technical drawing of a steam engine",
    "an oil painting of a ship in a storm, dark, dramatic, thick brush strokes",
];

/// Quantise a model's UNet to int8 weights and activations
///
/// The model paints a few pictures while each layer's activations are measured. The result is one
/// file, with the model's other parts and its settings, that compiles and paints alone. Each layer's
/// estimated error is printed, and why a layer stayed float.
#[derive(clap::Args)]
#[command(mut_arg("sizes", |size| size.help("The size to calibrate at [default: the model's own]")))]
#[command(mut_args(|flag| if REFUSED_FLAGS.contains(&flag.get_long().unwrap_or_default()) { flag.hide(true) } else { flag }))]
#[command(mut_args(|flag| super::flags::arrange(flag, &["output"])))]
pub(super) struct Arguments {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,

    /// The file to write
    #[arg(short, long, value_name = "FILE.safetensors")]
    output: PathBuf,

    /// A prompt to calibrate with; may repeat [default: eight built in]
    #[arg(long = "prompt", value_name = "TEXT", allow_hyphen_values = true)]
    prompts: Vec<String>,

    /// How many pictures to calibrate on [default: one for each prompt, or 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: Option<u32>,

    /// The steps of each [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,

    /// Their sampler [default: the model's own]
    #[arg(long, value_name = "NAME")]
    sampler: Option<Sampler>,

    /// Their guidance [default: the pipeline's own]
    #[arg(long, value_name = "G", allow_negative_numbers = true)]
    guidance: Option<f32>,

    /// Leave float the layers whose names contain this; may repeat
    #[arg(long, value_name = "TEXT")]
    keep_float: Vec<String>,

    #[command(flatten)]
    flags: CompileFlags,
}

impl Arguments {
    /// The settings of each picture to calibrate on.
    fn pictures(&self, recipe: &Recipe, size: Size) -> Vec<Settings> {
        let mut settings = self.steps.into_iter().fold(Settings::default(), Settings::steps);
        settings = self.sampler.into_iter().fold(settings, Settings::sampler);
        settings = self.guidance.into_iter().fold(settings, Settings::guidance);
        if recipe.controls.get(MASK).is_some_and(|mask| mask.required) {
            let area = size.width as usize * size.height as usize;
            settings = settings.image(vec![128; 3 * area]).mask(vec![255; area]);
        }
        let prompts: Vec<&str> = match &self.prompts[..] {
            [] if recipe.controls.contains_key(PROMPT) => PROMPTS.into(),
            given => given.iter().map(String::as_str).collect(),
        };
        let count = self
            .count
            .map_or(if prompts.is_empty() { PICTURES } else { prompts.len() }, |count| count as usize);
        let picture = |index: usize| {
            let prompt = index.checked_rem(prompts.len()).map(|index| prompts[index]);
            prompt.into_iter().fold(settings.clone().seed(FIRST_SEED + index as u64), Settings::prompt)
        };
        (0..count).map(picture).collect()
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let place = Place::new(&arguments.output)?;
    let options = arguments.flags.options(Target::Native);
    if !options.stages.is_empty() || options.sizes.len() > 1 || options.precision == Precision::Int8 {
        return Err(Failure::options(
            "`quantize` calibrates the whole model, in floats, at one size; leave out --stage, --precision int8 and any second --size",
        ));
    }
    for (what, flag, is_given) in [
        ("a textual inversion", "--embedding", !options.embeddings.is_empty()),
        ("an adapter", "--adapter", !options.adapters.is_empty()),
        ("a ControlNet", "--controlnet", !options.controlnets.is_empty()),
        ("a decoder for previews", "--preview", options.preview.is_some()),
    ] {
        if is_given {
            let message =
                format!("`quantize` does not store {what}; give {flag} when you compile its result");
            return Err(Failure::options(message));
        }
    }
    // What is written is the model's own, so the size and probes of calibration go into a copy.
    let without_controlnets = || Request { controlnets: Some(Vec::new()), ..options.request() };
    let mut request = without_controlnets();
    request.choices.sizes.clear();
    let model = Model::load(&arguments.model, request)?;
    let file = place.apart_from(&Inputs::of_files(&model.inputs))?;
    let denoiser = quantize::denoiser(&model)?;
    let layers = || Layer::all(&denoiser.instances[0].graph).map(|(_, layer)| layer.name);
    if let Some(part) = arguments.keep_float.iter().find(|&part| !layers().any(|layer| layer.contains(part)))
    {
        return Err(Failure::options(format!(
            "no layer's name contains {part:?}; give --keep-float a part of one, such as \"conv1\""
        )));
    }
    output::note_report(&model.report);

    let probed = Model::load(&arguments.model, without_controlnets())?;
    let size = quantize::denoiser(&probed)?.sizes().first().copied();
    let Some((recipe, size)) = probed.recipe.as_ref().zip(size) else {
        return Err(Failure::internal("a model that paints has no size"));
    };
    let pictures = arguments.pictures(recipe, size);
    let statistics = quantize::calibrate(
        probed,
        &pictures,
        options.target,
        options.codegen(),
        options.dump_ir.as_deref(),
        file.scratch()?,
        artifact::open_and_announce,
    )?;
    let decisions = quantize::decide(denoiser, &statistics, &arguments.keep_float)?;
    file.write_with(|out| {
        quantize::write(&model, &decisions, options.precision != Precision::F32, out, &arguments.output)
    })?;
    output::print_saved(&(report(&decisions) + "\n"), &file)
}

fn report(decisions: &[Decision]) -> String {
    let width = decisions.iter().map(|decision| decision.layer.len()).max().unwrap_or(0);
    let mut text = format!("{:width$}   FLOPs   error  stored as\n", "layer");
    for Decision { layer, share, error, float, .. } in decisions {
        let form = float.map_or("int8".into(), |why| format!("float: {why}"));
        text += &format!("{layer:width$} {:6.2}% {:6.2}%  {form}\n", 100.0 * share, 100.0 * error);
    }
    let int8 = || decisions.iter().filter(|decision| decision.float.is_none());
    let share = int8().fold(0.0, |total, decision| total + decision.share);
    text + &format!(
        "{} of {} layers are int8, with {:.1}% of the FLOPs. Errors are estimates of what int8 adds to a layer's output.",
        int8().count(),
        decisions.len(),
        100.0 * share
    )
}

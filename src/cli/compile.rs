//! `diffc compile`

use std::path::PathBuf;

use super::flags::{CompileFlags, MODEL_HELP, SettingFlags};
use super::output;
use super::tuning::TuningFlags;
use crate::{Options, Result, Target};

/// Compile a model into a folder of shaders, plans and packed weights
#[derive(clap::Args)]
#[command(mut_args(|flag| super::flags::arrange(flag, &["output", "size", "precision", "lora", "vae", "text-encoder", "shard-size"])))]
pub(super) struct Arguments {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,

    /// The folder to write: a new one, an empty one, or an artifact to replace
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    #[command(flatten)]
    flags: CompileFlags,

    #[command(flatten, next_help_heading = "The artifact's defaults for a picture")]
    defaults: SettingFlags,

    #[command(flatten)]
    tuning: TuningFlags,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let options =
        Options { defaults: arguments.defaults.values(), ..arguments.flags.options(Target::Portable) };
    let model =
        crate::compile_model(&arguments.model, &arguments.output, &options, |model, program, platform| {
            arguments.tuning.apply(model, program, platform, &options)
        })?;
    output::note_report(&model.report);
    if let Some(why) = model.lacks_weights() {
        output::note(&format!(
            "note: the artifact has no shards, since {:?} has no weights ({why}); to run it, compile with --weights or --random-weights",
            arguments.model
        ));
    }
    if let Some(why) = model.cannot_paint.as_ref().filter(|_| options.stages.is_empty()) {
        output::note(&format!("note: the artifact's stages run, but it cannot paint: {why}"));
    }
    output::print(&arguments.output.display().to_string())
}

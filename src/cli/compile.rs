//! `diffc compile`

use std::path::PathBuf;

use diffc_runtime::internal::Artifact;

use super::flags::{CompileFlags, MODEL_HELP};
use super::output;
use crate::{Result, Target};

/// Compile a model into a folder of shaders, plans and packed weights
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,

    /// The folder to write: a new one, an empty one, or an artifact to replace
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    #[command(flatten)]
    flags: CompileFlags,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let report =
        crate::compile(&arguments.model, &arguments.output, &arguments.flags.options(Target::Portable))?;
    output::note_report(&report);
    let artifact = Artifact::open(&arguments.output)?;
    for stage in &artifact.index.stages {
        if artifact.manifest(stage)?.shards.iter().any(|shard| shard.file.is_none()) {
            output::note(&format!(
                "note: stage `{}` has no shards; to run it, compile with --weights or --random-weights",
                stage.name
            ));
        }
    }
    output::print(&arguments.output.display().to_string())
}

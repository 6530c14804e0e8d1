//! The command line: one file per command.
//!
//! Results go to standard output, and everything else to standard error. A failure exits with 1,
//! and a wrong command line with 2.

mod add_ons;
mod artifact;
mod bench;
mod cache;
mod compile;
mod completions;
mod convert;
mod flags;
mod generate;
mod inspect;
mod like;
mod output;
mod paint;
mod picture_file;
mod profile;
mod quantize;
pub(crate) mod record;
mod report;
mod run;
mod serve;
mod tuning;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An ahead-of-time compiler from diffusion models to WGSL.
#[derive(Parser)]
#[command(name = "diffc", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  diffc generate google/ddpm-cifar10-32 -o out.png
  diffc generate model.safetensors --prompt \"a red kite\" -o kite.png
  diffc generate model.safetensors --prompt \"a cat\" --image in.jpg --mask mask.png -o out.png
  diffc generate model.ckpt --lora style.safetensors:0.8 --prompt \"a fox\" -o fox.png
  diffc generate turbo/ --steps 1 --guidance 0 --spacing trailing --prompt \"a fox\" -o fox.jpg
  diffc generate model.safetensors --like fox.png --seed random -o another.png
  diffc compile my-model/ --size 64x64 -o site/
  diffc serve site/
  diffc generate site/ --seed 7 --count 4 -o out.png
  diffc generate my-model/ --controlnet canny/ --control edges.png --prompt \"a fox\" -o fox.png
  diffc generate RealESRGAN_x4plus.pth --image fox.png -o large.png
  diffc inspect site/ --html report.html

Environment:
  WGPU_ADAPTER_NAME, WGPU_BACKEND, WGPU_POWER_PREF  choose the adapter
  DIFFC_CACHE                                       the folder for compiled models and tunings
  DIFFC_VARIANT                                     runs this variant of an artifact's shaders
  DIFFC_FIND_FAULT=1                                names the first result that is not finite
  HF_HOME, HF_TOKEN, HF_HUB_OFFLINE                 as for Hugging Face's own clients";

#[derive(Subcommand)]
enum Command {
    Compile(compile::Arguments),
    Generate(Box<generate::Arguments>),
    Inspect(inspect::Arguments),
    Run(Box<run::Arguments>),
    Bench(bench::Arguments),
    Convert(convert::Arguments),
    Quantize(quantize::Arguments),
    Serve(serve::Arguments),
    Cache(cache::Arguments),
    Completions(completions::Arguments),
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    crate::files::clean_up_on_interrupt();
    let outcome = match Cli::parse().command {
        Command::Compile(arguments) => compile::run(arguments),
        Command::Generate(arguments) => generate::run(*arguments),
        Command::Inspect(arguments) => inspect::run(arguments),
        Command::Run(arguments) => run::run(*arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Convert(arguments) => convert::run(arguments),
        Command::Quantize(arguments) => quantize::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Cache(arguments) => cache::run(arguments),
        Command::Completions(arguments) => completions::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note_error(&error.error);
            ExitCode::FAILURE
        }
    }
}

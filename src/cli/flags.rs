//! The flags that several commands take: how to compile, and the settings that an artifact can have defaults for.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args};
use diffc_passes::OPTIONAL_PASSES;

use crate::{
    Adapter, Defaults, Failure, Lora, Options, Precision, Prediction, PromptSyntax, Result, Sampler, Sigmas,
    Size, Spacing, Target, Weights,
};

pub(super) const MODEL_HELP: &str = "A checkpoint, a GGUF, a diffusers folder, a model or a file on Hugging Face, a listing, a pack manifest, a description, or a graph in the IR's text form";

/// Few users need these compile options, so they come last in `--help`, and are not in `-h`.
const RARE_FLAGS: [&str; 10] = [
    "random-weights",
    "stage",
    "target",
    "prediction",
    "ema",
    "no-ema",
    "int8-bytes",
    "timestep-divisor",
    "no-pass",
    "dump-ir",
];

/// Puts a flag first in a command's help if it is one of the `common` ones, and last if it is rare.
pub(super) fn arrange(flag: Arg, common: &[&str]) -> Arg {
    let name = flag.get_long().unwrap_or_default();
    if let Some(place) = common.iter().position(|own| *own == name) {
        flag.help_heading(None::<&str>).display_order(place)
    } else if RARE_FLAGS.contains(&name) {
        flag.display_order(usize::from(u8::MAX)).hide_short_help(true)
    } else {
        let later = common.len() + flag.get_display_order();
        flag.display_order(later)
    }
}

/// `generate` paints with these, and `compile` makes them an artifact's defaults.
#[derive(Args)]
pub(super) struct SettingFlags {
    /// What to paint
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,

    /// What to steer away from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) negative: Option<String>,

    /// plain, a1111 or comfy. The last two read weights, as in (a cat:1.4), as those tools do [default: plain]
    #[arg(long, value_name = "NAME")]
    pub(super) prompt_syntax: Option<PromptSyntax>,

    /// How many denoising steps to take [default: 20; for an LCM pipeline, 4; for a transformer, its own]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) steps: Option<u32>,

    /// How hard to steer towards the prompt; 1 or less is no guidance, or 0 for Z-Image [default: the pipeline's own, such as 7.5 for SD 1 and 5 for SDXL]
    #[arg(long, value_name = "G", allow_negative_numbers = true)]
    pub(super) guidance: Option<f32>,

    /// ddpm, ddim, pndm, euler, euler-a, dpm++2m, dpm++2m-karras, dpm++2m-sde, unipc, deis, heun, lms, lcm or tcd [default: the model's own]
    #[arg(long, value_name = "NAME")]
    pub(super) sampler: Option<Sampler>,

    /// Which timesteps to visit: leading, trailing or linspace. Turbo and Lightning models need trailing [default: the model's own]
    #[arg(long, value_name = "NAME")]
    pub(super) spacing: Option<Spacing>,

    /// How to space the levels of noise: karras, exponential, beta, or trained, which follows the timesteps [default: the model's own]
    #[arg(long, value_name = "NAME")]
    pub(super) sigmas: Option<Sigmas>,
}

impl SettingFlags {
    pub(super) fn values(&self) -> Defaults {
        Defaults {
            steps: self.steps,
            guidance: self.guidance,
            sampler: self.sampler,
            spacing: self.spacing,
            sigmas: self.sigmas,
            prompt: self.prompt.clone(),
            negative: self.negative.clone(),
            prompt_syntax: self.prompt_syntax,
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Compile options")]
pub(super) struct CompileFlags {
    /// The values for a listing, description or graph: safetensors, GGUF, PyTorch, .npz, IRPA, a pack manifest or a diffusers folder
    #[arg(long, value_name = "PATH")]
    pub(super) weights: Option<PathBuf>,

    /// Use seeded random values in place of weights
    #[arg(long, value_name = "SEED", conflicts_with = "weights")]
    pub(super) random_weights: Option<u64>,

    /// The picture's size in pixels, or an upscaler's tile's; may repeat [default: the model's own]
    #[arg(long = "size", value_name = "WxH")]
    pub(super) sizes: Vec<Size>,

    /// Compile only this stage; may repeat
    #[arg(long = "stage", value_name = "NAME")]
    pub(super) stages: Vec<String>,

    /// How float weights are stored [default: f16]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name))]
    pub(super) precision: Option<Precision>,

    /// Shaders for any WebGPU device, or for this machine's adapter [default: portable; for `generate`, native]
    #[arg(long, value_parser = one_of(Target::ALL, Target::name))]
    target: Option<Target>,

    /// What the model predicts [default: as its scheduler config says]
    #[arg(long, value_parser = one_of(Prediction::ALL, Prediction::name))]
    pub(super) prediction: Option<Prediction>,

    /// A UNet in place of the model's own, or a graph in place of any denoiser
    #[arg(long, value_name = "PATH")]
    pub(super) unet: Option<PathBuf>,

    /// An autoencoder, full or tiny, in place of the model's own
    #[arg(long, value_name = "PATH")]
    pub(super) vae: Option<PathBuf>,

    /// A text encoder in place of the model's own
    #[arg(long, value_name = "PATH")]
    pub(super) text_encoder: Option<PathBuf>,

    /// A second text encoder in place of the model's own: bigG for SDXL and SD 3, or T5 for FLUX.1
    #[arg(long = "text-encoder-2", value_name = "PATH")]
    pub(super) text_encoder_2: Option<PathBuf>,

    /// A T5 for SD 3, in place of any that it has
    #[arg(long = "text-encoder-3", value_name = "PATH")]
    pub(super) text_encoder_3: Option<PathBuf>,

    /// A tokenizer's file, folder or name on Hugging Face, for a text encoder that comes without one; may repeat
    #[arg(long = "tokenizer", value_name = "PATH")]
    pub(super) tokenizers: Vec<PathBuf>,

    /// A LoRA, DoRA, LoHa or LoKr to merge into the weights, at a weight of 1 unless one is given; may repeat
    #[arg(long = "lora", value_name = "FILE[:WEIGHT]", value_parser = OsStringValueParser::new().map(with_number).map(|(path, weight)| Lora::new(path, weight)))]
    pub(super) loras: Vec<Lora>,

    /// A LoRA to pack beside the model under a name, by which --with chooses it when painting; may repeat
    #[arg(long = "adapter", value_name = "NAME=FILE", value_parser = named)]
    pub(super) adapters: Vec<Adapter>,

    /// A ControlNet's file or folder, for SD 1, SD 2 or SDXL; may repeat
    #[arg(long = "controlnet", value_name = "PATH")]
    pub(super) controlnets: Vec<PathBuf>,

    /// A tiny autoencoder, such as TAESD, for sharp previews
    #[arg(long, value_name = "PATH")]
    preview: Option<PathBuf>,

    /// A textual inversion, which a prompt calls by its file's stem; may repeat
    #[arg(long = "embedding", value_name = "FILE")]
    pub(super) embeddings: Vec<PathBuf>,

    /// As in A1111: 2 leaves out the last layer of SD 1's text encoder, and is what SD 2 and SDXL do anyway
    #[arg(long, value_name = "N")]
    pub(super) clip_skip: Option<u32>,

    /// Take the checkpoint's moving averages in place of its plain weights
    #[arg(long)]
    pub(super) ema: bool,

    /// Take the plain weights [default, but for DDPM's own checkpoints]
    #[arg(long, conflicts_with = "ema")]
    pub(super) no_ema: bool,

    /// The longest prompt, in tokens [default: 225; for a transformer, 512, or 256 for SD 3]
    #[arg(long, value_name = "N")]
    pub(super) max_tokens: Option<u32>,

    /// How many reference pictures the artifact takes, at its own sizes [default: 0]
    #[arg(long, value_name = "N")]
    max_references: Option<u32>,

    /// The most that any file of the artifact may take, for a host that has a limit [default: 64 for shards]
    #[arg(long, value_name = "MiB")]
    shard_size: Option<NonZeroU32>,

    /// The sign of int8 weights, where their archive gives no types [default: unsigned, unless they look signed]
    #[arg(long, value_name = "SIGN", value_parser = one_of([true, false], |signed| if signed { "signed" } else { "unsigned" }))]
    pub(super) int8_bytes: Option<bool>,

    /// What the UNet's timestep embedding divides by: 159 in sharktank's SDXL, 160 in diffusers [default: 159 for an int8 SDXL UNet without a config]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(159..=160))]
    pub(super) timestep_divisor: Option<u32>,

    /// Leave out an optional pass, to find a fault; may repeat
    #[arg(long = "no-pass", value_name = "NAME", value_parser = OPTIONAL_PASSES)]
    skip_passes: Vec<String>,

    /// Write the graph to this folder, as built and after each pass
    #[arg(long, value_name = "DIR")]
    dump_ir: Option<PathBuf>,
}

/// Parses an enum by its names, so that the library's types need not know of clap.
fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name))
        .try_map(move |text| all.into_iter().find(|&value| name(value) == text).ok_or("unknown value"))
}

/// `FILE[:NUMBER]`, whose number is 1 unless it is given. A file's own name may end as a number does.
pub(super) fn with_number(argument: OsString) -> (PathBuf, f32) {
    let parts =
        argument.to_str().filter(|whole| !Path::new(whole).exists()).and_then(|whole| whole.rsplit_once(':'));
    let numbered = parts.and_then(|(path, number)| Some((path.into(), number.trim().parse().ok()?)));
    numbered.unwrap_or((argument.into(), 1.0))
}

fn named(argument: &str) -> Result<Adapter, &'static str> {
    let (name, path) =
        argument.split_once('=').ok_or("an adapter is NAME=FILE, such as ink=ink.safetensors")?;
    Ok(Adapter::new(name.trim(), path))
}

impl CompileFlags {
    pub(super) fn options(&self, default_target: Target) -> Options {
        Options {
            weights: self
                .weights
                .clone()
                .map(Weights::File)
                .or(self.random_weights.map(Weights::Random))
                .unwrap_or_default(),
            sizes: self.sizes.clone(),
            stages: self.stages.clone(),
            precision: self.precision.unwrap_or_default(),
            target: self.target.unwrap_or(default_target),
            prediction: self.prediction,
            unet: self.unet.clone(),
            vae: self.vae.clone(),
            text_encoder: self.text_encoder.clone(),
            text_encoder_2: self.text_encoder_2.clone(),
            text_encoder_3: self.text_encoder_3.clone(),
            tokenizers: self.tokenizers.clone(),
            loras: self.loras.clone(),
            adapters: self.adapters.clone(),
            controlnets: self.controlnets.clone(),
            preview: self.preview.clone(),
            embeddings: self.embeddings.clone(),
            clip_skip: self.clip_skip,
            defaults: Defaults::default(),
            ema: (self.ema || self.no_ema).then_some(self.ema),
            max_tokens: self.max_tokens,
            max_references: self.max_references,
            reference_sizes: Vec::new(),
            shard_size: self.shard_size,
            signed_bytes: self.int8_bytes,
            timestep_divisor: self.timestep_divisor,
            skip_passes: self.skip_passes.clone(),
            dump_ir: self.dump_ir.clone(),
            show_downloads: true,
            picture_size: None,
            hires_size: None,
        }
    }

    /// For a command that takes one size at most.
    pub(super) fn size(&self) -> Result<Option<Size>> {
        match self.sizes[..] {
            [] | [_] => Ok(self.sizes.first().copied()),
            _ => Err(Failure::options("only a compile takes several sizes; give --size once")),
        }
    }

    /// Fails on a flag that would be ignored because the model is already compiled. `--size` is
    /// not one: it chooses among the artifact's sizes.
    pub(super) fn refuse_for_artifact(&self) -> Result<()> {
        let given = [
            ("--weights", self.weights.is_some()),
            ("--random-weights", self.random_weights.is_some()),
            ("--stage", !self.stages.is_empty()),
            ("--precision", self.precision.is_some()),
            ("--target", self.target.is_some()),
            ("--prediction", self.prediction.is_some()),
            ("--unet", self.unet.is_some()),
            ("--vae", self.vae.is_some()),
            ("--text-encoder", self.text_encoder.is_some()),
            ("--text-encoder-2", self.text_encoder_2.is_some()),
            ("--text-encoder-3", self.text_encoder_3.is_some()),
            ("--tokenizer", !self.tokenizers.is_empty()),
            ("--max-references", self.max_references.is_some()),
            ("--lora", !self.loras.is_empty()),
            ("--adapter", !self.adapters.is_empty()),
            ("--controlnet", !self.controlnets.is_empty()),
            ("--preview", self.preview.is_some()),
            ("--embedding", !self.embeddings.is_empty()),
            ("--clip-skip", self.clip_skip.is_some()),
            ("--ema", self.ema),
            ("--no-ema", self.no_ema),
            ("--max-tokens", self.max_tokens.is_some()),
            ("--shard-size", self.shard_size.is_some()),
            ("--int8-bytes", self.int8_bytes.is_some()),
            ("--timestep-divisor", self.timestep_divisor.is_some()),
            ("--no-pass", !self.skip_passes.is_empty()),
            ("--dump-ir", self.dump_ir.is_some()),
        ];
        refuse_for_artifact(&given)
    }
}

/// Fails on the first of some flags that is given.
pub(super) fn refuse_for_artifact(flags: &[(&str, bool)]) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => Err(Failure::options(format!(
            "{flag} cannot change an artifact that is already compiled; give it to `diffc compile`"
        ))),
        None => Ok(()),
    }
}

//! `diffc generate`

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, DECODER, ENCODER, INDEX_FILE};
use diffc_runtime::{Picture, Progress, Sampler, Settings};
use image::DynamicImage;
use indicatif::ProgressBar;

use super::flags::{CompileFlags, MODEL_HELP};
use super::output::{self, OutputFile};
use super::{cache, picture_file, round_trip};
use crate::models::{Model, Stage};
use crate::progress::bar_style;
use crate::{Error, Options, Result, Size, Target};

/// Paint pictures with a model or an artifact
///
/// A model is compiled first, into a cache that later runs reuse. The same model, seed, sampler and
/// steps give the picture that diffusers' pipeline gives with a CPU generator.
///
/// An autoencoder encodes --image and decodes the result, which shows what it loses.
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MODEL|DIR", help = format!("{MODEL_HELP}; or a folder from `diffc compile`"))]
    model: PathBuf,

    /// The PNG to write. With --count above 1, each name gets its number: out-0.png, out-1.png
    #[arg(short, long, value_name = "FILE.png")]
    output: PathBuf,

    /// The seed of the noise. Picture i uses seed + i
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// How many denoising steps to take [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,

    /// ddim or ddpm, with the model's scheduler settings [default: ddim]
    #[arg(long, value_name = "NAME")]
    sampler: Option<Sampler>,

    /// How many pictures to paint
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,

    /// For an autoencoder: the PNG, JPEG or WebP picture to take through it and back
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,

    #[command(flatten)]
    flags: CompileFlags,
}

impl Arguments {
    fn output_file(&self, index: u32) -> Result<OutputFile> {
        let inputs = [&self.model].into_iter().chain(&self.flags.weights).chain(&self.image);
        OutputFile::new(&numbered(&self.output, index, self.count), inputs)
    }

    /// Fails unless a model with these stages does what the flags ask for.
    fn check_job(&self, stages: &[&str]) -> Result<()> {
        let problem = match (self.image.is_some(), stages.contains(&ENCODER), stages.contains(&DECODER)) {
            (true, true, true) if self.count > 1 => "has one round trip for each picture; leave out --count",
            (true, true, true) | (false, false, false) => return Ok(()),
            (true, false, false) => "is not an autoencoder, and paints only from noise; leave out --image",
            (false, true, true) => {
                "is an autoencoder, which does not paint from noise; give --image a picture for its round trip"
            }
            (_, true, false) => {
                "has no `vae_decoder` stage, which a round trip of --image needs; `diffc run` can run its encoder"
            }
            (_, false, true) => {
                "has no `vae_encoder` stage, which a round trip of --image needs; `diffc run` can run its decoder"
            }
        };
        Err(Error::Options(format!("{:?} {problem}", self.model)))
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    arguments.output_file(0)?;
    if arguments.flags.sizes.len() > 1 {
        return Err(Error::Options("`generate` paints at one size; give --size once".into()));
    }
    let image = arguments.image.as_deref().map(picture_file::read).transpose()?;
    if arguments.model.join(INDEX_FILE).exists() {
        arguments.flags.refuse_for_artifact()?;
        let stages = Artifact::open(&arguments.model)?.index.stages;
        arguments.check_job(&stages.iter().map(|stage| stage.name.as_str()).collect::<Vec<_>>())?;
        return produce(&arguments, image.as_ref(), &arguments.model, None);
    }

    let picture_size = image.as_ref().map(|image| Size { width: image.width(), height: image.height() });
    let options = Options { picture_size, ..arguments.flags.options(Target::Native) };
    let model = Model::load(&arguments.model, &options)?;
    arguments.check_job(&model.stages.iter().map(Stage::name).collect::<Vec<_>>())?;
    if let Some(why) = model.lacks_weights() {
        return Err(Error::Options(format!(
            "{:?} has no weights ({why}); give --weights or --random-weights",
            arguments.model
        )));
    }
    output::note_report(&model.report);
    let entry = cache::Entry::new(&model, &options)?;
    let name = arguments.model.file_name().map(|name| name.to_string_lossy());
    let produce = || produce(&arguments, image.as_ref(), &entry.folder, name.as_deref());
    if entry.is_filled() && options.dump_ir.is_none() {
        match produce() {
            Err(Error::Runtime(diffc_runtime::Error::Damaged { file, .. })) => {
                output::note(&format!("note: {file:?} in the cache is damaged"))
            }
            outcome => return outcome,
        }
    }
    entry.compile()?;
    produce()
}

fn produce(
    arguments: &Arguments,
    image: Option<&DynamicImage>,
    artifact: &Path,
    model_name: Option<&str>,
) -> Result<()> {
    let mut origin = format!("Precision: {}", Artifact::open(artifact)?.index.precision);
    if let Some(name) = model_name {
        origin += &format!(", Model: {}", serde_json::Value::from(name));
    }
    let Some(image) = image else { return paint(arguments, artifact, &origin) };
    if arguments.steps.is_some() || arguments.sampler.is_some() {
        output::note("note: a round trip does not sample, so --steps and --sampler have no effect");
    }
    let (size, pixels) = round_trip::run(artifact, image, arguments.flags.sizes.first().copied())?;
    arguments.output_file(0)?.save(&picture_file::encode(size, &pixels, format!("Size: {size}, {origin}"))?)
}

/// `origin` ends each picture's record of its settings.
fn paint(arguments: &Arguments, artifact: &Path, origin: &str) -> Result<()> {
    let mut settings = Settings::default();
    if let Some(steps) = arguments.steps {
        settings = settings.steps(steps);
    }
    if let Some(sampler) = arguments.sampler {
        settings = settings.sampler(sampler);
    }
    if let Some(size) = arguments.flags.sizes.first() {
        settings = settings.size(size.width, size.height);
    }
    let mut model = output::load_model(artifact)?;

    for index in 0..arguments.count {
        let file = arguments.output_file(index)?;
        let settings = settings.clone().seed(arguments.seed.wrapping_add(index.into()));
        let bar = ProgressBar::no_length();
        let title = if arguments.count == 1 {
            "painting".into()
        } else {
            format!("painting {} of {}", index + 1, arguments.count)
        };
        let picture = model.generate_with(&settings, |progress| {
            show(&bar, progress, &title);
            ControlFlow::Continue(())
        });
        bar.finish_and_clear();
        let Picture { width, height, pixels, seed, sampler, steps, .. } = picture?;
        let size = Size { width, height };
        let parameters = format!("Steps: {steps}, Sampler: {sampler}, Seed: {seed}, Size: {size}, {origin}");
        file.save(&picture_file::encode(size, &pixels, parameters)?)?;
    }
    Ok(())
}

fn show(bar: &ProgressBar, progress: Progress, title: &str) {
    let (message, counts, done, total) = match progress {
        Progress::Loading { done, total, .. } => ("loading", "{bytes}/{total_bytes}", done, total),
        Progress::Sampling { done, total, .. } => (title, "step {pos}/{len}", done, total),
        _ => return,
    };
    if done == 0 {
        bar.set_style(bar_style(counts));
        bar.set_length(total);
        bar.reset();
        bar.set_message(message.to_owned());
    }
    bar.set_position(done);
}

/// `out.png` as `out-3.png`, padded so that the names sort.
fn numbered(path: &Path, index: u32, count: u32) -> PathBuf {
    if count == 1 {
        return path.into();
    }
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{index:0digits$}", digits = (count - 1).to_string().len()));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

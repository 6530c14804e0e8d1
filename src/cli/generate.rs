//! `diffc generate`

use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, DECODER, DENOISER, ENCODER, Tools};

use super::flags::{CompileFlags, MODEL_HELP};
use super::output;
use super::output_file::OutputFile;
use super::paint::{Painting, PictureFlags};
use super::tuning::TuningFlags;
use super::{artifact, cache, picture_file, round_trip};
use crate::emit::Platform;
use crate::models::{Model, Stage};
use crate::{Error, Options, Result, Size, Target};

/// Paint pictures with a model or an artifact
///
/// A model is compiled first, into a cache that later runs reuse. The same model, seed, sampler and
/// steps give the picture that diffusers' pipeline gives with a CPU generator.
///
/// With --image, Stable Diffusion edits that picture. An autoencoder alone encodes it and decodes the result, which shows what it loses.
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MODEL|DIR", help = format!("{MODEL_HELP}; or a folder from `diffc compile`"))]
    model: PathBuf,

    /// The PNG to write. With --count above 1, each name gets its number: out-0.png, out-1.png
    #[arg(short, long, value_name = "FILE.png")]
    output: PathBuf,

    /// How many pictures to paint
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,

    /// Keep within this much device memory, by loading stages again for each picture
    #[arg(long, value_name = "MiB")]
    max_memory: Option<u32>,

    #[command(flatten)]
    picture: PictureFlags,

    #[command(flatten)]
    flags: CompileFlags,

    #[command(flatten)]
    tuning: TuningFlags,
}

impl Arguments {
    fn output_file(&self, index: u32) -> Result<OutputFile> {
        let inputs = [&self.model].into_iter().chain(self.flags.inputs()).chain(self.picture.inputs());
        OutputFile::new(&numbered(&self.output, index, self.count), inputs)
    }

    /// Whether the stages are an autoencoder's alone. Fails if they cannot do what the flags ask for.
    fn is_round_trip(&self, stages: &[&str]) -> Result<bool> {
        let (encodes, decodes) = (stages.contains(&ENCODER), stages.contains(&DECODER));
        let problem = match (self.picture.is_edit(), encodes, decodes) {
            _ if stages.iter().any(|stage| ![ENCODER, DECODER].contains(stage)) => return Ok(false),
            _ if self.picture.needs_a_denoiser() => {
                "is an autoencoder, which takes no prompt, mask or strength; give it as --vae to a model with a UNet"
            }
            (true, true, true) if self.count > 1 => "has one round trip for each picture; leave out --count",
            (true, true, true) => return Ok(true),
            (false, true, true) => {
                "is an autoencoder, which does not paint from noise; give --image a picture for its round trip"
            }
            (_, true, false) => {
                "has no `vae_decoder` stage, which a round trip of --image needs; `diffc run` can run its encoder"
            }
            (_, false, _) => {
                "has no `vae_encoder` stage, which a round trip of --image needs; `diffc run` can run its decoder"
            }
        };
        Err(Error::Options(format!("{:?} {problem}", self.model)))
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    arguments.output_file(0)?;
    arguments.flags.size()?;
    let painting = Painting::read(&arguments.picture)?;
    if artifact::is_meant(&arguments.model) {
        arguments.flags.refuse_for_artifact()?;
        arguments.tuning.refuse_for_artifact()?;
        return produce(&arguments, &painting, &arguments.model, None);
    }

    let picture_size =
        painting.image.as_ref().map(|image| Size { width: image.width(), height: image.height() });
    let options = Options { picture_size, ..arguments.flags.options(Target::Native) };
    let model = Model::load(&arguments.model, &options)?;
    if !arguments.is_round_trip(&model.stages.iter().map(Stage::name).collect::<Vec<_>>())? {
        model.check(&painting.sizeless())?;
    }
    if let Some(why) = model.lacks_weights() {
        return Err(Error::Options(format!(
            "{:?} has no weights ({why}); give --weights or --random-weights",
            arguments.model
        )));
    }
    output::note_report(&model.report);
    let mut platform = Platform::new(options.target)?;
    arguments.tuning.apply(&model, &mut platform, &options)?;
    let entry = cache::Entry::new(&model, platform, &options)?;
    let name = arguments.model.file_name().map(|name| name.to_string_lossy());
    let produce = || produce(&arguments, &painting, &entry.folder, name.as_deref());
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
    painting: &Painting<'_>,
    folder: &Path,
    model_name: Option<&str>,
) -> Result<()> {
    let (artifact, wanted) = (Artifact::open(folder)?, arguments.flags.size()?);
    // It ends each picture's record of its settings.
    let mut origin = format!("Precision: {}", artifact.index.precision);
    if let Some(name) = model_name {
        origin += &format!(", Model: {}", serde_json::Value::from(name));
    }
    let stages: Vec<&str> = artifact.index.stages.iter().map(|stage| stage.name.as_str()).collect();
    let is_round_trip = arguments.is_round_trip(&stages)?;
    let mut model = artifact::open_and_announce(folder)?;
    if let Some(mebibytes) = arguments.max_memory {
        model.limit_memory(u64::from(mebibytes) << 20);
    }
    if arguments.count == 1 {
        Tools(&mut model).keep_one_stage();
    }

    if let Some(image) = painting.image.as_ref().filter(|_| is_round_trip) {
        if arguments.picture.chooses_a_schedule() {
            output::note("note: a round trip does not sample, so --steps and --sampler have no effect");
        }
        let (size, pixels) = round_trip::run(&artifact, &mut model, image, wanted)?;
        return arguments.output_file(0)?.save(&picture_file::encode(
            size,
            &pixels,
            format!("Size: {size}, {origin}"),
        )?);
    }
    let settings = painting.settings(artifact.index.sampling()?, artifact.stage(DENOISER)?, wanted)?;
    for index in 0..arguments.count {
        let file = arguments.output_file(index)?;
        file.save(&painting.paint(&mut model, &settings, (index, arguments.count), &origin)?)?;
    }
    Ok(())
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

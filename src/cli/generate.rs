//! `diffc generate`

use std::path::{Path, PathBuf};

use diffc_runtime::internal::recipe::Recipe;
use diffc_runtime::internal::{Artifact, Tools};

use super::flags::{CompileFlags, MODEL_HELP};
use super::output;
use super::paint::{Painting, PictureFlags};
use super::tuning::TuningFlags;
use super::{artifact, cache};
use crate::build;
use crate::files::{Inputs, OutputFile, Place, written};
use crate::models::Model;
use crate::{Error, Failure, Options, Result, Size, Target};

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

    /// Keep within this much device memory, by loading stages again for each picture [default: a guess from the device]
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
    /// The place of each picture.
    fn places(&self) -> Result<Vec<Place>> {
        let mut places = vec![Place::new(&numbered(&self.output, 0, self.count))?];
        for index in 1..self.count {
            places.push(places[0].sibling(&numbered(&self.output, index, self.count))?);
        }
        let extension = self.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if ["jpg", "jpeg", "webp", "avif", "gif", "bmp", "tif", "tiff"].contains(&extension.as_str()) {
            output::note(&format!(
                "note: the picture is written as a PNG, though its name ends in .{extension}"
            ));
        }
        Ok(places)
    }

    /// Fails if the recipe is a round trip, which does not sample, and the flags ask for anything else.
    fn check_round_trip(&self, recipe: Option<&Recipe>) -> Result<()> {
        if recipe.is_none_or(|recipe| recipe.sampling.is_some()) {
            return Ok(());
        }
        let problem = if self.picture.needs_a_denoiser() {
            "is an autoencoder, which takes no prompt, mask or strength; give it as --vae to a model with a UNet"
        } else if !self.picture.is_edit() {
            "is an autoencoder, which does not paint from noise; give --image a picture for its round trip"
        } else if self.count > 1 {
            "has one round trip for each picture; leave out --count"
        } else {
            return Ok(());
        };
        Err(Failure::options(format!("{:?} {problem}", self.model)))
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let places = arguments.places()?;
    arguments.flags.size()?;
    let painting = Painting::read(&arguments.picture)?;
    if artifact::is_meant(&arguments.model) {
        arguments.flags.refuse_for_artifact()?;
        arguments.tuning.refuse_for_artifact()?;
        let inputs = Inputs::of_files(arguments.picture.inputs()).and_artifact(&arguments.model);
        return produce(&arguments, &painting, &files_at(places, &inputs)?, &arguments.model, None);
    }

    let picture_size =
        painting.image.as_ref().map(|image| Size { width: image.width(), height: image.height() });
    let options = Options { picture_size, ..arguments.flags.options(Target::Native) };
    let model = Model::load(&arguments.model, options.request())?;
    arguments.check_round_trip(model.recipe.as_ref())?;
    model.check(&painting.sizeless())?;
    if let Some(why) = model.lacks_weights() {
        return Err(Failure::options(format!(
            "{:?} has no weights ({why}); give --weights or --random-weights",
            arguments.model
        )));
    }
    let inputs = model.inputs.iter().chain(arguments.picture.inputs()).chain(arguments.tuning.file());
    let files = files_at(places, &Inputs::of_files(inputs))?;
    output::note_report(&model.report);
    let mut platform = build::platform(options.target)?;
    let program = model.program();
    platform.admit(&program)?;
    arguments.tuning.apply(&model, &program, &mut platform, &options)?;
    let entry = cache::Entry::new(&model, platform, &options)?;
    let name = arguments.model.file_name().map(|name| name.to_string_lossy());
    let produce = || {
        let _in_use = entry.take_into_use();
        produce(&arguments, &painting, &files, &entry.folder, name.as_deref())
    };
    if entry.folder.exists() && options.dump_ir.is_none() {
        let damaged = match written::first_damaged(&entry.folder) {
            Some(file) => file,
            None => match produce() {
                Err(Failure {
                    error: Error::Runtime(diffc_runtime::Error::Damaged { file, .. }), ..
                }) => file,
                outcome => return outcome,
            },
        };
        output::note(&format!("note: {damaged:?} in the cache is damaged"));
    }
    entry.compile()?;
    produce()
}

fn files_at(places: Vec<Place>, inputs: &Inputs) -> Result<Vec<OutputFile>> {
    places.into_iter().map(|place| place.apart_from(inputs)).collect()
}

fn save(file: &OutputFile, png: &[u8]) -> Result<()> {
    file.write(png)?;
    output::print_saved("", file)
}

fn produce(
    arguments: &Arguments,
    painting: &Painting<'_>,
    files: &[OutputFile],
    folder: &Path,
    model_name: Option<&str>,
) -> Result<()> {
    let artifact = Artifact::open(folder)?;
    // It ends each picture's record of its settings.
    let mut origin = format!("Precision: {}", artifact.index.precision);
    if let Some(name) = model_name {
        origin += &format!(", Model: {}", serde_json::Value::from(name));
    }
    let recipe = artifact.index.recipe()?;
    arguments.check_round_trip(Some(recipe))?;
    let mut model = artifact::open_and_announce(folder)?;
    if let Some(mebibytes) = arguments.max_memory {
        model.limit_memory(u64::from(mebibytes) << 20);
    }
    if arguments.count == 1 {
        Tools(&mut model).keep_one_stage();
    }

    let settings = painting.settings(recipe, arguments.flags.size()?)?;
    for (index, file) in (0..).zip(files) {
        save(file, &painting.paint(&mut model, &settings, (index, arguments.count), &origin)?)?;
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

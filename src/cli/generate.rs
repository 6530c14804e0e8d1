//! `diffc generate`

use std::path::{Path, PathBuf};
use std::time::Instant;

use diffc_runtime::internal::recipe::Recipe;
use diffc_runtime::internal::{Artifact, Tools, check_settings};
use image::{DynamicImage, ImageFormat};

use super::flags::{CompileFlags, MODEL_HELP};
use super::like::{Likeness, Origin};
use super::paint::{Painting, PictureFlags};
use super::tuning::TuningFlags;
use super::{artifact, cache, output, picture_file};
use crate::build;
use crate::files::{Inputs, OutputFile, Place, written};
use crate::models::Model;
use crate::{Error, Failure, Options, Result, Size, Target};

const MOST_PICTURES: usize = 10_000;

/// Paint pictures with a model or an artifact
///
/// A model is compiled first, into a cache that later runs reuse. The same model, seed, sampler and
/// steps give the picture that diffusers' pipeline gives with a CPU generator.
///
/// With --image, Stable Diffusion edits that picture, and with --reference FLUX.2 does. An upscaler enlarges it. An autoencoder alone encodes it and decodes the result, which shows what it loses.
#[derive(clap::Args)]
#[command(mut_arg("sizes", |size| size.help("The picture's size in pixels, or an upscaler's tile's [default: the model's own]")))]
#[command(mut_args(|flag| super::flags::arrange(flag, &["output", "prompt", "negative", "seed", "steps", "guidance", "size", "image", "lora", "precision"])))]
pub(super) struct Arguments {
    #[arg(value_name = "MODEL|DIR", help = format!("{MODEL_HELP}; or a folder from `diffc compile`"))]
    model: PathBuf,

    /// The picture to write: a JPEG or a WebP by its extension, or else a PNG. With several, each name gets its number: out-0.png, out-1.png
    #[arg(short, long, value_name = "FILE.png")]
    output: PathBuf,

    /// How many pictures to paint of each prompt
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=MOST_PICTURES as i64))]
    count: u32,

    /// Keep within this much device memory, by loading stages again for each picture, or some weights for each step [default: a guess from the device]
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
    fn places(&self, prompts: usize) -> Result<Vec<Place>> {
        let count = prompts * self.count as usize;
        if count > MOST_PICTURES {
            let message = format!(
                "that is {count} pictures, and the limit is {MOST_PICTURES}; give fewer prompts, or a lower --count"
            );
            return Err(Failure::options(message).with_limit(MOST_PICTURES as u64));
        }
        let mut places = vec![Place::new(&numbered(&self.output, 0, count))?];
        for index in 1..count {
            places.push(places[0].sibling(&numbered(&self.output, index, count))?);
        }
        Ok(places)
    }

    /// Fails if the recipe is an upscaler's or a round trip, which do not sample, and the flags ask for anything else.
    fn check_round_trip(&self, recipe: Option<&Recipe>) -> Result<()> {
        let Some(recipe) = recipe.filter(|recipe| recipe.sampling.is_none()) else { return Ok(()) };
        let problem = if recipe.tiles.is_some() {
            if self.picture.is_edit() && !self.picture.needs_a_denoiser() && self.count == 1 {
                return Ok(());
            }
            "takes a picture to a picture; give it --image, and no prompt, mask, strength or count"
        } else if self.picture.needs_a_denoiser() {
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

/// What every picture of a run has in common.
struct Run<'a> {
    arguments: &'a Arguments,
    painting: Painting<'a>,
    likeness: Option<Likeness>,
    format: ImageFormat,
}

pub(super) fn run(mut arguments: Arguments) -> Result<()> {
    let start = Instant::now();
    arguments.flags.size()?;
    let is_artifact = artifact::is_meant(&arguments.model);
    let likeness =
        arguments.picture.like.as_deref().map(|path| Likeness::read(path, &arguments.model)).transpose()?;
    if let Some(likeness) = &likeness {
        likeness.fill_picture(&mut arguments.picture, &mut arguments.flags.sizes)?;
        if !is_artifact {
            likeness.fill_compile(&mut arguments.flags)?;
        }
    }
    let painting = Painting::read(&arguments.picture)?;
    let mut places = arguments.places(painting.prompts.len())?;
    let count = places.len();
    places.extend(arguments.picture.save_preview.as_deref().map(Place::new).transpose()?);
    let run =
        Run { arguments: &arguments, painting, likeness, format: picture_file::format_of(&arguments.output) };
    if is_artifact {
        arguments.flags.refuse_for_artifact()?;
        arguments.tuning.refuse_for_artifact()?;
        let inputs = Inputs::of_files(arguments.picture.inputs()).and_artifact(&arguments.model);
        run.produce(&files_at(places, &inputs)?, &arguments.model, None)?;
    } else {
        paint_with_model(&run, places)?;
    }
    let pictures = if count == 1 { "1 picture".into() } else { format!("{count} pictures") };
    output::note(&format!("painted {pictures} in {:.1} s", start.elapsed().as_secs_f64()));
    Ok(())
}

/// Compiles the model into the cache, unless it is there, and paints with that.
fn paint_with_model(run: &Run<'_>, places: Vec<Place>) -> Result<()> {
    let Run { arguments, painting, .. } = run;
    let size_of = |image: &DynamicImage| Size { width: image.width(), height: image.height() };
    let picture_size = painting.image.as_ref().or(painting.hints.first()).map(size_of);
    let reference_sizes = painting.references.iter().map(size_of).collect();
    let options = Options {
        picture_size,
        hires_size: arguments.picture.add_ons.hires,
        reference_sizes,
        ..arguments.flags.options(Target::Native)
    };
    let model = Model::load(&arguments.model, options.request())?;
    arguments.check_round_trip(model.recipe.as_ref())?;
    painting.check(|settings| model.check(settings))?;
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
    let produce = || {
        let _in_use = entry.take_into_use();
        run.produce(&files, &entry.folder, Some(&model))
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

impl Run<'_> {
    /// Paints with the artifact in a folder. `source` is the model that it was just compiled from. Any file for
    /// previews comes after those of the pictures.
    fn produce(&self, files: &[OutputFile], folder: &Path, source: Option<&Model>) -> Result<()> {
        let Self { arguments, painting, .. } = self;
        let (files, previews) =
            files.split_at(files.len() - usize::from(arguments.picture.save_preview.is_some()));
        let artifact = Artifact::open(folder)?;
        let recipe = artifact.index.recipe()?;
        arguments.check_round_trip(Some(recipe))?;
        let mut origin = Origin::new(&arguments.output, &arguments.picture, &artifact.index.precision)?;
        match source {
            Some(model) => origin.add_model(&arguments.model, model, &arguments.flags)?,
            None => origin.add_artifact(&artifact.index),
        }
        if let Some(likeness) = &self.likeness {
            likeness.note_differences(&origin.record);
        }
        let notes =
            painting.check(|settings| Ok(check_settings(recipe, settings, &|own| artifact.table(own))?))?;

        let mut model = artifact::open_and_announce(folder)?;
        notes.iter().for_each(|note| output::note(&format!("note: {note}")));
        if let Some(mebibytes) = arguments.max_memory {
            model.limit_memory(u64::from(mebibytes) << 20);
        }
        if files.len() == 1 && previews.is_empty() && arguments.picture.add_ons.hires.is_none() {
            Tools(&mut model).keep_one_stage();
        }
        let settings = painting.settings(recipe, arguments.flags.size()?)?;
        for (index, file) in files.iter().enumerate() {
            let (picture, mut record) =
                painting.paint(&mut model, recipe, &settings, previews.first(), (index, files.len()))?;
            record.append(&origin.record);
            file.write(picture_file::encode(&picture, self.format, &record)?)?;
            output::print_saved("", file)?;
        }
        Ok(())
    }
}

/// `out.png` as `out-3.png`, padded so that the names sort.
fn numbered(path: &Path, index: usize, count: usize) -> PathBuf {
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

//! `diffc generate`

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, INDEX_FILE};
use diffc_runtime::{Picture, Progress, Sampler, Settings};
use indicatif::ProgressBar;

use super::cache;
use super::flags::{CompileFlags, MODEL_HELP};
use super::output::{self, OutputFile};
use crate::models::Model;
use crate::progress::bar_style;
use crate::{Error, Result, Target};

/// Paint pictures with a model or an artifact
///
/// A model is compiled first, into a cache that later runs reuse. The same model, seed, sampler and
/// steps give the picture that diffusers' pipeline gives with a CPU generator.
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

    #[command(flatten)]
    flags: CompileFlags,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    OutputFile::new(&arguments.output)?;
    if arguments.flags.sizes.len() > 1 {
        return Err(Error::Options("`generate` paints at one size; give --size once".into()));
    }
    if arguments.model.join(INDEX_FILE).exists() {
        arguments.flags.refuse_for_artifact()?;
        return paint(&arguments, &arguments.model, None);
    }

    let options = arguments.flags.options(Target::Native);
    let model = Model::load(&arguments.model, &options)?;
    if model.lacks_weights() {
        return Err(Error::Options(format!(
            "{:?} has no weights; give --weights or --random-weights",
            arguments.model
        )));
    }
    output::note_report(&model.report);
    let entry = cache::Entry::new(&model, &options)?;
    let name = arguments.model.file_name().map(|name| name.to_string_lossy());
    if entry.is_filled() && options.dump_ir.is_none() {
        match paint(&arguments, &entry.folder, name.as_deref()) {
            Err(Error::Runtime(diffc_runtime::Error::Damaged { file, .. })) => {
                output::note(&format!("note: {file:?} in the cache is damaged"))
            }
            outcome => return outcome,
        }
    }
    entry.compile()?;
    paint(&arguments, &entry.folder, name.as_deref())
}

fn paint(arguments: &Arguments, artifact: &Path, model_name: Option<&str>) -> Result<()> {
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
    let precision = Artifact::open(artifact)?.index.precision;
    let mut model = output::load_model(artifact)?;

    for index in 0..arguments.count {
        let file = OutputFile::new(&numbered(&arguments.output, index, arguments.count))?;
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
        let png = encode(&picture?, &precision, model_name);
        file.save(
            &png.map_err(|error| Error::Internal(format!("a picture could not be encoded: {error}")))?,
        )?;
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

/// A PNG that records its settings under `parameters`, where other diffusion tools keep theirs.
fn encode(
    picture: &Picture,
    precision: &str,
    model_name: Option<&str>,
) -> Result<Vec<u8>, png::EncodingError> {
    let &Picture { width, height, seed, sampler, steps, .. } = picture;
    let mut parameters = format!(
        "Steps: {steps}, Sampler: {sampler}, Seed: {seed}, Size: {width}x{height}, Precision: {precision}"
    );
    if let Some(name) = model_name {
        parameters += &format!(", Model: {}", serde_json::Value::from(name));
    }

    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(match picture.channels {
        1 => png::ColorType::Grayscale,
        2 => png::ColorType::GrayscaleAlpha,
        3 => png::ColorType::Rgb,
        _ => png::ColorType::Rgba,
    });
    encoder.add_text_chunk("Software".into(), concat!("diffc ", env!("CARGO_PKG_VERSION")).into())?;
    encoder.add_itxt_chunk("parameters".into(), parameters)?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&picture.pixels)?;
    writer.finish()?;
    Ok(bytes)
}

//! What `generate` paints: from flags to the runtime's settings, and from a picture to its record.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::str::FromStr;

use diffc_runtime::internal::recipe::{
    ControlKind, GUIDANCE, IMAGE, MASK, NEGATIVE, PROMPT, Process, REFERENCE, Recipe,
};
use diffc_runtime::internal::{Offer, spell_size};
use diffc_runtime::{Model, Picture, Preview, Progress, PromptSyntax, Settings};
use image::DynamicImage;
use indicatif::{ProgressBar, ProgressStyle};

use super::add_ons::AddOnFlags;
use super::flags::SettingFlags;
use super::record::Record;
use super::{output, picture_file};
use crate::files::OutputFile;
use crate::models::sizes::cropped;
use crate::progress::bar_style;
use crate::{Failure, Result, Size, source};

#[derive(clap::Args)]
#[command(next_help_heading = "Picture options")]
pub(super) struct PictureFlags {
    #[command(flatten)]
    pub(super) settings: SettingFlags,

    /// A text file with a prompt on each line, to paint them all with one load
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,

    /// The seed of the noise, or `random`, which is then printed. Picture i uses seed + i [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<Seed>,

    /// The PNG, JPEG or WebP picture to start from, or to enlarge
    #[arg(long, value_name = "FILE")]
    pub(super) image: Option<PathBuf>,

    /// How much of --image to repaint, up to 1 [default: 0.8; with --mask, 1]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    pub(super) strength: Option<f64>,

    /// A picture that is white where --image is to be repainted, or a copy of --image with that part erased
    #[arg(long, value_name = "FILE")]
    pub(super) mask: Option<PathBuf>,

    /// A picture to edit or draw on, for FLUX.2; may repeat. Without --size, the first gives the size
    #[arg(long = "reference", value_name = "FILE")]
    pub(super) references: Vec<PathBuf>,

    /// Take the settings that are stored in this picture. Other flags override them
    #[arg(long, value_name = "FILE")]
    pub(super) like: Option<PathBuf>,

    /// Write a PNG of the picture as it forms, which every step replaces
    #[arg(long, value_name = "FILE.png")]
    pub(super) save_preview: Option<PathBuf>,

    #[command(flatten)]
    pub(super) add_ons: AddOnFlags,
}

#[derive(Clone, Copy)]
pub(super) enum Seed {
    Given(u64),
    Random,
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("random") {
            return Ok(Self::Random);
        }
        text.parse().map(Self::Given).map_err(|_| "a seed is a whole number from 0 up, or `random`")
    }
}

impl PictureFlags {
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        let hints = self.add_ons.controls.iter().map(|(path, _)| path);
        let pictures = self.image.iter().chain(&self.mask).chain(&self.references).chain(hints);
        pictures.chain(&self.prompts).chain(&self.like)
    }

    pub(super) fn is_edit(&self) -> bool {
        self.image.is_some()
    }

    pub(super) fn needs_a_denoiser(&self) -> bool {
        let SettingFlags { prompt, negative, guidance, .. } = &self.settings;
        let has_text = prompt.is_some() || self.prompts.is_some() || negative.is_some() || guidance.is_some();
        has_text || self.mask.is_some() || self.strength.is_some()
    }

    fn chooses_a_schedule(&self) -> bool {
        let SettingFlags { steps, sampler, spacing, sigmas, .. } = self.settings;
        steps.is_some() || sampler.is_some() || spacing.is_some() || sigmas.is_some()
    }

    /// Each line of `--prompts` that is not blank, or else `--prompt` alone.
    fn read_prompts(&self) -> Result<Vec<Option<String>>> {
        let Some(path) = &self.prompts else { return Ok(vec![self.settings.prompt.clone()]) };
        let text = source::read_lines(path)?;
        let prompts: Vec<_> =
            text.lines().filter(|line| !line.trim().is_empty()).map(|line| Some(line.into())).collect();
        if prompts.is_empty() {
            return Err(Failure::options(format!("{path:?} has no prompts; write one on each line")));
        }
        Ok(prompts)
    }
}

/// The flags, with the files that they name.
pub(super) struct Painting<'a> {
    flags: &'a PictureFlags,
    /// There is at least one. `None` is the model's default.
    pub(super) prompts: Vec<Option<String>>,
    /// Of the first picture.
    seed: u64,
    pub(super) image: Option<DynamicImage>,
    mask: Option<DynamicImage>,
    pub(super) references: Vec<DynamicImage>,
    pub(super) hints: Vec<DynamicImage>,
}

impl<'a> Painting<'a> {
    pub(super) fn read(flags: &'a PictureFlags) -> Result<Self> {
        let seed = match flags.seed.unwrap_or(Seed::Given(0)) {
            Seed::Given(seed) => seed,
            Seed::Random => {
                // The page takes seeds of up to 32 bits.
                let seed = fastrand::u32(..).into();
                output::note(&format!("seed: {seed}"));
                seed
            }
        };
        let read = |path: &Option<PathBuf>| path.as_deref().map(picture_file::read).transpose();
        Ok(Self {
            flags,
            prompts: flags.read_prompts()?,
            seed,
            image: read(&flags.image)?,
            mask: read(&flags.mask)?,
            hints: flags.add_ons.read_hints()?,
            references: flags
                .references
                .iter()
                .map(|path| picture_file::read(path))
                .collect::<Result<_>>()?,
        })
    }

    /// The settings without references, and with empty pictures in place of the flags' others.
    fn sizeless(&self) -> Result<Settings> {
        let mut settings =
            self.flags.strength.into_iter().fold(self.flags.settings.values().settings(), Settings::strength);
        if self.image.is_some() {
            settings = settings.image(Vec::new());
        }
        if self.mask.is_some() {
            settings = settings.mask(Vec::new());
        }
        self.flags.add_ons.apply(settings, &self.hints)
    }

    /// Checks the settings with every prompt, and gives their notes, each once.
    pub(super) fn check(&self, check: impl Fn(&Settings) -> Result<Vec<String>>) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        let settings =
            self.references.iter().fold(self.sizeless()?, |settings, _| settings.reference(0, 0, Vec::new()));
        for (index, prompt) in self.prompts.iter().enumerate() {
            let outcome = check(&prompt.iter().fold(settings.clone(), Settings::prompt));
            if let (Err(_), Some(path)) = (&outcome, &self.flags.prompts) {
                output::note(&format!("note: prompt {} of {path:?} cannot be painted", index + 1));
            }
            for note in outcome? {
                if !notes.contains(&note) {
                    notes.push(note);
                }
            }
        }
        Ok(notes)
    }

    /// The settings and their size. That is the one that is `wanted`, else the picture's own if the recipe has that, else
    /// its first. An upscaler takes the picture at its own size.
    pub(super) fn settings(&self, recipe: &Recipe, wanted: Option<Size>) -> Result<(Settings, Size)> {
        self.note_surprises(recipe);
        let wanted = wanted.map(|size| (size.width, size.height));
        let mut image_size =
            self.image.as_ref().or(self.hints.first()).map(|image| (image.width(), image.height()));
        let mut settings = self.sizeless()?;
        if let Some(ControlKind::References { multiple, sizes, .. }) =
            recipe.controls.get(REFERENCE).map(|own| &own.kind)
        {
            for image in &self.references {
                let fitted = picture_file::fit_reference(image, *multiple, sizes)?;
                let Size { width, height } =
                    cropped(Size { width: fitted.width(), height: fitted.height() }, *multiple);
                image_size.get_or_insert((width, height));
                settings = settings.reference(fitted.width(), fitted.height(), fitted.into_raw());
            }
        }
        let (mut width, mut height) =
            recipe.size(wanted.or(image_size.filter(|size| recipe.sizes.contains(size))))?;
        if let (Some(_), Some(image)) = (&recipe.tiles, &self.image) {
            (width, height) = (image.width(), image.height());
        }
        let size = Size { width, height };

        if let Some(image) = &self.image
            && let Some(control) = recipe.controls.get(IMAGE)
            && let ControlKind::Picture { channels } = control.kind
        {
            if recipe.tiles.is_some() && channels % 2 == 1 && picture_file::is_transparent(image) {
                output::note("note: the model takes no transparency, so that is dropped");
            }
            let image = picture_file::resized(image, size, "picture");
            settings = settings.image(picture_file::bytes(&image, channels));
        }
        if let Some(mask) = self.mask.as_ref().filter(|_| recipe.controls.contains_key(MASK)) {
            settings = settings.mask(picture_file::mask_bytes(mask, size));
        }
        Ok((settings.size(width, height), size))
    }

    /// Says where the picture will follow diffusers, and yet is unlikely to be what was meant.
    fn note_surprises(&self, recipe: &Recipe) {
        let flags = &self.flags.settings;
        let Some(sampling) = &recipe.sampling else {
            if self.flags.chooses_a_schedule() {
                output::note("note: this model does not sample, so --steps and --sampler have no effect");
            }
            return;
        };
        if !recipe.controls.contains_key(PROMPT) {
            return;
        }
        if self.prompts[0].is_none() && default_text(recipe, PROMPT).is_none() {
            output::note("note: without --prompt, the prompt is empty");
        }
        if flags.negative.is_some()
            && let Some(control) = recipe.controls.get(GUIDANCE)
            && let ControlKind::Number { default, .. } = control.kind
        {
            let least = 1.0 - sampling.guidance_offset;
            if flags.guidance.map_or(default, f64::from) <= least {
                output::note(&format!("note: at a guidance of {least} or less, --negative has no effect"));
            } else if !sampling.guides {
                output::note(
                    "note: the model makes one prediction for each step, so --negative has no effect",
                );
            }
        }
        let sampler =
            flags.sampler.map_or_else(|| sampling.default_sampler.clone(), |sampler| sampler.to_string());
        if let Process::Diffusion { samplers, .. } = &sampling.process
            && let Some(Offer::Schedule(schedule)) = samplers.get(&sampler)
            && schedule.clip.is_some()
        {
            output::note(&format!(
                "note: {sampler} clips the latents, since the scheduler config does not set \"clip_sample\" to false"
            ));
        }
    }

    /// Paints one of `count` pictures, which take the prompts in turn. It also gives the record of its settings.
    pub(super) fn paint(
        &self,
        model: &mut Model,
        recipe: &Recipe,
        (settings, size): &(Settings, Size),
        previews: Option<&OutputFile>,
        (index, count): (usize, usize),
    ) -> Result<(Picture, Record)> {
        let prompt = &self.prompts[index * self.prompts.len() / count];
        let settings =
            prompt.iter().fold(settings.clone().seed(self.seed.wrapping_add(index as u64)), Settings::prompt);
        let bar = ProgressBar::no_length();
        let title = if count == 1 { "painting".into() } else { format!("painting {} of {count}", index + 1) };
        let unit = if recipe.tiles.is_some() { "tile {pos}/{len}" } else { "step {pos}/{len}" };
        let unsaved = RefCell::new(None);
        let mut save = |preview: Preview| {
            let saved = previews.map(|file| file.write(picture_file::encode_preview(preview)?));
            unsaved.replace(saved.and_then(Result::err));
        };
        let on_progress = |progress| {
            show(&bar, progress, &title, unit);
            if unsaved.borrow().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let picture = model.paint(&settings, on_progress, previews.and(Some(&mut save)));
        bar.finish_and_clear();
        unsaved.take().map_or(Ok(()), Err)?;
        let picture = picture?;

        let flags = &self.flags.settings;
        let mut record = Record::default();
        if picture.steps == 0 {
            // A model that does not sample has no settings but its size.
            record.add("Size", Some(Size { width: picture.width, height: picture.height }));
            record.add("Tile", recipe.tiles.as_ref().map(|_| spell_size(recipe.sizes[0])));
            return Ok((picture, record));
        }
        record.prompt = prompt.clone().or(default_text(recipe, PROMPT));
        record.negative = flags.negative.clone().or(default_text(recipe, NEGATIVE));
        record.add("Steps", Some(picture.steps));
        record.add("Sampler", Some(picture.sampler));
        record.add("Schedule type", flags.sigmas);
        record.add("CFG scale", picture.guidance);
        record.add("Seed", Some(picture.seed));
        record.add("Size", Some(size));
        record.add("Denoising strength", picture.strength);
        record.add("Spacing", flags.spacing);
        let own_syntax = recipe.prompt_syntax.filter(|&syntax| syntax != PromptSyntax::Plain);
        record.add("Prompt syntax", flags.prompt_syntax.or(own_syntax));
        self.flags.add_ons.record(&mut record);
        Ok((picture, record))
    }
}

fn default_text(recipe: &Recipe, control: &str) -> Option<String> {
    let ControlKind::Text { default } = &recipe.controls.get(control)?.kind else { return None };
    Some(default.clone()).filter(|text| !text.is_empty())
}

fn show(bar: &ProgressBar, progress: Progress, title: &str, unit: &str) {
    let (message, counts, done, total) = match progress {
        Progress::Loading { done, total, .. } => ("loading", "{bytes}/{total_bytes}", done, total),
        Progress::Sampling { done, total, .. } => (title, unit, done, total),
        Progress::Encoding { .. } => return announce(bar, "encoding"),
        Progress::Decoding { .. } => return announce(bar, "decoding"),
        // A note follows, which needs the line.
        Progress::Repeating { .. } => return bar.finish_and_clear(),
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

fn announce(bar: &ProgressBar, work: &'static str) {
    bar.set_style(ProgressStyle::default_spinner());
    bar.reset();
    bar.set_message(work);
}

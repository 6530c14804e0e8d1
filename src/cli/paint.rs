//! What `generate` paints: from flags to the runtime's settings, and from a picture to a PNG.

use std::ops::ControlFlow;
use std::path::PathBuf;

use diffc_runtime::internal::Offer;
use diffc_runtime::internal::recipe::{ControlKind, GUIDANCE, IMAGE, PROMPT, Process, Recipe};
use diffc_runtime::{Model, Picture, Progress, Sampler, Settings};
use image::DynamicImage;
use indicatif::{ProgressBar, ProgressStyle};

use super::{output, picture_file};
use crate::progress::bar_style;
use crate::{Result, Size};

#[derive(clap::Args)]
#[command(next_help_heading = "Picture options")]
pub(super) struct PictureFlags {
    /// What to paint
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// What to steer away from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative: Option<String>,

    /// The seed of the noise. Picture i uses seed + i
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// How many denoising steps to take [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,

    /// How hard to steer towards the prompt; 1 or less is no guidance [default: 7.5]
    #[arg(long, value_name = "G", allow_negative_numbers = true)]
    guidance: Option<f32>,

    /// ddpm, ddim, pndm, euler, euler-a, dpm++2m, dpm++2m-karras or lcm [default: the model's own]
    #[arg(long, value_name = "NAME")]
    sampler: Option<Sampler>,

    /// The PNG, JPEG or WebP picture to start from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,

    /// How much of --image to repaint, up to 1 [default: 0.8; with --mask, 1]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    strength: Option<f64>,

    /// A picture that is white where --image is to be repainted, and black where it is kept
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
}

impl PictureFlags {
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.image.iter().chain(&self.mask)
    }

    pub(super) fn is_edit(&self) -> bool {
        self.image.is_some()
    }

    pub(super) fn needs_a_denoiser(&self) -> bool {
        let has_text = self.prompt.is_some() || self.negative.is_some() || self.guidance.is_some();
        has_text || self.mask.is_some() || self.strength.is_some()
    }

    fn chooses_a_schedule(&self) -> bool {
        self.steps.is_some() || self.sampler.is_some()
    }
}

/// The flags, with the pictures that they name.
pub(super) struct Painting<'a> {
    flags: &'a PictureFlags,
    pub(super) image: Option<DynamicImage>,
    mask: Option<DynamicImage>,
}

impl<'a> Painting<'a> {
    pub(super) fn read(flags: &'a PictureFlags) -> Result<Self> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(picture_file::read).transpose();
        Ok(Self { flags, image: read(&flags.image)?, mask: read(&flags.mask)? })
    }

    /// The settings, with empty pictures in place of the flags' own.
    pub(super) fn sizeless(&self) -> Settings {
        let flags = self.flags;
        let mut settings = Settings::default();
        if let Some(prompt) = &flags.prompt {
            settings = settings.prompt(prompt);
        }
        if let Some(negative) = &flags.negative {
            settings = settings.negative(negative);
        }
        if let Some(steps) = flags.steps {
            settings = settings.steps(steps);
        }
        if let Some(guidance) = flags.guidance {
            settings = settings.guidance(guidance);
        }
        if let Some(sampler) = flags.sampler {
            settings = settings.sampler(sampler);
        }
        if let Some(strength) = flags.strength {
            settings = settings.strength(strength);
        }
        if self.image.is_some() {
            settings = settings.image(Vec::new());
        }
        if self.mask.is_some() {
            settings = settings.mask(Vec::new());
        }
        settings
    }

    /// The settings at the size that is `wanted`, else at the picture's own if the recipe has that, else at its
    /// first.
    pub(super) fn settings(&self, recipe: &Recipe, wanted: Option<Size>) -> Result<Settings> {
        self.note_surprises(recipe);
        let wanted = wanted.map(|size| (size.width, size.height));
        let image_size = self.image.as_ref().map(|image| (image.width(), image.height()));
        let (width, height) =
            recipe.size(wanted.or(image_size.filter(|size| recipe.sizes.contains(size))))?;
        let size = Size { width, height };

        let mut settings = self.sizeless();
        if let Some(image) = &self.image
            && let Some(control) = recipe.controls.get(IMAGE)
            && let ControlKind::Picture { channels } = control.kind
        {
            let image = picture_file::resized(image, size, "picture");
            settings = settings.image(picture_file::bytes(&image, channels));
        }
        if let Some(mask) = &self.mask {
            let mask = picture_file::resized(mask, size, "mask").to_luma8().into_raw();
            if mask.iter().all(|&byte| (byte < 128) == (mask[0] < 128)) {
                let (shade, effect) =
                    if mask[0] < 128 { ("black", "nothing") } else { ("white", "everything") };
                output::note(&format!(
                    "note: the mask is all {shade}, so {effect} is repainted; its transparency does not count"
                ));
            }
            settings = settings.mask(mask);
        }
        Ok(settings.size(width, height))
    }

    /// Says where the picture will follow diffusers, and yet is unlikely to be what was meant.
    fn note_surprises(&self, recipe: &Recipe) {
        let flags = self.flags;
        let Some(sampling) = &recipe.sampling else {
            if flags.chooses_a_schedule() {
                output::note("note: a round trip does not sample, so --steps and --sampler have no effect");
            }
            return;
        };
        if !recipe.controls.contains_key(PROMPT) {
            return;
        }
        if flags.prompt.is_none() {
            output::note("note: without --prompt, the prompt is empty");
        }
        if flags.negative.is_some()
            && let Some(control) = recipe.controls.get(GUIDANCE)
            && let ControlKind::Number { default, .. } = control.kind
            && flags.guidance.map_or(default, f64::from) <= 1.0
        {
            output::note("note: at a guidance of 1 or less, --negative has no effect");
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

    /// The PNG of one of `count` pictures. `origin` ends its record of its settings.
    pub(super) fn paint(
        &self,
        model: &mut Model,
        settings: &Settings,
        (index, count): (u32, u32),
        origin: &str,
    ) -> Result<Vec<u8>> {
        let settings = settings.clone().seed(self.flags.seed.wrapping_add(index.into()));
        let bar = ProgressBar::no_length();
        let title = if count == 1 { "painting".into() } else { format!("painting {} of {count}", index + 1) };
        let picture = model.generate_with(&settings, |progress| {
            show(&bar, progress, &title);
            ControlFlow::Continue(())
        });
        bar.finish_and_clear();

        let Picture { width, height, pixels, seed, sampler, steps, guidance, strength, .. } = picture?;
        let size = Size { width, height };
        if steps == 0 {
            // A round trip has no settings but its size.
            return picture_file::encode(size, &pixels, format!("Size: {size}, {origin}"));
        }
        let record = [
            self.flags.prompt.as_ref().map(|prompt| format!("{prompt}\n")),
            self.flags.negative.as_ref().map(|negative| format!("Negative prompt: {negative}\n")),
            Some(format!("Steps: {steps}, Sampler: {sampler}, ")),
            guidance.map(|guidance| format!("CFG scale: {guidance}, ")),
            Some(format!("Seed: {seed}, Size: {size}, ")),
            strength.map(|strength| format!("Denoising strength: {strength}, ")),
            Some(origin.into()),
        ];
        picture_file::encode(size, &pixels, record.into_iter().flatten().collect())
    }
}

fn show(bar: &ProgressBar, progress: Progress, title: &str) {
    let (message, counts, done, total) = match progress {
        Progress::Loading { done, total, .. } => ("loading", "{bytes}/{total_bytes}", done, total),
        Progress::Sampling { done, total, .. } => (title, "step {pos}/{len}", done, total),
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

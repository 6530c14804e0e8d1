//! The flags that choose a model's add-ons when painting: hints, adapters and a second pass.

use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{OsStringValueParser, TypedValueParser};
use diffc_runtime::{Hint, Hires, Settings};
use image::DynamicImage;

use super::flags::with_number;
use super::picture_file;
use super::record::Record;
use crate::{Failure, Result, Size};

#[derive(clap::Args)]
#[command(next_help_heading = "Add-ons")]
pub(super) struct AddOnFlags {
    /// The picture that a ControlNet steers by, and how hard [default: 1]. Give one for each ControlNet, in order
    #[arg(long = "control", value_name = "FILE[:SCALE]", value_parser = OsStringValueParser::new().map(with_number))]
    pub(super) controls: Vec<(PathBuf, f32)>,

    /// The share of the steps in which a ControlNet steers. Give one for all, or one for each [default: 0:1]
    #[arg(long = "control-range", value_name = "START:END")]
    pub(super) ranges: Vec<StepRange>,

    #[command(flatten)]
    pub(super) adapters: AdapterFlags,

    /// Enlarge the picture to this size, and repaint its detail in a second pass
    #[arg(long, value_name = "WxH")]
    pub(super) hires: Option<Size>,

    /// How much the second pass repaints, up to 1 [default: 0.5]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    pub(super) hires_strength: Option<f64>,

    /// The steps of the second pass's whole schedule [default: as --steps]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) hires_steps: Option<u32>,
}

#[derive(clap::Args)]
pub(super) struct AdapterFlags {
    /// One of the model's adapters, at a weight of 1 unless one is given; may repeat
    #[arg(long = "with", value_name = "NAME[:WEIGHT]", value_parser = with_weight)]
    pub(super) chosen: Vec<(String, f32)>,
}

pub(super) fn with_weight(argument: &str) -> Result<(String, f32), &'static str> {
    let (name, weight) = argument.split_once(':').unwrap_or((argument, "1"));
    Ok((
        name.trim().into(),
        weight.trim().parse().map_err(|_| "the weight after the colon must be a number")?,
    ))
}

#[derive(Clone, Copy)]
pub(super) struct StepRange(f64, f64);

impl FromStr for StepRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let share = |text: &str| text.trim().parse().ok();
        let range = text.split_once(':').and_then(|(start, end)| Some(Self(share(start)?, share(end)?)));
        range.ok_or("a range is START:END, as shares of the steps, such as 0:0.5")
    }
}

impl AdapterFlags {
    pub(super) fn apply(&self, mut settings: Settings) -> Result<Settings> {
        for (index, (name, weight)) in self.chosen.iter().enumerate() {
            if self.chosen[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(Failure::options(format!(
                    "--with names {name:?} twice; give it once, with one weight"
                )));
            }
            settings = settings.adapter(name, *weight);
        }
        Ok(settings)
    }
}

impl AddOnFlags {
    pub(super) fn read_hints(&self) -> Result<Vec<DynamicImage>> {
        self.controls.iter().map(|(path, _)| picture_file::read(path)).collect()
    }

    /// `hints` are the pictures that the flags name.
    pub(super) fn apply(&self, settings: Settings, hints: &[DynamicImage]) -> Result<Settings> {
        if hints.is_empty() && !self.ranges.is_empty() {
            return Err(Failure::options("--control-range is for a hint; give --control one"));
        }
        if self.ranges.len() > 1 && self.ranges.len() != hints.len() {
            return Err(Failure::options(
                "give --control-range once for all ControlNets, or once for each --control",
            ));
        }
        let mut settings = self.adapters.apply(settings)?;
        for (index, (picture, &(_, scale))) in hints.iter().zip(&self.controls).enumerate() {
            let mut hint =
                Hint::new(picture.width(), picture.height(), picture_file::bytes(picture, 3)).scale(scale);
            if let Some(StepRange(start, end)) = self.range(index) {
                hint = hint.range(start, end);
            }
            settings = settings.control(hint);
        }
        match self.hires {
            Some(Size { width, height }) => {
                let hires = self.hires_strength.into_iter().fold(Hires::new(width, height), Hires::strength);
                Ok(settings.hires(self.hires_steps.into_iter().fold(hires, Hires::steps)))
            }
            None if self.hires_strength.is_some() || self.hires_steps.is_some() => Err(Failure::options(
                "--hires-strength and --hires-steps are for a second pass; give --hires its size",
            )),
            None => Ok(settings),
        }
    }

    fn range(&self, index: usize) -> Option<StepRange> {
        self.ranges.get(index).or(self.ranges.first()).copied()
    }

    /// Adds everything but the hints' files.
    pub(super) fn record(&self, record: &mut Record) {
        for (index, (_, scale)) in self.controls.iter().enumerate() {
            let range = self.range(index).map(|StepRange(start, end)| format!("{start}:{end}"));
            record.add(&format!("Control {} scale", index + 1), Some(scale));
            record.add(&format!("Control {} range", index + 1), range);
        }
        for (number, (name, weight)) in (1..).zip(&self.adapters.chosen) {
            record.add_text(&format!("With {number}"), &format!("{name}:{weight}"));
        }
        record.add("Hires resize", self.hires);
        record.add("Hires strength", self.hires_strength);
        record.add("Hires steps", self.hires_steps);
    }
}

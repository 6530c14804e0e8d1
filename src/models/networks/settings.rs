//! What the architectures' configs have in common: their limits, and the settings that are guessed.

use serde::Deserialize;
use serde_json::Value;

use crate::models::tensors::Tensors;
use crate::source::{Config, Problem};
use crate::{Result, Size};

pub(crate) const MAX_LEVELS: usize = 12;
pub(crate) const MAX_LAYERS_PER_BLOCK: usize = 256;
pub(crate) const MAX_CHANNELS: usize = 16_384;

/// Of attention's heads in CLIP, SD 2 and SDXL.
pub(crate) const HEAD_WIDTH: usize = 64;

const SAMPLE_SIZE: &str = "sample_size";

pub(crate) fn sample_size(config: &mut Config) -> Result<Option<Size>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a side, or [height, width]")]
    enum SampleSize {
        Square(u32),
        HeightWidth(u32, u32),
    }
    Ok(config.take(SAMPLE_SIZE, None)?.map(|size| match size {
        SampleSize::Square(side) => Size { width: side, height: side },
        SampleSize::HeightWidth(height, width) => Size { width, height },
    }))
}

/// Makes the config state a size, in its own units.
pub(crate) fn set_sample_size(config: &mut Config, size: Size, pixels_per_element: u32) {
    let [height, width] = [size.height, size.width].map(|side| side / pixels_per_element);
    config.set(SAMPLE_SIZE, if width == height { width.into() } else { [height, width].into() });
}

pub(crate) fn within(key: &'static str, value: usize, most: usize) -> Result<(), Problem> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    Err(Problem {
        key,
        words: format!("must be 1 to {most}, not {value}"),
        limit: (value > most).then_some(most),
    })
}

pub(crate) fn divides(key: &'static str, groups: usize, width: usize) -> Result<(), Problem> {
    if width.is_multiple_of(groups) {
        return Ok(());
    }
    Err(Problem { key, words: format!("is {groups}, which does not divide {width} channels"), limit: None })
}

/// A setting that shapes cannot tell: its key, the value taken, and whose value that is.
pub(crate) type Guess = (&'static str, Value, &'static str);

pub(crate) const CLASS_DEFAULT: &str = "the class's default";

/// The config of a file that has none: what its shapes show, and guesses, each of which is said.
pub(crate) fn inferred(
    tensors: &Tensors,
    seen: Vec<(&str, Value)>,
    guesses: Vec<Guess>,
    assumptions: &mut Vec<String>,
) -> Config {
    assumptions.extend(guesses.iter().map(|(key, value, whose)| format!("{key} is {value}, {whose}")));
    let settings = seen.into_iter().chain(guesses.into_iter().map(|(key, value, _)| (key, value)));
    Config::new(
        format!("the settings assumed for {:?}, which has no config.json beside it", tensors.file.path),
        settings.map(|(key, value)| (key.into(), value)).collect(),
    )
}

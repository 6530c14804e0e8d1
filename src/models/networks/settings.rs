//! What the architectures' configs have in common: their limits, and the settings that are guessed.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::models::tensors::Tensors;
use crate::source::{Config, Problem};
use crate::{Failure, Result, Size};

pub(crate) const MAX_LEVELS: usize = 12;
pub(crate) const MAX_LAYERS_PER_BLOCK: usize = 256;
pub(crate) const MAX_CHANNELS: usize = 16_384;
pub(crate) const MAX_HEAD_WIDTH: usize = 1024;

/// The width of one attention head in CLIP, SD 2 and SDXL.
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

/// Sets the config's `sample_size`. `size` is in pixels, and the config counts in elements of the network's input.
pub(crate) fn set_sample_size(config: &mut Config, size: Size, pixels_per_element: u32) {
    let height = size.height / pixels_per_element;
    let width = size.width / pixels_per_element;
    config.set(SAMPLE_SIZE, if width == height { width.into() } else { [height, width].into() });
}

/// Fails unless a setting's value is from 1 to `most`.
pub(crate) fn within(key: &'static str, value: usize, most: usize) -> Result<(), Problem> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    let limit = if value > most { Some(most) } else { None };
    Err(Problem { key, words: format!("must be 1 to {most}, not {value}"), limit })
}

/// Fails unless a setting shares the channels of a head among so many axes of rotation, in pairs.
pub(crate) fn rotary_axes(
    key: &'static str,
    widths: &[usize],
    axes: usize,
    head_width: usize,
) -> Result<(), Problem> {
    let are_pairs = widths.iter().all(|&width| width.is_multiple_of(2) && width <= MAX_HEAD_WIDTH);
    if widths.len() == axes && are_pairs && widths.iter().sum::<usize>() == head_width {
        return Ok(());
    }
    Err(Problem {
        key,
        words: format!("must be {axes} even numbers that add up to a head's {head_width}"),
        limit: None,
    })
}

/// The error for a list of levels that is empty, too long, or not as long as another list.
pub(crate) fn wrong_levels(config: &Config, key: &str, levels: usize, problem: &str) -> Failure {
    let failure = config.invalid(problem).with_setting(key);
    if levels > MAX_LEVELS { failure.with_limit(MAX_LEVELS as u64) } else { failure }
}

/// Fails unless a setting's number of groups divides a width.
pub(crate) fn divides(key: &'static str, groups: usize, width: usize) -> Result<(), Problem> {
    if width.is_multiple_of(groups) {
        return Ok(());
    }
    Err(Problem { key, words: format!("is {groups}, which does not divide {width} channels"), limit: None })
}

/// A setting that is read off a file's names and shapes: its key and its value.
pub(crate) type Seen = (&'static str, Value);

/// A setting that shapes cannot tell: its key, the value that is assumed, and words that say where that
/// comes from.
pub(crate) type Guess = (&'static str, Value, &'static str);

pub(crate) const CLASS_DEFAULT: &str = "the class's default";

/// Makes a config for a file that has none, from what its shapes show and from guesses. Each guess is added to
/// the assumptions.
pub(crate) fn inferred(
    tensors: &Tensors,
    seen: Vec<(&str, Value)>,
    guesses: Vec<Guess>,
    assumptions: &mut Vec<String>,
) -> Config {
    let mut settings = Map::new();
    for (key, value) in seen {
        settings.insert(key.into(), value);
    }
    for (key, value, source) in guesses {
        assumptions.push(format!("{key} is {value}, {source}"));
        settings.insert(key.into(), value);
    }
    let origin =
        format!("the settings assumed for {:?}, which has no config.json beside it", tensors.file.path);
    Config::new(origin, settings)
}

/// The width of each level of a UNet or an autoencoder. `blocks` is a path such as `down_blocks`.
pub(crate) fn level_widths(tensors: &Tensors, blocks: &str, levels: usize) -> Result<Vec<usize>> {
    let mut widths = Vec::new();
    for level in 0..levels {
        widths.push(tensors.extent(&format!("{blocks}.{level}.resnets.0.conv1.weight"), 0)?);
    }
    Ok(widths)
}

/// The class of each level's block. It is `plain`, with `Attn` before it where the block has attention.
pub(crate) fn block_types(tensors: &Tensors, blocks: &str, levels: usize, plain: &str) -> Vec<String> {
    let mut types = Vec::new();
    for level in 0..levels {
        let attends = tensors.has(&format!("{blocks}.{level}.attentions"));
        types.push(if attends { format!("Attn{plain}") } else { plain.to_owned() });
    }
    types
}

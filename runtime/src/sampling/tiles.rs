//! Takes a picture of any size through a stage of one size, a tile at a time. `runtime/web/src/tiles.js` does the same.
//!
//! Tiles overlap, and each gives only what is further than the margin from its inner edges. No tile reaches past an
//! edge of the picture unless the picture is the smaller, so a network pads that edge as it would for the whole.

use std::ops::Range;

use super::{Picture, Sampler, Settings, inconsistent};
use crate::artifact::Artifact;
use crate::format::recipe::{IMAGE, Tiles};
use crate::format::{MAX_SIDE, Stage, StageSize, spell_size};
use crate::inputs::Tensors;
use crate::progress::Observer;
use crate::stages::Stages;
use crate::{Failure, Progress, Tensor};

/// A tile's place along one side of the picture.
struct Span {
    start: usize,
    /// The pixels of the picture that it gives.
    kept: Range<usize>,
}

/// The tiles that cover a side.
fn spans(side: usize, tile: usize, margin: usize) -> Vec<Span> {
    let last_start = side.saturating_sub(tile);
    let mut spans = Vec::new();
    let mut covered: usize = 0;
    while covered < side {
        let start = covered.saturating_sub(margin).min(last_start);
        let end = if start == last_start { side } else { start + tile - margin };
        spans.push(Span { start, kept: covered..end });
        covered = end;
    }
    spans
}

/// A recipe's tiles, checked against their stage.
pub(super) struct Tiling<'a> {
    tiles: &'a Tiles,
    pub(super) stage: &'a Stage,
    pub(super) size: &'a StageSize,
    /// The input's channels, rows and columns.
    shape: [usize; 3],
    out_channels: usize,
    scale: usize,
}

impl<'a> Tiling<'a> {
    pub(super) fn new(artifact: &'a Artifact, tiles: &'a Tiles) -> Result<Self, Failure> {
        let misfit = || inconsistent("has tiles that do not fit their stage");
        let stage =
            artifact.index.stages.iter().find(|stage| stage.name == tiles.stage).ok_or_else(misfit)?;
        let size = &stage.sizes[0];
        let (input, output) = size.input(&tiles.input).zip(size.output(&tiles.output)).ok_or_else(misfit)?;
        let &[1, channels @ 1..=4, rows, columns] = &input.shape[..] else { return Err(misfit()) };
        let &[1, out_channels @ 1..=4, out_rows, out_columns] = &output.shape[..] else {
            return Err(misfit());
        };
        let scale = tiles.scale as usize;
        let is_scaled = |side: usize, scaled: usize| side.checked_mul(scale) == Some(scaled) && scaled > 0;
        let has_middle =
            |side: usize, margin: u32| side > 2 * margin as usize && tiles.multiple as usize <= side;
        let are_whole = is_scaled(rows, out_rows) && is_scaled(columns, out_columns) && tiles.multiple > 0;
        if !(are_whole && has_middle(columns, tiles.margin.0) && has_middle(rows, tiles.margin.1)) {
            return Err(misfit());
        }
        Ok(Self { tiles, stage, size, shape: [channels, rows, columns], out_channels, scale })
    }

    /// `pixels` have the input's channels, at this width and height.
    pub(super) fn paint(
        &self,
        artifact: &Artifact,
        stages: &mut Stages,
        pixels: &[u8],
        (width, height): (usize, usize),
        observer: &mut Observer<'_>,
    ) -> Result<Picture, Failure> {
        let Self { tiles, stage, size, shape: [channels, rows, columns], out_channels, scale } = *self;
        if pixels.len() != width * height * channels {
            return Err(inconsistent("gives its tiles a picture of other channels"));
        }
        stages.executor(artifact, stage, size, observer)?;
        let padded = |side: usize| side.next_multiple_of(tiles.multiple as usize);
        let across = spans(padded(width), columns, tiles.margin.0 as usize);
        let down = spans(padded(height), rows, tiles.margin.1 as usize);
        let total = (across.len() * down.len()) as u64;
        let mut done = 0;
        let mut result = vec![0; width * height * scale * scale * out_channels];
        for row_span in &down {
            for column_span in &across {
                observer.report(Progress::Sampling { done, total })?;
                let inputs = self.cut(pixels, (width, height), (column_span.start, row_span.start));
                let outputs = stages.run_at(artifact, stage, size, &inputs, observer)?;
                self.paste(&outputs[&tiles.output], (column_span, row_span), (width, height), &mut result);
                done += 1;
            }
        }
        observer.report(Progress::Sampling { done, total })?;
        Ok(Picture {
            width: (width * scale) as u32,
            height: (height * scale) as u32,
            channels: out_channels,
            pixels: result,
            seed: 0,
            sampler: Sampler::Euler,
            steps: 0,
            guidance: None,
            strength: None,
            notes: Vec::new(),
        })
    }

    /// The inputs of the tile whose corner is at `left` and `top`. The picture is mirrored up to its multiple.
    fn cut(&self, pixels: &[u8], (width, height): (usize, usize), (left, top): (usize, usize)) -> Tensors {
        let [channels, rows, columns] = self.shape;
        let source = |at: usize, side: usize| {
            let is_inside = at < side.next_multiple_of(self.tiles.multiple as usize);
            is_inside.then(|| if at < side { at } else { (2 * side - 2).saturating_sub(at) })
        };
        let mut tile = vec![0.0; channels * rows * columns];
        let mut outside = vec![1.0; rows * columns];
        for place in 0..rows * columns {
            let x = source(left + place % columns, width);
            let Some((x, y)) = x.zip(source(top + place / columns, height)) else { continue };
            outside[place] = 0.0;
            for channel in 0..channels {
                let level = pixels[(y * width + x) * channels + channel];
                tile[channel * rows * columns + place] = f32::from(level) / 255.0;
            }
        }
        Tensors::from([
            (self.tiles.input.clone(), Tensor { shape: vec![1, channels, rows, columns], data: tile }),
            (self.tiles.outside.clone(), Tensor { shape: vec![1, 1, rows, columns], data: outside }),
        ])
    }

    /// Copies what a tile gives into the result.
    fn paste(
        &self,
        tile: &Tensor,
        (across, down): (&Span, &Span),
        (width, height): (usize, usize),
        result: &mut [u8],
    ) {
        let Self { scale, out_channels, .. } = *self;
        let (rows, columns) = (tile.shape[2], tile.shape[3]);
        let kept = |span: &Span, side: usize| span.kept.start * scale..span.kept.end.min(side) * scale;
        for y in kept(down, height) {
            for x in kept(across, width) {
                let place = (y - down.start * scale) * columns + x - across.start * scale;
                for channel in 0..out_channels {
                    let level = tile.data[channel * rows * columns + place].clamp(0.0, 1.0);
                    result[(y * width * scale + x) * out_channels + channel] =
                        (level * 255.0).round_ties_even() as u8;
                }
            }
        }
    }
}

impl Tiles {
    /// The width and height of the result for a picture of this size, if there can be one.
    pub fn result_size(&self, size: (u32, u32)) -> Result<(u32, u32), Failure> {
        let scaled = (size.0.saturating_mul(self.scale), size.1.saturating_mul(self.scale));
        if size.0.min(size.1) > 0 && scaled.0.max(scaled.1) <= MAX_SIDE {
            return Ok(scaled);
        }
        let problem = format!(
            "a picture of {} would become {}, but a side is 1 to {MAX_SIDE} pixels; give the option `image` another",
            spell_size(size),
            spell_size(scaled)
        );
        Err(Failure { limit: Some(MAX_SIDE.into()), ..Failure::of_setting(IMAGE, problem) })
    }

    /// The width and height of the picture that the settings give.
    pub(super) fn given_size(&self, settings: &Settings) -> Result<(u32, u32), Failure> {
        let lacking = || {
            Failure::of_setting("size", "an upscaler needs the option `size`, which is its picture's".into())
        };
        let size = settings.size.ok_or_else(lacking)?;
        self.result_size(size).map(|_| size)
    }
}

//! diffusers' `UNet2DModel` of plain and attention blocks, which is DDPM's network.

mod config;
mod infer;

use diffc_ir::{Graph, Op, TypeError, Value};
use diffc_runtime::internal::{DENOISER, PREDICTION, SAMPLE, TIMESTEP};

pub(super) use self::infer::infer;
use super::blocks::{Builder, Norm};
use super::naming::Naming;
use crate::Size;
use crate::error::{Error, Result, first_few};

pub(super) const CLASS: &str = "UNet2DModel";

const MAX_SIDE: u32 = 16_384;

pub(super) struct Unet {
    size: Option<Size>,
    in_channels: usize,
    out_channels: usize,
    center_input: bool,
    time_width: usize,
    cos_first: bool,
    frequency_shift: f32,
    /// From the full size down.
    levels: Vec<Level>,
    layers_per_block: usize,
    middle: Option<Middle>,
    symmetric_downsampling: bool,
    /// `None` is one head, as wide as the block.
    head_width: Option<usize>,
    norm: Norm,
}

struct Level {
    width: usize,
    attends_down: bool,
    attends_up: bool,
}

struct Middle {
    attention: Option<Norm>,
    /// Multiplies the result of each layer.
    scale: f32,
}

impl Unet {
    /// The sizes to compile: those asked for without repeats, or the model's own.
    pub(super) fn sizes(&self, asked: &[Size], assumptions: &mut Vec<String>) -> Result<Vec<Size>> {
        let mut sizes: Vec<Size> = Vec::new();
        for &size in asked {
            if !sizes.contains(&size) {
                sizes.push(size);
            }
        }
        if sizes.is_empty() {
            sizes.push(self.size.unwrap_or_else(|| {
                // DDPM's networks first attend at 16×16.
                let level = self.levels.iter().position(|level| level.attends_down).unwrap_or(1);
                let side = (16 << level).max(self.factor());
                assumptions
                    .push(format!("the model states no size, so it is {side}x{side}; --size sets another"));
                Size { width: side, height: side }
            }));
        }
        sizes.iter().try_for_each(|&size| self.check_size(size))?;
        Ok(sizes)
    }

    fn factor(&self) -> u32 {
        1 << (self.levels.len() - 1)
    }

    fn check_size(&self, size: Size) -> Result<()> {
        let factor = self.factor();
        let round = |round: fn(u32, u32) -> u32| {
            let side = |side: u32| round(side.min(MAX_SIDE), factor).max(factor);
            Size { width: side(size.width), height: side(size.height) }
        };
        let (below, above) = (round(|side, factor| side / factor * factor), round(u32::next_multiple_of));
        if below == size {
            return Ok(());
        }
        let nearest = if below == above {
            format!("size is {below}")
        } else {
            format!("sizes are {below} and {above}")
        };
        Err(Error::Options(format!(
            "size {size} is impossible: this model's sides are multiples of {factor}, up to {MAX_SIDE}. The nearest {nearest}; choose with --size"
        )))
    }

    pub(super) fn build(&self, size: Size, naming: &Naming) -> Result<Graph> {
        let mut b = Builder::new(DENOISER, naming);
        let sample = b.input(SAMPLE, &[1, self.in_channels, size.height as usize, size.width as usize])?;
        let timestep = b.input(TIMESTEP, &[1])?;
        let time = self.embed_time(&mut b, timestep)?;

        let mut x = if self.center_input { b.affine(sample, 2.0, -1.0)? } else { sample };
        x = b.conv("conv_in", x, self.levels[0].width, 3)?;
        let mut skips = vec![x];
        let last = self.levels.len() - 1;
        for (index, level) in self.levels.iter().enumerate() {
            let block = format!("down_blocks.{index}");
            for layer in 0..self.layers_per_block {
                x = b.resnet(&format!("{block}.resnets.{layer}"), x, time, level.width, self.norm)?;
                if level.attends_down {
                    x = self.attend(&mut b, &format!("{block}.attentions.{layer}"), x, self.norm)?;
                }
                skips.push(x);
            }
            if index < last {
                x = b.downsample(&format!("{block}.downsamplers.0"), x, self.symmetric_downsampling)?;
                skips.push(x);
            }
        }

        if let Some(middle) = &self.middle {
            x = self.middle_block(&mut b, middle, x, time)?;
        }

        let skips_by_block = skips.rchunks(self.layers_per_block + 1);
        for (index, (level, skips)) in self.levels.iter().rev().zip(skips_by_block).enumerate() {
            let block = format!("up_blocks.{index}");
            for (layer, &skip) in skips.iter().rev().enumerate() {
                x = b.op(format!("{block}.joined.{layer}"), Op::Concat { axis: 1 }, &[x, skip])?;
                x = b.resnet(&format!("{block}.resnets.{layer}"), x, time, level.width, self.norm)?;
                if level.attends_up {
                    x = self.attend(&mut b, &format!("{block}.attentions.{layer}"), x, self.norm)?;
                }
            }
            if index < last {
                x = b.upsample(&format!("{block}.upsamplers.0"), x)?;
            }
        }

        x = b.group_norm("conv_norm_out", x, self.norm)?;
        x = b.silu(x)?;
        x = b.conv("conv_out", x, self.out_channels, 3)?;
        b.graph.add_output(PREDICTION, x);
        Ok(b.graph)
    }

    fn embed_time(&self, b: &mut Builder<'_>, timestep: Value) -> Result<Value, TypeError> {
        let embedding = Op::TimestepEmbedding {
            width: self.levels[0].width,
            cos_first: self.cos_first,
            shift: self.frequency_shift,
        };
        let time = b.op("time_proj", embedding, &[timestep])?;
        let time = b.linear("time_embedding.linear_1", time, self.time_width)?;
        let time = b.silu(time)?;
        b.linear("time_embedding.linear_2", time, self.time_width)
    }

    fn middle_block(
        &self,
        b: &mut Builder<'_>,
        middle: &Middle,
        mut x: Value,
        time: Value,
    ) -> Result<Value, TypeError> {
        let width = b.graph.shape(x)[1];
        x = b.resnet("mid_block.resnets.0", x, time, width, self.norm)?;
        x = b.affine(x, middle.scale, 0.0)?;
        if let Some(norm) = middle.attention {
            x = self.attend(b, "mid_block.attentions.0", x, norm)?;
            x = b.affine(x, middle.scale, 0.0)?;
        }
        x = b.resnet("mid_block.resnets.1", x, time, width, self.norm)?;
        b.affine(x, middle.scale, 0.0)
    }

    fn attend(&self, b: &mut Builder<'_>, name: &str, x: Value, norm: Norm) -> Result<Value, TypeError> {
        b.spatial_attention(name, x, self.head_width.unwrap_or(b.graph.shape(x)[1]), norm)
    }
}

/// Fails on unused tensors inside the network. They are layers that the config leaves out, and
/// painting without them would be silently wrong.
pub(super) fn check_leftovers(unused: &[String], naming: &Naming) -> Result<()> {
    const PARTS: [&str; 9] = [
        "conv_in",
        "time_proj",
        "time_embedding",
        "class_embedding",
        "down_blocks",
        "mid_block",
        "up_blocks",
        "conv_norm_out",
        "conv_out",
    ];
    let is_inside = |name: &&String| {
        let part = naming.bare(name).and_then(|name| name.split_once('.'));
        part.is_some_and(|(part, _)| PARTS.contains(&part))
    };
    let layers: Vec<String> = unused.iter().filter(is_inside).map(|name| format!("{name:?}")).collect();
    if layers.is_empty() {
        return Ok(());
    }
    Err(Error::Weights(format!(
        "the weights have layers that this {CLASS} does not run: {}. Check that they belong to this config",
        first_few(layers.into_iter())
    )))
}

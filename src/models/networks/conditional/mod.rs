//! diffusers' `UNet2DConditionModel`, which is Stable Diffusion's network.

mod config;
mod infer;
mod naming;

use diffc_codegen::Instance;
use diffc_ir::{Graph, LENGTH_SUFFIX, Op, TypeError, Value};

pub(crate) use self::config::TIMESTEP_SHIFT;
pub(crate) use self::infer::{Heads, Hints, has_linear_projections, infer};
pub(crate) use self::naming::{has_transformers, lora_layers};
use super::Network;
use super::blocks::{Builder, Built, Norm};
pub(crate) use super::transformer::Context;
use super::transformer::Transformer;
use super::unet2d::{PREDICTION, SAMPLE, TIMESTEP, UNET, stage_of};
use crate::models::Stage;
use crate::models::sizes::Sizing;
use crate::{Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["UNet2DConditionModel"],
    model_type: None,
    telltale_key: Some("cross_attention_dim"),
    telltale_tensor: "conv_in.weight",
    find: naming::find,
};

/// The ports that it has besides those of every UNet.
pub(crate) const CONTEXT: &str = "encoder_hidden_states";
pub(crate) const TEXT_EMBEDS: &str = "text_embeds";
pub(crate) const GUIDANCE_SCALE: &str = "guidance_scale";
const TIME_IDS: &str = "time_ids";
/// The refiner's last time id, without the prompt and with it.
const AESTHETIC_SCORES: [f32; 2] = [2.5, 6.0];

pub(crate) struct ConditionalUnet {
    /// In latents.
    size: Option<Size>,
    pub(crate) in_channels: usize,
    pub(crate) out_channels: usize,
    center_input: bool,
    time_width: usize,
    cos_first: bool,
    frequency_shift: f32,
    timestep_shift: f32,
    /// Of the embedding of the guidance, in a model that has learnt it.
    guidance_width: Option<usize>,
    pub(crate) added: Option<AddedEmbedding>,
    pub(crate) context_width: usize,
    /// From the full size down.
    levels: Vec<Level>,
    middle: Middle,
    has_linear_projections: bool,
    norm: Norm,
    pub(crate) setting: Setting,
}

/// What the rest of the pipeline decides.
#[derive(Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) pixels_per_latent: u32,
    pub(crate) usual_latent_side: u32,
    /// The most tokens of context.
    pub(crate) tokens: usize,
    /// Of the text encoder's pooled state, where there is one.
    pub(crate) pooled_width: Option<usize>,
}

/// SDXL's: the pooled text, and the picture's sizes.
#[derive(Clone, Copy)]
pub(crate) struct AddedEmbedding {
    pub(crate) pooled_width: usize,
    /// Six, or the refiner's five.
    ids: usize,
    id_width: usize,
}

struct Level {
    width: usize,
    heads: usize,
    /// The transformer's depth after each resnet, where 0 is none.
    down: Vec<usize>,
    up: Vec<usize>,
}

enum Middle {
    None,
    Resnet,
    /// Between two resnets.
    Transformer {
        depth: usize,
    },
}

impl Sizing for ConditionalUnet {
    fn factor(&self) -> u32 {
        self.setting.pixels_per_latent
    }

    fn stated_size(&self) -> Option<Size> {
        let pixels = |side: u32| side.saturating_mul(self.factor());
        self.size.map(|size| Size { width: pixels(size.width), height: pixels(size.height) })
    }

    fn usual_side(&self) -> u32 {
        self.setting.usual_latent_side * self.factor()
    }

    fn pixels_per_element(&self, channels: usize) -> Option<u32> {
        (channels == self.in_channels).then_some(self.factor())
    }

    fn pixels_per_stated_unit(&self) -> u32 {
        self.factor()
    }
}

impl ConditionalUnet {
    /// Whether the guidance is one of its inputs, so that it needs no second prediction.
    pub(crate) fn has_learnt_guidance(&self) -> bool {
        self.guidance_width.is_some()
    }

    /// Each size at batch 1 and, where guidance takes a second prediction, at batch 2.
    pub(crate) fn stage(&self, sizes: &[Size]) -> Result<Stage> {
        let largest_batch = if self.has_learnt_guidance() { 1 } else { 2 };
        let mut instances = Vec::new();
        for &size in sizes {
            for batch in 1..=largest_batch {
                let mut instance = Instance::new(self.build(size, batch)?, Some((size.width, size.height)));
                instance.is_guided = batch == 2;
                if let Some(added) = self.added {
                    instance.presets.insert(TIME_IDS.into(), added.time_ids(size, batch));
                }
                instances.push(instance);
            }
        }
        Ok(stage_of(instances))
    }

    pub(crate) fn sample_shape(&self, size: Size, batch: usize) -> [usize; 4] {
        let side = |pixels: u32| (pixels / self.factor()) as usize;
        [batch, self.in_channels, side(size.height), side(size.width)]
    }

    fn build(&self, size: Size, batch: usize) -> Result<Graph, TypeError> {
        let mut b = Builder::new(UNET);
        let sample = b.input(SAMPLE, &self.sample_shape(size, batch))?;
        let timestep = b.input(TIMESTEP, &[1])?;
        let states = b.fixed_input(CONTEXT, &[batch, self.setting.tokens, self.context_width])?;
        let length = b.fixed_input(&format!("{CONTEXT}{LENGTH_SUFFIX}"), &[1])?;
        let prediction = self.predict(&mut b, sample, timestep, Context { states, length: Some(length) })?;
        b.graph.add_output(PREDICTION, prediction);
        Ok(b.graph)
    }

    /// Adds the network to a graph. It also adds those inputs that only some UNets have.
    pub(crate) fn predict(&self, b: &mut Builder, sample: Value, timestep: Value, context: Context) -> Built {
        let batch = b.graph.shape(sample)[0];
        let time = self.embed(b, timestep, batch)?;
        // A resnet, and the transformer after it.
        let layer = |b: &mut Builder, block: &str, index: usize, x: Value, level: &Level, depth: usize| {
            let x = b.resnet(&format!("{block}.resnets.{index}"), x, Some(time), level.width, self.norm)?;
            let (groups, is_linear) = (self.norm.groups, self.has_linear_projections);
            let settings = Transformer { heads: level.heads, depth, groups, is_linear };
            if depth == 0 {
                Ok(x)
            } else {
                b.spatial_transformer(&format!("{block}.attentions.{index}"), x, context, settings)
            }
        };

        let mut x = if self.center_input { b.affine(sample, 2.0, -1.0)? } else { sample };
        x = b.conv("conv_in", x, self.levels[0].width, 3)?;
        let (mut skips, last) = (vec![x], self.levels.len() - 1);
        for (number, level) in self.levels.iter().enumerate() {
            let block = format!("down_blocks.{number}");
            for (index, &depth) in level.down.iter().enumerate() {
                x = layer(b, &block, index, x, level, depth)?;
                skips.push(x);
            }
            if number < last {
                x = b.downsample(&format!("{block}.downsamplers.0"), x, true)?;
                skips.push(x);
            }
        }

        let depths = match self.middle {
            Middle::None => vec![],
            Middle::Resnet => vec![0],
            Middle::Transformer { depth } => vec![depth, 0],
        };
        for (index, depth) in depths.into_iter().enumerate() {
            x = layer(b, "mid_block", index, x, &self.levels[last], depth)?;
        }

        for (number, level) in self.levels.iter().rev().enumerate() {
            let (block, own) = (format!("up_blocks.{number}"), skips.split_off(skips.len() - level.up.len()));
            for (index, (&depth, &skip)) in level.up.iter().zip(own.iter().rev()).enumerate() {
                x = b.op(format!("{block}.joined.{index}"), Op::Concat { axis: 1 }, &[x, skip])?;
                x = layer(b, &block, index, x, level, depth)?;
            }
            if number < last {
                x = b.upsample(&format!("{block}.upsamplers.0"), x, skips.last().copied())?;
            }
        }

        b.head("", x, self.out_channels, self.norm)
    }

    /// What every resnet adds: the timestep's embedding, with those of the guidance and of SDXL's inputs.
    fn embed(&self, b: &mut Builder, timestep: Value, batch: usize) -> Built {
        let sinusoid = |width, shift| Op::TimestepEmbedding { width, cos_first: self.cos_first, shift };
        let mut time = b.op("time_proj", sinusoid(self.levels[0].width, self.timestep_shift), &[timestep])?;
        if let Some(width) = self.guidance_width {
            let guidance = b.fixed_input(GUIDANCE_SCALE, &[1])?;
            let guidance = b.affine(guidance, 1000.0, -1000.0)?;
            let guidance = b.op(
                "guidance_proj",
                Op::TimestepEmbedding { width, cos_first: false, shift: 1.0 },
                &[guidance],
            )?;
            let guidance = b.projection("time_embedding.cond_proj", guidance, self.levels[0].width)?;
            time = b.add("time_embedding.guided", time, guidance)?;
        }
        time = b.embedding_layers("time_embedding", time, self.time_width)?;

        let Some(AddedEmbedding { pooled_width, ids, id_width }) = self.added else { return Ok(time) };
        let (pooled, x) =
            (b.fixed_input(TEXT_EMBEDS, &[batch, pooled_width])?, b.fixed_input(TIME_IDS, &[batch, ids])?);
        let x = b.op("time_ids.flat", Op::Reshape { shape: vec![batch * ids] }, &[x])?;
        let x = b.op("add_time_proj", sinusoid(id_width, self.frequency_shift), &[x])?;
        let x = b.op("add_time_proj.joined", Op::Reshape { shape: vec![batch, ids * id_width] }, &[x])?;
        let x = b.op("add_embedding.joined", Op::Concat { axis: 1 }, &[pooled, x])?;
        let x = b.embedding_layers("add_embedding", x, self.time_width)?;
        b.add("embedding", time, x)
    }
}

impl AddedEmbedding {
    /// The original size, the crop's corner, then the target size or the aesthetic score.
    fn time_ids(self, size: Size, batch: usize) -> Vec<f32> {
        let (height, width) = (size.height as f32, size.width as f32);
        let item = |&score: &f32| {
            if self.ids == 6 {
                vec![height, width, 0.0, 0.0, height, width]
            } else {
                vec![height, width, 0.0, 0.0, score]
            }
        };
        AESTHETIC_SCORES[2 - batch..].iter().flat_map(item).collect()
    }
}

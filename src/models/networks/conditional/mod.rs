//! diffusers' `UNet2DConditionModel`, which is Stable Diffusion's network.

mod config;
pub(crate) mod controlnet;
mod infer;
mod naming;

use diffc_codegen::Instance;
use diffc_ir::{Graph, LENGTH_SUFFIX, Op, TypeError, Value};

pub(crate) use self::config::TIMESTEP_SHIFT;
use self::controlnet::ControlNet;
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
    model_types: &[],
    telltale_key: Some("cross_attention_dim"),
    telltale_tensor: "conv_in.weight",
    find: naming::find,
};

/// The ports that it has besides those of every UNet.
pub(crate) const CONTEXT: &str = "encoder_hidden_states";
pub(crate) const TEXT_EMBEDS: &str = "text_embeds";
pub(crate) const GUIDANCE_SCALE: &str = "guidance_scale";
const TIME_IDS: &str = "time_ids";
/// The refiner's last time id is an aesthetic score. The first is for the prediction without the prompt.
const AESTHETIC_SCORES: [f32; 2] = [2.5, 6.0];

pub(crate) struct ConditionalUnet {
    /// The size that the config states, in latents.
    size: Option<Size>,
    pub(crate) in_channels: usize,
    pub(crate) out_channels: usize,
    center_input: bool,
    time_width: usize,
    cos_first: bool,
    frequency_shift: f32,
    timestep_shift: f32,
    /// The width of the guidance scale's embedding, in a model that has learnt guidance.
    guidance_width: Option<usize>,
    pub(crate) added: Option<AddedEmbedding>,
    pub(crate) context_width: usize,
    /// The levels are in order from the full size down.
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
    /// The most tokens that the context may have.
    pub(crate) tokens: usize,
    /// The width of the text encoder's pooled state, if there is one.
    pub(crate) pooled_width: Option<usize>,
}

/// The embedding of the pooled text and the picture's sizes, which SDXL adds to the timestep's.
#[derive(Clone, Copy)]
pub(crate) struct AddedEmbedding {
    pub(crate) pooled_width: usize,
    /// The number of time ids. SDXL has six, and its refiner has five.
    ids: usize,
    id_width: usize,
}

struct Level {
    width: usize,
    heads: usize,
    /// The depth of the transformer after each resnet. One of depth 0 has only its norm and projections.
    down: Vec<Option<usize>>,
    up: Vec<Option<usize>>,
}

enum Middle {
    None,
    Resnet,
    /// A transformer between two resnets.
    Transformer {
        depth: usize,
    },
}

/// What every layer reads besides the picture.
#[derive(Clone, Copy)]
struct Conditioning {
    time: Value,
    context: Context,
}

/// A resnet, and the transformer after it.
struct BlockLayer<'a> {
    /// The block's path, such as `down_blocks.0`.
    block: &'a str,
    /// The layer's number in its block.
    index: usize,
    level: &'a Level,
    /// The transformer's depth, if there is one.
    depth: Option<usize>,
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
        if channels == self.in_channels { Some(self.factor()) } else { None }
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

    /// Builds each size at batch 1. If guidance takes a second prediction, it also builds each at batch 2. With
    /// ControlNets, all of those follow once more, steered.
    pub(crate) fn stage(&self, sizes: &[Size], controlnets: &[ControlNet]) -> Result<Stage> {
        let largest_batch = if self.has_learnt_guidance() { 1 } else { 2 };
        let mut steerings = vec![("", &[][..])];
        steerings.extend((!controlnets.is_empty()).then_some(("control", controlnets)));
        let mut instances = Vec::new();
        for (tag, controlnets) in steerings {
            for &size in sizes {
                for batch in 1..=largest_batch {
                    let graph = self.build(size, batch, controlnets)?;
                    let mut instance = Instance::new(graph, Some((size.width, size.height)));
                    (instance.is_guided, instance.tag) = (batch == 2, tag.into());
                    if let Some(added) = self.added {
                        instance.presets.insert(TIME_IDS.into(), added.time_ids(size, batch));
                    }
                    instances.push(instance);
                }
            }
        }
        Ok(stage_of(instances))
    }

    pub(crate) fn sample_shape(&self, size: Size, batch: usize) -> [usize; 4] {
        let side = |pixels: u32| (pixels / self.factor()) as usize;
        [batch, self.in_channels, side(size.height), side(size.width)]
    }

    /// Adds the inputs that every conditional UNet has: the sample, the timestep and the context.
    fn inputs(
        &self,
        b: &mut Builder,
        size: Size,
        batch: usize,
    ) -> Result<(Value, Value, Context), TypeError> {
        let sample = b.input(SAMPLE, &self.sample_shape(size, batch))?;
        let timestep = b.input(TIMESTEP, &[1])?;
        let states = b.fixed_input(CONTEXT, &[batch, self.setting.tokens, self.context_width])?;
        let length = b.fixed_input(&format!("{CONTEXT}{LENGTH_SUFFIX}"), &[1])?;
        Ok((sample, timestep, Context { states, length: Some(length) }))
    }

    fn build(&self, size: Size, batch: usize, controlnets: &[ControlNet]) -> Result<Graph, TypeError> {
        let mut b = Builder::new(UNET);
        let (sample, timestep, context) = self.inputs(&mut b, size, batch)?;
        let (conditioning, mut results) = self.descend(&mut b, sample, timestep, context)?;
        for controlnet in controlnets {
            controlnet.steer(&mut b, self, size, &mut results)?;
        }
        let prediction = self.ascend(&mut b, conditioning, results)?;
        b.graph.add_output(PREDICTION, prediction);
        Ok(b.graph)
    }

    /// Adds the network to a graph. It also adds those inputs that only some UNets have.
    pub(crate) fn predict(&self, b: &mut Builder, sample: Value, timestep: Value, context: Context) -> Built {
        let (conditioning, results) = self.descend(b, sample, timestep, context)?;
        self.ascend(b, conditioning, results)
    }

    /// Adds everything up to the way up, and gives the skips and then the middle's result.
    fn descend(
        &self,
        b: &mut Builder,
        sample: Value,
        timestep: Value,
        context: Context,
    ) -> Result<(Conditioning, Vec<Value>), TypeError> {
        let batch = b.graph.shape(sample)[0];
        let time = self.embed(b, timestep, batch)?;
        let conditioning = Conditioning { time, context };

        let mut x = if self.center_input { b.affine(sample, 2.0, -1.0)? } else { sample };
        x = b.conv("conv_in", x, self.levels[0].width, 3)?;
        let mut results = vec![x];
        x = self.down_blocks(b, x, conditioning, &mut results)?;
        results.push(self.middle_block(b, x, conditioning)?);
        Ok((conditioning, results))
    }

    fn ascend(&self, b: &mut Builder, conditioning: Conditioning, mut results: Vec<Value>) -> Built {
        let middle = results.remove(results.len() - 1);
        let x = self.up_blocks(b, middle, conditioning, results)?;
        b.head("", x, self.out_channels, self.norm)
    }

    /// Adds the way down. The result of each layer is also pushed to `skips`.
    fn down_blocks(
        &self,
        b: &mut Builder,
        mut x: Value,
        conditioning: Conditioning,
        skips: &mut Vec<Value>,
    ) -> Built {
        for (number, level) in self.levels.iter().enumerate() {
            let block = format!("down_blocks.{number}");
            for (index, &depth) in level.down.iter().enumerate() {
                x = self.layer(b, BlockLayer { block: &block, index, level, depth }, x, conditioning)?;
                skips.push(x);
            }
            if number + 1 < self.levels.len() {
                x = b.downsample(&format!("{block}.downsamplers.0"), x, true)?;
                skips.push(x);
            }
        }
        Ok(x)
    }

    fn middle_block(&self, b: &mut Builder, mut x: Value, conditioning: Conditioning) -> Built {
        let level = &self.levels[self.levels.len() - 1];
        let depths = match self.middle {
            Middle::None => vec![],
            Middle::Resnet => vec![None],
            Middle::Transformer { depth } => vec![Some(depth), None],
        };
        for (index, depth) in depths.into_iter().enumerate() {
            x = self.layer(b, BlockLayer { block: "mid_block", index, level, depth }, x, conditioning)?;
        }
        Ok(x)
    }

    /// Adds the way up. Each layer is joined to one of the `skips`, starting with the last.
    fn up_blocks(
        &self,
        b: &mut Builder,
        mut x: Value,
        conditioning: Conditioning,
        mut skips: Vec<Value>,
    ) -> Built {
        for (number, level) in self.levels.iter().rev().enumerate() {
            let block = format!("up_blocks.{number}");
            let block_skips = skips.split_off(skips.len() - level.up.len());
            for (index, &skip) in block_skips.iter().rev().enumerate() {
                let depth = level.up[index];
                x = b.op(format!("{block}.joined.{index}"), Op::Concat { axis: 1 }, &[x, skip])?;
                x = self.layer(b, BlockLayer { block: &block, index, level, depth }, x, conditioning)?;
            }
            if number + 1 < self.levels.len() {
                x = b.upsample(&format!("{block}.upsamplers.0"), x, skips.last().copied())?;
            }
        }
        Ok(x)
    }

    fn layer(&self, b: &mut Builder, layer: BlockLayer<'_>, x: Value, conditioning: Conditioning) -> Built {
        let BlockLayer { block, index, level, depth } = layer;
        let Conditioning { time, context } = conditioning;
        let x = b.resnet(&format!("{block}.resnets.{index}"), x, Some(time), level.width, self.norm)?;
        let Some(depth) = depth else { return Ok(x) };
        let settings = Transformer {
            heads: level.heads,
            depth,
            groups: self.norm.groups,
            is_linear: self.has_linear_projections,
        };
        b.spatial_transformer(&format!("{block}.attentions.{index}"), x, context, settings)
    }

    /// Builds the embedding that every resnet adds. It is the timestep's, together with those of the guidance
    /// scale and of SDXL's inputs if the model has them.
    fn embed(&self, b: &mut Builder, timestep: Value, batch: usize) -> Built {
        let mut time =
            b.op("time_proj", self.sinusoid(self.levels[0].width, self.timestep_shift), &[timestep])?;
        if let Some(width) = self.guidance_width {
            let guidance = self.embed_guidance(b, width)?;
            time = b.add("time_embedding.guided", time, guidance)?;
        }
        time = b.embedding_layers("time_embedding", time, self.time_width)?;
        if let Some(added) = self.added {
            let text_and_sizes = self.embed_text_and_sizes(b, added, batch)?;
            time = b.add("embedding", time, text_and_sizes)?;
        }
        Ok(time)
    }

    fn embed_guidance(&self, b: &mut Builder, width: usize) -> Built {
        let scale = b.fixed_input(GUIDANCE_SCALE, &[1])?;
        // diffusers embeds 1000 · (scale − 1).
        let x = b.affine(scale, 1000.0, -1000.0)?;
        let x = b.op("guidance_proj", Op::TimestepEmbedding { width, cos_first: false, shift: 1.0 }, &[x])?;
        b.projection("time_embedding.cond_proj", x, self.levels[0].width)
    }

    fn embed_text_and_sizes(&self, b: &mut Builder, added: AddedEmbedding, batch: usize) -> Built {
        let AddedEmbedding { pooled_width, ids, id_width } = added;
        let pooled = b.fixed_input(TEXT_EMBEDS, &[batch, pooled_width])?;
        let x = b.fixed_input(TIME_IDS, &[batch, ids])?;
        let x = b.op("time_ids.flat", Op::Reshape { shape: vec![batch * ids] }, &[x])?;
        let x = b.op("add_time_proj", self.sinusoid(id_width, self.frequency_shift), &[x])?;
        let x = b.op("add_time_proj.joined", Op::Reshape { shape: vec![batch, ids * id_width] }, &[x])?;
        let x = b.op("add_embedding.joined", Op::Concat { axis: 1 }, &[pooled, x])?;
        b.embedding_layers("add_embedding", x, self.time_width)
    }

    fn sinusoid(&self, width: usize, shift: f32) -> Op {
        Op::TimestepEmbedding { width, cos_first: self.cos_first, shift }
    }
}

impl AddedEmbedding {
    /// The time ids of each item in a batch: the original size, the crop's corner, and then the target size or
    /// the aesthetic score. The last item is the one with the prompt.
    fn time_ids(self, size: Size, batch: usize) -> Vec<f32> {
        let height = size.height as f32;
        let width = size.width as f32;
        let mut ids = Vec::new();
        for &score in &AESTHETIC_SCORES[2 - batch..] {
            ids.extend([height, width, 0.0, 0.0]);
            if self.ids == 6 {
                ids.extend([height, width]);
            } else {
                ids.push(score);
            }
        }
        ids
    }
}

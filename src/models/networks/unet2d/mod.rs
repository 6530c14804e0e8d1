//! diffusers' `UNet2DModel` of plain and attention blocks, which is DDPM's network.

mod config;
mod infer;

use diffc_codegen::{Instance, Traits};
use diffc_ir::{Graph, Op, TypeError, Value};
use diffc_runtime::internal::recipe::{Preview, Sample, SamplerPorts};

pub(crate) use self::infer::infer;
use super::blocks::{Builder, Built, Norm};
use super::{Network, conditional, resnet_naming};
use crate::models::Stage;
use crate::models::sizes::Sizing;
use crate::{Result, Size};

const CLASS: &str = "UNet2DModel";

pub(crate) const NETWORK: Network = Network {
    classes: &[CLASS],
    model_types: &[],
    telltale_key: None,
    telltale_tensor: "conv_in.weight",
    find: resnet_naming::find_unet,
};

/// The name of every UNet's stage and part, and the names of the ports that all of them have.
pub(crate) const UNET: &str = "unet";
pub(crate) const SAMPLE: &str = "sample";
pub(crate) const TIMESTEP: &str = "timestep";
pub(crate) const PREDICTION: &str = "out_sample";

pub(crate) const TRAITS: Traits = Traits {
    fits_f16: true,
    has_large_activations: false,
    runs_every_step: true,
    is_sensitive: false,
    kept_wide: &[],
};

/// The top-level modules of any UNet. Some exist only with settings that diffc refuses. They are listed so that
/// a file which has them is refused too.
const MODULES: [&str; 11] = [
    "conv_in",
    "time_proj",
    "time_embedding",
    "class_embedding",
    "add_embedding",
    "encoder_hid_proj",
    "down_blocks",
    "mid_block",
    "up_blocks",
    "conv_norm_out",
    "conv_out",
];

/// The stage of any UNet.
pub(crate) fn stage_of(instances: Vec<Instance>) -> Stage {
    let stage = Stage::new(instances, MODULES.map(String::from));
    Stage { traits: TRAITS, lora_layers: conditional::lora_layers, stays_float, ..stage }
}

/// Says why a layer is not quantised, if it is not. These layers' errors are no larger than those of other
/// layers, but no later layer or parallel path dilutes them.
fn stays_float(layer: &str) -> Option<&'static str> {
    match layer {
        "conv_in" | "conv_out" => Some("first or last"),
        _ if layer.ends_with(".conv_shortcut") => Some("carries the residual"),
        _ => None,
    }
}

/// The recipe's action that samples with any UNet. The value named `first` is the state that it starts from.
pub(crate) fn sample(first: &str, preview: Preview, into: &str) -> Sample {
    Sample {
        stage: UNET.into(),
        ports: SamplerPorts { state: SAMPLE.into(), time: TIMESTEP.into(), prediction: PREDICTION.into() },
        inputs: Default::default(),
        state: first.into(),
        extra: None,
        edit: None,
        scales: Vec::new(),
        preview,
        into: into.into(),
    }
}

pub(crate) struct Unet {
    size: Option<Size>,
    in_channels: usize,
    out_channels: usize,
    center_input: bool,
    time_width: usize,
    cos_first: bool,
    frequency_shift: f32,
    /// The levels are in order from the full size down.
    levels: Vec<Level>,
    layers_per_block: usize,
    middle: Option<Middle>,
    symmetric_downsampling: bool,
    /// If it is `None`, attention has one head that is as wide as the block.
    head_width: Option<usize>,
    norm: Norm,
}

struct Level {
    width: usize,
    attends_down: bool,
    attends_up: bool,
}

struct Middle {
    /// The norm before the block's attention, if it has attention.
    attention: Option<Norm>,
    /// The result of each layer is multiplied by this.
    scale: f32,
}

impl Sizing for Unet {
    fn factor(&self) -> u32 {
        1 << (self.levels.len() - 1)
    }

    fn stated_size(&self) -> Option<Size> {
        self.size
    }

    /// DDPM's networks first attend at 16×16.
    fn usual_side(&self) -> u32 {
        let first_attending = self.levels.iter().position(|level| level.attends_down).unwrap_or(1);
        16 << first_attending
    }

    fn pixels_per_element(&self, channels: usize) -> Option<u32> {
        if channels == self.in_channels { Some(1) } else { None }
    }
}

impl Unet {
    pub(crate) fn stage(&self, sizes: &[Size]) -> Result<Stage> {
        let built = Stage::build(&[], sizes, |size| self.build(size))?;
        Ok(stage_of(built.instances))
    }

    fn build(&self, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(UNET);
        let sample = b.input(SAMPLE, &[1, self.in_channels, size.height as usize, size.width as usize])?;
        let timestep = b.input(TIMESTEP, &[1])?;
        let time = self.embed_time(&mut b, timestep)?;

        let mut x = if self.center_input { b.affine(sample, 2.0, -1.0)? } else { sample };
        x = b.conv("conv_in", x, self.levels[0].width, 3)?;
        let mut skips = vec![x];
        x = self.down_blocks(&mut b, x, time, &mut skips)?;
        if let Some(middle) = &self.middle {
            x = self.middle_block(&mut b, middle, x, time)?;
        }
        x = self.up_blocks(&mut b, x, time, &skips)?;
        x = b.head("", x, self.out_channels, self.norm)?;
        b.graph.add_output(PREDICTION, x);
        Ok(b.graph)
    }

    /// Adds the way down. The result of each layer is also pushed to `skips`.
    fn down_blocks(&self, b: &mut Builder, mut x: Value, time: Value, skips: &mut Vec<Value>) -> Built {
        for (index, level) in self.levels.iter().enumerate() {
            let block = format!("down_blocks.{index}");
            for layer in 0..self.layers_per_block {
                x = b.resnet(&format!("{block}.resnets.{layer}"), x, Some(time), level.width, self.norm)?;
                if level.attends_down {
                    x = self.attend(b, &format!("{block}.attentions.{layer}"), x, self.norm)?;
                }
                skips.push(x);
            }
            if index + 1 < self.levels.len() {
                x = b.downsample(&format!("{block}.downsamplers.0"), x, self.symmetric_downsampling)?;
                skips.push(x);
            }
        }
        Ok(x)
    }

    /// Adds the way up. Each layer is joined to one of the `skips`, starting with the last.
    fn up_blocks(&self, b: &mut Builder, mut x: Value, time: Value, skips: &[Value]) -> Built {
        let skips_by_block = skips.rchunks(self.layers_per_block + 1);
        for (index, (level, block_skips)) in self.levels.iter().rev().zip(skips_by_block).enumerate() {
            let block = format!("up_blocks.{index}");
            for (layer, &skip) in block_skips.iter().rev().enumerate() {
                x = b.op(format!("{block}.joined.{layer}"), Op::Concat { axis: 1 }, &[x, skip])?;
                x = b.resnet(&format!("{block}.resnets.{layer}"), x, Some(time), level.width, self.norm)?;
                if level.attends_up {
                    x = self.attend(b, &format!("{block}.attentions.{layer}"), x, self.norm)?;
                }
            }
            if index + 1 < self.levels.len() {
                x = b.upsample(&format!("{block}.upsamplers.0"), x, None)?;
            }
        }
        Ok(x)
    }

    fn embed_time(&self, b: &mut Builder, timestep: Value) -> Built {
        let embedding = Op::TimestepEmbedding {
            width: self.levels[0].width,
            cos_first: self.cos_first,
            shift: self.frequency_shift,
        };
        let time = b.op("time_proj", embedding, &[timestep])?;
        b.embedding_layers("time_embedding", time, self.time_width)
    }

    fn middle_block(&self, b: &mut Builder, middle: &Middle, mut x: Value, time: Value) -> Built {
        let width = b.graph.shape(x)[1];
        x = b.resnet("mid_block.resnets.0", x, Some(time), width, self.norm)?;
        x = b.affine(x, middle.scale, 0.0)?;
        if let Some(norm) = middle.attention {
            x = self.attend(b, "mid_block.attentions.0", x, norm)?;
            x = b.affine(x, middle.scale, 0.0)?;
        }
        x = b.resnet("mid_block.resnets.1", x, Some(time), width, self.norm)?;
        b.affine(x, middle.scale, 0.0)
    }

    fn attend(&self, b: &mut Builder, name: &str, x: Value, norm: Norm) -> Built {
        let head_width = self.head_width.unwrap_or(b.channels(x));
        b.spatial_attention(name, x, head_width, norm)
    }
}

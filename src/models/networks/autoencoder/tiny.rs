//! diffusers' `AutoencoderTiny`, which is TAESD and its kin: plain convolutions between the picture and a denoiser's
//! own latents.

use diffc_ir::{Op, Pointwise, Value};
use serde_json::json;

use super::config::HALVES;
use crate::Result;
use crate::models::naming::{Naming, Scheme};
use crate::models::networks::blocks::{Builder, Built, Norm, parameter};
use crate::models::networks::settings::{MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, inferred, within};
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Checkpoint, Config, Problem};

pub(super) const CLASS: &str = "AutoencoderTiny";
/// This key is TAEF2's own, for which diffusers has no class. Its blocks at the latents' size start with a group norm.
const POOLS: &str = "use_midblock_gn";
const POOL_NORM: Norm = Norm { groups: 4, eps: 1e-5 };

pub(super) struct Half {
    width: usize,
    /// How many blocks each level has, in the order that they run.
    blocks: Vec<usize>,
    pools: bool,
}

impl Half {
    /// Reads the encoder and the decoder, which have equally many levels.
    pub(super) fn read_both(config: &mut Config) -> Result<[Self; 2]> {
        config.require("act_fn", &["relu".into()])?;
        config.require("upsample_fn", &["nearest".into()])?;
        config.require("upsampling_scaling_factor", &[2.into()])?;
        // Two of these only serve to store latents as bytes, and the last repeats the decoder's widths.
        config.ignore(&["latent_magnitude", "latent_shift", "force_upcast", "block_out_channels"]);
        let pools = config.take(POOLS, false)?;
        let encoder =
            Self::read(config, ["encoder_block_out_channels", "num_encoder_blocks"], [1, 3, 3, 3], pools)?;
        let decoder =
            Self::read(config, ["decoder_block_out_channels", "num_decoder_blocks"], [3, 3, 3, 1], pools)?;
        if encoder.blocks.len() != decoder.blocks.len() {
            let words = "must list as many levels as \"num_encoder_blocks\"".into();
            return Err(config.refuse(Problem { key: "num_decoder_blocks", words, limit: None }));
        }
        Ok([encoder, decoder])
    }

    fn read(config: &mut Config, keys: [&'static str; 2], usual: [usize; 4], pools: bool) -> Result<Self> {
        let widths: Vec<usize> = config.take(keys[0], vec![64; 4])?;
        let blocks: Vec<usize> = config.take(keys[1], usual.into())?;
        let check = || {
            within(keys[1], blocks.len(), MAX_LEVELS)?;
            blocks.iter().try_for_each(|&count| within(keys[1], count, MAX_LAYERS_PER_BLOCK))?;
            if widths.len() != blocks.len() || widths.iter().any(|&width| width != widths[0]) {
                return Err(Problem {
                    key: keys[0],
                    words: "must list one width, once for each level".into(),
                    limit: None,
                });
            }
            within(keys[0], widths[0], MAX_CHANNELS)
        };
        check().map_err(|problem| config.refuse(problem))?;
        Ok(Self { width: widths[0], blocks, pools })
    }

    pub(super) fn scalings(&self) -> usize {
        self.blocks.len() - 1
    }

    /// From a picture in [−1, 1].
    pub(super) fn encode(&self, b: &mut Builder, picture: Value, latent_channels: usize) -> Built {
        let mut names = (0..).map(|index| format!("encoder.layers.{index}"));
        let mut next = || names.next().unwrap_or_default();
        let mut x = b.affine(picture, 0.5, 0.5)?;
        for (level, &blocks) in self.blocks.iter().enumerate() {
            x = if level == 0 {
                b.conv(&next(), x, self.width, 3)?
            } else {
                plain_conv(b, &next(), x, self.width, 3, 2)?
            };
            for _ in 0..blocks {
                x = block(b, &next(), x, self.pools && level == self.scalings())?;
            }
        }
        b.conv(&next(), x, latent_channels, 3)
    }

    /// To a picture in [−1, 1].
    pub(super) fn decode(&self, b: &mut Builder, latents: Value, channels: usize) -> Built {
        // Layers without weights have numbers too.
        let mut names = (0..).map(|index| format!("decoder.layers.{index}"));
        let mut next = || names.next().unwrap_or_default();
        let mut x = b.affine(latents, 1.0 / 3.0, 0.0)?;
        x = b.pointwise("decoder.clamped", Pointwise::Tanh, &[x])?;
        x = b.affine(x, 3.0, 0.0)?;
        x = b.conv(&next(), x, self.width, 3)?;
        x = b.pointwise(next(), Pointwise::Relu, &[x])?;
        for (level, &blocks) in self.blocks.iter().enumerate() {
            if level > 0 {
                x = b.op(next(), Op::Upsample { factors: vec![1, 1, 2, 2] }, &[x])?;
                x = plain_conv(b, &next(), x, self.width, 3, 1)?;
            }
            for _ in 0..blocks {
                x = block(b, &next(), x, self.pools && level == 0)?;
            }
        }
        x = b.conv(&next(), x, channels, 3)?;
        b.affine(x, 2.0, -1.0)
    }
}

/// A convolution without a bias.
fn plain_conv(b: &mut Builder, name: &str, x: Value, width: usize, side: usize, stride: usize) -> Built {
    let weight = b.graph.add_weight(parameter(name, "weight", &[width, b.channels(x), side, side]))?;
    b.op(name, Op::Conv2d { stride, pad: [side as isize / 2; 4] }, &[x, weight])
}

fn block(b: &mut Builder, name: &str, mut x: Value, pools: bool) -> Built {
    let width = b.channels(x);
    if pools {
        let mut h = plain_conv(b, &format!("{name}.pool.0"), x, 4 * width, 1, 1)?;
        h = b.group_norm(&format!("{name}.pool.1"), h, POOL_NORM)?;
        h = b.pointwise(format!("{name}.pool.2"), Pointwise::Relu, &[h])?;
        h = plain_conv(b, &format!("{name}.pool.3"), h, width, 1, 1)?;
        x = b.add(format!("{name}.pool"), h, x)?;
    }
    let mut h = x;
    for index in [0, 2] {
        h = b.conv(&format!("{name}.conv.{index}"), h, width, 3)?;
        h = b.pointwise(format!("{name}.conv.{}", index + 1), Pointwise::Relu, &[h])?;
    }
    h = b.conv(&format!("{name}.conv.4"), h, width, 3)?;
    h = b.add(format!("{name}.sum"), h, x)?;
    b.pointwise(name, Pointwise::Relu, &[h])
}

pub(super) fn is_in(tensors: &Tensors) -> bool {
    tensors.naming.scheme() == SCHEME
}

const SCHEME: Scheme = Scheme("a tiny autoencoder's");

/// A file of a whole model has its autoencoder behind the second.
const PREFIXES: [&str; 2] = ["", "vae."];

#[derive(Debug)]
struct TinyNaming {
    prefix: &'static str,
    /// Where the file has each half, in the order of [`HALVES`]: what its names start with, and the number of its first
    /// layer.
    places: [Option<(String, usize)>; 2],
}

pub(super) fn find(file: &Checkpoint) -> Option<Box<dyn Naming>> {
    PREFIXES.into_iter().find_map(|prefix| find_behind(file, prefix))
}

/// The original decoder has its clamp as layer 0, which diffusers' lacks. A file of one half has bare numbers.
fn find_behind(file: &Checkpoint, prefix: &'static str) -> Option<Box<dyn Naming>> {
    let place = |half: &str, firsts: &[usize], to_block: usize| {
        for start in [format!("{half}.layers."), format!("{half}."), format!("taesd_{half}."), String::new()]
        {
            for &first in firsts {
                let has =
                    |layer: usize, rest: &str| file.has(&format!("{prefix}{start}{}.{rest}", first + layer));
                if has(0, "weight") && has(to_block, "conv.0.weight") && has(to_block, "conv.4.weight") {
                    // Bare numbers from 0 on are an encoder's.
                    if !(start.is_empty() && half == HALVES[1] && first == 0) {
                        return Some((format!("{prefix}{start}"), first));
                    }
                }
            }
        }
        None
    };
    let places = [place(HALVES[0], &[0], 1), place(HALVES[1], &[0, 1], 2)];
    places.iter().any(Option::is_some).then(|| Box::new(TinyNaming { prefix, places }) as Box<dyn Naming>)
}

impl Naming for TinyNaming {
    fn scheme(&self) -> Scheme {
        SCHEME
    }

    fn prefix(&self) -> &str {
        self.prefix
    }

    fn module(&self, module: &str) -> String {
        let path = format!("{module}.");
        for (half, place) in HALVES.iter().zip(&self.places) {
            let (Some((start, first)), Some(inside)) = (place, path.strip_prefix(&format!("{half}."))) else {
                continue;
            };
            let layer = inside.strip_prefix("layers.").and_then(|layer| layer.split_once('.'));
            return match layer.and_then(|(number, rest)| Some((number.parse::<usize>().ok()?, rest))) {
                Some((number, rest)) => format!("{start}{}.{rest}", first + number),
                None => start.clone(),
            };
        }
        format!("{}{path}", self.prefix)
    }
}

/// The number of blocks at each level of a half, and the number of its last layer. `gap` layers lie between two levels.
fn levels(tensors: &Tensors, half: &str, mut layer: usize, gap: usize) -> (Vec<usize>, usize) {
    let is_block = |layer: usize| tensors.has(&format!("{half}.layers.{layer}.conv"));
    let mut blocks = Vec::new();
    loop {
        let count = (layer..).take_while(|&layer| is_block(layer)).count();
        blocks.push(count);
        layer += count;
        if !is_block(layer + gap) {
            return (blocks, layer);
        }
        layer += gap;
    }
}

pub(super) fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let weight = |half: &str, layer: usize, axis: usize| {
        tensors.extent(&format!("{half}.layers.{layer}.weight"), axis)
    };
    let mut seen = vec![(CLASS_KEY, json!(CLASS))];
    // A half that the file lacks is described as the other's mirror.
    let mut describe = |width: usize, encoder_blocks: Vec<usize>, decoder_blocks: Vec<usize>| {
        seen.push(("encoder_block_out_channels", json!(vec![width; encoder_blocks.len()])));
        seen.push(("decoder_block_out_channels", json!(vec![width; decoder_blocks.len()])));
        seen.push(("num_encoder_blocks", json!(encoder_blocks)));
        seen.push(("num_decoder_blocks", json!(decoder_blocks)));
    };
    let mirrored = |blocks: &[usize]| Vec::from_iter(blocks.iter().rev().copied());
    let (encoder_blocks, encoder_end) = levels(tensors, "encoder", 1, 1);
    let (decoder_blocks, decoder_end) = levels(tensors, "decoder", 2, 2);
    match HALVES.map(|half| tensors.has(half)) {
        [true, false] => {
            describe(weight("encoder", 0, 0)?, encoder_blocks.clone(), mirrored(&encoder_blocks))
        }
        [false, true] => describe(weight("decoder", 0, 0)?, mirrored(&decoder_blocks), decoder_blocks),
        _ => describe(weight("decoder", 0, 0)?, encoder_blocks, decoder_blocks),
    }
    if tensors.has("encoder") {
        seen.push(("in_channels", json!(weight("encoder", 0, 1)?)));
        seen.push(("latent_channels", json!(weight("encoder", encoder_end, 0)?)));
    }
    if tensors.has("decoder") {
        seen.push(("out_channels", json!(weight("decoder", decoder_end, 0)?)));
        seen.push(("latent_channels", json!(weight("decoder", 0, 1)?)));
    }
    if tensors.has("decoder.layers.2.pool")
        || tensors.has(&format!("encoder.layers.{}.pool", encoder_end - 1))
    {
        seen.push((POOLS, json!(true)));
    }
    Ok(inferred(tensors, seen, Vec::new(), assumptions))
}

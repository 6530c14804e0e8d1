//! diffusers' `AutoencoderKL` and `AutoencoderKLFlux2`: an encoder, a decoder, or both.

mod config;
mod infer;
mod latents;

use diffc_ir::{Graph, TypeError, Value};
use diffc_runtime::internal::legacy::{DECODER, ENCODER, LATENT_PARAMETERS, LATENT_SAMPLE, Latents, SAMPLE};

pub(super) use self::infer::{infer, keep_present_halves};
use self::latents::Normalisation;
use super::blocks::{Builder, Norm};
use super::{Sizing, Stage};
use crate::{Result, Size};

const CLASS: &str = "AutoencoderKL";
const FLUX2_CLASS: &str = "AutoencoderKLFlux2";

pub(super) struct Autoencoder {
    size: Option<Size>,
    in_channels: usize,
    out_channels: usize,
    pub(super) latent_channels: usize,
    encoder: Option<Half>,
    decoder: Option<Half>,
    /// How many times each half halves or doubles a side.
    scalings: usize,
    middle_attends: bool,
    norm: Norm,
    normalisation: Normalisation,
}

struct Half {
    /// In the order that they run.
    blocks: Vec<Block>,
    layers_per_block: usize,
    /// The 1×1 convolution on the half's latent side.
    has_quant_conv: bool,
}

struct Block {
    width: usize,
    attends: bool,
}

impl Sizing for Autoencoder {
    fn factor(&self) -> u32 {
        match (&self.encoder, &self.normalisation) {
            (Some(_), &Normalisation::Batch { patch, .. }) => (patch as u32) << self.scalings,
            _ => 1 << self.scalings,
        }
    }

    fn stated_size(&self) -> Option<Size> {
        self.size
    }

    /// Stable Diffusion's latents are 64 wide, and the deeper ones of later models 128.
    fn usual_side(&self) -> u32 {
        (if self.latent_channels <= 4 { 64 } else { 128 }) << self.scalings
    }

    fn pixels_per_element(&self, channels: usize) -> Option<u32> {
        let as_picture = (self.encoder.is_some() && channels == self.in_channels).then_some(1);
        as_picture.or((channels == self.latent_channels).then_some(1 << self.scalings))
    }
}

impl Autoencoder {
    pub(super) fn class(&self) -> &'static str {
        if matches!(self.normalisation, Normalisation::Batch { .. }) { FLUX2_CLASS } else { CLASS }
    }

    pub(super) fn decodes(&self) -> bool {
        self.decoder.is_some()
    }

    /// How a denoiser's latents reach the decoder, unless they are patches.
    pub(super) fn latents(&self, inpaints: bool) -> Option<Latents> {
        let Normalisation::Affine { shift, scale } = &self.normalisation else { return None };
        Some(Latents { scale: scale.clone(), shift: shift.clone(), inpaints })
    }

    pub(super) fn stages(&self, sizes: &[Size]) -> Result<Vec<Stage>> {
        let encoder = self.encoder.iter().map(|half| {
            Stage::build(&["encoder", "quant_conv", "bn", "quantize"], sizes, |size| self.encode(half, size))
        });
        let decoder = self.decoder.iter().map(|half| {
            Stage::build(&["decoder", "post_quant_conv", "quantize"], sizes, |size| self.decode(half, size))
        });
        encoder.chain(decoder).collect()
    }

    fn encode(&self, half: &Half, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(ENCODER);
        let mut x = b.input(SAMPLE, &[1, self.in_channels, size.height as usize, size.width as usize])?;
        x = b.conv("encoder.conv_in", x, half.blocks[0].width, 3)?;
        for (index, block) in half.blocks.iter().enumerate() {
            let name = format!("encoder.down_blocks.{index}");
            x = self.layers(&mut b, &name, x, block, half.layers_per_block)?;
            if index < self.scalings {
                x = b.downsample(&format!("{name}.downsamplers.0"), x, false)?;
            }
        }
        x = self.middle(&mut b, "encoder.mid_block", x)?;
        x = b.head("encoder.", x, 2 * self.latent_channels, self.norm)?;
        if half.has_quant_conv {
            x = b.conv("quant_conv", x, 2 * self.latent_channels, 1)?;
        }
        b.graph.add_output(LATENT_PARAMETERS, x);
        latents::add_output(&mut b, x, &self.normalisation)?;
        Ok(b.graph)
    }

    fn decode(&self, half: &Half, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(DECODER);
        let side = |pixels: u32| pixels as usize >> self.scalings;
        let mut x =
            b.input(LATENT_SAMPLE, &[1, self.latent_channels, side(size.height), side(size.width)])?;
        if half.has_quant_conv {
            x = b.conv("post_quant_conv", x, self.latent_channels, 1)?;
        }
        x = b.conv("decoder.conv_in", x, half.blocks[0].width, 3)?;
        x = self.middle(&mut b, "decoder.mid_block", x)?;
        for (index, block) in half.blocks.iter().enumerate() {
            let name = format!("decoder.up_blocks.{index}");
            x = self.layers(&mut b, &name, x, block, half.layers_per_block)?;
            if index < self.scalings {
                x = b.upsample(&format!("{name}.upsamplers.0"), x, None)?;
            }
        }
        x = b.head("decoder.", x, self.out_channels, self.norm)?;
        b.graph.add_output(SAMPLE, x);
        Ok(b.graph)
    }

    fn layers(
        &self,
        b: &mut Builder,
        name: &str,
        mut x: Value,
        block: &Block,
        count: usize,
    ) -> Result<Value, TypeError> {
        for layer in 0..count {
            x = b.resnet(&format!("{name}.resnets.{layer}"), x, None, block.width, self.norm)?;
            if block.attends {
                x = b.spatial_attention(&format!("{name}.attentions.{layer}"), x, block.width, self.norm)?;
            }
        }
        Ok(x)
    }

    fn middle(&self, b: &mut Builder, name: &str, x: Value) -> Result<Value, TypeError> {
        let width = b.graph.shape(x)[1];
        let x = self.layers(b, name, x, &Block { width, attends: self.middle_attends }, 1)?;
        b.resnet(&format!("{name}.resnets.1"), x, None, width, self.norm)
    }
}

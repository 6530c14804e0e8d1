//! diffusers' `AutoencoderKL`, `AutoencoderKLFlux2` and `AutoencoderTiny`: an encoder, a decoder, or both.

mod config;
mod infer;
mod latents;
mod tiny;

use diffc_codegen::Traits;
use diffc_ir::{Graph, Pointwise, TypeError, Value};

use self::latents::Normalisation;
pub(crate) use self::latents::Scaling;
use super::blocks::{Builder, Built, Norm};
use super::settings::Guess;
use super::{Network, resnet_naming};
use crate::models::Stage;
use crate::models::parts::Parts;
use crate::models::recipe::RecipeBuilder;
use crate::models::sizes::Sizing;
use crate::{Result, Size};

const CLASS: &str = "AutoencoderKL";
const FLUX2_CLASS: &str = "AutoencoderKLFlux2";

pub(crate) const NETWORK: Network = Network {
    classes: &[CLASS, FLUX2_CLASS, tiny::CLASS],
    model_types: &[],
    telltale_key: Some("latent_channels"),
    telltale_tensor: "decoder.conv_in.weight",
    find: |file| {
        tiny::find(file).map_or_else(|| resnet_naming::find_autoencoder(file), |naming| Ok(Some(naming)))
    },
};

/// The key of an autoencoder's part, the names of its stages, and the names of their ports.
pub(crate) const VAE: &str = "vae";
pub(crate) const ENCODER: &str = "vae_encoder";
pub(crate) const DECODER: &str = "vae_decoder";
pub(crate) const PICTURE: &str = "sample";
pub(crate) const POSTERIOR_NOISE: &str = "noise";
pub(crate) const LATENT_PARAMETERS: &str = "latent_parameters";
pub(crate) const LATENTS: &str = "latents";
pub(crate) const LATENT_SAMPLE: &str = "latent_sample";
/// The internal stage that turns a transformer's tokens into `latents` for the decoder, and its input.
pub(crate) const UNPATCH: &str = "unpatch";
pub(crate) const TOKENS: &str = "tokens";

/// An autoencoder's activations are as large as the picture, and overflow f16.
pub(crate) const TRAITS: Traits = Traits {
    fits_f16: false,
    has_large_activations: true,
    runs_every_step: false,
    is_sensitive: true,
    kept_wide: &[],
};

pub(crate) struct Autoencoder {
    size: Option<Size>,
    pub(crate) in_channels: usize,
    out_channels: usize,
    pub(crate) latent_channels: usize,
    encoder: Option<Half>,
    decoder: Option<Half>,
    /// How many times each half halves or doubles a side.
    scalings: usize,
    normalisation: Normalisation,
}

enum Half {
    Full(FullHalf),
    Tiny(tiny::Half),
}

struct FullHalf {
    /// The blocks are in the order that they run.
    blocks: Vec<Block>,
    layers_per_block: usize,
    /// Whether the half has a 1×1 convolution next to the latents.
    has_quant_conv: bool,
    middle_attends: bool,
    norm: Norm,
}

struct Block {
    width: usize,
    attends: bool,
}

impl Sizing for Autoencoder {
    fn factor(&self) -> u32 {
        if self.encodes() { self.pixels_per_patch() } else { 1 << self.scalings }
    }

    fn stated_size(&self) -> Option<Size> {
        self.size
    }

    /// Stable Diffusion's latents are 64 wide, and later models' latents, which have more channels, are 128.
    fn usual_side(&self) -> u32 {
        let latent_side = if self.latent_channels <= 4 { 64 } else { 128 };
        latent_side << self.scalings
    }

    fn pixels_per_element(&self, channels: usize) -> Option<u32> {
        if self.encoder.is_some() && channels == self.in_channels {
            Some(1)
        } else if channels == self.latent_channels {
            Some(1 << self.scalings)
        } else {
            None
        }
    }
}

impl Autoencoder {
    /// Reads the part `vae`. `scaling` has the family's usual factors, if it knows any. They
    /// are assumed if the part has no config.
    pub(crate) fn read(
        parts: &mut Parts,
        scaling: Vec<Guess>,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        Self::read_part(parts, VAE, scaling, assumptions)
    }

    pub(crate) fn read_part(
        parts: &mut Parts,
        key: &str,
        scaling: Vec<Guess>,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let tensors = parts.found.get(key).and_then(|found| found.files().next().cloned());
        let config = parts.config(key, assumptions, |tensors, assumptions| match tiny::is_in(tensors) {
            true => tiny::infer(tensors, assumptions),
            false => infer::infer(tensors, scaling, assumptions),
        })?;
        if let Some(tensors) = tensors {
            infer::keep_present_halves(config, &tensors);
        }
        Self::from_config(config.clone(), assumptions).map_err(|failure| failure.with_part(key))
    }

    pub(crate) fn class(&self) -> &'static str {
        match self.normalisation {
            _ if self.is_tiny() => tiny::CLASS,
            Normalisation::Patches { .. } => FLUX2_CLASS,
            Normalisation::Affine(_) => CLASS,
        }
    }

    /// A tiny one works on a denoiser's own latents, and its encoder draws no noise.
    pub(crate) fn is_tiny(&self) -> bool {
        matches!(self.encoder.as_ref().or(self.decoder.as_ref()), Some(Half::Tiny(_)))
    }

    pub(crate) fn traits(&self) -> Traits {
        Traits { fits_f16: self.is_tiny(), ..TRAITS }
    }

    /// Has a tiny one serve FLUX.2, whose latents it takes as they are but for their patches.
    pub(crate) fn serve_patches(&mut self, patch: usize) {
        if self.is_tiny() {
            self.normalisation = Normalisation::Patches { patch, eps: None };
        }
    }

    pub(crate) fn decodes(&self) -> bool {
        self.decoder.is_some()
    }

    pub(crate) fn encodes(&self) -> bool {
        self.encoder.is_some()
    }

    fn patch(&self) -> usize {
        if let Normalisation::Patches { patch, .. } = self.normalisation { patch } else { 1 }
    }

    /// How many pixels of a side one of the denoiser's latents stands for.
    pub(crate) fn pixels_per_patch(&self) -> u32 {
        (self.patch() as u32) << self.scalings
    }

    /// The channels of FLUX.2's normalised patches. Other autoencoders have none.
    pub(crate) fn patch_channels(&self) -> Option<usize> {
        self.scaling().is_none().then(|| self.latent_channels * self.patch().pow(2))
    }

    /// The stage [`UNPATCH`], for FLUX.2's autoencoder.
    pub(crate) fn unpatching(&self, sizes: &[Size]) -> Result<Option<Stage>> {
        let Normalisation::Patches { patch, eps } = self.normalisation else { return Ok(None) };
        let stage = Stage::build(&[], sizes, |size| {
            let side = |pixels: u32| (pixels / self.pixels_per_patch()) as usize;
            latents::unpatch([self.latent_channels, side(size.height), side(size.width)], patch, eps)
        })?;
        Ok(Some(Stage { is_internal: true, ..stage }))
    }

    /// How a denoiser's latents are scaled. It is `None` for FLUX.2, whose latents are normalised patches.
    pub(crate) fn scaling(&self) -> Option<&Scaling> {
        match &self.normalisation {
            Normalisation::Affine(scaling) => Some(scaling),
            Normalisation::Patches { .. } => None,
        }
    }

    pub(crate) fn stages(&self, sizes: &[Size]) -> Result<Vec<Stage>> {
        self.stages_at(sizes, sizes)
    }

    /// The encoder for some sizes, and the decoder for others.
    pub(crate) fn stages_at(&self, encoded: &[Size], decoded: &[Size]) -> Result<Vec<Stage>> {
        let mut stages = Vec::new();
        if let Some(half) = &self.encoder {
            let modules = ["encoder", "quant_conv", "bn", "quantize"];
            let stage = Stage::build(&modules, encoded, |size| self.encode(half, size))?;
            stages.push(Stage { traits: self.traits(), ..stage });
        }
        if self.decodes() {
            let modules = ["decoder", "post_quant_conv", "quantize"];
            let stage = Stage::build(&modules, decoded, |size| self.decode(size))?;
            stages.push(Stage { traits: self.traits(), ..stage });
        }
        Ok(stages)
    }

    fn encode(&self, half: &Half, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(ENCODER);
        let picture = b.input(PICTURE, &[1, self.in_channels, size.height as usize, size.width as usize])?;
        let latents = match half {
            Half::Full(half) => {
                let parameters = half.encode(&mut b, picture, 2 * self.latent_channels)?;
                b.graph.add_output(LATENT_PARAMETERS, parameters);
                latents::draw(&mut b, parameters)?
            }
            Half::Tiny(half) => {
                let latents = half.encode(&mut b, picture, self.latent_channels)?;
                b.graph.add_output(LATENT_SAMPLE, latents);
                latents
            }
        };
        latents::add_output(&mut b, latents, &self.normalisation)?;
        Ok(b.graph)
    }

    fn decode(&self, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(DECODER);
        let side = |pixels: u32| pixels as usize >> self.scalings;
        let latents =
            b.input(LATENT_SAMPLE, &[1, self.latent_channels, side(size.height), side(size.width)])?;
        let picture = self.decode_latents(&mut b, latents)?;
        b.graph.add_output(PICTURE, picture);
        Ok(b.graph)
    }

    /// Turns a denoiser's latents into those that the decoder takes, where they differ by a scale and a shift.
    pub(crate) fn unscale(&self, b: &mut Builder, mut latents: Value) -> Built {
        let Some(Scaling { shift, scale }) = self.scaling() else { return Ok(latents) };
        for (function, terms, neutral) in [(Pointwise::Div, scale, 1.0), (Pointwise::Add, shift, 0.0)] {
            if terms.iter().any(|&term| term != neutral) {
                let terms = b.constant(terms)?;
                latents = b.pointwise("latents.unscaled", function, &[latents, terms])?;
            }
        }
        Ok(latents)
    }

    /// Adds the decoder to a graph. Without one, the latents stay as they are.
    pub(crate) fn decode_latents(&self, b: &mut Builder, latents: Value) -> Built {
        match &self.decoder {
            Some(Half::Full(half)) => half.decode(b, latents, self.out_channels),
            Some(Half::Tiny(half)) => half.decode(b, latents, self.out_channels),
            None => Ok(latents),
        }
    }

    /// Adds the steps of a recipe that encode the value `pixels` as a denoiser's latents, which have a port's shape.
    pub(crate) fn encode_in(&self, recipe: &mut RecipeBuilder, shape: (&str, &str), into: &str) {
        let mut inputs = vec![(PICTURE, "pixels")];
        if !self.is_tiny() {
            recipe.noise(shape, "posterior");
            inputs.push((POSTERIOR_NOISE, "posterior"));
        }
        recipe.run(ENCODER, &inputs, &[(LATENTS, into)]);
    }
}

impl FullHalf {
    fn encode(&self, b: &mut Builder, picture: Value, channels: usize) -> Built {
        let mut x = b.conv("encoder.conv_in", picture, self.blocks[0].width, 3)?;
        for (index, block) in self.blocks.iter().enumerate() {
            let name = format!("encoder.down_blocks.{index}");
            x = self.layers(b, &name, x, block, self.layers_per_block)?;
            if index + 1 < self.blocks.len() {
                x = b.downsample(&format!("{name}.downsamplers.0"), x, false)?;
            }
        }
        x = self.middle(b, "encoder.mid_block", x)?;
        x = b.head("encoder.", x, channels, self.norm)?;
        if self.has_quant_conv { b.conv("quant_conv", x, channels, 1) } else { Ok(x) }
    }

    fn decode(&self, b: &mut Builder, mut x: Value, channels: usize) -> Built {
        if self.has_quant_conv {
            x = b.conv("post_quant_conv", x, b.channels(x), 1)?;
        }
        x = b.conv("decoder.conv_in", x, self.blocks[0].width, 3)?;
        x = self.middle(b, "decoder.mid_block", x)?;
        for (index, block) in self.blocks.iter().enumerate() {
            let name = format!("decoder.up_blocks.{index}");
            x = self.layers(b, &name, x, block, self.layers_per_block)?;
            if index + 1 < self.blocks.len() {
                x = b.upsample(&format!("{name}.upsamplers.0"), x, None)?;
            }
        }
        b.head("decoder.", x, channels, self.norm)
    }

    fn layers(&self, b: &mut Builder, name: &str, mut x: Value, block: &Block, count: usize) -> Built {
        for layer in 0..count {
            x = b.resnet(&format!("{name}.resnets.{layer}"), x, None, block.width, self.norm)?;
            if block.attends {
                x = b.spatial_attention(&format!("{name}.attentions.{layer}"), x, block.width, self.norm)?;
            }
        }
        Ok(x)
    }

    fn middle(&self, b: &mut Builder, name: &str, x: Value) -> Built {
        let width = b.graph.shape(x)[1];
        let x = self.layers(b, name, x, &Block { width, attends: self.middle_attends }, 1)?;
        b.resnet(&format!("{name}.resnets.1"), x, None, width, self.norm)
    }
}

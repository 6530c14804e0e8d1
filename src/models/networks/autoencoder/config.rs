//! Reads an autoencoder's config. A key that is absent has the class's default, as in diffusers.

use super::latents::{Normalisation, Scaling};
use super::{Autoencoder, Block, CLASS, FLUX2_CLASS, FullHalf, Half, Norm, tiny};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, divides, sample_size, within, wrong_levels,
};
use crate::source::{CLASS_KEY, Config, Problem};

/// This key is diffc's own. It marks a model that is only an encoder or only a decoder.
pub(super) const HALVES_KEY: &str = "halves";
pub(super) const HALVES: [&str; 2] = ["encoder", "decoder"];

pub(super) const DOWN_BLOCK: &str = "DownEncoderBlock2D";
pub(super) const UP_BLOCK: &str = "UpDecoderBlock2D";

const MAX_PATCH: usize = 8;

impl Autoencoder {
    pub(crate) fn from_config(mut config: Config, assumptions: &mut Vec<String>) -> Result<Self> {
        let class = config.take(CLASS_KEY, CLASS.to_owned())?;
        let is_flux2 = class == FLUX2_CLASS;
        let latent_channels = config.take("latent_channels", if is_flux2 { 32 } else { 4 })?;
        let (scalings, [encoder, decoder]) = if class == tiny::CLASS {
            let halves = tiny::Half::read_both(&mut config)?;
            (halves[0].scalings(), halves.map(Half::Tiny))
        } else {
            let halves = read_full_halves(&mut config, is_flux2)?;
            (halves[0].blocks.len() - 1, halves.map(Half::Full))
        };
        let [has_encoder, has_decoder] = read_halves(&mut config)?;
        let usual_scale = if class == tiny::CLASS { 1.0 } else { 0.18215 };

        let autoencoder = Self {
            size: sample_size(&mut config)?,
            in_channels: config.take("in_channels", 3)?,
            out_channels: config.take("out_channels", 3)?,
            latent_channels,
            encoder: has_encoder.then_some(encoder),
            decoder: has_decoder.then_some(decoder),
            scalings,
            normalisation: if is_flux2 {
                batch_norm(&mut config)?
            } else {
                affine(&mut config, latent_channels, usual_scale)?
            },
        };
        config.finish_as_diffusers(assumptions)?;
        autoencoder.check().map_err(|problem| config.refuse(problem))?;
        Ok(autoencoder)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.in_channels, MAX_CHANNELS)?;
        within("out_channels", self.out_channels, MAX_CHANNELS)?;
        within("latent_channels", self.latent_channels, MAX_CHANNELS)?;
        for half in [&self.encoder, &self.decoder] {
            let Some(Half::Full(half)) = half else { continue };
            for block in &half.blocks {
                within("block_out_channels", block.width, MAX_CHANNELS)?;
                divides("norm_num_groups", half.norm.groups, block.width)?;
            }
        }
        Ok(())
    }
}

/// Reads the encoder and the decoder of an autoencoder that is not tiny.
fn read_full_halves(config: &mut Config, is_flux2: bool) -> Result<[FullHalf; 2]> {
    config.require("act_fn", &["silu".into(), "swish".into()])?;
    // Activations are always f32, and only training reads the momentum.
    config.ignore(&["force_upcast", "batch_norm_momentum"]);
    let (widths, decoder_widths) = read_widths(config, is_flux2)?;
    let layers: usize = config.take("layers_per_block", if is_flux2 { 2 } else { 1 })?;
    within("layers_per_block", layers, MAX_LAYERS_PER_BLOCK).map_err(|problem| config.refuse(problem))?;
    let middle_attends = config.take("mid_block_add_attention", true)?;
    let norm = Norm { groups: config.take("norm_num_groups", 32)?, eps: 1e-6 };
    let encoder = FullHalf {
        blocks: blocks(config, "down_block_types", DOWN_BLOCK, &widths)?,
        layers_per_block: layers,
        has_quant_conv: config.take("use_quant_conv", true)?,
        middle_attends,
        norm,
    };
    let decoder = FullHalf {
        blocks: blocks(config, "up_block_types", UP_BLOCK, &decoder_widths)?,
        layers_per_block: layers + 1,
        has_quant_conv: config.take("use_post_quant_conv", true)?,
        middle_attends,
        norm,
    };
    Ok([encoder, decoder])
}

/// Reads the widths of the encoder's blocks and of the decoder's, each in the order that the blocks run.
fn read_widths(config: &mut Config, is_flux2: bool) -> Result<(Vec<usize>, Vec<usize>)> {
    const KEY: &str = "block_out_channels";
    const DECODER_KEY: &str = "decoder_block_out_channels";
    let default = if is_flux2 { vec![128, 256, 512, 512] } else { vec![64] };
    let widths: Vec<usize> = config.take(KEY, default)?;
    let mut decoder_widths = config.take(DECODER_KEY, None)?.unwrap_or_else(|| widths.clone());
    decoder_widths.reverse();

    let is_in_range = (1..=MAX_LEVELS).contains(&widths.len());
    if !is_in_range || decoder_widths.len() != widths.len() {
        let problem = format!("{KEY:?} and any {DECODER_KEY:?} must list the same 1 to {MAX_LEVELS} levels");
        let key = if is_in_range { DECODER_KEY } else { KEY };
        return Err(wrong_levels(config, key, widths.len(), &problem));
    }
    Ok((widths, decoder_widths))
}

/// Reads whether the model has an encoder, and whether it has a decoder.
fn read_halves(config: &mut Config) -> Result<[bool; 2]> {
    let halves = config.take(HALVES_KEY, HALVES.map(String::from).to_vec())?;
    if halves.is_empty() || !halves.iter().all(|half| HALVES.contains(&half.as_str())) {
        let words = format!("must list one or both of {HALVES:?}");
        return Err(config.refuse(Problem { key: HALVES_KEY, words, limit: None }));
    }
    Ok(HALVES.map(|half| halves.contains(&half.into())))
}

/// Reads one half's blocks. If the config lacks the key, every block is of the class `plain`.
fn blocks(config: &mut Config, key: &'static str, plain: &str, widths: &[usize]) -> Result<Vec<Block>> {
    let levels = widths.len();
    let attending = format!("Attn{plain}");
    let kinds = config.take(key, vec![plain.to_owned(); levels])?;
    if kinds.len() != levels || kinds.iter().any(|kind| *kind != plain && *kind != attending) {
        let words = format!(
            "is {kinds:?}, which diffc does not implement (expected {plain} or {attending} for each of {levels} levels)"
        );
        return Err(config.refuse(Problem { key, words, limit: None }));
    }
    Ok(widths.iter().zip(kinds).map(|(&width, kind)| Block { width, attends: kind == attending }).collect())
}

fn batch_norm(config: &mut Config) -> Result<Normalisation> {
    let (rows, columns): (usize, usize) = config.take("patch_size", (2, 2))?;
    let eps = config.take("batch_norm_eps", 1e-4f32)?;
    if rows != columns || !(1..=MAX_PATCH).contains(&rows) {
        let words = format!("must be square, and 1 to {MAX_PATCH} a side");
        let limit = if rows.max(columns) > MAX_PATCH { Some(MAX_PATCH) } else { None };
        return Err(config.refuse(Problem { key: "patch_size", words, limit }));
    }
    Ok(Normalisation::Patches { patch: rows, eps: Some(eps) })
}

/// diffusers' pipelines use `latents_mean` and `latents_std` only together, and in place of `shift_factor`.
fn affine(config: &mut Config, channels: usize, usual_scale: f32) -> Result<Normalisation> {
    let scale: f32 = config.take("scaling_factor", usual_scale)?;
    let shift: f32 = config.take("shift_factor", None)?.unwrap_or(0.0);
    let means: Option<Vec<f32>> = config.take("latents_mean", None)?;
    let deviations: Option<Vec<f32>> = config.take("latents_std", None)?;
    if means.is_none() && deviations.is_none() {
        return Ok(Normalisation::Affine(Scaling { shift: vec![shift], scale: vec![scale] }));
    }
    if let Some(means) = means
        && let Some(deviations) = deviations
        && means.len() == channels
        && deviations.len() == channels
        && !deviations.contains(&0.0)
        && shift == 0.0
    {
        let scales = deviations.iter().map(|deviation| scale / deviation).collect();
        return Ok(Normalisation::Affine(Scaling { shift: means, scale: scales }));
    }
    Err(config.invalid(&format!(
        "\"latents_mean\" and a nonzero \"latents_std\" go together, with {channels} values each and no \"shift_factor\""
    )))
}

//! Reads an autoencoder's config. A key that is absent has the class's default, as in diffusers.

use super::latents::{Normalisation, Scaling};
use super::{Autoencoder, Block, CLASS, FLUX2_CLASS, Half, Norm};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, divides, sample_size, within,
};
use crate::source::{CLASS_KEY, Config, Problem};

/// diffc's own key, for a model that is only an encoder or only a decoder.
pub(super) const HALVES_KEY: &str = "halves";
pub(super) const HALVES: [&str; 2] = ["encoder", "decoder"];

pub(super) const DOWN_BLOCK: &str = "DownEncoderBlock2D";
pub(super) const UP_BLOCK: &str = "UpDecoderBlock2D";

const MAX_PATCH: usize = 8;

impl Autoencoder {
    pub(crate) fn from_config(mut config: Config) -> Result<Self> {
        let is_flux2 = config.take(CLASS_KEY, CLASS.to_owned())? == FLUX2_CLASS;
        config.require("act_fn", &["silu".into(), "swish".into()])?;
        // Activations are always f32, and only training reads the momentum.
        config.ignore(&["force_upcast", "batch_norm_momentum"]);

        let (widths, layers, latent_channels) =
            if is_flux2 { (vec![128, 256, 512, 512], 2, 32) } else { (vec![64], 1, 4) };
        let widths: Vec<usize> = config.take("block_out_channels", widths)?;
        let mut decoder_widths =
            config.take("decoder_block_out_channels", None)?.unwrap_or_else(|| widths.clone());
        decoder_widths.reverse();
        if !(1..=MAX_LEVELS).contains(&widths.len()) || decoder_widths.len() != widths.len() {
            return Err(config.invalid(&format!(
                "\"block_out_channels\" and any \"decoder_block_out_channels\" must list the same 1 to {MAX_LEVELS} levels"
            )));
        }
        let layers: usize = config.take("layers_per_block", layers)?;
        let latent_channels = config.take("latent_channels", latent_channels)?;
        let encoder = Half {
            blocks: blocks(&mut config, "down_block_types", DOWN_BLOCK, &widths)?,
            layers_per_block: layers,
            has_quant_conv: config.take("use_quant_conv", true)?,
        };
        let decoder = Half {
            blocks: blocks(&mut config, "up_block_types", UP_BLOCK, &decoder_widths)?,
            layers_per_block: layers.saturating_add(1),
            has_quant_conv: config.take("use_post_quant_conv", true)?,
        };
        let halves = config.take(HALVES_KEY, HALVES.map(String::from).to_vec())?;
        if halves.is_empty() || !halves.iter().all(|half| HALVES.contains(&half.as_str())) {
            return Err(config.invalid(&format!("{HALVES_KEY:?} must list one or both of {HALVES:?}")));
        }
        let [has_encoder, has_decoder] = HALVES.map(|half| halves.contains(&half.into()));

        let autoencoder = Self {
            size: sample_size(&mut config)?,
            in_channels: config.take("in_channels", 3)?,
            out_channels: config.take("out_channels", 3)?,
            latent_channels,
            encoder: has_encoder.then_some(encoder),
            decoder: has_decoder.then_some(decoder),
            scalings: widths.len() - 1,
            middle_attends: config.take("mid_block_add_attention", true)?,
            norm: Norm { groups: config.take("norm_num_groups", 32)?, eps: 1e-6 },
            normalisation: if is_flux2 {
                batch_norm(&mut config)?
            } else {
                affine(&mut config, latent_channels)?
            },
        };
        config.finish()?;
        within("layers_per_block", layers, MAX_LAYERS_PER_BLOCK)
            .and(autoencoder.check())
            .map_err(|problem| config.refuse(problem))?;
        Ok(autoencoder)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.in_channels, MAX_CHANNELS)?;
        within("out_channels", self.out_channels, MAX_CHANNELS)?;
        within("latent_channels", self.latent_channels, MAX_CHANNELS)?;
        self.encoder.iter().chain(&self.decoder).flat_map(|half| &half.blocks).try_for_each(|block| {
            within("block_out_channels", block.width, MAX_CHANNELS)?;
            divides("norm_num_groups", self.norm.groups, block.width)
        })
    }
}

/// Without the key, every block is `plain`.
fn blocks(config: &mut Config, key: &str, plain: &str, widths: &[usize]) -> Result<Vec<Block>> {
    let (attending, kinds) =
        (format!("Attn{plain}"), config.take(key, vec![plain.to_owned(); widths.len()])?);
    if kinds.len() != widths.len() || kinds.iter().any(|kind| *kind != plain && *kind != attending) {
        return Err(config.invalid(&format!(
            "{key:?} is {kinds:?}, which diffc does not implement (expected {plain} or {attending} for each of {} levels)",
            widths.len()
        )));
    }
    Ok(widths.iter().zip(kinds).map(|(&width, kind)| Block { width, attends: kind == attending }).collect())
}

fn batch_norm(config: &mut Config) -> Result<Normalisation> {
    match (config.take("patch_size", (2, 2))?, config.take("batch_norm_eps", 1e-4f32)?) {
        ((rows, columns), _) if rows != columns || !(1..=MAX_PATCH).contains(&rows) => {
            Err(config.invalid(&format!("\"patch_size\" must be square, and 1 to {MAX_PATCH} a side")))
        }
        ((patch, _), eps) => Ok(Normalisation::Batch { patch, eps }),
    }
}

/// Pipelines use `latents_mean` and `latents_std` only together, and then no `shift_factor`.
fn affine(config: &mut Config, channels: usize) -> Result<Normalisation> {
    let (scale, shift): (f32, Option<f32>) =
        (config.take("scaling_factor", 0.18215)?, config.take("shift_factor", None)?);
    let statistics: (Option<Vec<f32>>, Option<Vec<f32>>) =
        (config.take("latents_mean", None)?, config.take("latents_std", None)?);
    match statistics {
        (None, None) => Ok(Normalisation::Affine(Scaling { shift: vec![shift.unwrap_or(0.0)], scale: vec![scale] })),
        (Some(mean), Some(deviations))
            if [mean.len(), deviations.len()] == [channels; 2] && !deviations.contains(&0.0) && shift.unwrap_or(0.0) == 0.0 =>
        {
            Ok(Normalisation::Affine(Scaling { shift: mean, scale: deviations.iter().map(|deviation| scale / deviation).collect() }))
        }
        _ => Err(config.invalid(&format!(
            "\"latents_mean\" and a nonzero \"latents_std\" go together, with {channels} values each and no \"shift_factor\""
        ))),
    }
}

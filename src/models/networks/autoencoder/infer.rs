//! Reads an autoencoder's config off a file's names and shapes.

use serde_json::json;

use super::config::{DOWN_BLOCK, HALVES, HALVES_KEY, UP_BLOCK};
use super::{CLASS, FLUX2_CLASS};
use crate::Result;
use crate::models::networks::settings::{CLASS_DEFAULT, Guess, block_types, inferred, level_widths};
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

const DOWN: &str = "encoder.down_blocks";
const UP: &str = "decoder.up_blocks";

pub(crate) fn infer(tensors: &Tensors, scaling: Vec<Guess>, assumptions: &mut Vec<String>) -> Result<Config> {
    let has_encoder = tensors.has("encoder");
    let has_decoder = tensors.has("decoder");
    let is_flux2 = tensors.has("bn");

    // If the file has both halves, the settings that they share are read off the encoder.
    let blocks = if has_encoder { DOWN } else { UP };
    let latent_channels = if has_encoder {
        tensors.extent("encoder.conv_out.weight", 0)? / 2
    } else {
        tensors.extent("decoder.conv_in.weight", 1)?
    };
    let levels = tensors.count(|level| format!("{blocks}.{level}"));
    let resnets = tensors.count(|layer| format!("{blocks}.0.resnets.{layer}"));
    // A decoder's block has one more resnet than the config states.
    let layers_per_block = if has_encoder { resnets } else { resnets - 1 };
    let middle_attends = HALVES.iter().any(|half| tensors.has(&format!("{half}.mid_block.attentions.0")));

    // A config lists the decoder's widths in the encoder's order.
    let mut decoder_widths = Vec::new();
    if has_decoder {
        decoder_widths = level_widths(tensors, UP, levels)?;
        decoder_widths.reverse();
    }
    let shared_widths = if has_decoder && !has_encoder {
        decoder_widths.clone()
    } else {
        level_widths(tensors, DOWN, levels)?
    };

    let mut seen = vec![
        (CLASS_KEY, json!(if is_flux2 { FLUX2_CLASS } else { CLASS })),
        ("latent_channels", json!(latent_channels)),
        ("block_out_channels", json!(shared_widths)),
        ("layers_per_block", json!(layers_per_block)),
        ("mid_block_add_attention", json!(middle_attends)),
    ];
    let mut guesses =
        vec![("norm_num_groups", json!(32), CLASS_DEFAULT), ("act_fn", json!("silu"), CLASS_DEFAULT)];
    if has_encoder {
        seen.push(("in_channels", json!(tensors.extent("encoder.conv_in.weight", 1)?)));
        seen.push(("down_block_types", json!(block_types(tensors, DOWN, levels, DOWN_BLOCK))));
        seen.push(("use_quant_conv", json!(tensors.has("quant_conv"))));
        if is_flux2 {
            let patch_area = tensors.extent("bn.running_mean", 0)? / latent_channels.max(1);
            let patch = patch_area.isqrt().max(1);
            seen.push(("patch_size", json!([patch, patch])));
            guesses.push(("batch_norm_eps", json!(1e-4), "FLUX.2's"));
        }
    }
    if !is_flux2 {
        if !scaling.is_empty() {
            guesses.extend(scaling);
        } else if has_encoder {
            guesses.extend(usual_scaling(latent_channels));
        }
    }
    if has_decoder {
        seen.push(("out_channels", json!(tensors.extent("decoder.conv_out.weight", 0)?)));
        seen.push(("up_block_types", json!(block_types(tensors, UP, levels, UP_BLOCK))));
        seen.push(("use_post_quant_conv", json!(tensors.has("post_quant_conv"))));
        if decoder_widths != shared_widths {
            seen.push(("decoder_block_out_channels", json!(decoder_widths)));
        }
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

/// The scaling that published autoencoders with this many latent channels have.
fn usual_scaling(latent_channels: usize) -> Vec<Guess> {
    if latent_channels == 16 {
        vec![
            ("scaling_factor", json!(0.3611), "FLUX.1's (SD3's is 1.5305)"),
            ("shift_factor", json!(0.1159), "FLUX.1's (SD3's is 0.0609)"),
        ]
    } else {
        vec![("scaling_factor", json!(0.18215), "that of SD 1 and 2 (SDXL's is 0.13025)")]
    }
}

/// If the file holds only one half, this makes the config say so. diffusers' configs always describe both.
pub(crate) fn keep_present_halves(config: &mut Config, tensors: &Tensors) {
    let present: Vec<&str> = HALVES.into_iter().filter(|half| tensors.has(half)).collect();
    if present.len() == 1 && !config.has(HALVES_KEY) {
        config.set(HALVES_KEY, json!(present));
    }
}

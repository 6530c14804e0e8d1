//! Reads an autoencoder's config off a file's names and shapes.

use serde_json::json;

use super::config::{DOWN_BLOCK, HALVES, HALVES_KEY, UP_BLOCK};
use super::{CLASS, FLUX2_CLASS};
use crate::Result;
use crate::models::networks::settings::{CLASS_DEFAULT, inferred};
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

pub(crate) fn infer(
    tensors: &Tensors,
    scaling_factor: Option<(f64, &'static str)>,
    assumptions: &mut Vec<String>,
) -> Result<Config> {
    let ([has_encoder, has_decoder], is_flux2) = (HALVES.map(|half| tensors.has(half)), tensors.has("bn"));
    let (down, up) = ("encoder.down_blocks", "decoder.up_blocks");
    // Where there are both halves, the encoder tells what they share, and the decoder must fit it.
    let (blocks, latent_channels, extra_layers) = if has_encoder {
        (down, tensors.extent("encoder.conv_out.weight", 0)? / 2, 0)
    } else {
        (up, tensors.extent("decoder.conv_in.weight", 1)?, 1)
    };
    let levels = 0..tensors.count(|level| format!("{blocks}.{level}"));
    let widths = |blocks: &str| -> Result<Vec<usize>> {
        levels
            .clone()
            .map(|level| tensors.extent(&format!("{blocks}.{level}.resnets.0.conv1.weight"), 0))
            .collect()
    };
    let kinds = |blocks: &str, plain: &str| -> Vec<String> {
        let attends = |level| tensors.has(&format!("{blocks}.{level}.attentions"));
        levels.clone().map(|level| format!("{}{plain}", if attends(level) { "Attn" } else { "" })).collect()
    };
    let decoder_widths = has_decoder
        .then(|| widths(up))
        .transpose()?
        .map(|widths| widths.into_iter().rev().collect::<Vec<_>>());
    let shared_widths = match &decoder_widths {
        Some(widths) if !has_encoder => widths.clone(),
        _ => widths(down)?,
    };

    let mut seen = vec![
        (CLASS_KEY, json!(if is_flux2 { FLUX2_CLASS } else { CLASS })),
        ("latent_channels", json!(latent_channels)),
        ("block_out_channels", json!(shared_widths)),
        (
            "layers_per_block",
            json!(tensors.count(|layer| format!("{blocks}.0.resnets.{layer}")) - extra_layers),
        ),
        (
            "mid_block_add_attention",
            json!(HALVES.iter().any(|half| tensors.has(&format!("{half}.mid_block.attentions.0")))),
        ),
    ];
    let mut guesses =
        vec![("norm_num_groups", json!(32), CLASS_DEFAULT), ("act_fn", json!("silu"), CLASS_DEFAULT)];
    if has_encoder {
        seen.extend([
            ("in_channels", json!(tensors.extent("encoder.conv_in.weight", 1)?)),
            ("down_block_types", json!(kinds(down, DOWN_BLOCK))),
            ("use_quant_conv", json!(tensors.has("quant_conv"))),
        ]);
        if is_flux2 {
            let patch = (tensors.extent("bn.running_mean", 0)? / latent_channels.max(1)).isqrt().max(1);
            seen.push(("patch_size", json!([patch, patch])));
            guesses.push(("batch_norm_eps", json!(1e-4), "FLUX.2's"));
        }
    }
    match scaling_factor {
        _ if is_flux2 => {}
        Some((factor, whose)) => guesses.push(("scaling_factor", json!(factor), whose)),
        None if !has_encoder => {}
        None if latent_channels == 16 => {
            guesses.push(("scaling_factor", json!(0.3611), "FLUX.1's (SD3's is 1.5305)"));
            guesses.push(("shift_factor", json!(0.1159), "FLUX.1's (SD3's is 0.0609)"));
        }
        None => guesses.push(("scaling_factor", json!(0.18215), "that of SD 1 and 2 (SDXL's is 0.13025)")),
    }
    if let Some(widths) = decoder_widths {
        seen.extend([
            ("out_channels", json!(tensors.extent("decoder.conv_out.weight", 0)?)),
            ("up_block_types", json!(kinds(up, UP_BLOCK))),
            ("use_post_quant_conv", json!(tensors.has("post_quant_conv"))),
        ]);
        seen.extend((widths != shared_widths).then(|| ("decoder_block_out_channels", json!(widths))));
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

/// A config describes both halves, even beside a file that holds one.
pub(crate) fn keep_present_halves(config: &mut Config, tensors: &Tensors) {
    let present: Vec<&str> = HALVES.into_iter().filter(|half| tensors.has(half)).collect();
    if present.len() == 1 && !config.has(HALVES_KEY) {
        config.set(HALVES_KEY, json!(present));
    }
}

//! Reads a `UNet2DModel`'s config off a file's names and shapes.

use serde_json::{Value, json};

use super::CLASS;
use crate::Result;
use crate::models::naming::DIFFUSERS;
use crate::models::networks::settings::{CLASS_DEFAULT, block_types, inferred, level_widths};
use crate::models::sharktank;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

pub(crate) fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    sharktank::check_uncut(tensors)?;
    let levels = tensors.count(|level| format!("down_blocks.{level}"));
    let seen = vec![
        (CLASS_KEY, json!(CLASS)),
        ("in_channels", json!(tensors.extent("conv_in.weight", 1)?)),
        ("out_channels", json!(tensors.extent("conv_out.weight", 0)?)),
        ("time_embedding_dim", json!(tensors.extent("time_embedding.linear_1.weight", 0)?)),
        ("block_out_channels", json!(level_widths(tensors, "down_blocks", levels)?)),
        ("layers_per_block", json!(tensors.count(|layer| format!("down_blocks.0.resnets.{layer}")))),
        ("down_block_types", json!(block_types(tensors, "down_blocks", levels, "DownBlock2D"))),
        ("up_block_types", json!(block_types(tensors, "up_blocks", levels, "UpBlock2D"))),
        ("mid_block_type", json!(tensors.has("mid_block").then_some("UNetMidBlock2D"))),
        ("add_attention", json!(tensors.has("mid_block.attentions.0"))),
    ];

    // A file that does not have diffusers' names is one of DDPM's own checkpoints, or an early conversion of one.
    let is_ddpm = tensors.naming.scheme() != DIFFUSERS;
    let guess = |key, ddpm: Value, default: Value| {
        if is_ddpm { (key, ddpm, "DDPM's setting") } else { (key, default, CLASS_DEFAULT) }
    };
    let guesses = vec![
        guess("norm_eps", json!(1e-6), json!(1e-5)),
        guess("freq_shift", json!(1), json!(0)),
        guess("flip_sin_to_cos", json!(false), json!(true)),
        guess("downsample_padding", json!(0), json!(1)),
        guess("attention_head_dim", Value::Null, json!(8)),
        guess("norm_num_groups", json!(32), json!(32)),
    ];
    let config = inferred(tensors, seen, guesses, assumptions);
    assumptions.push("act_fn, center_input_sample, mid_block_scale_factor and attn_norm_num_groups are the class's defaults".into());
    Ok(config)
}

//! The names of LDM's and Black Forest Labs' autoencoders, and of PyTorch ports of DDPM.

use crate::models::naming::{Respellings, respell, segments};

/// A name that starts with one of these is LDM's, since diffusers calls these modules otherwise.
pub(super) const ROOTS: [&str; 5] = ["temb", "down", "mid", "up", "norm_out"];

pub(super) const PROJECTIONS: Respellings =
    &[("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "proj_out")];

pub(super) const NESTED_QUANT_CONVS: Respellings =
    &[("quant_conv", "encoder.quant_conv"), ("post_quant_conv", "decoder.post_quant_conv")];

/// A longer path must come before any shorter path that is part of it.
const MODULES: Respellings = &[
    ("time_embedding.linear_1", "temb.dense.0"),
    ("time_embedding.linear_2", "temb.dense.1"),
    ("time_embedding", "temb"),
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("mid_block", "mid"),
    ("down_blocks", "down"),
    ("up_blocks", "up"),
    ("resnets", "block"),
    ("attentions", "attn"),
    ("downsamplers.0", "downsample"),
    ("upsamplers.0", "upsample"),
    ("conv_norm_out", "norm_out"),
    ("conv_shortcut", "nin_shortcut"),
    ("time_emb_proj", "temb_proj"),
    ("group_norm", "norm"),
];

/// Respells one of diffusers' paths as LDM has it.
///
/// diffusers numbers up blocks in the order that they run, and LDM by level, from `top_level` down.
pub(super) fn path(path: &str, top_level: usize) -> String {
    let mut segments: Vec<String> = path.split('.').map(Into::into).collect();
    if let Some(place) = segments.iter().position(|segment| segment == "up_blocks")
        && let Some(number) = segments.get_mut(place + 1)
        && let Ok(index) = number.parse::<usize>()
    {
        // A block past the last keeps its number, which no block of the file has.
        *number = top_level.checked_sub(index).unwrap_or(index).to_string();
    }
    respell(&segments.join("."), MODULES)
}

/// The level's number in a name that starts like `up.3.`, or like TensorFlow's `up_3/`. `side` is `up` or `down`.
pub(super) fn level(name: &str, side: &str) -> Option<usize> {
    let rest = name.strip_prefix(side)?.strip_prefix(['.', '_'])?;
    segments(rest).next()?.parse().ok()
}

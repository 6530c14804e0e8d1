//! Reads the transformer's config off a file's names and shapes.

use serde_json::json;

use super::{AXES, NETWORK};
use crate::Result;
use crate::models::networks::settings::inferred;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

pub(super) fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let width = tensors.extent("x_embedder.weight", 0)?;
    let head_width = tensors.extent("transformer_blocks.0.attn.norm_q.weight", 0)?;
    let mlp_width = tensors.extent("transformer_blocks.0.ff.linear_out.weight", 1)?;
    // The width times the ratio is rounded down, so an inexact ratio must not fall short.
    let mut mlp_ratio = mlp_width as f64 / width.max(1) as f64;
    if ((width as f64 * mlp_ratio) as usize) < mlp_width {
        mlp_ratio = mlp_ratio.next_up();
    }
    let time_width = tensors.extent("time_guidance_embed.timestep_embedder.linear_1.weight", 1)?;
    let seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(tensors.extent("x_embedder.weight", 1)?)),
        ("joint_attention_dim", json!(tensors.extent("context_embedder.weight", 1)?)),
        ("attention_head_dim", json!(head_width)),
        ("num_attention_heads", json!(width / head_width.max(1))),
        ("mlp_ratio", json!(mlp_ratio)),
        ("timestep_guidance_channels", json!(time_width)),
        ("num_layers", json!(tensors.count(|block| format!("transformer_blocks.{block}")))),
        ("num_single_layers", json!(tensors.count(|block| format!("single_transformer_blocks.{block}")))),
        ("guidance_embeds", json!(tensors.has("time_guidance_embed.guidance_embedder"))),
    ];
    let guesses = vec![
        ("axes_dims_rope", json!(vec![head_width / AXES; AXES]), "a quarter of a head each, as in FLUX.2"),
        ("rope_theta", json!(2000), "FLUX.2's"),
    ];
    Ok(inferred(tensors, seen, guesses, assumptions))
}

//! The transformer's names in Black Forest Labs' own files.

use crate::models::naming::{Respellings, Scheme, Share};
use crate::models::networks::joint::MLP_RATIO;
use crate::models::networks::original::{Originals, third_of_qkv};

pub(super) const ORIGINALS: Originals = Originals {
    scheme: Scheme("Black Forest Labs'"),
    marks: &["single_blocks.0.modulation.lin.weight", "single_transformer_blocks.0.norm.linear.weight"],
    original_mark: "single_blocks.0.modulation.lin.weight",
    respellings: |first| match first {
        "transformer_blocks" => DOUBLE_NAMES,
        "single_transformer_blocks" => SINGLE_NAMES,
        _ => OTHER_NAMES,
    },
    share,
    has_shift_first: true,
};

const OTHER_NAMES: Respellings = &[
    ("x_embedder", "img_in"),
    ("context_embedder", "txt_in"),
    ("time_text_embed.timestep_embedder", "time_in"),
    ("time_text_embed.guidance_embedder", "guidance_in"),
    ("time_text_embed.text_embedder", "vector_in"),
    ("linear_1", "in_layer"),
    ("linear_2", "out_layer"),
    ("norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("proj_out", "final_layer.linear"),
];
const DOUBLE_NAMES: Respellings = &[
    ("transformer_blocks", "double_blocks"),
    ("norm1.linear", "img_mod.lin"),
    ("norm1_context.linear", "txt_mod.lin"),
    ("attn.to_q", "img_attn.qkv"),
    ("attn.to_k", "img_attn.qkv"),
    ("attn.to_v", "img_attn.qkv"),
    ("attn.add_q_proj", "txt_attn.qkv"),
    ("attn.add_k_proj", "txt_attn.qkv"),
    ("attn.add_v_proj", "txt_attn.qkv"),
    ("attn.norm_q", "img_attn.norm.query_norm"),
    ("attn.norm_k", "img_attn.norm.key_norm"),
    ("attn.norm_added_q", "txt_attn.norm.query_norm"),
    ("attn.norm_added_k", "txt_attn.norm.key_norm"),
    ("attn.to_out.0", "img_attn.proj"),
    ("attn.to_add_out", "txt_attn.proj"),
    ("ff.net", "img_mlp"),
    ("ff_context.net", "txt_mlp"),
    ("0.proj", "0"),
];
const SINGLE_NAMES: Respellings = &[
    ("single_transformer_blocks", "single_blocks"),
    ("norm.linear", "modulation.lin"),
    ("attn.to_q", "linear1"),
    ("attn.to_k", "linear1"),
    ("attn.to_v", "linear1"),
    ("proj_mlp", "linear1"),
    ("proj_out", "linear2"),
    ("attn.norm_q", "norm.query_norm"),
    ("attn.norm_k", "norm.key_norm"),
];

/// A single block's `linear1` has the rows of the MLP after those of the queries, keys and values.
fn share(layer: &str) -> Share {
    let third = third_of_qkv(layer);
    let count = 3 + MLP_RATIO;
    if layer.ends_with(".proj_mlp") {
        Share { index: 3, span: MLP_RATIO, count }
    } else if third.count > 1 && layer.starts_with("single_") {
        Share { count, ..third }
    } else {
        third
    }
}

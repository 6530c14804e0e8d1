//! The transformer's names in Black Forest Labs' own files.

use crate::models::naming::{Respellings, Scheme};
use crate::models::networks::original::{Originals, third_of_qkv};

pub(super) const ORIGINALS: Originals = Originals {
    scheme: Scheme("Black Forest Labs'"),
    marks: &["single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight"],
    original_mark: "single_stream_modulation.lin.weight",
    respellings: |first| match first {
        "transformer_blocks" => DOUBLE_NAMES,
        "single_transformer_blocks" => SINGLE_NAMES,
        _ => ORIGINAL_NAMES,
    },
    share: third_of_qkv,
    has_shift_first: true,
};

const ORIGINAL_NAMES: Respellings = &[
    ("x_embedder", "img_in"),
    ("context_embedder", "txt_in"),
    ("time_guidance_embed.timestep_embedder", "time_in"),
    ("time_guidance_embed.guidance_embedder", "guidance_in"),
    ("linear_1", "in_layer"),
    ("linear_2", "out_layer"),
    ("norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("linear", "lin"),
    ("proj_out", "final_layer.linear"),
];
const DOUBLE_NAMES: Respellings = &[
    ("transformer_blocks", "double_blocks"),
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
    ("ff", "img_mlp"),
    ("ff_context", "txt_mlp"),
    ("linear_in", "0"),
    ("linear_out", "2"),
];
const SINGLE_NAMES: Respellings = &[
    ("single_transformer_blocks", "single_blocks"),
    ("attn.to_qkv_mlp_proj", "linear1"),
    ("attn.to_out", "linear2"),
    ("attn.norm_q", "norm.query_norm"),
    ("attn.norm_k", "norm.key_norm"),
];

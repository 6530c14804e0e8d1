//! The transformer's names in Stability AI's own files.

use crate::models::naming::{Respellings, Scheme};
use crate::models::networks::original::{Originals, third_of_qkv};

pub(super) const ORIGINALS: Originals = Originals {
    scheme: Scheme("Stability AI's"),
    marks: &["joint_blocks.0.x_block.attn.qkv.weight", "pos_embed.pos_embed"],
    original_mark: "joint_blocks.0.x_block.attn.qkv.weight",
    respellings: |first| if first == "transformer_blocks" { BLOCK_NAMES } else { OTHER_NAMES },
    share: third_of_qkv,
    has_shift_first: true,
};

const OTHER_NAMES: Respellings = &[
    ("pos_embed.proj", "x_embedder.proj"),
    ("pos_embed.pos_embed", "pos_embed"),
    ("time_text_embed.timestep_embedder", "t_embedder"),
    ("time_text_embed.text_embedder", "y_embedder"),
    ("linear_1", "mlp.0"),
    ("linear_2", "mlp.2"),
    ("norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("proj_out", "final_layer.linear"),
];
const BLOCK_NAMES: Respellings = &[
    ("transformer_blocks", "joint_blocks"),
    ("attn", "x_block.attn"),
    ("attn2", "x_block.attn2"),
    ("to_q", "qkv"),
    ("to_k", "qkv"),
    ("to_v", "qkv"),
    ("norm_q", "ln_q"),
    ("norm_k", "ln_k"),
    ("to_out.0", "proj"),
    ("x_block.attn.add_q_proj", "context_block.attn.qkv"),
    ("x_block.attn.add_k_proj", "context_block.attn.qkv"),
    ("x_block.attn.add_v_proj", "context_block.attn.qkv"),
    ("x_block.attn.norm_added_q", "context_block.attn.ln_q"),
    ("x_block.attn.norm_added_k", "context_block.attn.ln_k"),
    ("x_block.attn.to_add_out", "context_block.attn.proj"),
    ("norm1.linear", "x_block.adaLN_modulation.1"),
    ("norm1_context.linear", "context_block.adaLN_modulation.1"),
    ("ff", "x_block.mlp"),
    ("ff_context", "context_block.mlp"),
    ("net.0.proj", "fc1"),
    ("net.2", "fc2"),
];

//! Reads a text encoder's config off a file's names and shapes.

use serde_json::json;

use super::{MODEL_TYPE, OPEN_CLIP, Pooling, SKIPPED_LAYERS, Usage};
use crate::Result;
use crate::models::networks::settings::{HEAD_WIDTH, inferred};
use crate::models::tensors::Tensors;
use crate::source::Config;

/// SD 2 runs 23 of OpenCLIP-H's 24 layers. diffusers stores only those, and so do files converted from diffusers.
const SD2_LAYERS: usize = 23;

pub(crate) fn infer(tensors: &Tensors, usage: Usage, assumptions: &mut Vec<String>) -> Result<Config> {
    let width = tensors.extent("embeddings.token_embedding.weight", 1)?;
    let layers = tensors.count(|layer| format!("encoder.layers.{layer}"));
    let mut seen = vec![
        ("model_type", json!(MODEL_TYPE)),
        ("vocab_size", json!(tensors.extent("embeddings.token_embedding.weight", 0)?)),
        ("max_position_embeddings", json!(tensors.extent("embeddings.position_embedding.weight", 0)?)),
        ("hidden_size", json!(width)),
        ("intermediate_size", json!(tensors.extent("encoder.layers.0.mlp.fc1.weight", 0)?)),
        ("num_hidden_layers", json!(layers)),
    ];
    if usage.pooling == Pooling::Projected {
        seen.push(("projection_dim", json!(tensors.extent("text_projection.weight", 0)?)));
    }

    let heads = (width / HEAD_WIDTH).max(1);
    let mut guesses = vec![("num_attention_heads", json!(heads), "for CLIP's heads of 64")];
    if usage.is_open_clip {
        guesses.push(("hidden_act", json!("gelu"), "OpenCLIP's"));
    } else {
        guesses.push(("hidden_act", json!("quick_gelu"), "CLIP-L's"));
    }
    if usage.lacks_last_layer {
        if tensors.naming.scheme() == OPEN_CLIP && layers != SD2_LAYERS {
            guesses.push((SKIPPED_LAYERS, json!(1), "since SD 2 leaves out the last layer"));
        } else {
            guesses.push((SKIPPED_LAYERS, json!(0), "since the layer that SD 2 leaves out seems to be gone"));
        }
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

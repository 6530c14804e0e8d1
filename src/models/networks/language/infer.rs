//! Reads a language model's config off a file's names and shapes, and off the settings of a GGUF.

use serde_json::json;

use super::config::ADJACENT_PAIRS;
use super::naming::LLAMA_CPP;
use super::{LLAMA, QWEN3};
use crate::models::networks::MODEL_TYPE_KEY;
use crate::models::networks::settings::inferred;
use crate::models::tensors::Tensors;
use crate::source::Config;
use crate::{Failure, Result};

pub(super) fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let metadata = &tensors.file.metadata;
    let model_type = if tensors.has("layers.0.self_attn.q_norm") { QWEN3 } else { LLAMA };
    let architecture = metadata.get("general.architecture").filter(|_| tensors.naming.scheme() == LLAMA_CPP);
    if let Some(other) = architecture.filter(|own| *own != model_type) {
        return Err(Failure::model(format!(
            "{:?} is a language model of the architecture {other:?}, and diffc implements only {QWEN3} and {LLAMA}",
            tensors.file.path
        )));
    }
    let stated = |key: &str| metadata.get(&format!("{model_type}.{key}"))?.parse::<f64>().ok();

    let query_width = tensors.extent("layers.0.self_attn.q_proj.weight", 0)?;
    let head_width = match stated("attention.head_count") {
        _ if model_type == QWEN3 => tensors.extent("layers.0.self_attn.q_norm.weight", 0)?,
        Some(heads) => query_width / (heads as usize).max(1),
        None => {
            return Err(tensors.not_whole(
                "has no norms of queries as Qwen3 does, and no config.json that tells its heads",
            ));
        }
    };
    let heads = |width: usize| width / head_width.max(1);
    // A file that lacks the final norm has been cut short of the last layer, so its deepest state has no norm.
    let layers = tensors.count(|layer| format!("layers.{layer}")) + usize::from(!tensors.has("norm"));
    let mut seen = vec![
        (MODEL_TYPE_KEY, json!(model_type)),
        ("vocab_size", json!(tensors.extent("embed_tokens.weight", 0)?)),
        ("hidden_size", json!(tensors.extent("embed_tokens.weight", 1)?)),
        ("intermediate_size", json!(tensors.extent("layers.0.mlp.gate_proj.weight", 0)?)),
        ("num_hidden_layers", json!(layers)),
        ("num_attention_heads", json!(heads(query_width))),
        ("num_key_value_heads", json!(heads(tensors.extent("layers.0.self_attn.k_proj.weight", 0)?))),
        ("head_dim", json!(head_width)),
    ];
    if model_type == LLAMA && tensors.naming.scheme() == LLAMA_CPP {
        seen.push((ADJACENT_PAIRS, json!(true)));
    }
    let scaling = metadata.get(&format!("{model_type}.rope.scaling.type")).filter(|kind| *kind != "none");
    if let Some(kind) =
        scaling.map(String::as_str).or(tensors.file.has("rope_freqs.weight").then_some("llama3"))
    {
        seen.push(("rope_scaling", json!({ "rope_type": kind })));
    }

    let mut guesses = Vec::new();
    for (key, stated_key, usual) in
        [("rope_theta", "rope.freq_base", 1e6), ("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6)]
    {
        match stated(stated_key) {
            Some(value) => seen.push((key, json!(value))),
            None => guesses.push((key, json!(usual), "Qwen3's")),
        }
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

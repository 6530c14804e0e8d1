//! Reads a `Qwen3Config` or a `LlamaConfig`. A key that is absent has the class's default. As for CLIP, transformers
//! saves many settings that it never reads, so unknown keys are allowed.

use diffc_ir::Pairing;
use serde_json::{Value, json};

use super::{LanguageModel, QWEN3, Usage};
use crate::Result;
use crate::models::networks::MODEL_TYPE_KEY;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, divides, within,
};
use crate::source::{Config, Problem};

/// These two keys are diffc's own. The first lists the states that are read. The second says that the rows of the
/// queries and keys are in the order that llama.cpp gives a Llama's, in which a pair's channels are neighbours.
const OUTPUT_LAYERS: &str = "output_layers";
pub(super) const ADJACENT_PAIRS: &str = "adjacent_pairs";

const MAX_IDS: usize = 1 << 20;

impl LanguageModel {
    /// The states that are read are also written into `config`, so that the model's description has them.
    pub(super) fn from_config(
        config: &mut Config,
        usage: Usage,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let is_qwen = config.peek(MODEL_TYPE_KEY, String::new())? == QWEN3;
        let layers: usize = config.peek("num_hidden_layers", 32)?;
        let mut usual_states = (usage.states)(layers);
        if usage.is_alone && !config.has(OUTPUT_LAYERS) {
            if !is_qwen || usual_states.iter().any(|&state| state > layers) {
                usual_states = vec![layers];
            }
            assumptions.push(format!("the text encoder gives its states after {usual_states:?} layers; {OUTPUT_LAYERS:?} in its config chooses others"));
        }
        let states = config.peek(OUTPUT_LAYERS, usual_states)?;
        config.set(OUTPUT_LAYERS, json!(states));

        let mut config = config.clone();
        config.require("hidden_act", &["silu".into(), "swish".into()])?;
        config.require("quantization_config", &[Value::Null])?;
        for key in ["attention_bias", "mlp_bias", "use_sliding_window"] {
            config.require(key, &[false.into(), Value::Null])?;
        }
        let width = config.take("hidden_size", 4096)?;
        let heads = config.take("num_attention_heads", 32)?;
        let usual_head_width = if is_qwen { 128 } else { width / usize::max(heads, 1) };
        let model = Self {
            usage,
            vocabulary: None,
            ids: config.take("vocab_size", if is_qwen { 151_936 } else { 32_000 })?,
            width,
            hidden_width: config.take("intermediate_size", if is_qwen { 22_016 } else { 11_008 })?,
            heads,
            key_heads: config.take("num_key_value_heads", is_qwen.then_some(32))?.unwrap_or(heads),
            head_width: config.take("head_dim", None)?.unwrap_or(usual_head_width),
            layers,
            is_qwen,
            eps: config.take("rms_norm_eps", 1e-6)?,
            theta: theta(&mut config)?,
            pairing: if config.take(ADJACENT_PAIRS, false)? { Pairing::Adjacent } else { Pairing::Halves },
            states,
        };
        model.check().map_err(|problem| config.refuse(problem))?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("vocab_size", self.ids, MAX_IDS)?;
        within("hidden_size", self.width, MAX_CHANNELS)?;
        within("intermediate_size", self.hidden_width, 4 * MAX_CHANNELS)?;
        within("num_hidden_layers", self.layers, MAX_LAYERS_PER_BLOCK)?;
        within("head_dim", self.head_width, MAX_HEAD_WIDTH)?;
        within("num_attention_heads", self.heads, MAX_CHANNELS / self.head_width)?;
        divides("num_key_value_heads", self.key_heads, self.heads)?;
        within(OUTPUT_LAYERS, self.states.len(), MAX_LAYERS_PER_BLOCK)?;
        match self.states.iter().max() {
            Some(&deepest) if deepest > self.layers => Err(Problem {
                key: "num_hidden_layers",
                words: format!(
                    "is {}, but the state after {deepest} layers is read, so this is not the model's own text encoder",
                    self.layers
                ),
                limit: None,
            }),
            _ => Ok(()),
        }
    }
}

/// transformers 5 keeps θ among `rope_parameters`, and earlier versions beside `rope_scaling`.
fn theta(config: &mut Config) -> Result<f32> {
    let mut theta = config.take("rope_theta", None)?.unwrap_or(10_000.0);
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(mut rope) = config.section(key)? else { continue };
        for kind in ["rope_type", "type"] {
            rope.require(kind, &["default".into()])?;
        }
        theta = rope.take("rope_theta", theta)?;
    }
    Ok(theta)
}

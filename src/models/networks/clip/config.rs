//! Reads a `CLIPTextConfig`. A key that is absent has the class's default.
//!
//! transformers saves dozens of other models' settings in this config and reads none of them, so unknown keys
//! are allowed. The config's token ids are often wrong, so the tokenizer's ids are used.

use diffc_ir::Pointwise;
use serde::Deserialize;
use serde_json::Value;

use super::{Clip, Pooling, Usage};
use crate::models::networks::settings::{MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, divides, within};
use crate::models::tokenizer::Vocabulary;
use crate::source::{Config, Problem};
use crate::{Failure, Result};

/// These two keys are diffc's own. They say after which layer the hidden states are taken.
pub(crate) const SKIPPED_LAYERS: &str = "skipped_layers";
const FINAL_NORM: &str = "context_layer_norm";

const MAX_IDS: usize = 1 << 20;
const MAX_POSITIONS: usize = 1024;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
    QuickGelu,
    Gelu,
}

impl Clip {
    /// The settings that come from `usage` are also written into `config`, so that the model's
    /// description has them.
    pub(super) fn from_config(config: &mut Config, usage: Usage, vocabulary: Vocabulary) -> Result<Self> {
        let mut skipped_layers = config.peek(SKIPPED_LAYERS, usage.skipped_layers)?;
        if let Some(clip_skip) = usage.clip_skip {
            // A family that stops short of the last layer anyway does so for a clip skip of 1 too.
            let (kept_back, own) = match usage.lacks_last_layer {
                true => (2, skipped_layers),
                false => (1 + usage.skipped_layers, usage.skipped_layers),
            };
            skipped_layers = own.saturating_add((clip_skip as usize).saturating_sub(kept_back));
            let layers: usize = config.peek("num_hidden_layers", 12)?;
            if clip_skip == 0 || skipped_layers >= layers {
                let most = (layers + kept_back).saturating_sub(own + 1);
                let message =
                    format!("the option `clip_skip` must be 1 to {most} for this model, not {clip_skip}");
                return Err(Failure::options(message).with_setting("clip_skip").with_limit(most as u64));
            }
        }
        let normalises_context = config.peek(FINAL_NORM, usage.normalises_context)?;
        config.set(SKIPPED_LAYERS, skipped_layers.into());
        config.set(FINAL_NORM, normalises_context.into());

        let mut config = config.clone();
        config.require("use_attention_mask", &[false.into(), Value::Null])?;
        config.require("quantization_config", &[Value::Null])?;
        let width = config.take("hidden_size", 512)?;
        let clip = Self {
            name: usage.stage,
            vocabulary,
            ids: config.take("vocab_size", 49_408)?,
            positions: config.take("max_position_embeddings", 77)?,
            width,
            hidden_width: config.take("intermediate_size", 2048)?,
            heads: config.take("num_attention_heads", 8)?,
            layers: config.take("num_hidden_layers", 12)?,
            activation: match config.take("hidden_act", Activation::QuickGelu)? {
                Activation::QuickGelu => Pointwise::QuickGelu,
                Activation::Gelu => Pointwise::Gelu,
            },
            eps: config.take("layer_norm_eps", 1e-5)?,
            skipped_layers,
            normalises_context,
            pooled_width: match usage.pooling {
                Pooling::None => None,
                Pooling::Unprojected => Some(width),
                Pooling::Projected => Some(config.take("projection_dim", 512)?),
            },
            projects: usage.pooling == Pooling::Projected,
            inversions: Vec::new(),
        };
        clip.check().map_err(|problem| config.refuse(problem))?;
        Ok(clip)
    }

    fn check(&self) -> Result<(), Problem> {
        within("vocab_size", self.ids, MAX_IDS)?;
        within("hidden_size", self.width, MAX_CHANNELS)?;
        within("intermediate_size", self.hidden_width, 4 * MAX_CHANNELS)?;
        within("projection_dim", self.pooled_width.unwrap_or(1), MAX_CHANNELS)?;
        within("num_hidden_layers", self.layers, MAX_LAYERS_PER_BLOCK)?;
        divides("num_attention_heads", self.heads, self.width)?;
        if !(3..=MAX_POSITIONS).contains(&self.positions) {
            let words = format!("must be 3 to {MAX_POSITIONS}");
            return Err(Problem { key: "max_position_embeddings", words, limit: Some(MAX_POSITIONS) });
        }
        if self.skipped_layers > self.layers {
            let words = format!("is more than the {} layers", self.layers);
            return Err(Problem { key: SKIPPED_LAYERS, words, limit: Some(self.layers) });
        }
        Ok(())
    }
}

//! Reads a `CLIPTextConfig`. A key that is absent has the class's default.
//!
//! transformers saves dozens of settings of other models with it, and reads none, so unknown keys
//! are let through. The token ids in it are often wrong, and the tokenizer's are used.

use diffc_ir::Pointwise;
use serde::Deserialize;
use serde_json::Value;

use super::Clip;
use crate::Result;
use crate::models::Lineage;
use crate::models::settings::{MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, divides, within};
use crate::source::{Config, Part, Vocabulary};

/// diffc's own keys, which say where the context is taken from.
pub(in crate::models) const SKIPPED_LAYERS: &str = "skipped_layers";
const FINAL_NORM: &str = "context_layer_norm";

const MAX_IDS: usize = 1 << 20;
const MAX_POSITIONS: usize = 1024;

/// Which encoder of which family.
#[derive(Clone, Copy)]
pub(in crate::models) struct Role {
    pub(in crate::models) part: Part,
    pub(in crate::models) lineage: Lineage,
}

impl Role {
    /// Whether OpenCLIP trained it, as against OpenAI.
    pub(super) fn is_open_clip(self) -> bool {
        self.lineage == Lineage::Sd2 || self.part == Part::TextEncoder2
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
    QuickGelu,
    Gelu,
}

impl Clip {
    /// `config` gains the settings that come from the role.
    pub(in crate::models) fn from_config(
        config: &mut Config,
        role: Role,
        vocabulary: Option<Vocabulary>,
    ) -> Result<Self> {
        let is_xl = role.lineage == Lineage::Xl;
        let (skipped_layers, normalises_context) =
            (config.peek(SKIPPED_LAYERS, usize::from(is_xl))?, config.peek(FINAL_NORM, !is_xl)?);
        config.set(SKIPPED_LAYERS, skipped_layers.into());
        config.set(FINAL_NORM, normalises_context.into());

        let mut config = config.clone();
        config.require("use_attention_mask", &[false.into(), Value::Null])?;
        config.require("quantization_config", &[Value::Null])?;
        let clip = Self {
            part: role.part,
            vocabulary: vocabulary.unwrap_or_else(|| Vocabulary::clip(role.is_open_clip())),
            ids: config.take("vocab_size", 49_408)?,
            positions: config.take("max_position_embeddings", 77)?,
            width: config.take("hidden_size", 512)?,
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
            pooled_width: (role.part == Part::TextEncoder2)
                .then(|| config.take("projection_dim", 512))
                .transpose()?,
        };
        clip.check().map_err(|problem| config.invalid(&problem))?;
        Ok(clip)
    }

    fn check(&self) -> Result<(), String> {
        within("vocab_size", self.ids, MAX_IDS)?;
        within("hidden_size", self.width, MAX_CHANNELS)?;
        within("intermediate_size", self.hidden_width, 4 * MAX_CHANNELS)?;
        within("projection_dim", self.pooled_width.unwrap_or(1), MAX_CHANNELS)?;
        within("num_hidden_layers", self.layers, MAX_LAYERS_PER_BLOCK)?;
        divides("num_attention_heads", self.heads, self.width)?;
        if !(3..=MAX_POSITIONS).contains(&self.positions) {
            return Err(format!("\"max_position_embeddings\" must be 3 to {MAX_POSITIONS}"));
        }
        if self.skipped_layers > self.layers {
            return Err(format!("{SKIPPED_LAYERS:?} is more than the {} layers", self.layers));
        }
        Ok(())
    }
}

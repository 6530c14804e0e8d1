//! Reads a `T5Config`, or infers one from a file's names and shapes. A key that is absent has the class's default. As for
//! CLIP, transformers saves many settings that it never reads, so unknown keys are allowed.

use diffc_runtime::internal::recipe::TokenizerKind;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::{BIAS, MODEL_TYPE, T5};
use crate::models::networks::MODEL_TYPE_KEY;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, inferred, within,
};
use crate::models::parts::Parts;
use crate::models::tensors::Tensors;
use crate::models::tokenizer::Vocabulary;
use crate::source::{Config, Problem};
use crate::{Failure, Result};

const MAX_IDS: usize = 1 << 20;
const MAX_BUCKETS: usize = 128;
const KIND_OF_MLP: &str = "feed_forward_proj";
const GATED_GELU: &str = "gated-gelu";

impl T5 {
    /// Reads the part `name`, for rows of `length` ids.
    pub(crate) fn read(
        parts: &mut Parts,
        name: &'static str,
        length: usize,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let vocabulary = parts.vocabularies.get(name).cloned();
        if vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.kind != TokenizerKind::Unigram) {
            let message =
                format!("the tokenizer of `{name}` is not T5's; give the option `tokenizer` its own");
            return Err(Failure::model(message).with_part(name));
        }
        let config = parts.config(name, assumptions, infer)?.clone();
        let model =
            Self::from_config(config, name, length, vocabulary).map_err(|failure| failure.with_part(name))?;
        // Some files keep only `wo` and the vectors in f32.
        let is_stored_wide = parts.found[name].values_or_listing().is_some_and(|tensors| {
            let query = tensors.naming.tensor("encoder.block.0.layer.0.SelfAttention.q.weight");
            tensors.file.block_format(&query).is_none()
                && tensors.file.dtype(&query, model.heads * model.head_width * model.width)
                    == Some(Dtype::F32)
        });
        Ok(Self { is_stored_wide, ..model })
    }

    fn from_config(
        mut config: Config,
        name: &'static str,
        length: usize,
        vocabulary: Option<Vocabulary>,
    ) -> Result<Self> {
        // The class's default is the first T5's MLP, which no model of pictures uses.
        let kind = config.peek(KIND_OF_MLP, "relu".to_owned())?;
        config.set(KIND_OF_MLP, kind.into());
        config.require(KIND_OF_MLP, &[GATED_GELU.into()])?;
        config.require("dense_act_fn", &["gelu_new".into(), "gelu_pytorch_tanh".into()])?;
        config.require("quantization_config", &[Value::Null])?;
        let model = Self {
            name,
            vocabulary,
            length,
            ids: config.take("vocab_size", 32_128)?,
            width: config.take("d_model", 512)?,
            hidden_width: config.take("d_ff", 2048)?,
            heads: config.take("num_heads", 8)?,
            head_width: config.take("d_kv", 64)?,
            layers: config.take("num_layers", 6)?,
            eps: config.take("layer_norm_epsilon", 1e-6)?,
            buckets: config.take("relative_attention_num_buckets", 32)?,
            longest_distance: config.take("relative_attention_max_distance", 128)?,
            is_stored_wide: false,
        };
        model.check().map_err(|problem| config.refuse(problem))?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("vocab_size", self.ids, MAX_IDS)?;
        within("d_model", self.width, MAX_CHANNELS)?;
        within("d_ff", self.hidden_width, 4 * MAX_CHANNELS)?;
        within("d_kv", self.head_width, MAX_HEAD_WIDTH)?;
        within("num_heads", self.heads, MAX_CHANNELS / self.head_width)?;
        within("num_layers", self.layers, MAX_LAYERS_PER_BLOCK)?;
        if !(4..=MAX_BUCKETS).contains(&self.buckets) || self.longest_distance <= self.buckets / 4 {
            let words = format!("must be 4 to {MAX_BUCKETS}, and less than four times the longest distance");
            return Err(Problem { key: "relative_attention_num_buckets", words, limit: Some(MAX_BUCKETS) });
        }
        Ok(())
    }
}

fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let bias = format!("{BIAS}.weight");
    let heads = tensors.extent(&bias, 1)?;
    let query_width = tensors.extent("encoder.block.0.layer.0.SelfAttention.q.weight", 0)?;
    let seen = vec![
        (MODEL_TYPE_KEY, json!(MODEL_TYPE)),
        (KIND_OF_MLP, json!(GATED_GELU)),
        ("vocab_size", json!(tensors.extent("shared.weight", 0)?)),
        ("d_model", json!(tensors.extent("shared.weight", 1)?)),
        ("d_ff", json!(tensors.extent("encoder.block.0.layer.1.DenseReluDense.wi_0.weight", 0)?)),
        ("num_heads", json!(heads)),
        ("d_kv", json!(query_width / heads.max(1))),
        ("num_layers", json!(tensors.count(|block| format!("encoder.block.{block}")))),
        ("relative_attention_num_buckets", json!(tensors.extent(&bias, 0)?)),
    ];
    let guesses = vec![("relative_attention_max_distance", json!(128), "T5's")];
    Ok(inferred(tensors, seen, guesses, assumptions))
}

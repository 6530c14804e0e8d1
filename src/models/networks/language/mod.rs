//! A language model as a text encoder: Qwen3, or Llama, which is Qwen3 without the norms of queries and keys. Only
//! the layers up to the last state that is read are built.

mod config;
mod infer;
mod naming;

use diffc_codegen::Instance;
use diffc_ir::{Op, Pairing, Pointwise, Value, Weight};
use diffc_runtime::internal::recipe::TokenizerKind;

use super::Network;
use super::blocks::{Builder, Built, parameter};
use super::clip::{HIDDEN_STATES, INPUT_IDS};
use super::rotary::Rotation;
use crate::models::Stage;
use crate::models::parts::Parts;
use crate::models::tokenizer::Vocabulary;
use crate::{Failure, Result};

const QWEN3: &str = "qwen3";
const LLAMA: &str = "llama";
const ATTENTION_MASK: &str = "attention_mask";
/// The name of the port that says how many of the last rows are not the prompt's.
pub(crate) const PADDING: &str = "padding";
/// The id that follows a prompt, for a model that comes without a tokenizer.
const USUAL_PAD: u32 = 151_643;

pub(crate) const NETWORK: Network = Network {
    classes: &["Qwen3Model", "LlamaModel"],
    model_types: &[QWEN3, LLAMA],
    telltale_key: None,
    telltale_tensor: "embed_tokens.weight",
    find: naming::find,
};

/// How a family uses an encoder.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// The key of its part, which also names its stage.
    pub(crate) stage: &'static str,
    /// How many ids it reads in one run.
    pub(crate) length: usize,
    /// The states that are joined along their channels, each by the number of layers before it, for a model with so
    /// many layers. The config may override them.
    pub(crate) states: fn(usize) -> Vec<usize>,
    /// Whether it comes without a denoiser. It then gives its last state, unless it is a Qwen3 that has those.
    pub(crate) is_alone: bool,
    /// Whether it also gives [`PADDING`].
    pub(crate) counts_padding: bool,
}

pub(crate) struct LanguageModel {
    usage: Usage,
    pub(crate) vocabulary: Option<Vocabulary>,
    /// The number of rows in the token table.
    pub(crate) ids: usize,
    pub(crate) width: usize,
    hidden_width: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    layers: usize,
    is_qwen: bool,
    eps: f32,
    theta: f32,
    pairing: Pairing,
    pub(crate) states: Vec<usize>,
}

impl LanguageModel {
    pub(crate) fn read(parts: &mut Parts, usage: Usage, assumptions: &mut Vec<String>) -> Result<Self> {
        let vocabulary = parts.vocabularies.get(usage.stage).cloned();
        if vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.kind != TokenizerKind::ByteBpe) {
            let message =
                "the tokenizer is not Qwen3's, which this model needs; give the option `tokenizer` its own";
            return Err(Failure::model(message).with_part(usage.stage));
        }
        let config = parts.config(usage.stage, assumptions, infer::infer)?;
        let model = Self::from_config(config, usage, assumptions)
            .map_err(|failure| failure.with_part(usage.stage))?;
        Ok(Self { vocabulary, ..model })
    }

    /// What a family lacks of an encoder and its tokenizer, with the `repository` that has them.
    pub(crate) fn lacking(encoder: Option<&Self>, repository: &str) -> Vec<String> {
        let mut missing = Vec::new();
        if encoder.is_none() {
            missing
                .push(format!("its text encoder (the option `text_encoder`: {repository}, or a GGUF of it)"));
        }
        if encoder.is_none_or(|encoder| encoder.vocabulary.is_none()) {
            missing.push(format!("its tokenizer (the option `tokenizer`: {repository})"));
        }
        missing
    }

    pub(crate) fn class(&self) -> &'static str {
        NETWORK.classes[usize::from(!self.is_qwen)]
    }

    pub(crate) fn stage(&self) -> Result<Stage> {
        let Usage { stage, length, .. } = self.usage;
        let mut b = Builder::new(stage);
        let ids = b.input(INPUT_IDS, &[1, length])?;
        let count = self.prompt_length(&mut b, ids)?;
        let positions = b.iota("positions", &[1, length, 1, 1], 1, 0)?;
        let rotations = Op::Rotations { widths: vec![self.head_width], theta: self.theta };
        let rotation = Rotation {
            rotations: b.op("rotations", rotations, &[positions])?,
            pairing: self.pairing,
            norm: self.is_qwen.then_some(self.eps),
        };

        // `states[n]` is the result of the first `n` layers.
        let table = b.graph.add_weight(parameter("embed_tokens", "weight", &[self.ids, self.width]))?;
        let mut states = vec![b.op("embed_tokens", Op::Lookup, &[ids, table])?];
        let depth = self.states.iter().copied().max().unwrap_or(0);
        for index in 0..depth {
            states.push(self.layer(&mut b, &format!("layers.{index}"), states[index], rotation, count)?);
        }
        // As in transformers, only the state after the last layer goes through the final norm.
        if depth == self.layers {
            states[depth] = b.rms_norm("norm", states[depth], self.eps)?;
        }
        let read: Vec<Value> = self.states.iter().map(|&state| states[state]).collect();
        let joined = b.op(HIDDEN_STATES, Op::Concat { axis: 2 }, &read)?;
        b.graph.add_output(HIDDEN_STATES, joined);
        if self.usage.counts_padding {
            let padding = b.affine(count, -1.0, length as f32)?;
            b.graph.add_output(PADDING, padding);
        }

        // A layer after the config's last shows that the config is another model's.
        let modules = (0..depth).chain([self.layers]).map(|index| format!("layers.{index}"));
        Ok(Stage {
            lora_layers: naming::lora_layers,
            ..Stage::new(vec![Instance::new(b.graph, None)], modules)
        })
    }

    /// How many ids come before the padding: up to the last that the mask has, or without a mask the last that is not
    /// Qwen's padding. Each id gets a rank that grows with its place, and the mask outranks every other.
    fn prompt_length(&self, b: &mut Builder, ids: Value) -> Built {
        let length = self.usage.length;
        let input =
            Op::Input { name: ATTENTION_MASK.into(), shape: vec![1, length], fixed: false, optional: true };
        let mask = b.op(ATTENTION_MASK, input, &[])?;
        let mut is_prompt = b.graph.add_weight(Weight::Fill { value: 1.0, shape: vec![1, 1] })?;
        if self.is_qwen || !self.usage.is_alone {
            let pad = self.vocabulary.as_ref().map_or(USUAL_PAD, |vocabulary| vocabulary.pad);
            let distance = b.affine(ids, 1.0, -(pad as f32))?;
            let square = b.pointwise("padding.distance", Pointwise::Mul, &[distance, distance])?;
            is_prompt = b.pointwise("padding.is_not", Pointwise::Min, &[square, is_prompt])?;
        }
        let weights = b.affine(mask, length as f32 + 1.0, 0.0)?;
        let weights = b.add("padding.weights", weights, is_prompt)?;
        let places = b.iota("padding.places", &[1, length], 1, 1)?;
        let ranks = b.pointwise("padding.ranks", Pointwise::Mul, &[weights, places])?;
        let last = b.op("padding.last", Op::ArgMax, &[ranks])?;
        let count = b.affine(last, 1.0, 1.0)?;
        b.reshape("prompt_length", count, &[1])
    }

    fn layer(&self, b: &mut Builder, name: &str, x: Value, rotation: Rotation, count: Value) -> Built {
        let h = b.rms_norm(&format!("{name}.input_layernorm"), x, self.eps)?;
        let attention = format!("{name}.self_attn");
        let key_width = self.key_heads * self.head_width;
        let queries = b.projection(&format!("{attention}.q_proj"), h, self.heads * self.head_width)?;
        let queries = b.rotate(&format!("{attention}.q_norm"), queries, rotation)?;
        let keys = b.projection(&format!("{attention}.k_proj"), h, key_width)?;
        let keys = b.rotate(&format!("{attention}.k_norm"), keys, rotation)?;
        let values = b.projection(&format!("{attention}.v_proj"), h, key_width)?;
        let h = b.attend(&attention, &[queries, keys, values, count], self.heads, true)?;
        let h = b.projection(&format!("{attention}.o_proj"), h, self.width)?;
        let x = b.add(attention, h, x)?;

        let h = b.rms_norm(&format!("{name}.post_attention_layernorm"), x, self.eps)?;
        let gate = b.projection(&format!("{name}.mlp.gate_proj"), h, self.hidden_width)?;
        let value = b.projection(&format!("{name}.mlp.up_proj"), h, self.hidden_width)?;
        let h = b.gated(&format!("{name}.mlp"), gate, value)?;
        let h = b.projection(&format!("{name}.mlp.down_proj"), h, self.width)?;
        b.add(name, h, x)
    }
}

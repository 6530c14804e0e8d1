//! CLIP's text encoder, at any size: CLIP-L, OpenCLIP-H and bigG.

mod config;
mod infer;
mod naming;

use std::rc::Rc;

use diffc_codegen::Instance;
use diffc_ir::{Op, Pointwise, Value, Weight};
use diffc_runtime::internal::recipe::TokenizerKind;

pub(crate) use self::config::SKIPPED_LAYERS;
pub(crate) use self::naming::{OPEN_CLIP, find_all, is_lora_name, lora_layers};
use super::Network;
use super::blocks::{Builder, Built, parameter};
use crate::models::Stage;
use crate::models::inversion::Inversion;
use crate::models::parts::Parts;
use crate::models::tokenizer::Vocabulary;
use crate::{Failure, Result};

const MODEL_TYPE: &str = "clip_text_model";
/// The tensor that holds the vectors of textual inversions. No file has it.
const INVERSIONS: &str = "embeddings.inversions";

pub(crate) const NETWORK: Network = Network {
    classes: &["CLIPTextModel", "CLIPTextModelWithProjection"],
    model_types: &[MODEL_TYPE],
    telltale_key: None,
    telltale_tensor: "token_embedding.weight",
    find: naming::find,
};

/// The names of its stage's ports.
pub(crate) const INPUT_IDS: &str = "input_ids";
pub(crate) const HIDDEN_STATES: &str = "hidden_states";
pub(crate) const POOLED: &str = "text_embeds";

/// How a family uses an encoder.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// The key of its part, which also names its stage.
    pub(crate) stage: &'static str,
    /// Whether OpenCLIP trained it, and not OpenAI. That gives the activation and the padding that are assumed.
    pub(crate) is_open_clip: bool,
    /// How many of the last layers the hidden states do not go through. The config may override it.
    pub(crate) skipped_layers: usize,
    /// Whether the hidden states go through the final norm. The config may override it.
    pub(crate) normalises_context: bool,
    /// Whether diffusers stores it without its last layer. A file that still has that layer must skip it.
    pub(crate) lacks_last_layer: bool,
    pub(crate) pooling: Pooling,
    /// Which layer gives the hidden states, counted from the last of the published encoder. It overrides the config.
    pub(crate) clip_skip: Option<u32>,
}

impl Usage {
    /// OpenAI's encoder as its class runs it, without the pooled state.
    pub(crate) fn of_last_layer(stage: &'static str) -> Self {
        Self {
            stage,
            is_open_clip: false,
            skipped_layers: 0,
            normalises_context: true,
            lacks_last_layer: false,
            pooling: Pooling::None,
            clip_skip: None,
        }
    }
}

/// Whether an encoder also gives the state of the end token, and whether that goes through a projection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooling {
    None,
    Unprojected,
    Projected,
}

pub(crate) struct Clip {
    /// The name of its stage.
    pub(crate) name: &'static str,
    pub(crate) vocabulary: Vocabulary,
    /// The number of rows in the token table.
    pub(crate) ids: usize,
    positions: usize,
    pub(crate) width: usize,
    hidden_width: usize,
    heads: usize,
    layers: usize,
    activation: Pointwise,
    eps: f32,
    /// How many of the last layers the hidden states do not go through.
    skipped_layers: usize,
    normalises_context: bool,
    pub(crate) pooled_width: Option<usize>,
    projects: bool,
    /// The vectors of textual inversions, which follow the rows of the token table.
    inversions: Vec<f32>,
}

impl Clip {
    /// Reads the part that `usage` names. An encoder that came without a tokenizer gets CLIP's own.
    pub(crate) fn read(parts: &mut Parts, usage: Usage, assumptions: &mut Vec<String>) -> Result<Self> {
        let vocabulary =
            parts.vocabularies.entry(usage.stage).or_insert_with(|| Vocabulary::clip(usage.is_open_clip));
        let vocabulary = vocabulary.clone();
        if vocabulary.kind != TokenizerKind::WordBpe {
            let message = format!(
                "the tokenizer of `{}` is not CLIP's; give the option `tokenizer` its own",
                usage.stage
            );
            return Err(Failure::model(message).with_part(usage.stage));
        }
        let config = parts.config(usage.stage, assumptions, |tensors, assumptions| {
            infer::infer(tensors, usage, assumptions)
        })?;
        Self::from_config(config, usage, vocabulary).map_err(|failure| failure.with_part(usage.stage))
    }

    /// Has each of an inversion's words stand for its vectors.
    pub(crate) fn add_inversion(&mut self, inversion: &Inversion) -> Result<()> {
        let vectors = inversion.vectors_for(self.name, self.width)?;
        let id = self.ids + self.inversions.len() / self.width;
        for word in &inversion.words {
            self.vocabulary.add_inversion(word, id as u32, vectors.count);
        }
        self.inversions.extend(&vectors.values);
        Ok(())
    }

    pub(crate) fn class(&self) -> &'static str {
        if self.projects { NETWORK.classes[1] } else { NETWORK.classes[0] }
    }

    /// Says why the encoder cannot read prompts, if its tokenizer has ids that it lacks.
    pub(crate) fn check_vocabulary(&self) -> Result<(), String> {
        let largest_id = self.vocabulary.largest_id();
        if (largest_id as usize) < self.ids {
            return Ok(());
        }
        Err(format!(
            "`{}` has {} tokens, but its tokenizer's ids reach {largest_id}; give a diffusers folder with its own tokenizer",
            self.name, self.ids
        ))
    }

    /// How many ids the encoder reads in one run.
    pub(crate) fn length(&self) -> usize {
        match self.vocabulary.length {
            // A shorter length would leave no room between the start token and the end token.
            Some(length) if length > 2 => length.min(self.positions),
            _ => self.positions,
        }
    }

    pub(crate) fn stage(&self) -> Result<Stage> {
        let mut b = Builder::new(self.name);
        let ids = b.input(INPUT_IDS, &[1, self.length()])?;

        // `states[n]` is the result of the first `n` layers.
        let mut states = vec![self.embed(&mut b, ids)?];
        let context_layers = self.layers - self.skipped_layers;
        let layers_run = if self.pooled_width.is_some() { self.layers } else { context_layers };
        for index in 0..layers_run {
            states.push(self.layer(&mut b, &format!("encoder.layers.{index}"), states[index])?);
        }
        let mut context = states[context_layers];
        if self.normalises_context {
            context = b.layer_norm("final_layer_norm", context, self.eps)?;
        }
        b.graph.add_output(HIDDEN_STATES, context);
        if let Some(pooled_width) = self.pooled_width {
            let pooled = self.pool(&mut b, ids, states[layers_run], pooled_width)?;
            b.graph.add_output(POOLED, pooled);
        }

        // A file may have unread tensors in the skipped layers. It must not have a layer after the config's last,
        // so that layer is listed among the modules that are checked for leftovers.
        let modules = (0..layers_run).chain([self.layers]).map(|index| format!("encoder.layers.{index}"));
        let added = (!self.inversions.is_empty()).then(|| (INVERSIONS.into(), self.inversions.clone()));
        let added_tensors = Rc::new(added.into_iter().collect());
        Ok(Stage { lora_layers, added_tensors, ..Stage::new(vec![Instance::new(b.graph, None)], modules) })
    }

    /// Adds each token's embedding to the embedding of its position.
    fn embed(&self, b: &mut Builder, ids: Value) -> Built {
        let mut table = parameter("embeddings.token_embedding", "weight", &[self.ids, self.width]);
        if !self.inversions.is_empty() {
            let shape = vec![self.inversions.len() / self.width, self.width];
            table = Weight::Concat(vec![table, Weight::Source { name: INVERSIONS.into(), shape }], 0);
        }
        let table = b.graph.add_weight(table)?;
        let tokens = b.op("embeddings.token_embedding", Op::Gather { first: 0 }, &[ids, table])?;

        let length = self.length();
        let all_positions =
            parameter("embeddings.position_embedding", "weight", &[self.positions, self.width]);
        let positions = Weight::Slice { inner: Box::new(all_positions), axis: 0, start: 0, len: length };
        let positions = b.graph.add_weight(positions.reshape(&[1, length, self.width]))?;
        b.add("embeddings", tokens, positions)
    }

    fn layer(&self, b: &mut Builder, name: &str, x: Value) -> Built {
        let h = b.layer_norm(&format!("{name}.layer_norm1"), x, self.eps)?;
        let attention = format!("{name}.self_attn");
        let mut project = |layer: &str| b.linear(&format!("{attention}.{layer}"), h, self.width);
        let qkv = [project("q_proj")?, project("k_proj")?, project("v_proj")?];
        let h = b.attend(&attention, &qkv, self.heads, true)?;
        let h = b.linear(&format!("{attention}.out_proj"), h, self.width)?;
        let x = b.add(attention, h, x)?;

        let h = b.layer_norm(&format!("{name}.layer_norm2"), x, self.eps)?;
        let h = b.linear(&format!("{name}.mlp.fc1"), h, self.hidden_width)?;
        let h = b.pointwise(format!("{name}.mlp.activation"), self.activation, &[h])?;
        let h = b.linear(&format!("{name}.mlp.fc2"), h, self.width)?;
        b.add(name, h, x)
    }

    /// The state of the first end token. That token is found as the first id that is nearest to the end
    /// token's id. If the token table is too small for the tokenizer, its last row stands for the end token.
    fn pool(&self, b: &mut Builder, ids: Value, states: Value, width: usize) -> Built {
        let end = (self.vocabulary.end as usize).min(self.ids - 1) as f32;
        let above = b.affine(ids, 1.0, -end)?;
        let below = b.affine(ids, -1.0, end)?;
        let nearness = b.pointwise("end.nearness", Pointwise::Min, &[above, below])?;
        let place = b.op("end", Op::ArgMax, &[nearness])?;
        let place = b.op("end.place", Op::Reshape { shape: vec![1] }, &[place])?;
        let rows = b.op("states", Op::Reshape { shape: vec![self.length(), self.width] }, &[states])?;
        let state = b.op("end.state", Op::Gather { first: 0 }, &[place, rows])?;
        let state = b.layer_norm("final_layer_norm", state, self.eps)?;
        if self.projects { b.projection("text_projection", state, width) } else { Ok(state) }
    }
}

//! CLIP's text encoder, as Stable Diffusion runs it: CLIP-L, OpenCLIP-H and bigG.

mod config;
mod infer;

use diffc_ir::{Op, Pointwise, Value, Weight};
use diffc_runtime::internal::legacy::{HIDDEN_STATES, INPUT_IDS, POOLED};

pub(super) use self::config::{Role, SKIPPED_LAYERS};
pub(super) use self::infer::infer;
use super::Stage;
use super::blocks::{Builder, Built, parameter};
use super::stage::Instance;
use crate::Result;
use crate::source::{Part, Vocabulary};

pub(super) struct Clip {
    pub(super) part: Part,
    pub(super) vocabulary: Vocabulary,
    /// The rows of the token table.
    pub(super) ids: usize,
    positions: usize,
    pub(super) width: usize,
    hidden_width: usize,
    heads: usize,
    layers: usize,
    activation: Pointwise,
    eps: f32,
    /// The last layers, which the context does not go through.
    skipped_layers: usize,
    normalises_context: bool,
    pub(super) pooled_width: Option<usize>,
}

impl Clip {
    /// The ids in one run.
    pub(super) fn length(&self) -> usize {
        self.vocabulary.length.filter(|&length| length > 2).unwrap_or(usize::MAX).min(self.positions)
    }

    pub(super) fn stage(&self) -> Result<Stage> {
        let (mut b, width, length) = (Builder::new(self.part.key()), self.width, self.length());
        let ids = b.input(INPUT_IDS, &[1, length])?;
        let table =
            b.graph.add_weight(parameter("embeddings.token_embedding", "weight", &[self.ids, width]))?;
        let tokens = b.op("embeddings.token_embedding", Op::Gather { first: 0 }, &[ids, table])?;
        let inner = Box::new(parameter("embeddings.position_embedding", "weight", &[self.positions, width]));
        let positions = Weight::Slice { inner, axis: 0, start: 0, len: length }.reshape(&[1, length, width]);
        let positions = b.graph.add_weight(positions)?;

        // The input of each layer, then the last one's result.
        let mut states = vec![b.add("embeddings", tokens, positions)?];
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

        // Skipped layers may go unread, but a layer past the config's last may not be there.
        let modules = (0..layers_run).chain([self.layers]).map(|index| format!("encoder.layers.{index}"));
        Ok(Stage::new(vec![Instance::new(b.graph, None)], modules))
    }

    fn layer(&self, b: &mut Builder, name: &str, x: Value) -> Built {
        let (h, attention) =
            (b.layer_norm(&format!("{name}.layer_norm1"), x, self.eps)?, format!("{name}.self_attn"));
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

    /// The state of the first end token, which is the first id nearest to it. A table too small
    /// for the tokenizer has the end token as its last.
    fn pool(&self, b: &mut Builder, ids: Value, states: Value, width: usize) -> Built {
        let end = (self.vocabulary.end as usize).min(self.ids - 1) as f32;
        let (above, below) = (b.affine(ids, 1.0, -end)?, b.affine(ids, -1.0, end)?);
        let nearness = b.pointwise("end.nearness", Pointwise::Min, &[above, below])?;
        let place = b.op("end", Op::ArgMax, &[nearness])?;
        let place = b.op("end.place", Op::Reshape { shape: vec![1] }, &[place])?;
        let rows = b.op("states", Op::Reshape { shape: vec![self.length(), self.width] }, &[states])?;
        let state = b.op("end.state", Op::Gather { first: 0 }, &[place, rows])?;
        let state = b.layer_norm("final_layer_norm", state, self.eps)?;
        b.projection("text_projection", state, width)
    }
}

//! The encoder of T5 1.1, at any width and depth. It has no mask, so every token sees the padding too.

mod config;
mod naming;

use diffc_codegen::{Instance, Traits};
use diffc_ir::{Op, Pointwise, Value, Weight};

use super::Network;
use super::blocks::{Builder, Built, parameter};
use super::clip::{HIDDEN_STATES, INPUT_IDS};
use crate::Result;
use crate::models::Stage;
use crate::models::tokenizer::Vocabulary;

const MODEL_TYPE: &str = "t5";
/// The first block's, which serves every block.
const BIAS: &str = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias";

/// The states of a short prompt's padding magnify any rounding of these a hundredfold, on flan-t5-small at least.
const TOUCHY: &[&str] = &["shared.", "encoder.block.0.", "encoder.block.1."];

pub(crate) const NETWORK: Network = Network {
    classes: &["T5EncoderModel"],
    model_types: &[MODEL_TYPE],
    telltale_key: None,
    telltale_tensor: "encoder.block.0.layer.0.SelfAttention.q.weight",
    find: naming::find,
};

pub(crate) struct T5 {
    /// The key of its part, which also names its stage.
    pub(crate) name: &'static str,
    pub(crate) vocabulary: Option<Vocabulary>,
    /// How many ids it reads in one run.
    pub(crate) length: usize,
    /// The number of rows in the token table.
    pub(crate) ids: usize,
    pub(crate) width: usize,
    hidden_width: usize,
    heads: usize,
    head_width: usize,
    layers: usize,
    eps: f32,
    /// The kinds of distance between a query and a key, in both directions together.
    buckets: usize,
    /// The distance from which on all are of one kind.
    longest_distance: usize,
    /// Whether its file has more bits than f16 holds.
    is_stored_wide: bool,
}

impl T5 {
    pub(crate) fn stage(&self) -> Result<Stage> {
        let mut b = Builder::new(self.name);
        let ids = b.input(INPUT_IDS, &[1, self.length])?;
        let bias = self.bias(&mut b)?;
        let table = b.graph.add_weight(parameter("shared", "weight", &[self.ids, self.width]))?;
        let mut x = b.op("shared", Op::Lookup, &[ids, table])?;
        for index in 0..self.layers {
            x = self.block(&mut b, &format!("encoder.block.{index}.layer"), x, bias)?;
        }
        x = b.rms_norm("encoder.final_layer_norm", x, self.eps)?;
        b.graph.add_output(HIDDEN_STATES, x);
        let traits =
            Traits { kept_wide: if self.is_stored_wide { TOUCHY } else { &[] }, ..Traits::default() };
        Ok(Stage { traits, ..Stage::new(vec![Instance::new(b.graph, None)], ["encoder.block".into()]) })
    }

    /// What a family lacks of the encoder that is its part `key`, and of its tokenizer.
    pub(crate) fn lacking(encoder: Option<&Self>, key: &str) -> Vec<String> {
        let mut missing = Vec::new();
        if encoder.is_none() {
            missing.push(format!(
                "T5-XXL's encoder (the option `{key}`: comfyanonymous/flux_text_encoders/t5xxl_fp16.safetensors, or a \
                 GGUF of it)"
            ));
        }
        if encoder.is_none_or(|encoder| encoder.vocabulary.is_none()) {
            missing.push(
                "T5's tokenizer (the option `tokenizer`: google/flan-t5-small, which has the same one)"
                    .into(),
            );
        }
        missing
    }

    /// The least distance of each bucket but the first, in one direction. Short distances have a bucket each, and
    /// the other buckets grow geometrically. The arithmetic is transformers', in f32.
    fn bucket_starts(&self) -> Vec<usize> {
        let count = self.buckets / 2;
        let exact = count / 2;
        let bucket_of = |distance: usize| {
            if distance < exact {
                return distance;
            }
            let range = (self.longest_distance as f64 / exact as f64).ln() as f32;
            exact + ((distance as f32 / exact as f32).ln() / range * (count - exact) as f32) as usize
        };
        (1..count)
            .filter_map(|bucket| (1..self.length).find(|&distance| bucket_of(distance) >= bucket))
            .collect()
    }

    /// What every block adds to its scores: `[1, heads, queries, keys]`.
    fn bias(&self, b: &mut Builder) -> Built {
        let length = self.length;
        let zero = b.graph.add_weight(Weight::Fill { value: 0.0, shape: vec![1, 1] })?;
        let one = b.graph.add_weight(Weight::Fill { value: 1.0, shape: vec![1, 1] })?;
        let at_least = |b: &mut Builder, x: Value, least: usize| {
            let excess = b.affine(x, 1.0, 1.0 - least as f32)?;
            let excess = b.pointwise("buckets.excess", Pointwise::Max, &[excess, zero])?;
            b.pointwise("buckets.is_reached", Pointwise::Min, &[excess, one])
        };
        let queries = b.iota("buckets.queries", &[length, 1], 0, 0)?;
        let keys = b.iota("buckets.keys", &[1, length], 1, 0)?;
        let ahead = b.pointwise("buckets.ahead", Pointwise::Sub, &[keys, queries])?;
        let behind = b.affine(ahead, -1.0, 0.0)?;
        let distance = b.pointwise("buckets.distance", Pointwise::Max, &[ahead, behind])?;
        let is_ahead = at_least(b, ahead, 1)?;
        let mut buckets = b.affine(is_ahead, (self.buckets / 2) as f32, 0.0)?;
        for start in self.bucket_starts() {
            let is_reached = at_least(b, distance, start)?;
            buckets = b.add("buckets", is_reached, buckets)?;
        }

        // As a result and not a weight, the table is never rounded. Its numbers go into an exponent.
        let table = b.graph.add_weight(parameter(BIAS, "weight", &[self.buckets, self.heads]))?;
        let table = b.add(format!("{BIAS}.exact"), table, zero)?;
        let bias = b.op(BIAS, Op::Gather { first: 0 }, &[buckets, table])?;
        let bias = b.op("bias.planes", Op::Transpose { perm: vec![2, 0, 1] }, &[bias])?;
        b.reshape("bias", bias, &[1, self.heads, length, length])
    }

    fn block(&self, b: &mut Builder, name: &str, x: Value, bias: Value) -> Built {
        let h = b.rms_norm(&format!("{name}.0.layer_norm"), x, self.eps)?;
        let attention = format!("{name}.0.SelfAttention");
        let mut project =
            |role: &str| b.projection(&format!("{attention}.{role}"), h, self.heads * self.head_width);
        let [queries, keys, values] = [project("q")?, project("k")?, project("v")?];
        // Most tokens are padding, and a long sum of nearly equal terms rounds the same way at each. A softmax's
        // weights add up to 1, so the last token's value is taken out of all, and added back to the result.
        let last = b.range(format!("{attention}.last"), values, 1, self.length - 1..self.length)?;
        let values = b.pointwise(format!("{attention}.centred"), Pointwise::Sub, &[values, last])?;
        let unscaled = Op::Attention { heads: self.heads, scale: 1.0, causal: false, has_bias: true };
        let h = b.op(format!("{attention}.mixed"), unscaled, &[queries, keys, values, bias])?;
        let h = b.add(format!("{attention}.restored"), h, last)?;
        let h = b.projection(&format!("{attention}.o"), h, self.width)?;
        let x = b.add(attention, h, x)?;

        let h = b.rms_norm(&format!("{name}.1.layer_norm"), x, self.eps)?;
        let mlp = format!("{name}.1.DenseReluDense");
        let gate = b.projection(&format!("{mlp}.wi_0"), h, self.hidden_width)?;
        let gate = b.pointwise(format!("{mlp}.gelu"), Pointwise::GeluTanh, &[gate])?;
        let value = b.projection(&format!("{mlp}.wi_1"), h, self.hidden_width)?;
        let h = b.pointwise(format!("{mlp}.gated"), Pointwise::Mul, &[value, gate])?;
        let h = b.projection(&format!("{mlp}.wo"), h, self.width)?;
        b.add(mlp, h, x)
    }
}

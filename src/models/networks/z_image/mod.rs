//! Z-Image's transformer, at any width and depth.
//!
//! The picture and the text each go through a few *refining* blocks alone, and then through the main blocks as one
//! sequence. Each is first filled up to a multiple of 32 tokens with a learnt token, and those are attended too. Shapes
//! are static here, so the text has room for the longest prompt. It comes last, and a count of the keys hides the rest.

mod config;
mod naming;

use diffc_ir::{Graph, LENGTH_SUFFIX, Op, Pairing, Pointwise, TypeError, Value, Weight};

use super::Network;
use super::blocks::{Builder, Built};
use super::language::PADDING;
use super::patches::{self, Grid, Order, PATCH, PREDICTION, TRANSFORMER};
use super::rotary::Rotation;
use crate::models::Stage;
use crate::{Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["ZImageTransformer2DModel"],
    model_types: &[],
    telltale_key: Some("cap_feat_dim"),
    telltale_tensor: "cap_pad_token",
    find: |file| naming::ORIGINALS.find(file),
};

/// The names of its stage's inputs, which are diffusers'. The time is 1 − σ.
pub(crate) const STATE: &str = "x";
pub(crate) const TIME: &str = "t";
pub(crate) const CONTEXT: &str = "cap_feats";

const EMBEDDER: &str = "all_x_embedder.2-1";
const FINAL_LAYER: &str = "all_final_layer.2-1";

/// A token's position is its place in the text, its row and its column.
const AXES: usize = 3;
const TOKEN_MULTIPLE: usize = 32;
const CONDITION_WIDTH: usize = 256;
const TIME_HIDDEN_WIDTH: usize = 1024;
const HEAD_EPS: f32 = 1e-5;
const FINAL_EPS: f32 = 1e-6;

pub(crate) struct ZImage {
    pub(crate) grid: Grid,
    pub(crate) latent_channels: usize,
    pub(crate) context_width: usize,
    width: usize,
    heads: usize,
    blocks: usize,
    refiners: usize,
    norms_heads: bool,
    eps: f32,
    axis_widths: Vec<usize>,
    theta: f32,
    time_scale: f32,
}

/// What a block knows of its tokens.
#[derive(Clone, Copy)]
struct Sequence {
    rotations: Value,
    /// How many of the tokens are keys, where there is room for more.
    count: Option<Value>,
    /// The embedded time, for a block that is modulated.
    condition: Option<Value>,
}

impl ZImage {
    pub(crate) fn stage(&self, sizes: &[Size], text_tokens: usize) -> Result<Stage> {
        let modules =
            [EMBEDDER, "cap_embedder", "noise_refiner", "context_refiner", "layers", "siglip_embedder"];
        let stage =
            patches::stage(&modules, sizes, true, |size, batch| self.build(size, batch, text_tokens))?;
        Ok(Stage { lora_layers: |stage| naming::ORIGINALS.lora_layers(stage), ..stage })
    }

    fn build(&self, size: Size, batch: usize, text_tokens: usize) -> Result<Graph, TypeError> {
        let mut b = Builder::new(TRANSFORMER);
        let state = b.input(STATE, &self.grid.latents(batch, self.latent_channels, size))?;
        let time = b.input(TIME, &[1])?;
        let context = b.fixed_input(CONTEXT, &[batch, text_tokens, self.context_width])?;
        let given = b.fixed_input(&format!("{CONTEXT}{LENGTH_SUFFIX}"), &[1])?;
        let padding = Op::Input { name: PADDING.into(), shape: vec![batch], fixed: true, optional: true };
        let padding = b.op(PADDING, padding, &[])?;
        let lengths = b.pointwise("lengths", Pointwise::Sub, &[given, padding])?;

        let time = b.affine(time, self.time_scale, 0.0)?;
        let sines = b.sines("t_embedder.sines", time)?;
        let condition = b.linear("t_embedder.mlp.0", sines, TIME_HIDDEN_WIDTH)?;
        let condition = b.silu(condition)?;
        let condition = b.linear("t_embedder.mlp.2", condition, self.width.min(CONDITION_WIDTH))?;

        // Attention has one count for all its items, and the two prompts of a guided step differ in length.
        let mut predictions = Vec::new();
        for item in 0..batch {
            let mut own = |value: Value| b.range(format!("item{item}"), value, 0, item..item + 1);
            let inputs = [own(state)?, own(context)?, own(lengths)?];
            predictions.push(self.predict(&mut b, size, inputs, condition)?);
        }
        let prediction = b.op(PREDICTION, Op::Concat { axis: 0 }, &predictions)?;
        b.graph.add_output(PREDICTION, prediction);
        Ok(b.graph)
    }

    fn predict(
        &self,
        b: &mut Builder,
        size: Size,
        [state, context, length]: [Value; 3],
        condition: Value,
    ) -> Built {
        let shape = self.grid.latents(1, self.latent_channels, size);
        let (rows, columns) = self.grid.of(size);
        let (mut text, text_length) = self.embed_text(b, context, length)?;
        let places = b.iota("positions.text", &[1, b.graph.shape(text)[1], 1, 1], 1, 1)?;
        let positions = b.along_axis(places, 0, AXES)?;
        let of_text = self.rotations(b, positions)?;
        for index in 0..self.refiners {
            let sequence = Sequence { rotations: of_text, count: Some(text_length), condition: None };
            text = self.block(b, &format!("context_refiner.{index}"), text, sequence)?;
        }

        let tokens = b.pack(state, shape, Order::RowColumnChannel)?;
        let mut picture = b.linear(EMBEDDER, tokens, self.width)?;
        let place = b.reshape("positions.after_text", text_length, &[1; 4])?;
        let place = b.affine(place, 1.0, 1.0)?;
        let place = b.along_axis(place, 0, AXES)?;
        let grid = b.grid_positions(rows, columns, AXES)?;
        let mut positions = b.add("positions.placed", grid, place)?;
        let picture_tokens = (rows * columns).next_multiple_of(TOKEN_MULTIPLE);
        if let filling @ 1.. = picture_tokens - rows * columns {
            let zeros = b.zeros("filling", &[1, filling, 1])?;
            let token = self.learnt_token(b, "x_pad_token")?;
            let filled = b.add("filling.tokens", zeros, token)?;
            picture = b.op("picture", Op::Concat { axis: 1 }, &[picture, filled])?;
            let origins = b.zeros("positions.filling", &[1, filling, 1, AXES])?;
            positions = b.op("positions.filled", Op::Concat { axis: 1 }, &[positions, origins])?;
        } else {
            // The token is still the model's, so every size counts and checks it.
            self.learnt_token(b, "x_pad_token")?;
        }
        let of_picture = self.rotations(b, positions)?;
        for index in 0..self.refiners {
            let sequence = Sequence { rotations: of_picture, count: None, condition: Some(condition) };
            picture = self.block(b, &format!("noise_refiner.{index}"), picture, sequence)?;
        }

        let mut x = b.op("tokens", Op::Concat { axis: 1 }, &[picture, text])?;
        let rotations = b.op("rotations.all", Op::Concat { axis: 1 }, &[of_picture, of_text])?;
        let before_text = b.iota("count.picture", &[1], 0, picture_tokens)?;
        let count = Some(b.add("count", text_length, before_text)?);
        for index in 0..self.blocks {
            x = self.block(
                b,
                &format!("layers.{index}"),
                x,
                Sequence { rotations, count, condition: Some(condition) },
            )?;
        }

        let x = b.range("picture.own", x, 1, 0..rows * columns)?;
        let x = b.op(format!("{FINAL_LAYER}.norm"), Op::RowNorm { centred: true, eps: FINAL_EPS }, &[x])?;
        let active = b.silu(condition)?;
        let scale = b.linear(&format!("{FINAL_LAYER}.adaLN_modulation.1"), active, self.width)?;
        let x = scaled(b, x, scale)?;
        let x = b.linear(&format!("{FINAL_LAYER}.linear"), x, self.latent_channels * PATCH * PATCH)?;
        b.unpack(x, shape, Order::RowColumnChannel)
    }

    fn learnt_token(&self, b: &mut Builder, name: &str) -> Built {
        let token = Weight::Source { name: name.into(), shape: vec![1, self.width] };
        b.graph.add_weight(token.reshape(&[1, 1, self.width]))
    }

    fn rotations(&self, b: &mut Builder, positions: Value) -> Built {
        b.op("rotations", Op::Rotations { widths: self.axis_widths.clone(), theta: self.theta }, &[positions])
    }

    /// The text's tokens, with the learnt token after the first `length`. Also gives `length` as a multiple of 32.
    fn embed_text(
        &self,
        b: &mut Builder,
        context: Value,
        length: Value,
    ) -> Result<(Value, Value), TypeError> {
        let given = b.graph.shape(context)[1];
        let room = given.next_multiple_of(TOKEN_MULTIPLE);
        let text = b.rms_norm("cap_embedder.0", context, self.eps)?;
        let mut text = b.linear("cap_embedder.1", text, self.width)?;
        if room > given {
            text =
                b.op("text.room", Op::Pad { before: vec![0; 3], after: vec![0, room - given, 0] }, &[text])?;
        }

        // A steep sigmoid is exactly 1 or as good as 0 at whole numbers. `min` and `max` would rule out f16.
        let places = b.iota("text.places", &[1, room, 1], 1, 0)?;
        let length = b.reshape("text.length", length, &[1; 3])?;
        let left = b.pointwise("text.left", Pointwise::Sub, &[length, places])?;
        let steep = b.affine(left, 200.0, -100.0)?;
        let is_prompt = b.pointwise("text.is_prompt", Pointwise::Sigmoid, &[steep])?;
        let is_filling = b.affine(is_prompt, -1.0, 1.0)?;
        let token = self.learnt_token(b, "cap_pad_token")?;
        let filling = b.pointwise("text.filling", Pointwise::Mul, &[is_filling, token])?;
        let text = b.pointwise("text.prompt", Pointwise::Mul, &[text, is_prompt])?;
        let text = b.add("text", text, filling)?;

        // The last run of 32 tokens that starts within the prompt has the highest rank.
        let runs = room / TOKEN_MULTIPLE;
        let starts = b.reshape("text.runs", is_prompt, &[1, runs, TOKEN_MULTIPLE])?;
        let starts = b.range("text.starts", starts, 2, 0..1)?;
        let starts = b.reshape("text.started", starts, &[1, runs])?;
        let numbers = b.iota("text.numbers", &[1, runs], 1, 1)?;
        let ranks = b.pointwise("text.ranks", Pointwise::Mul, &[starts, numbers])?;
        let last = b.op("text.last", Op::ArgMax, &[ranks])?;
        let filled = b.affine(last, TOKEN_MULTIPLE as f32, TOKEN_MULTIPLE as f32)?;
        Ok((text, b.reshape("text.filled", filled, &[1])?))
    }

    /// Each branch is `x + tanh(gate) · norm(f((1 + scale) · norm(x)))`, or the same without its scale and its gate.
    fn block(&self, b: &mut Builder, name: &str, mut x: Value, sequence: Sequence) -> Built {
        let width = self.width;
        let layer = format!("{name}.adaLN_modulation.0");
        let terms = sequence.condition.map(|condition| b.linear(&layer, condition, 4 * width)).transpose()?;
        for (branch, kind) in ["attention", "ffn"].into_iter().enumerate() {
            let start = 2 * branch * width;
            let mut h = b.rms_norm(&format!("{name}.{kind}_norm1"), x, self.eps)?;
            if let Some(terms) = terms {
                let scale = b.range(format!("{name}.{kind}.scale"), terms, 2, start..start + width)?;
                h = scaled(b, h, scale)?;
            }
            h = match branch {
                0 => self.attention(b, &format!("{name}.attention"), h, sequence)?,
                _ => self.mlp(b, &format!("{name}.feed_forward"), h)?,
            };
            h = b.rms_norm(&format!("{name}.{kind}_norm2"), h, self.eps)?;
            if let Some(terms) = terms {
                let gate =
                    b.range(format!("{name}.{kind}.gate"), terms, 2, start + width..start + 2 * width)?;
                let gate = b.pointwise(format!("{name}.{kind}.tanh"), Pointwise::Tanh, &[gate])?;
                h = b.pointwise(format!("{name}.{kind}.gated"), Pointwise::Mul, &[h, gate])?;
            }
            x = b.add(format!("{name}.{kind}.sum"), h, x)?;
        }
        Ok(x)
    }

    fn attention(&self, b: &mut Builder, name: &str, x: Value, sequence: Sequence) -> Built {
        let norm = self.norms_heads.then_some(HEAD_EPS);
        let rotation = Rotation { rotations: sequence.rotations, pairing: Pairing::Adjacent, norm };
        let mut operands = Vec::new();
        for role in ["q", "k"] {
            let h = b.projection(&format!("{name}.to_{role}"), x, self.width)?;
            operands.push(b.rotate(&format!("{name}.norm_{role}"), h, rotation)?);
        }
        operands.push(b.projection(&format!("{name}.to_v"), x, self.width)?);
        operands.extend(sequence.count);
        let h = b.attend(name, &operands, self.heads, false)?;
        b.projection(&format!("{name}.to_out.0"), h, self.width)
    }

    fn mlp(&self, b: &mut Builder, name: &str, x: Value) -> Built {
        let hidden_width = (self.width as f64 / 3.0 * 8.0) as usize;
        let gate = b.projection(&format!("{name}.w1"), x, hidden_width)?;
        let value = b.projection(&format!("{name}.w3"), x, hidden_width)?;
        let h = b.gated(name, gate, value)?;
        b.projection(&format!("{name}.w2"), h, self.width)
    }
}

/// `(1 + scale) · x`
fn scaled(b: &mut Builder, x: Value, scale: Value) -> Built {
    let factor = b.affine(scale, 1.0, 1.0)?;
    b.pointwise(format!("{}.scaled", b.graph[x].label), Pointwise::Mul, &[x, factor])
}

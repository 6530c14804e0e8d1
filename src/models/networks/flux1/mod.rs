//! FLUX.1's transformer, at any width and depth.
//!
//! Its *double* blocks are those of `joint`. A *single* block treats all tokens alike, and runs its attention beside
//! its MLP. The dev model also embeds the guidance, which it has learnt to follow.

mod config;
mod naming;

use diffc_ir::{Graph, Op, TypeError, Value};

use super::Network;
use super::blocks::{Builder, Built};
use super::joint::{Blocks, CONTEXT, Kind, PICTURE, POOLED_PROMPT, STATE, Streams, TIME};
use super::patches::{self, Grid, PREDICTION, TRANSFORMER};
use crate::models::Stage;
use crate::{Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["FluxTransformer2DModel"],
    model_types: &[],
    telltale_key: Some("num_single_layers"),
    telltale_tensor: "single_blocks.0.modulation.lin.weight",
    find: |file| naming::ORIGINALS.find(file),
};

/// The name of the port that only the dev model has.
pub(crate) const LEARNT_GUIDANCE: &str = "guidance";

const AXES: usize = 3;
const THETA: f32 = 10_000.0;

pub(crate) struct Flux1 {
    pub(crate) grid: Grid,
    /// Of a token, which is a patch of latents.
    pub(crate) channels: usize,
    pub(crate) context_width: usize,
    pub(crate) pooled_width: usize,
    pub(crate) embeds_guidance: bool,
    heads: usize,
    head_width: usize,
    double_blocks: usize,
    single_blocks: usize,
    axis_widths: Vec<usize>,
}

impl Flux1 {
    pub(crate) fn stage(&self, sizes: &[Size], text_tokens: usize) -> Result<Stage> {
        let modules = [
            "x_embedder",
            "context_embedder",
            "time_text_embed.guidance_embedder",
            "transformer_blocks",
            "single_transformer_blocks",
            "proj_out",
        ];
        let stage = patches::stage(&modules, sizes, false, |size, _| self.build(size, text_tokens))?;
        Ok(Stage { lora_layers: |stage| naming::ORIGINALS.lora_layers(stage), ..stage })
    }

    fn build(&self, size: Size, text_tokens: usize) -> Result<Graph, TypeError> {
        let width = self.heads * self.head_width;
        let (rows, columns) = self.grid.of(size);
        let mut b = Builder::new(TRANSFORMER);
        let state = b.input(STATE, &[1, rows * columns, self.channels])?;
        let sigma = b.input(TIME, &[1])?;
        let context = b.fixed_input(CONTEXT, &[1, text_tokens, self.context_width])?;
        let pooled = b.fixed_input(POOLED_PROMPT, &[1, self.pooled_width])?;
        let mut numbers = Vec::new();
        if self.embeds_guidance {
            let guidance = b.fixed_input(LEARNT_GUIDANCE, &[1])?;
            numbers.push(("guidance_embedder", b.affine(guidance, 1000.0, 0.0)?));
        }
        numbers.push(("timestep_embedder", b.affine(sigma, 1000.0, 0.0)?));
        let condition = b.condition(pooled, &numbers, width)?;

        let of_text = b.zeros("positions.text", &[1, text_tokens, 1, AXES])?;
        let of_picture = b.grid_positions(rows, columns, AXES)?;
        let positions = b.op("positions", Op::Concat { axis: 1 }, &[of_text, of_picture])?;
        let rotations = Op::Rotations { widths: self.axis_widths.clone(), theta: THETA };
        let rotations = Some(b.op("rotations", rotations, &[positions])?);

        let text = b.linear("context_embedder", context, width)?;
        let mut streams = Streams { text, picture: b.linear("x_embedder", state, width)? };
        let mut blocks = Blocks { b, condition, heads: self.heads, norms_heads: true, rotations };
        for index in 0..self.double_blocks {
            streams = blocks.double(&format!("transformer_blocks.{index}"), streams, Kind::default())?;
        }
        let mut x = blocks.b.op("tokens", Op::Concat { axis: 1 }, &[streams.text, streams.picture])?;
        for index in 0..self.single_blocks {
            x = single(&mut blocks, &format!("single_transformer_blocks.{index}"), x)?;
        }

        let x = blocks.b.range("picture", x, 1, text_tokens..text_tokens + rows * columns)?;
        let x = blocks.last_norm("norm_out", x)?;
        let prediction = blocks.b.linear("proj_out", x, self.channels)?;
        blocks.b.graph.add_output(PREDICTION, prediction);
        Ok(blocks.b.graph)
    }
}

fn single(blocks: &mut Blocks, name: &str, x: Value) -> Built {
    let modulation = blocks.modulations(&format!("{name}.norm"), 1)?[0];
    let h = blocks.norm(&format!("{name}.norm"), x, modulation)?;
    let attention = format!("{name}.attn");
    let qkv = blocks.qkv(&attention, &PICTURE, h, 0)?;
    let mixed = blocks.b.attend(&attention, &qkv, blocks.heads, false)?;
    let hidden = blocks.hidden(&format!("{name}.proj_mlp"), h)?;
    let both = blocks.b.op(format!("{name}.both"), Op::Concat { axis: 2 }, &[mixed, hidden])?;
    blocks.add_branch(&format!("{name}.proj_out"), x, both, modulation.gate)
}

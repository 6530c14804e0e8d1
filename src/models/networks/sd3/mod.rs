//! The transformer of Stable Diffusion 3 and 3.5, at any width and depth.
//!
//! Its blocks are those of `joint`. It has no rotations: each token gets a row of a stored table of positions.

mod config;
mod naming;

use diffc_ir::{Graph, Op, TypeError, Weight};

use super::Network;
use super::blocks::{Builder, parameter};
use super::joint::{Blocks, CONTEXT, Kind, POOLED_PROMPT, STATE, Streams, TIME};
use super::patches::{self, Grid, Order, PATCH, PREDICTION, TRANSFORMER};
use crate::models::Stage;
use crate::models::sizes::Sizing;
use crate::{Failure, Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["SD3Transformer2DModel"],
    model_types: &[],
    telltale_key: Some("pos_embed_max_size"),
    telltale_tensor: "joint_blocks.0.x_block.attn.qkv.weight",
    find: |file| naming::ORIGINALS.find(file),
};

pub(crate) struct Sd3 {
    pub(crate) grid: Grid,
    pub(crate) latent_channels: usize,
    pub(crate) context_width: usize,
    pub(crate) pooled_width: usize,
    heads: usize,
    head_width: usize,
    blocks: usize,
    dual_blocks: Vec<usize>,
    norms_heads: bool,
    /// The tokens along a side of the table of positions.
    table_side: usize,
}

impl Sd3 {
    pub(crate) fn stage(&self, sizes: &[Size], text_tokens: usize) -> Result<Stage> {
        let longest = self.table_side as u64 * u64::from(self.grid.factor());
        if let Some(size) = sizes.iter().find(|size| u64::from(size.width.max(size.height)) > longest) {
            let message = format!(
                "size {size} is impossible, since the model has positions for sides of at most {longest} pixels; use a \
                 smaller option `size`"
            );
            return Err(Failure::options(message).with_setting("size").with_limit(longest));
        }
        let modules = ["pos_embed.proj", "context_embedder", "transformer_blocks", "proj_out"];
        let stage =
            patches::stage(&modules, sizes, true, |size, batch| self.build(size, batch, text_tokens))?;
        Ok(Stage { lora_layers: |stage| naming::ORIGINALS.lora_layers(stage), ..stage })
    }

    fn width(&self) -> usize {
        self.heads * self.head_width
    }

    fn build(&self, size: Size, batch: usize, text_tokens: usize) -> Result<Graph, TypeError> {
        let width = self.width();
        let shape = self.grid.latents(batch, self.latent_channels, size);
        let mut b = Builder::new(TRANSFORMER);
        let state = b.input(STATE, &shape)?;
        let time = b.input(TIME, &[1])?;
        let context = b.fixed_input(CONTEXT, &[batch, text_tokens, self.context_width])?;
        let pooled = b.fixed_input(POOLED_PROMPT, &[batch, self.pooled_width])?;
        let condition = b.condition(pooled, &[("timestep_embedder", time)], width)?;

        let conv = Op::Conv2d { stride: PATCH, pad: [0; 4] };
        let patches = b.layer("pos_embed.proj", conv, state, &[width, self.latent_channels, PATCH, PATCH])?;
        let tokens = b.tokens("pos_embed", patches)?;
        let positions = b.graph.add_weight(self.positions(size))?;
        let picture = b.add("pos_embed", tokens, positions)?;
        let mut streams = Streams { text: b.linear("context_embedder", context, width)?, picture };

        let mut blocks =
            Blocks { b, condition, heads: self.heads, norms_heads: self.norms_heads, rotations: None };
        for index in 0..self.blocks {
            let kind =
                Kind { ends_text: index + 1 == self.blocks, is_dual: self.dual_blocks.contains(&index) };
            streams = blocks.double(&format!("transformer_blocks.{index}"), streams, kind)?;
        }
        let x = blocks.last_norm("norm_out", streams.picture)?;
        let mut b = blocks.b;
        let x = b.linear("proj_out", x, self.latent_channels * PATCH * PATCH)?;
        let prediction = b.unpack(x, shape, Order::RowColumnChannel)?;
        b.graph.add_output(PREDICTION, prediction);
        Ok(b.graph)
    }

    /// The middle of the table, as `[1, tokens, width]`. Only those rows are read, since it may take a gigabyte.
    fn positions(&self, size: Size) -> Weight {
        let (side, width) = (self.table_side, self.width());
        let (rows, columns) = self.grid.of(size);
        let table = parameter("pos_embed", "pos_embed", &[side * side, width]);
        let band =
            Weight::Slice { inner: table.into(), axis: 0, start: (side - rows) / 2 * side, len: rows * side };
        let band = band.reshape(&[rows, side, width]);
        let middle = Weight::Slice { inner: band.into(), axis: 1, start: (side - columns) / 2, len: columns };
        middle.reshape(&[1, rows * columns, width])
    }
}

//! Reads the transformer's config, or infers one from a file's names and shapes. A key that is absent has the class's
//! default, which is schnell's.

use serde_json::{Value, json};

use super::{AXES, Flux1, NETWORK};
use crate::Result;
use crate::models::networks::patches::{Grid, TRANSFORMER};
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, inferred, rotary_axes, sample_size, within,
};
use crate::models::parts::Parts;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config, Problem};

impl Flux1 {
    pub(crate) fn read(
        parts: &mut Parts,
        pixels_per_latent: u32,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let config = parts.config(TRANSFORMER, assumptions, infer)?.clone();
        Self::from_config(config, pixels_per_latent, assumptions)
            .map_err(|failure| failure.with_part(TRANSFORMER))
    }

    fn from_config(
        mut config: Config,
        pixels_per_latent: u32,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        config.ignore(&[CLASS_KEY]);
        config.require("patch_size", &[1.into()])?;
        config.require("quantization_config", &[Value::Null])?;
        let channels: usize = config.take("in_channels", 64)?;
        // FLUX.1's Fill, Canny and Depth take more channels than they give.
        config.require("out_channels", &[Value::Null, channels.into()])?;
        let model = Self {
            grid: Grid { pixels_per_latent, stated: sample_size(&mut config)? },
            channels,
            context_width: config.take("joint_attention_dim", 4096)?,
            pooled_width: config.take("pooled_projection_dim", 768)?,
            embeds_guidance: config.take("guidance_embeds", false)?,
            heads: config.take("num_attention_heads", 24)?,
            head_width: config.take("attention_head_dim", 128)?,
            double_blocks: config.take("num_layers", 19)?,
            single_blocks: config.take("num_single_layers", 38)?,
            axis_widths: config.take("axes_dims_rope", vec![16, 56, 56])?,
        };
        config.finish_as_diffusers(assumptions)?;
        model.check().map_err(|problem| config.refuse(problem))?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.channels, MAX_CHANNELS)?;
        within("joint_attention_dim", self.context_width, MAX_CHANNELS)?;
        within("pooled_projection_dim", self.pooled_width, MAX_CHANNELS)?;
        within("attention_head_dim", self.head_width, MAX_HEAD_WIDTH)?;
        within("num_attention_heads", self.heads, MAX_CHANNELS / self.head_width)?;
        within("num_layers", self.double_blocks, MAX_LAYERS_PER_BLOCK)?;
        within("num_single_layers", self.single_blocks, MAX_LAYERS_PER_BLOCK)?;
        rotary_axes("axes_dims_rope", &self.axis_widths, AXES, self.head_width)
    }
}

fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let head_width = tensors.extent("transformer_blocks.0.attn.norm_q.weight", 0)?;
    let seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(tensors.extent("x_embedder.weight", 1)?)),
        ("out_channels", json!(tensors.extent("proj_out.weight", 0)?)),
        ("joint_attention_dim", json!(tensors.extent("context_embedder.weight", 1)?)),
        ("pooled_projection_dim", json!(tensors.extent("time_text_embed.text_embedder.linear_1.weight", 1)?)),
        ("attention_head_dim", json!(head_width)),
        ("num_attention_heads", json!(tensors.extent("x_embedder.weight", 0)? / head_width.max(1))),
        ("num_layers", json!(tensors.count(|block| format!("transformer_blocks.{block}")))),
        ("num_single_layers", json!(tensors.count(|block| format!("single_transformer_blocks.{block}")))),
        ("guidance_embeds", json!(tensors.has("time_text_embed.guidance_embedder"))),
    ];
    let side = head_width.saturating_mul(7) / 32 * 2;
    let axes = json!([head_width - 2 * side, side, side]);
    Ok(inferred(tensors, seen, vec![("axes_dims_rope", axes, "in FLUX.1's proportions")], assumptions))
}

//! Reads the transformer's config, or infers one from a file's names and shapes. A key that is absent has the class's
//! default.

use serde_json::{Value, json};

use super::{NETWORK, Sd3};
use crate::Result;
use crate::models::networks::patches::{Grid, PATCH, TRANSFORMER};
use crate::models::networks::settings::{
    HEAD_WIDTH, MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, inferred, sample_size, within,
};
use crate::models::parts::Parts;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config, Problem};

const MAX_TABLE_SIDE: usize = 1024;
/// The tokens along a side of a picture of the default size.
const USUAL_SIDE: usize = 64;
const RMS_NORM: &str = "rms_norm";

impl Sd3 {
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
        config.require("patch_size", &[PATCH.into()])?;
        config.require("quantization_config", &[Value::Null])?;
        let norms_heads = config.peek::<Option<String>>("qk_norm", None)?.is_some();
        config.require("qk_norm", &[Value::Null, RMS_NORM.into()])?;
        let model = Self {
            grid: Grid { pixels_per_latent, stated: sample_size(&mut config)? },
            latent_channels: config.take("in_channels", 16)?,
            context_width: config.take("joint_attention_dim", 4096)?,
            pooled_width: config.take("pooled_projection_dim", 2048)?,
            heads: config.take("num_attention_heads", 18)?,
            head_width: config.take("attention_head_dim", 64)?,
            blocks: config.take("num_layers", 18)?,
            dual_blocks: config.take("dual_attention_layers", Vec::new())?,
            norms_heads,
            table_side: config.take("pos_embed_max_size", 96)?,
        };
        model.check().map_err(|problem| config.refuse(problem))?;
        config.require("out_channels", &[Value::Null, model.latent_channels.into()])?;
        config.require("caption_projection_dim", &[model.width().into()])?;
        config.finish_as_diffusers(assumptions)?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.latent_channels, MAX_CHANNELS)?;
        within("joint_attention_dim", self.context_width, MAX_CHANNELS)?;
        within("pooled_projection_dim", self.pooled_width, MAX_CHANNELS)?;
        within("attention_head_dim", self.head_width, MAX_HEAD_WIDTH)?;
        within("num_attention_heads", self.heads, MAX_CHANNELS / self.head_width)?;
        within("num_layers", self.blocks, MAX_LAYERS_PER_BLOCK)?;
        within("pos_embed_max_size", self.table_side, MAX_TABLE_SIDE)
    }
}

fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    const HEAD_NORM: &str = "transformer_blocks.0.attn.norm_q.weight";
    const TABLE: &str = "pos_embed.pos_embed";
    let width = tensors.extent("pos_embed.proj.weight", 0)?;
    let blocks = tensors.count(|block| format!("transformer_blocks.{block}"));
    let dual_blocks: Vec<usize> =
        (0..blocks).filter(|block| tensors.has(&format!("transformer_blocks.{block}.attn2"))).collect();
    // A GGUF may have dropped the table's first axis.
    let table_axis = tensors.shape(TABLE).map_or(0, |shape| shape.len().saturating_sub(2));
    let table_side = tensors.extent(TABLE, table_axis)?.isqrt();
    let mut seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(tensors.extent("pos_embed.proj.weight", 1)?)),
        ("patch_size", json!(tensors.extent("pos_embed.proj.weight", 2)?)),
        ("joint_attention_dim", json!(tensors.extent("context_embedder.weight", 1)?)),
        ("pooled_projection_dim", json!(tensors.extent("time_text_embed.text_embedder.linear_1.weight", 1)?)),
        ("num_layers", json!(blocks)),
        ("dual_attention_layers", json!(dual_blocks)),
        ("pos_embed_max_size", json!(table_side)),
    ];
    let mut guesses = Vec::new();
    if table_side < USUAL_SIDE {
        guesses.push(("sample_size", json!(PATCH * table_side), "all that its table of positions covers"));
    }
    let mut head_width = HEAD_WIDTH.min(width);
    if tensors.has_tensor(HEAD_NORM) {
        head_width = tensors.extent(HEAD_NORM, 0)?;
        seen.extend([("qk_norm", json!(RMS_NORM)), ("attention_head_dim", json!(head_width))]);
    } else {
        guesses.push(("attention_head_dim", json!(head_width), "SD 3's"));
    }
    seen.push(("num_attention_heads", json!(width / head_width.max(1))));
    Ok(inferred(tensors, seen, guesses, assumptions))
}

//! Reads the transformer's config, or infers one from a file's names and shapes. A key that is absent has the class's
//! default, which is the published model's.

use serde_json::{Value, json};

use super::{AXES, EMBEDDER, NETWORK, ZImage};
use crate::Result;
use crate::models::networks::patches::{Grid, PATCH, TRANSFORMER};
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, divides, inferred, rotary_axes, sample_size, within,
};
use crate::models::parts::Parts;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config, Problem};

impl ZImage {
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
        // diffusers never reads `n_kv_heads`, and `axes_lens` only sizes its table of rotations.
        config.ignore(&[CLASS_KEY, "n_kv_heads", "axes_lens"]);
        config.require("all_patch_size", &[json!([PATCH])])?;
        config.require("all_f_patch_size", &[json!([1])])?;
        for key in ["siglip_feat_dim", "quantization_config"] {
            config.require(key, &[Value::Null])?;
        }
        let model = Self {
            grid: Grid { pixels_per_latent, stated: sample_size(&mut config)? },
            latent_channels: config.take("in_channels", 16)?,
            context_width: config.take("cap_feat_dim", 2560)?,
            width: config.take("dim", 3840)?,
            heads: config.take("n_heads", 30)?,
            blocks: config.take("n_layers", 30)?,
            refiners: config.take("n_refiner_layers", 2)?,
            norms_heads: config.take("qk_norm", true)?,
            eps: config.take("norm_eps", 1e-5)?,
            axis_widths: config.take("axes_dims", vec![32, 48, 48])?,
            theta: config.take("rope_theta", 256.0)?,
            time_scale: config.take("t_scale", 1000.0)?,
        };
        config.finish_as_diffusers(assumptions)?;
        model.check().map_err(|problem| config.refuse(problem))?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.latent_channels, MAX_CHANNELS)?;
        within("cap_feat_dim", self.context_width, MAX_CHANNELS)?;
        within("dim", self.width, MAX_CHANNELS)?;
        divides("n_heads", self.heads, self.width)?;
        within("dim", self.width, MAX_HEAD_WIDTH * self.heads)?;
        within("n_layers", self.blocks, MAX_LAYERS_PER_BLOCK)?;
        within("n_refiner_layers", self.refiners.max(1), MAX_LAYERS_PER_BLOCK)?;
        rotary_axes("axes_dims", &self.axis_widths, AXES, self.width / self.heads)
    }
}

fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let embedder = format!("{EMBEDDER}.weight");
    let width = tensors.extent(&embedder, 0)?;
    let head_width = tensors.extent("layers.0.attention.norm_q.weight", 0)?;
    let seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(tensors.extent(&embedder, 1)? / (PATCH * PATCH))),
        ("cap_feat_dim", json!(tensors.extent("cap_embedder.1.weight", 1)?)),
        ("dim", json!(width)),
        ("n_heads", json!(width / head_width.max(1))),
        ("n_layers", json!(tensors.count(|block| format!("layers.{block}")))),
        ("n_refiner_layers", json!(tensors.count(|block| format!("noise_refiner.{block}")))),
    ];
    let side = head_width.saturating_mul(3) / 16 * 2;
    let guesses = vec![
        ("axes_dims", json!([head_width - 2 * side, side, side]), "in Z-Image's proportions"),
        ("rope_theta", json!(256), "Z-Image's"),
    ];
    Ok(inferred(tensors, seen, guesses, assumptions))
}

//! Reads the transformer's config. A key that is absent has the class's default, which is FLUX.2-dev's.

use serde_json::Value;

use super::{AXES, Flux2, Setting};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_HEAD_WIDTH, MAX_LAYERS_PER_BLOCK, sample_size, within,
};
use crate::source::{CLASS_KEY, Config, Problem};

impl Flux2 {
    pub(super) fn from_config(
        mut config: Config,
        setting: Setting,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        config.ignore(&[CLASS_KEY]);
        config.require("patch_size", &[1.into()])?;
        config.require("quantization_config", &[Value::Null])?;
        if config.take("guidance_embeds", true)? && !setting.is_klein {
            let words = "is true, so this is FLUX.2-dev, and diffc implements only FLUX.2-klein".into();
            return Err(config.refuse(Problem { key: "guidance_embeds", words, limit: None }));
        }
        let channels: usize = config.take("in_channels", 128)?;
        config.require("out_channels", &[Value::Null, channels.into()])?;
        let heads: usize = config.take("num_attention_heads", 48)?;
        let head_width = config.take("attention_head_dim", 128)?;
        let model = Self {
            setting,
            size: sample_size(&mut config)?,
            channels,
            context_width: config.take("joint_attention_dim", 15_360)?,
            heads,
            head_width,
            mlp_width: (heads.saturating_mul(head_width) as f64 * config.take("mlp_ratio", 3.0)?) as usize,
            time_width: config.take("timestep_guidance_channels", 256)?,
            double_blocks: config.take("num_layers", 8)?,
            single_blocks: config.take("num_single_layers", 48)?,
            axis_widths: config.take("axes_dims_rope", vec![32; AXES])?,
            theta: config.take("rope_theta", 2000.0)?,
            eps: config.take("eps", 1e-6)?,
        };
        config.finish_as_diffusers(assumptions)?;
        model.check().map_err(|problem| config.refuse(problem))?;
        Ok(model)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.channels, MAX_CHANNELS)?;
        within("joint_attention_dim", self.context_width, 4 * MAX_CHANNELS)?;
        within("attention_head_dim", self.head_width, MAX_HEAD_WIDTH)?;
        within("num_attention_heads", self.heads, MAX_CHANNELS / self.head_width)?;
        within("mlp_ratio", self.mlp_width, 4 * MAX_CHANNELS)?;
        within("num_layers", self.double_blocks, MAX_LAYERS_PER_BLOCK)?;
        within("num_single_layers", self.single_blocks, MAX_LAYERS_PER_BLOCK)?;
        let widths = &self.axis_widths;
        let are_pairs = widths.iter().all(|&width| width.is_multiple_of(2) && width <= MAX_HEAD_WIDTH);
        if widths.len() > AXES || !are_pairs || widths.iter().sum::<usize>() != self.head_width {
            let words =
                format!("must be at most {AXES} even numbers that add up to a head's {}", self.head_width);
            return Err(Problem { key: "axes_dims_rope", words, limit: None });
        }
        Ok(())
    }
}

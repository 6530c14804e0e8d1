//! Reads a `UNet2DModel` config. A key that is absent has the class's default, as in diffusers.

use serde::Deserialize;
use serde_json::Value;

use super::{CLASS, Level, Middle, Norm, Unet};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, divides, sample_size, within, wrong_levels,
};
use crate::source::{CLASS_KEY, Config, Problem};

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Down {
    #[serde(rename = "DownBlock2D")]
    Plain,
    #[serde(rename = "AttnDownBlock2D")]
    Attention,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Up {
    #[serde(rename = "UpBlock2D")]
    Plain,
    #[serde(rename = "AttnUpBlock2D")]
    Attention,
}

#[derive(Deserialize)]
enum MiddleKind {
    UNetMidBlock2D,
}

impl Unet {
    pub(crate) fn from_config(mut config: Config, assumptions: &mut Vec<String>) -> Result<Self> {
        config.require(CLASS_KEY, &[CLASS.into()])?;
        config.require("act_fn", &["silu".into(), "swish".into()])?;
        config.require("time_embedding_type", &["positional".into()])?;
        config.require("resnet_time_scale_shift", &["default".into()])?;
        config.require("downsample_type", &["conv".into()])?;
        config.require("upsample_type", &["conv".into()])?;
        config.require("class_embed_type", &[Value::Null])?;
        config.require("num_class_embeds", &[Value::Null])?;
        // Only training and a learned time embedding read these.
        config.ignore(&["dropout", "num_train_timesteps"]);

        let levels = levels(&mut config)?;
        let norm = Norm { groups: config.take("norm_num_groups", 32)?, eps: config.take("norm_eps", 1e-5)? };
        let attention_groups = config.take("attn_norm_num_groups", None)?.unwrap_or(norm.groups);
        let attention_norm = Norm { groups: attention_groups, ..norm };
        let middle = Middle {
            attention: config.take("add_attention", true)?.then_some(attention_norm),
            scale: 1.0 / config.take("mid_block_scale_factor", 1.0f32)?,
        };
        let symmetric_downsampling = config.peek("downsample_padding", 1)? == 1;
        config.require("downsample_padding", &[0.into(), 1.into()])?;

        let unet = Self {
            size: sample_size(&mut config)?,
            in_channels: config.take("in_channels", 3)?,
            out_channels: config.take("out_channels", 3)?,
            center_input: config.take("center_input_sample", false)?,
            time_width: config.take("time_embedding_dim", None)?.unwrap_or(levels[0].width.saturating_mul(4)),
            cos_first: config.take("flip_sin_to_cos", true)?,
            frequency_shift: config.take("freq_shift", 0.0)?,
            layers_per_block: config.take("layers_per_block", 2)?,
            middle: config.take("mid_block_type", Some(MiddleKind::UNetMidBlock2D))?.map(|_| middle),
            head_width: config.take("attention_head_dim", Some(8))?,
            symmetric_downsampling,
            levels,
            norm,
        };
        config.finish_as_diffusers(assumptions)?;
        unet.check().map_err(|problem| config.refuse(problem))?;
        Ok(unet)
    }

    fn check(&self) -> Result<(), Problem> {
        within("layers_per_block", self.layers_per_block, MAX_LAYERS_PER_BLOCK)?;
        within("in_channels", self.in_channels, MAX_CHANNELS)?;
        within("out_channels", self.out_channels, MAX_CHANNELS)?;
        let middle_norm = self.middle.as_ref().and_then(|middle| middle.attention);
        for (index, level) in self.levels.iter().enumerate() {
            within("block_out_channels", level.width, MAX_CHANNELS)?;
            divides("norm_num_groups", self.norm.groups, level.width)?;
            let mut attends = level.attends_down || level.attends_up;
            // The middle block is as wide as the last level.
            if let Some(norm) = middle_norm
                && index + 1 == self.levels.len()
            {
                divides("attn_norm_num_groups", norm.groups, level.width)?;
                attends = true;
            }
            if attends {
                within("attention_head_dim", self.head_width.unwrap_or(1), level.width)?;
            }
        }
        within("time_embedding_dim", self.time_width, 4 * MAX_CHANNELS)?;
        if self.middle.as_ref().is_some_and(|middle| !middle.scale.is_finite()) {
            return Err(Problem {
                key: "mid_block_scale_factor",
                words: "must not be zero".into(),
                limit: None,
            });
        }
        Ok(())
    }
}

fn levels(config: &mut Config) -> Result<Vec<Level>> {
    let widths: Vec<usize> = config.take("block_out_channels", vec![224, 448, 672, 896])?;
    let down = config
        .take("down_block_types", vec![Down::Plain, Down::Attention, Down::Attention, Down::Attention])?;
    let up = config.take("up_block_types", vec![Up::Attention, Up::Attention, Up::Attention, Up::Plain])?;
    if let Some(key) = miscounted_key(widths.len(), down.len(), up.len()) {
        let problem = format!(
            "\"block_out_channels\", \"down_block_types\" and \"up_block_types\" must list the same 1 to {MAX_LEVELS} levels, not {}, {} and {}",
            widths.len(),
            down.len(),
            up.len()
        );
        return Err(wrong_levels(config, key, widths.len(), &problem));
    }

    let mut levels = Vec::new();
    for (index, &width) in widths.iter().enumerate() {
        // The up blocks are listed in the order that they run, which starts at the last level.
        let up_index = widths.len() - 1 - index;
        levels.push(Level {
            width,
            attends_down: down[index] == Down::Attention,
            attends_up: up[up_index] == Up::Attention,
        });
    }
    Ok(levels)
}

/// The first of the three lists that has a wrong length, if any has.
fn miscounted_key(widths: usize, down: usize, up: usize) -> Option<&'static str> {
    if !(1..=MAX_LEVELS).contains(&widths) {
        Some("block_out_channels")
    } else if down != widths {
        Some("down_block_types")
    } else if up != widths {
        Some("up_block_types")
    } else {
        None
    }
}

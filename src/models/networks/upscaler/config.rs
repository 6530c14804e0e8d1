//! Reads an upscaler's config, whose keys are the arguments of its class. Published files have none, so it is usually
//! read off their shapes.

use serde_json::json;

use super::{COMPACT, DENSE, Dense, Upscaler};
use crate::Result;
use crate::models::networks::settings::{MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, inferred, within};
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config, Problem};

/// This key is diffc's own. BasicSR's network always doubles a side twice, but the first ESRGAN's may not.
const DOUBLINGS: &str = "num_doublings";
const MOST_DOUBLINGS: usize = 3;
const MOST_SCALE: usize = 8;

impl Upscaler {
    pub(crate) fn from_config(mut config: Config) -> Result<Self> {
        let is_dense = config.take(CLASS_KEY, DENSE.to_owned())? == DENSE;
        let (depth_key, depth, scale_key) =
            if is_dense { ("num_block", 23, "scale") } else { ("num_conv", 16, "upscale") };
        let mut upscaler = Self {
            in_channels: config.take("num_in_ch", 3)?,
            out_channels: config.take("num_out_ch", 3)?,
            width: config.take("num_feat", 64)?,
            depth: config.take(depth_key, depth)?,
            scale: config.take(scale_key, 4)?,
            dense: None,
        };
        if is_dense {
            upscaler.dense = Some(Dense {
                growth: config.take("num_grow_ch", 32)?,
                doublings: config.take(DOUBLINGS, 2)?,
            });
        } else {
            config.require("act_type", &["prelu".into()])?;
        }
        config.finish()?;

        let check = || {
            within("num_in_ch", upscaler.in_channels, 4)?;
            within("num_out_ch", upscaler.out_channels, 4)?;
            within("num_feat", upscaler.width, MAX_CHANNELS)?;
            within(depth_key, upscaler.depth, MAX_LAYERS_PER_BLOCK)?;
            within(scale_key, upscaler.scale, MOST_SCALE)?;
            let problem = |key, words: &str| Err(Problem { key, words: words.into(), limit: None });
            match upscaler.dense {
                None if upscaler.in_channels != upscaler.out_channels => {
                    problem("num_out_ch", "must equal \"num_in_ch\"")
                }
                None => Ok(()),
                Some(dense) if dense.doublings > MOST_DOUBLINGS => problem(DOUBLINGS, "must be at most 3"),
                Some(dense) if !(1usize << dense.doublings).is_multiple_of(upscaler.scale) => {
                    problem(scale_key, "must divide what the network's doublings come to")
                }
                Some(dense) => within("num_grow_ch", dense.growth, MAX_CHANNELS),
            }
        };
        check().map_err(|problem| config.refuse(problem))?;
        Ok(upscaler)
    }
}

pub(crate) fn infer(tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    let seen = if tensors.has("conv_first") {
        let inputs = tensors.extent("conv_first.weight", 1)?;
        let outputs = tensors.extent("conv_last.weight", 0)?;
        let doublings =
            (1..=MOST_DOUBLINGS + 1).take_while(|number| tensors.has(&format!("conv_up{number}"))).count();
        let packing: usize = [2, 4].into_iter().find(|side| inputs == outputs * side * side).unwrap_or(1);
        vec![
            (CLASS_KEY, json!(DENSE)),
            ("num_in_ch", json!(inputs / packing.pow(2))),
            ("num_out_ch", json!(outputs)),
            ("num_feat", json!(tensors.extent("conv_first.weight", 0)?)),
            ("num_block", json!(tensors.count(|block| format!("body.{block}.rdb1")))),
            ("num_grow_ch", json!(tensors.extent("body.0.rdb1.conv1.weight", 0)?)),
            (DOUBLINGS, json!(doublings)),
            ("scale", json!((1 << doublings) / packing)),
        ]
    } else {
        let convolutions = tensors.count(|layer| format!("body.{}", 2 * layer));
        let channels = tensors.extent("body.0.weight", 1)?;
        let last = tensors.extent(&format!("body.{}.weight", 2 * convolutions - 2), 0)?;
        vec![
            (CLASS_KEY, json!(COMPACT)),
            ("num_in_ch", json!(channels)),
            ("num_out_ch", json!(channels)),
            ("num_feat", json!(tensors.extent("body.0.weight", 0)?)),
            ("num_conv", json!(convolutions.saturating_sub(2))),
            ("upscale", json!((last / channels.max(1)).isqrt())),
        ]
    };
    Ok(inferred(tensors, seen, Vec::new(), assumptions))
}

//! Reads a `UNet2DModel`'s config off a checkpoint's names and shapes.

use serde_json::{Map, Value, json};

use super::CLASS;
use crate::error::{Error, Result};
use crate::models::naming::Naming;
use crate::source::{Checkpoint, Config};

pub(in crate::models) fn infer(checkpoint: &Checkpoint, assumptions: &mut Vec<String>) -> Result<Config> {
    let naming = Naming::of(Some(checkpoint));
    let has = |layer: &str| {
        ["weight", "bias"].iter().any(|part| checkpoint.shape(&naming.tensor(layer, part)).is_some())
    };
    let unknown = |reason: String| {
        Error::Model(format!(
            "{:?} {reason}, so it is not a whole {CLASS} under diffusers' names. For another architecture, write its \
             graph in the IR's text form, and give this file with --weights",
            checkpoint.path
        ))
    };
    let extent = |layer: &str, axis: usize| {
        let name = naming.tensor(layer, "weight");
        let shape =
            checkpoint.shape(&name).ok_or_else(|| unknown(format!("is missing the tensor {name:?}")))?;
        shape.get(axis).copied().ok_or_else(|| unknown(format!("gives {name:?} the shape {shape:?}")))
    };
    if checkpoint.names().any(|name| name.contains(".transformer_blocks.")) {
        return Err(unknown("has transformer blocks".into()));
    }

    // The first resnet is asked for even if it is absent, so that the message names it.
    let count = |layer: &dyn Fn(usize) -> String| (1..).take_while(|&index| has(&layer(index))).count() + 1;
    let levels = 0..count(&|level| format!("down_blocks.{level}.resnets.0.conv1"));
    let widths = levels.clone().map(|level| extent(&format!("down_blocks.{level}.resnets.0.conv1"), 0));
    let blocks = |side: &str, kind: &str| -> Vec<String> {
        let attends = |level| has(&format!("{side}_blocks.{level}.attentions.0.group_norm"));
        levels.clone().map(|level| format!("{}{kind}", if attends(level) { "Attn" } else { "" })).collect()
    };
    let seen = [
        ("in_channels", json!(extent("conv_in", 1)?)),
        ("out_channels", json!(extent("conv_out", 0)?)),
        ("time_embedding_dim", json!(extent("time_embedding.linear_1", 0)?)),
        ("block_out_channels", json!(widths.collect::<Result<Vec<_>>>()?)),
        ("layers_per_block", json!(count(&|layer| format!("down_blocks.0.resnets.{layer}.conv1")))),
        ("down_block_types", json!(blocks("down", "DownBlock2D"))),
        ("up_block_types", json!(blocks("up", "UpBlock2D"))),
        ("mid_block_type", json!(has("mid_block.resnets.0.conv1").then_some("UNetMidBlock2D"))),
        ("add_attention", json!(has("mid_block.attentions.0.group_norm"))),
    ];

    // Shapes cannot tell these. The old attention names date from the conversions of DDPM's own
    // checkpoints, whose settings differ from the class's in all but the last.
    let (whose, guesses) = if naming.has_old_attention {
        ("DDPM's setting", [json!(1e-6), json!(1), json!(false), json!(0), Value::Null, json!(32)])
    } else {
        ("the class's default", [json!(1e-5), json!(0), json!(true), json!(1), json!(8), json!(32)])
    };
    let keys = [
        "norm_eps",
        "freq_shift",
        "flip_sin_to_cos",
        "downsample_padding",
        "attention_head_dim",
        "norm_num_groups",
    ];
    for (key, value) in keys.iter().zip(&guesses) {
        assumptions.push(format!("{key} is {value}, {whose}; a config.json beside the checkpoint sets it"));
    }

    let settings: Map<_, _> = seen
        .into_iter()
        .chain(keys.into_iter().zip(guesses))
        .map(|(key, value)| (key.into(), value))
        .collect();
    Ok(Config::new(
        format!("the settings assumed for {:?}, which has no config.json beside it", checkpoint.path),
        settings,
    ))
}

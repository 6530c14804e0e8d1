//! Reads a `UNet2DConditionModel`'s family and config off a file's names and shapes.

use serde_json::{Value, json};

use super::NETWORK;
use super::config::DEPTHS;
use crate::Result;
use crate::models::networks::settings::{CLASS_DEFAULT, HEAD_WIDTH, inferred};
use crate::models::sharktank;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

const SD1_HEADS: usize = 8;
const SDXL_ID_WIDTH: usize = 256;

/// What the rest of the pipeline tells of the settings that shapes cannot.
#[derive(Clone, Copy)]
pub(crate) struct Hints {
    pub(crate) heads: Heads,
    /// The width of the pooled text, where that is known.
    pub(crate) pooled_width: Option<usize>,
    /// The width of the hidden states of the encoder that pools, where there is one.
    pub(crate) pooling_encoder_width: Option<usize>,
}

#[derive(Clone, Copy)]
pub(crate) enum Heads {
    Eight,
    SixtyFourWide,
}

fn levels(tensors: &Tensors) -> std::ops::Range<usize> {
    0..tensors.count(|level| format!("down_blocks.{level}.resnets.0"))
}

/// The first transformer to run, else the place where every published model has one.
fn a_transformer(tensors: &Tensors) -> String {
    const MIDDLE: &str = "mid_block.attentions.0";
    let side =
        |side: &'static str| levels(tensors).map(move |level| format!("{side}_blocks.{level}.attentions.0"));
    let mut firsts = side("down").chain([MIDDLE.into()]).chain(side("up"));
    firsts.find(|module| tensors.has(module)).unwrap_or_else(|| MIDDLE.into())
}

pub(crate) fn has_linear_projections(tensors: &Tensors) -> bool {
    tensors.shape(&format!("{}.proj_in.weight", a_transformer(tensors))).is_some_and(|shape| shape.len() == 2)
}

/// A list as one value, where all its items are equal.
fn shortened(values: Vec<Value>) -> Value {
    if values.iter().all(|value| *value == values[0] && !value.is_array()) {
        values[0].clone()
    } else {
        values.into()
    }
}

fn layers(tensors: &Tensors, block: &str) -> usize {
    tensors.count(|layer| format!("{block}.resnets.{layer}"))
}

fn depth(tensors: &Tensors, transformer: &str) -> Value {
    json!(tensors.count(|block| format!("{transformer}.transformer_blocks.{block}")))
}

/// For each block of a side, its transformers' depths, if it has any.
fn depths(tensors: &Tensors, side: &str) -> Vec<Option<Value>> {
    let of_block = |block: String| {
        let each =
            (0..layers(tensors, &block)).map(|layer| depth(tensors, &format!("{block}.attentions.{layer}")));
        tensors.has(&format!("{block}.attentions.0")).then(|| shortened(each.collect()))
    };
    levels(tensors).map(|level| of_block(format!("{side}_blocks.{level}"))).collect()
}

fn kinds(depths: &[Option<Value>], plain: &str) -> Vec<String> {
    depths.iter().map(|depth| format!("{}{plain}", if depth.is_some() { "CrossAttn" } else { "" })).collect()
}

/// What a UNet that takes latents of Stable Diffusion's kind, alone or for inpainting, predicts.
fn predicted_channels(tensors: &Tensors, in_channels: usize) -> Result<usize> {
    match in_channels {
        4 | 9 => Ok(4),
        _ => Err(tensors.not_whole("is cut before `conv_out`, and how many channels that gives is unknown")),
    }
}

pub(crate) fn infer(tensors: &Tensors, hints: Hints, assumptions: &mut Vec<String>) -> Result<Config> {
    if !tensors.has("mid_block.resnets.1") {
        sharktank::check_uncut(tensors)?;
    }
    let levels = levels(tensors);
    let widths =
        levels.clone().map(|level| tensors.extent(&format!("down_blocks.{level}.resnets.0.conv1.weight"), 0));
    let widths = widths.collect::<Result<Vec<_>>>()?;
    let (down, mut up) = (depths(tensors, "down"), depths(tensors, "up"));
    let middle = depth(tensors, "mid_block.attentions.0");
    let in_channels = tensors.extent("conv_in.weight", 1)?;
    let mut out_channels = tensors.extent("conv_out.weight", 0);
    if sharktank::is_cut(tensors) {
        up = down.iter().rev().cloned().collect();
        out_channels = out_channels.or_else(|_| predicted_channels(tensors, in_channels));
        let channels = out_channels.as_ref().map_or(0, |&channels| channels);
        assumptions.push(format!(
            "the listing is cut, so the way up mirrors the way down, and ends in {channels} channels"
        ));
    }
    // The middle block takes the last level's depth, which is free where that level does not attend.
    let down_depths: Vec<Value> = down.iter().map(|own| own.as_ref().unwrap_or(&middle).clone()).collect();
    let mirrored = || down_depths.iter().rev();
    let up_depths: Vec<Value> =
        up.iter().zip(mirrored()).map(|(own, down)| own.as_ref().unwrap_or(down).clone()).collect();
    let middle_kind =
        if tensors.has("mid_block.attentions.0") { "UNetMidBlock2DCrossAttn" } else { "UNetMidBlock2D" };
    let context_width =
        tensors.extent(&format!("{}.transformer_blocks.0.attn2.to_k.weight", a_transformer(tensors)), 1)?;

    let mut seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(in_channels)),
        ("out_channels", json!(out_channels?)),
        ("block_out_channels", json!(widths)),
        (
            "layers_per_block",
            shortened(
                levels.clone().map(|level| json!(layers(tensors, &format!("down_blocks.{level}")))).collect(),
            ),
        ),
        ("down_block_types", json!(kinds(&down, "DownBlock2D"))),
        ("mid_block_type", json!(tensors.has("mid_block").then_some(middle_kind))),
        ("up_block_types", json!(kinds(&up, "UpBlock2D"))),
        (DEPTHS[0], shortened(down_depths.clone())),
        (DEPTHS[1], json!(up_depths.iter().ne(mirrored()).then_some(&up_depths))),
        ("cross_attention_dim", json!(context_width)),
        ("use_linear_projection", json!(has_linear_projections(tensors))),
        ("time_embedding_dim", json!(tensors.extent("time_embedding.linear_1.weight", 0)?)),
        (
            "time_cond_proj_dim",
            json!(tensors.shape("time_embedding.cond_proj.weight").and_then(|shape| shape.get(1).copied())),
        ),
    ];
    let heads: Vec<usize> = widths.iter().map(|width| (width / HEAD_WIDTH).max(1)).collect();
    let mut guesses = vec![
        match hints.heads {
            Heads::Eight => ("attention_head_dim", json!(SD1_HEADS), "SD 1's number of heads"),
            Heads::SixtyFourWide => {
                ("attention_head_dim", json!(heads), "the numbers of SD 2's and SDXL's heads of 64")
            }
        },
        ("norm_num_groups", json!(32), CLASS_DEFAULT),
        ("norm_eps", json!(1e-5), CLASS_DEFAULT),
        ("flip_sin_to_cos", json!(true), CLASS_DEFAULT),
        ("freq_shift", json!(0), CLASS_DEFAULT),
    ];
    if tensors.has("add_embedding") {
        let total = tensors.extent("add_embedding.linear_1.weight", 1)?;
        seen.extend([
            ("addition_embed_type", json!("text_time")),
            ("projection_class_embeddings_input_dim", json!(total)),
        ]);
        // What the pooled state leaves goes to six ids or, where one encoder fills the context, to five.
        let fitted = hints.pooled_width.and_then(|pooled| {
            let rest = total.checked_sub(pooled)?;
            let ids = if hints.pooling_encoder_width == Some(context_width) { 5 } else { 6 };
            Some(rest / ids).filter(|&width| width > 0 && rest.is_multiple_of(ids))
        });
        guesses.push(match fitted {
            Some(width) => ("addition_time_embed_dim", json!(width), "what the pooled text leaves"),
            None => ("addition_time_embed_dim", json!(SDXL_ID_WIDTH), "SDXL's"),
        });
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

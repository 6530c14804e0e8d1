//! Reads a `UNet2DConditionModel`'s config off a file's names and shapes.

use serde_json::{Value, json};

use super::NETWORK;
use super::config::{DOWN_DEPTHS, UP_DEPTHS};
use crate::Result;
use crate::models::networks::settings::{CLASS_DEFAULT, Guess, HEAD_WIDTH, Seen, inferred, level_widths};
use crate::models::sharktank;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Config};

const SD1_HEADS: usize = 8;
const SDXL_ID_WIDTH: usize = 256;
const MIDDLE_TRANSFORMER: &str = "mid_block.attentions.0";

/// What the rest of the pipeline says about settings that the UNet's shapes do not show.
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

pub(super) fn count_levels(tensors: &Tensors) -> usize {
    tensors.count(|level| format!("down_blocks.{level}.resnets.0"))
}

fn count_layers(tensors: &Tensors, block: &str) -> usize {
    tensors.count(|layer| format!("{block}.resnets.{layer}"))
}

/// The path of the first transformer that runs. If the file has none, it is the middle block's, which every
/// published model has.
fn first_transformer(tensors: &Tensors) -> String {
    let levels = count_levels(tensors);
    let mut places = Vec::new();
    for level in 0..levels {
        places.push(format!("down_blocks.{level}.attentions.0"));
    }
    places.push(MIDDLE_TRANSFORMER.into());
    for level in 0..levels {
        places.push(format!("up_blocks.{level}.attentions.0"));
    }
    places.into_iter().find(|place| tensors.has(place)).unwrap_or_else(|| MIDDLE_TRANSFORMER.into())
}

pub(crate) fn has_linear_projections(tensors: &Tensors) -> bool {
    let weight = format!("{}.proj_in.weight", first_transformer(tensors));
    tensors.shape(&weight).is_some_and(|shape| shape.len() == 2)
}

/// Writes a list as one number if all its items are that number.
fn shortened(values: Vec<Value>) -> Value {
    if values.iter().all(|value| *value == values[0] && !value.is_array()) {
        values[0].clone()
    } else {
        values.into()
    }
}

fn depth(tensors: &Tensors, transformer: &str) -> Value {
    let blocks = format!("{transformer}.transformer_blocks");
    if tensors.has(&format!("{transformer}.proj_out")) && !tensors.has(&blocks) {
        return json!(0);
    }
    json!(tensors.count(|block| format!("{blocks}.{block}")))
}

/// The name of a matrix that reads the context.
pub(super) fn key_weight(tensors: &Tensors) -> String {
    format!("{}.transformer_blocks.0.attn2.to_k.weight", first_transformer(tensors))
}

/// The transformers' depths in each block of one side. A block without transformers gives `None`.
pub(super) fn depths(tensors: &Tensors, side: &str) -> Vec<Option<Value>> {
    let mut by_block = Vec::new();
    for level in 0..count_levels(tensors) {
        let block = format!("{side}_blocks.{level}");
        if !tensors.has(&format!("{block}.attentions.0")) {
            by_block.push(None);
            continue;
        }
        let mut by_layer = Vec::new();
        for layer in 0..count_layers(tensors, &block) {
            by_layer.push(depth(tensors, &format!("{block}.attentions.{layer}")));
        }
        by_block.push(Some(shortened(by_layer)));
    }
    by_block
}

/// The class of each block. It is `plain`, with `CrossAttn` before it where the block has transformers.
fn block_types(depths: &[Option<Value>], plain: &str) -> Vec<String> {
    let mut types = Vec::new();
    for depth in depths {
        types.push(if depth.is_some() { format!("CrossAttn{plain}") } else { plain.to_owned() });
    }
    types
}

pub(crate) fn infer(tensors: &Tensors, hints: Hints, assumptions: &mut Vec<String>) -> Result<Config> {
    if !tensors.has("mid_block.resnets.1") {
        sharktank::check_uncut(tensors)?;
    }
    let widths = level_widths(tensors, "down_blocks", count_levels(tensors))?;
    let in_channels = tensors.extent("conv_in.weight", 1)?;
    // An error here is reported only after the context's width has been read.
    let mut out_channels = tensors.extent("conv_out.weight", 0);
    let down = depths(tensors, "down");
    let mut up = depths(tensors, "up");
    if sharktank::is_cut(tensors) {
        up = down.iter().rev().cloned().collect();
        if out_channels.is_err() {
            out_channels = usual_out_channels(tensors, in_channels);
        }
        let channels = *out_channels.as_ref().unwrap_or(&0);
        assumptions.push(format!(
            "the listing is cut, so the way up mirrors the way down, and ends in {channels} channels"
        ));
    }
    let context_width = tensors.extent(&key_weight(tensors), 1)?;
    let guidance_width =
        tensors.shape("time_embedding.cond_proj.weight").and_then(|shape| shape.get(1).copied());

    let mut seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        ("in_channels", json!(in_channels)),
        ("out_channels", json!(out_channels?)),
        ("block_out_channels", json!(widths)),
    ];
    seen.extend(block_settings(tensors, &down, &up));
    seen.extend([
        ("cross_attention_dim", json!(context_width)),
        ("use_linear_projection", json!(has_linear_projections(tensors))),
        ("time_embedding_dim", json!(tensors.extent("time_embedding.linear_1.weight", 0)?)),
        ("time_cond_proj_dim", json!(guidance_width)),
    ]);
    let mut guesses = vec![
        guess_heads(hints.heads, &widths),
        ("norm_num_groups", json!(32), CLASS_DEFAULT),
        ("norm_eps", json!(1e-5), CLASS_DEFAULT),
        ("flip_sin_to_cos", json!(true), CLASS_DEFAULT),
        ("freq_shift", json!(0), CLASS_DEFAULT),
    ];
    if tensors.has("add_embedding") {
        let total = tensors.extent("add_embedding.linear_1.weight", 1)?;
        seen.push(("addition_embed_type", json!("text_time")));
        seen.push(("projection_class_embeddings_input_dim", json!(total)));
        guesses.push(guess_id_width(total, context_width, hints));
    }
    Ok(inferred(tensors, seen, guesses, assumptions))
}

/// A UNet that takes Stable Diffusion's latents, alone or with an inpainting mask, predicts four channels.
fn usual_out_channels(tensors: &Tensors, in_channels: usize) -> Result<usize> {
    match in_channels {
        4 | 9 => Ok(4),
        _ => Err(tensors.not_whole("is cut before `conv_out`, and how many channels that gives is unknown")),
    }
}

/// The settings that say which layers each block has. `down` and `up` are the [`depths`] of the two sides.
pub(super) fn block_settings(tensors: &Tensors, down: &[Option<Value>], up: &[Option<Value>]) -> Vec<Seen> {
    let mut layers = Vec::new();
    for level in 0..count_levels(tensors) {
        layers.push(json!(count_layers(tensors, &format!("down_blocks.{level}"))));
    }
    let middle_type = if !tensors.has("mid_block") {
        None
    } else if tensors.has(MIDDLE_TRANSFORMER) {
        Some("UNetMidBlock2DCrossAttn")
    } else {
        Some("UNetMidBlock2D")
    };

    // diffusers gives the middle block the last level's depth. A level without transformers may state any depth,
    // so it states the middle block's.
    let middle_depth = depth(tensors, MIDDLE_TRANSFORMER);
    let mut down_depths = Vec::new();
    for depth in down {
        down_depths.push(depth.as_ref().unwrap_or(&middle_depth).clone());
    }
    // The config states the depths of the way up only if they do not mirror those of the way down.
    let mirrored: Vec<Value> = down_depths.iter().rev().cloned().collect();
    let mut up_depths = Vec::new();
    for (depth, mirrored_depth) in up.iter().zip(&mirrored) {
        up_depths.push(depth.as_ref().unwrap_or(mirrored_depth).clone());
    }
    let stated_up_depths = if up_depths == mirrored { Value::Null } else { up_depths.into() };

    vec![
        ("layers_per_block", shortened(layers)),
        ("down_block_types", json!(block_types(down, "DownBlock2D"))),
        ("mid_block_type", json!(middle_type)),
        ("up_block_types", json!(block_types(up, "UpBlock2D"))),
        (DOWN_DEPTHS, shortened(down_depths)),
        (UP_DEPTHS, stated_up_depths),
    ]
}

fn guess_heads(heads: Heads, widths: &[usize]) -> Guess {
    match heads {
        Heads::Eight => ("attention_head_dim", json!(SD1_HEADS), "SD 1's number of heads"),
        Heads::SixtyFourWide => {
            let counts: Vec<usize> = widths.iter().map(|width| (width / HEAD_WIDTH).max(1)).collect();
            ("attention_head_dim", json!(counts), "the numbers of SD 2's and SDXL's heads of 64")
        }
    }
}

/// Guesses the width of one time id. The ids share what the pooled text leaves of the `total` width.
fn guess_id_width(total: usize, context_width: usize, hints: Hints) -> Guess {
    // A model whose context comes from one encoder is a refiner, which has five ids.
    let ids = if hints.pooling_encoder_width == Some(context_width) { 5 } else { 6 };
    if let Some(pooled_width) = hints.pooled_width
        && total > pooled_width
        && (total - pooled_width).is_multiple_of(ids)
    {
        let id_width = (total - pooled_width) / ids;
        return ("addition_time_embed_dim", json!(id_width), "what the pooled text leaves");
    }
    ("addition_time_embed_dim", json!(SDXL_ID_WIDTH), "SDXL's")
}

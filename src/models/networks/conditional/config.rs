//! Reads a `UNet2DConditionModel` config. A key that is absent has the class's default, as in diffusers.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{AddedEmbedding, ConditionalUnet, Level, Middle, Norm, Setting};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, divides, sample_size, within, wrong_levels,
};
use crate::source::{CLASS_KEY, Config, Problem};

const MAX_DEPTH: usize = 64;
/// This key is diffc's own. It overrides `freq_shift` for the timestep, but not for SDXL's time ids.
pub(crate) const TIMESTEP_SHIFT: &str = "timestep_freq_shift";
pub(super) const DOWN_DEPTHS: &str = "transformer_layers_per_block";
pub(super) const UP_DEPTHS: &str = "reverse_transformer_layers_per_block";

/// A setting that is either one value for all levels or layers, or a list with a value for each.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected one value, or a list of them")]
enum Each<T> {
    All(T),
    Listed(Vec<T>),
}

impl<T: Clone> Each<T> {
    fn spread(self, count: usize, key: &str, config: &Config) -> Result<Vec<T>> {
        match self {
            Self::All(value) => Ok(vec![value; count]),
            Self::Listed(values) if values.len() == count => Ok(values),
            Self::Listed(values) => {
                let problem = format!("{key:?} lists {} values where {count} are needed", values.len());
                Err(config.invalid(&problem).with_setting(key))
            }
        }
    }
}

/// Reads a setting that has a value for each of `count` levels.
fn each<T: Clone + DeserializeOwned>(
    config: &mut Config,
    key: &str,
    default: T,
    count: usize,
) -> Result<Vec<T>> {
    config.take(key, Each::All(default))?.spread(count, key, config)
}

#[derive(Deserialize)]
enum MiddleKind {
    UNetMidBlock2DCrossAttn,
    UNetMidBlock2D,
}

impl ConditionalUnet {
    pub(crate) fn from_config(
        mut config: Config,
        setting: Setting,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let frequency_shift = config.take("freq_shift", 0.0)?;
        refuse_variants(&mut config)?;
        let (levels, middle) = levels(&mut config)?;
        let contexts = each(&mut config, "cross_attention_dim", 1280, levels.len())?;
        if contexts.iter().any(|&width| width != contexts[0]) {
            let words = "must be the same at every level".into();
            return Err(config.refuse(Problem { key: "cross_attention_dim", words, limit: None }));
        }
        if each(&mut config, "only_cross_attention", false, levels.len())?.contains(&true) {
            let words = "is true, which diffc does not implement".into();
            return Err(config.refuse(Problem { key: "only_cross_attention", words, limit: None }));
        }
        let unet = Self {
            size: sample_size(&mut config)?,
            in_channels: config.take("in_channels", 4)?,
            out_channels: config.take("out_channels", 4)?,
            center_input: config.take("center_input_sample", false)?,
            time_width: config.take("time_embedding_dim", None)?.unwrap_or(levels[0].width * 4),
            cos_first: config.take("flip_sin_to_cos", true)?,
            frequency_shift,
            timestep_shift: config.take(TIMESTEP_SHIFT, frequency_shift)?,
            guidance_width: config.take("time_cond_proj_dim", None)?,
            added: added_embedding(&mut config, &levels, contexts[0], setting)?,
            context_width: contexts[0],
            has_linear_projections: config.take("use_linear_projection", false)?,
            norm: Norm { groups: config.take("norm_num_groups", 32)?, eps: config.take("norm_eps", 1e-5)? },
            levels,
            middle,
            setting,
        };
        config.finish_as_diffusers(assumptions)?;
        unet.check().map_err(|problem| config.refuse(problem))?;
        Ok(unet)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.in_channels, MAX_CHANNELS)?;
        within("out_channels", self.out_channels, MAX_CHANNELS)?;
        within("cross_attention_dim", self.context_width, MAX_CHANNELS)?;
        within("time_embedding_dim", self.time_width, 4 * MAX_CHANNELS)?;
        for level in &self.levels {
            divides("norm_num_groups", self.norm.groups, level.width)?;
        }
        Ok(())
    }
}

/// Refuses any value but the class's default for the settings where diffc implements no other. It also drops the
/// settings that have no effect.
fn refuse_variants(config: &mut Config) -> Result<()> {
    for key in [
        "class_embed_type",
        "num_class_embeds",
        "num_attention_heads",
        "encoder_hid_dim",
        "encoder_hid_dim_type",
        "time_embedding_act_fn",
        "timestep_post_act",
        "cross_attention_norm",
    ] {
        config.require(key, &[Value::Null])?;
    }
    for key in [
        "dual_cross_attention",
        "resnet_skip_time_act",
        "class_embeddings_concat",
        "mid_block_only_cross_attention",
    ] {
        config.require(key, &[false.into(), Value::Null])?;
    }
    for key in ["mid_block_scale_factor", "resnet_out_scale_factor", "downsample_padding"] {
        config.require(key, &[json!(1), json!(1.0)])?;
    }
    config.require("conv_in_kernel", &[3.into()])?;
    config.require("conv_out_kernel", &[3.into()])?;
    config.require("act_fn", &["silu".into(), "swish".into()])?;
    config.require("time_embedding_type", &["positional".into()])?;
    config.require("resnet_time_scale_shift", &["default".into()])?;
    config.require("attention_type", &["default".into()])?;
    // Attention's scores are always f32, and dropout acts only in training. The number of heads is for a kind of
    // added embedding that diffc refuses.
    config.ignore(&[CLASS_KEY, "upcast_attention", "dropout", "addition_embed_type_num_heads"]);
    Ok(())
}

/// Whether each block of one side has transformers, in the order that the blocks run.
fn attending(config: &mut Config, side: &str, default: [bool; 4], count: usize) -> Result<Vec<bool>> {
    let key = format!("{}_block_types", side.to_lowercase());
    let plain = format!("{side}Block2D");
    let cross = format!("CrossAttn{plain}");
    let default_kinds = default.map(|attends| if attends { cross.clone() } else { plain.clone() });
    let kinds: Vec<String> = config.take(&key, default_kinds.into())?;
    if kinds.len() != count || kinds.iter().any(|kind| *kind != plain && *kind != cross) {
        let problem = format!(
            "{key:?} is {kinds:?}, which diffc does not implement (expected {plain} or {cross} for each of {count} levels)"
        );
        return Err(config.invalid(&problem).with_setting(key));
    }
    Ok(kinds.iter().map(|kind| *kind == cross).collect())
}

fn levels(config: &mut Config) -> Result<(Vec<Level>, Middle)> {
    let widths: Vec<usize> = config.take("block_out_channels", vec![320, 640, 1280, 1280])?;
    let count = widths.len();
    if !(1..=MAX_LEVELS).contains(&count) {
        let problem = format!("\"block_out_channels\" must list 1 to {MAX_LEVELS} levels");
        return Err(wrong_levels(config, "block_out_channels", count, &problem));
    }
    let attends_down = attending(config, "Down", [true, true, true, false], count)?;
    let attends_up = attending(config, "Up", [false, true, true, true], count)?;
    let layers = each(config, "layers_per_block", 2, count)?;
    // Despite its name, this setting is the number of heads.
    let heads = each(config, "attention_head_dim", 8, count)?;
    let down = depths_by_level(config, DOWN_DEPTHS, count)?.unwrap_or_else(|| vec![Each::All(1); count]);
    let up =
        depths_by_level(config, UP_DEPTHS, count)?.unwrap_or_else(|| down.iter().rev().cloned().collect());
    let middle = middle(config, &down[count - 1])?;

    let mut levels = Vec::new();
    for index in 0..count {
        // The up blocks are listed in the order that they run, which starts at the last level.
        let up_index = count - 1 - index;
        check_range(config, "block_out_channels", widths[index], MAX_CHANNELS)?;
        check_range(config, "layers_per_block", layers[index], MAX_LAYERS_PER_BLOCK)?;
        let middle_attends = index == count - 1 && matches!(middle, Middle::Transformer { .. });
        if attends_down[index] || attends_up[up_index] || middle_attends {
            check_range(config, "attention_head_dim", heads[index], widths[index])?;
        }
        levels.push(Level {
            width: widths[index],
            heads: heads[index],
            down: depths_by_layer(config, attends_down[index], &down[index], layers[index])?,
            up: depths_by_layer(config, attends_up[up_index], &up[up_index], layers[index] + 1)?,
        });
    }
    Ok((levels, middle))
}

fn check_range(config: &Config, key: &'static str, value: usize, most: usize) -> Result<()> {
    within(key, value, most).map_err(|problem| config.refuse(problem))
}

/// Reads the transformers' depths at each level, if the config states them.
fn depths_by_level(config: &mut Config, key: &str, count: usize) -> Result<Option<Vec<Each<usize>>>> {
    // An outer list is always by level. `each` would take a list of numbers as one value for all levels.
    if config.peek(key, Value::Null)?.is_array() {
        let listed: Vec<Each<usize>> = config.take(key, vec![])?;
        return Ok(Some(Each::Listed(listed).spread(count, key, config)?));
    }
    let depth: Option<usize> = config.take(key, None)?;
    Ok(depth.map(|depth| vec![Each::All(depth); count]))
}

/// The depth of the transformer after each of a block's resnets. A block that does not attend has none.
fn depths_by_layer(
    config: &Config,
    attends: bool,
    stated: &Each<usize>,
    layers: usize,
) -> Result<Vec<Option<usize>>> {
    if !attends {
        return Ok(vec![None; layers]);
    }
    let depths = stated.clone().spread(layers, DOWN_DEPTHS, config)?;
    for &depth in &depths {
        check_depth(config, depth)?;
    }
    Ok(depths.into_iter().map(Some).collect())
}

/// SDXL's small ControlNets have transformers without blocks.
fn check_depth(config: &Config, depth: usize) -> Result<()> {
    check_range(config, DOWN_DEPTHS, depth.max(1), MAX_DEPTH)
}

/// Reads the middle block. Its transformer is as deep as the first one of the last level.
fn middle(config: &mut Config, last_depths: &Each<usize>) -> Result<Middle> {
    match config.take("mid_block_type", Some(MiddleKind::UNetMidBlock2DCrossAttn))? {
        None => Ok(Middle::None),
        Some(MiddleKind::UNetMidBlock2D) => Ok(Middle::Resnet),
        Some(MiddleKind::UNetMidBlock2DCrossAttn) => {
            let depth = match last_depths {
                Each::All(depth) => *depth,
                Each::Listed(depths) => depths.first().copied().unwrap_or(0),
            };
            check_depth(config, depth)?;
            Ok(Middle::Transformer { depth })
        }
    }
}

/// Reads SDXL's added embedding. The config states only the total width of the pooled text and the time ids, so
/// the number of ids has to be worked out.
fn added_embedding(
    config: &mut Config,
    levels: &[Level],
    context_width: usize,
    setting: Setting,
) -> Result<Option<AddedEmbedding>> {
    const TOTAL: &str = "projection_class_embeddings_input_dim";
    let is_present = !config.peek("addition_embed_type", Value::Null)?.is_null();
    config.require("addition_embed_type", &[Value::Null, "text_time".into()])?;
    let id_width: Option<usize> = config.take("addition_time_embed_dim", None)?;
    let total: Option<usize> = config.take(TOTAL, None)?;
    if !is_present {
        return Ok(None);
    }

    if let Some(refiner) = split_total(total, id_width, 5) {
        let is_refiner = match setting.pooled_width {
            Some(width) => refiner.pooled_width == width,
            // The refiner has one text encoder, so its pooled text is as wide as its context. Its last level
            // does not attend.
            None => refiner.pooled_width == context_width && levels[levels.len() - 1].down[0].is_none(),
        };
        if is_refiner {
            return Ok(Some(refiner));
        }
    }
    if let Some(base) = split_total(total, id_width, 6) {
        return Ok(Some(base));
    }
    let words = "must be the pooled text's width plus six times \"addition_time_embed_dim\"".into();
    Err(config.refuse(Problem { key: TOTAL, words, limit: None }))
}

/// Divides the total width between `ids` time ids and the pooled text, if that leaves the text any.
fn split_total(total: Option<usize>, id_width: Option<usize>, ids: usize) -> Option<AddedEmbedding> {
    let id_width = id_width?;
    let pooled_width = total?.checked_sub(id_width.checked_mul(ids)?)?;
    if pooled_width == 0 {
        return None;
    }
    Some(AddedEmbedding { pooled_width, ids, id_width })
}

//! Reads a `UNet2DConditionModel` config. A key that is absent has the class's default, as in diffusers.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{AddedEmbedding, ConditionalUnet, Level, Middle, Norm, Setting};
use crate::Result;
use crate::models::networks::settings::{
    MAX_CHANNELS, MAX_LAYERS_PER_BLOCK, MAX_LEVELS, divides, sample_size, within,
};
use crate::source::{CLASS_KEY, Config, Problem};

const MAX_DEPTH: usize = 64;
/// diffc's own key: `freq_shift` for the timestep alone. SDXL's time ids keep the config's.
pub(crate) const TIMESTEP_SHIFT: &str = "timestep_freq_shift";
pub(super) const DEPTHS: [&str; 2] = ["transformer_layers_per_block", "reverse_transformer_layers_per_block"];

/// One value for all, or one for each.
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
                Err(config
                    .invalid(&format!("{key:?} lists {} values where {count} are needed", values.len())))
            }
        }
    }
}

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
    pub(crate) fn from_config(mut config: Config, setting: Setting) -> Result<Self> {
        let frequency_shift = config.take("freq_shift", 0.0)?;
        refuse_variants(&mut config)?;
        let (levels, middle) = levels(&mut config)?;
        let contexts = each(&mut config, "cross_attention_dim", 1280, levels.len())?;
        if contexts.iter().any(|&width| width != contexts[0]) {
            return Err(config.invalid("\"cross_attention_dim\" must be the same at every level"));
        }
        if each(&mut config, "only_cross_attention", false, levels.len())?.contains(&true) {
            return Err(config.invalid("\"only_cross_attention\" is true, which diffc does not implement"));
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
        config.finish()?;
        unet.check().map_err(|problem| config.refuse(problem))?;
        Ok(unet)
    }

    fn check(&self) -> Result<(), Problem> {
        within("in_channels", self.in_channels, MAX_CHANNELS)?;
        within("out_channels", self.out_channels, MAX_CHANNELS)?;
        within("cross_attention_dim", self.context_width, MAX_CHANNELS)?;
        within("time_embedding_dim", self.time_width, 4 * MAX_CHANNELS)?;
        self.levels.iter().try_for_each(|level| divides("norm_num_groups", self.norm.groups, level.width))
    }
}

/// Settings of which only the class's default is implemented, and those that have no effect.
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
    // Scores are always f32, only training drops out, and only another kind of embedding has heads.
    config.ignore(&[CLASS_KEY, "upcast_attention", "dropout", "addition_embed_type_num_heads"]);
    Ok(())
}

/// Whether each block of one side has transformers, in the order that the blocks run.
fn attending(config: &mut Config, side: &str, default: [bool; 4], count: usize) -> Result<Vec<bool>> {
    let (key, plain) = (format!("{}_block_types", side.to_lowercase()), format!("{side}Block2D"));
    let cross = format!("CrossAttn{plain}");
    let kinds: Vec<String> =
        config.take(&key, default.map(|attends| if attends { &cross } else { &plain }.clone()).into())?;
    if kinds.len() != count || kinds.iter().any(|kind| *kind != plain && *kind != cross) {
        return Err(config.invalid(&format!(
            "{key:?} is {kinds:?}, which diffc does not implement (expected {plain} or {cross} for each of {count} levels)"
        )));
    }
    Ok(kinds.iter().map(|kind| *kind == cross).collect())
}

fn levels(config: &mut Config) -> Result<(Vec<Level>, Middle)> {
    let widths: Vec<usize> = config.take("block_out_channels", vec![320, 640, 1280, 1280])?;
    let count = widths.len();
    if !(1..=MAX_LEVELS).contains(&count) {
        return Err(config.invalid(&format!("\"block_out_channels\" must list 1 to {MAX_LEVELS} levels")));
    }
    let attends_down = attending(config, "Down", [true, true, true, false], count)?;
    let attends_up = attending(config, "Up", [false, true, true, true], count)?;
    let layers = each(config, "layers_per_block", 2, count)?;
    // Despite its name, this is the number of heads.
    let heads = each(config, "attention_head_dim", 8, count)?;
    // Read as one value for all, a list of numbers would be taken for one level's layers.
    let mut by_level = |key| match config.peek(key, Value::Null)? {
        Value::Array(_) => {
            Each::Listed(config.take::<Vec<Each<usize>>>(key, vec![])?).spread(count, key, config).map(Some)
        }
        _ => Ok(config.take::<Option<usize>>(key, None)?.map(|depth| vec![Each::All(depth); count])),
    };
    let down = by_level(DEPTHS[0])?.unwrap_or_else(|| vec![Each::All(1); count]);
    let up = by_level(DEPTHS[1])?.unwrap_or_else(|| down.iter().rev().cloned().collect());
    let middle =
        match (config.take("mid_block_type", Some(MiddleKind::UNetMidBlock2DCrossAttn))?, &down[count - 1]) {
            (None, _) => Middle::None,
            (Some(MiddleKind::UNetMidBlock2D), _) => Middle::Resnet,
            (_, &Each::All(depth)) => Middle::Transformer { depth },
            (_, Each::Listed(depths)) => Middle::Transformer { depth: depths.first().copied().unwrap_or(0) },
        };

    let check = |key, value, most| within(key, value, most).map_err(|problem| config.refuse(problem));
    let depths = |attends: bool, depths: &Each<usize>, layers: usize| {
        let depths = if attends {
            depths.clone().spread(layers, DEPTHS[0], config)?
        } else {
            return Ok(vec![0; layers]);
        };
        depths.iter().try_for_each(|&depth| check(DEPTHS[0], depth, MAX_DEPTH)).map(|()| depths)
    };
    if let Middle::Transformer { depth } = middle {
        check(DEPTHS[0], depth, MAX_DEPTH)?;
    }
    let level = |index: usize| {
        let mirror = count - 1 - index;
        check("block_out_channels", widths[index], MAX_CHANNELS)?;
        check("layers_per_block", layers[index], MAX_LAYERS_PER_BLOCK)?;
        if attends_down[index]
            || attends_up[mirror]
            || mirror == 0 && matches!(middle, Middle::Transformer { .. })
        {
            check("attention_head_dim", heads[index], widths[index])?;
        }
        Ok(Level {
            width: widths[index],
            heads: heads[index],
            down: depths(attends_down[index], &down[index], layers[index])?,
            up: depths(attends_up[mirror], &up[mirror], layers[index] + 1)?,
        })
    };
    Ok(((0..count).map(level).collect::<Result<_>>()?, middle))
}

/// The config gives only the sum of the pooled state's width and the time ids'.
fn added_embedding(
    config: &mut Config,
    levels: &[Level],
    context_width: usize,
    setting: Setting,
) -> Result<Option<AddedEmbedding>> {
    const TOTAL: &str = "projection_class_embeddings_input_dim";
    let is_present = !config.peek("addition_embed_type", Value::Null)?.is_null();
    config.require("addition_embed_type", &[Value::Null, "text_time".into()])?;
    let (id_width, total): (Option<usize>, Option<usize>) =
        (config.take("addition_time_embed_dim", None)?, config.take(TOTAL, None)?);
    if !is_present {
        return Ok(None);
    }
    let with = |ids: usize| {
        let pooled_width = total?.checked_sub(id_width?.checked_mul(ids)?).filter(|&width| width > 0)?;
        Some(AddedEmbedding { pooled_width, ids, id_width: id_width? })
    };
    // The refiner has one encoder, so its two states are as wide, and its last level does not attend.
    let is_refiner = |added: &AddedEmbedding| match setting.pooled_width {
        Some(width) => added.pooled_width == width,
        None => added.pooled_width == context_width && levels[levels.len() - 1].down[0] == 0,
    };
    with(5).filter(is_refiner).or(with(6)).map(Some).ok_or_else(|| {
        config.invalid(&format!(
            "{TOTAL:?} must be the pooled text's width plus six times \"addition_time_embed_dim\""
        ))
    })
}

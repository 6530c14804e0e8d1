//! diffusers' `ControlNetModel`: a UNet's way down and its middle, which also see a hint. What they give is added to
//! the skips and the middle of the UNet that it steers.
//!
//! A ControlNet is built as a graph of its own, against which its file is checked. That graph is then inlined in the
//! UNet's, behind a `gate`. So the compiler finds for itself what runs once, and what a step can skip.

use diffc_codegen::Instance;
use diffc_ir::{Graph, Op, Pointwise, TypeError, Value, Weight};
use serde_json::{Value as Json, json};

use super::{ConditionalUnet, Conditioning, Level, Middle, infer, naming};
use crate::models::Stage;
use crate::models::networks::Network;
use crate::models::networks::blocks::{Builder, Built};
use crate::models::networks::settings::{MAX_CHANNELS, MAX_LEVELS, inferred, level_widths, within};
use crate::models::networks::unet2d::{UNET, stage_of};
use crate::models::parts::Parts;
use crate::models::sizes::Sizing;
use crate::models::tensors::Tensors;
use crate::source::{CLASS_KEY, Checkpoint, Config};
use crate::{Failure, Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["ControlNetModel"],
    model_types: &[],
    telltale_key: None,
    telltale_tensor: "controlnet_cond_embedding.conv_in.weight",
    find: naming::find_controlnet,
};

/// The keys of a model's ControlNets, in order. Each also starts the names of that one's tensors and ports in the UNet.
pub(crate) const KEYS: [&str; 6] =
    ["controlnet", "controlnet_2", "controlnet_3", "controlnet_4", "controlnet_5", "controlnet_6"];

pub(super) const EMBEDDING: &str = "controlnet_cond_embedding";
const EMBEDDING_WIDTHS: &str = "conditioning_embedding_out_channels";

/// Tensors that mark the other kinds of file which go by the name, and what such a file is.
const OTHER_KINDS: [(&str, &str); 5] = [
    ("lora_controlnet", "a Control-LoRA"),
    ("difference", "a ControlNet that is stored as its difference from a model"),
    ("task_embedding", "a union of ControlNets"),
    ("controlnet_blocks.", "a transformer's ControlNet"),
    ("adapter.", "a T2I-Adapter"),
];

pub(crate) struct ControlNet {
    pub(crate) key: &'static str,
    /// Its way up is not built.
    net: ConditionalUnet,
    embedding_widths: Vec<usize>,
    is_bgr: bool,
    /// Whether each result is averaged over the picture, and steers only the prediction with the prompt.
    pools: bool,
}

impl ControlNet {
    /// Reads the part `key`, and fails unless it fits the UNet.
    pub(crate) fn read(
        parts: &mut Parts,
        key: &'static str,
        unet: &ConditionalUnet,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        let config =
            parts.config(key, assumptions, |tensors, made| infer_config(tensors, unet, made))?.clone();
        let origin = match &parts.found[key].tensors {
            Some(tensors) => format!("{:?}", tensors.file.path),
            None => config.origin().into(),
        };
        let config_origin = config.origin().to_owned();
        let controlnet =
            Self::from_config(config, key, unet, assumptions).map_err(|failure| failure.with_part(key))?;
        if !controlnet.pools && parts.found[key].tensors.as_deref().is_some_and(is_named_shuffle) {
            assumptions.push(format!(
                "{origin} is not the \"shuffle\" ControlNet, since {config_origin} says so; if that config is another's, \
                 move the file away from it"
            ));
        }
        match controlnet.misfit(unet) {
            None => Ok(controlnet),
            Some(problem) => {
                let message = format!(
                    "the ControlNet {origin} is for another family of model: {problem}. Give the option `controlnet` one \
                     that was trained for this model"
                );
                Err(Failure::model(message).with_part(key))
            }
        }
    }

    fn from_config(
        mut config: Config,
        key: &'static str,
        unet: &ConditionalUnet,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        const ORDER: &str = "controlnet_conditioning_channel_order";
        let is_bgr = config.peek(ORDER, String::new())? == "bgr";
        config.require(ORDER, &["rgb".into(), "bgr".into()])?;
        config.require("conditioning_channels", &[3.into()])?;
        let pools = config.take("global_pool_conditions", false)?;
        let embedding_widths: Vec<usize> = config.take(EMBEDDING_WIDTHS, vec![16, 32, 96, 256])?;
        within(EMBEDDING_WIDTHS, embedding_widths.len(), MAX_LEVELS)
            .map_err(|problem| config.refuse(problem))?;
        for &width in &embedding_widths {
            within(EMBEDDING_WIDTHS, width, MAX_CHANNELS).map_err(|problem| config.refuse(problem))?;
        }

        // The rest are a UNet's settings. Unlike a UNet, a ControlNet takes its number of heads under its right name too.
        if let Some(heads) = config.take::<Option<Json>>("num_attention_heads", None)? {
            config.set("attention_head_dim", heads);
        }
        let levels = config.peek("block_out_channels", vec![0; 4])?.len();
        config.set("up_block_types", json!(vec!["UpBlock2D"; levels]));
        let pooled_width = unet.added.map(|added| added.pooled_width);
        let net = ConditionalUnet::from_config(
            config,
            super::Setting { pooled_width, ..unet.setting },
            assumptions,
        )?;
        Ok(Self { key, net, embedding_widths, is_bgr, pools })
    }

    fn misfit(&self, unet: &ConditionalUnet) -> Option<String> {
        let net = &self.net;
        let widths = |unet: &ConditionalUnet| Vec::from_iter(unet.levels.iter().map(|level| level.width));
        let layers =
            |unet: &ConditionalUnet| Vec::from_iter(unet.levels.iter().map(|level| level.down.len()));
        let added = |unet: &ConditionalUnet| unet.added.map(|added| (added.pooled_width, added.ids));
        let attends = |level: &Level| level.down.iter().flatten().any(|&depth| depth > 0);
        let reads_text =
            net.levels.iter().any(attends) || matches!(net.middle, Middle::Transformer { depth: 1.. });
        let factor = 1 << (self.embedding_widths.len() - 1);
        Some(if widths(net) != widths(unet) {
            format!("its levels are {:?} wide, but the UNet's are {:?}", widths(net), widths(unet))
        } else if layers(net) != layers(unet) {
            format!("its levels have {:?} layers, but the UNet's have {:?}", layers(net), layers(unet))
        } else if reads_text && net.context_width != unet.context_width {
            format!(
                "it takes a context {} wide, but the UNet takes {}",
                net.context_width, unet.context_width
            )
        } else if net.added.is_some() && added(net) != added(unet) {
            "it takes SDXL's pooled text and sizes, and the UNet does not take the same".into()
        } else if net.in_channels != unet.out_channels {
            format!(
                "it takes {} latent channels, but the UNet denoises {}",
                net.in_channels, unet.out_channels
            )
        } else if factor != unet.factor() {
            format!("it shrinks its hint {factor} times, but a latent spans {} pixels", unet.factor())
        } else {
            return None;
        })
    }

    /// The UNet's port for its hint, which is from 0 to 1.
    pub(crate) fn hint_port(&self) -> String {
        format!("{}_cond", self.key)
    }

    pub(crate) fn scale_port(&self) -> String {
        format!("{}_scale", self.key)
    }

    /// What its file is checked against. The stage has the UNet's name, and so is compiled whenever that is.
    pub(crate) fn stage(&self, unet: &ConditionalUnet, size: Size) -> Result<Stage> {
        let mut stage = stage_of(vec![Instance::new(self.build(unet, size, 1)?, None)]);
        stage.modules.retain(|module| !["up_blocks", "conv_norm_out", "conv_out"].contains(&module.as_str()));
        stage.modules.extend([EMBEDDING, "controlnet_down_blocks", "controlnet_mid_block"].map(String::from));
        Ok(Stage { is_attached: true, ..stage })
    }

    /// It has the UNet's inputs and its hint. Its outputs are for each skip in order, and then for the middle.
    fn build(&self, unet: &ConditionalUnet, size: Size, batch: usize) -> Result<Graph, TypeError> {
        let net = &self.net;
        let mut b = Builder::new(UNET);
        let (sample, timestep, context) = unet.inputs(&mut b, size, batch)?;
        let conditioning = Conditioning { time: net.embed(&mut b, timestep, batch)?, context };
        let hint = self.embed_hint(&mut b, size)?;

        // An inpainting UNet's further channels are not the ControlNet's.
        let latents = b.range("latents", sample, 1, 0..net.in_channels)?;
        let x = b.conv("conv_in", latents, net.levels[0].width, 3)?;
        let x = b.add("hinted", x, hint)?;
        let mut results = vec![x];
        let x = net.down_blocks(&mut b, x, conditioning, &mut results)?;
        results.push(net.middle_block(&mut b, x, conditioning)?);
        for (index, &x) in results.iter().enumerate() {
            let is_middle = index + 1 == results.len();
            let name = if is_middle {
                "controlnet_mid_block".into()
            } else {
                format!("controlnet_down_blocks.{index}")
            };
            let mut residual = b.conv(&name, x, b.channels(x), 1)?;
            if self.pools {
                residual = pooled(&mut b, &name, residual)?;
            }
            b.graph.add_output(format!("residual_{index}"), residual);
        }
        Ok(b.graph)
    }

    fn embed_hint(&self, b: &mut Builder, size: Size) -> Built {
        let mut x = b.fixed_input(&self.hint_port(), &[1, 3, size.height as usize, size.width as usize])?;
        if self.is_bgr {
            let mut planes = Vec::new();
            for channel in [2, 1, 0] {
                planes.push(b.range("hint.plane", x, 1, channel..channel + 1)?);
            }
            x = b.op("hint.reversed", Op::Concat { axis: 1 }, &planes)?;
        }
        x = b.conv(&format!("{EMBEDDING}.conv_in"), x, self.embedding_widths[0], 3)?;
        x = b.silu(x)?;
        for (index, pair) in self.embedding_widths.windows(2).enumerate() {
            x = b.conv(&format!("{EMBEDDING}.blocks.{}", 2 * index), x, pair[0], 3)?;
            x = b.silu(x)?;
            let halving = Op::Conv2d { stride: 2, pad: [1; 4] };
            x = b.layer(
                &format!("{EMBEDDING}.blocks.{}", 2 * index + 1),
                halving,
                x,
                &[pair[1], pair[0], 3, 3],
            )?;
            x = b.silu(x)?;
        }
        b.conv(&format!("{EMBEDDING}.conv_out"), x, self.net.levels[0].width, 3)
    }

    /// Adds its results to the UNet's `steered` values, which are the skips and then the middle.
    pub(super) fn steer(
        &self,
        b: &mut Builder,
        unet: &ConditionalUnet,
        size: Size,
        steered: &mut [Value],
    ) -> Result<(), TypeError> {
        let batch = b.graph.shape(steered[0])[0];
        b.fixed_input(&self.hint_port(), &[1, 3, size.height as usize, size.width as usize])?;
        let port = Op::Input { name: self.scale_port(), shape: vec![1], fixed: false, optional: true };
        let scale = b.op(self.scale_port(), port, &[])?;
        let scale = b.reshape(format!("{}.scale", self.key), scale, &[1; 4])?;
        let inputs = b.graph.inputs().map(|(name, value)| (name.to_owned(), value)).collect();
        let residuals = b.inline(&self.build(unet, size, batch)?, &format!("{}.", self.key), &inputs)?;
        for (value, (name, residual)) in steered.iter_mut().zip(residuals) {
            let residual =
                b.pointwise(format!("{}.{name}", self.key), Pointwise::Gate, &[residual, scale])?;
            *value = b.add(format!("{}.{name}.steered", self.key), residual, *value)?;
        }
        Ok(())
    }
}

/// Each channel's mean over the picture. In a guided batch, that of the item without the prompt is zero.
fn pooled(b: &mut Builder, name: &str, x: Value) -> Built {
    let &[batch, channels, rows, columns] = b.graph.shape(x) else { return Ok(x) };
    // The divisor is applied in two halves, so that neither the matrix nor the sum leaves the range of f16.
    let share = ((rows * columns) as f32).sqrt().recip();
    let flat = b.reshape(format!("{name}.flat"), x, &[batch, channels, rows * columns])?;
    let shares = b.graph.add_weight(Weight::Fill { value: share, shape: vec![1, rows * columns] })?;
    let sums = b.op(format!("{name}.sums"), Op::Linear, &[flat, shares])?;
    let sums = b.reshape(format!("{name}.pooled"), sums, &[batch, channels, 1, 1])?;
    let factors = (0..batch)
        .map(|item| Weight::Fill { value: if item + 1 == batch { share } else { 0.0 }, shape: vec![1; 4] });
    let factors = b.graph.add_weight(Weight::Concat(factors.collect(), 0))?;
    b.pointwise(format!("{name}.mean"), Pointwise::Mul, &[sums, factors])
}

pub(crate) fn refuse_other_kinds(file: &Checkpoint) -> Result<()> {
    for (start, what) in OTHER_KINDS {
        if file.has_name_starting(start) || file.has_name_starting(&format!("control_model.{start}")) {
            let message = format!(
                "{:?} is {what}, which diffc does not implement; give the option `controlnet` a plain ControlNet",
                file.path
            );
            return Err(Failure::model(message).with_setting("controlnet"));
        }
    }
    Ok(())
}

/// A ControlNet starts as a copy of its UNet, so what its shapes cannot tell is taken from that.
fn infer_config(tensors: &Tensors, unet: &ConditionalUnet, assumptions: &mut Vec<String>) -> Result<Config> {
    let mut embedding_widths = vec![tensors.extent(NETWORK.telltale_tensor, 0)?];
    while let Some(shape) =
        tensors.shape(&format!("{EMBEDDING}.blocks.{}.weight", 2 * embedding_widths.len() - 1))
    {
        embedding_widths.push(shape.first().copied().unwrap_or(0));
    }
    let widths = level_widths(tensors, "down_blocks", infer::count_levels(tensors))?;
    // One that has other levels is refused for those, and not for its heads.
    let heads_of = |level: usize| unet.levels.get(level).map_or(1, |own| own.heads.min(widths[level]));
    let context_width = tensors.shape(&infer::key_weight(tensors)).and_then(|shape| shape.get(1).copied());
    let down = infer::depths(tensors, "down");
    let mut seen = vec![
        (CLASS_KEY, json!(NETWORK.class())),
        (EMBEDDING_WIDTHS, json!(embedding_widths)),
        ("conditioning_channels", json!(tensors.extent(NETWORK.telltale_tensor, 1)?)),
        ("in_channels", json!(tensors.extent("conv_in.weight", 1)?)),
        ("block_out_channels", json!(widths)),
        ("cross_attention_dim", json!(context_width.unwrap_or(unet.context_width))),
        ("use_linear_projection", json!(infer::has_linear_projections(tensors))),
        ("attention_head_dim", json!(Vec::from_iter((0..widths.len()).map(heads_of)))),
        ("norm_num_groups", json!(unet.norm.groups)),
        ("norm_eps", json!(unet.norm.eps)),
        ("flip_sin_to_cos", json!(unet.cos_first)),
        ("freq_shift", json!(unet.frequency_shift)),
    ];
    seen.extend(infer::block_settings(tensors, &down, &vec![None; down.len()]));
    if tensors.has("add_embedding") {
        let total = tensors.extent("add_embedding.linear_1.weight", 1)?;
        seen.push(("addition_embed_type", json!("text_time")));
        seen.push(("projection_class_embeddings_input_dim", json!(total)));
        seen.push(("addition_time_embed_dim", json!(unet.added.map_or(1, |added| added.id_width))));
    }
    let pools = (
        "global_pool_conditions",
        json!(is_named_shuffle(tensors)),
        "by whether the file's name has \"shuffle\"",
    );
    assumptions.push("its heads and norms are the UNet's".into());
    Ok(inferred(tensors, seen, vec![pools], assumptions))
}

/// Only the published "shuffle" ControlNet pools, and other tools tell it by its file's name too.
fn is_named_shuffle(tensors: &Tensors) -> bool {
    tensors.file.path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().contains("shuffle")
}

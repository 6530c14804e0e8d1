//! The transformer's names in Black Forest Labs' own files, which single files and GGUFs keep.

use crate::Result;
use crate::models::Stage;
use crate::models::lora::{Finder, Layers, Target};
use crate::models::naming::{Naming, Prefixed, Respellings, Scheme, Share, commonest_prefix, respell};
use crate::source::Checkpoint;

const ORIGINAL_NAMES: Respellings = &[
    ("x_embedder", "img_in"),
    ("context_embedder", "txt_in"),
    ("time_guidance_embed.timestep_embedder", "time_in"),
    ("time_guidance_embed.guidance_embedder", "guidance_in"),
    ("linear_1", "in_layer"),
    ("linear_2", "out_layer"),
    ("norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("linear", "lin"),
    ("proj_out", "final_layer.linear"),
];
const DOUBLE_NAMES: Respellings = &[
    ("transformer_blocks", "double_blocks"),
    ("attn.to_q", "img_attn.qkv"),
    ("attn.to_k", "img_attn.qkv"),
    ("attn.to_v", "img_attn.qkv"),
    ("attn.add_q_proj", "txt_attn.qkv"),
    ("attn.add_k_proj", "txt_attn.qkv"),
    ("attn.add_v_proj", "txt_attn.qkv"),
    ("attn.norm_q", "img_attn.norm.query_norm"),
    ("attn.norm_k", "img_attn.norm.key_norm"),
    ("attn.norm_added_q", "txt_attn.norm.query_norm"),
    ("attn.norm_added_k", "txt_attn.norm.key_norm"),
    ("attn.to_out.0", "img_attn.proj"),
    ("attn.to_add_out", "txt_attn.proj"),
    ("ff", "img_mlp"),
    ("ff_context", "txt_mlp"),
    ("linear_in", "0"),
    ("linear_out", "2"),
];
const SINGLE_NAMES: Respellings = &[
    ("single_transformer_blocks", "single_blocks"),
    ("attn.to_qkv_mlp_proj", "linear1"),
    ("attn.to_out", "linear2"),
    ("attn.norm_q", "norm.query_norm"),
    ("attn.norm_k", "norm.key_norm"),
];

/// The layers that are stacked as the rows of one `qkv`, in that order.
const STACKED: [[&str; 3]; 2] = [["to_q", "to_k", "to_v"], ["add_q_proj", "add_k_proj", "add_v_proj"]];
/// diffusers has this layer's scale before its shift, and the original after it.
const SWAPPED: &str = "norm_out.linear.weight";

/// The original name of a module.
fn original(module: &str) -> String {
    let respellings = match module.split('.').next() {
        Some("transformer_blocks") => DOUBLE_NAMES,
        Some("single_transformer_blocks") => SINGLE_NAMES,
        _ => ORIGINAL_NAMES,
    };
    respell(&format!("{module}."), respellings).trim_end_matches('.').into()
}

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    // A LoRA has these modules too, but not their weights.
    let names: Vec<&str> = file.live_names().collect();
    let is_mark = |name: &str| {
        matches!(name, "single_stream_modulation.lin.weight" | "single_stream_modulation.linear.weight")
    };
    let Some(prefix) = commonest_prefix(file, &names, is_mark)? else { return Ok(None) };
    if !file.has(&format!("{prefix}single_stream_modulation.lin.weight")) {
        return Ok(Some(Box::new(Prefixed(prefix.into()))));
    }
    let has_scales = names.iter().any(|name| name.starts_with(prefix) && name.ends_with("query_norm.scale"));
    Ok(Some(Box::new(Original { prefix: prefix.into(), has_scales })))
}

#[derive(Debug)]
struct Original {
    prefix: String,
    /// Whether the weight of a norm is called `scale`.
    has_scales: bool,
}

impl Naming for Original {
    fn scheme(&self) -> Scheme {
        Scheme("Black Forest Labs'")
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        format!("{}{}.", self.prefix, original(module))
    }

    fn tensor(&self, name: &str) -> String {
        let (layer, parameter) = name.rsplit_once('.').unwrap_or((name, ""));
        let module = self.module(layer);
        let is_scale = self.has_scales && module.ends_with("_norm.");
        module + if is_scale { "scale" } else { parameter }
    }

    fn share(&self, name: &str) -> Share {
        let layer = name.rsplit('.').nth(1).unwrap_or_default();
        match STACKED.iter().find_map(|layers| layers.iter().position(|&own| own == layer)) {
            Some(index) => Share { index, count: 3 },
            None => Share { index: 0, count: 1 },
        }
    }

    fn swaps_halves(&self, name: &str) -> bool {
        name == SWAPPED
    }
}

/// LoRAs name the layers as diffusers does, or as the original files do.
pub(super) fn lora_layers(stage: &Stage) -> Finder<'_> {
    let own = Layers::of(stage, str::to_owned);
    let originals = Layers::of(stage, original);
    Box::new(move |name| {
        // The prefix of the part is also the start of a double block's name.
        let name = if name.starts_with("blocks_") { &format!("transformer_{name}") } else { name };
        match (own.find(name), originals.find(name)) {
            (Target::Unknown, Target::Layer(SWAPPED, shape)) => Target::Swapped(SWAPPED, shape),
            (Target::Unknown, Target::Layer(tensor, shape)) if name.ends_with("_qkv") => {
                stacked(&own, tensor).map_or(Target::Unknown, |tensors| Target::Stacked(tensors, shape))
            }
            (Target::Unknown, target) | (target, _) => target,
        }
    })
}

/// The three tensors that are stacked together with one.
fn stacked<'a>(layers: &Layers<'a>, tensor: &str) -> Option<[&'a str; 3]> {
    let (attention, layer) = tensor.strip_suffix(".weight")?.rsplit_once('.')?;
    let siblings = STACKED.into_iter().find(|siblings| siblings.contains(&layer))?;
    match siblings.map(|sibling| layers.find(&format!("{}_{sibling}", attention.replace('.', "_")))) {
        [Target::Layer(q, _), Target::Layer(k, _), Target::Layer(v, _)] => Some([q, k, v]),
        _ => None,
    }
}

//! The names of a conditional UNet: diffusers' own, and those of LDM's and SGM's single files.
//!
//! The single files number their blocks straight through, without levels. A block's level therefore follows from
//! where the file has its downsamplers and upsamplers.

use std::collections::{BTreeMap, BTreeSet};

use super::controlnet::EMBEDDING;
use crate::Result;
use crate::models::Stage;
use crate::models::lora::{Finder, Layers};
use crate::models::naming::{Naming, Prefixed, Respellings, Scheme, commonest_prefix, respell, segments};
use crate::models::networks::resnet_naming::{LDM, is_in_autoencoder, starts_network};
use crate::source::Checkpoint;

const ROOTS: [&str; 4] = ["time_embed", "input_blocks", "middle_block", "output_blocks"];

const FIXED: Respellings = &[
    ("conv_in", "input_blocks.0.0"),
    ("time_embedding", "time_embed"),
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("add_embedding", "label_emb"),
    ("add_embedding.linear_1", "label_emb.0.0"),
    ("add_embedding.linear_2", "label_emb.0.2"),
    ("down_blocks", "input_blocks"),
    ("mid_block", "middle_block"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    ("up_blocks", "output_blocks"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
];

const RESNET: Respellings = &[
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

/// For each side of the UNet: diffusers' word for it, LDM's list of its blocks, and the first block's
/// number there.
const SIDES: [(&str, &str, usize); 2] = [("down", "input_blocks", 1), ("up", "output_blocks", 0)];

/// Where one of LDM's blocks has a resampler: alone, after a resnet, or after a resnet and a transformer.
const DOWNSAMPLER: &str = "0.op.";
const UPSAMPLER_AFTER_RESNET: &str = "1.conv.";
const UPSAMPLER_AFTER_TRANSFORMER: &str = "2.conv.";

/// diffusers' export script numbers blocks as if each level had two layers. With one, it leaves out numbers, and
/// gives an upsampler a block of its own.
const WIDEST_GAP: usize = 2;

/// Whether a file has a UNet with transformers in its blocks.
pub(crate) fn has_transformers(file: &Checkpoint) -> bool {
    const BLOCKS: [&str; 6] =
        ["down_blocks", "mid_block", "up_blocks", "input_blocks", "middle_block", "output_blocks"];
    for name in file.names() {
        if let Some((place, _)) = name.split_once(".transformer_blocks.")
            && place.split('.').any(|segment| BLOCKS.contains(&segment))
        {
            return true;
        }
    }
    false
}

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    let starts_unet =
        |name: &str| starts_network(name) || segments(name).next().is_some_and(|root| ROOTS.contains(&root));
    let names: Vec<&str> = file.live_names().filter(|name| !is_in_autoencoder(name)).collect();
    let Some(prefix) = commonest_prefix(file, &names, starts_unet)? else { return Ok(None) };
    let has = |start: &str| file.has_name_starting(&format!("{prefix}{start}"));
    if has("input_blocks.") {
        return Ok(Some(Box::new(LdmNaming { prefix: prefix.into(), modules: modules(has) })));
    }
    Ok(Some(Box::new(Prefixed(prefix.into()))))
}

/// lllyasviel's files name a ControlNet as LDM names a UNet. His first ones have the model that it steers beside it.
pub(super) fn find_controlnet(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    let prefix_of = |tensor: &str| file.live_names().find_map(|name| name.strip_suffix(tensor));
    if let Some(prefix) = prefix_of(&format!("{EMBEDDING}.conv_in.weight")) {
        return Ok(Some(Box::new(Prefixed(prefix.into()))));
    }
    let Some(prefix) = prefix_of("input_hint_block.0.weight") else { return Ok(None) };
    let has = |start: &str| file.has_name_starting(&format!("{prefix}{start}"));
    let mut modules = modules(has);
    let mut add = |diffusers: String, ldm: String| modules.insert(diffusers + ".", ldm + ".");
    // The hint's activations have numbers too.
    let last = (1..).take_while(|layer| has(&format!("input_hint_block.{}.", 2 * layer))).count();
    add(EMBEDDING.into(), "input_hint_block".into());
    for layer in 0..=last {
        let name = match layer {
            0 => "conv_in".into(),
            _ if layer == last => "conv_out".into(),
            _ => format!("blocks.{}", layer - 1),
        };
        add(format!("{EMBEDDING}.{name}"), format!("input_hint_block.{}", 2 * layer));
    }
    add("controlnet_down_blocks".into(), "zero_convs".into());
    for skip in (0..).take_while(|skip| has(&format!("input_blocks.{skip}."))) {
        add(format!("controlnet_down_blocks.{skip}"), format!("zero_convs.{skip}.0"));
    }
    add("controlnet_mid_block".into(), "middle_block_out.0".into());
    Ok(Some(Box::new(LdmNaming { prefix: prefix.into(), modules })))
}

#[derive(Debug)]
struct LdmNaming {
    prefix: String,
    /// Each of diffusers' modules, and its path in the file.
    modules: BTreeMap<String, String>,
}

impl Naming for LdmNaming {
    fn scheme(&self) -> Scheme {
        LDM
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        format!("{}{}", self.prefix, path(&format!("{module}."), &self.modules))
    }
}

/// LoRAs name a UNet's layers as diffusers does, or as LDM does.
pub(crate) fn lora_layers(stage: &Stage) -> Finder<'_> {
    let names: BTreeSet<&str> = stage.source_tensors().map(|(name, _)| name).collect();
    let blocks = ldm_blocks(&names);
    let modules = modules(|start| blocks.iter().any(|block| block.starts_with(start)));
    let layers = Layers::of(stage, |layer| path(&format!("{layer}."), &modules).trim_end_matches('.').into());
    Box::new(move |name| layers.find(name))
}

/// Maps each of diffusers' modules to its path in an LDM file. All paths end with a dot.
///
/// `has` says whether any of the file's names, without the UNet's prefix, starts with the given text.
fn modules(has: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut modules = BTreeMap::new();
    for (diffusers, ldm) in FIXED {
        modules.insert(format!("{diffusers}."), format!("{ldm}."));
    }
    for (side, blocks, first) in SIDES {
        let mut level = 0;
        let mut layer = 0;
        for index in first.. {
            if !(index..=index + WIDEST_GAP).any(|later| has(&format!("{blocks}.{later}."))) {
                break;
            }
            let ldm_block = format!("{blocks}.{index}.");
            let block = format!("{side}_blocks.{level}.");
            let resampler = [DOWNSAMPLER, UPSAMPLER_AFTER_RESNET, UPSAMPLER_AFTER_TRANSFORMER]
                .into_iter()
                .find(|inside| has(&format!("{ldm_block}{inside}")));
            if resampler != Some(DOWNSAMPLER) && has(&format!("{ldm_block}0.")) {
                modules.insert(format!("{block}resnets.{layer}."), format!("{ldm_block}0."));
                if resampler != Some(UPSAMPLER_AFTER_RESNET) {
                    modules.insert(format!("{block}attentions.{layer}."), format!("{ldm_block}1."));
                }
                layer += 1;
            }
            // A resampler ends its level.
            if let Some(inside) = resampler {
                modules.insert(format!("{block}{side}samplers.0.conv."), format!("{ldm_block}{inside}"));
                level += 1;
                layer = 0;
            }
        }
    }
    modules
}

/// Respells one of diffusers' paths by the longest module that it starts with. A module that the file has no
/// place for gets a path that none of the file's names starts with.
fn path(path: &str, modules: &BTreeMap<String, String>) -> String {
    for (dot, _) in path.rmatch_indices('.') {
        let (module, inside) = path.split_at(dot + 1);
        let Some(ldm_module) = modules.get(module) else { continue };
        if path.contains(".resnets.") {
            return format!("{ldm_module}{}", respell(inside, RESNET));
        }
        return format!("{ldm_module}{inside}");
    }
    path.into()
}

/// The paths of the blocks and resamplers that an LDM file would have, for a UNet whose tensors have these names
/// in diffusers.
fn ldm_blocks(names: &BTreeSet<&str>) -> Vec<String> {
    let has = |start: &str| names.range(start..).next().is_some_and(|name| name.starts_with(start));
    let mut paths = Vec::new();
    for (side, blocks, mut index) in SIDES {
        for level in 0.. {
            let block = format!("{side}_blocks.{level}.");
            if !has(&block) {
                break;
            }
            let mut layer = 0;
            while has(&format!("{block}resnets.{layer}.")) {
                paths.push(format!("{blocks}.{index}.0."));
                index += 1;
                layer += 1;
            }
            if has(&format!("{block}downsamplers.")) {
                paths.push(format!("{blocks}.{index}.{DOWNSAMPLER}"));
                index += 1;
            } else if has(&format!("{block}upsamplers.")) {
                // An upsampler shares the block of the level's last resnet.
                let attends = has(&format!("{block}attentions."));
                let inside = if attends { UPSAMPLER_AFTER_TRANSFORMER } else { UPSAMPLER_AFTER_RESNET };
                paths.push(format!("{blocks}.{}.{inside}", index - 1));
            }
        }
    }
    paths
}

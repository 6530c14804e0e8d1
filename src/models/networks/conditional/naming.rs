//! The names of a conditional UNet: diffusers' own, and those of LDM's and SGM's single files.
//!
//! The single files number layers straight through, so which is which level's follows from where the file has
//! its downsamplers and upsamplers.

use std::collections::{BTreeMap, BTreeSet};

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

/// Whether a file has a UNet with transformers in its blocks.
pub(crate) fn has_transformers(file: &Checkpoint) -> bool {
    const BLOCKS: [&str; 6] =
        ["down_blocks", "mid_block", "up_blocks", "input_blocks", "middle_block", "output_blocks"];
    let mut places = file.names().filter_map(|name| name.split_once(".transformer_blocks."));
    places.any(|(place, _)| place.split('.').any(|segment| BLOCKS.contains(&segment)))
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
    let layers = Layers::of(stage, spelling(stage.source_tensors().map(|(name, _)| name).collect()));
    Box::new(move |name| layers.find(name))
}

/// `has` says whether any name behind the UNet's prefix starts so. Paths end with a dot.
fn modules(has: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut modules: BTreeMap<String, String> =
        FIXED.iter().map(|(own, theirs)| (format!("{own}."), format!("{theirs}."))).collect();
    for (side, blocks, first) in [("down", "input_blocks", 1), ("up", "output_blocks", 0)] {
        let (mut level, mut layer) = (0, 0);
        for block in (first..).map(|index| format!("{blocks}.{index}.")).take_while(|block| has(block)) {
            let own = format!("{side}_blocks.{level}.");
            let resampler =
                ["0.op.", "1.conv.", "2.conv."].into_iter().find(|inside| has(&format!("{block}{inside}")));
            if resampler != Some("0.op.") {
                modules.insert(format!("{own}resnets.{layer}."), format!("{block}0."));
                layer += 1;
                if resampler != Some("1.conv.") {
                    modules.insert(format!("{own}attentions.{}.", layer - 1), format!("{block}1."));
                }
            }
            if let Some(inside) = resampler {
                modules.insert(format!("{own}{side}samplers.0.conv."), format!("{block}{inside}"));
                (level, layer) = (level + 1, 0);
            }
        }
    }
    modules
}

/// A module that the file has no place for gets a path that none of its names starts with.
fn path(path: &str, modules: &BTreeMap<String, String>) -> String {
    let mut ends = path.rmatch_indices('.').map(|(at, _)| at + 1);
    match ends.find_map(|end| Some((modules.get(&path[..end])?, &path[end..]))) {
        Some((module, inside)) if path.contains(".resnets.") => {
            format!("{module}{}", respell(inside, RESNET))
        }
        Some((module, inside)) => format!("{module}{inside}"),
        None => path.into(),
    }
}

/// What LDM would call each layer of a UNet whose tensors have these names in diffusers.
fn spelling(names: BTreeSet<&str>) -> impl Fn(&str) -> String {
    let has = |start: String| names.range(&*start..).next().is_some_and(|name| name.starts_with(&start));
    let mut theirs = Vec::new();
    for (side, blocks, mut index) in [("down", "input_blocks", 1), ("up", "output_blocks", 0)] {
        for own in (0..).map(|level| format!("{side}_blocks.{level}.")).take_while(|own| has(own.clone())) {
            for _ in (0..).take_while(|layer| has(format!("{own}resnets.{layer}."))) {
                theirs.push(format!("{blocks}.{index}."));
                index += 1;
            }
            if has(format!("{own}downsamplers.")) {
                theirs.push(format!("{blocks}.{index}.0.op."));
                index += 1;
            } else if has(format!("{own}upsamplers.")) {
                theirs.push(format!(
                    "{blocks}.{}.{}.conv.",
                    index - 1,
                    1 + usize::from(has(format!("{own}attentions.")))
                ));
            }
        }
    }
    let modules = modules(|start| theirs.iter().any(|name| name.starts_with(start)));
    move |layer| path(&format!("{layer}."), &modules).trim_end_matches('.').into()
}

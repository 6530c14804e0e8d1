//! The names of the UNet in LDM's and SGM's single files.
//!
//! They number layers straight through, so which is which level's follows from where the file has
//! its downsamplers and upsamplers.

use std::collections::{BTreeMap, BTreeSet};

use super::{Respellings, respell, segments};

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

pub(super) fn starts_unet(name: &str) -> bool {
    segments(name).next().is_some_and(|root| ROOTS.contains(&root))
}

/// `has` says whether any name behind the UNet's prefix starts so. Paths end with a dot.
pub(super) fn modules(has: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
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
pub(super) fn path(path: &str, modules: &BTreeMap<String, String>) -> String {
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
pub(in crate::models) fn spelling(names: BTreeSet<&str>) -> impl Fn(&str) -> String {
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

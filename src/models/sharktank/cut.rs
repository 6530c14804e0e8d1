//! Completes a UNet's listing that stops early. The architecture gives the missing layers and their
//! shapes; the listed layers of the same role give the form that each is stored in.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::form::{BIAS, BIAS_COUNTS, BIAS_STEPS, Form};
use crate::models::Stage;
use crate::models::networks::{conditional, unet2d};
use crate::models::parts::Found;
use crate::models::tensors::Tensors;
use crate::{Failure, Result};

/// Whether a file is a UNet's listing that stops before the last layer does.
pub(crate) fn is_cut(tensors: &Tensors) -> bool {
    let is_unet =
        tensors.network.is_some_and(|network| [&unet2d::NETWORK, &conditional::NETWORK].contains(&network));
    let has_last = |kind: &str| tensors.has_tensor(&format!("conv_out.{kind}"));
    let is_whole = has_last(BIAS) || has_last(BIAS_COUNTS) && has_last(BIAS_STEPS);
    is_unet && tensors.file.module.last_listed.is_some() && !is_whole
}

/// Fails if the listing is cut. Callers use it where the architecture cannot be read off the part that is left.
pub(crate) fn check_uncut(tensors: &Tensors) -> Result<()> {
    if !is_cut(tensors) {
        return Ok(());
    }
    Err(Failure::model(format!(
        "{:?} stops after {:?}, so the UNet's levels, its middle block and its way up are unknown. A listing is \
         completed only once a conditional UNet's middle block is in it; give more of it, or put its config.json beside it",
        tensors.file.path,
        tensors.file.module.last_listed.as_deref().unwrap_or_default()
    )))
}

/// Whether the listing has all of a layer's tensors. The bias is listed last, so the listing's last layer is
/// known to be whole only if its bias is there.
pub(super) fn is_whole(listing: &Tensors, layer: &str, form: &Form) -> bool {
    let module = listing.naming.tensor(&form.name(layer, ""));
    let is_last = listing.file.module.last_listed.as_ref().is_some_and(|last| last.starts_with(&module));
    let has_bias = form.has(BIAS) || form.has(BIAS_COUNTS) && form.has(BIAS_STEPS);
    form.has_matrix() && (!is_last || has_bias)
}

/// Names what a layer does, whichever block it is in. The role is the last two words of the layer's path, and a
/// layer of the way up has the role of its mirror image in the way down.
fn role(layer: &str) -> String {
    let words: Vec<&str> = layer.split('.').filter(|segment| segment.parse::<usize>().is_err()).collect();
    let last_two = words[words.len().saturating_sub(2)..].join(".");
    last_two.replace("upsamplers", "downsamplers").replace("conv_out", "conv_in")
}

/// The forms of the listed layers, by role.
pub(super) struct Peers(BTreeMap<String, BTreeSet<Form>>);

impl Peers {
    pub(super) fn new(listed: &BTreeMap<&str, Form>) -> Self {
        let mut forms: BTreeMap<String, BTreeSet<Form>> = BTreeMap::new();
        for (layer, form) in listed {
            forms.entry(role(layer)).or_default().insert(form.clone());
        }
        Self(forms)
    }

    /// The form of a layer that the listing lacks, wholly or in part. Exactly one form of its role must include
    /// the tensors that are listed for it.
    pub(super) fn form(&self, listing: &Tensors, layer: &str) -> Result<Form> {
        let listed = Form::of(listing, layer);
        let role = role(layer);
        // The way down may have no shortcut, and then a resnet's first convolution stands for it.
        let peers = self.0.get(&role).or_else(|| self.0.get(&role.replace("conv_shortcut", "conv1")));
        let candidates: Vec<&Form> =
            peers.into_iter().flatten().filter(|form| form.continues(&listed)).collect();
        if let [only] = candidates[..] {
            return Ok(only.clone());
        }
        Err(Failure::model(format!(
            "{:?} is cut, and which tensors {layer:?} has is unknown, since the listed layers of its role do not agree on \
             that. Give the whole listing, or the values with the option `weights`",
            listing.file.path
        )))
    }
}

/// The tensors that a cut listing lacks because of the cut. A tensor that is missing before the cut is not among
/// them, so it is still reported as an error.
pub(crate) fn past_the_cut(
    found: &Found,
    stages: &[Stage],
    assumptions: &mut Vec<String>,
) -> HashSet<String> {
    let mut missing = HashSet::new();
    let Some(listing) = found.tensors.as_deref().filter(|listing| is_cut(listing)) else { return missing };
    let Some(last) = &listing.file.module.last_listed else { return missing };

    let cut_module = module_of_cut(last);
    let mut has_reached_cut = false;
    for (name, _) in stages.iter().flat_map(Stage::source_tensors) {
        has_reached_cut |= listing.naming.tensor(name).starts_with(&cut_module);
        if has_reached_cut && !listing.has_tensor(name) {
            missing.insert(name.to_owned());
        }
    }
    if !missing.is_empty() {
        let count = missing.len();
        let forms =
            if found.values.is_some() { "the weights have it" } else { "the listed ones of its role are" };
        assumptions.push(format!(
            "the listing stops after {last:?}, so {count} tensors are inferred: each missing layer is stored as {forms}"
        ));
    }
    missing
}

/// The path, with a last dot, of the module that a listing was cut in. It is the layer of the last listed tensor.
/// In a resnet it is the whole resnet, since exporters differ on the order of a resnet's layers.
fn module_of_cut(last_listed: &str) -> String {
    let segments_to_drop = if last_listed.contains("resnets.") { 2 } else { 1 };
    let mut module = last_listed;
    for _ in 0..segments_to_drop {
        if let Some((parent, _)) = module.rsplit_once('.') {
            module = parent;
        }
    }
    format!("{module}.")
}

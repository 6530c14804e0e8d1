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

/// Fails on a cut listing. It is for a listing that stops too early for its architecture to be read off it.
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

/// Whether the listing has all of a layer's tensors. They end with its bias, if it has one.
pub(super) fn is_whole(listing: &Tensors, layer: &str, form: &Form) -> bool {
    let module = listing.naming.tensor(&form.name(layer, ""));
    let is_last = listing.file.module.last_listed.as_ref().is_some_and(|last| last.starts_with(&module));
    form.has_matrix() && (!is_last || form.has(BIAS) || form.has(BIAS_COUNTS) && form.has(BIAS_STEPS))
}

/// What a layer does, whichever block it is in. The way up mirrors the way down.
fn role(layer: &str) -> String {
    let words: Vec<&str> = layer.split('.').filter(|segment| segment.parse::<usize>().is_err()).collect();
    words[words.len().saturating_sub(2)..]
        .join(".")
        .replace("upsamplers", "downsamplers")
        .replace("conv_out", "conv_in")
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

    /// The one form that a layer's peers have, and that starts as the listing does.
    pub(super) fn form(&self, listing: &Tensors, layer: &str) -> Result<Form> {
        let (start, role) = (Form::of(listing, layer), role(layer));
        let peers = self.0.get(&role).or_else(|| self.0.get(&role.replace("conv_shortcut", "conv1")));
        match peers.into_iter().flatten().filter(|form| form.continues(&start)).collect::<Vec<_>>()[..] {
            [only] => Ok(only.clone()),
            _ => Err(Failure::model(format!(
                "{:?} is cut, and which tensors {layer:?} has is unknown, since the listed layers of its role do not agree on \
                 that. Give the whole listing, or the values with the option `weights`",
                listing.file.path
            ))),
        }
    }
}

/// The tensors that a cut listing lacks because of the cut. One that it lacks before that is a fault.
pub(crate) fn past_the_cut(
    found: &Found,
    stages: &[Stage],
    assumptions: &mut Vec<String>,
) -> HashSet<String> {
    let listing = found.tensors.as_deref().filter(|listing| is_cut(listing));
    let Some((listing, last)) = listing.and_then(|own| Some((own, own.file.module.last_listed.as_ref()?)))
    else {
        return HashSet::new();
    };
    // Exporters differ on the order of a resnet's layers.
    let module = last.rsplitn(if last.contains("resnets.") { 3 } else { 2 }, '.').last().unwrap_or(last);
    let names = stages.iter().flat_map(Stage::source_tensors).map(|(name, _)| name);
    let after = names.skip_while(|name| !listing.naming.tensor(name).starts_with(&format!("{module}.")));
    let missing: HashSet<String> = after.filter(|name| !listing.has_tensor(name)).map(Into::into).collect();
    let forms =
        if found.values.is_some() { "the weights have it" } else { "the listed ones of its role are" };
    assumptions.extend((!missing.is_empty()).then(|| {
        format!("the listing stops after {last:?}, so {} tensors are inferred: each missing layer is stored as {forms}", missing.len())
    }));
    missing
}

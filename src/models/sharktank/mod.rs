//! Everything that is particular to sharktank, the exporter whose spelling of int8 layers diffc reads and writes.
//!
//! Networks are built in floats. Each layer is then rewritten as its file stores it, so any layer of any network
//! may be int8. A file with `conv1.weight:qs` in place of `conv1.weight`, for example, gets a quantiser, an integer
//! contraction and its scales in place of that convolution.

mod cut;
mod expand;
pub(crate) mod form;
pub(crate) mod punet;
mod values;

use std::collections::{BTreeMap, HashSet};

use diffc_ir::{Graph, TypeError};
use safetensors::Dtype;

pub(crate) use self::cut::{check_uncut, is_cut, past_the_cut};
use self::expand::Expansion;
use self::form::{BIAS_STEPS, BYTES, Form, RSCALE, SCALE, STEPS};
pub(crate) use self::form::{is_quantisers, matrix_shape, quantised_layer};
pub use self::values::Seeded;
pub(crate) use self::values::{assume_types, read_integers};
use super::parts::Found;
use super::stage::Values;
use super::tensors::Tensors;
use super::{Layer, Stage};
use crate::{Failure, Result};

/// sharktank's quantisers of attention's operands.
const FP8_ATTENTION: [&str; 3] = ["out_q", "out_k", "out_v"];

/// Whether any of a part's files has a quantised or a premultiplied layer.
pub(super) fn is_in(found: &Found) -> bool {
    let is_quantised = |name: &str| is_quantisers(name) || name.ends_with(BYTES);
    found.files().any(|tensors| tensors.file.names().any(is_quantised))
}

/// Rewrites the layers of a part's stages as its files store them.
pub(super) fn respell(found: &Found, values: &Values, stages: &mut [Stage]) -> Result<()> {
    if found.network.is_none() || !is_in(found) && !found.tensors.as_deref().is_some_and(is_cut) {
        return Ok(());
    }
    found.files().try_for_each(|tensors| refuse_fp8_attention(tensors))?;
    for stage in stages {
        let first = stage.instances[0].graph.clone();
        let forms = forms(found, &Layer::all(&first).map(|(_, layer)| layer.name).collect::<Vec<_>>())?;
        for instance in &mut stage.instances {
            instance.graph = rewrite(&instance.graph, &forms, values)?;
        }
    }
    Ok(())
}

fn refuse_fp8_attention(tensors: &Tensors) -> Result<()> {
    match tensors
        .file
        .names()
        .find(|name| name.split(['.', ':']).any(|segment| FP8_ATTENTION.contains(&segment)))
    {
        Some(name) => Err(Failure::model(format!(
            "{:?} has {name:?}, a quantiser for fp8 attention, which diffc does not implement; give an export with float attention",
            tensors.file.path
        ))),
        None => Ok(()),
    }
}

/// Each layer as the model's own file has it. Past a cut, it is as the weights or its peers are.
fn forms<'a>(found: &Found, layers: &[&'a str]) -> Result<BTreeMap<&'a str, Form>> {
    let mut forms = BTreeMap::new();
    for tensors in found.files() {
        let is_cut = is_cut(tensors);
        for &layer in layers {
            let form = Form::of(tensors, layer);
            if !forms.contains_key(layer) && (!is_cut || cut::is_whole(tensors, layer, &form)) {
                forms.insert(layer, form.checked(tensors, layer)?);
            }
        }
    }
    let peers = cut::Peers::new(&forms);
    if let Some(listing) = &found.tensors {
        for &layer in layers {
            if !forms.contains_key(layer) {
                forms.insert(layer, peers.form(listing, layer)?);
            }
        }
    }
    Ok(forms)
}

fn rewrite(old: &Graph, forms: &BTreeMap<&str, Form>, values: &Values) -> Result<Graph, TypeError> {
    let replaced: HashSet<_> = Layer::all(old).flat_map(|(value, _)| &old[value].args[1..]).collect();
    old.rewrite(|new, value, node| match Layer::of(old, value) {
        Some(layer) => {
            let form = &forms[layer.name];
            let is_unsigned = matches!(values, Values::File(tensors) if {
                let name = tensors.naming.tensor(&form.name(layer.name, BYTES));
                tensors.file.dtype(&name, layer.shape.iter().product()) == Some(Dtype::U8)
            });
            Expansion { layer, form, is_unsigned }.add(new, &node)
        }
        // Only its layer reads this stand-in, and that adds weights of its own.
        None if replaced.contains(&value) => Ok(value),
        None => new.add(node),
    })
}

/// Fails on a scale that is zero or not finite, before any matrix is read.
pub(super) fn check_scales(stage: &Stage) -> Result<()> {
    let Values::File(tensors) = &stage.values else { return Ok(()) };
    for (name, shape) in stage.source_tensors().filter(|(name, _)| is_quantisers(name)) {
        let values = diffc_ir::Weights::read(&**tensors, name, shape)?;
        if [SCALE, RSCALE, STEPS, BIAS_STEPS].iter().any(|kind| name.ends_with(kind)) && values.contains(&0.0)
        {
            return Err(Failure::weights(format!(
                "tensor {:?} of {:?} is a scale, and holds a zero, which would erase its layer's values; quantise the model again",
                tensors.naming.tensor(name),
                tensors.file.path
            )));
        }
    }
    Ok(())
}

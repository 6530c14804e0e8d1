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

use diffc_ir::{Graph, TypeError, Weights};
use safetensors::Dtype;

pub(crate) use self::cut::{check_uncut, is_cut, past_the_cut};
use self::expand::Expansion;
use self::form::{BIAS_STEPS, BYTES, Form, RSCALE, SCALE, STEPS};
pub(crate) use self::form::{factors_of, is_quantisers, matrix_shape, quantised_layer, ungrouped};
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
    let has_cut_listing = found.tensors.as_deref().is_some_and(is_cut);
    let needs_rewriting = found.network.is_some() && (is_in(found) || has_cut_listing);
    if !needs_rewriting {
        return Ok(());
    }
    for tensors in found.files() {
        refuse_fp8_attention(tensors)?;
    }
    for stage in stages {
        // The first instance has every layer of the part. Others may add a ControlNet's, which stay as they are.
        let first = stage.instances[0].graph.clone();
        let layers: Vec<&str> = Layer::all(&first).map(|(_, layer)| layer.name).collect();
        let forms = forms(found, &layers)?;
        for instance in &mut stage.instances {
            instance.graph = rewrite(&instance.graph, &forms, values)?;
        }
    }
    Ok(())
}

fn refuse_fp8_attention(tensors: &Tensors) -> Result<()> {
    for name in tensors.file.names() {
        if name.split(['.', ':']).any(|segment| FP8_ATTENTION.contains(&segment)) {
            let message = format!(
                "{:?} has {name:?}, a quantiser for fp8 attention, which diffc does not implement; give an export with float attention",
                tensors.file.path
            );
            return Err(Failure::model(message).with_tensor(name));
        }
    }
    Ok(())
}

/// Finds how each layer is stored. The model's own file decides. For a layer that a cut listing lacks, the file
/// of values decides, or else the listed layers of the same role do.
fn forms<'a>(found: &Found, layers: &[&'a str]) -> Result<BTreeMap<&'a str, Form>> {
    let mut forms = BTreeMap::new();
    for tensors in found.files() {
        let is_cut = is_cut(tensors);
        for &layer in layers {
            if forms.contains_key(layer) {
                continue;
            }
            let form = Form::of(tensors, layer);
            if !is_cut || cut::is_whole(tensors, layer, &form) {
                form.check(tensors, layer)?;
                forms.insert(layer, form);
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
    let own_layers = Layer::all(old).filter(|(_, layer)| forms.contains_key(layer.name));
    let float_weights: HashSet<_> = own_layers.flat_map(|(value, _)| &old[value].args[1..]).collect();
    let own_layer = |value| Layer::of(old, value).filter(|layer| forms.contains_key(layer.name));
    old.rewrite(|new, value, node| match own_layer(value) {
        Some(layer) => {
            let form = &forms[layer.name];
            let is_unsigned = has_unsigned_bytes(values, &layer, form);
            Expansion { layer, form, is_unsigned }.add(new, &node)
        }
        // A layer's float weights are not copied, since its expansion adds the weights that it needs. Nothing
        // reads the value that is returned for them.
        None if float_weights.contains(&value) => Ok(value),
        None => new.add(node),
    })
}

fn has_unsigned_bytes(values: &Values, layer: &Layer<'_>, form: &Form) -> bool {
    let Values::File(tensors) = values else { return false };
    let stored_name = tensors.naming.tensor(&form.name(layer.name, BYTES));
    tensors.file.dtype(&stored_name, layer.shape.iter().product()) == Some(Dtype::U8)
}

/// Fails on a scale that is zero or not finite, before any matrix is read.
pub(super) fn check_scales(stage: &Stage) -> Result<()> {
    let Values::File(tensors) = &stage.values else { return Ok(()) };
    for (name, shape) in stage.source_tensors().filter(|(name, _)| is_quantisers(name)) {
        // Reading a tensor fails if any of its values is not finite.
        let values = tensors.read(name, shape)?;
        let is_scale = [SCALE, RSCALE, STEPS, BIAS_STEPS].iter().any(|kind| name.ends_with(kind));
        if is_scale && values.contains(&0.0) {
            let stored_name = tensors.naming.tensor(name);
            let message = format!(
                "tensor {stored_name:?} of {:?} is a scale, and holds a zero, which would erase its layer's values; quantise the model again",
                tensors.file.path
            );
            return Err(Failure::weights(message).with_tensor(stored_name));
        }
    }
    Ok(())
}

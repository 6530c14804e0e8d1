//! Which tensors a file stores a layer as, in sharktank's spelling.

use std::collections::BTreeSet;

use crate::models::tensors::Tensors;
use crate::{Failure, Result};

pub(crate) const PREMUL: &str = "premul_input";
pub(crate) const SCALE: &str = "q_input:scale";
pub(crate) const RSCALE: &str = "q_input:rscale";
pub(crate) const WEIGHT: &str = "weight";
pub(crate) const BYTES: &str = "weight:qs";
pub(crate) const STEPS: &str = "weight:d";
pub(crate) const ZERO_POINTS: &str = "weight:m";
pub(crate) const BIAS: &str = "bias";
pub(crate) const BIAS_COUNTS: &str = "bias:qs";
pub(crate) const BIAS_STEPS: &str = "bias:d";

/// These tensors act on a layer's input. The projections in one group may share them.
const OF_INPUT: [&str; 3] = [PREMUL, SCALE, RSCALE];
const OF_LAYER: [&str; 7] = [WEIGHT, BYTES, STEPS, ZERO_POINTS, BIAS, BIAS_COUNTS, BIAS_STEPS];
/// The modules that sharktank may put between an attention and its projections.
const GROUPS: [&str; 2] = ["to_qkv", "to_kv"];

/// A layer that has any tensor of the first list must have every tensor of the second.
const NEEDS: [(&[&str], &[&str]); 2] = [
    (&[SCALE, RSCALE, BYTES, STEPS, ZERO_POINTS], &[SCALE, RSCALE, BYTES, STEPS]),
    (&[BIAS_COUNTS, BIAS_STEPS], &[BIAS_COUNTS, BIAS_STEPS]),
];

/// Whether a name is that of a quantiser's scalar or vector.
pub(crate) fn is_quantisers(name: &str) -> bool {
    let kinds = [PREMUL, SCALE, RSCALE, STEPS, ZERO_POINTS, BIAS_COUNTS, BIAS_STEPS];
    name.rsplit_once('.').is_some_and(|(_, kind)| kinds.contains(&kind))
}

/// The last segment of a tensor's name, which says what the tensor is to its layer.
pub(super) fn kind_of(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The layer whose int8 matrix a tensor is, if it is one.
pub(crate) fn quantised_layer(name: &str) -> Option<&str> {
    name.strip_suffix(BYTES)?.strip_suffix('.')
}

/// A layer's path in diffusers, which has no group.
pub(crate) fn ungrouped(layer: &str) -> String {
    GROUPS.into_iter().fold(layer.into(), |layer, group| layer.replace(&format!(".{group}."), "."))
}

/// The tensors that a stored matrix is multiplied by to give the layer's real one: a factor for each row, and one
/// for each input channel. `has` tells which tensors there are.
pub(crate) fn factors_of(matrix: &str, has: impl Fn(&str) -> bool) -> [Option<String>; 2] {
    let layer = matrix.rsplit_once('.').map_or(matrix, |(layer, _)| layer);
    let group =
        layer.rsplit_once('.').map(|(parent, _)| parent).filter(|parent| GROUPS.contains(&kind_of(parent)));
    let mut by_column = [layer].into_iter().chain(group).map(|owner| format!("{owner}.{PREMUL}"));
    [quantised_layer(matrix).map(|layer| format!("{layer}.{STEPS}")), by_column.find(|name| has(name))]
}

/// The shape of a layer's `weight`, where the file has the layer quantised or grouped with others.
pub(crate) fn matrix_shape(tensors: &Tensors, weight: &str) -> Option<Vec<usize>> {
    let layer = weight.strip_suffix(".weight")?;
    let form = Form { group: group(tensors, layer), ..Form::default() };
    [WEIGHT, BYTES].into_iter().find_map(|kind| tensors.exact_shape(&form.name(layer, kind)))
}

/// The group that a file has an attention's projection in, if it has it in one.
fn group(tensors: &Tensors, layer: &str) -> Option<&'static str> {
    let (attention, projection) = layer.rsplit_once('.')?;
    if !projection.starts_with("to_") {
        return None;
    }
    GROUPS.into_iter().find(|group| tensors.has(&format!("{attention}.{group}.{projection}")))
}

/// How a layer is stored. A form holds no layer's name, so layers that are stored alike have equal forms.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Form {
    kinds: BTreeSet<&'static str>,
    /// The module between an attention and this projection of it.
    group: Option<&'static str>,
    /// Whether the tensors that act on the input belong to the group, and not to this projection.
    shares_input: bool,
}

impl Form {
    pub(super) fn of(tensors: &Tensors, layer: &str) -> Self {
        let mut form = Self { group: group(tensors, layer), ..Self::default() };
        form.shares_input =
            form.group.is_some() && !OF_INPUT.iter().any(|kind| tensors.has_tensor(&form.name(layer, kind)));
        for kind in OF_INPUT.into_iter().chain(OF_LAYER) {
            if tensors.has_tensor(&form.name(layer, kind)) {
                form.kinds.insert(kind);
            }
        }
        form
    }

    pub(super) fn has(&self, kind: &str) -> bool {
        self.kinds.contains(kind)
    }

    pub(super) fn has_matrix(&self) -> bool {
        self.has(WEIGHT) || self.has(BYTES)
    }

    /// Whether this form has every tensor of `start`, so that cutting its listing could leave `start`.
    pub(super) fn continues(&self, start: &Self) -> bool {
        self.kinds.is_superset(&start.kinds)
    }

    /// The name of one of a layer's tensors.
    pub(super) fn name(&self, layer: &str, kind: &str) -> String {
        if let Some(group) = self.group
            && let Some((attention, projection)) = layer.rsplit_once('.')
        {
            if self.shares_input && OF_INPUT.contains(&kind) {
                return format!("{attention}.{group}.{kind}");
            }
            return format!("{attention}.{group}.{projection}.{kind}");
        }
        format!("{layer}.{kind}")
    }

    /// Fails if a file has only some of the tensors of a layer's quantiser.
    pub(super) fn check(&self, tensors: &Tensors, layer: &str) -> Result<()> {
        for (any_of, all_of) in NEEDS {
            let Some(present) = any_of.iter().find(|kind| self.has(kind)) else { continue };
            let Some(absent) = all_of.iter().find(|kind| !self.has(kind)) else { continue };
            let present = tensors.naming.tensor(&self.name(layer, present));
            let absent = tensors.naming.tensor(&self.name(layer, absent));
            let message = format!(
                "{:?} has {present:?} but no {absent:?}, and a quantised layer needs both. Check that the file is whole",
                tensors.file.path
            );
            return Err(Failure::weights(message).with_tensor(absent));
        }
        Ok(())
    }
}

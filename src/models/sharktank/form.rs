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

/// Projections that are grouped may share these with each other.
const OF_INPUT: [&str; 3] = [PREMUL, SCALE, RSCALE];
const OF_LAYER: [&str; 7] = [WEIGHT, BYTES, STEPS, ZERO_POINTS, BIAS, BIAS_COUNTS, BIAS_STEPS];
const GROUPS: [&str; 2] = ["to_qkv", "to_kv"];

/// With any tensor of the first list, a layer needs all of the second.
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

/// The shape of a layer's `weight`, where the file has the layer quantised or grouped with others.
pub(crate) fn matrix_shape(tensors: &Tensors, weight: &str) -> Option<Vec<usize>> {
    let layer = weight.strip_suffix(".weight")?;
    let form = Form { group: group(tensors, layer), ..Form::default() };
    [WEIGHT, BYTES].into_iter().find_map(|kind| tensors.exact_shape(&form.name(layer, kind)))
}

fn group(tensors: &Tensors, layer: &str) -> Option<&'static str> {
    let (attention, projection) = layer.rsplit_once('.').filter(|(_, own)| own.starts_with("to_"))?;
    GROUPS.into_iter().find(|group| tensors.has(&format!("{attention}.{group}.{projection}")))
}

/// It holds no layer's name, so layers that are stored alike have equal forms.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Form {
    kinds: BTreeSet<&'static str>,
    /// The module between an attention and this projection of it.
    group: Option<&'static str>,
    /// Whether the input's tensors are the group's.
    shares_input: bool,
}

impl Form {
    pub(super) fn of(tensors: &Tensors, layer: &str) -> Self {
        let mut form = Self { group: group(tensors, layer), ..Self::default() };
        form.shares_input =
            form.group.is_some() && !OF_INPUT.iter().any(|kind| tensors.has_tensor(&form.name(layer, kind)));
        form.kinds = OF_INPUT
            .into_iter()
            .chain(OF_LAYER)
            .filter(|kind| tensors.has_tensor(&form.name(layer, kind)))
            .collect();
        form
    }

    pub(super) fn has(&self, kind: &str) -> bool {
        self.kinds.contains(kind)
    }

    pub(super) fn has_matrix(&self) -> bool {
        self.has(WEIGHT) || self.has(BYTES)
    }

    /// Whether a listing of this form could be cut to leave the other.
    pub(super) fn continues(&self, start: &Self) -> bool {
        self.kinds.is_superset(&start.kinds)
    }

    /// The name of one of a layer's tensors.
    pub(super) fn name(&self, layer: &str, kind: &str) -> String {
        match self.group.zip(layer.rsplit_once('.')) {
            Some((group, (attention, _))) if self.shares_input && OF_INPUT.contains(&kind) => {
                format!("{attention}.{group}.{kind}")
            }
            Some((group, (attention, projection))) => format!("{attention}.{group}.{projection}.{kind}"),
            None => format!("{layer}.{kind}"),
        }
    }

    /// Fails on a layer of a file that has only some of its quantiser's tensors.
    pub(super) fn checked(self, tensors: &Tensors, layer: &str) -> Result<Self> {
        let spell = |kind: &str| tensors.naming.tensor(&self.name(layer, kind));
        for (any, all) in NEEDS {
            if let Some((present, absent)) =
                any.iter().find(|kind| self.has(kind)).zip(all.iter().find(|kind| !self.has(kind)))
            {
                return Err(Failure::weights(format!(
                    "{:?} has {:?} but no {:?}, and a quantised layer needs both. Check that the file is whole",
                    tensors.file.path,
                    spell(present),
                    spell(absent)
                )));
            }
        }
        Ok(self)
    }
}

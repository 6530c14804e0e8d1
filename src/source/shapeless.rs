//! Tensors that a file gives only as bytes. The model tells their shapes, and so the size of an element.
//! What that leaves open is assumed, and said.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use super::Checkpoint;
use crate::{Failure, Result};

#[derive(Debug, Default)]
pub(super) struct Shapeless {
    pub(super) names: BTreeSet<String>,
    /// The types of those that are not floats.
    integers: BTreeMap<String, Dtype>,
    is_bfloat: bool,
}

impl Shapeless {
    /// The type of a tensor of `count` elements in so many bytes, if there can be one.
    pub(super) fn dtype(&self, name: &str, bytes: usize, count: usize) -> Option<Dtype> {
        let width = bytes.checked_div(count).filter(|_| bytes.is_multiple_of(count))?;
        match (self.integers.get(name), width) {
            (Some(&dtype), _) => (dtype.bitsize() == 8 * width).then_some(dtype),
            (None, 2) if self.is_bfloat => Some(Dtype::BF16),
            (None, 2) => Some(Dtype::F16),
            (None, 4) => Some(Dtype::F32),
            (None, _) => None,
        }
    }
}

impl Checkpoint {
    /// Gives a type to those of the tensors without one that are integers.
    pub(crate) fn assume_integers(&mut self, dtype_of: impl Fn(&str) -> Option<Dtype>) {
        for name in &self.shapeless.names {
            if let Some(dtype) = dtype_of(name) {
                self.shapeless.integers.insert(name.clone(), dtype);
            }
        }
    }

    /// Settles what the floats of two bytes are. `listing` is the model that the file has values for.
    pub(crate) fn assume_floats(&mut self, listing: Option<&Self>) -> Result<()> {
        match listing.map_or(&[][..], |listing| &listing.module.half_types) {
            [] => self.notes.push("the archive gives no types, and its floats of two bytes are f16".into()),
            [only] => self.shapeless.is_bfloat = *only == Dtype::BF16,
            _ => {
                return Err(Failure::weights(format!(
                    "{:?} gives no types, and the listing mixes f16 with bf16; write the archive with each tensor's metadata",
                    self.path
                )));
            }
        }
        Ok(())
    }
}

//! Tensors that a file gives only as bytes. The model tells their shapes, and so the size of an
//! element. What that leaves open is assumed, and said.

use std::collections::BTreeSet;

use safetensors::Dtype;

use super::Checkpoint;
use crate::{Error, Result};

/// How many bytes of the largest matrix are looked at to tell signed from unsigned.
const SAMPLE_BYTES: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Shapeless {
    pub(super) names: BTreeSet<String>,
    is_signed: bool,
    is_bfloat: bool,
}

impl Shapeless {
    pub(super) fn dtype(&self, name: &str, bytes: usize, count: usize) -> Option<Dtype> {
        let width = bytes.checked_div(count).filter(|_| bytes.is_multiple_of(count))?;
        Some(match (name.rsplit('.').next()?, width) {
            ("weight:qs" | "weight:m", 1) if self.is_signed => Dtype::I8,
            ("weight:qs" | "weight:m", 1) => Dtype::U8,
            ("bias:qs", 4) => Dtype::I32,
            ("weight:qs" | "weight:m" | "bias:qs", _) => return None,
            (_, 2) if self.is_bfloat => Dtype::BF16,
            (_, 2) => Dtype::F16,
            (_, 4) => Dtype::F32,
            _ => return None,
        })
    }
}

impl Checkpoint {
    /// Settles the types that the file does not give. `listing` is the model that it has values for.
    pub(super) fn assume_types(&mut self, listing: Option<&Self>, signed: Option<bool>) -> Result<()> {
        let matrices = || self.stored().filter(|(name, ..)| name.ends_with(".weight:qs"));
        if let Some(signed) = signed
            && let Some((name, _, dtype, _)) = matrices()
                .find(|&(name, _, dtype, _)| self.shape(name).is_some() && (dtype == Dtype::I8) != signed)
        {
            return Err(Error::Options(format!(
                "{:?} says that {name:?} is {dtype}; leave out --int8-bytes",
                self.path
            )));
        }
        let signless =
            matrices().filter(|(name, ..)| self.shape(name).is_none()).max_by_key(|&(.., bytes)| bytes);
        let looks_signed = signless.map(|(name, ..)| self.with_bytes(name, look_signed)).transpose()?;
        self.shapeless.is_signed = signed.or(looks_signed).unwrap_or(false);
        if let (None, Some(is_signed)) = (signed, looks_signed) {
            let why = if is_signed {
                "signed, since they cluster around zero"
            } else {
                "unsigned, as sharktank first wrote them"
            };
            self.notes.push(format!("the archive gives no types, and its int8 weights are {why}; --int8-bytes signed|unsigned sets it"));
        }

        // sharktank's own entries, which hold JSON, have no shape in any archive.
        if self.shapeless.names.iter().all(|name| name.starts_with("__")) {
            return Ok(());
        }
        match listing.map_or(&[][..], |listing| &listing.half_types) {
            [] => self.notes.push("the archive gives no types, and its floats of two bytes are f16".into()),
            [only] => self.shapeless.is_bfloat = *only == Dtype::BF16,
            _ => {
                return Err(Error::Weights(format!(
                    "{:?} gives no types, and the listing mixes f16 with bf16; write the archive with each tensor's metadata",
                    self.path
                )));
            }
        }
        Ok(())
    }
}

/// A layer's weights are bell-shaped: around 0 as signed bytes, and around 128 as unsigned ones.
fn look_signed(bytes: &[u8]) -> bool {
    let sample = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    3 * sample.iter().filter(|&&byte| (-64..64).contains(&(byte as i8))).count() > 2 * sample.len()
}

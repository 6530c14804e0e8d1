//! The pack: every weight that a stage's plans bind, in hashed shards.
//!
//! Weights are evaluated one at a time and streamed out, so memory does not grow with the model.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use diffc_ir::{DType, Type, Weight, WeightError, Weights};
use diffc_runtime::internal::{
    MAX_SHARD_BYTES, Manifest, PACK_SCHEMA, PACK_VERSION, PackedTensor, Part, RAW_ENCODING, ShardRange,
};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::shards::{ShardWriter, append};
use crate::error::{Error, Result};
use crate::kernels::BlockedMatrix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    /// Row-major.
    Dense,
    /// A contraction's matrix: see [`BlockedMatrix`].
    Blocked { in_words: bool },
}

struct Entry {
    name: String,
    weight: Weight,
    layout: Layout,
    /// As it is stored.
    ty: Type,
}

#[derive(Default)]
pub(super) struct Pack {
    entries: Vec<Entry>,
    by_expression: HashMap<(String, Layout), usize>,
    names: HashSet<String>,
}

impl Pack {
    /// The weight's number. Sizes and variants that ask for the same weight share it.
    pub(super) fn add(&mut self, weight: &Weight, ty: &Type, layout: Layout) -> usize {
        *self.by_expression.entry((weight.to_string(), layout)).or_insert_with(|| {
            let stem = match weight.sources()[..] {
                [] => "constant".to_owned(),
                [(only, _)] => only.to_owned(),
                [(first, _), ref rest @ ..] => format!("{first}+{}", rest.len()),
            };
            // `#` is kept for the parts of a weight that is larger than a shard.
            let mut name = stem.replace('#', "_");
            while !self.names.insert(name.clone()) {
                name = format!("{name}~{}", self.entries.len());
            }
            let shape = match layout {
                Layout::Dense => ty.shape.clone(),
                Layout::Blocked { in_words } => BlockedMatrix::new(&ty.shape, in_words).shape(),
            };
            self.entries.push(Entry {
                name,
                weight: weight.clone(),
                layout,
                ty: Type { dtype: ty.dtype, shape },
            });
            self.entries.len() - 1
        })
    }

    pub(super) fn name(&self, index: usize) -> &str {
        &self.entries[index].name
    }

    pub(super) fn bytes(&self, index: usize) -> u64 {
        let ty = &self.entries[index].ty;
        ty.shape.iter().map(|&extent| extent as u64).product::<u64>() * ty.dtype.bytes() as u64
    }

    /// Writes the shards into `folder`, if the weights have values, and returns the manifest.
    pub(super) fn write(
        &self,
        folder: &Path,
        stage: &str,
        weights: Option<&dyn Weights>,
    ) -> Result<Manifest> {
        let (mut manifest, ranges) = self.arrange(stage);
        let is_constant = self.entries.iter().all(|entry| entry.weight.sources().is_empty());
        let Some(weights) = weights.or(is_constant.then_some(&NoSources)) else { return Ok(manifest) };

        let mut writer = ShardWriter::new(folder.into(), &mut manifest.shards, ranges);
        for entry in &self.entries {
            let tensor = entry.weight.evaluate(weights)?;
            let mut write = |values: &[f32]| writer.write(&encode(entry, values)?);
            match entry.layout {
                Layout::Dense => tensor.data.chunks(1 << 16).try_for_each(write)?,
                Layout::Blocked { in_words } => BlockedMatrix::new(&tensor.shape, in_words)
                    .blocks(&tensor)
                    .try_for_each(|block| write(&block))?,
            }
        }
        Ok(manifest)
    }

    /// The manifest without hashes, and every tensor's range in the order that they are written.
    fn arrange(&self, stage: &str) -> (Manifest, Vec<ShardRange>) {
        let (mut shards, mut tensors, mut ranges) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (index, Entry { name, ty, .. }) in self.entries.iter().enumerate() {
            let parts = parts(&ty.shape, self.bytes(index));
            let mut offset_in_weight = 0;
            for (number, (shape, bytes)) in parts.iter().cloned().enumerate() {
                let data = append(&mut shards, bytes);
                ranges.push(data);

                let part_of =
                    (parts.len() > 1).then(|| Part { weight: name.clone(), offset: offset_in_weight });
                let key = if part_of.is_some() { format!("{name}#{number}") } else { name.clone() };
                tensors.insert(
                    key,
                    PackedTensor {
                        shape,
                        encoding: RAW_ENCODING.into(),
                        dtype: ty.dtype.to_string(),
                        data,
                        part_of,
                    },
                );
                offset_in_weight += bytes;
            }
        }
        (
            Manifest {
                schema: PACK_SCHEMA.into(),
                version: PACK_VERSION,
                stage: stage.into(),
                shards,
                tensors,
            },
            ranges,
        )
    }
}

/// A tensor as ranges of rows that each fit a shard, with their shapes and sizes. Where one row is
/// too large, the two outer axes count as one.
fn parts(shape: &[usize], bytes: u64) -> Vec<(Vec<usize>, u64)> {
    let row_bytes = bytes / shape[0] as u64;
    if row_bytes > MAX_SHARD_BYTES {
        return parts(&[&[shape[0] * shape[1]], &shape[2..]].concat(), bytes);
    }
    let most = (MAX_SHARD_BYTES / row_bytes) as usize;
    let rows = (0..shape[0]).step_by(most).map(|first| most.min(shape[0] - first));
    rows.map(|rows| ([&[rows], &shape[1..]].concat(), rows as u64 * row_bytes)).collect()
}

fn encode(entry: &Entry, values: &[f32]) -> Result<Vec<u8>> {
    if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Err(Error::Overflow { weight: entry.name.clone(), dtype: entry.ty.dtype });
    }
    Ok(match entry.ty.dtype {
        DType::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::I8 => values.iter().map(|&value| value as i32 as u8).collect(),
        DType::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            halves.iter().flat_map(|half| half.to_le_bytes()).collect()
        }
    })
}

/// For a pack of constants alone.
struct NoSources;

impl Weights for NoSources {
    fn read(&self, name: &str, _: &[usize]) -> Result<Vec<f32>, WeightError> {
        Err(WeightError::new(format!("there are no values for {name:?}")))
    }
}

//! A stage's pack holds every weight that its plans bind, in shards that are named by their hashes.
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
    /// The elements are in row-major order.
    Dense,
    /// The weight is a contraction's matrix, in the layout of [`BlockedMatrix`].
    Blocked { in_words: bool },
}

struct Entry {
    name: String,
    weight: Weight,
    layout: Layout,
    /// The weight's type in the pack, which has the layout's shape.
    ty: Type,
}

#[derive(Default)]
pub(super) struct Pack {
    entries: Vec<Entry>,
    by_expression: HashMap<(String, Layout), usize>,
    names: HashSet<String>,
}

impl Pack {
    /// Adds a weight unless it is there already, and returns its number. So all sizes and variants share it.
    pub(super) fn add(&mut self, weight: &Weight, ty: &Type, layout: Layout) -> usize {
        let key = (weight.to_string(), layout);
        if let Some(&index) = self.by_expression.get(&key) {
            return index;
        }
        let name = self.new_name(weight);
        let shape = match layout {
            Layout::Dense => ty.shape.clone(),
            Layout::Blocked { in_words } => BlockedMatrix::new(&ty.shape, in_words).shape(),
        };
        let index = self.entries.len();
        self.entries.push(Entry {
            name,
            weight: weight.clone(),
            layout,
            ty: Type { dtype: ty.dtype, shape },
        });
        self.by_expression.insert(key, index);
        index
    }

    /// Reserves a name for the next entry, after the tensors that the weight is made from.
    fn new_name(&mut self, weight: &Weight) -> String {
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
        name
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
        let weights = match weights {
            Some(weights) => weights,
            None if is_constant => &NoSources,
            None => return Ok(manifest),
        };

        let mut writer = ShardWriter::new(folder.into(), &mut manifest.shards, ranges);
        for entry in &self.entries {
            let tensor = entry.weight.evaluate(weights)?;
            match entry.layout {
                Layout::Dense => {
                    for values in tensor.data.chunks(1 << 16) {
                        writer.write(&encode(entry, values)?)?;
                    }
                }
                Layout::Blocked { in_words } => {
                    for block in BlockedMatrix::new(&tensor.shape, in_words).blocks(&tensor) {
                        writer.write(&encode(entry, &block)?)?;
                    }
                }
            }
        }
        Ok(manifest)
    }

    /// The manifest without hashes, and every tensor's range in the order that they are written.
    fn arrange(&self, stage: &str) -> (Manifest, Vec<ShardRange>) {
        let mut shards = Vec::new();
        let mut tensors = BTreeMap::new();
        let mut ranges = Vec::new();
        for (index, Entry { name, ty, .. }) in self.entries.iter().enumerate() {
            let parts = parts(&ty.shape, self.bytes(index));
            let is_split = parts.len() > 1;
            let mut offset_in_weight = 0;
            for (number, (shape, bytes)) in parts.into_iter().enumerate() {
                let data = append(&mut shards, bytes);
                ranges.push(data);

                let mut key = name.clone();
                let mut part_of = None;
                if is_split {
                    key = format!("{name}#{number}");
                    part_of = Some(Part { weight: name.clone(), offset: offset_in_weight });
                }
                let encoding = RAW_ENCODING.into();
                let dtype = ty.dtype.to_string();
                tensors.insert(key, PackedTensor { shape, encoding, dtype, data, part_of });
                offset_in_weight += bytes;
            }
        }
        let manifest = Manifest {
            schema: PACK_SCHEMA.into(),
            version: PACK_VERSION,
            stage: stage.into(),
            shards,
            tensors,
        };
        (manifest, ranges)
    }
}

/// Cuts a tensor into ranges of rows that each fit a shard, and gives their shapes and sizes. If one row is
/// too large, the two outer axes count as one.
fn parts(shape: &[usize], bytes: u64) -> Vec<(Vec<usize>, u64)> {
    let row_bytes = bytes / shape[0] as u64;
    if row_bytes > MAX_SHARD_BYTES {
        let mut merged = shape[1..].to_vec();
        merged[0] *= shape[0];
        return parts(&merged, bytes);
    }
    let most_rows = (MAX_SHARD_BYTES / row_bytes) as usize;
    let mut parts = Vec::new();
    for first in (0..shape[0]).step_by(most_rows) {
        let rows = most_rows.min(shape[0] - first);
        let mut part_shape = shape.to_vec();
        part_shape[0] = rows;
        parts.push((part_shape, rows as u64 * row_bytes));
    }
    parts
}

/// Some of an entry's values, as the bytes that the pack stores.
fn encode(entry: &Entry, values: &[f32]) -> Result<Vec<u8>> {
    // The loop has no early exit, so that the compiler can vectorise it.
    let mut all_finite = true;
    for value in values {
        all_finite &= value.is_finite();
    }
    if !all_finite {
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

/// Stands in for the weights when a pack has only constants, which read no tensor.
struct NoSources;

impl Weights for NoSources {
    fn read(&self, name: &str, _: &[usize]) -> Result<Vec<f32>, WeightError> {
        Err(WeightError::new(format!("there are no values for {name:?}")))
    }
}

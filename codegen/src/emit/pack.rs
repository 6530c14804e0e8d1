//! A stage's pack holds every weight that its plans bind, in shards that are named by their hashes.
//!
//! Weights are evaluated one at a time and streamed out, so memory does not grow with the model.

use std::collections::{BTreeMap, HashMap, HashSet};

use diffc_ir::{DType, Type, Weight, WeightError, Weights};
use diffc_runtime::internal::{
    Manifest, PACK_SCHEMA, PACK_VERSION, PackedTensor, Part, RAW_ENCODING, ShardRange, text_sha256,
};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::shards::{ShardWriter, append};
use crate::Folder;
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

pub(super) struct Pack {
    stage: String,
    /// The most bytes in a shard.
    shard_bytes: u64,
    entries: Vec<Entry>,
    by_expression: HashMap<(String, Layout), usize>,
    names: HashSet<String>,
}

impl Pack {
    pub(super) fn new(stage: &str, shard_bytes: u64) -> Self {
        Self {
            stage: stage.into(),
            shard_bytes,
            entries: Vec::new(),
            by_expression: HashMap::new(),
            names: HashSet::new(),
        }
    }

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

    /// The manifest of the weights so far, without hashes.
    pub(super) fn draft(&self) -> Manifest {
        self.arrange().0
    }

    /// Writes the shards, if the weights have values, and returns the manifest.
    pub(super) fn write(&self, folder: &dyn Folder, weights: Option<&dyn Weights>) -> Result<Manifest> {
        let (mut manifest, ranges) = self.arrange();
        let is_constant = self.entries.iter().all(|entry| entry.weight.sources().is_empty());
        let weights = match weights {
            Some(weights) => weights,
            None if is_constant => &NoSources,
            None => return Ok(manifest),
        };

        if let Some(adopted) = folder.adopt_pack(&self.stage, &self.layout_hash())? {
            return Ok(adopted);
        }
        let mut writer = ShardWriter::new(folder.path().join(&self.stage), &mut manifest.shards, ranges);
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

    /// A hash of how the pack's bytes come from the source's tensors.
    fn layout_hash(&self) -> String {
        let mut text = format!("{}\n", self.shard_bytes);
        for Entry { name, weight, layout, ty } in &self.entries {
            text += &format!("{name:?} {weight} {layout:?} {ty:?}\n");
        }
        text_sha256(text.as_bytes())
    }

    /// The manifest without hashes, and every tensor's range in the order that they are written.
    fn arrange(&self) -> (Manifest, Vec<ShardRange>) {
        let mut shards = Vec::new();
        let mut tensors = BTreeMap::new();
        let mut ranges = Vec::new();
        for (index, Entry { name, ty, .. }) in self.entries.iter().enumerate() {
            let parts = parts(&ty.shape, self.bytes(index), self.shard_bytes);
            let is_split = parts.len() > 1;
            let mut offset_in_weight = 0;
            for (number, (shape, bytes)) in parts.into_iter().enumerate() {
                let data = append(&mut shards, bytes, self.shard_bytes);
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
            stage: self.stage.clone(),
            shards,
            tensors,
        };
        (manifest, ranges)
    }
}

/// Cuts a tensor into ranges of rows that each fit a shard, and gives their shapes and sizes. If rows are too
/// large, the two outer axes count as one.
fn parts(shape: &[usize], bytes: u64, shard_bytes: u64) -> Vec<(Vec<usize>, u64)> {
    if bytes <= shard_bytes {
        return vec![(shape.to_vec(), bytes)];
    }
    // A device is written to in whole words, so every part starts at one.
    let row_bytes = bytes / shape[0] as u64;
    let rows_together = if row_bytes.is_multiple_of(4) { 1 } else { 4 };
    let most_rows = (shard_bytes / row_bytes / rows_together * rows_together) as usize;
    if most_rows == 0 {
        let mut merged = shape[1..].to_vec();
        merged[0] *= shape[0];
        return parts(&merged, bytes, shard_bytes);
    }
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

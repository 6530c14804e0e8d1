//! A stage's pack holds every weight that its plans bind, in shards that are named by their hashes.
//!
//! Weights are evaluated a range of rows at a time and streamed out, so memory does not grow with the model.

use std::collections::{BTreeMap, HashMap, HashSet};

use diffc_ir::{Graph, Op, Type, Weight, WeightError, Weights};
use diffc_runtime::internal::{
    Manifest, PACK_SCHEMA, PACK_VERSION, PackedTensor, Part, RAW_ENCODING, Shard, ShardRange, Table,
    text_sha256,
};

use super::encoding::{Entry, Layout};
use super::shards::{ShardWriter, append};
use crate::Folder;
use crate::adapters::is_blank;
use crate::error::Result;

/// The rows in a table's shard. A prompt then reads a twentieth or so of a language model's table, in about as many
/// requests as it has words.
const TABLE_SHARD_ROWS: u64 = 256;

pub(super) struct Pack {
    stage: String,
    /// The most bytes in a shard.
    shard_bytes: u64,
    entries: Vec<Entry>,
    /// The weights that stay off the device, each named after the input that has its ids.
    tables: Vec<Entry>,
    by_expression: HashMap<(String, Layout), usize>,
    names: HashSet<String>,
    /// How many of the stored entries come before one that must start a shard.
    shard_break: Option<usize>,
}

impl Pack {
    pub(super) fn new(stage: &str, shard_bytes: u64) -> Self {
        Self {
            stage: stage.into(),
            shard_bytes,
            entries: Vec::new(),
            tables: Vec::new(),
            by_expression: HashMap::new(),
            names: HashSet::new(),
            shard_break: None,
        }
    }

    /// Adds a weight unless it is there already, and returns its number. So all sizes and variants share it.
    pub(super) fn add(&mut self, weight: &Weight, ty: &Type, layout: Layout) -> usize {
        let key = (weight.to_string(), layout);
        if let Some(&index) = self.by_expression.get(&key) {
            return index;
        }
        let name = self.new_name(weight);
        let index = self.entries.len();
        self.entries.push(Entry { name, weight: weight.clone(), layout, ty: ty.clone() });
        self.by_expression.insert(key, index);
        index
    }

    /// Adds every weight that a graph's plans bind, in the order in which they are first used.
    pub(super) fn add_all(&mut self, graph: &Graph) {
        let mut values = Vec::from_iter(graph.values());
        values.sort_by_key(|&value| !graph[value].hoisted);
        for node in values.into_iter().map(|value| &graph[value]).filter(|node| node.op != Op::Lookup) {
            for (position, operand) in node.operands().enumerate() {
                if let Some(weight) = graph.weight(operand) {
                    self.add(weight, graph.ty(operand), Layout::of(node, position));
                }
            }
        }
    }

    /// Makes the next weight start a shard, and gives the number of shards before that one.
    pub(super) fn end_shard(&mut self) -> usize {
        self.shard_break = Some(self.stored().count());
        self.draft().shards.len()
    }

    /// Adds the table whose rows an input names, unless it is there already.
    pub(super) fn add_table(&mut self, input: &str, weight: &Weight, ty: &Type) {
        if self.tables.iter().all(|table| table.name != input) {
            self.tables.push(Entry {
                name: input.into(),
                weight: weight.clone(),
                layout: Layout::Dense,
                ty: ty.clone(),
            });
        }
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

    pub(super) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The entries that the shards hold.
    fn stored(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !is_blank(&entry.weight))
    }

    pub(super) fn name(&self, index: usize) -> &str {
        &self.entries[index].name
    }

    pub(super) fn bytes(&self, index: usize) -> u64 {
        self.entries[index].bytes()
    }

    /// The manifest of the weights so far, without hashes.
    pub(super) fn draft(&self) -> Manifest {
        self.arrange().0
    }

    /// Writes the shards, if the weights have values, and returns the manifest.
    pub(super) fn write(&self, folder: &dyn Folder, weights: Option<&dyn Weights>) -> Result<Manifest> {
        let (mut manifest, ranges) = self.arrange();
        let is_constant =
            self.entries.iter().chain(&self.tables).all(|entry| entry.weight.sources().is_empty());
        let weights = match weights {
            Some(weights) => weights,
            None if is_constant => &NoSources,
            None => return Ok(manifest),
        };

        if let Some(adopted) = folder.adopt_pack(&self.stage, &self.layout_hash())? {
            return Ok(adopted);
        }
        let path = folder.path().join(&self.stage);
        let mut writer = ShardWriter::new(path.clone(), &mut manifest.shards, ranges);
        for entry in self.stored() {
            entry.write(weights, &mut |bytes| writer.write(bytes))?;
        }
        let mut first_number = manifest.shards.len();
        for (name, Table { shards, .. }) in &mut manifest.tables {
            let whole = |(shard, own): (usize, &Shard)| ShardRange { shard, offset: 0, bytes: own.bytes };
            let ranges: Vec<ShardRange> = shards.iter().enumerate().map(whole).collect();
            let count = ranges.len();
            let mut writer = ShardWriter::new(path.clone(), shards, ranges).numbered_from(first_number);
            for entry in self.tables.iter().filter(|entry| entry.name == *name) {
                entry.write(weights, &mut |bytes| writer.write(bytes))?;
            }
            first_number += count;
        }
        Ok(manifest)
    }

    /// A hash of how the pack's bytes come from the source's tensors.
    fn layout_hash(&self) -> String {
        let mut text = format!("{} {:?}\n", self.shard_bytes, self.shard_break);
        for Entry { name, weight, layout, ty } in self.entries.iter().chain(&self.tables) {
            text += &format!("{name:?} {weight} {layout:?} {ty:?}\n");
        }
        text_sha256(text.as_bytes())
    }

    /// The manifest without hashes, and every tensor's range in the order that they are written.
    fn arrange(&self) -> (Manifest, Vec<ShardRange>) {
        let mut shards = Vec::new();
        let mut tensors = BTreeMap::new();
        let mut ranges = Vec::new();
        for (index, entry @ Entry { name, ty, .. }) in self.stored().enumerate() {
            if self.shard_break == Some(index) {
                shards.push(Shard { file: None, bytes: 0, sha256: None });
            }
            let parts = parts(&entry.stored_shape(), entry.bytes(), self.shard_bytes);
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
        let blanks = self.entries.iter().filter(|entry| is_blank(&entry.weight));
        let manifest = Manifest {
            schema: PACK_SCHEMA.into(),
            version: PACK_VERSION,
            stage: self.stage.clone(),
            shards,
            tensors,
            blanks: blanks.map(|entry| (entry.name.clone(), entry.bytes())).collect(),
            tables: self.tables.iter().map(|entry| (entry.name.clone(), self.table(entry))).collect(),
        };
        (manifest, ranges)
    }

    /// A table's place in the manifest, without hashes.
    fn table(&self, entry: &Entry) -> Table {
        let rows = entry.ty.shape[0] as u64;
        let row_bytes = entry.bytes() / rows;
        let shard_rows = (self.shard_bytes / row_bytes).clamp(1, TABLE_SHARD_ROWS);
        let mut shards = Vec::new();
        for first in (0..rows).step_by(shard_rows as usize) {
            shards.push(Shard { file: None, bytes: shard_rows.min(rows - first) * row_bytes, sha256: None });
        }
        Table { dtype: entry.ty.dtype.to_string(), row_bytes, shard_rows, shards }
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

/// Stands in for the weights when a pack has only constants, which read no tensor.
struct NoSources;

impl Weights for NoSources {
    fn read(&self, name: &str, _: &[usize]) -> Result<Vec<f32>, WeightError> {
        Err(WeightError::new(format!("there are no values for {name:?}")))
    }
}

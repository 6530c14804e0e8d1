//! Named tensors, from any format. A listing has only their shapes. Otherwise values are read a tensor
//! or a range of one at a time, and only when asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use diffc_ir::{BlockFormat, WeightError};
use diffc_runtime::internal::hex;
use half::{bf16, f16};
use safetensors::Dtype;
use sha2::{Digest, Sha256};

use super::fp8;
use super::gguf::Tokens;
use super::reading::InputFile;
use super::shapeless::Shapeless;
use crate::{Failure, Result};

const NOT_FINITE: &str =
    "holds a NaN or an infinity, so it is not finite; the file is damaged, so get it again";

pub(crate) struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(super) tensors: BTreeMap<String, Entry>,
    /// `None` for a listing.
    pub(super) store: Option<Box<dyn Store>>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) module: Exported,
    /// The format of each tensor that is stored in blocks. Its type is then that of bytes.
    pub(super) blocks: BTreeMap<String, BlockFormat>,
    pub(crate) tokens: Option<Tokens>,
    pub(super) shapeless: Shapeless,
    /// The moving averages that have a plain weight beside them, and whether the user chose either.
    pub(crate) averages: BTreeSet<String>,
    pub(crate) wants_averages: Option<bool>,
    /// What the user should know about how the file was read.
    pub(crate) notes: Vec<String>,
    /// Why a form that can have values has none.
    pub(crate) absent: Option<String>,
}

/// What the listing of an exported module tells besides its tensors. It is empty for every other form.
#[derive(Default)]
pub(crate) struct Exported {
    /// The shapes that the module's entry function takes.
    pub(crate) input_shapes: Vec<Vec<usize>>,
    /// The last tensor. They are listed in the order of their use, so a listing that was cut lacks only the rest.
    pub(crate) last_listed: Option<String>,
    /// The 16-bit float types that the module declares.
    pub(super) half_types: Vec<Dtype>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) shape: Vec<usize>,
    pub(super) stored: Option<Stored>,
}

#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) dtype: Dtype,
    /// Which of the store's files or members holds the tensor.
    pub(super) part: usize,
    /// Inside that part, and as long as the shape and type say.
    pub(super) bytes: Range<usize>,
}

/// Where a format keeps its values.
pub(super) trait Store {
    /// A tensor's elements, little-endian and row-major.
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable>;
    /// A range of those bytes, which lies inside them.
    fn read_part(&self, tensor: &Stored, part: Range<usize>) -> Result<Vec<u8>, Unreadable> {
        let mut bytes = self.read(tensor)?;
        bytes.truncate(part.end);
        bytes.drain(..part.start.min(bytes.len()));
        Ok(bytes)
    }
    /// Every file that values come from.
    fn files(&self) -> Vec<&InputFile>;
}

/// Why a store cannot give a tensor.
pub(super) enum Unreadable {
    /// The file as a whole is at fault.
    File(Failure),
    /// What is wrong with the tensor, in words that follow its name.
    Tensor(String),
}

impl From<Failure> for Unreadable {
    fn from(error: Failure) -> Self {
        Self::File(error)
    }
}

/// The size of a tensor, unless it overflows or is not whole bytes.
pub(super) fn byte_size(shape: &[usize], dtype: Dtype) -> Option<usize> {
    let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &extent| bits.checked_mul(extent))?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

impl Checkpoint {
    pub(super) fn new(path: &Path, tensors: BTreeMap<String, Entry>, store: Option<Box<dyn Store>>) -> Self {
        Self {
            path: path.into(),
            tensors,
            store,
            metadata: BTreeMap::new(),
            module: Exported::default(),
            blocks: BTreeMap::new(),
            tokens: None,
            shapeless: Shapeless::default(),
            averages: BTreeSet::new(),
            wants_averages: None,
            notes: Vec::new(),
            absent: None,
        }
    }

    pub(crate) fn has_values(&self) -> bool {
        self.store.is_some()
    }

    /// In sorted order.
    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn has_name_starting(&self, start: &str) -> bool {
        self.tensors.range(start.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(start))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// `None` too where the file gives only the tensor's bytes.
    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).filter(|_| !self.shapeless.names.contains(name)).map(|entry| &entry.shape[..])
    }

    /// The size of a tensor that has values.
    pub(crate) fn bytes(&self, name: &str) -> Option<usize> {
        self.find(name).ok().map(|(_, stored)| stored.bytes.len())
    }

    /// The type of a tensor that has values. Without a shape, its `count` of elements tells.
    pub(crate) fn dtype(&self, name: &str, count: usize) -> Option<Dtype> {
        let (_, stored) = self.find(name).ok()?;
        if self.shapeless.names.contains(name) {
            return self.shapeless.dtype(name, stored.bytes.len(), count);
        }
        Some(stored.dtype)
    }

    /// The name, shape, type and size of each tensor that has values, sorted by name.
    pub(crate) fn stored(&self) -> impl Iterator<Item = (&str, &[usize], Dtype, u64)> {
        self.tensors.iter().filter_map(|(name, Entry { shape, stored })| {
            stored.as_ref().map(|stored| (name.as_str(), &shape[..], stored.dtype, stored.bytes.len() as u64))
        })
    }

    /// Shows `use_bytes` a tensor's elements, little-endian and row-major.
    pub(crate) fn with_bytes<T>(
        &self,
        name: &str,
        use_bytes: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, WeightError> {
        let length = self.find(name)?.1.bytes.len();
        Ok(use_bytes(&self.read_part(name, 0..length)?))
    }

    fn read_part(&self, name: &str, part: Range<usize>) -> Result<Vec<u8>, WeightError> {
        let (store, stored) = self.find(name)?;
        if part.end > stored.bytes.len() {
            return Err(self.fault(name, "is smaller than the model needs"));
        }
        store.read_part(stored, part).map_err(|unreadable| match unreadable {
            Unreadable::File(error) => WeightError::new(error.to_string()),
            Unreadable::Tensor(problem) => self.fault(name, &problem),
        })
    }

    /// The format of a tensor that is stored in blocks.
    pub(crate) fn block_format(&self, name: &str) -> Option<BlockFormat> {
        self.blocks.get(name).copied()
    }

    /// The blocks that hold a range of such a tensor's elements.
    pub(crate) fn blocks(
        &self,
        name: &str,
        format: BlockFormat,
        elements: Range<usize>,
    ) -> Result<Vec<u8>, WeightError> {
        let first = elements.start / format.length() * format.block_bytes();
        let blocks = self.read_part(name, first..format.row_bytes(elements.end))?;
        if format.are_finite(&blocks) { Ok(blocks) } else { Err(self.fault(name, NOT_FINITE)) }
    }

    /// A tensor of any number type, as f32.
    pub(crate) fn values(&self, name: &str) -> Result<Vec<f32>, WeightError> {
        let (entry_shape, stored) = (self.shape(name), self.find(name)?.1);
        let count = entry_shape
            .map_or(8 * stored.bytes.len() / stored.dtype.bitsize(), |shape| shape.iter().product());
        self.values_as(name, stored.dtype, 0..count)
    }

    fn values_as(&self, name: &str, dtype: Dtype, elements: Range<usize>) -> Result<Vec<f32>, WeightError> {
        fn convert<const N: usize>(bytes: &[u8], element: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
            Some(bytes.as_chunks().0.iter().map(|&chunk| element(chunk)).collect())
        }
        if let Some(format) = self.block_format(name) {
            let values = format.decode(&self.blocks(name, format, elements.clone())?, format.length());
            return Ok(values[elements.start % format.length()..][..elements.len()].to_vec());
        }
        let bytes = &self
            .read_part(name, elements.start * dtype.bitsize() / 8..elements.end * dtype.bitsize() / 8)?;
        let values = match dtype {
            Dtype::F32 => convert(bytes, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, |x| f16::from_le_bytes(x).to_f32()),
            Dtype::BF16 => convert(bytes, |x| bf16::from_le_bytes(x).to_f32()),
            Dtype::F64 => convert(bytes, |x| f64::from_le_bytes(x) as f32),
            Dtype::F8_E4M3 => convert(bytes, |[byte]| fp8::e4m3(byte)),
            Dtype::F8_E5M2 => convert(bytes, |[byte]| fp8::e5m2(byte)),
            Dtype::I8 => convert(bytes, |x| i8::from_le_bytes(x).into()),
            Dtype::U8 => convert(bytes, |x| u8::from_le_bytes(x).into()),
            Dtype::I16 => convert(bytes, |x| i16::from_le_bytes(x).into()),
            Dtype::U16 => convert(bytes, |x| u16::from_le_bytes(x).into()),
            Dtype::I32 => convert(bytes, |x| i32::from_le_bytes(x) as f32),
            Dtype::U32 => convert(bytes, |x| u32::from_le_bytes(x) as f32),
            Dtype::I64 => convert(bytes, |x| i64::from_le_bytes(x) as f32),
            Dtype::U64 => convert(bytes, |x| u64::from_le_bytes(x) as f32),
            _ => None,
        };
        values.ok_or_else(|| {
            self.fault(name, &format!("has type {dtype}, which diffc does not read; save it as f32"))
        })
    }

    /// A tensor of `count` elements that can serve as a weight: floats, all finite, with any fp8 scale applied.
    pub(crate) fn weight(&self, name: &str, count: usize) -> Result<Vec<f32>, WeightError> {
        self.part_of_weight(name, count, 0..count)
    }

    /// Some whole rows of such a tensor, as a range of its elements.
    pub(crate) fn part_of_weight(
        &self,
        name: &str,
        count: usize,
        elements: Range<usize>,
    ) -> Result<Vec<f32>, WeightError> {
        const FLOATS: [Dtype; 6] =
            [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F64, Dtype::F8_E4M3, Dtype::F8_E5M2];
        match self.dtype(name, count) {
            Some(dtype) if !FLOATS.contains(&dtype) && !self.blocks.contains_key(name) => {
                Err(self
                    .fault(name, &format!("has type {dtype}; weights must be fp8, f16, bf16, f32 or f64")))
            }
            _ => self.finite_part(name, count, elements),
        }
    }

    /// The same for a tensor of any number type.
    pub(crate) fn finite_values(&self, name: &str, count: usize) -> Result<Vec<f32>, WeightError> {
        self.finite_part(name, count, 0..count)
    }

    fn finite_part(&self, name: &str, count: usize, elements: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let dtype =
            self.dtype(name, count).ok_or_else(|| self.fault(name, &format!("has no {count} values")))?;
        let mut values = self.values_as(name, dtype, elements.clone())?;
        if let Some(scale) = self.scale_of(name) {
            self.apply_scale(name, &scale, count, elements.start, &mut values)?;
        }
        // A fold has no early exit, and so is vectorised.
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Err(self.fault(name, NOT_FINITE));
        }
        Ok(values)
    }

    /// Multiplies a weight by its scale, which is one number or one for each row. `values` start at element
    /// `first` of its `count`.
    fn apply_scale(
        &self,
        name: &str,
        scale: &str,
        count: usize,
        first: usize,
        values: &mut [f32],
    ) -> Result<(), WeightError> {
        let rows = self.shape(name).and_then(<[usize]>::first);
        for (axis, extent) in self.shape(scale).unwrap_or_default().iter().enumerate() {
            let is_by_row = axis == 0 && Some(extent) == rows;
            if *extent != 1 && !is_by_row {
                let problem =
                    "is a scale for blocks, and only one for a whole weight or for each row is implemented";
                return Err(self.fault(scale, problem));
            }
        }
        let factors = self.values(scale)?;
        let row_length = (count / factors.len().max(1)).max(1);
        for (row, factor) in values.chunks_mut(row_length).zip(factors.iter().skip(first / row_length)) {
            for value in row {
                *value *= factor;
            }
        }
        Ok(())
    }

    /// Feeds a hash the tensors' places and the files' contents.
    pub(crate) fn hash_into(&self, hasher: &mut Sha256) -> Result<()> {
        hasher.update(format!("{:?}", (&self.tensors, &self.shapeless)));
        hasher.update(self.digest()?);
        Ok(())
    }

    /// The SHA-256 of its file, in hexadecimal. For several files, it is that of their own, end to end.
    pub(crate) fn digest(&self) -> Result<String> {
        let files = self.store.iter().flat_map(|store| store.files());
        let mut digests = files.map(|file| file.digest()).collect::<Result<Vec<_>>>()?;
        Ok(if digests.len() == 1 { digests.remove(0) } else { hex(&Sha256::digest(digests.concat())) })
    }

    fn find(&self, name: &str) -> Result<(&dyn Store, &Stored), WeightError> {
        let stored = self.tensors.get(name).and_then(|entry| entry.stored.as_ref());
        self.store.as_deref().zip(stored).ok_or_else(|| self.fault(name, "has no values"))
    }

    pub(crate) fn fault(&self, name: &str, problem: &str) -> WeightError {
        WeightError {
            message: format!("tensor {name:?} of {:?} {problem}", self.path),
            tensor: Some(name.into()),
        }
    }
}
